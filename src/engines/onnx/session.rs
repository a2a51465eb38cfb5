//! The guarded session.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::{Engine, Options, Port, Tensor, sealed};
use crate::config::{Config, OnUpdate};
use crate::error::Result;
use crate::guard::{Adapter, Call, Hold, Protected, Trace, Weight, Weights};
use crate::log::Line;

/// An ONNX Runtime session on the CPU, whose weights are scanned and repaired before each run.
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
    guard: Arc<Protected>,
    engine: Arc<Engine>,
}

impl Session {
    /// Loads the model with the engine's default options.
    pub fn new(model: impl AsRef<Path>, config: Config) -> Result<Self> {
        Self::with_options(model, &Options::default(), config)
    }

    /// Loads the model, and seals the memory that the engine computes from.
    ///
    /// That memory is in no file, so [`Config::seal`] checks the model's files before they are
    /// loaded, and a path in [`Config::backup`] is loaded as a model whenever it is needed. Nothing
    /// updates a session's weights, so every change is a fault, whatever [`Config::on_update`] says.
    pub fn with_options(
        model: impl AsRef<Path>,
        options: &Options,
        mut config: Config,
    ) -> Result<Self> {
        config.validate()?;
        let (model, seal) = (model.as_ref(), config.seal.take());
        let load = || sealed::load(model, seal.as_deref(), options);
        let (engine, notes) = config.runtime.as_ref().map_or_else(load, |rt| rt.block_on(load))?;
        let (config, engine) = (engine.adapt(config), Arc::new(engine));
        let guard = Protected::new(Loaded(engine.clone()), config.on_update(OnUpdate::Repair))?;
        notes.into_iter().for_each(|note| guard.log(Line::new("seal", note)));
        Ok(Self { guard: Arc::new(guard), engine })
    }

    /// Scans and repairs the weights, then computes the named outputs, or all if none is named.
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

    /// For bindings, which let go of their language's lock for the engine's part of a run.
    #[doc(hidden)]
    pub fn into_parts(self) -> (Arc<Protected>, Arc<Engine>) {
        (self.guard, self.engine)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("guard", &self.guard).finish_non_exhaustive()
    }
}

/// The engine as the protocol sees it, and the hold on its weights.
#[derive(Clone)]
struct Loaded(Arc<Engine>);

// SAFETY: the engine's allocator unmaps no weight before it is dropped, and lends no reference.
unsafe impl Adapter for Loaded {
    fn weights(&self) -> Result<Weights> {
        let tensors = self.0.regions().into_iter().map(Weight::new).collect();
        let mut weights = Weights::new(tensors, self.clone());
        weights.out_of_reach = self.0.census.out_of_reach.clone();
        weights.refusal = self.0.has_let_go().then(|| {
            "ONNX Runtime has given back the memory of a weight, so it computes from a copy that \
             is not guarded; use another version of it"
                .into()
        });
        Ok(weights)
    }
}

impl Hold for Loaded {
    fn is_current(&self) -> bool {
        !self.0.has_let_go()
    }
}
