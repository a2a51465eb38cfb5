//! Loading against a seal whose names are not the model's.

use std::sync::{Arc, Mutex};

use bitmend::{Config, Error, Region};

use super::load::{flip, load, region};
use super::*;

/// Layers that cannot be told apart by their sizes: large ones, ones of a tile, and short ones.
const COUNTS: [usize; 9] = [60_000, 60_000, 60_000, 700, 700, 700, 20, 20, 20];

fn layers(seed: u64) -> Vec<Vec<f32>> {
    COUNTS.iter().zip(100 * seed..).map(|(&count, seed)| weights(count, seed)).collect()
}

/// A sealed file with each set of tensors under its prefix.
fn sealed(sets: &[(&str, &[Vec<f32>])]) -> Folder {
    let all = sets.iter().flat_map(|(prefix, set)| {
        set.iter()
            .enumerate()
            .map(move |(i, values)| (format!("{prefix}{i}"), [values.len()], values))
    });
    let all: Vec<_> = all.collect();
    let entries = all.iter().map(|(name, shape, v)| (&**name, Dtype::F32, &shape[..], bytes_of(v)));
    Folder::sealed(&safetensors(&entries.collect::<Vec<_>>()))
}

fn named(prefix: &str, tensors: &mut [Vec<f32>]) -> Vec<Region> {
    let named = |(i, values): (usize, &mut Vec<f32>)| region(&format!("{prefix}{i}"), values);
    tensors.iter_mut().enumerate().map(named).collect()
}

/// The number of repairs, and the warnings about the seal.
fn check(folder: &Folder, regions: Vec<Region>) -> Result<(usize, String), Error> {
    let warnings = Arc::new(Mutex::new(String::new()));
    let log = warnings.clone();
    let config = Config::default().on_line(move |line| {
        if line.kind == "seal" {
            log.lock().unwrap().push_str(&line.text);
        }
    });
    let events = load(folder, "m.bitmend", regions, config)?;
    Ok((events.len(), warnings.lock().unwrap().clone()))
}

#[test]
fn renamed_and_reordered_tensors_are_found_with_a_flip_in_every_tile() {
    let folder = sealed(&[("saved", &layers(0))]);
    let mut loaded = layers(0);
    loaded.reverse();
    let (kept, mut flips) = (loaded.clone(), 0);
    for tile in loaded.iter_mut().flat_map(|values| values.chunks_mut(4096)) {
        flip(&mut tile[7], 30);
        flips += 1;
    }
    assert_eq!(check(&folder, named("loaded", &mut loaded)).unwrap(), (flips, String::new()));
    assert!(loaded == kept);

    loaded[8][20_000..][..16_384].fill(0.0);
    assert_eq!(check(&folder, named("loaded", &mut loaded)).unwrap().0, 16_384);
    assert!(loaded == kept);
}

#[test]
fn a_model_and_its_moving_average_are_never_repaired_into_each_other() {
    let (model, mut average) = (layers(0), layers(0));
    average.iter_mut().flatten().for_each(|value| *value *= 1.001);
    // This one differs so little that the other's code would mend it.
    average[3] = model[3].clone();
    average[3][..3].iter_mut().for_each(|value| *value *= 1.001);
    for prefixes in [["", "ema."], ["model.", "ema."], ["student.", "teacher."]] {
        let folder = sealed(&[(prefixes[0], &model), (prefixes[1], &average)]);
        for kept in [&model, &average] {
            let mut loaded = kept.clone();
            assert_eq!(check(&folder, named("", &mut loaded)).unwrap().0, 0);
            loaded.iter_mut().for_each(|values| flip(&mut values[9], 30));
            assert_eq!(check(&folder, named("", &mut loaded)).unwrap().0, COUNTS.len());
            assert!(&loaded == kept, "{prefixes:?}");
        }
    }
}

#[test]
fn fused_and_split_tensors_are_named_in_a_warning_and_the_others_repaired() {
    let (folder, saved) = (sealed(&[("saved", &layers(0))]), layers(0));
    let fused = vec![saved[3..6].concat()];
    let split = saved[2].chunks(20_000).map(<[f32]>::to_vec).collect();
    for (gone, mut made) in [(3..6, fused), (2..3, split)] {
        let mut loaded = layers(0);
        loaded.drain(gone);
        flip(&mut loaded[0][5], 30);
        let regions = [named("loaded", &mut loaded), named("made", &mut made)].concat();
        let (repairs, warning) = check(&folder, regions).unwrap();
        assert!(repairs == 1 && loaded[0] == saved[0]);
        assert!(warning.contains("unchecked") && !warning.contains("loaded0"), "{warning}");
        assert!((0..made.len()).all(|i| warning.contains(&format!("made{i}"))), "{warning}");
    }
}

#[test]
fn content_never_lets_another_model_or_a_ruined_tensor_pass() {
    let folder = sealed(&[("saved", &layers(0))]);
    let refused = |mut loaded: Vec<Vec<f32>>| {
        let kept = loaded.clone();
        let error = check(&folder, named("loaded", &mut loaded)).unwrap_err();
        assert!(loaded == kept);
        error
    };
    assert!(refused(layers(1)).to_string().contains("a seal of another model"));
    // Sizes that fused tensors would have are not enough.
    assert!(refused(vec![layers(1)[..3].concat()]).to_string().contains("another model"));
    let with_a_new_head = [layers(0), vec![weights(333, 5)]].concat();
    assert!(refused(with_a_new_head).to_string().contains("lacks 1 of"));
    // Other weights in a tensor's place are what a new head of the old one's size looks like.
    let mut with_another_head = layers(0);
    with_another_head[1] = weights(60_000, 77);
    assert!(refused(with_another_head).to_string().contains("lacks 1 of"));
    let noise = |count| weights(count, 77).into_iter().map(|weight| weight * 1e30).collect();
    for (number, ruined) in [(1, noise(60_000)), (4, vec![0.0; 700]), (7, noise(20))] {
        let mut loaded = layers(0);
        loaded[number] = ruined;
        let Error::Integrity(error) = refused(loaded) else { panic!("tensor {number}") };
        assert_eq!(error.damaged[0].tensor, format!("loaded{number}"));
    }
}
