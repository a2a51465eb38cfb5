//! Policy `zscore`: the statistics, the bounds, and the exponent repair.

use bitmend::{Config, DType, Policy, Statistics, Tier};
use proptest::prelude::*;

use crate::support::{FLOATS, Model, Tensor, any_tensors, cases, encode, targets};

const INF: f64 = f64::INFINITY;

fn zscore() -> Config {
    Config::default().policy(Policy::ZScore)
}

#[test]
fn the_median_is_the_lower_one_of_the_finite_values() {
    for (target, dtype) in targets().flat_map(|target| FLOATS.map(|dtype| (target, dtype))) {
        let even = Tensor::of(dtype, [8.0, -INF, 1.0, f64::NAN, -3.0, 2.0, -INF, -f64::NAN]);
        let model =
            Model::new(target, &[even, Tensor::of(dtype, [INF]), Tensor::of(dtype, [-0.5])]);
        let tensors = model.guard(zscore()).coverage().tensors;
        let stats: Vec<_> = tensors.iter().map(|tensor| (tensor.median, tensor.mad)).collect();
        // −3, 1, 2 and 8 are 4, 0, 1 and 7 away from 1.
        assert_eq!(stats, [(Some(1.0), Some(1.0)), (None, None), (Some(-0.5), Some(0.0))]);
    }
}

proptest! {
    #![proptest_config(cases(32))]

    #[test]
    fn sealed_weights_are_clean_whatever_they_hold(tensors in any_tensors(), threshold in 0.01..2000.0) {
        prop_assume!(tensors.iter().any(|tensor| FLOATS.contains(&tensor.dtype)));
        for target in targets() {
            let model = Model::new(target, &tensors);
            prop_assert!(model.guard(zscore().threshold(threshold)).scan(true).unwrap().clean);
            prop_assert!(model.is_intact());
        }
    }
}

#[test]
fn the_top_exponent_bit_is_restored_in_every_element_and_dtype() {
    for (target, dtype) in targets().flat_map(|target| FLOATS.map(|dtype| (target, dtype))) {
        // ±1 flip to Inf and ±1.5 to NaN; 131 elements leave a tail after the last whole vector.
        let values = (0..131)
            .map(|i| [0.03, -0.02, 0.011, -0.04, 0.025, 1.0, -1.5][i % 7] * [1.0, -1.0][i % 2]);
        let model = Model::new(target, &[Tensor { gap: 3, ..Tensor::of(dtype, values) }]);
        let guard = model.guard(zscore());
        for index in 0..131 {
            model.memory.flip(8 * (3 + (index + 1) * dtype.size()) - 2);
            let report = guard.scan(true).unwrap();
            let [event] = &report.events[..] else { panic!("{dtype}[{index}]: {report:?}") };
            assert_eq!((event.index, event.tier), (index, Some(Tier::Exponent)));
            assert!(event.z.unwrap() > 1000.0 && model.is_intact(), "{dtype}[{index}]");
            assert_eq!((report.repaired, report.approximate), (0, 1));
        }
    }
}

#[test]
fn the_threshold_is_the_last_z_score_allowed() {
    for target in targets() {
        let model = Model::new(target, &[Tensor::of(DType::F32, [-1.0, 0.0, 1.0])]);
        let guard = model.guard(zscore().threshold(50.0));
        for (value, clean) in [(50.0, true), (-50.0, true), (50.00001, false), (-50.00001, false)] {
            model.memory.write(0, &encode(DType::F32, value));
            let before = model.memory.read();
            assert_eq!(guard.scan(false).unwrap().clean, clean, "{value}");
            assert!(model.memory.read() == before);
        }
    }
}

#[test]
fn each_special_value_is_allowed_only_where_it_was_sealed() {
    for target in targets() {
        let model =
            Model::new(target, &[Tensor::of(DType::F32, (0..64).map(|i| [0.0, -INF][i % 2]))]);
        let guard = model.guard(zscore());
        for (value, clean) in
            [(-INF, true), (-0.0, true), (INF, false), (f64::NAN, false), (-1e38, false)]
        {
            model.memory.write(0, &encode(DType::F32, value));
            assert_eq!(guard.scan(false).unwrap().clean, clean, "{value}");
        }
    }
}

#[test]
fn live_statistics_follow_the_weights_and_spare_masks() {
    for target in targets() {
        let mask = Tensor::of(DType::F32, [1.0, 1.0, 1.0, 0.0]);
        let model = Model::new(target, &[Tensor::of(DType::F32, [1.0, 2.0, 3.0, 4.0, 5.0]), mask]);
        let guard = model.guard(zscore().statistics(Statistics::Live));
        model.memory.write(0, &Tensor::of(DType::F32, [1e6, 2e6, 3e6, 4e6, 5e6]).bytes);
        assert!(guard.scan(true).unwrap().clean);

        let moved = model.memory.read();
        model.memory.flip(29);
        assert_eq!(guard.scan(true).unwrap().approximate, 1);
        assert!(model.memory.read() == moved);
    }
}

#[test]
fn sealing_names_the_tensors_that_look_flipped_already() {
    for target in targets() {
        let with = |extra: &[f64]| {
            Tensor::of(DType::F32, (0..99).map(|i| f64::from(i) / 1e3).chain(extra.to_vec()))
        };
        let mask = Tensor::of(DType::F32, [0.0, 0.0, 0.0, -1e9]);
        let tensors = [
            with(&[f64::NAN]),
            with(&[INF]),
            with(&[-1e30]),
            with(&[20.0, 40.0]),
            with(&[-INF; 2]),
            mask,
        ];
        let model = Model::new(target, &tensors);
        let suspects = model.guard(zscore()).coverage().suspects;
        assert_eq!(suspects.keys().collect::<Vec<_>>(), ["t0", "t1", "t2"]);
    }
}
