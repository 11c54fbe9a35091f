//! One request: who makes it, the client that acts for them, and how it is refused.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use actix_web::http::{StatusCode, header};
use actix_web::{FromRequest, HttpRequest, HttpResponse, ResponseError, web};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::strangers::Stranger;
use crate::client::options::SubmitContext;
use crate::client::{Client, ClientError, pick};
use crate::messages::monitoring::Profile;
use crate::messages::wire::client::{ErrorKind, Request};
use crate::messages::wire::hello::Secret;
use crate::model::target::Target;
use crate::model::{Invalid, locked};
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::token::Token;
use crate::server::http::HttpHandles;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const SMALL_BODY_BYTES: u64 = 1 << 20;

/// Each connection holds a clone of its user's, and locks it while it has a large body.
type UserLock = Arc<tokio::sync::Mutex<()>>;

pub struct Shared {
    pub server: HttpHandles,
    folder: Folder,
    pub port: u16,
    pub is_secure: bool,
    /// By user, or for a monitor by its secret.
    user_locks: Mutex<HashMap<String, UserLock>>,
    most_requests: usize,
    /// For all users but admins together. The rest is for admins, and for callers who are not known yet.
    users_permits: Arc<Semaphore>,
}

impl Shared {
    pub fn new(server: HttpHandles, folder: Folder, port: u16, is_secure: bool, connections: usize) -> Self {
        Self {
            server,
            folder,
            port,
            is_secure,
            user_locks: Mutex::default(),
            most_requests: connections.div_ceil(4),
            users_permits: Arc::new(Semaphore::new((connections * 5).div_ceil(8))),
        }
    }

    pub fn of(request: &HttpRequest) -> &Self {
        request.app_data::<web::Data<Self>>().expect("the app is built with it")
    }

    fn user_lock(
        &self,
        profile: &Profile,
        secret: Secret,
    ) -> Result<(UserLock, Option<OwnedSemaphorePermit>), Problem> {
        let user_lock = locked(&self.user_locks)
            .entry(profile.user.clone().unwrap_or_else(|| secret.encode()))
            .or_default()
            .clone();
        if !profile.admin && Arc::strong_count(&user_lock) > self.most_requests + 1 {
            let message = format!("you have {} connections open, which is the limit", self.most_requests);
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let permit = (!profile.admin).then(|| self.users_permits.clone().try_acquire_owned()).transpose();
        let full = |_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the server has too many connections open");
        Ok((user_lock, permit.map_err(full)?))
    }
}

/// A request that is refused.
#[derive(Debug, Serialize, JsonSchema, thiserror::Error)]
#[error("{error}")]
pub struct Problem {
    #[serde(skip)]
    status: StatusCode,
    pub error: String,
}

pub type Handled<T> = Result<T, Problem>;

impl Problem {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into() }
    }

    pub fn invalid(error: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid.0)
    }
}

impl From<ClientError> for Problem {
    fn from(error: ClientError) -> Self {
        let status = match error {
            ClientError::Refused(ErrorKind::Invalid, _) => StatusCode::BAD_REQUEST,
            ClientError::Refused(ErrorKind::Stranger, _) => StatusCode::UNAUTHORIZED,
            ClientError::Refused(ErrorKind::Forbidden, _) => StatusCode::FORBIDDEN,
            ClientError::Refused(ErrorKind::Missing, _) => StatusCode::NOT_FOUND,
            ClientError::Refused(ErrorKind::Expired, _) => StatusCode::GONE,
            ClientError::Refused(ErrorKind::Unable | ErrorKind::Leaderless, _) | ClientError::Unreachable(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error.to_string())
    }
}

impl ResponseError for Problem {
    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        if self.status == StatusCode::UNAUTHORIZED {
            response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
        }
        response.json(self)
    }
}

/// A connection's caller, between two of its requests.
#[derive(Clone, Default)]
pub struct Kept(Rc<RefCell<Option<Call>>>);

pub struct Call {
    pub client: Client,
    /// As of the connection's first request.
    profile: Profile,
    secret: Secret,
    notes: Rc<RefCell<Vec<String>>>,
    /// What the path has in braces.
    pub subject: String,
    pub last_event: Option<String>,
    user_lock: UserLock,
    _permit: Option<OwnedSemaphorePermit>,
}

/// Never a cookie: a browser would send that on behalf of any page, and to any port of the host.
fn secret(request: &HttpRequest) -> Option<Secret> {
    let (scheme, text) = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let secret = Secret::decode(text.trim()).or_else(|| Some(text.parse::<Token>().ok()?.secret));
    secret.filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

impl Call {
    pub async fn begin(request: &HttpRequest) -> Handled<Self> {
        let Some(secret) = secret(request) else {
            let message = "send the header `Authorization: Bearer TOKEN`, with a token from `dunlin token client`";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, message));
        };
        let kept = request.conn_data::<Kept>().and_then(|kept| kept.0.take());
        let mut call = match kept.filter(|kept| kept.secret.digest() == secret.digest()) {
            Some(kept) => kept,
            None => Stranger::vet(request, Self::connect(Shared::of(request), secret)).await?,
        };
        call.subject = web::Path::<String>::extract(request).await.map(web::Path::into_inner).unwrap_or_default();
        call.last_event =
            request.headers().get("last-event-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into());
        Ok(call)
    }

    async fn connect(shared: &Shared, secret: Secret) -> Handled<Self> {
        let mut client = Client::new(Endpoint::Web(shared.folder.clone(), secret));
        let profile = client.ask(&Request::Profile, pick!(Profile)).await?;
        let ((user_lock, _permit), notes) =
            (shared.user_lock(&profile, secret)?, Rc::<RefCell<Vec<String>>>::default());
        let sink = notes.clone();
        client.on_note = Box::new(move |note| sink.borrow_mut().push(note));
        Ok(Self { client, profile, secret, notes, subject: String::new(), last_event: None, user_lock, _permit })
    }

    /// For the connection's next request.
    pub fn keep(self, request: &HttpRequest) {
        self.notes.take();
        request.conn_data::<Kept>().map(|kept| kept.0.replace(Some(self)));
    }

    /// For an answer that outlasts its handler.
    pub fn take_client(&mut self) -> Client {
        let fresh = Client::new(self.client.endpoint().clone());
        let mut taken = std::mem::replace(&mut self.client, fresh);
        std::mem::swap(&mut taken.on_note, &mut self.client.on_note);
        taken
    }

    /// The server checks rights itself. This spares it the work of reading a request that it would refuse.
    pub fn require_admin(&self) -> Handled<()> {
        if self.profile.admin { Ok(()) } else { Err(Problem::new(StatusCode::FORBIDDEN, "only an admin can do that")) }
    }

    pub fn is_monitor(&self) -> bool {
        self.profile.user.is_none()
    }

    /// So that one user's connections cannot fill the server's memory.
    pub async fn turn_for(&self, request: &HttpRequest) -> Option<tokio::sync::OwnedMutexGuard<()>> {
        let stated =
            request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let is_large = request.headers().contains_key(header::TRANSFER_ENCODING) || stated > Some(SMALL_BODY_BYTES);
        if is_large { Some(self.user_lock.clone().lock_owned().await) } else { None }
    }

    pub fn target(&self) -> Handled<Target> {
        Ok(self.subject.parse()?)
    }

    pub fn take_warnings(&self) -> Vec<String> {
        let plain = |note: String| note.trim_start_matches("warning: ").trim_start_matches("note: ").into();
        self.notes.take().into_iter().map(plain).collect()
    }

    /// As after a login on the server's host, with nothing of the server's own process.
    pub fn context(&self) -> SubmitContext {
        let (Profile { user, home, .. }, notes) = (self.profile.clone(), self.notes.clone());
        let variables =
            [("PATH", Some(DEFAULT_PATH.into())), ("HOME", home.clone()), ("USER", user.clone()), ("LOGNAME", user)];
        SubmitContext {
            folder: home.map(Into::into).ok_or("you have no home on the server's host".into()),
            umask: 0o022,
            variables: variables.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect(),
            context: Vec::new(),
            has_files: false,
            on_note: Box::new(move |note| notes.borrow_mut().push(note)),
        }
    }
}
