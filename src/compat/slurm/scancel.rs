//! `scancel`.

use std::ffi::OsString;
use std::time::Duration;

use super::rows::{self, Filter};
use super::{quiet_client, read_options, users_named};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::client::{Client, pick};
use crate::compat::getopt::{Grammar, Options, split_list};
use crate::messages::wire::client::{Request, Watch, Watched};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::signal::{Reach, TaskSignal};
use crate::model::target::{Action, Selector, Target};

pub const GRAMMAR: Grammar = Grammar::of(
    "account=        A  yes    -  ACCOUNT
     batch           b  yes    -  BATCH
     clusters=       M  yes
     cluster=        -  clusters
     full            f  yes    -  FULL
     help            -  yes
     jobname=        -  name
     me              -  yes
     name=           n  yes    -  NAME
     nodelist=       w  yes
     partition=      p  yes    -  PARTITION
     qos=            q  yes    -  QOS
     signal=         s  yes
     state=          t  states -  STATE
     states=         -  yes
     usage           -  help
     user=           u  yes    -  USER
     verbose         v  yes
     version         V  yes
     ctld            -  idle
     hurry           H  idle
     quiet           Q  idle
     interactive     i  no     -  INTERACTIVE
     reservation=    R  no
     sibling=        -  no
     wckey=          -  no",
);
const FILTERS: [&str; 8] = ["account", "me", "name", "nodelist", "partition", "qos", "states", "user"];
/// Most tasks end at SIGTERM, and then the next `squeue` no longer has them running.
const ENDING_PATIENCE: Duration = Duration::from_millis(250);

pub async fn main(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(GRAMMAR, words)?;
    let options = GRAMMAR.read_variables("SCANCEL_")?.under(given);
    let ids: Vec<String> = operands.iter().flat_map(|word| split_list(&word.to_string_lossy())).collect();
    if let Some(step) = ids.iter().find(|id| id.contains('.')) {
        return Err(Failure::Usage(format!("one step, such as {step}, is not supported by dunlin; signal its srun")));
    }
    let signal = options.read("signal", TaskSignal::number_of)?.filter(|number| *number != libc::SIGKILL);
    let mut client = quiet_client(&place)?;
    let targets = select(&mut client, &ids, &options).await?;
    if targets.is_empty() {
        return Ok(());
    }
    if let Some(number) = signal {
        let reach = if options.has("full") {
            Reach::All
        } else if options.has("batch") {
            Reach::Command
        } else {
            Reach::Steps
        };
        return Ok(client.tell(&Request::Signal(targets, TaskSignal { number, reach })).await?);
    }
    let done = client.control(Action::Cancel, Selector { targets, ..Selector::default() }).await?;
    if !done.ending.is_empty() {
        let watch = Watch {
            watched: Watched::Resolved(done.ending),
            progress: false,
            output: None,
            cancel_on_disconnect: false,
        };
        let _ = tokio::time::timeout(ENDING_PATIENCE, client.tell(&Request::Watch(watch))).await;
    }
    Ok(())
}

/// A job that is unknown, or has ended, is no error.
async fn select(client: &mut Client, ids: &[String], options: &Options) -> Result<Vec<Target>, Failure> {
    // An empty variable in `scancel -u "$WHO"` must not come to mean everyone.
    let is_filter = |name: &&str| !options.list(name).is_empty() || (*name == "me" && options.has(name));
    if ids.is_empty() && !FILTERS.iter().any(is_filter)
        || FILTERS.iter().any(|name| options.has(name) && !is_filter(name))
    {
        return Err(Failure::Usage("No job identification provided".into()));
    }
    let mut query = CompatListingQuery {
        targets: rows::parse_ids(ids)?,
        users: users_named(options),
        names: options.list("name"),
        is_summary: true,
        ..CompatListingQuery::default()
    };
    if ids.is_empty() && query.users.is_empty() {
        query.users.extend(
            Some(client.ask(&Request::Profile, pick!(Profile)).await?)
                .filter(|me| !me.admin)
                .map(|me| me.user.unwrap_or_default()),
        );
    }
    let (filter, mut targets, named) = (Filter::read(options)?, Vec::new(), query.targets.clone());
    let is_whole =
        !options.has("states") && !options.has("nodelist") && named.iter().all(|target| target.tasks.is_none());
    let keep = |row: rows::Row| {
        targets.extend(filter.admits(&row).then(|| if is_whole { row.job().id.into() } else { row.target() }));
        Ok(())
    };
    rows::each(client, query, keep).await?;
    targets.dedup();
    for (id, target) in ids.iter().zip(&named).filter(|_| options.has("verbose")) {
        say!("scancel: Terminating job {id}");
        if targets.iter().all(|found: &Target| found.jobs != target.jobs) {
            say!("scancel: error: Kill job error on job id {id}: Invalid job id specified, or it has ended");
        }
    }
    Ok(targets)
}
