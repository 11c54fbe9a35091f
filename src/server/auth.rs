//! Decides who a connection speaks for. docs/security.md gives the rules.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::Mutex;
use std::time::Instant;

use tokio::sync::watch;

use super::caller::{Caller, MONITOR, Trust};
use super::logins::Logins;
use super::readers::Readers;
use crate::exec::users;
use crate::messages::wire::hello::{Credential, Secret, TokenKind};
use crate::model::ids::Digest;
use crate::model::node::validate_user;
use crate::model::policy::{Person, Policy, ROOT};
use crate::model::staging::Origin;
use crate::net::unix;

/// A value, or the reason why the caller is turned away.
type AuthResult<T> = Result<T, String>;

/// What a peer has shown to prove who it is.
pub enum Proof {
    /// The peer is the server's own user, as shown by the kernel or by the token in the cluster's folder.
    Owner,
    Local(u32),
    /// Another server says that its kernel has named this user.
    Vouched(String),
    Token(Digest, Credential),
}

/// All that it takes to tell who is calling.
pub struct Authenticator {
    /// The user who started the server.
    pub owner: String,
    /// The digest of the secret in that user's own token.
    pub owner_secret: Digest,
    /// Whether the server serves every user, and not only its owner.
    pub shared: bool,
    pub policy: watch::Receiver<Arc<Policy>>,
    pub readers: Readers,
    pub logins: Arc<Logins>,
    pub names: Names,
}

/// A cache of the names of recent callers. A look-up and its change of thread would show in the time of a short job.
#[derive(Default)]
pub struct Names(Mutex<HashMap<u32, (Instant, String)>>);

impl Names {
    async fn of(&self, uid: u32) -> io::Result<String> {
        let known = || crate::model::locked(&self.0);
        let is_fresh = |(at, _): &(Instant, String)| at.elapsed() < users::KEPT_FOR;
        if let Some((_, name)) = known().get(&uid).filter(|entry| is_fresh(entry)) {
            return Ok(name.clone());
        }
        let (asked_at, name) = (Instant::now(), tokio::task::spawn_blocking(move || users::name_of(uid)).await??);
        known().retain(|_, entry| is_fresh(entry));
        known().insert(uid, (asked_at, name.clone()));
        Ok(name)
    }
}

impl Proof {
    pub async fn of(auth: &Authenticator, uid: Option<u32>, secret: Option<Secret>) -> io::Result<AuthResult<Self>> {
        // Comparing digests leaks nothing useful about the secret through timing.
        Ok(match (uid, secret.map(|secret| secret.digest())) {
            (Some(uid), _) if uid == unix::own_uid() => Ok(Self::Owner),
            (_, Some(digest)) if digest == auth.owner_secret => Ok(Self::Owner),
            (_, Some(digest)) => {
                let known = auth.readers.read(move |store| store.credential(digest)).await.map_err(io::Error::other)?;
                // A client's token without a user dates from when the cluster was personal. On a shared cluster it must
                // not come to stand for root.
                known
                    .filter(|known| !auth.shared || known.kind != TokenKind::Client || known.user.is_some())
                    .map(|known| Self::Token(digest, known))
                    .ok_or("the server does not know this token, or it was revoked".into())
            }
            (Some(uid), None) if auth.shared => Ok(Self::Local(uid)),
            (_, None) => Err("this cluster serves only the user who started it".into()),
        })
    }

    /// Checks that the proof lets a node join. Returns its token, or None for the server's own user.
    pub fn for_node(&self, auth: &Authenticator) -> AuthResult<Option<Digest>> {
        match self {
            Self::Owner => Ok(None),
            Self::Token(digest, known)
                if known.kind == TokenKind::Node
                    || (known.kind == TokenKind::Client
                        && known.user.as_ref().is_none_or(|user| *user == auth.owner)) =>
            {
                Ok(Some(*digest))
            }
            _ => Err("a node needs a node's token, which an admin makes with `dunlin token node`".into()),
        }
    }
}

impl Caller {
    pub async fn direct(auth: &Authenticator, proof: Proof) -> io::Result<AuthResult<Self>> {
        let (name, token) = match proof {
            Proof::Owner => (None, None),
            Proof::Local(uid) => (Some(auth.names.of(uid).await?), None),
            Proof::Vouched(name) => (Some(name), None),
            Proof::Token(_, Credential { kind: TokenKind::Server, .. }) => {
                return Ok(Err("a server's token only lets a server join".into()));
            }
            Proof::Token(_, Credential { kind: TokenKind::Node, .. }) => {
                return Ok(Err(
                    "a node's token only lets a node join; `dunlin token client` makes one for commands".into()
                ));
            }
            Proof::Token(digest, Credential { kind: TokenKind::Monitor, .. }) => {
                let person = Person { name: MONITOR.into(), groups: Vec::new() };
                return Ok(Ok(Self {
                    person,
                    token: Some(digest),
                    login: None,
                    trust: Trust::Onlooker,
                    host: None,
                    origin: None,
                }));
            }
            Proof::Token(digest, known) => (known.user, Some(digest)),
        };
        let person = person(auth, name.unwrap_or_else(|| auth.owner.clone())).await;
        Ok(person.map(|person| Self { person, token, login: None, trust: Trust::Direct, host: None, origin: None }))
    }

    /// Finds the caller behind an HTTP request, by a dashboard login's key or by a token.
    pub async fn of_web(auth: &Authenticator, secret: Option<Secret>) -> io::Result<AuthResult<Self>> {
        if let Some(login) = secret.and_then(|secret| auth.logins.caller(secret.digest())) {
            return Ok(person(auth, login.person.name.clone()).await.map(|person| Self { person, ..login }));
        }
        match Proof::of(auth, None, secret).await? {
            Ok(proof) => Self::direct(auth, proof).await,
            Err(_) => Ok(Err("this token or login is unknown, or has ended".into())),
        }
    }

    pub async fn relayed(
        auth: &Authenticator,
        proof: Proof,
        node: String,
        key: Secret,
        user: String,
    ) -> io::Result<AuthResult<Self>> {
        let token = match proof
            .for_node(auth)
            .and_then(|token| validate_user(&user).map(|()| token).map_err(|error| error.0))
        {
            Ok(token) => token,
            Err(cause) => return Ok(Err(cause)),
        };

        // Root can do anything on the cluster, so a node may speak for root only while it runs a task of root's anyway.
        let needs_task =
            matches!(&proof, Proof::Token(_, known) if known.tasks_only || (auth.shared && user == auth.owner));
        let (claimed, shared) = (user.clone(), auth.shared);
        let user = if shared { user } else { auth.owner.clone() };
        let reading = auth.readers.read(move |store| {
            let Some(record) = store.node(&node)?.filter(|record| record.key == key.digest()) else {
                return Ok(Err("this node is not a member of the cluster"));
            };
            let own = record.spec.unprivileged.as_deref();
            if (own.is_some() || !shared) && claimed != own.unwrap_or(ROOT) {
                return Ok(Err("this node serves only the user who started it"));
            }
            // Only a login node may start helpers. On a node that runs tasks, nothing may run for a user outside of
            // them.
            crate::store::Result::Ok(Ok((
                record.id,
                (record.spec.capacity.cpus == 0).then_some(Origin::LoginNode(node)),
            )))
        });
        let (host, origin) = match reading.await.map_err(io::Error::other)? {
            Ok((node, origin)) => (needs_task.then_some(node), origin),
            Err(cause) => return Ok(Err(cause.into())),
        };
        // An Agent that is root on the server's host, or has its folder, is trusted as far as the server is.
        let trust = if shared && token.is_none() { Trust::Direct } else { Trust::ThroughNode };
        Ok(person(auth, user).await.map(|person| Self { person, token, login: None, trust, host, origin }))
    }

    /// Checks again whether the node may speak for the caller. This comes before each request, since a connection can
    /// outlast a task.
    pub async fn renew(&mut self, auth: &Authenticator) -> crate::store::Result<()> {
        if let Some(node) = self.host {
            let user = self.person.name.clone();
            let has_task = auth.readers.read(move |store| store.hosts_user(node, &user)).await?;
            self.trust = if has_task { Trust::ThroughNode } else { Trust::Onlooker };
        }
        Ok(())
    }

    /// Whether the caller is an admin. Each request asks again, since the configuration may have changed.
    pub fn is_admin(&self, auth: &Authenticator) -> bool {
        match self.trust {
            Trust::Direct => self.person.name == auth.owner || auth.policy.borrow().admins.include(&self.person),
            Trust::ThroughNode => !auth.shared,
            Trust::Onlooker => false,
        }
    }
}

pub async fn person(auth: &Authenticator, name: String) -> AuthResult<Person> {
    let (policy, user) = (auth.policy.borrow().clone(), name.clone());
    if policy.groups().is_empty() {
        return Ok(Person { name, groups: Vec::new() });
    }
    let groups = tokio::task::spawn_blocking(move || users::groups_among(&user, policy.groups())).await;
    let groups = groups.unwrap_or_else(|panic| Err(panic.into()));
    Ok(Person {
        groups: groups.map_err(|error| format!("the server cannot look up the groups of {name}: {error}"))?,
        name,
    })
}
