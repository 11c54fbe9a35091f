//! Logging in to the dashboard, and out.

use super::{Exchange, Failure, Served, refuse};
use crate::exec::users;
use crate::messages::monitoring::Profile;
use crate::messages::wire::client::Reply;
use crate::model::locked;

impl Exchange {
    pub(super) fn log_in(&mut self) -> Served {
        if locked(&self.cluster.site).is_none() && !self.requester().is_admin {
            refuse!(Forbidden: "HTTP is off; an admin turns it on with `dunlin web`, or with `http` in the configuration");
        }
        let site = self.cluster.serve_http().map_err(|error| Failure::unable(format!("{error:#}")))?;
        self.reply(Reply::Invitation(site, self.cluster.logins.invite(&self.caller)))
    }

    pub(super) fn log_out(&mut self) -> Served {
        let ended = self.cluster.logins.end_all(&self.caller);
        self.cluster.revoked.send_modify(|revoked| revoked.extend(ended));
        Ok(())
    }

    pub(super) async fn profile(&mut self) -> Served {
        let by = self.requester();
        let (user, name) = (Some(by.name.clone()).filter(|name| !name.is_empty()), by.name);
        let home = tokio::task::spawn_blocking(move || users::home_of(&name)).await.ok().flatten();
        self.reply(Reply::Profile(Profile { user, admin: by.is_admin, home }))
    }
}
