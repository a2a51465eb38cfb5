//! Who may go on: any number of forwards, or one update; and one thread at a time at the guard.
//!
//! It is no lock of the usual kind. Its holders call into their engine's language, may be tasks
//! that share a thread, and may be left behind by a fork.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::support::forks::{self, Lock, Locked};

/// How often a waiter asks whether the user wants to break off.
const TICK: Duration = Duration::from_millis(50);
/// After this long, a forward goes ahead of an update that is still waiting: the forwards that the
/// update waits for may themselves be waiting for this one.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Right {
    /// To run a forward, or a scan.
    Share,
    /// To change the weights.
    Own,
    /// To list the weights and call the guard. It is held briefly, along with one of the others.
    Turn,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Holder {
    right: Right,
    thread: u64,
    task: u64,
}

#[derive(Default)]
struct Inside {
    forks: u64,
    holders: SmallVec<[Holder; 8]>,
    /// In the order in which they came. A thread waits for one thing at a time.
    waiters: VecDeque<(Holder, Thread)>,
}

pub(super) struct Gate {
    inside: Lock<Inside>,
    pub runtime: Arc<dyn Runtime>,
}

/// Dropping it gives the right back, from any thread.
pub(super) struct Ticket {
    gate: Arc<Gate>,
    holder: Holder,
}

impl Inside {
    fn holding(&self, right: Right) -> impl Iterator<Item = &Holder> {
        self.holders.iter().filter(move |holder| holder.right == right)
    }

    /// Whether `me` may go on now. It is an error if only `me` could make that so.
    fn admits(&self, me: Holder, is_impatient: bool) -> Result<bool> {
        let busy = |text: &str| Err(Error::Busy(text.into()));
        let mut ahead =
            self.waiters.iter().map(|pair| pair.0).take_while(|w| w.thread != me.thread);
        let is_inside = |thread| self.holding(Right::Share).any(|holder| holder.thread == thread);
        if me.right == Right::Turn {
            return match self.holding(Right::Turn).next() {
                Some(holder) if holder.thread == me.thread => {
                    busy("the guard was called from inside one of its own calls")
                }
                holder => Ok(holder.is_none() && ahead.all(|waiter| waiter.right != Right::Turn)),
            };
        }
        match self.holding(Right::Own).next() {
            Some(owner) if owner.thread != me.thread => return Ok(false),
            // What is no task has started the event loop, and encloses all tasks.
            Some(owner) if [0, me.task].contains(&owner.task) => return Ok(true),
            Some(_) => {
                return busy(
                    "the weights are being updated by another task on this thread, which cannot \
                     be waited for; do not await inside updating(), or update in another thread",
                );
            }
            None => {}
        }
        if me.right == Right::Share {
            return Ok(is_impatient
                || is_inside(me.thread)
                || ahead.all(|w| w.right != Right::Own));
        }
        if self
            .holding(Right::Share)
            .any(|h| h.thread == me.thread && ![0, me.task].contains(&h.task))
        {
            return busy(
                "an update cannot wait for a forward that another task on this thread is in the \
                 middle of; update in another thread",
            );
        }
        let is_alone = self.holding(Right::Share).all(|holder| holder.thread == me.thread);
        if !is_inside(me.thread) {
            return Ok(is_alone && ahead.all(|waiter| waiter.right == Right::Turn));
        }
        if ahead.any(|waiter| waiter.right == Right::Own && is_inside(waiter.thread)) {
            return busy(
                "two forwards cannot both update the weights; each would wait for the other",
            );
        }
        Ok(is_alone)
    }

    fn wake(&self) {
        self.waiters.iter().for_each(|(_, thread)| thread.unpark());
    }
}

impl Gate {
    pub fn new(runtime: Arc<dyn Runtime>) -> Arc<Self> {
        Arc::new(Self { inside: Lock::default(), runtime })
    }

    fn inside(&self) -> Locked<'_, Inside> {
        let mut inside = self.inside.lock();
        if inside.forks != forks::count() {
            inside.forks = forks::count();
            inside.holders.retain(|holder| holder.thread == forks::survivor());
            inside.waiters.clear();
        }
        inside
    }

    fn me(&self, right: Right) -> Holder {
        let task = if right == Right::Turn { 0 } else { self.runtime.task() };
        Holder { right, thread: forks::thread_number(), task }
    }

    pub fn enter(self: &Arc<Self>, right: Right) -> Result<Ticket> {
        let (me, mut since) = (self.me(right), None::<Instant>);
        loop {
            let interrupt = since.map_or(Ok(()), |_| self.runtime.check_interrupt());
            let mut inside = self.inside();
            let is_impatient = since.is_some_and(|since| since.elapsed() > PATIENCE);
            let answer = interrupt.and_then(|()| inside.admits(me, is_impatient));
            if !matches!(answer, Ok(false)) {
                if since.is_some() {
                    inside.waiters.retain(|(waiter, _)| *waiter != me);
                    inside.wake();
                }
                answer?;
                inside.holders.push(me);
                return Ok(Ticket { gate: self.clone(), holder: me });
            }
            if since.is_none() {
                since = Some(Instant::now());
                inside.waiters.push_back((me, thread::current()));
            }
            drop(inside);
            self.runtime.block_on(|| thread::park_timeout(TICK));
        }
    }

    /// The right, unless it would have to be waited for.
    pub fn try_enter(self: &Arc<Self>, right: Right) -> Option<Ticket> {
        let (me, mut inside) = (self.me(right), self.inside());
        inside.admits(me, false).ok()?.then(|| {
            inside.holders.push(me);
            Ticket { gate: self.clone(), holder: me }
        })
    }

    /// True if this thread is in a forward or an update.
    pub fn is_held_here(&self) -> bool {
        self.inside().holders.iter().any(|holder| holder.thread == forks::thread_number())
    }

    pub fn is_owned(&self) -> bool {
        self.inside().holding(Right::Own).next().is_some()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut inside = self.gate.inside();
        if let Some(index) = inside.holders.iter().position(|holder| *holder == self.holder) {
            inside.holders.remove(index);
        }
        inside.wake();
    }
}
