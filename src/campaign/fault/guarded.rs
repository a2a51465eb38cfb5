//! Faults in weights that are under a guard.

use super::{Fault, Injection, inject};
use crate::error::Result;
use crate::guard::Protected;

impl Protected {
    /// Injects a fault into the weights as the hardware would: the engine records nothing, and the
    /// next scan finds it. It waits for the forwards in flight.
    pub fn inject(&self, fault: &Fault, seed: u64) -> Result<Injection> {
        // SAFETY: the regions are valid for as long as they are lent.
        self.with_regions(|regions| unsafe { inject(regions, fault, seed) })
    }
}

#[cfg(feature = "torch")]
impl crate::engines::torch::Guarded {
    /// Injects a fault into the weights as the hardware would: torch records nothing, and the next
    /// scan finds it. It waits for the forwards in flight.
    pub fn inject(&self, fault: &Fault, seed: u64) -> Result<Injection> {
        self.protected.inject(fault, seed)
    }
}
