//! The guarded session.

use std::fmt;
use std::path::Path;

use super::{Engine, Options, Port, Tensor};
use crate::config::Config;
use crate::error::Result;
use crate::guard::{Call, Protected, Trace};

/// An ONNX Runtime session on the CPU, whose weights are scanned and repaired around each run.
/// Any number of threads may run it at once.
///
/// ```no_run
/// use bitmend::Config;
/// use bitmend::onnx::{Session, Tensor};
///
/// let session = Session::new("resnet50.onnx", Config::default().backup(true))?;
/// let pixels = vec![0f32; 3 * 224 * 224];
/// let outputs = session.run(&[("images", Tensor::new(&[1, 3, 224, 224], &pixels)?)], &[])?;
/// let logits: &[f32] = outputs[0].values().expect("the model gives f32");
/// println!("{} weights repaired", session.guard().stats().repaired);
/// # Ok::<(), bitmend::Error>(())
/// ```
pub struct Session {
    guard: Protected,
    engine: Engine,
}

impl Session {
    /// Loads the model with the engine's default options.
    pub fn new(model: impl AsRef<Path>, config: Config) -> Result<Self> {
        Self::with_options(model, &Options::default(), config)
    }

    /// Loads the model, and seals the memory that the engine computes from.
    ///
    /// That memory is in no file, so [`Config::seal`] checks the model's files before they are
    /// loaded, and a path in [`Config::backup`] is loaded as a model whenever it is needed.
    /// Without a backup, the model's own file is one: see [`Options::heal_from_file`]. Nothing
    /// updates a session's weights, so every change is a fault, whatever [`Config::on_update`] says.
    pub fn with_options(
        model: impl AsRef<Path>,
        options: &Options,
        config: Config,
    ) -> Result<Self> {
        config.validate()?;
        let engine = Engine::new(model.as_ref(), options, config.seal.as_deref())?;
        Ok(Self { guard: engine.memory().guard(config, options.heal_from_file)?, engine })
    }

    /// Computes the named outputs, or all if none is named. It runs again if a fault has struck.
    pub fn run(&self, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Vec<Tensor<'static>>> {
        self.guard.run_call(Call::new(Trace::None), || self.engine.run(inputs, outputs))
    }

    /// What a run has to be given.
    pub fn inputs(&self) -> &[Port] {
        self.engine.inputs()
    }

    /// What a run can give.
    pub fn outputs(&self) -> &[Port] {
        self.engine.outputs()
    }

    /// The guard: its coverage, health and totals, and scans and faults on demand.
    pub fn guard(&self) -> &Protected {
        &self.guard
    }

    /// The session without its guard.
    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("guard", &self.guard).finish_non_exhaustive()
    }
}
