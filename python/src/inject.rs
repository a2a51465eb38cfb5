//! The core's fault injector, as `bitmend.inject` drives it.

use std::collections::HashSet;

use bitmend::binding;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::onnx::Regions;
use crate::{convert, unlocked};

#[pyclass(frozen, module = "bitmend._native")]
pub struct Injection(bitmend::Injection);

#[pymethods]
impl Injection {
    #[new]
    fn new(py: Python<'_>, regions: Regions, fault: &str, seed: u64) -> PyResult<Self> {
        let regions = regions.list()?;
        // SAFETY: the caller holds the storage of each region.
        unlocked::run(py, || unsafe { bitmend::inject(&regions, &fault.parse()?, seed) }).map(Self)
    }

    fn changes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        convert::each(py, self.0.changes(), convert::change)
    }

    fn flipped_bits(&self) -> u64 {
        self.0.flipped_bits()
    }

    /// Undoes the changes to these tensors.
    fn undo(&self, py: Python<'_>, tensors: HashSet<String>) -> PyResult<()> {
        let part = binding::part_of(&self.0, |tensor| tensors.contains(tensor));
        // SAFETY: the caller names only tensors whose storage it holds, and has seen not to move.
        unlocked::run(py, || unsafe { part.undo() })
    }
}
