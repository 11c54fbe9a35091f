//! Helpers: processes of dunlin's own that run as a job's owner. Whatever touches a user's files, terminals or processes
//! happens here, so it has none of a daemon's privileges.

mod home;
mod pmi;
mod processes;
mod staging;
mod step;

use std::io::{self, Read, Write};

use anyhow::Context;

pub use self::home::at_home;
use crate::client::tunnel::{Heard, Tunnel};
use crate::client::{self, Client, ClientError};
use crate::messages::wire::codec;
use crate::messages::wire::helper::{TaskHelperRequest, Work};
use crate::messages::wire::tunnel::{FromStep, Rendezvous, ToStep};
use crate::model::limits::FRAME_BYTES;
use crate::net::endpoint::Endpoint;

/// A helper tries to reach the server for ever, since its runner ends it with the task.
const TRIES: u32 = u32::MAX;

/// The main function of a helper that a runner has started. Returns the exit code.
pub fn within_task() -> u8 {
    let done = read_request().and_then(|order| client::block_on(carry_out(order))?);
    done.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        1
    })
}

fn read_request() -> anyhow::Result<TaskHelperRequest> {
    let mut frame = Vec::new();
    io::stdin().read_to_end(&mut frame)?;
    codec::take_frame(&mut frame[..].into(), FRAME_BYTES)?.context("a helper needs a request on stdin")
}

async fn carry_out(TaskHelperRequest { key, socket, folder, work }: TaskHelperRequest) -> anyhow::Result<u8> {
    let endpoint = Endpoint::Socket(socket);
    let answer = async |attach_id| {
        Tunnel::open(endpoint.clone(), Rendezvous { job: key.job, attach_id, is_caller: false }, None, TRIES).await
    };
    match work {
        Work::Wait => std::future::pending().await,
        Work::Step { attach_id, command, cpus, cpu_count } => {
            return step::serve(answer(attach_id).await?, step::StepContext { folder, command, cpus, cpu_count }).await;
        }
        Work::Feed { attach_id } => feed(answer(attach_id).await?).await?,
        Work::StageIn { cache, manifest, items } => {
            std::env::set_current_dir(folder)?;
            staging::bring_in(Client::new(endpoint), key.job, &cache, manifest, items).await?
        }
        Work::Transfer { manifest, names, program } => {
            std::env::set_current_dir(folder)?;
            staging::transfer(Client::new(endpoint), key, &manifest, names, program).await?
        }
        Work::Restore { items } => {
            std::env::set_current_dir(folder)?;
            staging::restore(Client::new(endpoint), key, &items).await?
        }
        Work::StageOut { items, manifest, ending } => {
            std::env::set_current_dir(folder)?;
            staging::hand_in(Client::new(endpoint), key, items, manifest, ending).await?
        }
    }
    Ok(0)
}

async fn feed(mut tunnel: Tunnel<ToStep, FromStep>) -> Result<(), ClientError> {
    loop {
        // Writing fails only once the task wants no more.
        if let Heard::Message(ToStep::Input(data)) = tunnel.next().await?
            && (data.is_empty() || io::stdout().write_all(&data).and_then(|()| io::stdout().flush()).is_err())
        {
            return Ok(());
        }
    }
}
