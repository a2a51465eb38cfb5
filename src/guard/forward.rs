//! The protocol around one forward: the scan ahead of it, and the verdict on its answer.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::follow::Moment;
use super::gate::{Right, Ticket};
use super::watcher::Watcher;
use super::{Core, Protected};
use crate::config::{OnFailure, OnUpdate};
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::seal::{Extent, Guard, Pending, Request, is_passing};

/// How many times `recheck` runs a forward before it gives up.
const TRIES: usize = 3;

/// A forward in progress. Updates wait until it is finished or dropped.
#[must_use = "the forward's answer is not to be trusted until `Protected::finish` accepts this"]
pub struct Forward {
    pending: Pending,
    /// No other thread could have written to the weights when it began.
    was_alone: bool,
    epoch: Option<u64>,
    running: Running,
    _share: Ticket,
}

struct Running(Arc<Watcher>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Forward {
    /// Changes whenever the weights may have, so that what was computed from them can be dropped.
    /// `None` if this forward's scan is still running.
    pub fn epoch(&self) -> Option<u64> {
        self.epoch
    }
}

impl Core {
    /// Does `work` as one of the forwards, with the turn. If it returns `None`, it is done again
    /// once no other forward runs, and is told so.
    pub(super) fn in_turn<T>(
        &self,
        work: impl Fn(&Arc<Watcher>, bool) -> Result<Option<T>>,
    ) -> Result<(Ticket, T)> {
        let share = self.gate.enter(Right::Share)?;
        let turn = self.gate.enter(Right::Turn)?;
        if let Some(done) = work(&self.watcher(), false)? {
            return Ok((share, done));
        }
        drop((turn, share));
        let _own = self.gate.enter(Right::Own)?;
        let done = work(&self.watcher(), true)?;
        Ok((self.gate.enter(Right::Share)?, done.expect("nothing waits once all is quiet")))
    }
}

impl Protected {
    /// Scans and repairs the weights, and runs `forward` on them. Its answer is returned only if it
    /// can be trusted. Under [`Config::recheck`](crate::Config::recheck) it may run three times.
    pub fn run<T>(&self, forward: impl FnMut() -> Result<T>) -> Result<T> {
        self.run_holding((), forward)
    }

    /// [`Self::run`], which drops `held` before it calls any handler of the user's.
    pub(crate) fn run_holding<T>(
        &self,
        held: impl Sized,
        forward: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let answer = self.attempt(forward);
        drop(held);
        self.deliver();
        answer
    }

    fn attempt<T>(&self, mut forward: impl FnMut() -> Result<T>) -> Result<T> {
        let mut tries = 0;
        loop {
            tries += 1;
            let answer = self.begin().and_then(|begun| {
                let output = forward();
                // Also if the forward failed: damage may be why, and then that is the error.
                begun.map_or(Ok(()), |begun| self.finish(begun)).and(output)
            });
            match answer {
                Err(Error::Integrity(error)) if error.retryable && self.may_retry(tries) => {}
                answer => return answer,
            }
        }
    }

    /// For bindings: whether a forward that has met a retryable error this often runs again.
    #[doc(hidden)]
    pub fn may_retry(&self, tries: usize) -> bool {
        tries < TRIES && self.core.watcher().config().recheck
    }

    /// For bindings: the first half of [`Self::run`]. `None` if this forward is not guarded, because
    /// it is part of an update or the guard is detached.
    #[doc(hidden)]
    pub fn begin(&self) -> Result<Option<Forward>> {
        self.revive_scrubber()?;
        let begin = |watcher: &Arc<Watcher>, is_quiet: bool| {
            let Ok(listing) = watcher.listing() else { return Ok(Some(None)) };
            if listing.hold.is_none() && !is_quiet && self.core.gate.is_owned() {
                // A marker would spread through all that such a forward trains.
                if watcher.config().on_failure == OnFailure::Approximate {
                    watcher.lift_markers()?;
                }
                return Ok(Some(None));
            }
            let streams = watcher.streams(&listing, true);
            drop(listing);
            let request =
                Request { streams: &streams, queued: true, ..Request::now(Extent::Share) };
            let was_alone = watcher.runtime.is_alone();
            let Some(pending) = watcher.scan(&request, is_quiet, watcher.config().on_update)?
            else {
                return Ok(None);
            };
            if let Some(refusal) = &watcher.listing()?.refusal {
                return Err(Error::Busy(refusal.clone()));
            }
            let epoch = streams.is_empty().then(|| watcher.epoch.load(SeqCst));
            watcher.running.fetch_add(1, SeqCst);
            Ok(Some(Some((pending, was_alone, epoch, Running(watcher.clone())))))
        };
        let (_share, begun) = self.core.in_turn(begin)?;
        Ok(begun.map(|(pending, was_alone, epoch, running)| Forward {
            pending,
            was_alone,
            epoch,
            running,
            _share,
        }))
    }

    /// For bindings: the second half of [`Self::run`].
    #[doc(hidden)]
    pub fn finish(&self, forward: Forward) -> Result<()> {
        let Forward { mut pending, was_alone, running, _share, .. } = forward;
        let (watcher, config) = (&running.0, running.0.config());
        let listing = watcher.held_listing().ok();
        let is_current = listing.as_ref().is_some_and(|listing| listing.is_current());
        let was_queued = pending.is_queued();
        let heard = match was_queued {
            true => watcher.call(|guard| guard.collect(&mut pending, is_current)),
            false => Ok(()),
        };
        let is_plain = is_current && heard.is_ok() && !config.recheck;
        if is_plain
            && !watcher.guard.has_to_confirm(&pending)
            && watcher.notes.lock().provisional.is_empty()
        {
            return Ok(());
        }

        drop(listing);
        let _turn = self.core.gate.enter(Right::Turn)?;
        if watcher.held_listing().is_err() {
            // The forward itself has detached the guard, or has given it new options.
            let is_replaced = !Arc::ptr_eq(watcher, &self.core.watcher());
            if config.recheck && (watcher.call(|guard| guard.can_recheck(&pending))? || is_replaced)
            {
                return Err(IntegrityError::new(Cause::Disturbed, Vec::new()).into());
            }
            return heard;
        }
        let alone = was_alone && watcher.runtime.is_alone();
        if was_queued && !alone && config.on_update != OnUpdate::Repair {
            // The forward may have written to a tensor in which a flip was rightly repaired.
            let mut events = pending.report.events.clone();
            events.retain(|event| (event.old_bits ^ event.new_bits).count_ones() > 1);
            watcher.undo_race(&events, &[])?;
        }
        let had_doubts = !watcher.notes.lock().provisional.is_empty();
        match watcher.settle(Moment::After { alone }, true) {
            // The answer may be a mixture, but only `recheck` promises to notice that.
            Err(Error::WeightsChanged(_)) if !config.recheck && !had_doubts => return heard,
            settled => settled?,
        };
        let now = Request { streams: &pending.streams, ..Request::now(Extent::Whole) };
        if heard.is_err() && watcher.call(Guard::is_wary) {
            watcher.scan(&now, true, config.on_update)?;
        }
        heard?;
        let held = watcher.confirm(&pending);
        if config.recheck
            && is_passing(&held)
            && let Some(second) = watcher.scan(&now, true, config.on_update)?
        {
            pending.rechecked(second)?;
        }
        held
    }
}
