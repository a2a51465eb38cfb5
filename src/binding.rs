//! What a binding for another language needs beyond the users' interface. It changes in step with
//! the Python package.

use std::ops::Range;

pub use crate::backend::machine::cpu_summary;
pub use crate::campaign::activations::{Activations, Flip, Outputs, Verdict};
pub use crate::campaign::boxes::{Detection, boxes_agree};
use crate::campaign::fault::Injection;
pub use crate::campaign::manifest::Manifest;
pub use crate::campaign::record::Record;
#[cfg(feature = "cli")]
pub use crate::campaign::render::text as campaign_table;
pub use crate::campaign::store::Results;
pub use crate::campaign::trial::Trials;
#[cfg(feature = "cli")]
pub use crate::cli::overhead::{Plot, Samples};
#[cfg(feature = "cli")]
pub use crate::cli::terminal::progress;
use crate::dtype::DType;
use crate::region::Region;

/// The part of an injection that lies in the tensors whose names `keep` accepts.
pub fn part_of(injection: &Injection, keep: impl Fn(&str) -> bool) -> Injection {
    let changes = injection.changes().iter().filter(|change| keep(&change.tensor));
    Injection { changes: changes.cloned().collect() }
}

/// The addresses from a region's first byte to its last, and the type of its elements.
pub fn memory_of(region: &Region) -> (Range<usize>, DType) {
    (region.extent(), region.dtype)
}

/// Notes which process this is, so that a child forked from now on keeps off its thread pools.
pub fn remember_process() {
    crate::support::parallel::forked();
}
