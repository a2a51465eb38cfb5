//! Admission: any number of forwards, or one update; and one thread at a time at the seal.
//!
//! It is no lock of the usual kind. Its holders call into their engine's language, may be tasks
//! that share a thread, and may be left behind by a fork.

use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::runtime::Runtime;
use crate::support::forks::{self, Lock, Locked};

/// How often a waiter asks whether the user wants to break off.
const TICK: Duration = Duration::from_millis(50);
/// A forward that has run this long, and twice as long as any other, may be waiting for one that is
/// queued behind an update, which in turn waits for it. Forwards then go ahead of the update.
const STALLED_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// To use the weights.
    Forward,
    /// To change them.
    Update,
    /// To list the weights and call the seal. It is held briefly, along with one of the others.
    Scan,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Caller {
    access: Access,
    thread: u64,
    /// 0 outside an event loop.
    task: u64,
}

#[derive(Debug, PartialEq, Eq)]
enum Admission {
    Now,
    Wait,
    /// Only the caller itself could end the wait.
    Never(&'static str),
}

const FROM_INSIDE: &str = "the guard was called from inside one of its own calls";
const TASK_UPDATES: &str = "the weights are being updated by another task on this thread, which \
    cannot be waited for; do not await inside updating(), or update in another thread";
const TASK_RUNS: &str = "an update cannot wait for a forward that another task on this thread is \
    in the middle of; update in another thread";
const BOTH_UPDATE: &str =
    "two forwards cannot both update the weights; each would wait for the other";

/// Whether `me` may go on beside `holders`, while those `ahead` have waited longer.
fn admit(me: Caller, holders: &[Caller], ahead: &[Caller], is_stalled: bool) -> Admission {
    let holding = |access| holders.iter().filter(move |holder| holder.access == access);
    let waiting = |access| ahead.iter().filter(move |waiter| waiter.access == access);
    let is_in_forward = |thread| holding(Access::Forward).any(|holder| holder.thread == thread);
    // Code that is outside any task has started the event loop, so all tasks are a part of it.
    let encloses_me = |holder: &Caller| [0, me.task].contains(&holder.task);
    let now_if = |is_free| if is_free { Admission::Now } else { Admission::Wait };
    match (me.access, holding(Access::Update).next()) {
        (Access::Scan, _) => match holding(Access::Scan).next() {
            Some(holder) if holder.thread == me.thread => Admission::Never(FROM_INSIDE),
            holder => now_if(holder.is_none() && waiting(Access::Scan).count() == 0),
        },
        (_, Some(updater)) if updater.thread != me.thread => Admission::Wait,
        (_, Some(updater)) if encloses_me(updater) => Admission::Now,
        (_, Some(_)) => Admission::Never(TASK_UPDATES),
        (Access::Forward, None) => {
            now_if(is_stalled || is_in_forward(me.thread) || waiting(Access::Update).count() == 0)
        }
        (Access::Update, None) => {
            let is_alone = holding(Access::Forward).all(|holder| holder.thread == me.thread);
            if holding(Access::Forward).any(|h| h.thread == me.thread && !encloses_me(h)) {
                Admission::Never(TASK_RUNS)
            } else if !is_in_forward(me.thread) {
                now_if(is_alone && ahead.iter().all(|waiter| waiter.access == Access::Scan))
            } else if waiting(Access::Update).any(|waiter| is_in_forward(waiter.thread)) {
                Admission::Never(BOTH_UPDATE)
            } else {
                now_if(is_alone)
            }
        }
    }
}

#[derive(Default)]
struct Queue {
    forks: u64,
    holders: SmallVec<[Caller; 8]>,
    /// The thread of each forward that is between its scan and its end, and since when.
    running: SmallVec<[(u64, Instant); 8]>,
    /// The longest forward since the last update.
    longest: Duration,
    /// In the order in which they came. A thread waits for one thing at a time.
    waiters: Vec<Caller>,
    threads: Vec<Thread>,
}

impl Queue {
    fn admit(&self, me: Caller) -> Admission {
        let ahead = self.waiters.split(|waiter| waiter.thread == me.thread).next().unwrap_or(&[]);
        let limit = STALLED_AFTER.max(2 * self.longest);
        let is_stalled = !ahead.is_empty() && self.running.iter().any(|r| r.1.elapsed() > limit);
        admit(me, &self.holders, ahead, is_stalled)
    }

    fn stop_waiting(&mut self, me: Caller) {
        if let Some(index) = self.waiters.iter().position(|waiter| *waiter == me) {
            self.waiters.remove(index);
            self.threads.remove(index);
            self.threads.iter().for_each(Thread::unpark);
        }
    }
}

pub(super) struct Gate {
    queue: Lock<Queue>,
    runtime: Arc<dyn Runtime>,
}

/// Dropping it gives the access back, from any thread.
pub(super) struct Ticket {
    gate: Arc<Gate>,
    holder: Caller,
    running_since: Option<Instant>,
}

impl Gate {
    pub fn new(runtime: Arc<dyn Runtime>) -> Arc<Self> {
        Arc::new(Self { queue: Lock::default(), runtime })
    }

    fn queue(&self) -> Locked<'_, Queue> {
        let mut queue = self.queue.lock();
        if queue.forks != forks::count() {
            queue.forks = forks::count();
            queue.holders.retain(|holder| holder.thread == forks::survivor());
            queue.running.retain(|(thread, _)| *thread == forks::survivor());
            (queue.waiters, queue.threads) = Default::default();
        }
        queue
    }

    fn me(&self, access: Access) -> Caller {
        let task = if access == Access::Scan { 0 } else { self.runtime.task() };
        Caller { access, thread: forks::thread_number(), task }
    }

    /// Takes the access if it is free, and otherwise a place among the waiters.
    fn ask(self: &Arc<Self>, me: Caller) -> Result<Option<Ticket>> {
        let mut queue = self.queue();
        match queue.admit(me) {
            Admission::Never(why) => Err(Error::Busy(why.into())),
            Admission::Wait => {
                if !queue.waiters.contains(&me) {
                    queue.waiters.push(me);
                    queue.threads.push(thread::current());
                }
                Ok(None)
            }
            Admission::Now => {
                queue.stop_waiting(me);
                queue.holders.push(me);
                if me.access == Access::Update {
                    queue.longest = Duration::ZERO;
                }
                Ok(Some(Ticket { gate: self.clone(), holder: me, running_since: None }))
            }
        }
    }

    pub fn enter(self: &Arc<Self>, access: Access) -> Result<Ticket> {
        Ok(self.enter_unless(access, &|| false)?.expect("the access is never needless"))
    }

    /// Waits for the access, or until another thread's work has made it needless.
    pub fn enter_unless(
        self: &Arc<Self>,
        access: Access,
        is_needless: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Ticket>> {
        let me = self.me(access);
        let ask = || match is_needless() {
            true => Some(Ok(None)),
            false => self.ask(me).transpose().map(|ticket| ticket.map(Some)),
        };
        let mut answer = ask();
        while answer.is_none() {
            let until = Instant::now() + TICK;
            let wait = || loop {
                thread::park_timeout(until.checked_duration_since(Instant::now())?);
                if let Some(answer) = ask() {
                    return Some(answer);
                }
            };
            answer = self
                .runtime
                .block_on(wait)
                .or_else(|| self.runtime.check_interrupt().err().map(Err));
        }
        if !matches!(answer, Some(Ok(Some(_)))) {
            self.queue().stop_waiting(me);
        }
        answer.unwrap_or(Ok(None))
    }

    /// The access, unless it would have to be waited for.
    pub fn try_enter(self: &Arc<Self>, access: Access) -> Option<Ticket> {
        let me = self.me(access);
        let ticket = self.ask(me).ok().flatten();
        self.queue().stop_waiting(me);
        ticket
    }

    /// True if this thread has such an access.
    pub fn is_held_here(&self, accesses: &[Access]) -> bool {
        let is_mine =
            |h: &Caller| h.thread == forks::thread_number() && accesses.contains(&h.access);
        self.queue().holders.iter().any(is_mine)
    }

    /// True if a forward is between its scan and its end.
    pub fn has_running_forward(&self) -> bool {
        self.running_forwards() > 0
    }

    pub fn running_forwards(&self) -> usize {
        self.queue().running.len()
    }
}

impl Ticket {
    /// Says that the forward begins.
    pub fn start_running(&mut self) {
        let now = *self.running_since.insert(Instant::now());
        self.gate.queue().running.push((self.holder.thread, now));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut queue = self.gate.queue();
        if let Some(index) = queue.holders.iter().position(|holder| *holder == self.holder) {
            queue.holders.remove(index);
        }
        let run = self.running_since.map(|since| (self.holder.thread, since));
        if let Some(index) = queue.running.iter().position(|running| Some(*running) == run) {
            queue.longest = queue.running.remove(index).1.elapsed().max(queue.longest);
        }
        queue.threads.iter().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use super::Admission::{Never, Now, Wait};
    use super::*;

    /// `F1.2` is a forward on thread 1 in task 2.
    fn callers(text: &str) -> Vec<Caller> {
        let caller = |word: &str| {
            let access =
                [Access::Forward, Access::Update, Access::Scan]["FUS".find(&word[..1]).unwrap()];
            let (thread, task) = word[1..].split_once('.').unwrap_or((&word[1..], "0"));
            Caller { access, thread: thread.parse().unwrap(), task: task.parse().unwrap() }
        };
        text.split_whitespace().map(caller).collect()
    }

    #[test]
    fn admission_follows_the_table() {
        let table = [
            // Who asks, the holders, the waiters ahead.
            ("F1", "F2 F3 S3", "S2", Now),
            ("F1", "U2", "", Wait),
            ("F1", "F2", "U3", Wait),
            ("F1", "F1", "U3", Now),
            ("F1.7", "U1", "", Now),
            ("F1.7", "U1.8", "", Never(TASK_UPDATES)),
            ("U1", "", "", Now),
            ("U1", "F2", "", Wait),
            ("U1", "", "F2", Wait),
            ("U1.7", "U1.7", "U2", Now),
            ("U1", "F1", "U2", Now),
            ("U1", "F1 F2", "", Wait),
            ("U1", "F1 F2", "U2", Never(BOTH_UPDATE)),
            ("U1.7", "F1.8", "", Never(TASK_RUNS)),
            ("S1", "F1 F2", "U3", Now),
            ("S1", "F1 F2 S2", "", Wait),
            ("S1", "F1 F2", "S2", Wait),
            ("S1", "F1 S1", "", Never(FROM_INSIDE)),
        ];
        for (me, holders, ahead, wanted) in table {
            let found = admit(callers(me)[0], &callers(holders), &callers(ahead), false);
            assert_eq!(found, wanted, "{me} beside {holders} behind {ahead}");
        }
    }

    #[test]
    fn a_forward_overtakes_an_update_only_while_another_seems_stalled() {
        for (running, longest, wanted) in
            [(5, 0, Wait), (11, 0, Now), (31, 30, Wait), (61, 30, Now)]
        {
            let Some(since) = Instant::now().checked_sub(Duration::from_secs(running)) else {
                continue;
            };
            let queue = Queue {
                holders: callers("F2").into(),
                running: [(2, since)].into_iter().collect(),
                longest: Duration::from_secs(longest),
                waiters: callers("U3"),
                ..Queue::default()
            };
            assert_eq!(queue.admit(callers("F1")[0]), wanted, "{running} s, {longest} s");
        }
    }
}
