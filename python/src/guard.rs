//! The core's protocol, as `bitmend._core.base.BaseGuard` drives it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use bitmend::adapter::Protected;
use bitmend::binding::{self, Scope};
use bitmend::{Backup, Config, internals};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::convert::{self, checked};
use crate::engine::Engine;
use crate::{lock, unlocked};

/// What the core needs of a `bitmend._core.settings.Settings`.
#[derive(FromPyObject)]
pub struct Settings {
    policy: String,
    threshold: f64,
    statistics: String,
    on_failure: String,
    on_update: String,
    seal: Option<PathBuf>,
    backup: Option<Source>,
    retire: bool,
    min_coverage: f64,
    scan_fraction: f64,
    recheck: bool,
    scrub_rate: Option<f64>,
}

#[derive(FromPyObject)]
enum Source {
    Copy(bool),
    Checkpoint(PathBuf),
}

impl Settings {
    pub fn config(self) -> bitmend::Result<Config> {
        let config = self.seal.into_iter().fold(Config::default(), Config::seal);
        let config = self.scrub_rate.into_iter().fold(config, Config::scrub_rate);
        Ok(config
            .runtime(Arc::new(unlocked::Interpreter))
            // Python's handler may change at any time, so the events are always kept for it.
            .on_event(|_| ())
            .backup(match self.backup {
                Some(Source::Checkpoint(path)) => Backup::Checkpoint(path),
                Some(Source::Copy(true)) => Backup::Copy,
                _ => Backup::None,
            })
            .retire(self.retire)
            .min_coverage(self.min_coverage)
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
pub struct Guard(pub Arc<Protected>);

#[pyclass(frozen, module = "bitmend._native")]
pub struct Forward {
    forward: Mutex<Option<binding::Forward>>,
    /// Changes whenever the weights may have. `None` if this forward's scan may still be running.
    #[pyo3(get)]
    epoch: Option<u64>,
}

#[pyclass(frozen, module = "bitmend._native")]
pub struct Update(Mutex<Option<binding::Updating>>);

fn take<T>(token: &Mutex<Option<T>>) -> PyResult<T> {
    lock(token).take().ok_or_else(|| PyRuntimeError::new_err("this was finished already"))
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The kind of a line for the log, whether it is an error, and its text.
type Line = (&'static str, bool, String);

#[pymethods]
impl Guard {
    #[new]
    fn new(engine: Py<PyAny>, settings: Settings) -> PyResult<Self> {
        let protected = settings.config().and_then(|config| Protected::new(Engine(engine), config));
        checked(protected).map(|protected| Self(Arc::new(protected)))
    }

    fn reconfigure(&self, engine: Py<PyAny>, settings: Settings) -> PyResult<()> {
        checked(settings.config().and_then(|config| self.0.reconfigure(Engine(engine), config)))
    }

    fn begin(&self) -> PyResult<Option<Forward>> {
        let wrap = |forward: binding::Forward| Forward {
            epoch: forward.epoch(),
            forward: Mutex::new(Some(forward)),
        };
        Ok(checked(self.0.begin())?.map(wrap))
    }

    fn finish(&self, forward: &Forward) -> PyResult<()> {
        checked(self.0.finish(take(&forward.forward)?))
    }

    fn may_retry(&self, tries: usize) -> bool {
        self.0.may_retry(tries)
    }

    /// `loads` is `None` for an update that may write anywhere without a record.
    fn begin_update(&self, loads: Option<Vec<String>>) -> PyResult<Update> {
        let update = checked(self.0.begin_update(loads.map_or(Scope::Any, Scope::Recorded)))?;
        Ok(Update(Mutex::new(Some(update))))
    }

    fn finish_update(&self, update: &Update) -> PyResult<()> {
        checked(self.0.finish_update(take(&update.0)?))
    }

    fn scan<'py>(&self, py: Python<'py>, repair: bool) -> PyResult<Bound<'py, PyAny>> {
        convert::report(py, &checked(self.0.scan(repair))?)
    }

    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::report(py, &checked(self.0.poll())?)
    }

    fn before_copy(&self) -> PyResult<()> {
        checked(self.0.before_copy())
    }

    /// One round of the scrubber. Returns the seconds to wait for the next.
    fn scrub(&self) -> f64 {
        self.0.scrub().as_secs_f64()
    }

    fn reseal(&self) -> PyResult<()> {
        checked(self.0.reseal())
    }

    fn detach(&self) -> PyResult<()> {
        self.0.detach();
        checked(Ok(()))
    }

    /// What this thread's calls have to tell. Calling Python's handlers from the core would hide
    /// them from the garbage collector.
    fn take_news<'py>(
        &self,
        py: Python<'py>,
        with_events: bool,
    ) -> PyResult<Option<(Vec<Line>, Bound<'py, PyTuple>)>> {
        let Some(news) = self.0.take_news() else { return Ok(None) };
        let lines = news.lines.into_iter().map(|line| (line.kind, line.is_error(), line.text));
        let events = if with_events { &news.events[..] } else { &[] };
        Ok(Some((lines.collect(), convert::each(py, events, convert::event)?)))
    }

    fn history<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        convert::each(py, &self.0.history(), |py, (time, event)| {
            Ok((seconds(*time), convert::event(py, event)?).into_pyobject(py)?.into_any())
        })
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::stats(py, &self.0.stats())
    }

    fn coverage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        convert::coverage(py, &self.0.coverage())
    }

    fn health<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let health = self.0.health();
        let fields = (health.state.to_string(), health.reason, health.last_scan.map(seconds));
        convert::make(py, "Health", fields)
    }

    /// For benchmarks: reads the weights as a scan does, and does nothing with them.
    fn bare_read(&self, py: Python<'_>) -> u64 {
        py.detach(|| internals::bare_read(internals::guard_of(&self.0)))
    }
}
