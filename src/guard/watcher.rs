//! One guard, with the engine that it guards and the records that it was sealed with.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use smallvec::SmallVec;

use super::adapter::{Adapter, Weights};
use super::listing::{self, Change, Listing};
use crate::config::Config;
use crate::device::Stream;
use crate::error::{Error, Result, WeightsChanged};
use crate::log::Line;
use crate::report::{Condition, Coverage, Health};
use crate::runtime::Runtime;
use crate::seal::{Adoption, Claim, Guard, Occasion};
use crate::support::forks::Lock;
use crate::support::text::printable;

/// Whoever calls a method that lists or scans holds the gate's turn, or owns the gate.
pub(super) struct Watcher {
    /// First, so that it lets go of the memory before the listing does.
    pub guard: Guard,
    /// `None` once detached.
    listing: Lock<Option<Arc<Listing>>>,
    pub adapter: Box<dyn Adapter>,
    pub runtime: Arc<dyn Runtime>,
    pub notes: Lock<Notes>,
    /// The forwards that are between their scan and their end.
    pub running: AtomicUsize,
    /// Grows whenever the weights may have changed, so that an engine can drop its caches of them.
    pub epoch: AtomicU64,
    /// The part of that which counts the times that tensors may have moved.
    pub seals: AtomicU64,
}

/// What the protocol has learnt about its model.
#[derive(Default)]
pub(super) struct Notes {
    /// The tensors that forwards are known to write to.
    pub own: BTreeSet<String>,
    /// Those that have been written to without being changed.
    pub idle: BTreeSet<String>,
    /// Writes that were taken for a forward's own, though another thread may have made them.
    pub provisional: Vec<Change>,
    /// One that turned out to be another's. It is sealed, but nobody has agreed to it.
    pub unagreed: Option<WeightsChanged>,
    /// Why the last scan or forward was refused, if that was for an update.
    pub refused: Option<Error>,
    /// `reseal` was called during the update in progress.
    pub accepts_all: bool,
    /// The listing from before that update, while markers stand in its memory.
    pub marked: Option<Arc<Listing>>,
}

pub(super) fn detached() -> Error {
    Error::Busy("the guard is detached; make a new one".into())
}

impl Watcher {
    pub fn new(
        adapter: Box<dyn Adapter>,
        mut config: Config,
        runtime: Arc<dyn Runtime>,
    ) -> Result<Self> {
        config.validate()?;
        let weights = adapter.weights()?;
        let unsaved = weights.tensors.iter().filter(|weight| !weight.saved);
        config.unsaved = unsaved.map(|weight| weight.region.name.clone()).collect();
        config.sees_updates = true;
        let regions = sealable(&weights)?;
        // SAFETY: the adapter vouches for the regions while their hold lives. The listing keeps
        // that, and the guard is called only once the hold has said that they are still there.
        let guard = runtime.block_on(|| unsafe { Guard::without_scrubber(regions, config) })?;
        let listing = Lock::new(Some(Arc::new(Listing::new(weights, &guard.config))));
        let (notes, running, epoch, seals) = Default::default();
        let watcher = Self { guard, listing, adapter, runtime, notes, running, epoch, seals };
        watcher.check_coverage()?;
        Ok(watcher)
    }

    /// Refuses a share under `min_coverage`, and warns of what is out of reach. Both name the largest
    /// such part, whose reason says what to do about it.
    fn check_coverage(&self) -> Result<()> {
        let (listing, least) = (self.listing()?, self.config().min_coverage);
        let parts = listing.out_of_reach.iter().rev();
        let Some((name, (reason, bytes))) =
            parts.max_by_key(|(_, (_, bytes))| bytes.unwrap_or(usize::MAX))
        else {
            return Ok(());
        };
        if bytes.is_none() && least > 0.0 {
            return Err(Error::Invalid(printable(&format!(
                "min_coverage cannot be met, because the size of '{name}' is not known: it {reason}"
            ))));
        }
        let share = self.coverage().share;
        let amount = match bytes {
            Some(_) => format!("only {:.1}%", (1000.0 * share).floor() / 10.0),
            None => "an unknown share".into(),
        };
        let text = format!("{amount} of the weights' bytes can be guarded");
        let part = format!("'{name}' is not guarded: it {reason}");
        if share < least {
            let text = format!("{text}, and min_coverage is {least}. {part}");
            return Err(Error::Invalid(printable(&text)));
        }
        let more = match listing.out_of_reach.len() - 1 {
            0 => String::new(),
            others => format!("; see coverage.skipped for {others} more"),
        };
        self.log(Line::new("coverage", printable(&format!("{text}. {part}{more}"))));
        Ok(())
    }

    pub fn config(&self) -> &Config {
        &self.guard.config
    }

    /// Calls the guard while the language's other threads run.
    pub fn call<T: Send>(&self, work: impl FnOnce(&Guard) -> T + Send) -> T {
        self.runtime.block_on(|| work(&self.guard))
    }

    pub fn log(&self, line: Line) {
        self.call(|guard| guard.log(line));
    }

    pub fn listing(&self) -> Result<Arc<Listing>> {
        self.listing.lock().clone().ok_or_else(detached)
    }

    /// The listing, unless an update has it.
    pub fn held_listing(&self) -> Result<Arc<Listing>> {
        let updating = "the weights are being updated; finish updating(), or call reseal()";
        Some(self.listing()?)
            .filter(|l| l.hold.is_some())
            .ok_or_else(|| Error::Busy(updating.into()))
    }

    pub fn set_listing(&self, listing: Option<Listing>) {
        // The old one is dropped outside the lock, since its hold may call the engine.
        let _old = std::mem::replace(&mut *self.listing.lock(), listing.map(Arc::new));
    }

    /// Takes `now` for the records of what is sealed.
    pub fn relist(&self, now: Weights) {
        self.set_listing(Some(Listing::new(now, self.config())));
    }

    /// The streams on which this thread's forwards run, if they are `wanted`.
    pub fn streams(&self, listing: &Listing, wanted: bool) -> SmallVec<[Stream; 2]> {
        listing.gpus.iter().filter(|_| wanted).filter_map(|&gpu| self.adapter.stream(gpu)).collect()
    }

    pub fn changes(&self, listing: &Listing, now: &Weights) -> Vec<Change> {
        listing.changes(now, self.config(), || self.call(Guard::regions))
    }

    /// Seals what the engine has recorded as written, and the tensors in `also`. `others` is the
    /// claim on the rest. Returns true if that leaves changes for a scan to deal with.
    pub fn adopt(
        &self,
        now: Weights,
        also: &[String],
        others: Claim,
        mut occasion: Occasion,
    ) -> Result<bool> {
        let listing = self.listing()?;
        let (mut written, mut possible) = (listing.written(&now), HashSet::new());
        let copied = if occasion == Occasion::Relocation { also } else { &[] };
        let unrecorded = now.tensors.iter().filter(|weight| weight.version.is_none());
        possible
            .extend(unrecorded.map(|w| w.region.name()).filter(|_| occasion == Occasion::Reload));
        for name in also {
            let _ = if copied.is_empty() {
                written.insert(name)
            } else {
                written.remove(name.as_str())
            };
        }
        let bytes = |all: bool| -> usize {
            let counts = |name| all || written.contains(name);
            let tensors = now.tensors.iter().filter(|weight| counts(weight.region.name()));
            tensors.map(|weight| weight.region.extent().len()).sum()
        };
        if occasion == Occasion::Reload && 2 * bytes(false) <= bytes(true) {
            occasion = Occasion::Update;
        }
        let claim = |name: &str| match (written.contains(name), possible.contains(name)) {
            (true, _) => Claim::Written,
            (_, true) => Claim::Possible,
            _ => others,
        };
        let streams = &self.streams(&listing, occasion == Occasion::OwnWrite);
        let adopted = sealable(&now).and_then(|regions| {
            // SAFETY: as in `new`.
            self.call(|guard| unsafe {
                guard.adopt(Adoption { regions, claim: &claim, copied, occasion, streams })
            })
        });
        self.conclude(adopted, now)
    }

    /// Accepts the weights exactly as they are.
    pub fn reseal(&self) -> Result<()> {
        self.listing()?;
        let now = self.adapter.weights()?;
        // SAFETY: as in `new`.
        let sealed = sealable(&now).and_then(|regions| self.call(|g| unsafe { g.reseal(regions) }));
        self.notes.lock().agree();
        self.conclude(sealed, now)
    }

    fn conclude<T>(&self, sealed: Result<T>, now: Weights) -> Result<T> {
        self.epoch.fetch_add(1, SeqCst);
        self.seals.fetch_add(1, SeqCst);
        if sealed.is_ok() {
            self.relist(now);
        } else {
            self.call(|guard| guard.suspend(false))?;
            self.set_listing(Some(self.listing()?.released()));
        }
        self.notes.lock().refused =
            sealed.as_ref().err().map(|error| Error::Busy(error.to_string()));
        sealed
    }

    pub fn detach(&self) {
        let _best_effort = self.lift_markers();
        self.call(Guard::detach);
        self.set_listing(None);
        self.notes.lock().refused = None;
    }

    /// Takes the markers of an update out of the weights, for a forward that is to run on them.
    pub fn lift_markers(&self) -> Result<()> {
        let marked = self.notes.lock().marked.take();
        match marked.filter(|listing| listing.is_whole()) {
            // SAFETY: the hold has just said that the memory is there.
            Some(_hold) => self.call(|guard| unsafe { guard.lift_markers() }),
            None => Ok(()),
        }
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.call(Guard::coverage);
        if let Ok(listing) = self.listing() {
            coverage.skipped.extend(listing.left_out.clone());
            for (name, (reason, bytes)) in &listing.out_of_reach {
                coverage.skipped.insert(name.clone(), reason.clone());
                coverage.miss(bytes.unwrap_or(0));
            }
        }
        coverage
    }

    pub fn health(&self) -> Health {
        let health = self.guard.health();
        match &self.notes.lock().refused {
            Some(error) => {
                Health { state: Condition::Failed, reason: Some(error.to_string()), ..health }
            }
            None => health,
        }
    }
}

impl Notes {
    /// The user has accepted whatever was sealed.
    pub fn agree(&mut self) {
        (self.provisional, self.unagreed) = (Vec::new(), None);
    }
}

/// The regions of a listing. Having none is an error.
fn sealable(weights: &Weights) -> Result<Vec<crate::region::Region>> {
    let out_of_reach = weights.out_of_reach.iter().map(|(name, (reason, _))| (name, reason));
    match out_of_reach.chain(&weights.left_out).next() {
        Some((name, reason)) if weights.tensors.is_empty() => Err(Error::Invalid(printable(
            &format!("nothing to guard: all is skipped ('{name}' {reason})"),
        ))),
        _ => Ok(listing::regions(weights)),
    }
}
