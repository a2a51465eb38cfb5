//! Published checkpoints, which are downloaded once.

use bitmend::cli::zoo::{hub, pretrained};
use bitmend::{Config, Guarded};
use tch::nn::VarStore;

use super::*;
use crate::models::run;
use crate::{python, refuses};

fn copy(repository: &str) -> Folder {
    let folder = Folder::new();
    fs::copy(hub::fetch(repository, "model.safetensors").unwrap(), folder.path("m")).unwrap();
    folder
}

#[test]
fn clean_models_pass_the_audit_and_its_repair_changes_no_byte() {
    let resnets = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"];
    for repository in resnets.into_iter().chain(["facebook/dinov2-small", "distilbert/distilgpt2"])
    {
        let folder = copy(repository);
        let report = folder.json("audit m --repair -o out", 0);
        assert!(
            report["suspect_count"] == 0 && folder.read("out") == folder.read("m"),
            "{repository}"
        );
        if repository.ends_with("gpt2") {
            let tensors = report["tensors"].as_array().unwrap();
            assert!(
                tensors.iter().any(|t| t["max_z"].as_f64() > Some(1000.0) && t["outliers"] != 0)
            );
            assert_eq!(tensors.iter().filter(|tensor| tensor["mad"] == 0.0).count(), 6);
        }
    }
}

#[test]
fn resnet50_comes_back_from_thousands_of_flips_and_a_lost_header() {
    let folder = copy("timm/resnet50.a1_in1k");
    let report = folder.json("seal m", 0);
    assert!(report["seal_bytes"].as_f64().unwrap() < 0.015 * report["bytes"].as_f64().unwrap());
    assert!(folder.json("inject m --fault ber=1e-5 -o bad", 0)["injected"].as_u64() > Some(7500));
    assert!(folder.json("audit bad", 1)["suspect_count"].as_u64() > Some(200));
    folder.edit("bad", "bad", |file| file[..64 << 10].fill(0));
    folder.edit("m.bitmend", "m.bitmend", |seal| flip_bits(seal, 100, 0));
    folder.restores("bad", "m");
}

#[test]
fn a_damaged_download_is_repaired_as_it_is_guarded() {
    let folder = copy("timm/resnet18.a1_in1k");
    folder.json("seal m", 0);
    folder.json("inject m --fault flips=300,tensors=*weight -o flipped", 0);
    folder.json(
        "inject flipped --fault wipe=65536,tensors=layer3.0.conv2.weight -o bad.safetensors",
        0,
    );
    let load = |file: &std::path::Path, half: bool| {
        let mut store = VarStore::new(tch::Device::Cpu);
        let net = tch::vision::resnet::resnet18(&store.root(), 1000);
        store.load(file).unwrap();
        if half {
            store.half();
        }
        let tensors = store.variables();
        (Guarded::new(net, store, Config::default().seal(folder.path("m.bitmend"))), tensors)
    };
    let (clean, expected) = load(&pretrained("resnet18").unwrap(), false);
    let (repaired, found) = load(&folder.path("bad.safetensors"), false);
    assert!(clean.unwrap().stats().repaired == 0 && repaired.unwrap().stats().repaired > 16_384);
    assert!(expected.iter().all(|(name, tensor)| tensor.equal(&found[name])));
    let error = load(&folder.path("bad.safetensors"), true).0.unwrap_err();
    assert!(error.to_string().contains("a seal of another dtype"), "{error}");
}

#[test]
fn run_takes_hugging_faces_resnet_by_its_file_or_its_folder() {
    let [_, _, file] = ["config.json", "preprocessor_config.json", "model.safetensors"]
        .map(|name| hub::fetch("microsoft/resnet-50", name).unwrap());
    let answer =
        |weights: &std::path::Path| json(run("--policy off").arg("--weights").arg(weights), 0).0;
    let report = answer(&file);
    assert!(
        report["images"][0]["label"] == "espresso"
            && report["images"][0]["score"].as_f64() > Some(0.8)
    );
    assert_eq!(answer(file.parent().unwrap()), report);
}

#[test]
fn run_takes_a_training_checkpoint_and_shards() {
    let folder = copy("timm/resnet18.a1_in1k");
    let script = "
import json, os, sys, torch
from safetensors.torch import load_file
os.chdir(sys.argv[1])
state = load_file('m')
last = lambda t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t
wrapped = {'module._orig_mod.' + name: last(tensor) for name, tensor in state.items()}
torch.save({'state_dict': wrapped, 'optimizer': {'state': [torch.ones(3)]}}, 'last.pth')
torch.save({**state, 'layer1.2.conv1.weight': torch.ones(3)}, 'deeper.pth')
os.mkdir('hub')
shards = {name: f'{len(name) % 2}.bin' for name in state}
for shard in set(shards.values()):
    torch.save({name: state[name] for name in state if shards[name] == shard}, 'hub/' + shard)
json.dump({'weight_map': shards}, open('hub/pytorch_model.bin.index.json', 'w'))";
    if !python::run(script, folder.0.path()) {
        return;
    }
    let with = |weights: &str| {
        let mut command = run("--model resnet18 --policy off");
        command.arg("--weights").arg(folder.path(weights));
        command
    };
    let [expected, last, sharded] =
        ["m", "last.pth", "hub"].map(|weights| json(&mut with(weights), 0).0);
    assert_eq!((&last, &sharded), (&expected, &expected));
    refuses(&mut with("deeper.pth"), "resnet18 has no layer1.2.conv1.weight");
}
