//! `seal` and `verify`: damage to the files, to the seal, and to both.

use std::path::Path;

use super::*;
use crate::refuses;

const RUN: usize = 64 << 10;

#[test]
fn an_intact_file_verifies_and_one_flip_anywhere_does_not() {
    let folder = Folder::new();
    folder.write("m", model(0));
    let report = folder.json("seal m", 0);
    assert_within_budget(&report);
    assert_eq!(report["seal_bytes"], folder.read("m.bitmend").len());
    let report = folder.json("verify m", 0);
    assert!(report["intact"] == true && report["seal_damaged"] == false);

    let last = folder.read("m").len() - 1;
    for (at, tensor) in [(0, None), (30, None), (500, Some("bn.weight")), (last, Some("fc.weight"))]
    {
        folder.edit("m", "bad", |file| file[at] ^= 4);
        let damage = &folder.json("verify bad --seal m.bitmend", 1)["damage"][0];
        assert_eq!((&damage["offset"], &damage["wrong_bytes"]), (&at.into(), &1.into()));
        assert_eq!(damage["tensor"].as_str(), tensor);
        folder.restores("bad", "m");
    }
}

#[test]
fn a_wiped_run_is_restored_wherever_it_lies_with_flips_in_file_and_seal() {
    let folder = Folder::sealed(&model(0));
    let (len, seal) = (folder.read("m").len(), folder.read("m.bitmend"));
    let starts = [0, 200, 200_000, len - RUN]
        .into_iter()
        .chain((0..4).map(|i| rng(i).random_range(0..len - RUN)));
    for (start, seed) in starts.zip(0..) {
        folder.write("m.bitmend", &seal);
        folder.edit("m.bitmend", "m.bitmend", |seal| flip_bits(seal, 12, seed));
        folder.edit("m", "bad", |file| {
            flip_bits(file, 100, seed);
            file[start..start + RUN].fill(if seed % 2 == 0 { 0 } else { 0xa5 });
        });
        assert_eq!(folder.restores("bad", "m")["seal_damaged"], true);
    }
}

/// Both tiles are beyond their code, and they share half their places in the parity. The second
/// has few of the first one's errors there, and once it is rebuilt the first is alone.
#[test]
fn a_tile_that_only_a_second_round_of_parity_reaches_is_restored() {
    const STRIPE: usize = 96 << 10;
    let (a, b) = (weights((STRIPE + 8192) / 4, 0), weights(50_000, 1));
    let file = safetensors(&[
        ("a", Dtype::F32, &[a.len()], bytes_of(&a)),
        ("b", Dtype::F32, &[b.len()], bytes_of(&b)),
    ]);
    let (folder, start) = (Folder::sealed(&file), file.len() - 4 * (a.len() + b.len()));
    folder.edit("m", "bad", |file| {
        file[start..][..8192 + 16].fill(0);
        file[start + STRIPE + 8192..][..8192].fill(0);
    });
    folder.restores("bad", "m");
}

#[test]
fn a_lost_sector_of_the_seal_raises_no_false_alarm() {
    let folder = Folder::sealed(&model(0));
    let len = folder.read("m.bitmend").len();
    // The first preamble and records, the first copy of the index, parity, and the end.
    for start in [0, 6000, len / 2, len - 4096] {
        folder.edit("m.bitmend", "s", |seal| seal[start..start + 4096].fill(0));
        let report = folder.json("verify m --seal s", 0);
        assert!(report["intact"] == true && report["seal_damaged"] == true, "{start}");
    }
    // No copy of the preamble is whole, but their majority is.
    folder.edit("m.bitmend", "s", |seal| {
        [8, len - 100, len - 64].iter().for_each(|&at| seal[at] ^= 2)
    });
    assert!(folder.text("verify m --seal s", 0).contains("warning: the seal itself is damaged"));
}

#[test]
fn past_the_limit_the_tensor_is_named_and_nothing_is_written() {
    let folder = Folder::sealed(&model(0));
    folder.edit("m", "bad", |file| file[400_000..700_000].fill(0));
    let report = folder.json("verify bad --seal m.bitmend --repair -o out", 1);
    assert!(report["repairable"] == false && report["damage"][0]["tensor"] == "fc.weight");
    assert!(!folder.path("out").exists());

    // Zeros throughout must not pass for a valid seal of zeros.
    folder.edit("m", "bad", |file| file.fill(0));
    folder.edit("m.bitmend", "s", |seal| {
        let end = seal.len() - 2000;
        seal[64..end].fill(0);
    });
    assert_eq!(folder.json("verify bad --seal s", 1)["repairable"], false);

    folder.write("other", model(1));
    assert!(folder.text("verify other --seal m.bitmend", 1).contains("another model"));
}

#[test]
fn a_file_of_another_length_is_refused_unless_it_can_be_repaired() {
    let folder = Folder::sealed(&model(0));
    let len = folder.read("m").len();
    for (new_len, cause) in [(len - RUN, "truncated"), (len + 2, "too long")] {
        folder.edit("m", "bad", |file| file.resize(new_len, b'\n'));
        refuses(&mut folder.command("verify bad --seal m.bitmend"), cause);
        assert_eq!(folder.restores("bad", "m")["intact"], false);
    }
    folder.edit("m", "bad", |file| file.truncate(len / 2));
    refuses(&mut folder.command("verify bad --seal m.bitmend --repair -o out"), "truncated");
}

#[test]
fn shards_have_one_seal_which_restores_their_index_too() {
    let folder = Folder::new();
    shard(&folder);
    let by_folder = folder.json("audit hub", 0);
    assert_eq!(by_folder["tensors"].as_array().unwrap().len(), SHAPES.len());
    assert_eq!(by_folder, folder.json(&format!("audit hub/{INDEX}"), 0));
    assert_within_budget(&folder.json("seal hub", 0));
    folder.json(&format!("verify hub/{INDEX}"), 0);

    folder.json("inject hub --fault flips=60 -o bad/", 0);
    assert!(folder.path("bad.faults.json").exists());
    let damage = |name: &str, bytes: usize| {
        let name = format!("bad/{name}");
        folder.edit(&name, &name, |file| file[..bytes].fill(0xff));
    };
    damage(INDEX, 100);
    damage(SHARDS[1], RUN);
    folder.write(&format!("bad/{INDEX}.bitmend"), folder.read(&format!("hub/{INDEX}.bitmend")));
    folder.json("verify bad", 1);
    folder.json("verify bad --repair -o good", 0);
    for name in SHARDS.into_iter().chain([INDEX]) {
        assert!(folder.read(&format!("good/{name}")) == folder.read(&format!("hub/{name}")));
    }

    fs::remove_file(folder.path(&format!("good/{INDEX}"))).unwrap();
    assert_eq!(folder.json("audit good", 0), by_folder);
    for name in ["good", "hub"] {
        fs::remove_file(folder.path(&format!("{name}/{}", SHARDS[1]))).unwrap();
    }
    refuses(&mut folder.command("audit good"), "other shards and their index are missing");
    refuses(&mut folder.command("audit hub"), SHARDS[1]);
    refuses(&mut folder.command("verify hub"), SHARDS[1]);
}

#[test]
fn thousands_of_small_tensors_stay_within_the_budget() {
    let names: Vec<_> =
        (0..5000).map(|i| format!("model.layers.{i}.mlp.experts.gate.weight")).collect();
    let tensors: Vec<_> = names
        .iter()
        .zip(0..)
        .map(|(name, i)| (&**name, Dtype::F32, &[35][..], bytes_of(&weights(35, i))))
        .collect();
    let folder = Folder::new();
    folder.write("m", safetensors(&tensors));
    assert_within_budget(&folder.json("seal m", 0));
    folder.edit("m", "bad", |file| file[600_000..][..RUN].fill(0));
    folder.restores("bad", "m");
}

/// Users keep their seals, so this must pass in every release. Never write the sample anew.
#[test]
fn the_sample_of_version_1_still_verifies_and_repairs() {
    let folder = Folder::new();
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command/checkpoints/sample");
    for name in ["v1.pt", "v1.pt.bitmend"] {
        fs::copy(samples.join(name), folder.path(name)).unwrap();
    }
    let report = folder.json("verify v1.pt", 0);
    assert!(report["intact"] == true && report["seal_damaged"] == false);
    // It holds `w`, which counts from 0 to 4199 and is stored transposed, and views of its parts.
    let expected: Vec<f32> = (0..4200u16).map(f32::from).collect();
    let (mut w, mut row) = (expected.clone(), expected[70..140].to_vec());
    (w[1234], row[5]) = (-1.0, -1.0);
    let regions = vec![load::region("w", &mut w), load::region("row", &mut row)];
    load::load(&folder, "v1.pt.bitmend", regions, bitmend::Config::default()).unwrap();
    assert!(w == expected && row == expected[70..140]);
    // First by the parity, which in so small a seal covers everything, and then by the tile code.
    folder.edit("v1.pt", "bad", |file| file.fill(0));
    folder.restores("bad", "v1.pt");
    folder.edit("v1.pt.bitmend", "v1.pt.bitmend", |seal| seal[3000..18_000].fill(0));
    folder.edit("v1.pt", "bad", |file| flip_bits(file, 14, 0));
    folder.restores("bad", "v1.pt");
}
