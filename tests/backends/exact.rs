//! Policy `exact`: bit-exact within the limits, and bit-exact or an error beyond them.

use bitmend::{Config, DType, OnFailure, Report, Tier};
use proptest::prelude::*;
use rand::Rng;
use rand::seq::index::sample;

use crate::support::{
    Model, TILE, Tensor, any_tensors, cases, encode, integrity, noise, rng, targets, tuned_targets,
};

const RUN: usize = 64 * 1024;

/// Makes `words` words of the tile at `start` wrong; as many as it has, if that is fewer.
fn spoil(model: &Model, start: usize, len: usize, words: usize, seed: u64) {
    let mut rng = rng(seed);
    for word in sample(&mut rng, len.div_ceil(4), words.min(len.div_ceil(4))) {
        let mask = (rng.random::<u32>() | 1).to_le_bytes();
        model.memory.xor(start + 4 * word, &mask[..4.min(len - 4 * word)]);
    }
}

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn sixteen_wrong_words_in_every_tile_are_repaired(tensors in any_tensors(), words in 1..24usize, seed: u64) {
        for target in targets() {
            let model = Model::new(target, &tensors);
            let guard = model.guard(Config::default());
            for place in &model.places {
                for start in place.clone().step_by(TILE) {
                    spoil(&model, start, TILE.min(place.end - start), words.min(16), seed ^ start as u64);
                }
            }
            let report = guard.scan(true).unwrap();
            prop_assert!(model.is_intact());
            prop_assert!(!report.clean && report.events.iter().all(|event| event.tier == Some(Tier::Code)));
            prop_assert!(guard.scan(true).unwrap().clean);
        }
    }

    #[test]
    fn any_damage_is_repaired_exactly_or_left_as_found_and_named(runs in 1..9u64, len in 70..40_000usize, seed: u64) {
        for target in tuned_targets() {
            let model = Model::f32(target, &[50_000, 11, 70_001, 4096]);
            let guard = model.guard(Config::default());
            for run in 0..runs {
                model.inject(&format!("burst={len}"), seed ^ run).unwrap();
            }
            let mut expected = model.kept.clone();
            let found = model.memory.read();
            for damage in guard.scan(true).map_or_else(|e| integrity::<()>(Err(e)).damaged, |_| Vec::new()) {
                let start = model.places[damage.tensor[1..].parse::<usize>().unwrap()].start + damage.offset;
                let range = start..start + damage.len;
                prop_assert!(found[range.clone()] != model.kept[range.clone()]);
                expected[range.clone()].copy_from_slice(&found[range]);
            }
            prop_assert!(model.memory.read() == expected);
        }
    }
}

#[test]
fn an_event_says_what_was_repaired_and_how() {
    for target in targets() {
        let values = Tensor::of(DType::F32, [1.0, 2.0, 3.0, 5.0, 9.0]);
        let model = Model::new(target, &[Tensor::weights(DType::I64, 3, 0), values]);
        let guard = model.guard(Config::default());
        model.memory.write(24 + 4, &encode(DType::F32, -7.0));
        model.memory.flip(2 * 64 + 63);

        let dry = guard.scan(false).unwrap();
        assert!(!dry.clean && dry.repaired == 0 && !model.is_intact());
        assert_eq!(dry.events.iter().map(|event| event.tier).collect::<Vec<_>>(), [None, None]);

        let report = guard.scan(true).unwrap();
        let [integer, float] = &report.events[..] else { panic!("{report:?}") };
        assert_eq!((&*integer.tensor, integer.index, integer.z), ("t0", 2, None));
        assert_eq!(integer.old_bits ^ integer.new_bits, 1 << 63);
        // The median is 3 and the MAD 2.
        assert_eq!(
            (&*float.tensor, float.index, float.z, float.tier),
            ("t1", 1, Some(5.0), Some(Tier::Code))
        );
        assert_eq!((float.old_bits, float.new_bits), (0xc0e0_0000, 0x4000_0000));
        assert_eq!((report.repaired, report.approximate, report.check_data), (2, 0, 0));
        assert_eq!((guard.stats().scans, guard.stats().repaired), (2, 2));
        assert!(model.is_intact());
    }
}

#[test]
fn every_single_flip_of_a_short_tensor_is_repaired() {
    for target in tuned_targets() {
        let model = Model::new(target, &[Tensor { gap: 1, ..Tensor::weights(DType::F16, 9, 0) }]);
        let guard = model.guard(Config::default());
        for bit in 8..8 * model.memory.len() {
            model.memory.flip(bit);
            assert_eq!(guard.scan(true).unwrap().repaired, 1);
            assert!(model.is_intact());
        }
    }
}

#[test]
fn flips_that_cancel_in_a_plain_sum_are_seen() {
    for target in targets() {
        let model = Model::f32(target, &[64]);
        let guard = model.guard(Config::default());
        model.memory.flip(31);
        model.memory.flip(63);
        model.memory.write(8, &model.kept[12..16]);
        model.memory.write(12, &model.kept[8..12]);
        assert_eq!(guard.scan(true).unwrap().repaired, 4);
        assert!(model.is_intact());
    }
}

#[test]
fn seventeen_wrong_words_fall_to_the_parity() {
    for target in targets() {
        let model = Model::f32(target, &[9000]);
        let guard = model.guard(Config::default());
        (0..17).for_each(|word| model.memory.flip(8 * TILE + 32 * word));
        assert_eq!(guard.scan(false).unwrap().damaged.len(), 1);
        let report = guard.scan(true).unwrap();
        assert!(model.is_intact() && report.repaired == 17);
        assert!(report.events.iter().all(|event| event.tier == Some(Tier::Parity)));
    }
}

#[test]
fn a_wiped_run_is_rebuilt_anywhere_even_across_tensors_and_among_flips() {
    let sizes = [70_001, 3, 64, 255, 1, 4097, 640, 33_333, 2, 2, 16_385, 99_999, 7, 120_000];
    let tensors: Vec<_> = sizes.iter().map(|&n| Tensor::noise(DType::U8, n, n as u64)).collect();
    for target in tuned_targets() {
        let model = Model::new(target, &tensors);
        let guard = model.guard(Config::default());
        let last = model.memory.len() - RUN;
        for (start, seed) in (0..last).step_by(12_289).chain([TILE - 1, last]).zip(0..) {
            let filling = [vec![0; RUN], vec![0xff; RUN], noise(RUN, seed + 1)];
            model.memory.write(start, &filling[seed as usize % 3]);
            model.inject("flips=10", seed).unwrap();
            guard.scan(true).unwrap();
            assert!(model.is_intact(), "a run at {start}");
        }
    }
}

/// Two tiles that share their places in the stripe, each with far too many wrong words.
fn damage_beyond_repair(model: &Model) {
    spoil(model, 0, TILE, 100, 1);
    spoil(model, 6 * TILE, TILE, 100, 2);
}

#[test]
fn damage_beyond_repair_is_an_error_until_the_weights_are_back() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[4096, 8 * 4096]);
        let guard = model.guard(Config::default());
        damage_beyond_repair(&model);
        let found = model.memory.read();
        for _ in 0..2 {
            model.memory.flip(8 * 3 * TILE);
            let error = integrity(guard.scan(true));
            assert!(
                error.to_string().contains("t0 (bytes 0..16384), t1 (bytes 81920..98304)"),
                "{error}"
            );
            assert!(error.to_string().contains("updating()") && !error.retryable);
            assert!(model.memory.read() == found, "only the single flip is repaired");
        }
        integrity(guard.begin(&target.streams()).and_then(|pending| guard.finish(pending)));
        integrity(guard.poll());
        assert_eq!((guard.stats().unrecoverable, guard.stats().repaired), (2, 2));

        // With one tile back, the parity has a single unknown again.
        model.memory.write(0, &model.kept[..TILE]);
        assert_eq!(guard.scan(true).unwrap().repaired, 100);
        assert!(model.is_intact() && guard.poll().unwrap().clean);
    }
}

#[test]
fn on_failure_approximate_tames_outliers_and_keeps_saying_so() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[4096, 8 * 4096]);
        let guard = model.guard(Config::default().on_failure(OnFailure::Approximate));
        damage_beyond_repair(&model);
        let first = guard.scan(true).unwrap();
        assert!(
            !first.events.is_empty() && first.events.iter().all(|e| e.tier == Some(Tier::Exponent))
        );
        let after = model.memory.read();
        assert!(after.as_chunks().0.iter().all(|&bytes| f32::from_le_bytes(bytes).abs() < 20.0));

        let second = guard.scan(true).unwrap();
        assert!(!second.clean && second.events.is_empty() && model.memory.read() == after);
        assert_eq!(
            (first.approximate, second.approximate, &second.damaged),
            (8192, 8192, &first.damaged)
        );
        assert_eq!((guard.stats().approximate, guard.stats().unrecoverable), (8192, 2));
    }
}

#[test]
fn events_are_bounded_and_counts_are_not() {
    for target in tuned_targets() {
        let model = Model::new(target, &[Tensor::noise(DType::U8, 5 * TILE, 0)]);
        let guard = model.guard(Config::default());
        model.memory.xor(0, &vec![1; 5 * TILE]);
        let report = guard.scan(true).unwrap();
        assert_eq!((report.repaired, report.events.len()), (5 * TILE as u64, Report::MAX_EVENTS));
        assert!(model.is_intact());
    }
}
