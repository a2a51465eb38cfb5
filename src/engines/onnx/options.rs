//! The engine's own options.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ort::sys::{ExecutionMode, GraphOptimizationLevel};
use serde::Deserialize;

use super::load::api::{c_string, call};
use super::load::{Request, Runtime, SessionOptions};
use crate::error::Result;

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
    /// The engine's configuration entries.
    pub entries: BTreeMap<String, String>,
    /// Whether a guard that has no backup heals from the model's file. It is on by default.
    pub heal_from_file: bool,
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
            heal_from_file: true,
        }
    }
}

impl Options {
    pub(super) fn request(&self, runtime: Runtime) -> Result<Request> {
        let level = match self.optimization {
            Optimization::Disabled => GraphOptimizationLevel::ORT_DISABLE_ALL,
            Optimization::Basic => GraphOptimizationLevel::ORT_ENABLE_BASIC,
            Optimization::Extended => GraphOptimizationLevel::ORT_ENABLE_EXTENDED,
            Optimization::Layout => GraphOptimizationLevel::ORT_ENABLE_LAYOUT,
            Optimization::All => GraphOptimizationLevel::ORT_ENABLE_ALL,
        };
        let mut options = SessionOptions::new(runtime)?;
        let raw = options.raw;
        // SAFETY: the options are alive, and the engine copies each name.
        unsafe {
            call!(runtime, SetSessionGraphOptimizationLevel(raw, level))?;
            call!(runtime, SetIntraOpNumThreads(raw, self.intra_threads.into()))?;
            call!(runtime, SetInterOpNumThreads(raw, self.inter_threads.into()))?;
            call!(runtime, SetSessionLogSeverityLevel(raw, self.log_severity.min(4).into()))?;
            call!(runtime, SetDeterministicCompute(raw, self.deterministic))?;
            if self.parallel {
                call!(runtime, SetSessionExecutionMode(raw, ExecutionMode::ORT_PARALLEL))?;
            }
            if !self.memory_pattern {
                call!(runtime, DisableMemPattern(raw))?;
            }
            for (name, &size) in &self.dimensions {
                let name = c_string(&**name)?;
                call!(runtime, AddFreeDimensionOverrideByName(raw, name.as_ptr(), size))?;
            }
        }
        self.entries.iter().try_for_each(|(key, value)| options.set(key, value))?;
        Ok(Request { options, has_arena: self.arena, threads: self.intra_threads.into() })
    }
}
