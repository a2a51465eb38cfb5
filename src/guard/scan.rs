//! A scan that undoes no deliberate write: what it finds is judged before anything is repaired.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::follow::{Moment, Settled};
use super::listing::names;
use super::watcher::Watcher;
use crate::config::OnUpdate;
use crate::error::{Cause, Error, IntegrityError, Result, WeightsChanged};
use crate::log::Line;
use crate::report::Event;
use crate::seal::{Claim, Extent, Finding, Found, Guard, Occasion, Pass, Pending, Request};
use crate::support::text::printable;

/// Weights that never stand still are judged after this long all the same.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Tensors that another thread writes to without pause are left out of a scan after so many tries.
const MOST_INTERRUPTIONS: usize = 3;
/// The most bytes of stuck memory that a process holds in whole tensors.
const MOST_RELOCATED: usize = 1 << 30;
static RELOCATED: AtomicUsize = AtomicUsize::new(0);

/// How a pass has ended.
pub(super) enum Scanned {
    Done(Pending),
    /// The engine has recorded a change meanwhile.
    Interrupted,
    /// These tensors were rewritten without a record. Nothing has been written.
    Updated(Vec<String>),
    Doubtful(Found, IntegrityError),
}

pub(super) fn unrecorded(tensor: &str) -> WeightsChanged {
    WeightsChanged::new(tensor, "has been given new values, by a write that nothing recorded,")
}

impl Watcher {
    /// The tensors that the engine has recorded a change to, other than those in `known`.
    fn recorded(&self, known: &[String]) -> Result<Vec<String>> {
        let listing = self.held_listing()?;
        if listing.is_current() {
            return Ok(Vec::new());
        }
        let mut changed = names(&self.changes(&listing, &self.adapter.weights()?));
        changed.retain(|name| !known.contains(name));
        Ok(changed)
    }

    /// One pass, on weights whose records have just been found current.
    pub fn pass(&self, request: &Request<'_>) -> Result<Scanned> {
        let judges = self.config().on_update != OnUpdate::Repair;
        let (mut agreed, mut last, mut deadline) = (None, None::<Found>, None);
        loop {
            let repairs = agreed.is_some();
            let found = match self.call(|guard| guard.pass(request, agreed.take())) {
                Ok(Pass::Found(found)) => found,
                Ok(Pass::Made(pending)) => {
                    if pending.report.repaired + pending.report.approximate > 0 {
                        self.epoch.fetch_add(1, SeqCst);
                    }
                    let raced = repairs
                        && judges
                        && self.undo_race(&pending.report.events, request.leave_out)?;
                    // A scan that is queued has to be heard, and the forward's end looks again.
                    return Ok(if raced && !pending.is_queued() {
                        Scanned::Interrupted
                    } else {
                        Scanned::Done(pending)
                    });
                }
                Err(Error::Integrity(error)) => {
                    self.epoch.fetch_add(1, SeqCst);
                    if error.cause == Cause::Overtaken && self.call(Guard::is_wary) {
                        continue;
                    } else if repairs && !self.recorded(request.leave_out)?.is_empty() {
                        return Ok(Scanned::Interrupted);
                    }
                    return Err(error.into());
                }
                Err(error) => return Err(error),
            };
            if !self.recorded(request.leave_out)?.is_empty() {
                return Ok(Scanned::Interrupted);
            }
            if judges {
                let is_still = last.as_ref().is_some_and(|last| last.is_same_as(&found));
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + LONGEST_WAIT);
                if !is_still && Instant::now() < deadline && self.wait_for_writers(&found)? {
                    if !self.recorded(request.leave_out)?.is_empty() {
                        return Ok(Scanned::Interrupted);
                    }
                    last = Some(found);
                    continue;
                }
                match self.call(|guard| guard.judge(&found))? {
                    Finding::Fault => {}
                    Finding::Update(names) => return Ok(Scanned::Updated(names)),
                    Finding::Doubt(damage) => {
                        return Ok(Scanned::Doubtful(
                            found,
                            IntegrityError::new(Cause::Doubtful, damage),
                        ));
                    }
                }
            }
            agreed = Some(found);
        }
    }

    /// Gives a write that may be under way the time to go on. Returns false if none can be.
    fn wait_for_writers(&self, found: &Found) -> Result<bool> {
        if self.notes.lock().refused.is_some() {
            return Ok(false);
        }
        let has_rivals = self.listing()?.has_versions && !self.runtime.is_alone();
        self.call(|guard| {
            let patience = guard.patience(found, has_rivals)?;
            std::thread::sleep(patience);
            Ok(!patience.is_zero())
        })
    }

    /// Puts back the repairs to tensors whose recorded write has come to light only now.
    pub fn undo_race(&self, events: &[Event], known: &[String]) -> Result<bool> {
        let changed = self.recorded(known)?;
        if !changed.is_empty() && self.listing()?.is_whole() {
            self.call(|guard| {
                guard.put_back(events.iter().filter(|e| changed.contains(&e.tensor)))
            })?;
        }
        Ok(!changed.is_empty())
    }

    /// Repairs all tensors but these, if their changes are faults. Returns those among them that
    /// were rewritten without a record. Damage that stays is left for the next scan to report.
    pub fn repair_others(&self, mut leave_out: Vec<String>) -> Result<Vec<String>> {
        let mut rewritten = Vec::new();
        loop {
            match self.pass(&Request { leave_out: &leave_out, ..Request::now(Extent::Whole) }) {
                Ok(Scanned::Updated(names))
                    if names.iter().any(|name| !leave_out.contains(name)) =>
                {
                    leave_out.extend(names.clone());
                    rewritten.extend(names);
                }
                Ok(_) | Err(Error::Integrity(_)) => return Ok(rewritten),
                Err(error) => return Err(error),
            }
        }
    }

    /// Settles and scans until the weights are as sealed. Returns `None` if that has to wait until
    /// no other forward runs. `on_update` is for what the engine has not recorded.
    pub fn scan(
        &self,
        request: &Request<'_>,
        is_quiet: bool,
        on_update: OnUpdate,
    ) -> Result<Option<Pending>> {
        let (mut interruptions, mut restless) = (0, Vec::new());
        loop {
            if self.settle(Moment::Before, is_quiet)? == Settled::NotYet {
                return Ok(None);
            }
            let refusal: Error = match self.pass(&Request { leave_out: &restless, ..*request }) {
                Ok(Scanned::Interrupted) => {
                    interruptions += 1;
                    if interruptions >= MOST_INTERRUPTIONS && self.listing()?.gpus.is_empty() {
                        restless.extend(self.recorded(&restless)?);
                    }
                    continue;
                }
                Ok(Scanned::Done(pending)) => {
                    self.notes.lock().refused = None;
                    return Ok(Some(pending));
                }
                Err(error) => {
                    self.notes.lock().refused = None;
                    return Err(error);
                }
                Ok(Scanned::Doubtful(_, error)) => error.into(),
                Ok(Scanned::Updated(names)) if on_update == OnUpdate::Error => {
                    unrecorded(&names[0]).into()
                }
                Ok(Scanned::Updated(_)) if !is_quiet && self.running.load(SeqCst) > 0 => {
                    return Ok(None);
                }
                Ok(Scanned::Updated(mut names)) => {
                    names.extend(self.repair_others(names.clone())?);
                    self.adopt(
                        self.adapter.weights()?,
                        &names,
                        Claim::Untouched,
                        Occasion::Update,
                    )?;
                    continue;
                }
            };
            let is_new = self.notes.lock().refused.replace(refusal.clone()).is_none();
            if is_new && matches!(refusal, Error::Integrity(_)) {
                self.log(Line::new("unrecoverable", refusal.to_string()));
            }
            return Err(refusal);
        }
    }

    /// Fails unless the repairs have held. Tensors in stuck memory that the guard could not retire
    /// page by page are moved, if that is wanted.
    pub fn confirm(&self, pending: &Pending) -> Result<()> {
        if !self.guard.has_to_confirm(pending) {
            return Ok(());
        }
        match self.call(|guard| guard.confirm(pending)) {
            Err(Error::Integrity(error)) if self.config().retire && self.relocate()? => {
                Err(IntegrityError::new(Cause::Relapsed, error.damaged).into())
            }
            verdict => verdict,
        }
    }

    /// Has the engine move the tensors that hold a failing cell. Returns false if none has moved.
    pub fn relocate(&self) -> Result<bool> {
        let mut moved = Vec::new();
        for (names, bytes) in self.call(Guard::failing_tensors) {
            let add = |held: usize| Some(held + bytes).filter(|&held| held <= MOST_RELOCATED);
            let has_room = RELOCATED.fetch_update(SeqCst, SeqCst, add).is_ok();
            let name = printable(&names[0]);
            let text = if has_room && self.adapter.relocate(&names[0])? {
                moved.extend(names);
                format!("{name} has left its stuck memory, which is retired")
            } else if has_room {
                RELOCATED.fetch_sub(bytes, SeqCst);
                format!("{name} cannot leave its stuck memory, because its engine cannot move it")
            } else {
                format!("{name} cannot leave its stuck memory, because no more can be retired")
            };
            self.log(Line::new("stuck", text));
        }
        if !moved.is_empty() {
            self.adopt(self.adapter.weights()?, &moved, Claim::Untouched, Occasion::Relocation)?;
        }
        Ok(!moved.is_empty())
    }
}
