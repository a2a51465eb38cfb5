//! The test, before each forward, that torch has recorded no change to the model.
//!
//! It is most of what the binding costs, so it is one native loop that only answers yes or no.
//! When the answer is no, Python finds out what changed.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use pyo3::{PyTraverseError, PyVisit, ffi, intern};

/// A module's parameters, buffers or children, and the objects that it held, in order. `None`
/// stands for an entry that may hold anything.
type Table = (Py<PyDict>, Vec<Option<(Py<PyAny>,)>>);

/// A tensor, its address, and its version unless it keeps none.
type Stamp = (Py<PyAny>, usize, Option<usize>);

#[pyclass(frozen, module = "bitmend._native")]
pub struct Watch {
    /// `Tensor.data_ptr`, looked up once.
    data_ptr: Py<PyAny>,
    tables: Vec<Table>,
    stamps: Vec<Stamp>,
    /// The `__dict__` of each module that must stay in evaluation mode.
    norms: Vec<Py<PyDict>>,
}

#[pymethods]
impl Watch {
    #[new]
    fn new(
        data_ptr: Py<PyAny>,
        tables: Vec<Table>,
        stamps: Vec<Stamp>,
        norms: Vec<Py<PyDict>>,
    ) -> Self {
        Self { data_ptr, tables, stamps, norms }
    }

    fn unchanged(&self, py: Python<'_>) -> PyResult<bool> {
        if !self.tables.iter().all(|(table, held)| holds(table.bind(py), held)) {
            return Ok(false);
        }
        let counter = intern!(py, "_version");
        for (tensor, address, version) in &self.stamps {
            // SAFETY: the GIL is held and the objects are alive. Both calls return a new reference
            // or null, and a null ends the list of arguments.
            let same = unsafe {
                let (method, tensor) = (self.data_ptr.as_ptr(), tensor.as_ptr());
                let end = null_mut::<ffi::PyObject>();
                is(py, ffi::PyObject_CallFunctionObjArgs(method, tensor, end), *address)
                    && version.is_none_or(|version| {
                        is(py, ffi::PyObject_GetAttr(tensor, counter.as_ptr()), version)
                    })
            };
            if !same {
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

/// Whether a call returned `expected`. A tensor that fails to answer has been swapped for one of
/// another kind, so that is a no.
///
/// # Safety
///
/// `result` is a new reference, or null with an exception set.
unsafe fn is(py: Python<'_>, result: *mut ffi::PyObject, expected: usize) -> bool {
    // SAFETY: passed on from the caller; `PyLong_AsSize_t` takes any object.
    unsafe {
        let found = Bound::from_owned_ptr_or_opt(py, result);
        let same = found.is_some_and(|found| ffi::PyLong_AsSize_t(found.as_ptr()) == expected);
        if !same {
            ffi::PyErr_Clear();
        }
        same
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
