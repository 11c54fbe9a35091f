//! Users' SQL: read-only, on a connection of its own, over the views in `views.sql`.

mod indices;
pub(super) mod memory;

use rusqlite::functions::FunctionFlags;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::{Location, PAGE_BYTES, PAGE_ROWS, Reader, Result, StoreError};
use crate::messages::wire::client::SqlValue;
use crate::model::limits::{SQL_BYTES, SQL_MEMORY_BYTES, SQL_ROW_BYTES};
use crate::model::need::Gpus;
use crate::model::time::Timestamp;
use crate::store::columns::Json;

/// How many of SQLite's instructions run between two checks of whether to go on.
const INSTRUCTIONS_PER_CHECK: i32 = 100;

const PURE: FunctionFlags =
    FunctionFlags::SQLITE_UTF8.union(FunctionFlags::SQLITE_DETERMINISTIC).union(FunctionFlags::SQLITE_INNOCUOUS);

#[derive(Debug, thiserror::Error)]
pub enum SqlError {
    #[error("the query was stopped")]
    Stopped,
    #[error("only a SELECT over jobs, tasks, attempts and nodes is allowed")]
    Forbidden,
    #[error("a value or a row of the result is over the limit of {} MiB", SQL_ROW_BYTES >> 20)]
    TooLarge,
    #[error("the query was stopped at its limit of {} MiB of memory; make it simpler", SQL_MEMORY_BYTES >> 20)]
    OutOfMemory,
    #[error("{0}")]
    Other(String),
}

impl From<rusqlite::Error> for SqlError {
    fn from(error: rusqlite::Error) -> Self {
        let code = match &error {
            rusqlite::Error::SqlInputError { error, .. } => Some(error.code),
            other => other.sqlite_error_code(),
        };
        match (code, error) {
            (Some(ErrorCode::OperationInterrupted), _) => Self::Stopped,
            (Some(ErrorCode::AuthorizationForStatementDenied | ErrorCode::ReadOnly), _) => Self::Forbidden,
            (Some(ErrorCode::OutOfMemory), _) => Self::OutOfMemory,
            (Some(ErrorCode::TooBig), _) => Self::TooLarge,
            (_, error) if error.to_string().starts_with("no such table") => Self::Other(format!(
                "{}; {}",
                error.to_string().split(" in ").next().unwrap_or_default(),
                Self::Forbidden
            )),
            (_, rusqlite::Error::MultipleStatement) => Self::Other("give one statement at a time".into()),
            (_, rusqlite::Error::SqlInputError { msg, .. }) => Self::Other(msg),
            (_, other) => Self::Other(other.to_string()),
        }
    }
}

impl From<StoreError> for SqlError {
    fn from(error: StoreError) -> Self {
        Self::Other(format!("the server cannot read its store: {error}"))
    }
}

pub enum SqlPage {
    /// Comes first.
    Columns(Vec<String>),
    Rows(Vec<Vec<SqlValue>>),
}

/// Runs one query against one committed state. It stops when `should_stop` says so, or `deliver` returns false. A
/// `viewer` sees the queue and their own work only. The calling thread must be the query's own, since it keeps the limit on memory.
pub fn query(
    location: &Location,
    sql: &str,
    viewer: Option<String>,
    should_stop: impl FnMut() -> bool + Send + 'static,
    mut deliver: impl FnMut(SqlPage) -> bool,
) -> std::result::Result<(), SqlError> {
    let mut connection = open(location, viewer)?;
    memory::limit_this_thread(SQL_MEMORY_BYTES);
    decoy(&connection)?.prepare(sql)?;
    connection.progress_handler(INSTRUCTIONS_PER_CHECK, Some(should_stop))?;
    let mut deliver = |page| deliver(page).then_some(()).ok_or(SqlError::Stopped);
    let mut statement = connection.prepare(sql)?;
    let width = statement.column_count();
    if !statement.readonly() || width == 0 {
        return Err(SqlError::Forbidden);
    }
    deliver(SqlPage::Columns(statement.column_names().map(Into::into).collect()))?;
    let mut rows = statement.query([])?;
    let (mut page, mut page_bytes) = (Vec::new(), 0);
    while let Some(row) = rows.next()? {
        let values = (0..width).map(|column| row.get_ref_unwrap(column));
        let bytes: usize = values.clone().map(|value| value.as_bytes().map_or(8, <[u8]>::len)).sum();
        if bytes > SQL_ROW_BYTES {
            return Err(SqlError::TooLarge);
        }
        page.push(values.map(value).collect());
        page_bytes += bytes + width;
        if page.len() == PAGE_ROWS || page_bytes >= PAGE_BYTES {
            page_bytes = 0;
            deliver(SqlPage::Rows(std::mem::take(&mut page)))?;
        }
    }
    deliver(SqlPage::Rows(page))
}

fn open(location: &Location, viewer: Option<String>) -> Result<Connection> {
    let connection = location.connect(OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    add_functions(&connection)?;
    indices::register(&connection, Reader::open(location)?)?;
    connection.create_scalar_function("viewer", 0, PURE, move |_| Ok(viewer.clone()))?;
    connection.execute_batch(include_str!("views.sql"))?;
    restrict(connection)
}

/// An empty database with nothing but tables like the views. A query is let in only if it compiles there, and so names no table of
/// the store. SQLite's authorizer cannot ensure that: it takes a `WITH` table for a view of the same name, and is not asked about the
/// columns of `USING`.
fn decoy(real: &Connection) -> Result<Connection> {
    let decoy = Connection::open_in_memory()?;
    for view in ["jobs", "tasks", "attempts", "nodes"] {
        let columns = real.prepare(&format!("SELECT * FROM {view}"))?.column_names().collect::<Vec<_>>().join(", ");
        decoy.execute_batch(&format!("CREATE TEMP TABLE {view} ({columns})"))?;
    }
    add_functions(&decoy)?;
    restrict(decoy)
}

fn add_functions(connection: &Connection) -> rusqlite::Result<()> {
    connection.create_scalar_function("rfc3339", 1, PURE, |call| {
        Ok(call.get::<Option<Timestamp>>(0)?.map(|time| time.to_string()))
    })?;
    // From an allocation's devices, and the thousandths that its job asks for.
    connection.create_scalar_function("gpus_held", 2, PURE, |call| {
        let devices = call.get::<Option<Json<Vec<u32>>>>(0)?.map_or(0, |Json(devices)| devices.len());
        Ok(Gpus(call.get(1)?).on_devices(devices).count())
    })
}

fn restrict(mut connection: Connection) -> Result<Connection> {
    connection.pragma_update(None, "query_only", true)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, SQL_ROW_BYTES as i32)?;
    connection.set_limit(Limit::SQLITE_LIMIT_SQL_LENGTH, SQL_BYTES as i32)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 1000)?;
    connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    connection.set_limit(Limit::SQLITE_LIMIT_COLUMN, 200)?;
    connection.set_limit(Limit::SQLITE_LIMIT_VDBE_OP, 250_000)?;
    connection.authorizer(Some(authorize))?;
    Ok(connection)
}

fn authorize(context: AuthContext) -> Authorization {
    match context.action {
        // Some builds of SQLite have these, which show the file's pages.
        AuthAction::Read { table_name: "dbstat" | "sqlite_dbpage", .. } => Authorization::Deny,
        AuthAction::Select | AuthAction::Recursive | AuthAction::Function { .. } | AuthAction::Read { .. } => {
            Authorization::Allow
        }
        _ => Authorization::Deny,
    }
}

fn value(value: ValueRef) -> SqlValue {
    match value {
        ValueRef::Null => SqlValue::Null,
        ValueRef::Integer(number) => SqlValue::Integer(number),
        ValueRef::Real(number) => SqlValue::Real(number),
        ValueRef::Text(bytes) => SqlValue::Text(String::from_utf8_lossy(bytes).into()),
        ValueRef::Blob(bytes) => SqlValue::Text(bytes.iter().map(|byte| format!("{byte:02x}")).collect()),
    }
}
