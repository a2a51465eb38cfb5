//! Loading against a seal, on plain regions.

use std::sync::{Arc, Mutex};

use bitmend::{Config, DType, Error, Event, Guard, Policy, Region, Tier};

use super::*;

/// The events of making a guard with `folder`'s seal `name`.
pub fn load(
    folder: &Folder,
    name: &str,
    regions: Vec<Region>,
    config: Config,
) -> Result<Vec<Event>, Error> {
    let events = Arc::new(Mutex::new(Vec::new()));
    let log = events.clone();
    let config = config
        .seal(folder.path(name))
        .on_event(move |event| log.lock().unwrap().push(event.clone()));
    // SAFETY: each test keeps its tensors alive and unborrowed until this returns.
    let guard = unsafe { Guard::new(regions, config)? };
    assert!(guard.scan(true)?.clean);
    let events = events.lock().unwrap().clone();
    assert_eq!(guard.stats().repaired, events.len() as u64);
    Ok(events)
}

pub fn region(name: &str, values: &mut [f32]) -> Region {
    Region::new(name, values.as_mut_ptr().cast(), values.len(), DType::F32)
}

pub fn regions(tensors: &mut [Vec<f32>]) -> Vec<Region> {
    SHAPES.iter().zip(tensors).map(|((name, _), values)| region(name, values)).collect()
}

pub fn flip(value: &mut f32, bit: u32) {
    *value = f32::from_bits(value.to_bits() ^ 1 << bit);
}

#[test]
fn memory_is_made_what_was_shipped_under_either_policy() {
    let folder = Folder::new();
    shard(&folder);
    folder.json("seal hub", 0);
    for policy in [Policy::Exact, Policy::ZScore] {
        let (mut loaded, config) = (tensors(0), Config::default().policy(policy));
        assert_eq!(load(&folder, "hub", regions(&mut loaded), config.clone()).unwrap(), []);
        flip(&mut loaded[0][3], 0);
        flip(&mut loaded[2][777], 30);
        loaded[4][5000..][..16_384].fill(0.0);
        let events = load(&folder, "hub", regions(&mut loaded), config).unwrap();
        assert!(loaded == tensors(0) && events.len() == 2 + 16_384);
        let [_, flipped, wiped, ..] = &events[..] else { panic!() };
        assert_eq!(
            (&*flipped.tensor, flipped.index, flipped.old_bits ^ flipped.new_bits),
            ("conv.weight", 777, 1 << 30)
        );
        assert!(
            flipped.z > Some(1e30)
                && flipped.tier == Some(Tier::Code)
                && wiped.tier == Some(Tier::Parity)
        );
    }
}

#[test]
fn channels_last_and_gaps_are_compared_in_logical_order() {
    let folder = Folder::sealed(&model(0));
    let mut loaded = tensors(0);
    // [40, 30, 7, 7] with the channels innermost, and a gap after each element.
    let place = |index: usize| 2 * (index / 1470 * 1470 + index % 49 * 30 + index / 49 % 30);
    let mut memory = vec![7.0; 2 * loaded[2].len()];
    loaded[2].iter().enumerate().for_each(|(index, &value)| memory[place(index)] = value);
    let kept = memory.clone();
    flip(&mut memory[place(12_345)], 31);
    let mut regions = regions(&mut loaded);
    let axes = [(40, 2940), (30, 2), (7, 420), (7, 60)];
    regions[2] =
        Region::strided("module.conv.weight", memory.as_mut_ptr().cast(), axes, DType::F32);
    let events = load(&folder, "m.bitmend", regions, Config::default()).unwrap();
    assert!(matches!(&events[..], [event] if event.index == 12_345) && memory == kept);
}

#[test]
fn a_seal_of_another_model_or_dtype_says_so_and_writes_nothing() {
    let folder = Folder::sealed(&model(0));
    let refused = |seed, cause: &str, change: &dyn Fn(&mut Vec<Region>, &mut [f32])| {
        let mut loaded = tensors(seed);
        flip(&mut loaded[0][0], 3);
        let (kept, mut spare) = (loaded.clone(), vec![0.5; 1000]);
        let mut regions = regions(&mut loaded);
        change(&mut regions, &mut spare);
        let error = load(&folder, "m.bitmend", regions, Config::default()).unwrap_err().to_string();
        assert!(error.contains(cause) && loaded == kept, "{error}");
    };
    refused(1, "a seal of another model: the names and shapes fit", &|_, _| ());
    refused(0, "a seal of another model: fc.bias has 1000 elements", &|all, spare| {
        all[3] = region("fc.bias", spare)
    });
    refused(0, "a seal of another model: it lacks 1 of", &|all, spare| {
        all.push(region("head", spare))
    });
    refused(0, "a seal of another dtype: fc.bias is bf16, and was sealed as f32", &|all, spare| {
        all[3] = Region::new("fc.bias", spare.as_mut_ptr().cast(), 999, DType::BF16);
    });

    // Its parity is a whole copy, which could turn any model of its shape into this one.
    let folder = Folder::sealed(&part_of_model(0, 0..2));
    let mut other = tensors(1);
    let error =
        load(&folder, "m.bitmend", regions(&mut other[..2]), Config::default()).unwrap_err();
    assert!(error.to_string().contains("another model") && other == tensors(1), "{error}");
}

#[test]
fn damage_that_cannot_be_repaired_is_an_integrity_error() {
    let folder = Folder::sealed(&model(0));
    let mut loaded = tensors(0);
    flip(&mut loaded[1][0], 3);
    let mut read_only = regions(&mut loaded);
    read_only[1] = read_only[1].clone().read_only();
    let error = load(&folder, "m.bitmend", read_only, Config::default()).unwrap_err();
    assert!(error.to_string().contains("read-only memory"), "{error}");

    loaded[4][..60_000].fill(0.0);
    let kept = loaded.clone();
    let error = load(&folder, "m.bitmend", regions(&mut loaded), Config::default()).unwrap_err();
    assert!(matches!(&error, Error::Integrity(e) if e.damaged[0].tensor == "fc.weight"), "{error}");
    assert!(loaded == kept);
    let events =
        load(&folder, "m.bitmend", regions(&mut loaded), Config::default().exclude("fc.*"));
    assert!(events.unwrap().len() == 1 && loaded[4] == kept[4]);
}

#[test]
fn tied_names_and_batchnorm_counters_need_not_be_in_the_seal() {
    let folder = Folder::sealed(&model(0));
    let (mut loaded, mut counter) = (tensors(0), [3.0]);
    flip(&mut loaded[4][9], 12);
    let mut regions = regions(&mut loaded);
    regions.insert(0, region("lm_head.weight", &mut loaded[4]));
    regions.push(region("bn.num_batches_tracked", &mut counter));
    assert_eq!(load(&folder, "m.bitmend", regions, Config::default()).unwrap().len(), 1);
    assert!(loaded == tensors(0));
}
