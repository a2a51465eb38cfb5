//! `run` and `demo` on the real models, and on files that are not what they should be.

use std::fs;
use std::path::Path;
use std::process::Command;

use bitmend::cli::zoo::{photos, pretrained};
use serde_json::{Value, json};

use crate::{bitmend, json, python, refuses};

const ESPRESSO: u64 = 967;

/// `bitmend run` on the photo of a cup of coffee.
pub fn run(args: &str) -> Command {
    let mut command = bitmend(["run"].into_iter().chain(args.split_whitespace()));
    command.arg(&photos::fetch().unwrap()[1]);
    command
}

fn counts(document: &Value) -> [u64; 4] {
    ["injected", "repaired", "approximate", "unrecoverable"].map(|k| document[k].as_u64().unwrap())
}

#[test]
fn the_demo_breaks_the_model_and_exact_restores_it() {
    let (document, _) = json(&mut bitmend(["demo"]), 0);
    let [clean, unguarded, zscore, exact] = &document["runs"].as_array().unwrap()[..] else {
        panic!("{document}")
    };
    assert!(clean["images"][0]["label"].as_str().unwrap().contains("cat"));
    assert_eq!(clean["images"][1]["class"], ESPRESSO);
    assert_ne!(unguarded["images"][1]["class"], ESPRESSO);
    assert_eq!((&exact["images"], &exact["identical"]), (&clean["images"], &json!(true)));
    assert_eq!((&unguarded["identical"], &zscore["identical"]), (&json!(false), &json!(false)));
    let [injected, repaired, ..] = counts(exact);
    assert!(injected > 700 && repaired > 700 && counts(zscore)[2] > 10);
    assert_eq!([counts(unguarded)[0], counts(zscore)[0]], [injected; 2]);
    let backup = &document["backup"];
    assert!(backup["identical"] == true && counts(backup)[1] > 250_000, "{backup}");
}

#[test]
fn run_reports_what_each_policy_did() {
    let (clean, _) = json(&mut run("--model resnet18 --policy off"), 0);
    let image = &clean["images"][0];
    assert_eq!((&image["class"], &image["label"]), (&json!(ESPRESSO), &json!("espresso")));
    assert!(image["path"].as_str().unwrap().ends_with("coffee.png"));

    let faulty = |policy| {
        let fault = "--fault flips=50,bits=30,tensors=layer4.*conv* --seed 3";
        json(&mut run(&format!("--model resnet18 {fault} --policy {policy}")), 0).0
    };
    let [off, zscore, exact] = ["off", "zscore", "exact"].map(faulty);
    assert_ne!(off["images"], clean["images"]);
    assert_eq!((&zscore["images"], &exact["images"]), (&clean["images"], &clean["images"]));
    assert_eq!(
        [&off, &zscore, &exact].map(counts),
        [[50, 0, 0, 0], [50, 0, 50, 0], [50, 50, 0, 0]]
    );
}

#[test]
fn damage_beyond_repair_gives_no_answer_unless_asked_and_exits_with_1() {
    let args = "--model resnet18 --fault wipe=1000000,tensors=layer4.1.conv2.weight";
    let (refused, stderr) = json(&mut run(args), 1);
    assert!(refused["images"] == json!([]) && counts(&refused)[3] > 50);
    assert!(stderr.contains("damage beyond repair in layer4.1.conv2.weight"), "{stderr}");

    let (answered, _) = json(run(args).args(["--on-failure", "approximate"]), 1);
    assert!(answered["images"][0]["score"].is_f64() && counts(&answered)[2] > 0);

    let (clean, _) = json(&mut run("--model resnet18"), 0);
    let (healed, _) = json(run(args).arg("--backup").arg(pretrained("resnet18").unwrap()), 0);
    assert!(healed["images"] == clean["images"] && counts(&healed)[1] > 240_000);
}

#[test]
fn local_weights_work_offline_and_follow_the_config_beside_them() {
    let folder = tempfile::tempdir().unwrap();
    let weights = folder.path().join("no extension");
    fs::copy(pretrained("resnet18").unwrap(), &weights).unwrap();
    let offline = || {
        let mut command = run("--model resnet18 --dtype f64 --policy zscore");
        command.arg("--weights").arg(&weights);
        command.env("HF_HUB_CACHE", folder.path()).env("HF_HUB_OFFLINE", "1");
        command
    };

    let (plain, stderr) = json(&mut offline(), 0);
    assert_eq!(plain["images"][0]["label"], "class 967");
    assert!(stderr.starts_with("warning: no class names"), "{stderr}");

    let config = folder.path().join("config.json");
    fs::write(&config, r#"{"id2label": {"967": "café"}, "pretrained_cfg": {"crop_pct": 0.8}}"#)
        .unwrap();
    let (configured, stderr) = json(&mut offline(), 0);
    assert_eq!((&configured["images"][0]["label"], &*stderr), (&json!("café"), ""));
    assert_ne!(configured["images"][0]["score"], plain["images"][0]["score"]);

    fs::write(&config, r#"{"pretrained_cfg": {"crop_pct": 0}}"#).unwrap();
    refuses(&mut offline(), "config.json: crop_pct must be");
}

#[test]
fn a_torchscript_file_is_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let script = "
import sys, torch
from torch import nn
head = nn.Linear(3, 4)
head.bias.data[2] = 50
pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
models = {'good': nn.Sequential(pool, head).double(), 'shape': head, 'maps': nn.Conv2d(3, 3, 1)}
for name, model in models.items():
    torch.jit.script(model).save(f'{sys.argv[1]}/{name}')";
    if !python::run(script, folder.path()) {
        return;
    }
    let model = |name: &str| {
        let mut command = run("--fault flips=4");
        command.arg("--model").arg(folder.path().join(name));
        command
    };
    let (document, stderr) = json(&mut model("good"), 0);
    assert_eq!(document["images"][0]["label"], "class 2");
    assert!(counts(&document)[1] > 0 && stderr.contains("not guarded: (buffers)"), "{stderr}");
    refuses(model("good").args(["--weights", "w"]), "holds its own weights");
    refuses(model("shape").args(["--policy", "off"]), "shapes cannot be multiplied");
    refuses(model("maps").args(["--policy", "off"]), "output has shape [1, 3, 224, 224]");
}

#[test]
fn bad_input_is_one_line() {
    let (resnet18, resnet50) = (pretrained("resnet18").unwrap(), pretrained("resnet50").unwrap());
    let folder = tempfile::tempdir().unwrap();
    let cut = folder.path().join("cut.safetensors");
    fs::write(&cut, &fs::read(&resnet18).unwrap()[..100_000]).unwrap();
    let with = |model: &str, weights: &Path, cause: &str| {
        refuses(run("").args(["--model", model, "--weights"]).arg(weights), cause);
    };
    with("resnet18", Path::new("absent.safetensors"), "absent.safetensors: ");
    with("resnet18", &cut, "cut.safetensors: ");
    with("resnet18", &resnet50, "not resnet18 weights: fc.weight has shape [1000, 2048]");
    with("resnet34", &resnet18, "not resnet34 weights: layer1.2.bn1.bias is missing");

    refuses(&mut run("--model resnet51"), "unknown model `resnet51`");
    refuses(run("").arg("--model").arg(&resnet18), "not a TorchScript module");
    refuses(&mut run("--device cuda:99"), "cuda:99 is not available");
    refuses(&mut run("--threshold -1"), "threshold must be");
    refuses(&mut run("--model resnet18 --fault at=nowhere[0]"), "nowhere");
    refuses(&mut run("absent.png"), "absent.png: ");
    refuses(run("").arg(&cut), "cut.safetensors: not a JPEG, PNG");
    refuses(run("").arg(folder.path()), "directory");
    fs::write(&cut, &fs::read(&photos::fetch().unwrap()[0]).unwrap()[..100_000]).unwrap();
    refuses(run("--model resnet18").arg(&cut), "unreadable image");
}
