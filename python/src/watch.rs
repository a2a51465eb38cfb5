//! The test, before each forward, that torch has recorded no change to the model.
//!
//! It is most of what the binding costs, so it is one native loop that only answers yes or no.
//! When the answer is no, Python finds out what changed.

use std::ptr::{null_mut, with_exposed_provenance};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use pyo3::{PyTraverseError, PyVisit, ffi, intern};

/// A module's parameters, buffers or children, and the objects that it held, in order. `None`
/// stands for an entry that may hold anything.
type Table = (Py<PyDict>, Vec<Option<(Py<PyAny>,)>>);

/// A tensor, its address, its version unless it keeps none, and its strides.
type Stamp = (Py<PyAny>, usize, Option<usize>, Vec<usize>);

#[pyclass(frozen, module = "bitmend._native")]
pub struct Watch {
    tables: Vec<Table>,
    /// Addresses inside torch's own records of the tensors, and what they hold.
    words: Vec<(usize, u64)>,
    /// The tensors that have no `words`, about which torch is asked.
    stamps: Vec<Stamp>,
    /// The `__dict__` of each module that must stay in evaluation mode.
    norms: Vec<Py<PyDict>>,
}

#[pymethods]
impl Watch {
    #[new]
    fn new(
        tables: Vec<Table>,
        words: Vec<(usize, u64)>,
        stamps: Vec<Stamp>,
        norms: Vec<Py<PyDict>>,
    ) -> Self {
        Self { tables, words, stamps, norms }
    }

    fn unchanged(&self, py: Python<'_>) -> PyResult<bool> {
        if !self.tables.iter().all(|(table, held)| holds(table.bind(py), held)) {
            return Ok(false);
        }
        // SAFETY: `bitmend._torch.fields.words` gives aligned addresses, each valid while those before it
        // hold what they did, and `all` stops at the first that does not.
        let read = |address| unsafe { with_exposed_provenance::<u64>(address).read_volatile() };
        if !self.words.iter().all(|&(address, word)| read(address) == word) {
            return Ok(false);
        }
        let (data_ptr, counter) = (intern!(py, "data_ptr"), intern!(py, "_version"));
        for (tensor, address, version, strides) in &self.stamps {
            let tensor = tensor.bind(py);
            // A tensor that no longer answers has been swapped for one of another kind.
            let found = tensor.call_method0(data_ptr).and_then(|found| found.extract());
            let count = || tensor.getattr(counter).and_then(|count| count.extract()).ok();
            let steps =
                tensor.call_method0(intern!(py, "stride")).and_then(|steps| steps.extract());
            if found.ok() != Some(*address)
                || steps.ok().as_ref() != Some(strides)
                || version.is_some() && count() != *version
            {
                return Ok(false);
            }
        }
        for norm in &self.norms {
            let training = norm.bind(py).get_item(intern!(py, "training"))?;
            if !training.is_some_and(|training| training.is(PyBool::new(py, false))) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    // Every cycle through a watch also runs through a dict, so it needs no `__clear__`.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for (table, held) in &self.tables {
            visit.call(table)?;
            held.iter().flatten().try_for_each(|(object,)| visit.call(object))?;
        }
        self.stamps.iter().try_for_each(|(tensor, ..)| visit.call(tensor))?;
        self.norms.iter().try_for_each(|norm| visit.call(norm))
    }
}

/// Compares addresses only: pyo3's iterator would touch each key and value to count a reference.
fn holds(table: &Bound<'_, PyDict>, held: &[Option<(Py<PyAny>,)>]) -> bool {
    let (mut position, mut value) = (0, null_mut());
    table.len() == held.len()
        && held.iter().all(|entry| {
            // SAFETY: `table` is a dict, the GIL is held, and `value` is never dereferenced.
            let more =
                unsafe { ffi::PyDict_Next(table.as_ptr(), &mut position, null_mut(), &mut value) };
            more != 0 && entry.as_ref().is_none_or(|(object,)| object.as_ptr() == value)
        })
}
