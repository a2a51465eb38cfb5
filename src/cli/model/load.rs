//! Builds a network from a file: a ResNet from its weights, or a TorchScript module.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use tch::nn::VarStore;
use tch::vision::resnet;
use tch::{CModule, Kind, Tensor};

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

/// The tensors of a weights file, under torchvision's names.
fn read_weights(file: &Path) -> Result<BTreeMap<String, Tensor>> {
    let bytes = fs::read(file).map_err(|error| Error::file(file, error))?;
    let tensors = SafeTensors::deserialize(&bytes)
        .map_err(|error| Error::file(file, format_args!("not a safetensors file ({error})")))?;
    let tensors = tensors.tensors().into_iter().map(|(name, view)| {
        let name = name.trim_start_matches("module.").trim_start_matches("_orig_mod.");
        Ok((name.to_owned(), Tensor::try_from(view).map_err(|error| Error::file(file, error))?))
    });
    tensors.collect()
}

/// The architecture `name` with the weights in `file`, which must fit it exactly.
pub(super) fn resnet(
    (name, architecture): (&str, Architecture),
    file: &Path,
    device: tch::Device,
    kind: Kind,
) -> Result<Network> {
    let misfit = |reason: String| Error::file(file, format_args!("not {name} weights: {reason}"));
    let mut weights = read_weights(file)?;
    let classes = match weights.get("fc.weight").map(Tensor::size).as_deref() {
        Some(&[classes, features]) if classes > 0 && features > 0 => classes,
        _ => return Err(misfit("there is no matrix fc.weight".into())),
    };
    let mut network = catch(|| Ok(architecture(VarStore::new(device), classes)))?;
    network.store.freeze();
    catch(|| {
        network.store.set_kind(kind);
        Ok(())
    })?;
    for (key, mut variable) in network.store.variables().into_iter().collect::<BTreeMap<_, _>>() {
        let tensor = weights.remove(&key).ok_or_else(|| misfit(format!("{key} is missing")))?;
        let (found, needed) = (tensor.size(), variable.size());
        if found != needed {
            return Err(misfit(format!("{key} has shape {found:?}, not {needed:?}")));
        }
        variable.f_copy_(&tensor)?;
    }
    // A deeper ResNet has all the tensors of a shallower one.
    match weights.keys().find(|key| !key.ends_with("num_batches_tracked")) {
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
