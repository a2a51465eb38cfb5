//! The CUDA back end's own tests: what a forward costs, and what may happen while it is in flight.
//!
//! They run on the driver's test double, which is built on first use. With `BITMEND_TEST_CUDA=1`
//! the suite runs on the libcuda that the loader finds, and on nothing else. A real GPU then needs
//! `--test-threads=1`, since one test's wait for the device would ruin another's capture.

mod captures;
mod double;
mod emulated;
mod forward;
mod graphs;
mod own_writes;
mod recheck;
pub mod rig;

use std::sync::OnceLock;

use bitmend::{Device, Guard, Report, Result, Stream};

use self::double::Double;
use self::rig::{Gpu, Graph, Lane};
use crate::emulator;
use crate::support::{REFERENCE, Target};
use crate::tools::say;

pub fn is_the_only_target() -> bool {
    std::env::var_os("BITMEND_TEST_CUDA").is_some()
}

/// The first CUDA device, if there is a driver to test on.
pub fn target() -> Option<Target> {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    let available = AVAILABLE.get_or_init(|| {
        if !is_the_only_target() {
            let Some(folder) = emulator::folder() else { return false };
            double::load(folder);
        }
        Gpu::open(0);
        say(match Double::find() {
            Some(_) => "back end cuda runs in EMULATION",
            None => "back end cuda runs on a GPU",
        });
        true
    });
    available.then_some(Target { device: Device::Cuda(0), ..REFERENCE })
}

/// A device for one test: on the double a new one, so that no other test runs its deferred work.
fn own_device() -> Option<(Target, Gpu)> {
    let target = target()?;
    let ordinal = Double::find().map_or(0, Double::add_device);
    Some((Target { device: Device::Cuda(ordinal), ..target }, Gpu::open(ordinal)))
}

fn forward(guard: &Guard, stream: Stream) -> Result<Report> {
    guard.finish(guard.begin(&[stream])?)
}

/// A graph of a scan, with no forward behind it.
fn capture(guard: &Guard, lane: Lane) -> Graph {
    lane.capture(|| assert!(forward(guard, lane.stream()).unwrap().clean))
}
