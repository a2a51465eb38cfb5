//! A tch module under a guard.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};
use std::time::SystemTime;

use tch::nn::{self, ModuleT, VarStore};
use tch::{CModule, IValue, TchError, Tensor};

use super::failure::catch;
use super::network::Network;
use super::seats::Seats;
use super::weights::{Shared, Store};
use super::{libtorch, lock};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::guard::Protected;
use crate::report::{Coverage, Event, Health, Report, Stats};
use crate::seal::Guard;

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
    /// First, so that it is dropped before the memory that it points at.
    pub(crate) protected: Protected,
    /// The protocol keeps forwards and updates apart, so this lock is never waited for.
    network: RwLock<Network>,
    variables: Shared,
    /// One for each module, unless it is TorchScript, which any number of threads can run.
    seats: Option<Seats>,
    /// How many seals had been made when the workers were last pointed at the weights.
    shared_at: AtomicU64,
}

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
        let variables = Arc::new(Mutex::new(network.store.variables_.clone()));
        let is_script = network.as_script().is_some();
        let store = Store { variables: variables.clone(), config: config.clone(), is_script };
        let protected = Protected::new(store, config)?;
        let seats = (!is_script).then(|| Seats::new(network.workers()));
        Ok(Self {
            protected,
            network: RwLock::new(network),
            variables,
            seats,
            shared_at: AtomicU64::new(0),
        })
    }

    /// Scans and repairs the weights, then runs the module in evaluation mode, without gradients.
    ///
    /// A failure of the module, such as an input of the wrong shape, is [`Error::Model`].
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        // The wait for a module comes before the scan, to keep the scan close to its forward.
        let seat = self.seats.as_ref().filter(|_| !self.protected.is_entered()).map(Seats::take);
        self.protected.run_holding(seat, || {
            let network = self.network()?;
            // Tensors may have moved, in an update or out of stuck memory.
            let seals = self.protected.seals();
            if self.shared_at.load(SeqCst) != seals {
                network.share_weights()?;
                self.shared_at.store(seals, SeqCst);
            }
            network.turn().forward(input)
        })
    }

    /// [`Self::forward`] for a TorchScript module with several inputs, or an output that is not
    /// one tensor.
    pub fn forward_is(&self, inputs: &[IValue]) -> Result<IValue> {
        self.protected.run(|| {
            let network = self.network()?;
            let module = network.as_script().ok_or_else(|| {
                Error::Invalid("forward_is needs a TorchScript module; use forward".into())
            })?;
            let _no_grad = tch::no_grad_guard();
            catch(|| module.forward_is(inputs))
        })
    }

    /// Adds one more module over the same weights and the same guard, so that one more forward can
    /// run at a time. `build` builds it as the first one was built: `|path| resnet50(path, 1000)`.
    /// The tensors that it creates are freed.
    pub fn add_worker<M: ModuleT + 'static>(
        &self,
        build: impl FnOnce(&nn::Path) -> M,
    ) -> Result<()> {
        self.protected.alone(|| self.network_mut()?.add_worker(build))??;
        self.seats.iter().for_each(Seats::add);
        Ok(())
    }

    /// Does now what a forward does first; see [`Guard::scan`].
    pub fn scan(&self, repair: bool) -> Result<Report> {
        self.protected.scan(repair)
    }

    /// Fails while known damage remains, without a scan; see [`Guard::poll`].
    pub fn poll(&self) -> Result<Report> {
        self.protected.poll()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.protected.stats()
    }

    /// The latest repairs; see [`Guard::history`].
    pub fn history(&self) -> Vec<(SystemTime, Event)> {
        self.protected.history()
    }

    /// What is guarded and what is not.
    pub fn coverage(&self) -> Coverage {
        self.protected.coverage()
    }

    /// How the weights were at the last scan. It never waits, even during an update.
    pub fn health(&self) -> Health {
        self.protected.health()
    }

    /// Accepts the weights exactly as they are now, damaged or not.
    pub fn reseal(&self) -> Result<()> {
        self.protected.reseal()
    }

    /// Repairs the weights, lets `change` load, convert or move them, and seals the result:
    /// `model.updating(|vs| vs.load(path))`. Forwards wait meanwhile, so `change` must not call one.
    ///
    /// What `change` did is sealed even if it fails part-way. Values that were damaged beyond repair
    /// stay so, through arithmetic, conversion and copying, until others take their place.
    pub fn updating<T>(
        &self,
        change: impl FnOnce(&mut VarStore) -> Result<T, TchError>,
    ) -> Result<T> {
        self.protected.updating(|| {
            let network = &mut *self.network_mut()?;
            let _no_grad = tch::no_grad_guard();
            let changed = catch(|| change(&mut network.store));
            *lock(&self.variables) = network.store.variables_.clone();
            network.share_weights().and(changed)
        })?
    }

    /// Drops the guard, and gives back the module and its weights.
    pub fn detach(self) -> (impl ModuleT + 'static, VarStore) {
        self.into_network().into_parts()
    }

    pub(crate) fn into_network(self) -> Network {
        self.protected.detach();
        self.network.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// A forward with no scan, to compare a guarded one with.
    #[cfg(feature = "cli")]
    pub(crate) fn unguarded_forward(&self, input: &Tensor) -> Result<Tensor> {
        self.network()?.forward(input)
    }

    /// The guard over the regions, for tests and benchmarks.
    pub(crate) fn core(&self) -> Guard {
        self.protected.guard()
    }

    fn network(&self) -> Result<RwLockReadGuard<'_, Network>> {
        without_waiting(self.network.try_read())
    }

    fn network_mut(&self) -> Result<RwLockWriteGuard<'_, Network>> {
        without_waiting(self.network.try_write())
    }
}

/// The lock is taken only if this very thread is in a forward or an update.
fn without_waiting<T>(tried: Result<T, TryLockError<T>>) -> Result<T> {
    match tried {
        Ok(locked) => Ok(locked),
        Err(TryLockError::Poisoned(locked)) => Ok(locked.into_inner()),
        Err(TryLockError::WouldBlock) => Err(Error::Busy(
            "a forward and an update of one model cannot run inside one another".into(),
        )),
    }
}

impl fmt::Debug for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guarded").field("protected", &self.protected).finish_non_exhaustive()
    }
}
