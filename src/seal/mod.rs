//! The guard over regions: its scans, its tiers of repair, and what it keeps through an update.

mod adopt;
mod backup;
mod damage;
mod forward;
mod health;
mod inspect;
mod journal;
mod judge;
mod layout;
mod marker;
mod pass;
mod retire;
mod sample;
mod scan;
mod scrub;
mod shard;
mod state;
mod stuck;
mod update;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

pub(crate) use self::adopt::{Adoption, Claim, Occasion};
pub use self::forward::Pending;
pub(crate) use self::forward::is_passing;
pub(crate) use self::layout::{Seal, runs_to_guard};
pub(crate) use self::pass::{Finding, Found, Pass, Request};
pub(crate) use self::scan::Extent;
pub(crate) use self::scrub::Scrubber;
pub use self::scrub::{GRACE, Step};
use self::state::State;
pub use self::update::Update;
use crate::checkpoint::sidecar;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::log::Line;
use crate::region::Region;
use crate::report::{Coverage, Event, Health, Report, Stats};
use crate::support::forks::{Lock, Locked};

/// Keeps regions of memory as they were sealed.
///
/// It knows no tensor library, so any engine can use it, and every change that it is not told of is
/// a fault to it. Threads may share it; their scans take turns.
///
/// ```
/// use bitmend::{Config, DType, Guard, Region};
///
/// let mut weights = vec![0.25f32; 10_000];
/// let address = weights.as_mut_ptr();
/// let region = Region::new("fc.weight", address.cast(), 10_000, DType::F32);
/// // SAFETY: `weights` outlives the guard, and is not borrowed while a scan runs.
/// let guard = unsafe { Guard::new(vec![region], Config::default())? };
///
/// // SAFETY: the element is inside `weights`.
/// unsafe { address.add(17).write(8.5e37) };
/// let report = guard.scan(true)?;
///
/// assert_eq!((report.repaired, report.events[0].index), (1, 17));
/// assert_eq!(weights[17], 0.25);
/// # Ok::<(), bitmend::Error>(())
/// ```
pub struct Guard {
    pub(crate) config: Config,
    shared: Arc<Shared>,
    /// `None` if there is no `scrub_rate`, or if the protocol runs the scrubber.
    scrubber: Lock<Option<Scrubber>>,
}

#[derive(Default)]
struct Shared {
    state: Lock<State>,
    /// The rest is copied from the state, so that it can be read while a scan or a seal runs.
    health: Lock<Health>,
    is_watching_cells: AtomicBool,
    relapses: AtomicU64,
}

impl Guard {
    /// Seals the regions as they are now, or as [`Config::seal`] says they should be.
    ///
    /// # Safety
    ///
    /// Until the guard is dropped, detached, resealed or told of an update, each region stays
    /// valid for reads and, unless it is read-only, for writes. While a call on the guard runs, no
    /// Rust reference to a region's memory is alive; with [`Config::scrub_rate`], that is always.
    pub unsafe fn new(regions: Vec<Region>, config: Config) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let guard = unsafe { Self::without_scrubber(regions, config)? };
        guard.coverage().require(guard.config.min_coverage)?;
        if guard.config.scrub_rate.is_some() {
            let twin = guard.twin();
            let scrubber = Scrubber::start(move || twin.scrub())?;
            *guard.scrubber.lock() = Some(scrubber);
        }
        Ok(guard)
    }

    /// For the protocol, which must check that no tensor has moved before each step of scrubbing.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub(crate) unsafe fn without_scrubber(regions: Vec<Region>, config: Config) -> Result<Self> {
        config.validate()?;
        let backup = backup::Backup::new(&config)?;
        // SAFETY: passed on from the caller.
        let sidecar::load::Restored { mut report, warnings } =
            unsafe { sidecar::load::restore(&regions, &config)? };
        // SAFETY: passed on from the caller.
        let seal = unsafe { Seal::new(regions, &config)? };
        let guard = Self { config, shared: Arc::default(), scrubber: Lock::default() };
        let mut state = guard.state();
        state.books.stats.repaired = report.repaired;
        state.books.lines.extend(warnings.into_iter().map(|text| Line::new("seal", text)));
        (state.books.backup, state.seal_applies) = (backup, guard.config.seal.is_some());
        state.install(seal)?;
        state.back_up(&guard.config, None)?;
        guard.announce(state, &mut report);
        Ok(guard)
    }

    /// A second handle on this guard.
    pub(crate) fn twin(&self) -> Self {
        Self { config: self.config.clone(), shared: self.shared.clone(), scrubber: Lock::default() }
    }

    /// With `repair`, does now what a forward does first; damage that has to be left is then an
    /// [`IntegrityError`](crate::IntegrityError). Without `repair` nothing is written, and all damage
    /// is in the report, whatever [`Config::scan_fraction`] is.
    ///
    /// On a GPU it first waits for all work there, on any stream.
    pub fn scan(&self, repair: bool) -> Result<Report> {
        if repair {
            return self.repair(&Request::now(Extent::Share));
        }
        let mut state = self.state();
        let mut report = state.inspect(&self.config)?.report;
        report.detection_delay = state.detection_delay(&self.config);
        self.release(state, Vec::new(), &report.events);
        Ok(report)
    }

    /// A pass that no forward follows, so its repairs are confirmed at once.
    fn repair(&self, request: &Request<'_>) -> Result<Report> {
        let pending = self.pass_unasked(request)?;
        self.confirm(&pending).map(|()| pending.report)
    }

    /// The last 256 repairs, oldest first, each with the time at which it was reported.
    pub fn history(&self) -> Vec<(SystemTime, Event)> {
        self.state().journal.history.iter().cloned().collect()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.state().books.stats
    }

    /// What is guarded and what is not. It is empty once detached.
    pub fn coverage(&self) -> Coverage {
        self.state().seal.as_ref().map(Seal::coverage).unwrap_or_default()
    }

    /// How the weights were at the last scan. It starts no scan, and waits for none.
    pub fn health(&self) -> Health {
        self.shared.health.lock().clone()
    }

    /// Lets go of the regions for good, and frees the check data. The totals remain.
    pub fn detach(&self) {
        let scrubber = self.scrubber.lock().take();
        drop(scrubber);
        let mut state = self.state();
        // A back end that fails here tries again when it is dropped.
        let mut report = state.stop_queues(&self.config).unwrap_or(Report::CLEAN);
        (state.seal, state.suspended, state.ledgers) = (None, None, Vec::new());
        state.books.backup = None;
        state.books.cells.clear();
        self.announce(state, &mut report);
    }

    /// The guarded regions.
    pub(crate) fn regions(&self) -> Vec<Region> {
        self.state().seal.iter().flat_map(Seal::regions).cloned().collect()
    }

    /// Logs a line, unless its kind has come too often.
    pub(crate) fn log(&self, line: Line) {
        let line = self.state().journal.admit(line);
        self.config.tell(line.as_slice(), &[]);
    }

    /// Lends the seal, for tests and benchmarks.
    pub(crate) fn with_seal<T>(&self, look: impl FnOnce(&mut Seal) -> Result<T>) -> Result<T> {
        let mut state = self.state();
        state.active()?;
        look(state.seal.as_mut().ok_or_else(state::detached)?)
    }

    fn state(&self) -> Locked<'_, State> {
        self.shared.state.lock()
    }

    /// Does some scanning, and logs an error that says that the weights cannot be checked.
    fn attempt<'a, T>(
        &self,
        mut state: Locked<'a, State>,
        work: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<(Locked<'a, State>, T)> {
        match work(&mut state) {
            Ok(done) => Ok((state, done)),
            Err(error) => {
                let line = matches!(error, Error::Integrity(_)).then(|| state.journal.fail(&error));
                self.release(state, line.flatten().into_iter().collect(), &[]);
                Err(error)
            }
        }
    }

    /// Completes the report of a scan that repaired, lets go of the state, and tells the user.
    fn announce(&self, mut state: Locked<'_, State>, report: &mut Report) {
        report.detection_delay = state.detection_delay(&self.config);
        let lines = state.note(report);
        self.release(state, lines, &report.events);
    }

    fn release(&self, mut state: Locked<'_, State>, mut lines: Vec<Line>, events: &[Event]) {
        let State { books, journal, .. } = &mut *state;
        lines.extend(books.lines.drain(..).filter_map(|line| journal.admit(line)));
        self.shared.is_watching_cells.store(!books.cells.is_idle(), SeqCst);
        self.shared.relapses.store(books.cells.relapses, SeqCst);
        state.refresh(&mut self.shared.health.lock(), &self.config);
        drop(state);
        self.config.tell(&lines, events);
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("config", &self.config).finish_non_exhaustive()
    }
}
