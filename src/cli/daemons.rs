//! `server` and `agent`: their flags, laid over the configuration file.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use crate::client::options::job::parse_pair;
use crate::daemon::config::{
    Config, LogConfig, Reread, parse_advertise, parse_http, parse_listen, parse_node_name, parse_shards,
};
use crate::daemon::launch::Launch;
use crate::daemon::logging::{self, LogFormat};
use crate::daemon::{agent, allocation, server};
use crate::model::Invalid;
use crate::model::pool;
use crate::model::time::Timestamp;
use crate::model::units::{parse_duration, parse_size};

#[derive(Args)]
pub struct Common {
    /// A TOML file of settings; flags win over it
    #[arg(long, value_name = "FILE", display_order = 100)]
    pub config: Option<PathBuf>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT", env = "DUNLIN_LOG_FORMAT", display_order = 101)]
    pub log_format: Option<LogFormat>,
    /// error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL", env = "DUNLIN_LOG_LEVEL", display_order = 102)]
    pub log_level: Option<tracing::Level>,
}

impl Common {
    pub fn load(&self) -> Result<Config, Invalid> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.log =
            LogConfig { format: self.log_format.or(config.log.format), level: self.log_level.or(config.log.level) };
        Ok(config)
    }
}

#[derive(Args)]
pub struct ServerFlags {
    /// Where nodes connect, such as 0.0.0.0:7411 [default: loopback, on a free port that is kept]
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    pub listen: Option<SocketAddr>,
    /// The name or address that tokens give for this host [default: its addresses]
    #[arg(long, value_name = "HOST", value_parser = parse_advertise)]
    pub advertise: Option<String>,
    /// Serve the dashboard, the API and /metrics: on a port of loopback, or with TLS on an address such as 0.0.0.0:7412
    #[arg(long, value_name = "[HOST:]PORT", value_parser = parse_http)]
    pub http: Option<SocketAddr>,
    /// How many negotiators share the nodes [default: 2 to 8, by this host's CPUs]
    #[arg(long, value_name = "N", value_parser = parse_shards, display_order = 600)]
    pub shards: Option<usize>,
    /// Admit simulated nodes, which report success without running anything
    #[arg(long, display_order = 601)]
    pub allow_simulated: bool,
}

#[derive(Args)]
pub struct Capacity {
    /// CPUs that the node offers, which may exceed the real count; 0 makes a login host [default: detected]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Memory that the node offers, as in 64G [default: detected]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub mem: Option<u64>,
}

#[derive(Args)]
pub struct Server {
    #[command(flatten)]
    flags: ServerFlags,
    /// Become one of a cluster's servers, with the token from `dunlin token server` in this file
    #[arg(long, value_name = "FILE")]
    join: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    #[arg(long, hide = true, default_value = "foreground")]
    launch: Launch,
}

impl Server {
    pub fn execute(self, place: &Place) -> Done {
        crate::daemon::ignore_early_signals();
        let (launch, has_file) = (self.launch, self.common.config.is_some());
        let read: Reread = Arc::new(move || self.read());
        let config = read()?;
        serve(launch, &config.log.clone(), server::run(&place.folder()?, config, has_file.then_some(read), launch))
    }

    fn read(&self) -> Result<Config, Invalid> {
        let (mut config, flags) = (self.common.load()?, &self.flags);
        let server = &mut config.server;
        server.listen = flags.listen.or(server.listen);
        server.advertise = flags.advertise.clone().or(server.advertise.take());
        server.join = self.join.clone().or(server.join.take());
        server.http = flags.http.or(server.http);
        server.shards = flags.shards.or(server.shards);
        server.allow_simulated |= flags.allow_simulated;
        Ok(config)
    }
}

#[derive(Args)]
pub struct Agent {
    /// A file with the token from `dunlin token node` [default: DUNLIN_TOKEN, else the server in this folder]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The node's name [default: the host's]
    #[arg(long, value_parser = parse_node_name)]
    name: Option<String>,
    #[command(flatten)]
    capacity: Capacity,
    /// GPUs that the node has [default: detected]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// A counted resource that the node has
    #[arg(long = "resource", value_name = "NAME=N", value_parser = parse_pair::<u64>)]
    resources: Vec<(String, u64)>,
    /// A label that describes the node
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String>)]
    labels: Vec<(String, String)>,
    /// Have left within this time: start no task whose limit ends later, and hand the others back
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Take CPUs, memory, GPUs and time from the job of Slurm, PBS or Grid Engine that this runs in
    #[arg(long)]
    in_allocation: bool,
    /// Be COUNT simulated nodes, NAME-0 and on, that start no process: `sleep N` takes N seconds, and all else succeeds at once
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..), display_order = 600)]
    simulate: Option<u32>,
    #[command(flatten)]
    common: Common,
    #[arg(long, hide = true, default_value = "foreground")]
    launch: Launch,
}

impl Agent {
    pub fn execute(self, place: &Place) -> Done {
        crate::daemon::ignore_early_signals();
        let (launch, simulate, has_file) = (self.launch, self.simulate, self.common.config.is_some());
        let (time, in_allocation) = (self.time, self.in_allocation);
        let read: Reread = Arc::new(move || self.read());
        let mut config = read()?;
        let left = in_allocation.then(|| allocation::take_over(&mut config.agent)).transpose()?.flatten();
        let left = left.into_iter().chain(time).min();
        config.agent.expires_at = left.map(|left| Timestamp::now().plus(left.saturating_sub(pool::margin(left))));
        serve(
            launch,
            &config.log,
            agent::run(&place.folder()?, config.agent, has_file.then_some(read), simulate, launch),
        )
    }

    fn read(&self) -> Result<Config, Invalid> {
        let mut config = self.common.load()?;
        let agent = &mut config.agent;
        agent.token_file = self.token_file.clone().or(agent.token_file.take());
        agent.name = self.name.clone().or(agent.name.take());
        agent.cpus = self.capacity.cpus.or(agent.cpus);
        agent.mem = self.capacity.mem.or(agent.mem);
        agent.gpus = self.gpus.or(agent.gpus);
        agent.resources.extend(self.resources.clone());
        agent.labels.extend(self.labels.clone());
        Ok(config)
    }
}

fn serve(launch: Launch, log: &LogConfig, daemon: impl Future<Output = anyhow::Result<()>>) -> Done {
    launch.detach()?;
    logging::start(log);
    let system = actix_rt::System::new();
    let ended = system.block_on(daemon);
    // Dropping it would wait for blocking work, whose results nobody needs now.
    std::mem::forget(system);
    ended.map_err(|error| {
        launch.announce_failure(&error);
        if log.format == Some(LogFormat::Json) {
            tracing::error!("{error:#}");
            return Failure::Exit(if error.is::<Invalid>() { 2 } else { 1 });
        }
        error.into()
    })
}
