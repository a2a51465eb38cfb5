//! What a binding for another language needs beyond the users' interface. It changes in step with
//! the Python package.

pub use crate::campaign::manifest::Manifest;
pub use crate::campaign::store::Results;
pub use crate::campaign::trial::{Record, Trials};
use crate::fault::Injection;
pub use crate::log::Line;
pub use crate::machine::cpu_summary;
pub use crate::protocol::{Forward, News, Scope, Updating};
#[cfg(feature = "cli")]
pub use crate::render::overhead::{Plot, Samples};
#[cfg(feature = "cli")]
pub use crate::render::text as campaign_table;
pub use crate::runtime::Runtime;
#[cfg(feature = "cli")]
pub use crate::terminal::progress;

/// The part of an injection that lies in the tensors whose names `keep` accepts.
pub fn part_of(injection: &Injection, keep: impl Fn(&str) -> bool) -> Injection {
    let changes = injection.changes().iter().filter(|change| keep(&change.tensor));
    Injection { changes: changes.cloned().collect() }
}

/// Notes which process this is, so that a child forked from now on keeps off its thread pools.
pub fn remember_process() {
    crate::parallel::forked();
}
