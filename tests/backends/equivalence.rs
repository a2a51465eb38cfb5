//! Every back end equals the reference bit for bit, on any length, alignment and dtype.

use bitmend::{Config, OnFailure, Policy, Statistics, Stats, internals};
use proptest::prelude::*;

use crate::support::{
    FLOATS, Memory, Model, REFERENCE, Target, Tensor, any_tensors, cases, targets,
};

/// All that can be seen of a guard's life: what it sealed, and then what each scan said and wrote.
fn observe(
    target: Target,
    tensors: &[Tensor],
    config: &Config,
    faults: &[(String, u64)],
) -> Vec<(String, Vec<u8>)> {
    let model = Model::new(target, tensors);
    let guard = model.guard(config.clone());
    let coverage = guard.coverage();
    let sealed =
        (coverage.protected_bytes, &coverage.tensors, &coverage.skipped, &coverage.suspects);
    let mut codes = Vec::new();
    if let Some(parts) = internals::code_bytes(&guard) {
        let tables = Memory::check_data(target, &guard).read();
        codes.extend(parts.into_iter().flat_map(|part| &tables[part]));
    }
    let mut seen = vec![(format!("{sealed:?}, read {}", internals::bare_read(&guard)), codes)];
    for (fault, seed) in faults {
        let injected = model.inject(fault, *seed).map(|injection| injection.flipped_bits());
        for repair in [false, true] {
            let report = guard.scan(repair);
            let Stats { scans, repaired, approximate, unrecoverable, recurring, .. } =
                guard.stats();
            let totals = [scans, repaired, approximate, unrecoverable, recurring];
            seen.push((format!("{injected:?} {report:?} {totals:?}"), model.memory.read()));
        }
    }
    seen
}

fn all_agree(tensors: &[Tensor], config: Config, faults: &[(String, u64)]) {
    let expected = observe(REFERENCE, tensors, &config, faults);
    for target in targets().filter(|&target| target != REFERENCE) {
        for (seen, expected) in observe(target, tensors, &config, faults).iter().zip(&expected) {
            assert_eq!(seen.0, expected.0);
            assert!(seen.1 == expected.1, "other bytes after {}", seen.0);
        }
    }
}

fn any_faults() -> impl Strategy<Value = Vec<(String, u64)>> {
    let fault = prop_oneof![
        (0..8u32).prop_map(|n| format!("flips={n}")),
        (1..40u32).prop_map(|n| format!("flips={n},bits=exponent")),
        (1..400u32).prop_map(|n| format!("burst={n}")),
    ];
    prop::collection::vec((fault, any::<u64>()), 2)
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn under_exact(tensors in any_tensors(), faults in any_faults()) {
        all_agree(&tensors, Config::default().on_failure(OnFailure::Approximate), &faults);
    }
}

proptest! {
    #![proptest_config(cases(96))]

    #[test]
    fn under_zscore(tensors in any_tensors(), faults in any_faults(), live: bool, threshold in 2.0..2000.0) {
        prop_assume!(tensors.iter().any(|tensor| FLOATS.contains(&tensor.dtype)));
        let statistics = if live { Statistics::Live } else { Statistics::Sealed };
        let config = Config::default().policy(Policy::ZScore).statistics(statistics).threshold(threshold);
        all_agree(&tensors, config, &faults);
    }
}

#[test]
fn on_tensors_large_enough_to_be_shared_between_threads() {
    let tensors = FLOATS.map(|dtype| Tensor::weights(dtype, 1_100_000 / dtype.size(), 5));
    all_agree(
        &tensors,
        Config::default().policy(Policy::ZScore),
        &[("flips=300,bits=exponent".into(), 1)],
    );
}
