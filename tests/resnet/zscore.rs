//! Policy `zscore`, and the statistics behind it, against torch's own.

use std::collections::BTreeMap;

use bitmend::{Config, Policy};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use crate::memory::alone;
use crate::real::{Real, Weight};

fn zscore() -> Config {
    Config::default().policy(Policy::ZScore)
}

fn median_and_mad(tensor: &Tensor) -> (f64, f64) {
    let _no_grad = tch::no_grad_guard();
    let median = tensor.median();
    (median.double_value(&[]), (tensor - &median).abs().median().double_value(&[]))
}

#[test]
fn median_and_mad_equal_torch() {
    let _alone = alone();
    for (name, kind) in [
        ("resnet50", Kind::Float),
        ("resnet18", Kind::Half),
        ("resnet18", Kind::BFloat16),
        ("resnet18", Kind::Double),
    ] {
        let real = Real::load(name, kind, zscore());
        let tensors = real.model.coverage().tensors;
        assert_eq!(tensors.len(), real.weights.len());
        for ours in tensors {
            let weight = real.weights.iter().find(|weight| weight.name == ours.name).unwrap();
            let finite = weight.tensor.masked_select(&weight.tensor.isfinite());
            let torch = Some(median_and_mad(&finite));
            assert_eq!(ours.median.zip(ours.mad), torch, "{} in {kind:?}", ours.name);
        }
    }
}

#[test]
fn clean_weights_stay_untouched() {
    let _alone = alone();
    // At a threshold of 3, millions of these weights are outliers.
    for config in [Config::default(), zscore(), zscore().threshold(3.0)] {
        let real = Real::resnet50(config);
        real.assert_clean_forward("clean");
        assert!(real.model.scan(true).unwrap().clean);
        let stats = real.model.stats();
        assert_eq!((stats.scans, stats.repaired, stats.approximate), (3, 0, 0));
        assert_eq!(real.model.coverage().suspects, BTreeMap::new());
    }
}

/// Flips that left the bounds, and how many of them were undone exactly.
#[derive(Default)]
struct Tally(BTreeMap<&'static str, (u64, u64)>);

impl Tally {
    /// Flips each exponent bit in turn in the elements that `choose` picks by value, all at once,
    /// and counts them in the groups that `groups` names from the flipped value.
    fn trial(
        &mut self,
        real: &mut Real,
        mut choose: impl FnMut(&str, f32) -> bool,
        groups: impl Fn(f32) -> Vec<&'static str>,
    ) {
        // A bf16 is the top half of an f32.
        let size = real.weights[0].tensor.kind().elt_size_in_bytes();
        let bits = |memory: &[u8], index: usize| {
            memory[index * size..][..size].iter().fold(0, |bits, &b| bits >> 8 | u32::from(b) << 24)
        };
        let mut targets = Vec::new();
        for Weight { name, tensor, kept } in &real.weights {
            let (median, mad) = median_and_mad(tensor);
            let low = tensor.min().double_value(&[]).min(median - 1000.0 * mad);
            let high = tensor.max().double_value(&[]).max(median + 1000.0 * mad);
            let chosen =
                (0..tensor.numel()).filter(|&i| choose(name, f32::from_bits(bits(kept, i))));
            targets.push((low..=high, chosen.collect::<Vec<_>>()));
        }
        for bit in 23..31 {
            for (weight, (_, chosen)) in real.weights.iter_mut().zip(&targets) {
                let memory = weight.memory();
                chosen.iter().for_each(|i| memory[(i + 1) * size + bit / 8 - 4] ^= 1 << (bit % 8));
            }
            real.model.scan(true).unwrap();
            for (weight, (bounds, chosen)) in real.weights.iter_mut().zip(&targets) {
                for &index in chosen {
                    let (clean, now) = (bits(&weight.kept, index), bits(weight.memory(), index));
                    let flipped = f32::from_bits(clean ^ 1 << bit);
                    if bounds.contains(&f64::from(flipped)) {
                        assert_eq!(
                            now,
                            flipped.to_bits(),
                            "{}[{index}] was in bounds",
                            weight.name
                        );
                        continue;
                    }
                    for group in groups(flipped) {
                        let (flips, undone) = self.0.entry(group).or_default();
                        (*flips, *undone) = (*flips + 1, *undone + u64::from(now == clean));
                    }
                }
                weight.restore();
            }
        }
    }
}

#[test]
fn exponent_flips_that_leave_the_bounds_are_undone() {
    let _alone = alone();
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    let mut tally = Tally::default();
    let real = &mut Real::resnet50(zscore());
    let by_sign = |w: f32| vec!["all", if w.is_sign_negative() { "negative" } else { "positive" }];
    tally.trial(real, |_, _| rng.random_ratio(1, 100), by_sign);
    let nan = |w: f32| Vec::from_iter(w.is_nan().then_some("NaN"));
    tally.trial(real, |_, w| (1.0..2.0).contains(&w.abs()), nan);
    let variance = |name: &str, w: f32| name.ends_with("running_var") && w > 2.0;
    tally.trial(real, variance, |_| vec!["variance over 2"]);
    // Only a weight of exactly 1 or -1 flips to Inf, and it takes bf16's rounding to have many.
    let real = &mut Real::load("resnet50", Kind::BFloat16, zscore());
    tally.trial(real, |_, w| w.abs() == 1.0, |w| Vec::from_iter(w.is_infinite().then_some("Inf")));

    for (group, &(flips, undone)) in &tally.0 {
        let rate = 100.0 * undone as f64 / flips as f64;
        println!("{group}: {undone} of {flips} undone exactly ({rate:.3}%)");
    }
    for group in ["all", "negative", "positive", "NaN", "Inf", "variance over 2"] {
        let (flips, undone) = tally.0[group];
        assert!(flips >= 100 && undone * 1000 >= flips * 999, "{group}: {undone} of {flips}");
    }
}
