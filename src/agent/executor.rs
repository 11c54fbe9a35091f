//! What the Agent needs of whatever runs its node's tasks: real runners, or simulated ones.

use super::state::{AgentState, Start};
use crate::actors::mailbox::Mailbox;
use crate::messages::agent::ToAgentActor;
use crate::messages::wire::node::Event;
use crate::messages::wire::runner::{StopCause, ToRunner};
use crate::model::ids::AttemptKey;

pub type AgentMailbox<E> = Mailbox<ToAgentActor<<E as Executor>::Event>>;

/// Its methods run on the thread that sends the node's heartbeats, so none of them may wait for a disk.
pub trait Executor: Sized + Unpin + 'static {
    type Event: Send + 'static;

    fn start(&mut self, start: Start, state: &mut AgentState, agent: &AgentMailbox<Self>);
    fn stop(&mut self, key: AttemptKey, cause: StopCause, state: &mut AgentState, agent: &AgentMailbox<Self>);
    fn handle(&mut self, event: Self::Event, state: &mut AgentState, agent: &AgentMailbox<Self>);
    /// Called after every batch of messages, to follow changes in the lease and in unsent output.
    fn follow(&mut self, state: &mut AgentState, agent: &AgentMailbox<Self>);
    /// Passes an attach request or a signal on to the attempt's runner.
    fn command_runner(&mut self, _key: AttemptKey, _message: ToRunner) {}
    /// Called on each welcome, with whether the server has tasks run as their owners.
    fn set_shared(&mut self, _shared: bool) {}

    /// Reads the output that a report points at, and answers with [`ToAgentActor::Loaded`] for that connection.
    fn load(&mut self, report: Vec<Event>, connection: u64, agent: &AgentMailbox<Self>) {
        agent.send(ToAgentActor::Loaded(connection, Ok(report)));
    }
}
