//! A store's tensors as regions, and a watch that keeps their memory alive and notices when torch
//! has moved or updated one.

use std::collections::BTreeMap;

use tch::nn::VarStore;
use tch::{Kind, Tensor};

use super::lock;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Result, WeightsChanged};
use crate::region::Region;

/// The tensors of a store, in the order of their names, so that a seed picks the same faults in
/// every run.
#[derive(Default)]
pub(super) struct Listing {
    pub(super) regions: Vec<Region>,
    /// The tensors that are no plain memory, each with the reason.
    pub(super) skipped: BTreeMap<String, String>,
}

pub(super) fn list(store: &VarStore) -> Listing {
    let mut listing = Listing::default();
    for (name, tensor) in store.variables().into_iter().collect::<BTreeMap<_, _>>() {
        match region(&name, &tensor) {
            Ok(region) => listing.regions.push(region),
            Err(reason) => drop(listing.skipped.insert(name, reason.to_owned())),
        }
    }
    listing
}

pub(crate) fn regions(store: &VarStore) -> Vec<Region> {
    list(store).regions
}

fn region(name: &str, tensor: &Tensor) -> Result<Region, &'static str> {
    if !tensor.defined() {
        return Err("it is undefined");
    }
    // Sparse and oneDNN tensors have no storage, and asking for their address fails.
    let layout = super::failure::catch(|| Ok((tensor.data_ptr(), tensor.stride())));
    let (address, strides) = layout.map_err(|_| "it is not a dense tensor")?;
    let device = match tensor.device() {
        tch::Device::Cpu => Device::Cpu,
        tch::Device::Cuda(ordinal) => Device::Cuda(ordinal),
        _ => return Err("it is on neither the CPU nor a CUDA device"),
    };
    let (dtype, parts) = element(tensor.f_kind().map_err(|_| "tch does not know its dtype")?)?;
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
            return Err("it is quantized, and tch cannot reach its scales");
        }
    })
}

/// The sealed tensors, as torch described them then.
#[derive(Default)]
pub(super) struct Watch {
    sealed: Vec<Sealed>,
    /// How many tensors the store held, the unguarded ones included.
    count: usize,
}

struct Sealed {
    name: String,
    /// Its own view of the tensor's storage. `set_kind` and `set_device` swap the storage under
    /// every handle on the tensor itself, and would free it while the guard still points at it.
    view: Tensor,
    address: usize,
    kind: Kind,
    /// `None` for tensors made in inference mode, which count no updates.
    version: Option<i64>,
}

impl Watch {
    /// Watches the tensors that `guarded` names. Others may change as they like.
    pub(super) fn new<'a>(
        store: &VarStore,
        guarded: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let tensors = store.variables();
        let sealed = guarded.map(|name| {
            let tensor = &tensors[name];
            Ok(Sealed {
                name: name.to_owned(),
                view: tensor.f_data()?,
                address: tensor.data_ptr().addr(),
                kind: tensor.f_kind()?,
                version: tensor.f_internal_version().ok(),
            })
        });
        Ok(Self { sealed: sealed.collect::<Result<_>>()?, count: tensors.len() })
    }

    /// Finds the first change since sealing; it allocates only then. With `forgive_writes`, a
    /// write in place is no change, and is left for the scan to find.
    pub(super) fn check(
        &self,
        store: &VarStore,
        forgive_writes: bool,
    ) -> Result<(), WeightsChanged> {
        let tensors = &lock(&store.variables_).named_variables;
        for sealed in &self.sealed {
            let change = match tensors.get(&sealed.name) {
                None => Some("was removed"),
                Some(tensor) => sealed.change(tensor, forgive_writes),
            };
            if let Some(change) = change {
                return Err(WeightsChanged::new(&sealed.name, change));
            }
        }
        if tensors.len() != self.count {
            return Err(WeightsChanged::new("the VarStore", "has gained or lost a tensor"));
        }
        Ok(())
    }
}

impl Sealed {
    fn change(&self, tensor: &Tensor, forgive_writes: bool) -> Option<&'static str> {
        if tensor.f_kind().ok() != Some(self.kind) {
            return Some("has changed its dtype");
        }
        // `is_set_to` compares storage, offset, sizes and strides; `resize_` can still move the
        // memory of a storage.
        if !tensor.f_is_set_to(&self.view).unwrap_or(false)
            || tensor.data_ptr().addr() != self.address
        {
            return Some("has moved or changed its shape");
        }
        let counts = self.version.is_some() && !forgive_writes;
        (counts && tensor.f_internal_version().ok() != self.version).then_some("was written to")
    }
}
