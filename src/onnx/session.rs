//! The guarded session.

use std::path::Path;

use super::{Engine, Options, Port, Tensor};
use crate::config::Config;
use crate::error::Result;
use crate::guard::Guard;

/// An ONNX Runtime session on the CPU, whose weights are scanned and repaired before each run.
pub struct Session {
    guard: Guard,
    engine: Engine,
}

impl Session {
    /// Loads the model with the engine's default options.
    pub fn new(model: impl AsRef<Path>, config: Config) -> Result<Self> {
        Self::with_options(model, &Options::default(), config)
    }

    /// Loads the model.
    pub fn with_options(
        model: impl AsRef<Path>,
        options: &Options,
        config: Config,
    ) -> Result<Self> {
        let engine = Engine::new(model.as_ref(), options)?;
        // SAFETY: the guard is dropped before the engine.
        let guard = unsafe { Guard::new(engine.regions(), config)? };
        Ok(Self { guard, engine })
    }

    /// Scans and repairs the weights, then computes the named outputs, or all if none is named.
    pub fn run(&self, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Vec<Tensor<'static>>> {
        self.guard.scan(true)?;
        self.engine.run(inputs, outputs)
    }

    /// What a run has to be given.
    pub fn inputs(&self) -> &[Port] {
        self.engine.inputs()
    }

    /// What a run can give.
    pub fn outputs(&self) -> &[Port] {
        self.engine.outputs()
    }

    /// The guard.
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// The session without its guard.
    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}
