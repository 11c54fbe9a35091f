//! Waiting for a server that has gone away in the middle of a long answer.

use std::time::{Duration, Instant};

use super::{ClientError, RETRY_EVERY};

const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Outage {
    /// A cluster that was never reached is not waited for.
    was_reached: bool,
    since: Option<Instant>,
}

impl Outage {
    pub fn end(&mut self) {
        *self = Self { was_reached: true, since: None };
    }

    /// Returns once it is time to try again, or else the error. `tell` hears of each outage once.
    pub async fn sit_out<E: From<ClientError>>(
        &mut self,
        error: ClientError,
        tell: impl FnOnce(ClientError) -> Result<(), E>,
    ) -> Result<(), E> {
        let is_passing = self.was_reached && matches!(error, ClientError::Unreachable(_));
        if !is_passing || self.since.is_some_and(|at| at.elapsed() > PATIENCE) {
            return Err(error.into());
        }
        if self.since.is_none() {
            self.since = Some(Instant::now());
            tell(error)?;
        }
        tokio::time::sleep(RETRY_EVERY).await;
        Ok(())
    }
}
