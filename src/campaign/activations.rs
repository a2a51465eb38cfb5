//! The fault `activations=N`: which bits of the layers' outputs flip, for each input.

use std::collections::{BTreeMap, BTreeSet};

use bitvec::order::Lsb0;
use bitvec::view::BitView;
use rand::SeedableRng;
use rand::seq::index::sample;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Deserializer, Serialize};

use crate::campaign::fault::Fault;
use crate::dtype::DType;
use crate::error::Result;

/// The policy that clamps each layer's output to its clean range.
pub(super) const CLAMP: &str = "clamp-activations";
/// Each flip of a trial is listed and applied by itself.
const MAX_FLIPS: usize = 1 << 22;

/// A workload that can change its layers' outputs while it answers.
pub trait Activations {
    /// Runs the clean model, and lists what its layers put out. It is called once, first of all.
    fn outputs(&mut self) -> Result<Outputs>;

    /// As [`Workload::evaluate`](super::Workload::evaluate), but with these flips, and with a
    /// verdict for each input. With `clamp`, each layer's output is held to its clean range, after
    /// any flip, and NaN becomes zero.
    fn evaluate_inputs(
        &mut self,
        damaged: &[&str],
        flips: &[Flip],
        clamp: bool,
    ) -> Result<Vec<Verdict>>;
}

/// What the layers of the clean model put out.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Outputs {
    /// All inputs in order, in groups for which the layers' outputs have the same sizes.
    pub groups: Vec<Group>,
    /// The layers whose outputs cannot be struck, each with the reason.
    pub left_out: BTreeMap<String, String>,
}

/// Consecutive inputs.
#[derive(Debug, Clone, Deserialize)]
pub struct Group {
    /// How many.
    pub inputs: usize,
    /// In the order of the forward.
    pub outputs: Vec<Output>,
}

/// One input's part of what one call of a layer returns.
#[derive(Debug, Clone, Deserialize)]
pub struct Output {
    /// The layer's name.
    pub layer: String,
    /// How many outputs the layer has made before, in this forward.
    pub call: usize,
    /// The type of the elements.
    #[serde(deserialize_with = "dtype_by_name")]
    pub dtype: DType,
    /// How many elements.
    pub count: usize,
}

fn dtype_by_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
    let name = String::deserialize(deserializer)?;
    let dtype = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
    dtype.ok_or_else(|| serde::de::Error::custom(format_args!("unknown dtype {name}")))
}

/// One bit to flip.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Flip {
    /// The input's number, counted over all batches.
    pub input: usize,
    /// As in [`Output`].
    pub layer: String,
    /// As in [`Output`].
    pub call: usize,
    /// The element of this input's part, flattened in row-major order.
    pub index: usize,
    /// 0 is the lowest.
    pub bit: u8,
}

/// What became of one input.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Verdict {
    /// The answer is not the clean one.
    pub changed: bool,
    /// The answer matches the label.
    pub correct: bool,
    /// Why this input's own flips left the model with no answer.
    pub error: Option<String>,
}

impl Outputs {
    /// Each layer once, in the order in which they first run.
    pub(super) fn layers(&self) -> Vec<(&str, DType)> {
        let mut seen = BTreeSet::new();
        let all = self.groups.iter().flat_map(|group| &group.outputs);
        all.filter(|o| seen.insert(&o.layer)).map(|o| (&*o.layer, o.dtype)).collect()
    }

    pub(super) fn inputs(&self) -> usize {
        self.groups.iter().map(|group| group.inputs).sum()
    }

    /// The mean, over the inputs, of the bytes of the outputs that `counts` accepts.
    pub(super) fn bytes_per_input(&self, counts: impl Fn(&Output) -> bool) -> u64 {
        let bytes = |group: &Group| {
            let outputs = group.outputs.iter().filter(|output| counts(output));
            group.inputs * outputs.map(|output| output.count * output.dtype.size()).sum::<usize>()
        };
        (self.groups.iter().map(bytes).sum::<usize>() / self.inputs().max(1)) as u64
    }
}

/// `activations=N` with its qualifiers.
#[derive(Debug, Clone)]
pub(super) struct ActivationFault {
    pub count: usize,
    /// Holds only `bits=`, and `layers=` in the place of `tensors=`.
    pub filter: Fault,
}

impl ActivationFault {
    /// The bits of this output's elements that may flip.
    pub fn mask(&self, layer: &str, dtype: DType) -> u64 {
        if self.filter.may_strike(layer) { self.filter.mask(dtype) } else { 0 }
    }

    /// The flips of one trial, by input. Each input has a random stream of its own, so they do not
    /// depend on how the inputs are batched.
    pub fn draw(&self, outputs: &Outputs, seed: u64) -> Result<Vec<Flip>, String> {
        if self.count.saturating_mul(outputs.inputs()) > MAX_FLIPS {
            return Err(format!("over all inputs, that is more than {MAX_FLIPS} flips a trial"));
        }
        let (mut flips, mut first_input) = (Vec::new(), 0);
        for group in &outputs.groups {
            // Each output that can be struck, with its mask and the number of its first site.
            let (mut targets, mut sites) = (Vec::new(), 0);
            for output in group.outputs.iter().filter(|output| output.count > 0) {
                if let mask @ 1.. = self.mask(&output.layer, output.dtype) {
                    targets.push((output, mask, sites));
                    sites += output.count * mask.count_ones() as usize;
                }
            }
            if sites < self.count.max(1) {
                return Err(self.too_few(outputs, first_input, sites));
            }
            for input in first_input..first_input + group.inputs {
                let mut rng = ChaCha8Rng::seed_from_u64(seed);
                // Stream 0 is that of the trial's fault in the weights.
                rng.set_stream(input as u64 + 1);
                let mut chosen = sample(&mut rng, sites, self.count).into_vec();
                chosen.sort_unstable();
                for site in chosen {
                    let (output, mask, first) =
                        targets[targets.partition_point(|target| target.2 <= site) - 1];
                    let (site, width) = (site - first, mask.count_ones() as usize);
                    let bit = mask.to_le_bytes().view_bits::<Lsb0>().iter_ones().nth(site % width);
                    let bit = bit.expect("the mask has that many bits") as u8;
                    let (layer, call) = (output.layer.clone(), output.call);
                    flips.push(Flip { input, layer, call, index: site / width, bit });
                }
            }
            first_input += group.inputs;
        }
        Ok(flips)
    }

    fn too_few(&self, outputs: &Outputs, input: usize, sites: usize) -> String {
        let layers = outputs.layers();
        if layers.iter().all(|(layer, _)| !self.filter.may_strike(layer)) {
            let mut left_out = outputs.left_out.iter();
            return match (left_out.find(|(name, _)| self.filter.may_strike(name)), &layers[..]) {
                (Some((name, reason)), _) => format!("{name} {reason}"),
                (None, []) => "the model has no layer whose output can be struck".into(),
                (None, layers) => format!(
                    "no layer matches; one is named {}, and NAME.* is all layers in a block",
                    layers[layers.len() / 2].0
                ),
            };
        }
        format!("for input {input}, the outputs of those layers have only {sites} such bits")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outputs(groups: &[usize]) -> Outputs {
        let output = |(layer, call, dtype, count): (&str, _, _, _)| Output {
            layer: layer.into(),
            call,
            dtype,
            count,
        };
        let all = [("a", 0, DType::F32, 3), ("b", 0, DType::U8, 4), ("a", 1, DType::F16, 2)];
        let group = |&inputs: &usize| Group { inputs, outputs: all.map(output).into() };
        Outputs { groups: groups.iter().map(group).collect(), ..Outputs::default() }
    }

    fn fault(count: usize, qualifiers: &str) -> ActivationFault {
        ActivationFault { count, filter: format!("flips=0,{qualifiers}").parse().unwrap() }
    }

    #[test]
    fn every_bit_of_every_output_is_equally_likely() {
        const SITES: usize = 3 * 32 + 4 * 8 + 2 * 16;
        let mut counts = BTreeMap::<_, f64>::new();
        for flip in fault(1, "").draw(&outputs(&[200 * SITES]), 7).unwrap() {
            *counts.entry((flip.layer, flip.call, flip.index, flip.bit)).or_default() += 1.0;
        }
        let chi_squared: f64 = counts.values().map(|count| (count - 200.0).powi(2) / 200.0).sum();
        // SciPy's chi2.ppf([0.001, 0.999], 159).
        assert!(counts.len() == SITES && (109.5..219.9).contains(&chi_squared), "{chi_squared}");
    }

    #[test]
    fn an_input_gets_distinct_flips_that_depend_on_the_seed_and_not_on_its_batch() {
        let fault = fault(5, "bits=sign,tensors=a");
        let flips = fault.draw(&outputs(&[2]), 1).unwrap();
        let sites: Vec<_> = flips.iter().map(|f| (f.input, f.call, f.index, f.bit)).collect();
        assert_eq!(
            sites[5..],
            [(1, 0, 0, 31), (1, 0, 1, 31), (1, 0, 2, 31), (1, 1, 0, 15), (1, 1, 1, 15)]
        );

        let draw = |groups: &[usize], seed| self::fault(2, "").draw(&outputs(groups), seed);
        assert_eq!(draw(&[7], 1), draw(&[3, 3, 1], 1));
        assert_ne!(draw(&[7], 1), draw(&[7], 2));
        assert!(
            self::fault(6, "bits=sign").draw(&outputs(&[1]), 1).unwrap_err().contains("only 5")
        );
    }
}
