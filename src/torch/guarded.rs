//! A tch module under a guard.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::SystemTime;

use smallvec::SmallVec;
use tch::nn::{self, ModuleT, VarStore};
use tch::{CModule, IValue, TchError, Tensor};

use super::failure::catch;
use super::network::Network;
use super::replaced::{Marks, Remains};
use super::weights::{self, Listing, Watch};
use super::{libtorch, lock};
use crate::config::{Config, OnUpdate};
use crate::device::Device;
use crate::error::{Error, Result, WeightsChanged};
use crate::fault::{Fault, Injection};
use crate::guard::{Guard, Scrubber};
use crate::region::Region;
use crate::report::{Coverage, Event, Report, Stats};

/// A tch module whose weights are scanned and repaired before each forward.
///
/// It owns the module and its [`VarStore`], BatchNorm statistics included, and threads may share it.
///
/// ```
/// use bitmend::{Config, Guarded};
/// use tch::{Device, Kind, Tensor, nn};
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// let net = nn::linear(vs.root() / "fc", 64, 10, Default::default());
/// let model = Guarded::new(net, vs, Config::default())?;
/// let input = Tensor::ones([1, 64], (Kind::Float, Device::Cpu));
/// let clean = model.forward(&input)?;
///
/// model.inject(&"at=fc.weight[17],bits=30".parse()?, 0)?;
///
/// assert_eq!(model.forward(&input)?, clean);
/// assert_eq!(model.stats().repaired, 1);
/// # Ok::<(), bitmend::Error>(())
/// ```
pub struct Guarded {
    /// These two come first, so that they are dropped before the memory that they point at.
    scrubber: Option<Scrubber>,
    guard: Guard,
    /// Forwards and scans share this lock; whatever changes the weights takes it alone.
    state: Arc<RwLock<State>>,
    /// Outside `state`, so that an event handler can ask for the coverage during an update.
    skipped: Mutex<BTreeMap<String, String>>,
    on_update: OnUpdate,
}

struct State {
    network: Network,
    /// Locked only because tensors are not `Sync`.
    watch: Mutex<Watch>,
    devices: BTreeSet<Device>,
    marks: Marks,
}

impl State {
    fn check(&self, on_update: OnUpdate) -> Result<(), WeightsChanged> {
        lock(&self.watch).check(&self.network.store, on_update == OnUpdate::Repair)
    }
}

/// How many times `recheck` runs a forward before it gives up.
const TRIES: usize = 3;

impl Guarded {
    /// Seals the tensors of `store` as they are now. `module` must have been built on `store`.
    pub fn new(module: impl ModuleT + 'static, store: VarStore, config: Config) -> Result<Self> {
        Self::attach(Network::new(module, store), config)
    }

    /// Seals the parameters of a TorchScript module, and puts it in evaluation mode. tch cannot
    /// list such a module's buffers, so they stay unguarded, as [`Self::coverage`] says.
    pub fn torchscript(module: CModule, config: Config) -> Result<Self> {
        Self::attach(Network::script(module)?, config)
    }

    pub(crate) fn attach(network: Network, config: Config) -> Result<Self> {
        libtorch::check_version()?;
        if network.as_script().is_some() && network.store.is_empty() {
            return Err(Error::Invalid(
                "the TorchScript module has no parameters to guard; if it is frozen, its weights \
                 have become constants, so save it without torch.jit.freeze"
                    .into(),
            ));
        }
        let listing = weights::list(&network.store);
        let on_update = config.on_update;
        // SAFETY: the store holds these tensors, and `follow` then holds their storages. Each scan
        // and each step of scrubbing is preceded by a check that none has moved, and tch lends no
        // reference to their memory. As with any tch call, nobody may resize them meanwhile.
        let guard = unsafe { Guard::without_scrubber(listing.regions.clone(), config)? };
        let (watch, devices, marks) = Default::default();
        let state = Arc::new(RwLock::new(State { network, watch, devices, marks }));
        let mut guarded =
            Self { scrubber: None, guard, state, skipped: Mutex::default(), on_update };
        guarded.follow(&mut guarded.exclusive(), listing)?;
        let state = Arc::downgrade(&guarded.state);
        guarded.scrubber = Scrubber::start(&guarded.guard, move |step| {
            // An update, declared or not, is left to the next forward.
            if let Some(state) = state.upgrade()
                && let Ok(state) = state.try_read()
                && state.check(on_update).is_ok()
            {
                step();
            }
        })?;
        Ok(guarded)
    }

    /// Scans and repairs the weights, then runs the module in evaluation mode, without gradients.
    ///
    /// A failure of the module, such as an input of the wrong shape, is [`Error::Model`].
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let state = self.checked()?;
        // The wait for a module comes before the scan, to keep the scan close to its forward.
        let turn = state.network.turn();
        self.around(&state, || turn.forward(input))
    }

    /// [`Self::forward`] for a TorchScript module with several inputs, or an output that is not
    /// one tensor.
    pub fn forward_is(&self, inputs: &[IValue]) -> Result<IValue> {
        let state = self.checked()?;
        let module = state.network.as_script().ok_or_else(|| {
            Error::Invalid("forward_is needs a TorchScript module; use forward".into())
        })?;
        let _no_grad = tch::no_grad_guard();
        self.around(&state, || catch(|| module.forward_is(inputs)))
    }

    fn around<T>(&self, state: &State, forward: impl Fn() -> Result<T>) -> Result<T> {
        let streams = state.devices.iter().copied().filter_map(libtorch::stream);
        let streams: SmallVec<[_; 8]> = streams.collect();
        let mut tries = if self.guard.config.recheck { TRIES } else { 1 };
        loop {
            let pending = self.guard.begin(&streams)?;
            let output = forward();
            match self.guard.finish(pending) {
                Err(Error::Integrity(error)) if error.retryable && tries > 1 => tries -= 1,
                verdict => return verdict.and(output),
            }
        }
    }

    /// Adds one more module over the same weights and the same guard, so that one more forward can
    /// run at a time. `build` builds it as the first one was built: `|path| resnet50(path, 1000)`.
    /// The tensors that it creates are freed.
    pub fn add_worker<M: ModuleT + 'static>(
        &self,
        build: impl FnOnce(&nn::Path) -> M,
    ) -> Result<()> {
        self.checked_exclusive()?.network.add_worker(build)
    }

    /// Does now what a forward does first; see [`Guard::scan`].
    pub fn scan(&self, repair: bool) -> Result<Report> {
        let _state = self.checked()?;
        self.guard.scan(repair)
    }

    /// Fails while known damage remains, without a scan; see [`Guard::poll`].
    pub fn poll(&self) -> Result<Report> {
        let _state = self.checked()?;
        self.guard.poll()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.guard.stats()
    }

    /// The latest repairs; see [`Guard::history`].
    pub fn history(&self) -> Vec<(SystemTime, Event)> {
        self.guard.history()
    }

    /// What is guarded and what is not.
    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.guard.coverage();
        coverage.skipped.extend(lock(&self.skipped).clone());
        coverage
    }

    /// Accepts the weights exactly as they are now, damaged or not.
    pub fn reseal(&self) -> Result<()> {
        self.accept(&mut self.exclusive())
    }

    /// Repairs the weights, lets `change` load, convert or move them, and seals the result:
    /// `model.updating(|vs| vs.load(path))`. Forwards wait meanwhile, so `change` must not call one.
    ///
    /// What `change` did is sealed even if it fails part-way. A tensor that was damaged beyond
    /// repair stays so until its damaged parts get new values; converting them is not enough.
    pub fn updating<T>(
        &self,
        change: impl FnOnce(&mut VarStore) -> Result<T, TchError>,
    ) -> Result<T> {
        let state = &mut *self.checked_exclusive()?;
        let mut update = self.guard.updating()?;
        let store = &mut state.network.store;
        let remains = Remains::of(store, update.damaged(), &update.damage, &state.marks)?;

        let changed = {
            let _no_grad = tch::no_grad_guard();
            catch(|| change(store))
        };

        state.marks = remains.still_in(store)?;
        for name in update.damaged().to_vec() {
            if !state.marks.contains_key(&name) {
                update.replaced(&name);
            }
        }
        // SAFETY: as in `attach`.
        self.seal(state, |regions| unsafe { self.guard.finish_update(update, regions) })?;
        changed
    }

    /// Injects a fault into the weights as the hardware would: torch records nothing, and the next
    /// scan finds it. It waits for the forwards in flight.
    pub fn inject(&self, fault: &Fault, seed: u64) -> Result<Injection> {
        self.exclusive().network.inject(fault, seed)
    }

    /// Drops the guard, and gives back the module and its weights.
    pub fn detach(self) -> (impl ModuleT + 'static, VarStore) {
        self.into_network().into_parts()
    }

    pub(crate) fn into_network(self) -> Network {
        drop(self.scrubber);
        self.guard.detach();
        let state = Arc::into_inner(self.state).expect("only the scrubber shared it");
        state.into_inner().unwrap_or_else(PoisonError::into_inner).network
    }

    /// A forward with no scan, to compare a guarded one with.
    #[cfg(feature = "cli")]
    pub(crate) fn unguarded_forward(&self, input: &Tensor) -> Result<Tensor> {
        self.state.read().unwrap_or_else(PoisonError::into_inner).network.forward(input)
    }

    /// The guard over the regions, for tests and benchmarks.
    pub(crate) fn core(&self) -> &Guard {
        &self.guard
    }

    fn exclusive(&self) -> RwLockWriteGuard<'_, State> {
        // An update that was cut short leaves the guard suspended, which forwards then report.
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// A share in the state, once the sealed regions are known to be the weights still.
    fn checked(&self) -> Result<RwLockReadGuard<'_, State>> {
        loop {
            let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
            if self.is_current(&state)? {
                return Ok(state);
            }
            drop(state);
            drop(self.checked_exclusive()?);
        }
    }

    fn checked_exclusive(&self) -> Result<RwLockWriteGuard<'_, State>> {
        let mut state = self.exclusive();
        if !self.is_current(&state)? {
            self.accept(&mut state)?;
        }
        Ok(state)
    }

    /// False if there was an undeclared update that `on_update` wants resealed.
    fn is_current(&self, state: &State) -> Result<bool> {
        match state.check(self.on_update) {
            Ok(()) => Ok(true),
            Err(_) if self.on_update == OnUpdate::Reseal => Ok(false),
            Err(change) => Err(change.into()),
        }
    }

    fn accept(&self, state: &mut State) -> Result<()> {
        state.marks.clear();
        // SAFETY: as in `attach`.
        self.seal(state, |regions| unsafe { self.guard.reseal(regions) })
    }

    /// Hands the present tensors to `seal`, which gives them to the guard.
    fn seal(&self, state: &mut State, seal: impl FnOnce(Vec<Region>) -> Result<()>) -> Result<()> {
        state.network.share_weights()?;
        let listing = weights::list(&state.network.store);
        seal(listing.regions.clone())?;
        self.follow(state, listing)
    }

    /// Starts to watch the tensors that the guard has just sealed.
    fn follow(&self, state: &mut State, Listing { regions, mut skipped }: Listing) -> Result<()> {
        let left_out = self.guard.coverage().skipped;
        let guarded = regions.iter().filter(|region| !left_out.contains_key(region.name()));
        let watch = Watch::new(&state.network.store, guarded.clone().map(Region::name));
        // Regions that nothing keeps alive must never be scanned.
        state.watch = Mutex::new(watch.inspect_err(|_| self.guard.detach())?);
        state.devices = guarded.map(|region| region.device).collect();
        if state.network.as_script().is_some() {
            let reason = "tch cannot list a TorchScript module's buffers, such as BatchNorm's \
                          running statistics";
            skipped.insert("(buffers)".into(), reason.into());
        }
        *lock(&self.skipped) = skipped;
        Ok(())
    }
}

impl fmt::Debug for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guarded").field("guard", &self.guard).finish_non_exhaustive()
    }
}
