//! The core's guard, as `bitmend.Guard` drives it.
//!
//! That class holds the storage of each region for as long as it is sealed, and checks that none
//! has moved before every call that scans. Each `unsafe` here rests on that.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use bitmend::{Config, Event, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::convert::{self, Described};
use crate::unlocked;

/// What the core needs of a `bitmend._options.Options`.
#[derive(FromPyObject)]
struct Options {
    policy: String,
    threshold: f64,
    statistics: String,
    on_failure: String,
    on_update: String,
    seal: Option<PathBuf>,
}

impl Options {
    fn config(&self) -> bitmend::Result<Config> {
        let config = match &self.seal {
            Some(path) => Config::default().seal(path),
            None => Config::default(),
        };
        Ok(config
            .policy(self.policy.parse()?)
            .threshold(self.threshold)
            .statistics(self.statistics.parse()?)
            .on_failure(self.on_failure.parse()?)
            .on_update(self.on_update.parse()?))
    }
}

#[pyclass(frozen, module = "bitmend._native")]
pub struct Guard {
    core: bitmend::Guard,
    /// Events wait here for Python to fetch them. Calling its handler from the core would hide
    /// the handler from the garbage collector, and run it with Python's locks held.
    events: Arc<Mutex<Vec<Event>>>,
}

#[pyclass(module = "bitmend._native")]
pub struct Pending {
    scan: Mutex<Option<bitmend::Pending>>,
    /// Grows whenever a scan writes to the weights. `None` if this scan may still be running.
    #[pyo3(get)]
    writes: Option<u64>,
}

#[pyclass(module = "bitmend._native")]
pub struct Update(Mutex<Option<bitmend::Update>>);

fn take<T>(token: &mut Mutex<Option<T>>) -> PyResult<T> {
    let token = token.get_mut().unwrap_or_else(PoisonError::into_inner);
    token.take().ok_or_else(|| PyRuntimeError::new_err("this was finished already"))
}

#[pymethods]
impl Guard {
    /// `unsaved` names the tensors that a checkpoint's seal cannot have.
    #[new]
    fn new(
        py: Python<'_>,
        regions: Vec<Described>,
        options: Options,
        unsaved: Vec<String>,
    ) -> PyResult<Self> {
        let regions = convert::regions(regions)?;
        let events = Arc::new(Mutex::new(Vec::new()));
        let queue = events.clone();
        let config = options.config().map_err(convert::error)?;
        let config = bitmend::internals::with_unsaved(config, unsaved).on_event(move |event| {
            queue.lock().unwrap_or_else(PoisonError::into_inner).push(event.clone());
        });
        // SAFETY: see the module's note.
        let core = unlocked::run(py, || unsafe { bitmend::Guard::new(regions, config) })?;
        Ok(Self { core, events })
    }

    fn scan<'py>(&self, py: Python<'py>, repair: bool) -> PyResult<Bound<'py, PyAny>> {
        convert::report(py, &unlocked::run(py, || self.core.scan(repair))?)
    }

    /// `streams` holds an ordinal and a raw stream for each CUDA device.
    fn begin(&self, py: Python<'_>, streams: Vec<(usize, usize)>) -> PyResult<Pending> {
        unlocked::run(py, || {
            // SAFETY: these are torch's current streams, and torch destroys none of its own.
            let stream = |(ordinal, handle)| unsafe { Stream::cuda(ordinal, handle) };
            let streams: Vec<_> = streams.into_iter().map(stream).collect();
            let scan = Mutex::new(Some(self.core.begin(&streams)?));
            let stats = streams.is_empty().then(|| self.core.stats());
            Ok(Pending { scan, writes: stats.map(|stats| stats.repaired + stats.approximate) })
        })
    }

    fn finish(&self, py: Python<'_>, mut pending: PyRefMut<'_, Pending>) -> PyResult<()> {
        let scan = take(&mut pending.scan)?;
        unlocked::run(py, || self.core.finish(scan).map(drop))
    }

    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::report(py, &unlocked::run(py, || self.core.poll())?)
    }

    fn take_events<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let events =
            std::mem::take(&mut *self.events.lock().unwrap_or_else(PoisonError::into_inner));
        convert::each(py, &events, convert::event)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::stats(py, &unlocked::run(py, || Ok(self.core.stats()))?)
    }

    fn coverage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::coverage(py, &unlocked::run(py, || Ok(self.core.coverage()))?)
    }

    fn reseal(&self, py: Python<'_>, regions: Vec<Described>) -> PyResult<()> {
        let regions = convert::regions(regions)?;
        // SAFETY: see the module's note.
        unlocked::run(py, || unsafe { self.core.reseal(regions) })
    }

    fn updating(&self, py: Python<'_>) -> PyResult<Update> {
        Ok(Update(Mutex::new(Some(unlocked::run(py, || self.core.updating())?))))
    }

    /// `replaced` names the tensors that were given new values.
    fn finish_update(
        &self,
        py: Python<'_>,
        mut update: PyRefMut<'_, Update>,
        replaced: Vec<String>,
        regions: Vec<Described>,
    ) -> PyResult<()> {
        let (mut update, regions) = (take(&mut update.0)?, convert::regions(regions)?);
        replaced.iter().for_each(|tensor| update.replaced(tensor));
        // SAFETY: see the module's note.
        unlocked::run(py, || unsafe { self.core.finish_update(update, regions) })
    }

    /// For benchmarks: reads the weights as a scan does, and does nothing with them.
    fn bare_read(&self, py: Python<'_>) -> PyResult<u64> {
        unlocked::run(py, || Ok(bitmend::internals::bare_read(&self.core)))
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        unlocked::run(py, || {
            self.core.detach();
            Ok(())
        })
    }
}
