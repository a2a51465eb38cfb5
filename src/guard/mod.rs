//! The guard over regions: its state, scans and updates.

mod forward;
mod inspect;
mod journal;
mod scan;
mod scrub;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

pub use self::forward::Pending;
use self::journal::Journal;
pub use self::journal::Line;
use self::scan::{Extent, Ledger, Outcome};
pub(crate) use self::scrub::Scrubber;
pub use self::scrub::{GRACE, Step};
use crate::backend::{Backend, Findings, Lost, memory};
use crate::checkpoint::sidecar;
use crate::config::{Config, OnFailure};
use crate::device::Stream;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::region::Region;
use crate::report::{Coverage, Damage, Event, Report, Stats};
use crate::seal::{Seal, Shard};

/// Keeps regions of memory as they were sealed.
///
/// It knows no tensor library, so any engine can use it. Threads may share it; their scans take
/// turns.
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
    state: Arc<Mutex<State>>,
    /// `None` if there is no `scrub_rate`, or if an adapter runs the scrubber.
    scrubber: Mutex<Option<Scrubber>>,
}

#[derive(Default)]
struct State {
    /// `None` once detached.
    seal: Option<Seal>,
    /// The sealed regions may be gone, so nothing may touch them until the next seal.
    updating: bool,
    /// The number of seals made, which tells a [`Pending`] whether its own is still there.
    generation: u64,
    /// One for each shard of the seal.
    ledgers: Vec<Ledger>,
    /// Tensors that went into the current seal damaged.
    marked: BTreeSet<String>,
    /// The guard's own tables are destroyed, and no whole scan has succeeded since.
    tables_lost: Option<IntegrityError>,
    stats: Stats,
    journal: Journal,
    scrubbed: scrub::Cursor,
}

/// An update in progress. Hand it to [`Guard::finish_update`].
#[derive(Debug)]
#[must_use = "the guard stays suspended until `Guard::finish_update` or `Guard::reseal`"]
pub struct Update {
    damaged: Vec<String>,
    /// Where those tensors are damaged.
    pub(crate) damage: Vec<Damage>,
}

impl Update {
    /// The tensors that could not be repaired before the update, and have not been replaced.
    pub fn damaged(&self) -> &[String] {
        &self.damaged
    }

    /// Declares that a tensor was given new values, rather than kept or converted.
    pub fn replaced(&mut self, tensor: &str) {
        self.damaged.retain(|name| name != tensor);
    }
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
        let mut guard = unsafe { Self::without_scrubber(regions, config)? };
        guard.scrubber = Mutex::new(Scrubber::start(&guard, |step| step())?);
        Ok(guard)
    }

    /// For adapters, which must check that no tensor has moved before each step of scrubbing.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub(crate) unsafe fn without_scrubber(regions: Vec<Region>, config: Config) -> Result<Self> {
        config.validate()?;
        // SAFETY: passed on from the caller.
        let sidecar::load::Restored { report: mut loaded, warnings, .. } =
            unsafe { sidecar::load::restore(&regions, &config)? };
        let mut state = State::default();
        state.stats.repaired = loaded.repaired;
        // SAFETY: passed on from the caller.
        unsafe { state.reseal(regions, &config, Vec::new())? };
        let guard = Self { config, state: Arc::new(Mutex::new(state)), scrubber: Mutex::default() };
        guard.announce(guard.state(), &mut loaded);
        let lines: Vec<_> = warnings.into_iter().map(|text| Line { kind: "seal", text }).collect();
        guard.tell(&Report::CLEAN, &lines);
        Ok(guard)
    }

    /// A second handle on this guard.
    fn twin(&self) -> Self {
        Self { config: self.config.clone(), state: self.state.clone(), scrubber: Mutex::default() }
    }

    /// With `repair`, does now what a forward does first; damage that has to be left is then an
    /// [`IntegrityError`]. Without `repair` nothing is written, and all damage is in the report,
    /// whatever [`Config::scan_fraction`] is.
    ///
    /// On a GPU it first waits for all work there, on any stream.
    pub fn scan(&self, repair: bool) -> Result<Report> {
        if repair {
            return self.repair(Extent::Share);
        }
        let mut state = self.state();
        state.wait(&[])?;
        let mut report = state.scan(&self.config, Extent::Whole, false)?.report;
        report.detection_delay = state.detection_delay(&self.config);
        drop(state);
        self.tell(&report, &[]);
        Ok(report)
    }

    /// Scans and repairs every tile, whatever `scan_fraction` is.
    pub(crate) fn repair_all(&self) -> Result<Report> {
        self.repair(Extent::Whole)
    }

    fn repair(&self, extent: Extent) -> Result<Report> {
        let scan = |state: &mut State| {
            state.wait(&[]).and_then(|()| state.scan(&self.config, extent, true))
        };
        let (state, mut outcome) = self.attempt(self.state(), scan)?;
        self.announce(state, &mut outcome.report);
        verdict(outcome)
    }

    /// The last 256 repairs, oldest first, each with the time at which it was reported.
    pub fn history(&self) -> Vec<(SystemTime, Event)> {
        self.state().journal.history.iter().cloned().collect()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.state().stats
    }

    /// What is guarded and what is not. It is empty once detached.
    pub fn coverage(&self) -> Coverage {
        self.state().seal.as_ref().map(Seal::coverage).unwrap_or_default()
    }

    /// Accepts `regions`, exactly as they are now, in place of those sealed so far. The old ones
    /// are not touched. If this fails, scans fail until a reseal succeeds.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub unsafe fn reseal(&self, regions: Vec<Region>) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.finish_update(Update { damaged: Vec::new(), damage: Vec::new() }, regions) }
    }

    /// Repairs what can be repaired, then lets go of the regions so that they can be changed,
    /// moved or freed. Scans fail until [`Self::finish_update`].
    pub fn updating(&self) -> Result<Update> {
        let mut state = self.state();
        let (mut report, mut damage) = (Report::CLEAN, Vec::new());
        if !state.updating {
            state.wait(&[])?;
            match state.scan(&self.config, Extent::Whole, true) {
                Ok(outcome) => report = outcome.report,
                Err(Error::Integrity(error)) => report.damaged = error.damaged,
                Err(error) => return Err(error),
            }
            damage.clone_from(&report.damaged);
            state.marked.extend(damage.iter().map(|damage| damage.tensor.clone()));
            report.absorb(state.suspend(&self.config)?);
            state.updating = true;
        }
        let damaged = state.marked.iter().cloned().collect();
        self.announce(state, &mut report);
        Ok(Update { damaged, damage })
    }

    /// Seals `regions` after an update. Tensors that were damaged and not
    /// [replaced](Update::replaced) go on counting as damaged.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub unsafe fn finish_update(&self, update: Update, regions: Vec<Region>) -> Result<()> {
        let mut state = self.state();
        if state.seal.is_none() {
            return Err(detached());
        }
        state.updating = true;
        let mut report = state.suspend(&self.config)?;
        // SAFETY: passed on from the caller.
        let sealed = unsafe { state.reseal(regions, &self.config, update.damaged) };
        self.announce(state, &mut report);
        sealed
    }

    /// Lets go of the regions for good, and frees the check data. The totals remain.
    pub fn detach(&self) {
        let scrubber = self.scrubber.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(scrubber);
        let mut state = self.state();
        // A back end that fails here tries again when it is dropped.
        let mut report = state.suspend(&self.config).unwrap_or(Report::CLEAN);
        (state.seal, state.updating, state.ledgers) = (None, false, Vec::new());
        self.announce(state, &mut report);
    }

    /// Lends the seal, for tests and benchmarks.
    pub(crate) fn with_seal<T>(&self, look: impl FnOnce(&mut Seal) -> Result<T>) -> Result<T> {
        let mut state = self.state();
        state.active()?;
        look(state.seal.as_mut().ok_or_else(detached)?)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        // A scan that was cut short leaves at worst damage, which the next one finds.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does some scanning, and logs an error that says that the weights cannot be checked.
    fn attempt<'a, T>(
        &self,
        mut state: MutexGuard<'a, State>,
        work: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<(MutexGuard<'a, State>, T)> {
        match work(&mut state) {
            Ok(done) => Ok((state, done)),
            Err(error) => {
                let line = matches!(error, Error::Integrity(_)).then(|| state.journal.fail(&error));
                drop(state);
                self.tell(&Report::CLEAN, line.flatten().as_slice());
                Err(error)
            }
        }
    }

    /// Completes the report of a scan that repaired, lets go of the state, and tells the user.
    fn announce(&self, mut state: MutexGuard<'_, State>, report: &mut Report) {
        report.detection_delay = state.detection_delay(&self.config);
        let lines = state.note(report);
        drop(state);
        self.tell(report, &lines);
    }

    fn tell(&self, report: &Report, lines: &[Line]) {
        match &self.config.on_line {
            Some(handler) => lines.iter().for_each(|line| handler(line)),
            None => lines.iter().for_each(Line::trace),
        }
        if let Some(handler) = &self.config.on_event {
            report.events.iter().for_each(|event| handler(event));
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("config", &self.config).finish_non_exhaustive()
    }
}

fn verdict(Outcome { report, failure }: Outcome) -> Result<Report> {
    match failure {
        None => Ok(report),
        Some(cause) => Err(IntegrityError::new(cause, report.damaged).into()),
    }
}

fn detached() -> Error {
    Error::Invalid("the guard is detached; make a new one".into())
}

impl State {
    /// The seal, if its regions may be touched.
    fn active(&self) -> Result<&Seal> {
        if self.updating {
            return Err(Error::Invalid(
                "the weights are being updated; finish updating(), or call reseal()".into(),
            ));
        }
        self.seal.as_ref().ok_or_else(detached)
    }

    /// # Safety
    ///
    /// As for [`Guard::new`].
    unsafe fn reseal(
        &mut self,
        regions: Vec<Region>,
        config: &Config,
        marked: Vec<String>,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        let mut seal = unsafe { Seal::new(regions, config)? };
        for old in self.seal.iter_mut().flat_map(|seal| &mut seal.shards) {
            let new = seal.shards.iter_mut().find(|new| new.layout.device == old.layout.device);
            if let Some((new, old)) =
                new.and_then(|new| new.backend.queue().zip(old.backend.queue()))
            {
                new.succeed(old)?;
            }
        }
        self.generation += 1;
        self.scrubbed = scrub::Cursor::default();
        self.journal.resealed();
        self.tables_lost = None;
        self.marked = marked.into_iter().collect();
        self.ledgers = seal.shards.iter().map(|_| Ledger::default()).collect();
        (self.seal, self.updating) = (Some(seal), false);
        Ok(())
    }

    /// Waits for the user's work on each GPU: on its stream among `streams`, or else on all.
    fn wait(&self, streams: &[Stream]) -> Result<()> {
        let shards = &self.active()?.shards;
        shards.iter().try_for_each(|shard| memory::wait(shard.layout.device, streams))
    }

    fn detection_delay(&self, config: &Config) -> u64 {
        let shards = self.seal.iter().filter(|_| !config.recheck).flat_map(|seal| &seal.shards);
        shards.map(|shard| scan::shares(shard, config) as u64).max().unwrap_or(1)
    }

    /// Enters a report in the journal, and returns what is to be logged.
    fn note(&mut self, report: &mut Report) -> Vec<Line> {
        if report.clean {
            return Vec::new();
        }
        let lines = self.journal.note(report);
        self.stats.recurring += report.events.iter().filter(|event| event.recurring).count() as u64;
        lines
    }

    /// The outcome for the marked tensors.
    fn marks(&self, config: &Config, repair: bool) -> Outcome {
        let (mut report, mut failure) = (Report::CLEAN, None);
        let regions = self.seal.iter().filter(|_| !self.marked.is_empty()).flat_map(Seal::regions);
        for region in regions.filter(|region| self.marked.contains(&region.name)) {
            report.clean = false;
            report.damaged.push(Damage::whole(region));
            match config.on_failure {
                _ if !repair => {}
                OnFailure::Error => failure = Some(Cause::BeyondRepair),
                OnFailure::Approximate => report.approximate += region.count() as u64,
            }
        }
        Outcome { report, failure }
    }

    fn scan(&mut self, config: &Config, extent: Extent, repair: bool) -> Result<Outcome> {
        self.active()?;
        let start = Instant::now();
        self.stats.scans += 1;
        let mut outcome = self.marks(config, repair);
        self.each_shard(|_, shard, ledger, stats| {
            outcome.absorb(scan::scan(shard, ledger, config, extent, repair, stats)?);
            Ok(())
        })?;
        self.tables_lost.take_if(|_| extent == Extent::Whole || config.scan_fraction == 1.0);
        self.stats.time_scan(start.elapsed());
        Ok(outcome)
    }

    /// Stops the scans that run without the host, and reports what they had found. No region is
    /// touched, here or afterwards.
    fn suspend(&mut self, config: &Config) -> Result<Report> {
        let mut report = Report::CLEAN;
        self.each_shard(|_, shard, ledger, stats| {
            let find = |backend: &mut dyn Backend, _: &Lost, findings: &mut Findings| {
                backend.queue().map_or(Ok(()), |queue| queue.suspend(findings))
            };
            match scan::conclude(shard, ledger, config, false, None, stats, find) {
                Ok(outcome) => report.absorb(outcome.report),
                // These tables are on their way out.
                Err(Error::Integrity(_)) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
        Ok(report)
    }

    fn each_shard(
        &mut self,
        mut visit: impl FnMut(usize, &mut Shard, &mut Ledger, &mut Stats) -> Result<()>,
    ) -> Result<()> {
        let shards = self.seal.iter_mut().flat_map(|seal| &mut seal.shards);
        let visited = (shards.zip(&mut self.ledgers).enumerate()).try_for_each(
            |(number, (shard, ledger))| visit(number, shard, ledger, &mut self.stats),
        );
        // All other damage comes back in a report.
        if let Err(Error::Integrity(error)) = &visited {
            self.tables_lost = Some(error.clone());
        }
        visited
    }
}
