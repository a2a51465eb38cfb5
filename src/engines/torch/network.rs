//! A model without a guard: its weights, and modules that threads can run over them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};

use tch::nn::{self, ModuleT, VarStore};
use tch::{CModule, Tensor};

use super::failure::catch;
use super::lock;
use crate::error::{Error, Result};
use crate::support::text::printable;

pub(crate) struct Network {
    pub(crate) store: VarStore,
    modules: Modules,
}

enum Modules {
    /// A tch module is not `Sync`, so each runs one forward at a time.
    Native {
        workers: Vec<Worker>,
        next: AtomicUsize,
    },
    Script(CModule),
}

struct Worker {
    module: Mutex<Box<dyn ModuleT>>,
    /// The worker's own handles on the shared weights. The first worker uses the network's.
    handles: Option<VarStore>,
}

/// The right to run a module.
pub(super) enum Turn<'a> {
    Native(MutexGuard<'a, Box<dyn ModuleT>>),
    Script(&'a CModule),
}

impl Turn<'_> {
    /// Runs the module in evaluation mode, without gradients.
    pub(super) fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _no_grad = tch::no_grad_guard();
        catch(|| match self {
            Self::Native(module) => Ok(module.forward_t(input, false)),
            Self::Script(module) => module.forward_ts(&[input]),
        })
    }
}

impl Network {
    pub(crate) fn new(module: impl ModuleT + 'static, store: VarStore) -> Self {
        let workers = vec![Worker { module: Mutex::new(Box::new(module)), handles: None }];
        Self { store, modules: Modules::Native { workers, next: AtomicUsize::new(0) } }
    }

    /// Puts a TorchScript module in evaluation mode, and its parameters in a store.
    pub(crate) fn script(mut module: CModule) -> Result<Self> {
        module.f_set_eval()?;
        let parameters = module.named_parameters()?;
        let device = parameters.first().map_or(tch::Device::Cpu, |(_, tensor)| tensor.device());
        let store = VarStore::new(device);
        // `Path::add` would refuse the dots in their names.
        lock(&store.variables_).named_variables.extend(parameters);
        Ok(Self { store, modules: Modules::Script(module) })
    }

    pub(crate) fn as_script(&self) -> Option<&CModule> {
        match &self.modules {
            Modules::Native { .. } => None,
            Modules::Script(module) => Some(module),
        }
    }

    /// How many forwards of a native module can run at a time.
    pub(super) fn workers(&self) -> usize {
        match &self.modules {
            Modules::Native { workers, .. } => workers.len(),
            Modules::Script(_) => 0,
        }
    }

    /// Takes an idle module, or else waits for the next one in rotation.
    pub(super) fn turn(&self) -> Turn<'_> {
        let (workers, next) = match &self.modules {
            Modules::Native { workers, next } => (workers, next),
            Modules::Script(module) => return Turn::Script(module),
        };
        let idle = workers.iter().find_map(|worker| match worker.module.try_lock() {
            Ok(module) => Some(module),
            Err(TryLockError::Poisoned(module)) => Some(module.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        });
        Turn::Native(idle.unwrap_or_else(|| {
            lock(&workers[next.fetch_add(1, Ordering::Relaxed) % workers.len()].module)
        }))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.turn().forward(input)
    }

    pub(super) fn add_worker<M: ModuleT + 'static>(
        &mut self,
        build: impl FnOnce(&nn::Path) -> M,
    ) -> Result<()> {
        let Modules::Native { workers, .. } = &mut self.modules else {
            return Err(Error::Invalid(
                "a TorchScript module needs no workers: its forwards already run side by side"
                    .into(),
            ));
        };
        let mut handles = VarStore::new(self.store.device());
        let module = catch(|| Ok(build(&handles.root())))?;
        handles.freeze();
        let shared = self.store.variables();
        for (name, handle) in handles.variables() {
            if shared.get(&name).is_none_or(|tensor| tensor.size() != handle.size()) {
                return Err(Error::Invalid(format!(
                    "the worker needs {} of shape {:?}, which the guarded weights do not have; \
                     build it as the first module was built",
                    printable(&name),
                    handle.size()
                )));
            }
        }
        share(&self.store, &handles)?;
        workers.push(Worker { module: Mutex::new(Box::new(module)), handles: Some(handles) });
        Ok(())
    }

    /// Points every worker at the weights again, after they may have moved.
    pub(super) fn share_weights(&self) -> Result<()> {
        let Modules::Native { workers, .. } = &self.modules else { return Ok(()) };
        workers.iter().try_for_each(|worker| {
            // Its module must not be running.
            let Some(handles) = &worker.handles else { return Ok(()) };
            let _idle = lock(&worker.module);
            share(&self.store, handles)
        })
    }

    /// The first module and the weights.
    pub(super) fn into_parts(self) -> (nn::FuncT<'static>, VarStore) {
        let module = match self.modules {
            Modules::Native { mut workers, .. } => {
                let first = workers.swap_remove(0).module;
                nn::func_t(move |input, train| lock(&first).forward_t(input, train))
            }
            Modules::Script(module) => {
                nn::func_t(move |input, train| module.forward_t(input, train))
            }
        };
        (module, self.store)
    }
}

fn share(store: &VarStore, handles: &VarStore) -> Result<()> {
    let shared = store.variables();
    for (name, mut handle) in handles.variables() {
        let gone = || Error::Invalid(format!("a worker needs {}, which is gone", printable(&name)));
        handle.f_set_data(shared.get(&name).ok_or_else(gone)?)?;
    }
    Ok(())
}
