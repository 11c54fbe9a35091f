//! Requests about the cluster as a whole: its nodes, limits, shares and configuration.

use std::time::Duration;

use super::{Exchange, Served, refuse};
use crate::exec::users;
use crate::messages::queue::{self, NodeChangeError, QueueRequest};
use crate::messages::wire::client::{NodeAction, Reply};
use crate::model::limits::NAME_BYTES;
use crate::model::node::{Window, validate_user};
use crate::model::policy::Limits;
use crate::model::pool::PoolSettings;
use crate::model::time::Timestamp;

const CLOCKS_DIFFER_BY: Duration = Duration::from_secs(300);
const MOST_NAMED: usize = 10;

impl Exchange {
    pub(super) async fn change_nodes(&mut self, action: NodeAction, names: Vec<String>) -> Served {
        match &action {
            NodeAction::Drain { reason } | NodeAction::DrainAt(Window { reason, .. }) if reason.len() > NAME_BYTES => {
                refuse!("a reason may have {NAME_BYTES} bytes at most")
            }
            NodeAction::DrainAt(window)
                if window.until.is_some_and(|until| until <= window.from.max(Timestamp::now())) =>
            {
                refuse!("the maintenance would end before it begins, or has ended already")
            }
            NodeAction::DrainAt(window) if Timestamp::now().since(window.from) > CLOCKS_DIFFER_BY => {
                refuse!("{} has passed; to drain now, leave --at out", window.from)
            }
            NodeAction::Reserve(Some(user)) => self.check_user(user).await?,
            _ => {}
        }
        match self.request(|reply| QueueRequest::ChangeNodes { action, names, reply }).await? {
            Ok(()) => Ok(()),
            Err(NodeChangeError::UnknownNode(name)) => refuse!(Missing: "there is no node named {name}"),
            Err(NodeChangeError::Invalid(cause)) => Err(cause.into()),
        }
    }

    pub(super) async fn add_pool(&mut self, settings: PoolSettings) -> Served {
        let name = settings.validate().map(|()| settings.name.clone())?;
        if !self.cluster.autoscaling.add(settings).await.map_err(unstored)? {
            refuse!("there is a pool named {name} already; choose another with --name");
        }
        Ok(())
    }

    pub(super) async fn remove_pool(&mut self, name: String, force: bool) -> Served {
        if !self.cluster.pools.remove(&name, force).await.map_err(unstored)? {
            refuse!(Missing: "there is no pool named {name}");
        }
        Ok(())
    }

    pub(super) fn list_pools(&mut self) -> Served {
        self.reply(Reply::Pools(self.cluster.pools.all().into_iter().map(Into::into).collect()))
    }

    pub(super) async fn vacate_pools(&mut self) -> Served {
        self.cluster.pools.vacate().await;
        self.list_pools()
    }

    pub(super) async fn remove_server(&mut self, name: String) -> Served {
        let Some(replica) = &self.cluster.replica else { refuse!("this cluster has only one server") };
        replica.remove(&name).await.map_err(super::Failure::invalid)?;
        self.cluster.membership.tell_nodes();
        Ok(())
    }

    /// The server's host need not know the cluster's users, so an unknown one is only remarked on.
    pub(super) async fn check_user(&mut self, user: &str) -> Served {
        validate_user(user)?;
        let name = user.to_owned();
        if !tokio::task::spawn_blocking(move || users::exists(&name)).await.unwrap_or(false) {
            self.reply(Reply::Note(format!("the server's host knows no user {user}")))?;
        }
        Ok(())
    }

    pub(super) async fn cap(&mut self, user: String, limits: Option<Limits>) -> Served {
        self.check_user(&user).await?;
        self.request(|reply| QueueRequest::SetCap { user, limits, reply }).await
    }

    pub(super) async fn reload(&mut self) -> Served {
        let stale = self
            .cluster
            .reload()
            .await
            .map_err(|cause| super::Failure::invalid(format!("{cause}; nothing has changed")))?;
        if !stale.is_empty() {
            self.reply(Reply::Note(format!("these take effect only when the server restarts: {}", stale.join(", "))))?;
        }
        let policy = self.cluster.policy();
        let unknown = tokio::task::spawn_blocking(move || {
            policy.names().filter(|name| !users::exists(name)).take(MOST_NAMED).collect::<Vec<_>>().join(", ")
        });
        if let Some(unknown) = unknown.await.ok().filter(|unknown| !unknown.is_empty()) {
            self.reply(Reply::Note(format!("the server's host knows no {unknown}")))?;
        }
        for empty in self
            .request(|reply| QueueRequest::Partitions { reply })
            .await?
            .iter()
            .filter(|partition| partition.nodes == 0)
        {
            self.reply(Reply::Note(format!("the partition {} has no nodes", empty.name)))?;
        }
        Ok(())
    }

    /// Asks the Queue for a listing that only it knows, and passes that on to the client.
    pub(super) async fn show<T>(&mut self, ask: fn(queue::Reply<T>) -> QueueRequest, reply: fn(T) -> Reply) -> Served {
        let view = self.request(ask).await?;
        self.reply(reply(view))
    }

    pub(super) async fn usage(&mut self, since: Option<Duration>, by_account: bool) -> Served {
        let now = Timestamp::now();
        let since = since.map_or(Timestamp(0), |age| now.minus(age));
        let usage = self.read(move |store| Ok(store.usage(since, now, by_account)?)).await?;
        self.reply(Reply::Usage(usage))
    }
}

fn unstored(error: std::io::Error) -> super::Failure {
    super::Failure::unable(format!("the server cannot store its pools: {error}"))
}
