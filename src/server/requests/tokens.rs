//! Making, listing and revoking tokens. A user can do so for their own.

use super::{Exchange, Served, refuse};
use crate::messages::batch::Change;
use crate::messages::queue::{QueueRequest, ToQueue};
use crate::messages::views::TokenView;
use crate::messages::wire::client::Reply;
use crate::messages::wire::hello::{Credential, Secret, TokenKind};
use crate::model::ids::Digest;
use crate::model::time::Timestamp;
use crate::net::token::Token;

const MOST_TOKENS_OF_A_USER: usize = 1000;

impl Exchange {
    pub(super) async fn token(&mut self, kind: TokenKind, user: Option<String>, tasks_only: bool) -> Served {
        let (own, cluster) = (self.caller.person.name.clone(), self.cluster.clone());
        let user = (kind == TokenKind::Client).then(|| user.unwrap_or(own.clone()));
        match &user {
            // Whoever holds a server's token gets the cluster's keys.
            None if kind == TokenKind::Server && own != cluster.settings.owner => {
                refuse!(Forbidden: "only {} can make a server's token", cluster.settings.owner)
            }
            None => self.require_admin(&format!("make a {kind}'s token"))?,
            Some(user) if *user == own && self.requester().is_admin => {}
            // A token cannot make another for its own user, or whoever stole one could outlast its revocation.
            Some(user) if *user == own && self.caller.token.is_some() => {
                refuse!("a token cannot make another; ask an admin")
            }
            Some(user) if *user == own && self.visible_tokens().await?.len() >= MOST_TOKENS_OF_A_USER => {
                refuse!("you have {MOST_TOKENS_OF_A_USER} tokens, which is the limit; revoke some")
            }
            Some(user) if *user == own => {}
            Some(_) if !cluster.settings.shared => {
                refuse!("this cluster serves only {own}; one that root starts serves all")
            }
            Some(user) if *user == cluster.settings.owner => {
                refuse!(Forbidden: "only {user} can make a token for {user}")
            }
            Some(user) => {
                self.require_admin("make a token for another user")?;
                self.check_user(user).await?;
            }
        }
        let token = cluster.membership.with_servers(Token {
            kind,
            secret: Secret::generate(),
            ..cluster.settings.owner_token.clone()
        });
        // The server's own user may have another name after a restore.
        let user = user.filter(|user| *user != cluster.settings.owner || cluster.settings.shared);
        let change = Change::Credential(
            token.secret.digest(),
            Credential { kind, user, tasks_only, created_at: Timestamp::now() },
        );
        self.request(|reply| QueueRequest::Record { changes: vec![change], reply }).await?;
        self.reply(Reply::Token(token.to_string()))
    }

    async fn visible_tokens(&self) -> Served<Vec<(Digest, TokenView)>> {
        let (by, owner) = (self.requester(), &self.cluster.settings.owner);
        let view = |(digest, Credential { kind, user, tasks_only, created_at }, nodes): (Digest, Credential, u64)| {
            let user = user.or((kind == TokenKind::Client).then(|| owner.clone()));
            (digest, TokenView { id: digest.short_hex(), kind, user, tasks_only, created_at, nodes })
        };
        let all = self.read(|store| Ok(store.credentials()?)).await?.into_iter().map(view);
        Ok(all.filter(|(_, view)| by.is_admin || view.user.as_ref() == Some(&by.name)).collect())
    }

    pub(super) async fn tokens(&mut self) -> Served {
        let tokens = self.visible_tokens().await?;
        self.reply(Reply::Tokens(tokens.into_iter().map(|(_, view)| view).collect()))
    }

    /// Revokes all of these tokens, or none if one of them cannot be revoked.
    pub(super) async fn revoke(&mut self, ids: Vec<String>) -> Served {
        let (known, mut digests) = (self.visible_tokens().await?, Vec::new());
        for id in ids {
            let Some((digest, _)) = known.iter().find(|(_, view)| view.id == id) else {
                refuse!(Missing: "there is no token {id}; `dunlin token list` shows their ids");
            };
            digests.push(*digest);
        }
        let changes = digests.iter().copied().map(Change::Revoked).collect();
        self.request(|reply| QueueRequest::Record { changes, reply }).await?;
        self.cluster.revoked.send_modify(|revoked| revoked.extend(&digests));
        digests.into_iter().for_each(|digest| self.cluster.queue.send(ToQueue::Revoked(digest)));
        Ok(())
    }
}
