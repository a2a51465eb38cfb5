//! Scrubbing under the protocol. It steps aside for every update, declared or not.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::gate::Right;
use super::scan::Scanned;
use super::{Core, Protected};
use crate::config::OnUpdate;
use crate::error::Result;
use crate::seal::{GRACE, Guard, Pass, Request, Scrubber};
use crate::support::forks;

impl Core {
    fn scrub(&self) -> Result<Duration> {
        let Some(_share) = self.gate.try_enter(Right::Share) else { return Ok(GRACE) };
        let (_turn, watcher) = (self.gate.enter(Right::Turn)?, self.watcher());
        if !watcher.held_listing()?.is_current() || watcher.notes.lock().refused.is_some() {
            return Ok(GRACE);
        }
        if watcher.call(Guard::take_scrub_alarm) {
            // A write may have stalled for any time, so what could be one is left to a forward.
            let request = Request::scrubbing();
            let is_fault = watcher.call(|guard| match guard.pass(&request, None)? {
                Pass::Found(found) => guard.may_be_a_write(&found).map(|may| !may),
                Pass::Made(_) => Ok(false),
            })?;
            if (is_fault || watcher.config().on_update == OnUpdate::Repair)
                && let Scanned::Done(pending) = watcher.pass(&request)?
                // Only a forward's end may move a tensor that another forward is using.
                && watcher.running.load(SeqCst) == 0
            {
                watcher.confirm(&pending)?;
            }
        }
        let step = watcher.call(Guard::scrub_step);
        Ok(if step.damaged { GRACE } else { step.pause })
    }
}

impl Protected {
    /// For bindings, which run the scrubber's thread themselves: one round of it. Returns how long
    /// to wait for the next. What cannot be repaired is only logged; the next forward fails for it.
    #[doc(hidden)]
    pub fn scrub(&self) -> Duration {
        self.core.scrub().unwrap_or(GRACE)
    }

    /// Starts the scrubber, if one is wanted and this process has none.
    pub(super) fn revive_scrubber(&self) -> Result<()> {
        if self.scrubbing_since.swap(forks::count(), SeqCst) == forks::count() {
            return Ok(());
        }
        let watcher = self.core.watcher();
        if watcher.config().scrub_rate.is_none() || !self.core.news.is_automatic() {
            return Ok(());
        }
        let core = Arc::downgrade(&self.core);
        let scrubber = Scrubber::start(move || {
            let Some(core) = core.upgrade() else { return GRACE };
            let pause = core.scrub().unwrap_or(GRACE);
            let news = core.news.clone();
            // The user's handler runs with nothing held, so it may update, fork, or drop the model.
            drop(core);
            news.deliver();
            pause
        })?;
        let _old = self.scrubber.lock().replace(scrubber);
        Ok(())
    }
}
