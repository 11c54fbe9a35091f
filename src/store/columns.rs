//! How the model's values look as SQL values.

use rusqlite::ToSql;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::messages::monitoring::EventKind;
use crate::messages::wire::hello::TokenKind;
use crate::model::ids::{Digest, Fence, JobId, NodeId, StepId};
use crate::model::node::{Enforcement, NodeState, Presence};
use crate::model::outcome::Reason;
use crate::model::spec::Stream;
use crate::model::state::State;
use crate::model::task_map::PendingAction;
use crate::model::time::Timestamp;

macro_rules! column {
    ($($type:ty),+: |$this:ident| $to:expr, |$value:ident| $from:expr) => {$(
        impl ToSql for $type {
            fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
                let $this = self;
                $to.to_sql(assign)
            }
        }

        impl FromSql for $type {
            fn column_result($value: ValueRef<'_>) -> FromSqlResult<Self> {
                $from
            }
        }
    )+};
}

column!(JobId, NodeId, Fence, StepId, Digest, Timestamp:
    |this| this.0,
    |value| FromSql::column_result(value).map(Self));

column!(State, Reason, PendingAction, Presence, NodeState, Enforcement, TokenKind, EventKind:
    |this| this.name(),
    |value| value.as_str()?.parse().map_err(FromSqlError::other));

column!(Stream:
    |this| if *this == Stream::Stdout { 1 } else { 2 },
    |value| Ok(if value.as_i64()? == 1 { Self::Stdout } else { Self::Stderr }));

pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        let text = serde_json::to_string(&self.0);
        text.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.to_sql(assign)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A filter on states, as the argument of `instr(?, state)`.
pub fn state_filter(states: &[State]) -> String {
    State::ALL.iter().filter(|state| state.passes(states)).map(|state| state.name()).collect::<Vec<_>>().join(",")
}
