//! The protocol between an engine and its guard. It holds every decision about updates, threads and
//! damage, so that an [`Adapter`] holds none.

mod adapter;
mod follow;
mod forward;
mod gate;
mod listing;
mod news;
mod scan;
mod scrub;
mod update;
mod watcher;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

pub use self::adapter::{Adapter, Hold, OwnWrites, Weight, Weights};
use self::follow::{Moment, Settled};
pub use self::forward::Forward;
use self::gate::{Gate, Right};
pub use self::news::News;
pub use self::update::{Scope, Updating};
use self::watcher::Watcher;
use crate::config::Config;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::report::{Coverage, Event, Health, Report, Stats};
use crate::runtime::Native;
use crate::seal::{Extent, Guard, Request, Scrubber};
use crate::support::forks::Lock;

/// An engine's weights under a guard. Threads may share it.
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
///
/// use bitmend::adapter::{Adapter, Hold, Protected, Weight, Weights};
/// use bitmend::{Config, DType, Region, Result};
///
/// #[derive(Clone)]
/// struct Table(Arc<[AtomicU32]>);
///
/// impl Hold for Table {}
///
/// // SAFETY: the hold is a clone of the `Arc`, and atomics may be written at any time.
/// unsafe impl Adapter for Table {
///     fn weights(&self) -> Result<Weights> {
///         let region = Region::new("table", self.0.as_ptr() as *mut u8, self.0.len(), DType::U32);
///         Ok(Weights::new(vec![Weight::new(region)], self.clone()))
///     }
/// }
///
/// let table = Table((0..1000).map(AtomicU32::new).collect());
/// let protected = Protected::new(table.clone(), Config::default())?;
/// table.0[7].fetch_xor(1 << 20, Relaxed);
/// assert_eq!(protected.run(|| Ok(table.0[7].load(Relaxed)))?, 7);
/// # Ok::<(), bitmend::Error>(())
/// ```
pub struct Protected {
    /// First, so that it stops before anything else is dropped.
    scrubber: Lock<Option<Scrubber>>,
    /// The count of forks when the scrubber was last started.
    scrubbing_since: AtomicU64,
    core: Arc<Core>,
}

/// What the scrubber shares.
struct Core {
    gate: Arc<Gate>,
    watcher: Lock<Arc<Watcher>>,
    news: Arc<news::Queue>,
}

impl Core {
    fn watcher(&self) -> Arc<Watcher> {
        self.watcher.lock().clone()
    }
}

impl Protected {
    /// Seals the engine's weights as they are now, or as [`Config::seal`] says they should be.
    pub fn new(adapter: impl Adapter + 'static, config: Config) -> Result<Self> {
        let runtime = config.runtime.clone().unwrap_or_else(|| Arc::new(Native));
        let news = news::Queue::new(&config);
        let watcher = Watcher::new(Box::new(adapter), news.connect(config), runtime.clone())?;
        let core = Core { gate: Gate::new(runtime), watcher: Lock::new(Arc::new(watcher)), news };
        let (scrubber, scrubbing_since) = (Lock::default(), AtomicU64::new(u64::MAX));
        let protected = Self { scrubber, scrubbing_since, core: Arc::new(core) };
        protected.revive_scrubber()?;
        protected.deliver();
        Ok(protected)
    }

    /// For bindings: seals again under other options, which must not take in damage or an update
    /// that nobody declared. If that fails, nothing has changed.
    #[doc(hidden)]
    pub fn reconfigure(&self, adapter: impl Adapter + 'static, config: Config) -> Result<()> {
        let (_own, old) = (self.core.gate.enter(Right::Own)?, self.core.watcher());
        let pending = old.scan(&Request::now(Extent::Whole), true, old.config().on_update)?;
        if let Some(damaged) =
            pending.map(|p| p.report.damaged).filter(|damaged| !damaged.is_empty())
        {
            return Err(IntegrityError::new(Cause::BeyondRepair, damaged).into());
        }
        let new =
            Watcher::new(Box::new(adapter), self.core.news.connect(config), old.runtime.clone())?;
        new.epoch.store(old.epoch.load(SeqCst) + 1, SeqCst);
        *self.core.watcher.lock() = Arc::new(new);
        old.detach();
        Ok(())
    }

    /// Does now what a forward does first; see [`Guard::scan`].
    pub fn scan(&self, repair: bool) -> Result<Report> {
        self.scan_tiles(repair.then(|| Request::now(Extent::Share)))
    }

    /// For bindings: repairs all that can be, ahead of a copy of the weights, and fails if damage
    /// would be copied. An update is no damage, whether it is declared or not.
    #[doc(hidden)]
    pub fn before_copy(&self) -> Result<()> {
        match self.scan_tiles(Some(Request { is_counted: false, ..Request::now(Extent::Whole) })) {
            Ok(_) | Err(Error::WeightsChanged(_) | Error::Busy(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Makes this pass, or with `None` only looks.
    fn scan_tiles(&self, request: Option<Request<'_>>) -> Result<Report> {
        self.in_turn(|watcher, is_quiet| {
            let Some(request) = &request else {
                let is_settled = watcher.settle(Moment::Looking, is_quiet)? != Settled::NotYet;
                return is_settled.then(|| watcher.call(|guard| guard.scan(false))).transpose();
            };
            let pending = watcher.scan(request, is_quiet, watcher.config().on_update)?;
            pending.map(|pending| watcher.confirm(&pending).map(|()| pending.report)).transpose()
        })
    }

    /// Fails while known damage remains, without a scan; see [`Guard::poll`].
    pub fn poll(&self) -> Result<Report> {
        self.in_turn(|watcher, is_quiet| {
            if watcher.settle(Moment::Before, is_quiet)? == Settled::NotYet {
                return Ok(None);
            }
            let polled = watcher.call(Guard::poll);
            if watcher.notes.lock().refused.is_some()
                || polled.is_err() && watcher.call(Guard::is_wary)
            {
                // Only a scan can tell whether that change is still there, and what it is.
                watcher.scan(&Request::now(Extent::Whole), true, watcher.config().on_update)?;
            }
            if polled.is_err() && watcher.config().retire {
                watcher.relocate()?;
            }
            polled.map(Some)
        })
    }

    fn in_turn<T>(&self, work: impl Fn(&Arc<Watcher>, bool) -> Result<Option<T>>) -> Result<T> {
        let done = self.core.in_turn(work).map(|(_share, done)| done);
        self.deliver();
        done
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.core.watcher().call(Guard::stats)
    }

    /// The latest repairs; see [`Guard::history`].
    pub fn history(&self) -> Vec<(SystemTime, Event)> {
        self.core.watcher().call(Guard::history)
    }

    /// What is guarded and what is not. It is empty once detached.
    pub fn coverage(&self) -> Coverage {
        self.core.watcher().coverage()
    }

    /// How the weights were at the last scan. It never waits, even during an update.
    pub fn health(&self) -> Health {
        self.core.watcher().health()
    }

    /// Lends the regions, while no forward or scan runs and their memory is held.
    pub(crate) fn with_regions<T>(
        &self,
        work: impl FnOnce(&[crate::Region]) -> Result<T>,
    ) -> Result<T> {
        self.alone(|| {
            let weights = self.core.watcher().adapter.weights()?;
            work(&listing::regions(&weights))
        })?
    }

    /// Does `work`, which changes no weight, while no forward or scan runs.
    pub(crate) fn alone<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.core.gate.enter(Right::Own).map(|_own| work())
    }

    /// Lets go of the weights for good; forwards are no longer guarded. The totals remain.
    pub fn detach(&self) {
        let scrubber = self.scrubber.lock().take();
        drop(scrubber);
        // Running forwards need not be waited for, but another thread's update must be.
        let share = self.core.gate.enter(Right::Share);
        let turn = self.core.gate.enter(Right::Turn);
        self.core.watcher().detach();
        drop((turn, share));
        self.deliver();
    }

    /// For bindings: what this thread's calls have to tell the user.
    #[doc(hidden)]
    pub fn take_news(&self) -> Option<News> {
        self.core.news.take()
    }

    /// True if this thread is inside a forward or an update.
    pub(crate) fn is_entered(&self) -> bool {
        self.core.gate.is_held_here()
    }

    /// Tells the user, unless this thread is inside a forward or an update, which will do so.
    fn deliver(&self) {
        if self.core.news.is_automatic() && !self.is_entered() {
            self.core.news.deliver();
        }
    }

    /// Adds an adapter's own line to the log.
    #[cfg(feature = "onnx")]
    pub(crate) fn log(&self, line: crate::log::Line) {
        self.core.watcher().log(line);
        self.deliver();
    }

    /// Grows whenever tensors may have moved.
    #[cfg(feature = "torch")]
    pub(crate) fn seals(&self) -> u64 {
        self.core.watcher().seals.load(SeqCst)
    }

    /// The guard over the regions, for tests and benchmarks.
    pub(crate) fn guard(&self) -> Guard {
        self.core.watcher().guard.twin()
    }
}

impl fmt::Debug for Protected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let watcher = self.core.watcher();
        f.debug_struct("Protected").field("config", watcher.config()).finish_non_exhaustive()
    }
}
