//! Python's threads, as the core needs to know them.

use bitmend::adapter::Runtime;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::convert;

/// Runs `work`, which must not need the GIL, while other Python threads run.
pub fn run<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> bitmend::Result<T> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(convert::error)
}

pub struct Interpreter;

/// Calls a function of `bitmend._core.threads`.
fn ask<T>(function: &PyOnceLock<Py<PyAny>>, name: &str) -> Option<T>
where
    T: for<'a, 'py> FromPyObject<'a, 'py>,
{
    let ask = |py: Python<'_>| {
        Ok(function.import(py, "bitmend._core.threads", name)?.call0()?.extract().ok())
    };
    convert::uninterrupted(ask).ok()?
}

impl Runtime for Interpreter {
    fn unlocked(&self, work: &mut (dyn FnMut() + Send)) {
        Python::attach(|py| py.detach(work));
    }

    fn check_interrupt(&self) -> bitmend::Result<()> {
        Python::attach(|py| py.check_signals()).map_err(convert::break_off)
    }

    fn task(&self) -> u64 {
        static TASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        ask(&TASK, "task").unwrap_or(0)
    }

    fn is_alone(&self) -> bool {
        static IS_ALONE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        ask(&IS_ALONE, "is_alone").unwrap_or(false)
    }
}
