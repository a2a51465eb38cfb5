//! A store's tensors as the protocol's weights, and a hold that keeps their memory alive and notices
//! when torch has moved or updated one.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tch::nn::Variables;
use tch::{Kind, Tensor};

use super::{libtorch, lock};
use crate::config::Config;
use crate::device::{Device, Stream};
use crate::dtype::DType;
use crate::error::Result;
use crate::guard::{Adapter, Hold, OwnWrites, Weight, Weights};
use crate::region::Region;
use crate::seal::runs_to_guard;

/// Why `(buffers)` of a TorchScript module is out of reach.
pub(crate) const SCRIPT_BUFFERS: &str = "holds buffers, such as BatchNorm's running statistics, \
                                         which tch cannot list in a TorchScript module";

/// The tensors of a store. An update may put another store in its place.
pub(super) type Shared = Arc<Mutex<Arc<Mutex<Variables>>>>;

pub(super) struct Store {
    pub variables: Shared,
    pub config: Config,
    pub is_script: bool,
    /// It grows with each listing.
    pub listings: Arc<AtomicU64>,
}

/// In the order of their names, so that a seed picks the same faults in every run.
fn sorted(variables: &Mutex<Variables>) -> BTreeMap<String, Tensor> {
    let tensors = &lock(variables).named_variables;
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone())).collect()
}

#[cfg(feature = "cli")]
pub(crate) fn regions(store: &tch::nn::VarStore) -> Vec<Region> {
    sorted(&store.variables_)
        .iter()
        .filter_map(|(name, tensor)| region(name, tensor).ok())
        .collect()
}

// SAFETY: the hold has a view of each tensor that is guarded, and tch lends no reference to their
// memory. The protocol reads no other, except to inject a fault while it keeps updates away.
unsafe impl Adapter for Store {
    fn weights(&self) -> Result<Weights> {
        self.listings.fetch_add(1, SeqCst);
        let variables = lock(&self.variables).clone();
        let trained: HashSet<_> = (lock(&variables).trainable_variables.iter())
            .filter_map(|variable| Some(region("", &variable.tensor).ok()?.address))
            .collect();
        let (store, mut out_of_reach) = (lock(&variables), BTreeMap::new());
        let mut sealed: Box<[_]> = store.named_variables.iter().map(|_| None).collect();
        let mut weights = Vec::new();
        for ((name, tensor), sealed) in store.named_variables.iter().zip(&mut sealed) {
            let region = match region(name, tensor) {
                Ok(region) => region,
                Err(reason) => {
                    out_of_reach.insert(name.clone(), (reason.to_owned(), None));
                    continue;
                }
            };
            let version = version(tensor);
            if runs_to_guard(&region, &self.config).is_ok() {
                let (view, kind) = (tensor.f_data()?, tensor.f_kind()?);
                *sealed = Some(Sealed { view, address: region.address, kind, version });
            }
            let is_buffer = !self.is_script && !trained.contains(&region.address);
            let own_writes = if is_buffer { OwnWrites::Expected } else { OwnWrites::Possible };
            weights.push(Weight { version, own_writes, ..Weight::new(region) });
        }
        drop(store);
        weights.sort_by(|a, b| a.region.name().cmp(b.region.name()));
        if self.is_script {
            out_of_reach.insert("(buffers)".into(), (SCRIPT_BUFFERS.into(), None));
        }
        let sealed = Mutex::new(sealed);
        let mut weights = Weights::new(weights, Watch { variables, sealed });
        weights.out_of_reach = out_of_reach;
        Ok(weights)
    }

    fn stream(&self, device: Device) -> Option<Stream> {
        libtorch::stream(device)
    }

    fn relocate(&self, name: &str) -> Result<bool> {
        let tensors = sorted(&lock(&self.variables));
        let Some(old) = tensors.get(name).map(Tensor::f_data).transpose()? else {
            return Ok(false);
        };
        let is_tied = |tensor: &&Tensor| tensor.f_is_set_to(&old).unwrap_or(false);
        let mut new = old.f_empty_like()?;
        if new.stride() != old.stride() {
            return Ok(false);
        }
        new.f_copy_(&old)?;
        tensors
            .values()
            .filter(is_tied)
            .try_for_each(|tensor| tensor.shallow_clone().f_set_data(&new))?;
        std::mem::forget(old);
        Ok(true)
    }
}

fn region(name: &str, tensor: &Tensor) -> Result<Region, &'static str> {
    if !tensor.defined() {
        return Err("is undefined");
    }
    // Sparse and oneDNN tensors have no storage, and asking for their address fails.
    let layout = super::failure::catch(|| Ok((tensor.data_ptr(), tensor.stride())));
    let (address, strides) = layout.map_err(|_| "is not a dense tensor")?;
    let device = match tensor.device() {
        tch::Device::Cpu => Device::Cpu,
        tch::Device::Cuda(ordinal) => Device::Cuda(ordinal),
        _ => return Err("is on neither the CPU nor a CUDA device"),
    };
    let (dtype, parts) =
        element(tensor.f_kind().map_err(|_| "has a dtype that tch does not know")?)?;
    let axes = tensor.size().into_iter().zip(strides);
    let axes = axes.map(|(size, stride)| (size as usize, stride as usize * parts));
    Ok(Region::strided(name, address.cast(), axes.chain([(parts, 1)]), dtype).on(device))
}

/// The type that stands for `kind`, and how many of it make one element.
fn element(kind: Kind) -> Result<(DType, usize), &'static str> {
    Ok(match kind {
        Kind::Half => (DType::F16, 1),
        Kind::BFloat16 => (DType::BF16, 1),
        Kind::Float => (DType::F32, 1),
        Kind::Double => (DType::F64, 1),
        Kind::Bool => (DType::Bool, 1),
        Kind::Int8 => (DType::I8, 1),
        Kind::Int16 => (DType::I16, 1),
        Kind::Int => (DType::I32, 1),
        Kind::Int64 => (DType::I64, 1),
        Kind::ComplexHalf => (DType::U32, 1),
        Kind::ComplexFloat => (DType::U64, 1),
        Kind::ComplexDouble => (DType::U64, 2),
        Kind::Uint8
        | Kind::Float8e5m2
        | Kind::Float8e4m3fn
        | Kind::Float8e5m2fnuz
        | Kind::Float8e4m3fnuz => (DType::U8, 1),
        Kind::QInt8 | Kind::QUInt8 | Kind::QInt32 => {
            return Err("is quantized, and tch cannot reach its scales");
        }
    })
}

/// The guarded tensors, as torch described them when they were listed.
struct Watch {
    variables: Arc<Mutex<Variables>>,
    /// One entry for each tensor of the store, in the order of its table, which stays as it is until
    /// a tensor comes or goes. It is locked only because tensors are not `Sync`.
    sealed: Mutex<Box<[Option<Sealed>]>>,
}

struct Sealed {
    /// Its own view of the tensor's storage. `set_kind` and `set_device` swap the storage under
    /// every handle on the tensor itself, and would free it while the guard still points at it.
    view: Tensor,
    address: usize,
    kind: Kind,
    /// `None` for tensors made in inference mode, which count no updates.
    version: Option<u32>,
}

impl Hold for Watch {
    fn is_current(&self) -> bool {
        let (tensors, sealed) = (&lock(&self.variables).named_variables, lock(&self.sealed));
        let is_there =
            |(now, sealed): (_, &Option<Sealed>)| sealed.as_ref().is_none_or(|s| s.is(now));
        tensors.len() == sealed.len() && tensors.values().zip(&*sealed).all(is_there)
    }

    fn freed(&self) -> Vec<String> {
        let (tensors, sealed) = (&lock(&self.variables).named_variables, lock(&self.sealed));
        // `resize_` moves the memory of a storage, under all its views.
        let moved = sealed.iter().flatten().filter(|s| s.view.data_ptr().addr() != s.address);
        let name = |sealed: &Sealed| {
            let found = tensors.iter().find(|(_, now)| {
                region("", now).is_ok_and(|now| now.address == sealed.view.data_ptr().addr())
            });
            found.map_or("(a tensor that is gone)", |(name, _)| name).to_owned()
        };
        moved.map(name).collect()
    }
}

pub(super) fn version(tensor: &Tensor) -> Option<u32> {
    tensor.f_internal_version().ok().map(|version| version as u32)
}

impl Sealed {
    fn is(&self, tensor: &Tensor) -> bool {
        // `is_set_to` compares storage, offset, sizes and strides.
        tensor.f_kind().ok() == Some(self.kind)
            && tensor.f_is_set_to(&self.view).unwrap_or(false)
            && tensor.data_ptr().addr() == self.address
            && (self.version.is_none() || version(tensor) == self.version)
    }
}
