//! What the guard does about memory in which a repair does not hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::attached::Attached;
use super::gate::{Access, Gate, Ticket};
use crate::device::Stream;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::log::Line;
use crate::seal::{Claim, Writer};
use crate::support::text::printable;

/// The most bytes of stuck memory that a process holds in whole tensors.
const MOST_RELOCATED: usize = 1 << 30;
static RELOCATED: AtomicUsize = AtomicUsize::new(0);

impl Attached {
    /// Reads the latest repairs again; see [`Seal::confirm`](crate::seal::Seal::confirm). The
    /// caller does not have [`Access::Scan`].
    pub fn confirm_repairs(&self, streams: Option<&[Stream]>) -> Result<Option<IntegrityError>> {
        if !self.state.lock().has_repairs_to_confirm {
            return Ok(None);
        }
        let _turn = self.gate.enter(Access::Scan)?;
        self.listing()?;
        self.with_seal(|seal| seal.confirm(streams))
    }

    /// If `result` says that a repair has not held, and `retire` is on, moves the weights out of that
    /// memory. That takes [`Access::Update`], since a forward may write to it.
    pub fn leave_stuck_memory<T>(
        &self,
        result: Result<T>,
        enter: impl FnOnce(&Arc<Gate>) -> Option<Ticket>,
    ) -> Result<T> {
        match result {
            Err(Error::Integrity(error))
                if self.config.retire
                    && matches!(error.cause, Cause::RepairDidNotHold | Cause::Stuck) =>
            {
                let has_left = enter(&self.gate).map(|_alone| self.retire()).transpose()?;
                let cause =
                    if has_left == Some(true) { Cause::RepairDidNotHold } else { error.cause };
                Err(IntegrityError::new(cause, error.damaged).into())
            }
            result => result,
        }
    }

    /// Returns true if no failing cell is left.
    fn retire(&self) -> Result<bool> {
        self.follow_records(self.context())?;
        // SAFETY: no forward runs, and no update.
        let failing = self.with_seal(|seal| Ok(unsafe { seal.retire_pages() }))?;
        let mut moved = 0;
        for (names, bytes) in &failing {
            let add = |held: usize| Some(held + bytes).filter(|&held| held <= MOST_RELOCATED);
            let name = printable(&names[0]);
            let text = if RELOCATED.fetch_update(SeqCst, SeqCst, add).is_err() {
                format!("{name} cannot leave its stuck memory, because no more can be retired")
            } else if self.adapter.relocate(&names[0])? {
                moved += 1;
                format!("{name} has left its stuck memory, which is retired")
            } else {
                RELOCATED.fetch_sub(*bytes, SeqCst);
                format!("{name} cannot leave its stuck memory, because its engine cannot move it")
            };
            self.log(Line::new("stuck", text));
        }
        if moved > 0 {
            self.accept(&self.list()?, &|_| Claim::Untouched, Writer::Forward, &[])?;
            self.with_seal(|seal| {
                seal.stats.retired += moved as u64;
                Ok(())
            })?;
        }
        Ok(moved == failing.len())
    }
}
