//! Bitmend keeps a deployed model's weights intact.

mod backend;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod code;
mod config;
mod device;
mod dtype;
mod error;
mod fault;
mod guard;
#[doc(hidden)]
pub mod internals;
mod parallel;
mod region;
mod report;
mod seal;
mod stats;
mod text;
#[cfg(feature = "torch")]
mod torch;

pub use config::{Config, OnFailure, OnUpdate, Policy, Statistics};
pub use device::{Device, Stream};
pub use dtype::DType;
pub use error::{Error, IntegrityError, Result, WeightsChanged};
pub use fault::{Change, Fault, Injection, inject};
pub use guard::{Guard, Pending, Update};
pub use region::Region;
pub use report::{Coverage, Damage, Event, Report, Stats, TensorCoverage, Tier};
#[cfg(feature = "torch")]
pub use torch::Guarded;
