//! Errands: processes of dunlin's own that run as a job's owner. Whatever touches a user's files, terminals or processes
//! happens here, so it has none of a daemon's privileges.

mod home;
mod members;
mod pmi;
mod staging;
mod step;
mod user_log;

use std::io::{self, Read, Write};

use anyhow::Context;

pub use self::home::at_home;
use crate::client::tunnel::{Heard, Tunnel};
use crate::client::{self, Client, ClientError};
use crate::messages::codec;
use crate::messages::errand::{TaskOrder, Work};
use crate::messages::tunnel::{FromStep, Rendezvous, ToStep};
use crate::model::limits::FRAME_BYTES;
use crate::net::endpoint::Endpoint;

/// Its runner ends it with the task, so it never gives the server up.
const TRIES: u32 = u32::MAX;

/// Returns the exit code.
pub fn within_task() -> u8 {
    let done = read_order().and_then(|order| client::block_on(carry_out(order))?);
    done.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        1
    })
}

fn read_order() -> anyhow::Result<TaskOrder> {
    let mut frame = Vec::new();
    io::stdin().read_to_end(&mut frame)?;
    codec::take_frame(&mut frame[..].into(), FRAME_BYTES)?.context("an errand needs an order")
}

async fn carry_out(TaskOrder { key, socket, folder, work }: TaskOrder) -> anyhow::Result<u8> {
    let endpoint = Endpoint::Socket(socket);
    let answer = async |call| {
        Tunnel::open(endpoint.clone(), Rendezvous { job: key.job, call, is_caller: false }, None, TRIES).await
    };
    match work {
        Work::Wait => std::future::pending().await,
        Work::Step { call, command, cpus, cpu_count } => {
            return step::serve(answer(call).await?, step::Site { folder, command, cpus, cpu_count }).await;
        }
        Work::Feed { call } => feed(answer(call).await?).await?,
        Work::StageIn { cache, ledger, items } => {
            std::env::set_current_dir(folder)?;
            staging::bring_in(Client::new(endpoint), key.job, &cache, ledger, items).await?
        }
        Work::Transfer { ledger, names, program } => {
            std::env::set_current_dir(folder)?;
            staging::transfer(Client::new(endpoint), key, &ledger, names, program).await?
        }
        Work::Restore { items } => {
            std::env::set_current_dir(folder)?;
            staging::restore(Client::new(endpoint), key, &items).await?
        }
        Work::StageOut { items, ledger, ending } => {
            std::env::set_current_dir(folder)?;
            staging::hand_in(Client::new(endpoint), key, items, ledger, ending).await?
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
