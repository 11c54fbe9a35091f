//! The one way to reach an actor. It adds what actix lacks: depth, wait and handler time, and surviving a panic.
//!
//! Mailboxes are unbounded and drop nothing. What bounds them is credit: a client has one request open, a node one
//! report, a shard one offer, and the Store one batch.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::dev::channel::{self, AddressReceiver};
use actix::{Actor, ActorContext, Addr, Context, Handler, Message, Recipient};

use super::meter::Meter;
use crate::messages::activity::Activity;

/// An actor that never runs dry still gets to `drained` this often.
const DRAIN_EVERY: Duration = Duration::from_millis(1);

pub trait Behaviour: Sized + Unpin + 'static {
    type Message: Send + 'static;

    fn handle(&mut self, message: Self::Message, this: &mut This<Self>);

    fn activity(_message: &Self::Message) -> Activity {
        Activity::plain("a message")
    }

    /// For work that several messages can share, such as a commit.
    fn drained(&mut self, _this: &mut This<Self>) {}

    /// After a panic the state is suspect: rebuild it, or stop.
    fn recover(&mut self, this: &mut This<Self>);
}

/// Where to send an actor its messages. It names only their type, so a sender need not know the actor.
pub struct Mailbox<M: Send + 'static> {
    address: Arc<Recipient<Letter<M>>>,
    gauge: Arc<Gauge>,
}

struct Gauge {
    name: String,
    depth: AtomicU64,
    meter: Arc<Meter>,
}

/// The receiving end of a mailbox whose actor has not started. Actors that know each other are wired up this way.
pub struct Unstarted<B: Behaviour> {
    receiver: AddressReceiver<Shell<B>>,
    mailbox: Mailbox<B::Message>,
}

/// An actor's handle on itself.
pub struct This<B: Behaviour> {
    pub mailbox: Mailbox<B::Message>,
    stopping: bool,
}

struct Shell<B: Behaviour> {
    behaviour: B,
    this: This<B>,
    /// Time in handlers since `drained` last ran.
    undrained: Duration,
}

struct Letter<M> {
    message: M,
    sent: Instant,
    _counted: Counted,
}

/// Counts a letter for as long as it exists, so that one that is dropped with its actor does not stay in the depth.
struct Counted(Arc<Gauge>);

impl<M: Send + 'static> Mailbox<M> {
    pub fn new<B: Behaviour<Message = M>>(name: impl Into<String>, meter: Arc<Meter>) -> (Self, Unstarted<B>) {
        let (sender, receiver) = channel::channel(0);
        let gauge = Arc::new(Gauge { name: name.into(), depth: AtomicU64::new(0), meter });
        let mailbox = Self { address: Arc::new(Addr::<Shell<B>>::new(sender).recipient()), gauge };
        (mailbox.clone(), Unstarted { receiver, mailbox })
    }

    /// A message to an actor that has stopped is dropped.
    pub fn send(&self, message: M) {
        self.gauge.depth.fetch_add(1, Ordering::Relaxed);
        let sent = Instant::now();
        self.gauge.meter.note_arrival(sent);
        self.address.do_send(Letter { message, sent, _counted: Counted(self.gauge.clone()) });
    }

    pub fn send_after(&self, delay: Duration, message: M) {
        self.send_when(async move {
            tokio::time::sleep(delay).await;
            message
        });
    }

    /// Runs `work` on the current Arbiter, and sends its result.
    pub fn send_when(&self, work: impl Future<Output = M> + 'static) {
        let mailbox = self.clone();
        actix_rt::spawn(async move { mailbox.send(work.await) });
    }

    pub fn name(&self) -> &str {
        &self.gauge.name
    }
}

impl<M: Send + 'static> Clone for Mailbox<M> {
    fn clone(&self) -> Self {
        Self { address: self.address.clone(), gauge: self.gauge.clone() }
    }
}

impl<B: Behaviour> Unstarted<B> {
    /// On the current Arbiter.
    pub fn start(self, behaviour: B) {
        self.mailbox.gauge.meter.actors.fetch_add(1, Ordering::Relaxed);
        let this = This { mailbox: self.mailbox, stopping: false };
        Context::with_receiver(self.receiver).run(Shell { behaviour, this, undrained: Duration::ZERO });
    }
}

impl<B: Behaviour> This<B> {
    pub fn stop(&mut self) {
        self.stopping = true;
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.depth.fetch_sub(1, Ordering::Relaxed);
        self.0.meter.depth.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<B: Behaviour> Drop for Shell<B> {
    fn drop(&mut self) {
        self.this.mailbox.gauge.meter.actors.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<B: Behaviour> Actor for Shell<B> {
    type Context = Context<Self>;
}

impl<M> Message for Letter<M> {
    type Result = ();
}

impl<B: Behaviour> Handler<Letter<B::Message>> for Shell<B> {
    type Result = ();

    fn handle(&mut self, Letter { message, sent, _counted }: Letter<B::Message>, context: &mut Context<Self>) {
        drop(_counted);
        let Self { behaviour, this, undrained } = self;
        if this.stopping {
            return;
        }
        let began = Instant::now();
        this.mailbox.gauge.meter.begin(|| B::activity(&message), began);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            this.mailbox.gauge.meter.count();
            behaviour.handle(message, this);
            *undrained += began.elapsed();
            if this.mailbox.gauge.depth.load(Ordering::Relaxed) == 0 || *undrained >= DRAIN_EVERY {
                *undrained = Duration::ZERO;
                behaviour.drained(this);
            }
        }));
        let gauge = &this.mailbox.gauge;
        gauge.meter.record(&gauge.name, began - sent, began);
        if outcome.is_err() {
            tracing::error!(actor = gauge.name, "restarting after a panic");
            gauge.meter.restarts.fetch_add(1, Ordering::Relaxed);
            behaviour.recover(this);
        }
        if this.stopping {
            context.stop();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    struct Adder(u32);

    impl Behaviour for Adder {
        type Message = (u32, oneshot::Sender<u32>);

        fn handle(&mut self, (addend, reply): Self::Message, _: &mut This<Self>) {
            self.0 = self.0.checked_add(addend).expect("overflow");
            reply.send(self.0).unwrap();
        }

        fn recover(&mut self, _: &mut This<Self>) {
            self.0 = 0;
        }
    }

    #[test]
    fn a_panic_is_counted_and_keeps_the_mailbox() {
        actix_rt::System::new().block_on(async {
            let meter = Meter::single("adder");
            let (mailbox, unstarted) = Mailbox::new("adder", meter.clone());
            let [first, second, third] = [5, u32::MAX, 2].map(|addend| {
                let (reply, sum) = oneshot::channel();
                mailbox.send((addend, reply));
                sum
            });
            assert_eq!(meter.view().depth, 3);
            unstarted.start(Adder(0));
            assert_eq!([first.await.ok(), second.await.ok(), third.await.ok()], [Some(5), None, Some(2)]);
            let view = meter.view();
            assert_eq!((view.depth, view.handled, view.restarts), (0, 3, 1));
        });
    }
}
