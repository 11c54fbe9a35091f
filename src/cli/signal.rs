//! `signal`.

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::client::pick;
use crate::messages::wire::client::Request;
use crate::model::signal::{Reach, TaskSignal};
use crate::model::target::Target;

#[derive(Args)]
pub struct SendSignal {
    /// The signal, as in USR1, SIGTERM or 10, and jobs or tasks. A number for the signal comes last
    #[arg(value_name = "JOB[.TASK]... SIGNAL", required = true)]
    words: Vec<String>,
    /// The signal, if it is not among the other words
    #[arg(short, long, value_name = "SIGNAL")]
    signal: Option<String>,
    /// The command's process group; only the command; the steps that `exec` has started, on every node; or all of these
    #[arg(long, value_name = "group|command|steps|all", default_value = "group")]
    to: Reach,
}

impl SendSignal {
    pub async fn execute(mut self, place: &Place) -> Done {
        let at = self.words.iter().position(|word| TaskSignal::named(word).is_some()).unwrap_or(self.words.len() - 1);
        let word = self.signal.unwrap_or_else(|| self.words.remove(at));
        let number = TaskSignal::number_of(&word);
        let Some(number) = number.filter(|_| !self.words.is_empty()) else {
            return Err(Failure::Usage("name jobs and a signal, as in `dunlin signal 7 USR1`".into()));
        };
        let targets = self.words.iter().map(|word| word.parse()).collect::<Result<Vec<Target>, _>>()?;
        let request = Request::Signal(targets, TaskSignal { number, reach: self.to });
        match place.client()?.ask(&request, pick!(Signalled)).await? {
            0 => Err(Failure::Refused("none of these tasks is running on a node that is in contact".into())),
            count => {
                say!("signalled: {}", plural(count, "task"));
                Ok(())
            }
        }
    }
}
