//! The guard over regions: its state, scans and updates.

mod forward;
mod scan;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::forward::Pending;
use self::scan::{Ledger, Outcome};
use crate::backend::{Backend, Findings, Lost};
use crate::checkpoint::sidecar;
use crate::config::{Config, OnFailure};
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::region::Region;
use crate::report::{Coverage, Damage, Report, Stats};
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
    state: Mutex<State>,
}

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
    stats: Stats,
}

/// An update in progress. Hand it to [`Guard::finish_update`].
#[derive(Debug)]
#[must_use = "the guard stays suspended until `Guard::finish_update` or `Guard::reseal`"]
pub struct Update {
    damaged: Vec<String>,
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
    /// Rust reference to a region's memory is alive.
    pub unsafe fn new(regions: Vec<Region>, config: Config) -> Result<Self> {
        config.validate()?;
        // SAFETY: passed on from the caller.
        let loaded = unsafe { sidecar::load::restore(&regions, &config)? };
        let mut state = State {
            seal: None,
            updating: false,
            generation: 0,
            ledgers: Vec::new(),
            marked: BTreeSet::new(),
            stats: Stats { repaired: loaded.repaired, ..Stats::default() },
        };
        // SAFETY: passed on from the caller.
        unsafe { state.reseal(regions, &config, Vec::new())? };
        let guard = Self { config, state: Mutex::new(state) };
        guard.announce(&loaded);
        Ok(guard)
    }

    /// Scans all regions now and, with `repair`, repairs them; damage that has to be left is then an
    /// [`IntegrityError`]. Without `repair` nothing is written, and all damage is in the report.
    ///
    /// On a GPU it first waits for all work there, on any stream.
    pub fn scan(&self, repair: bool) -> Result<Report> {
        let outcome = self.state().scan(&self.config, repair)?;
        self.announce(&outcome.report);
        verdict(outcome)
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
        unsafe { self.finish_update(Update { damaged: Vec::new() }, regions) }
    }

    /// Repairs what can be repaired, then lets go of the regions so that they can be changed,
    /// moved or freed. Scans fail until [`Self::finish_update`].
    pub fn updating(&self) -> Result<Update> {
        let mut state = self.state();
        let mut report = Report::CLEAN;
        if !state.updating {
            match state.scan(&self.config, true) {
                Ok(outcome) => report = outcome.report,
                Err(Error::Integrity(error)) => report.damaged = error.damaged,
                Err(error) => return Err(error),
            }
            state.marked.extend(report.damaged.iter().map(|damage| damage.tensor.clone()));
            report.absorb(state.suspend(&self.config)?);
            state.updating = true;
        }
        let damaged = state.marked.iter().cloned().collect();
        drop(state);
        self.announce(&report);
        Ok(Update { damaged })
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
        let report = state.suspend(&self.config)?;
        // SAFETY: passed on from the caller.
        let sealed = unsafe { state.reseal(regions, &self.config, update.damaged) };
        drop(state);
        self.announce(&report);
        sealed
    }

    /// Lets go of the regions for good, and frees the check data. The totals remain.
    pub fn detach(&self) {
        let mut state = self.state();
        // A back end that fails here tries again when it is dropped.
        let report = state.suspend(&self.config).unwrap_or(Report::CLEAN);
        (state.seal, state.updating, state.ledgers) = (None, false, Vec::new());
        drop(state);
        self.announce(&report);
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

    fn announce(&self, report: &Report) {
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
        self.marked = marked.into_iter().collect();
        self.ledgers = seal.shards.iter().map(|_| Ledger::default()).collect();
        (self.seal, self.updating) = (Some(seal), false);
        Ok(())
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

    fn scan(&mut self, config: &Config, repair: bool) -> Result<Outcome> {
        self.active()?;
        self.stats.scans += 1;
        let mut outcome = self.marks(config, repair);
        self.each_shard(|_, shard, ledger, stats| {
            outcome.absorb(scan::scan(shard, ledger, config, repair, stats)?);
            Ok(())
        })?;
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
        (shards.zip(&mut self.ledgers).enumerate())
            .try_for_each(|(number, (shard, ledger))| visit(number, shard, ledger, &mut self.stats))
    }
}
