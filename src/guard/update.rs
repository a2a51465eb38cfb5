//! Declared updates: forwards are waited for and held off, and the guard lets go meanwhile.

use std::sync::Arc;

use super::Protected;
use super::follow::Moment;
use super::gate::{Right, Ticket};
use super::listing::{Kind, names};
use super::scan::{Scanned, unrecorded};
use super::watcher::Watcher;
use crate::config::OnUpdate;
use crate::error::{Error, Result};
use crate::seal::{Claim, Extent, Occasion, Request};

/// What a declared update may do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Scope {
    /// Anything, with or without the engine recording it.
    Any,
    /// It writes, converts or moves tensors, as the engine records; these it gives new values.
    Recorded(Vec<String>),
}

/// An update in progress. Forwards wait until it is finished or dropped.
#[must_use = "forwards fail until `Protected::finish_update` gets this"]
pub struct Updating {
    /// `None` inside another update, or if the guard is detached.
    outermost: Option<(Arc<Watcher>, Claim)>,
    /// The tensors known to be written, whatever the records say.
    written: Vec<String>,
    _own: Ticket,
}

impl Protected {
    /// Repairs the weights, lets `change` load, convert or move them, and seals what it changed,
    /// even if it panics. It waits for running forwards, and new ones wait for it.
    ///
    /// Values that were damaged beyond repair stay so, wherever they end up, until others take their
    /// place. Meanwhile lost floats read as NaN.
    pub fn updating<T>(&self, change: impl FnOnce() -> T) -> Result<T> {
        let changed = self.begin_update(Scope::Any).map(|update| {
            let changed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(change));
            (changed, self.finish_update(update))
        });
        self.deliver();
        let (changed, sealed) = changed?;
        let changed = changed.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        sealed.map(|()| changed)
    }

    /// For bindings: the first half of [`Self::updating`].
    #[doc(hidden)]
    pub fn begin_update(&self, scope: Scope) -> Result<Updating> {
        let is_nested = self.is_entered() && self.core.gate.is_owned();
        let (_own, watcher) = (self.core.gate.enter(Right::Own)?, self.core.watcher());
        if is_nested || watcher.listing().is_err() {
            return Ok(Updating { outermost: None, written: Vec::new(), _own });
        }
        let (mut written, mut others) = match &scope {
            Scope::Any => (Vec::new(), Claim::Possible),
            Scope::Recorded(names) => (names.clone(), Claim::Untouched),
        };
        // There is no hold if the last seal failed, as it does on a device without memory.
        if watcher.held_listing().is_ok() {
            match watcher.prepare(&scope)? {
                Some(rewritten) => written.extend(rewritten),
                None => others = Claim::Untouched,
            }
        }
        let listing = watcher.listing()?;
        let is_whole = listing.is_whole();
        let is_marked = watcher.call(|guard| guard.suspend(is_whole));
        watcher.set_listing(Some(listing.released()));
        if is_marked? && listing.hold.is_some() {
            watcher.notes.lock().marked = Some(listing);
        }
        Ok(Updating { outermost: Some((watcher, others)), written, _own })
    }

    /// For bindings: the second half of [`Self::updating`]. Call it even if the change failed: what
    /// that wrote was written on purpose.
    #[doc(hidden)]
    pub fn finish_update(&self, update: Updating) -> Result<()> {
        let Some((watcher, others)) = &update.outermost else { return Ok(()) };
        let mut notes = watcher.notes.lock();
        let (accepts_all, marked) = (std::mem::take(&mut notes.accepts_all), notes.marked.take());
        notes.agree();
        drop((notes, marked));
        if watcher.listing().is_err() {
            return Ok(());
        }
        let is_left = watcher.adopt(
            watcher.adapter.weights()?,
            &update.written,
            *others,
            Occasion::Reload,
        )?;
        if accepts_all {
            watcher.reseal()
        } else if is_left {
            // A hook may have rewritten a tensor without a record, and that is part of the update.
            watcher.scan(&Request::now(Extent::Whole), true, OnUpdate::Reseal).map(drop)
        } else {
            Ok(())
        }
    }

    /// Accepts the weights exactly as they are now, damaged or not.
    pub fn reseal(&self) -> Result<()> {
        let is_nested = self.is_entered() && self.core.gate.is_owned();
        let sealed = self.core.gate.enter(Right::Own).and_then(|_own| {
            let watcher = self.core.watcher();
            if !is_nested || watcher.listing()?.hold.is_some() {
                return watcher.reseal();
            }
            watcher.notes.lock().accepts_all = true;
            watcher.lift_markers()
        });
        self.deliver();
        sealed
    }
}

impl Watcher {
    /// Settles and repairs ahead of an update. Returns the tensors that have been rewritten without
    /// a record and go into it, or `None` if the others could not be scanned.
    fn prepare(&self, scope: &Scope) -> Result<Option<Vec<String>>> {
        let is_strict = self.config().on_update == OnUpdate::Error;
        let loads = |name: &String| matches!(scope, Scope::Recorded(names) if names.contains(name));
        let (mut leave_out, mut rewritten) = (Vec::new(), Vec::new());
        loop {
            // Reloading is the way back from an undeclared update, so that must not block it.
            let listing = self.held_listing()?;
            let changes = self.survey(&listing, false)?.map_or(Vec::new(), |(_, changes)| changes);
            let unagreed = self.notes.lock().unagreed.clone();
            let is_covered = changes.iter().all(|c| loads(&c.name) && c.kind != Kind::Removed)
                && unagreed.as_ref().is_none_or(|change| loads(&change.tensor));
            if is_strict && is_covered && (!changes.is_empty() || unagreed.is_some()) {
                if !listing.is_whole() {
                    return Ok(None);
                }
                leave_out.extend(names(&changes));
            } else if self.running.load(std::sync::atomic::Ordering::SeqCst) > 0 {
                // The update is made by a forward, which may have written already.
                self.settle(Moment::After { alone: true }, true)?;
            } else {
                self.settle(Moment::Before, true)?;
            }
            match self.pass(&Request { leave_out: &leave_out, ..Request::now(Extent::Whole) }) {
                Ok(Scanned::Interrupted) => {}
                Ok(Scanned::Updated(names)) => {
                    let is_refused =
                        |name: &&String| is_strict && *scope != Scope::Any && !loads(name);
                    if let Some(name) = names.iter().find(is_refused) {
                        return Err(unrecorded(name).into());
                    }
                    leave_out.extend(names.clone());
                    rewritten.extend(names);
                }
                Ok(Scanned::Doubtful(found, _)) => {
                    return self.call(|guard| guard.give_up(&found)).map(|()| Some(rewritten));
                }
                Ok(Scanned::Done(_)) | Err(Error::Integrity(_)) => return Ok(Some(rewritten)),
                Err(error) => return Err(error),
            }
        }
    }
}
