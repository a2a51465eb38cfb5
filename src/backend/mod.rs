//! The boundary between the guard and the machines that it runs on.
//!
//! A back end owns the check data of one device and does everything that touches that device's
//! memory. Each operation covers all tensors at once, so that a device can make it one launch.
//! What the findings mean (when to give up, what is an error) is the guard's business.

pub(crate) mod cpu;
mod findings;
mod host;
mod layout;
pub(crate) mod memory;
mod reference;
mod tables;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use findings::{Findings, Lost};
pub(crate) use layout::Layout;

use crate::config::Policy;
use crate::device::Device;
use crate::error::Result;
use crate::stats::{Bounds, Summary};

/// Which code scans host memory. Left alone, it is the widest instruction set that the CPU has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// The scalar specification.
    Reference,
    /// The tuned back end.
    Cpu(cpu::Isa),
}

/// One device's side of the guard. Slices of statistics have one entry for each group of the
/// [`Layout`], which is `None` unless the group holds floats.
pub(crate) trait Backend: Send {
    /// Median, MAD and the rest, of the weights as they are now.
    fn summarise(&mut self) -> Result<Vec<Option<Summary>>>;

    /// The largest magnitude in `group` that lies inside `bounds`.
    fn largest_inside(&mut self, group: usize, bounds: &Bounds) -> Result<u64>;

    /// Policy `zscore`: stores the bounds that scans test.
    fn set_bounds(&mut self, bounds: &[Option<Bounds>]) -> Result<()>;

    /// Policy `exact`: computes the check data of the weights as they are now.
    fn seal(&mut self) -> Result<()>;

    /// One pass over all tiles, and the repairs that stay inside a tile. Tiles that these leave
    /// damaged go into `findings.lost`; those that are as `given_up` has them are not tried again.
    /// Nothing is written unless `repair` is set, and nothing is allocated if all is clean.
    fn scan(&mut self, repair: bool, given_up: &Lost, findings: &mut Findings) -> Result<()>;

    /// Policy `exact`: rebuilds tiles of `findings.lost` from the parity, and takes them out of it.
    fn rebuild(&mut self, findings: &mut Findings) -> Result<()>;

    /// Policy `exact`: applies the exponent repair to a lost tile, and notes its new digest.
    fn approximate(&mut self, tile: usize, bounds: &Bounds, findings: &mut Findings) -> Result<()>;

    /// The addresses of the check data and descriptors, on the back end's device.
    fn check_data(&self) -> Range<usize>;

    /// Reads all weights as a scan does, and does nothing with them: the floor for a scan's time.
    fn bare_read(&mut self) -> Result<u64>;
}

/// Opens the back end of the layout's device.
///
/// # Safety
///
/// Whenever the back end is called, the layout's spans are valid for reads, and for writes where
/// they say so.
pub(crate) unsafe fn open(
    layout: Arc<Layout>,
    policy: Policy,
    seed: u64,
    engine: Option<Engine>,
) -> Result<Box<dyn Backend>> {
    if layout.device != Device::Cpu {
        return Err(memory::unsupported(layout.device));
    }
    // SAFETY: the caller's promise is the one that `Host::new` asks for.
    unsafe {
        Ok(match engine.unwrap_or(Engine::Cpu(cpu::Isa::best())) {
            Engine::Reference => {
                Box::new(host::Host::new(reference::Reference, layout, policy, seed))
            }
            Engine::Cpu(isa) => {
                Box::new(host::Host::new(cpu::Cpu::new(isa)?, layout, policy, seed))
            }
        })
    }
}
