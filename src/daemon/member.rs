//! The life of a server that is one of several: joining, following, leading, and leaving.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};

use crate::messages::wire::hello::Role;
use crate::messages::wire::raft::{Application, Decision, FOUNDER, RaftIdentity};
use crate::net::endpoint::Endpoint;
use crate::net::folder::{Folder, write_durably};
use crate::net::token::Token;
use crate::server::raft::Replica;
use crate::store::Location;
use crate::store::replica::Log;

const RETRY_AFTER: Duration = Duration::from_millis(100);
const REACH_WITHIN: Duration = Duration::from_secs(20);

#[derive(PartialEq)]
pub enum End {
    Stop,
    /// As after a crash, which is the one way in which the actors end. Tasks go on.
    Restart,
}

/// Asks until there is an answer that lasts.
async fn apply(token_file: &Path, application: &Application) -> anyhow::Result<Decision> {
    let (endpoint, mut heard_at, mut said) = (Endpoint::Token(Token::read(token_file)?), Instant::now(), String::new());
    loop {
        let asking = async {
            let mut connection = endpoint.connect(Role::Applicant(application.clone())).await?;
            connection.flush().await?;
            connection.receive().await?.ok_or_else(|| std::io::Error::other("it closed the connection"))
        };
        match asking.await {
            Ok(Decision::Refused { message, passing: false }) => bail!("cannot join the cluster {endpoint}: {message}"),
            Ok(Decision::Refused { message, passing: true }) => {
                if message != said {
                    tracing::info!("waiting to join: {message}");
                }
                (heard_at, said) = (Instant::now(), message);
            }
            Ok(decision) => return Ok(decision),
            Err(error) if heard_at.elapsed() > REACH_WITHIN => bail!("cannot reach the cluster {endpoint}: {error}"),
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

pub async fn obtain_keys(
    folder: &Folder,
    store: &Location,
    token_file: &Path,
    application: &Application,
) -> anyhow::Result<()> {
    if store.database().exists() {
        bail!("{} holds a cluster of its own; a server joins from an empty folder", folder.0.display());
    }
    let Decision::Keys { cluster, keys } = apply(token_file, application).await? else {
        bail!("the cluster sent no keys")
    };
    write_durably(&folder.keys(), &keys)?;
    Ok(Log::create(store, RaftIdentity { cluster, id: rand::random_range(FOUNDER + 1..u64::MAX) })?)
}

pub async fn run(
    replica: &Replica,
    token_file: Option<&Path>,
    application: Application,
    lead: impl Future<Output = anyhow::Result<End>>,
    stop_requested: impl Future<Output = ()>,
) -> anyhow::Result<End> {
    // After a restart through /proc/self/exe, it would be listed as "exe".
    rustix::thread::set_name(c"dunlin")?;
    let joining = async {
        if replica.identity.id != FOUNDER && !replica.log.was_admitted()? {
            match token_file {
                Some(file) => apply(file, &Application { identity: Some(replica.identity), ..application })
                    .await
                    .map(|_| tracing::info!("joined the cluster"))?,
                None => tracing::warn!("this server may not have finished joining; if so, start it with --join again"),
            }
        }
        std::future::pending().await
    };
    let end = tokio::select! {
        biased;
        () = stop_requested => Ok(End::Stop),
        cause = replica.failure() => Err(anyhow!("this server cannot keep its copy of the cluster: {cause}")),
        removed = replica.removal() => removed.map(|()| {
            tracing::warn!("this server has been removed from the cluster; delete its folder, which holds the cluster's keys");
            End::Stop
        }),
        failed = joining => failed,
        end = lead => end.inspect(|_| tracing::warn!("this server no longer leads, and starts afresh")),
    };
    if !matches!(end, Ok(End::Restart)) {
        replica.hand_over().await;
    }
    end
}
