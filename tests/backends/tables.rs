//! Damage to the guard's own check data is repaired or reported, and never changes a weight.

use bitmend::{Config, DType, Policy, internals};

use crate::support::{Memory, Model, Tensor, integrity, noise, tuned_targets};

const POLICIES: [Policy; 2] = [Policy::Exact, Policy::ZScore];

#[test]
fn a_flip_in_any_word_is_repaired_and_counted() {
    for (target, policy) in
        tuned_targets().flat_map(|target| POLICIES.map(|policy| (target, policy)))
    {
        let model = Model::f32(target, &[5, 4100]);
        let guard = model.guard(Config::default().policy(policy));
        let tables = Memory::check_data(target, &guard);
        let kept = tables.read();
        let [_, parity, _] = internals::code_bytes(&guard).unwrap_or_default();
        let sampled = |word: &usize| !parity.contains(&(8 * word)) || word.is_multiple_of(997);
        for word in (0..tables.len() / 8).filter(sampled) {
            tables.flip(64 * word + word * 7 % 64);
            let report = guard.scan(true).unwrap();
            assert_eq!(
                (report.clean, report.check_data, report.events.len()),
                (false, 1, 0),
                "word {word}"
            );
            assert!(model.is_intact() && tables.read() == kept, "word {word}");
        }
    }
}

#[test]
fn flips_in_weights_and_check_data_at_once_are_all_repaired() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[60_000, 64, 1, 30_000]);
        let guard = model.guard(Config::default());
        let tables = Memory::check_data(target, &guard);
        let kept = tables.read();
        let all = [model.regions.clone(), internals::check_data(&guard)].concat();
        for seed in 0..10 {
            // SAFETY: the model and the guard are alive.
            unsafe { bitmend::inject(&all, &"ber=3e-5".parse().unwrap(), seed) }.unwrap();
            // Both digests of the first tile, and one of its weights.
            let [digests, _, codes] = internals::code_bytes(&guard).unwrap();
            [digests.start, codes.start + 128].into_iter().for_each(|byte| tables.flip(8 * byte));
            model.memory.flip(9);
            guard.scan(true).unwrap();
            assert!(model.is_intact() && tables.read() == kept, "seed {seed}");
        }
    }
}

#[test]
fn a_run_of_64_kib_is_rebuilt_wherever_it_falls() {
    const RUN: usize = 64 * 1024;
    for target in tuned_targets() {
        let model = Model::f32(target, &[2, 30_000, 9]);
        let guard = model.guard(Config::default());
        let tables = Memory::check_data(target, &guard);
        let (kept, last) = (tables.read(), tables.len() - RUN);
        for start in [0, 50, 20_000, last - 300, last] {
            for filling in [vec![0; RUN], vec![0xff; RUN], noise(RUN, 1)] {
                tables.write(start, &filling);
                assert!(guard.scan(true).unwrap().events.is_empty());
                assert!(model.is_intact() && tables.read() == kept, "a run at {start}");
            }
        }
    }
}

#[test]
fn no_run_of_any_length_changes_a_weight() {
    for (target, policy) in
        tuned_targets().flat_map(|target| POLICIES.map(|policy| (target, policy)))
    {
        let model = Model::f32(target, &[1, 3, 5000]);
        let size = model.guard(Config::default().policy(policy)).coverage().overhead_bytes;
        let mut errors = 0;
        for (start, end) in
            [(0, size), (8, size), (40, size), (0, size - 8), (0, size - 140), (size / 2, size)]
        {
            for filling in [vec![0; size], vec![0xff; size], noise(size, 2)] {
                let guard = model.guard(Config::default().policy(policy));
                let tables = Memory::check_data(target, &guard);
                tables.write(start, &filling[start..end.min(tables.len())]);
                match guard.scan(true) {
                    Ok(report) => assert!(!report.clean && guard.scan(true).unwrap().clean),
                    error => {
                        assert!(!integrity(error).damaged.is_empty());
                        errors += 1;
                    }
                }
                assert!(model.is_intact(), "{policy}, {start}..{end}");
            }
        }
        assert!(errors >= 3, "the loss of everything cannot go unreported");
    }
}

#[test]
fn check_data_stays_within_its_budget() {
    let tiny = vec![Tensor::weights(DType::F32, 1, 0); 3000];
    let large = [Tensor::noise(DType::U8, 40 << 20, 0)];
    let target = tuned_targets().next().unwrap();
    for tensors in [&tiny[..1], &tiny, &large] {
        let model = Model::new(target, tensors);
        let coverage = model.guard(Config::default()).coverage();
        assert_eq!(coverage.protected_bytes, model.kept.len());
        assert!(
            coverage.overhead_bytes
                <= model.kept.len() * 15 / 1000 + 128 * 1024 + 256 * tensors.len()
        );
    }
}
