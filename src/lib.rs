//! Bitmend keeps a deployed model's weights intact. Before each forward it scans them in one pass,
//! repairs what flipped, and reports it.
//!
//! - `Guarded` (feature `torch`) wraps a tch module.
//! - [`Guard`] guards [`Region`]s of raw memory, and [`adapter`] a whole engine of another kind.
//! - [`Config`] holds the options; the first to choose is the [`Policy`].
//! - [`inject`] applies a [`Fault`], to test a guard or a model, and [`campaign()`] does so
//!   many times over and gives the statistics.

mod backend;
#[doc(hidden)]
pub mod binding;
pub mod campaign;
mod checkpoint;
mod choices;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod code;
mod config;
#[cfg(all(feature = "cli", feature = "models"))]
mod dataset;
mod device;
mod dtype;
mod error;
mod fault;
mod forks;
mod guard;
#[doc(hidden)]
pub mod internals;
mod interval;
mod log;
mod machine;
#[cfg(feature = "onnx")]
pub mod onnx;
mod parallel;
mod protocol;
mod region;
#[cfg(feature = "cli")]
mod render;
mod report;
mod runtime;
mod stats;
#[cfg(feature = "cli")]
#[cfg_attr(not(feature = "models"), allow(dead_code, reason = "some of it serves only models"))]
mod terminal;
mod text;
#[cfg(feature = "torch")]
mod torch;
#[cfg(all(feature = "cli", feature = "models"))]
#[doc(hidden)]
pub mod zoo;

/// For putting a new engine under the guard: implement [`Adapter`](adapter::Adapter), and run each
/// forward through [`Protected`](adapter::Protected).
pub mod adapter {
    pub use crate::protocol::{Adapter, Hold, OwnWrites, Protected, Weight, Weights};
}

pub use campaign::campaign;
pub use config::{Backup, Config, OnFailure, OnUpdate, Policy, Statistics};
pub use device::{Device, Stream};
pub use dtype::DType;
pub use error::{Error, IntegrityError, Result, WeightsChanged};
pub use fault::{Change, Fault, Injection, inject};
pub use guard::{Guard, Pending, Update};
pub use region::Region;
pub use report::{Condition, Coverage, Damage, Event, Health, Report, Stats, TensorCoverage, Tier};
#[cfg(feature = "torch")]
pub use torch::Guarded;
