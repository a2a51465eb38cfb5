//! Faults in the activations of the built-in ResNet-18, against torchvision's.

use std::fs;

use bitmend::cli::zoo::{Preprocess, photos, pretrained};
use serde_json::{Value, json};
use tch::Tensor;

use crate::campaigns::{campaign, records};
use crate::{json, python};

#[test]
fn the_short_cuts_give_torchvisions_answers_and_a_replay_lists_the_flips() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("data")).unwrap();
    let mut images = Vec::new();
    for (number, photo) in photos::fetch().unwrap().iter().cycle().take(6).enumerate() {
        fs::copy(photo, folder.path().join(format!("data/{number}.png"))).unwrap();
        images.push(Preprocess::default().load(photo).unwrap());
    }
    Tensor::cat(&images, 0).write_npy(folder.path().join("images.npy")).unwrap();

    let args = "--model resnet18 --data data --batch 4 --trials 1 --policy off exact clamp-activations \
                --fault activations=1,bits=30 activations=5,bits=26-31 \
                flips=1,bits=30,tensors=layer3.*,activations=2,layers=layer1.*|fc";
    let (document, _) = json(&mut campaign(&folder, &format!("{args} -o whole")), 0);
    let whole = records(folder.path().join("whole"));
    let changed: Vec<_> = whole.iter().map(|record| record["changed"].as_u64().unwrap()).collect();
    assert!(changed.contains(&0) && changed.iter().any(|count| (1..6).contains(count)));
    assert_eq!(changed[0], changed[1], "`exact` cannot see an activation");

    // This cache holds only the last few stages.
    json(&mut campaign(&folder, &format!("{args} -o small --cache 4MiB")), 0);
    assert_eq!(records(folder.path().join("small")), whole);

    let replay = |trial: usize| -> Value {
        let (replay, _) = json(&mut campaign(&folder, &format!("-o whole --replay {trial}")), 0);
        assert_eq!(replay["results"][0], whole[3 * trial]);
        replay
    };
    let trials = json!({
        "weights": pretrained("resnet18").unwrap(),
        "layers": document["campaigns"][0]["coverage"]["activations"]["layers"],
        "replays": [replay(0), replay(1), replay(2)],
    });
    fs::write(folder.path().join("trials.json"), trials.to_string()).unwrap();
    let _ran = python::run(include_str!("activations.py"), folder.path());
}
