//! Readback slots: where the status lands for each forward in flight.

use std::ptr::with_exposed_provenance;
use std::sync::{Arc, Mutex};

use super::driver::{Context, Gpu, Owned};
use super::job::Status;
use super::lock;
use crate::backend::Exposure;
use crate::error::Result;

/// Slots are made this many at a time, so only more forwards in flight than that allocate.
const BANK: usize = 16;

/// Pinned memory for one status, and the event that says it has arrived.
#[derive(Debug, Clone, Copy)]
pub(super) struct Slot {
    pub status: usize,
    pub event: usize,
}

/// One back end's slots. A slot may be reused while its last copy is still queued, since that back
/// end's scans run one after the other.
pub(super) struct Slots {
    context: &'static Context,
    free: Mutex<Vec<Slot>>,
    owned: Mutex<Vec<Owned>>,
}

impl Slots {
    pub fn new(gpu: &Gpu) -> Result<Arc<Self>> {
        let slots = Self { context: gpu.context, free: Mutex::default(), owned: Mutex::default() };
        slots.grow(gpu)?;
        Ok(Arc::new(slots))
    }

    fn grow(&self, gpu: &Gpu) -> Result<()> {
        let memory = gpu.pinned(BANK * size_of::<Status>())?;
        let events = (0..BANK).map(|_| gpu.event()).collect::<Result<Vec<_>>>()?;
        let (mut owned, mut free) = (lock(&self.owned), lock(&self.free));
        // Room for every slot, so that handing one back never allocates.
        free.reserve(owned.len() + BANK);
        let places = (memory.raw as usize..).step_by(size_of::<Status>());
        free.extend(places.zip(&events).map(|(status, e)| Slot { status, event: e.raw as usize }));
        owned.extend(events.into_iter().chain([memory]));
        Ok(())
    }

    /// A slot for the scan with this number, whose status is to be compared with `before`.
    pub fn ticket(self: &Arc<Self>, gpu: &Gpu, number: u64, before: Status) -> Result<Ticket> {
        loop {
            if let Some(slot) = lock(&self.free).pop() {
                return Ok(Ticket { slots: self.clone(), slot, number, before });
            }
            self.grow(gpu)?;
        }
    }
}

/// A queued scan. It needs nothing of its back end, which may be gone when it is waited for.
pub(crate) struct Ticket {
    slots: Arc<Slots>,
    pub(super) slot: Slot,
    number: u64,
    before: Status,
}

/// The status that a queued scan left.
pub(crate) struct Receipt {
    pub exposure: Exposure,
    pub(super) number: u64,
    pub(super) status: Status,
}

impl Ticket {
    /// Waits for the scan, and not for what was queued after it.
    pub fn wait(self) -> Result<Receipt> {
        let gpu = self.slots.context.enter()?;
        // SAFETY: the ticket keeps the slot alive, and nothing writes it once its event has passed.
        let status = unsafe {
            gpu.wait_for(self.slot.event)?;
            with_exposed_provenance::<Status>(self.slot.status).read_volatile()
        };
        let exposure = exposure(&self.before, &status, status.exposed != self.before.exposed);
        Ok(Receipt { exposure, number: self.number, status })
    }
}

pub(super) fn exposure(before: &Status, after: &Status, exposed: bool) -> Exposure {
    if after.broken != before.broken {
        Exposure::TablesLost
    } else if !exposed {
        Exposure::None
    } else if after.failures == before.failures {
        Exposure::KnownDamage
    } else {
        Exposure::NewDamage
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.slots.free).push(self.slot);
    }
}

impl std::fmt::Debug for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ticket").field("number", &self.number).finish_non_exhaustive()
    }
}
