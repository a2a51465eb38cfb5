//! Builds a network from a file: a ResNet from its weights, or a TorchScript module.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tch::nn::VarStore;
use tch::vision::resnet;
use tch::{CModule, Kind, Tensor};

use crate::checkpoint::{Checkpoint, names};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::torch::{Network, catch};

/// Builds an architecture, for a number of classes, in an empty store.
pub(super) type Architecture = fn(VarStore, i64) -> Network;

pub(super) const RESNETS: [(&str, Architecture); 5] = [
    ("resnet18", |store, classes| Network::new(resnet::resnet18(&store.root(), classes), store)),
    ("resnet34", |store, classes| Network::new(resnet::resnet34(&store.root(), classes), store)),
    ("resnet50", |store, classes| Network::new(resnet::resnet50(&store.root(), classes), store)),
    ("resnet101", |store, classes| Network::new(resnet::resnet101(&store.root(), classes), store)),
    ("resnet152", |store, classes| Network::new(resnet::resnet152(&store.root(), classes), store)),
];

/// The architecture `name` with the weights in `file`, which must fit it exactly.
pub(super) fn resnet(
    (name, architecture): (&str, Architecture),
    file: &Path,
    device: tch::Device,
    kind: Kind,
) -> Result<Network> {
    let misfit = |reason: String| Error::file(file, format_args!("not {name} weights: {reason}"));
    let checkpoint = Checkpoint::open(file)?;
    let stored: Vec<&str> = checkpoint.tensors.iter().map(|tensor| &*tensor.name).collect();
    let head = names::pair(&["fc.weight", "fc.bias", "conv1.weight"], &stored)[0];
    let classes = match head.map(|number| &checkpoint.tensors[number].layout.shape[..]) {
        Some(&[classes, features]) if classes > 0 && features > 0 => classes as i64,
        _ => return Err(misfit("there is no matrix fc.weight".into())),
    };
    let mut network = catch(|| Ok(architecture(VarStore::new(device), classes)))?;
    network.store.freeze();
    catch(|| {
        network.store.set_kind(kind);
        Ok(())
    })?;
    let variables: BTreeMap<_, _> = network.store.variables().into_iter().collect();
    let pairs = names::pair(&variables.keys().map(String::as_str).collect::<Vec<_>>(), &stored);
    for ((key, mut variable), number) in variables.into_iter().zip(&pairs) {
        let tensor =
            &checkpoint.tensors[number.ok_or_else(|| misfit(format!("{key} is missing")))?];
        let (found, needed) = (&tensor.layout.shape, variable.size());
        if !found.iter().map(|&size| size as i64).eq(needed.iter().copied()) {
            return Err(misfit(format!("{key} has shape {found:?}, not {needed:?}")));
        }
        let kind = match tensor.layout.dtype {
            DType::F16 => Kind::Half,
            DType::BF16 => Kind::BFloat16,
            DType::F32 => Kind::Float,
            DType::F64 => Kind::Double,
            _ => return Err(misfit(format!("{key} is {}, not a plain float", tensor.type_name))),
        };
        variable.f_copy_(&Tensor::f_from_data_size(
            &checkpoint.elements(tensor),
            &needed,
            kind,
        )?)?;
    }
    // A deeper ResNet has all the blocks of a shallower one, and more beside them. Tensors that lie
    // elsewhere, such as an optimizer's, do no harm.
    let stem = |number: usize| stored[number].split_once("layer").map(|(stem, _)| stem);
    let stems: Vec<_> = pairs.iter().flatten().filter_map(|&number| stem(number)).collect();
    let blocks =
        (0..stored.len()).filter(|&number| stem(number).is_some_and(|s| stems.contains(&s)));
    let unused = blocks.filter(|&number| !pairs.contains(&Some(number)));
    match unused.map(|number| stored[number]).find(|key| !names::is_counter(key)) {
        Some(key) => Err(misfit(format!("{name} has no {key}"))),
        None => Ok(network),
    }
}

/// The TorchScript module in `file`, converted to `kind` if there is one.
pub(super) fn script(file: &Path, device: tch::Device, kind: Option<Kind>) -> Result<Network> {
    let bytes = fs::read(file).map_err(|error| Error::file(file, error))?;
    let mut module = catch(|| CModule::load_data_on_device(&mut bytes.as_slice(), device))
        .map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(". ").next().unwrap_or_default();
            let hint = "for a file of weights alone, use --model resnetN --weights FILE";
            Error::file(file, format_args!("not a TorchScript module ({cause}); {hint}"))
        })?;
    if let Some(kind) = kind {
        catch(|| {
            module.to(device, kind, false);
            Ok(())
        })?;
    }
    Network::script(module)
}
