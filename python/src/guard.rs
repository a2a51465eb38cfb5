//! The core's guard, as `bitmend.Guard` drives it.
//!
//! That class holds the storage of each region for as long as it is sealed, and checks that none
//! has moved before every call that scans. Each `unsafe` here rests on that.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use bitmend::{Config, Event, Stream, internals};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::convert::{self, Described};
use crate::{lock, unlocked};

/// What the core needs of a `bitmend._options.Options`.
#[derive(FromPyObject)]
struct Options {
    policy: String,
    threshold: f64,
    statistics: String,
    on_failure: String,
    on_update: String,
    seal: Option<PathBuf>,
    scan_fraction: f64,
    recheck: bool,
    scrub_rate: Option<f64>,
}

impl Options {
    fn config(&self) -> bitmend::Result<Config> {
        let config = match &self.seal {
            Some(path) => Config::default().seal(path),
            None => Config::default(),
        };
        let config = self.scrub_rate.into_iter().fold(config, Config::scrub_rate);
        Ok(config
            .scan_fraction(self.scan_fraction)
            .recheck(self.recheck)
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
    news: Arc<Mutex<News>>,
}

/// What waits for Python to fetch it. Calling its handlers from the core would hide them from the
/// garbage collector, and run them with Python's locks held.
#[derive(Default)]
struct News {
    /// The kind and the text of each line for the log.
    lines: Vec<Line>,
    events: Vec<Event>,
}

type Line = (&'static str, String);

#[pyclass(module = "bitmend._native")]
pub struct Pending {
    scan: Mutex<Option<bitmend::Pending>>,
    /// Grows whenever a scan writes to the weights. `None` if this scan may still be running.
    #[pyo3(get)]
    writes: Option<u64>,
}

#[pyclass(module = "bitmend._native")]
pub struct Update {
    update: Mutex<Option<bitmend::Update>>,
    /// What could not be repaired beforehand.
    #[pyo3(get)]
    damage: Py<PyTuple>,
}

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
        let news = Arc::new(Mutex::new(News::default()));
        let (for_lines, for_events) = (news.clone(), news.clone());
        let config = internals::with_unsaved(options.config().map_err(convert::error)?, unsaved)
            .on_event(move |event| lock(&for_events).events.push(event.clone()));
        let config = internals::with_log(config, move |line| {
            lock(&for_lines).lines.push((line.kind, line.text.clone()));
        });
        // SAFETY: see the module's note.
        let seal = || unsafe { internals::guard_without_scrubber(regions, config) };
        Ok(Self { core: unlocked::run(py, seal)?, news })
    }

    fn repair_all<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::report(py, &unlocked::run(py, || internals::repair_all(&self.core))?)
    }

    /// Whether the next few tiles hold new damage, and the seconds to wait before the next step.
    fn scrub_step(&self, py: Python<'_>) -> PyResult<(bool, f64)> {
        let step = unlocked::run(py, || Ok(internals::scrub_step(&self.core)))?;
        Ok((step.damaged, step.pause.as_secs_f64()))
    }

    fn scrub_repair(&self, py: Python<'_>) -> PyResult<()> {
        unlocked::run(py, || {
            internals::scrub_repair(&self.core);
            Ok(())
        })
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

    fn take_news<'py>(&self, py: Python<'py>) -> PyResult<(Vec<Line>, Bound<'py, PyTuple>)> {
        let News { lines, events } = std::mem::take(&mut *lock(&self.news));
        Ok((lines, convert::each(py, &events, convert::event)?))
    }

    fn history<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let history = unlocked::run(py, || Ok(self.core.history()))?;
        convert::each(py, &history, |py, (time, event)| {
            let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            Ok((seconds, convert::event(py, event)?).into_pyobject(py)?.into_any())
        })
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
        let update = unlocked::run(py, || self.core.updating())?;
        let damage = convert::each(py, internals::damage_before(&update), convert::damage)?;
        Ok(Update { update: Mutex::new(Some(update)), damage: damage.unbind() })
    }

    /// `replaced` names the tensors that were given new values.
    fn finish_update(
        &self,
        py: Python<'_>,
        mut update: PyRefMut<'_, Update>,
        replaced: Vec<String>,
        regions: Vec<Described>,
    ) -> PyResult<()> {
        let (mut update, regions) = (take(&mut update.update)?, convert::regions(regions)?);
        replaced.iter().for_each(|tensor| update.replaced(tensor));
        // SAFETY: see the module's note.
        unlocked::run(py, || unsafe { self.core.finish_update(update, regions) })
    }

    /// For benchmarks: reads the weights as a scan does, and does nothing with them.
    fn bare_read(&self, py: Python<'_>) -> PyResult<u64> {
        unlocked::run(py, || Ok(internals::bare_read(&self.core)))
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        unlocked::run(py, || {
            self.core.detach();
            Ok(())
        })
    }
}
