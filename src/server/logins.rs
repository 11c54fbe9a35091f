//! Who is logged in to the dashboard. A code from `dunlin web` works once, and is exchanged for a key.
//!
//! A login can do no more than the caller who asked for it, and ends with their token. All end when the server stops.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::caller::Caller;
use crate::messages::wire::hello::Secret;
use crate::model::ids::Digest;
use crate::model::limits::LOGIN_CODE_TIME;
use crate::model::locked;

/// A login ends this long after its last use.
const KEY_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The most logins that one user may have. The one that has lain unused longest gives way.
const MOST: usize = 100;

#[derive(Default)]
pub struct Logins(Mutex<HashMap<Digest, Login>>);

struct Login {
    caller: Caller,
    is_code: bool,
    ends: Instant,
}

impl Logins {
    pub fn invite(&self, caller: &Caller) -> Secret {
        let (code, now, mut logins) = (Secret::generate(), Instant::now(), locked(&self.0));
        logins.retain(|_, login| login.ends > now);
        let own = logins.iter().filter(|(_, login)| login.caller.is_same_as(caller));
        if own.clone().count() >= MOST {
            own.min_by_key(|(_, login)| login.ends).map(|(digest, _)| *digest).map(|digest| logins.remove(&digest));
        }
        let caller = Caller { origin: None, ..caller.clone() };
        logins.insert(code.digest(), Login { caller, is_code: true, ends: now + LOGIN_CODE_TIME });
        code
    }

    pub fn redeem(&self, code: Secret) -> Option<Secret> {
        let (key, now, mut logins) = (Secret::generate(), Instant::now(), locked(&self.0));
        logins.get(&code.digest()).filter(|login| login.is_code && login.ends > now)?;
        let caller = Caller { login: Some(key.digest()), ..logins.remove(&code.digest())?.caller };
        logins.insert(key.digest(), Login { caller, is_code: false, ends: now + KEY_LIFE });
        Some(key)
    }

    pub fn is_open(&self, key: Digest) -> bool {
        locked(&self.0).get(&key).is_some_and(|login| !login.is_code && login.ends > Instant::now())
    }

    /// The caller behind a login's key. Asking counts as a use of the login.
    pub fn caller(&self, key: Digest) -> Option<Caller> {
        let (now, mut logins) = (Instant::now(), locked(&self.0));
        let login = logins.get_mut(&key).filter(|login| !login.is_code && login.ends > now)?;
        login.ends = now + KEY_LIFE;
        Some(login.caller.clone())
    }

    /// Ends all of the caller's logins, and returns the digests of their keys and codes.
    pub fn end_all(&self, caller: &Caller) -> Vec<Digest> {
        locked(&self.0).extract_if(|_, login| login.caller.is_same_as(caller)).map(|(digest, _)| digest).collect()
    }
}
