//! The engine's own options.
#![allow(clippy::result_large_err, reason = "`ort`'s errors hand the builder back")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use ort::AsPointer;
use ort::logging::LogLevel;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use serde::Deserialize;

use super::{check, failed};
use crate::error::{Error, Result};
use crate::support::text::printable;

/// ONNX Runtime's session options. The defaults are its own.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The engine's shared library, or a folder that holds it. A process loads only one.
    pub library: Option<PathBuf>,
    /// The threads within an operator; 0 is one for each core.
    pub intra_threads: u16,
    /// The threads that run operators side by side, if `parallel`; 0 is one for each core.
    pub inter_threads: u16,
    /// Whether operators may run side by side.
    pub parallel: bool,
    /// How far the graph is optimised.
    pub optimization: Optimization,
    /// Whether a run's memory is planned from earlier runs with the same shapes.
    pub memory_pattern: bool,
    /// Whether a run's memory is kept for the next.
    pub arena: bool,
    /// Whether to prefer kernels that give the same bits each time.
    pub deterministic: bool,
    /// The least severity that the engine logs, from 0 for everything to 4 for fatal errors.
    pub log_severity: u8,
    /// Fixed sizes for dynamic axes, by name.
    pub dimensions: BTreeMap<String, i64>,
    /// The engine's configuration entries. Those that decide where the weights lie are refused.
    pub entries: BTreeMap<String, String>,
}

/// ONNX Runtime's levels of graph optimisation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are the engine's names")]
pub enum Optimization {
    Disabled,
    Basic,
    Extended,
    Layout,
    All,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            library: None,
            intra_threads: 0,
            inter_threads: 0,
            parallel: false,
            optimization: Optimization::All,
            memory_pattern: true,
            arena: true,
            deterministic: false,
            log_severity: 2,
            dimensions: BTreeMap::new(),
            entries: BTreeMap::new(),
        }
    }
}

/// The starts of the entries that change how the model is stored, or whose memory holds its weights.
const REFUSED: [&str; 10] = [
    "ep.context",
    "session.load_model_format",
    "session.moe.offload",
    "session.optimized_model_",
    "session.prepack.enable_parallel",
    "session.save_",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_external_initializer_file_buffers",
    "session.use_ort_model_bytes",
];

impl Options {
    pub(super) fn validate(&self) -> Result<()> {
        match self.entries.keys().find(|key| REFUSED.iter().any(|start| key.starts_with(start))) {
            Some(key) => Err(Error::Invalid(format!(
                "the session option `{}` cannot be guarded, since the guard decides where the \
                 weights lie; leave it out",
                printable(key)
            ))),
            None => Ok(()),
        }
    }

    /// For the session that optimises the model, and is never run.
    pub(super) fn for_optimising(&self) -> Result<SessionBuilder> {
        let level = match self.optimization {
            Optimization::Disabled => GraphOptimizationLevel::Disable,
            Optimization::Basic => GraphOptimizationLevel::Level1,
            Optimization::Extended => GraphOptimizationLevel::Level2,
            Optimization::Layout => GraphOptimizationLevel::Level3,
            Optimization::All => GraphOptimizationLevel::All,
        };
        let mut builder = self.with_entries(idle()?)?;
        for (name, &size) in &self.dimensions {
            builder = builder.with_dimension_override(name, size).map_err(failed)?;
        }
        builder
            .with_optimization_level(level)
            .and_then(|b| b.with_prepacking(false))
            .map_err(failed)
    }

    /// For the session that runs the optimised model.
    pub(super) fn for_running(&self) -> Result<SessionBuilder> {
        let levels = [LogLevel::Verbose, LogLevel::Info, LogLevel::Warning, LogLevel::Error];
        let log_level = levels.get(usize::from(self.log_severity)).unwrap_or(&LogLevel::Fatal);
        let builder = (on_cpu()?.with_optimization_level(GraphOptimizationLevel::Disable))
            .and_then(|b| b.with_log_level(*log_level))
            .and_then(|b| b.with_intra_threads(self.intra_threads.into()))
            .and_then(|b| b.with_inter_threads(self.inter_threads.into()))
            .and_then(|b| b.with_parallel_execution(self.parallel))
            .and_then(|b| b.with_memory_pattern(self.memory_pattern))
            .and_then(|b| b.with_deterministic_compute(self.deterministic))
            .and_then(|b| b.with_env_allocators())
            // It spares a copy of the model while it loads. The weights are still copied out.
            .and_then(|b| b.with_config_entry("session.use_ort_model_bytes_directly", "1"))
            // The engine's threads would otherwise spin after a run, on the cores that the next
            // scan needs. Within a run they spin as ever.
            .and_then(|b| b.with_config_entry("session.force_spinning_stop", "1"));
        self.with_entries(builder.map_err(failed)?)
    }

    /// For the session that only lends its allocator.
    pub(super) fn for_arena(&self) -> Result<SessionBuilder> {
        let mut builder = idle()?;
        if !self.arena {
            // SAFETY: the pointer is the builder's own.
            unsafe { check((ort::api().DisableCpuMemArena)(builder.ptr_mut()))? };
        }
        Ok(builder)
    }

    fn with_entries(&self, builder: SessionBuilder) -> Result<SessionBuilder> {
        let add = |builder: SessionBuilder, (key, value)| builder.with_config_entry(key, value);
        self.entries.iter().try_fold(builder, add).map_err(failed)
    }
}

fn on_cpu() -> Result<SessionBuilder> {
    SessionBuilder::new().map_err(failed)?.with_no_environment_execution_providers().map_err(failed)
}

/// A session that starts no threads, and logs nothing: its errors are returned.
fn idle() -> Result<SessionBuilder> {
    on_cpu()?.with_intra_threads(1).and_then(|b| b.with_log_level(LogLevel::Fatal)).map_err(failed)
}
