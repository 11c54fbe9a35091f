//! Submitting, in a way that makes one job however often it is tried.

use std::time::{Duration, Instant};

use super::{Client, ClientError, RETRY_EVERY, pick};
use crate::messages::wire::client::{Flow, Reply, Request, Submission, Submitted};
use crate::model::text::OsText;

const RESUBMIT_FOR: Duration = Duration::from_secs(15);
/// A page of a sweep's rows is one commit, which other work shares. A row counts as no less than the second.
const PAGE_BYTES: (usize, usize) = (512 << 10, 128);

impl Client {
    pub async fn submit(&mut self, mut submission: Submission) -> Result<Submitted, ClientError> {
        let rows = std::mem::take(&mut submission.rows);
        let request = Request::Submit { submission: Box::new(submission), nonce: rand::random(), repeated: false };
        self.submit_once(request, &rows, async |client, request| client.ask(request, pick!(Submitted)).await).await
    }

    pub async fn submit_flow(&mut self, flow: Flow) -> Result<Submitted, ClientError> {
        let request = Request::Flow { flow: Box::new(flow), nonce: rand::random(), repeated: false };
        self.submit_once(request, &[], async |client, request| client.ask(request, pick!(Submitted)).await).await
    }

    /// Each is taken or rejected by itself. None can be a sweep, or stage files in.
    pub async fn submit_many(
        &mut self,
        submissions: Vec<Submission>,
    ) -> Result<Vec<Result<Submitted, String>>, ClientError> {
        let request = Request::SubmitMany { submissions, nonce: rand::random(), repeated: false };
        let result =
            |reply| if let Reply::Rejected(cause) = reply { Some(Err(cause)) } else { pick!(Submitted)(reply).map(Ok) };
        self.submit_once(request, &[], async |client, request| client.gather(request, result).await).await
    }

    /// If the answer is lost, asks again in a way that cannot make a second job.
    async fn submit_once<T>(
        &mut self,
        mut request: Request,
        rows: &[OsText],
        ask: impl AsyncFn(&mut Self, &Request) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        self.reach().await?;
        let mut lost_at = None;
        loop {
            let attempt = async {
                self.send_files(&mut request).await?;
                self.send_rows(rows).await?;
                ask(self, &request).await
            };
            match attempt.await {
                refusal @ Err(_) if self.was_turned_away && lost_at.is_none() => return refusal,
                Err(ClientError::Unreachable(cause))
                    if lost_at.get_or_insert_with(Instant::now).elapsed() > RESUBMIT_FOR =>
                {
                    return Err(ClientError::Unreachable(format!(
                        "{cause}. The job may or may not have been accepted"
                    )));
                }
                Err(ClientError::Unreachable(_)) => tokio::time::sleep(RETRY_EVERY).await,
                answer => return answer,
            }
            if let Request::Submit { repeated, .. }
            | Request::SubmitMany { repeated, .. }
            | Request::Flow { repeated, .. } = &mut request
            {
                *repeated = true;
            }
        }
    }

    async fn send_rows(&mut self, rows: &[OsText]) -> Result<(), ClientError> {
        let mut first = 1;
        for page in pages(rows) {
            self.tell(&Request::Rows { first, rows: page.to_vec() }).await?;
            first += page.len() as u32;
        }
        Ok(())
    }
}

/// A sweep's rows, in parts that are each one commit.
pub fn pages(rows: &[OsText]) -> impl Iterator<Item = &[OsText]> {
    let mut bytes = 0;
    rows.split_inclusive(move |row| {
        bytes += row.0.len().max(PAGE_BYTES.1);
        let is_full = bytes >= PAGE_BYTES.0;
        bytes = if is_full { 0 } else { bytes };
        is_full
    })
}
