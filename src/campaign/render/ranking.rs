//! The tensors, layers and bits in which a fault is likeliest to change an answer silently.

use std::collections::BTreeMap;

use super::findings::Finding;
use super::summary::share;
use super::sweeps::words;
use crate::campaign::Estimate;
use crate::campaign::record::{ActivationSite, Outcome, Record};
use crate::campaign::store::Results;
use crate::campaign::sweep::{strikes_activations, strikes_weights};

const SHOWN: usize = 10;

/// By name: how many observations were silent, and how many there were.
#[derive(Default)]
struct Counts(BTreeMap<String, (u64, u64)>);

impl Counts {
    fn add(&mut self, name: &str, silent: u64, all: u64) {
        let counts = self.0.entry(name.into()).or_default();
        *counts = (counts.0 + silent, counts.1 + all);
    }

    /// Faults that were aimed at each part in turn give all parts the same number of trials, which
    /// single flips that fell at random do not. Mixing the two would compare unlike faults.
    fn or(self, at_random: Self) -> Self {
        if self.0.len() > 1 { self } else { at_random }
    }
}

/// For the unguarded model, or else for the first policy that let a fault by.
pub(super) fn rankings(results: &Results) -> Vec<Finding> {
    let policies = &results.manifest.plan.policies;
    let has_failed = |policy: &&String| {
        results.records().any(|r| r.policy == **policy && r.outcome == Outcome::Silent)
    };
    let mut candidates = policies.iter().filter(|name| *name == "off").chain(policies);
    let Some(policy) = candidates.find(has_failed) else { return Vec::new() };
    let records = || results.records().filter(|record| record.policy == *policy);

    let [tensors, weight_bits] = of_weights(records().filter(|r| !strikes_activations(&r.fault)));
    let [outputs, output_bits] =
        of_activations(results, records().filter(|r| !strikes_weights(&r.fault)));
    let mut layers = Counts::default();
    tensors.0.iter().for_each(|(name, &(silent, all))| layers.add(layer_of(name), silent, all));
    if layers.0.len() == tensors.0.len() {
        layers.0.clear();
    }
    let rank = |(what, column, unit, counts): (&str, _, _, Counts)| {
        let confidence = results.manifest.plan.confidence;
        let failed = counts.0.iter().filter(|(_, (silent, _))| *silent > 0);
        let mut rows: Vec<_> = failed
            .map(|(name, &(silent, all))| {
                let rate = Estimate::rate(silent as f64 / all as f64, all as f64, confidence);
                (rate, vec![name.clone(), format!("{silent} of {all}"), share(&rate)])
            })
            .collect();
        // By the interval's lower end, so that one unlucky trial does not lead the list.
        rows.sort_by(|a, b| b.0.low.total_cmp(&a.0.low));
        let title = format!(
            "The most vulnerable {what} under `{policy}` ({} struck, {} with silent errors)",
            counts.0.len(),
            rows.len()
        );
        let rows: Vec<_> = rows.into_iter().take(SHOWN).map(|(_, row)| row).collect();
        let is_ranking = !rows.is_empty() && counts.0.len() > 1;
        is_ranking.then(|| Finding { title, header: vec![column, unit, "share"], rows })
    };
    let all = [
        ("tensors", "tensor", "silent trials", tensors),
        ("layers, by their weights,", "layer", "silent trials", layers),
        ("bits of the weights", "bit", "silent trials", weight_bits),
        ("layers, by their outputs,", "layer", "changed answers", outputs),
        ("bits of the activations", "bit", "changed answers", output_bits),
    ];
    all.into_iter().filter_map(rank).collect()
}

/// The value of `key` in a fault, if that names one thing.
fn aim<'a>(fault: &'a str, key: &str) -> Option<&'a str> {
    let (_, value) = words(fault).find(|(word, _)| *word == key)?;
    let is_one =
        if key == "bits" { value.parse::<u8>().is_ok() } else { !value.contains(['*', '?', '|']) };
    is_one.then_some(value)
}

/// Bit 7 of an int8 weight has nothing in common with bit 7 of its scale.
fn bit_name(bit: u8, dtype: Option<&str>) -> String {
    dtype.map_or(bit.to_string(), |dtype| format!("{bit} of {dtype}"))
}

fn of_weights<'a>(records: impl Iterator<Item = &'a Record>) -> [Counts; 2] {
    let [mut aimed_tensors, mut aimed_bits, mut tensors, mut bits] = <[Counts; 4]>::default();
    for record in records.filter(|record| record.flips > 0) {
        let silent = u64::from(record.outcome == Outcome::Silent);
        aim(&record.fault, "tensors").inspect(|name| aimed_tensors.add(name, silent, 1));
        if let Some(site) = &record.site {
            tensors.add(&site.tensor, silent, 1);
            bits.add(&bit_name(site.bit, site.dtype.as_deref()), silent, 1);
        } else {
            aim(&record.fault, "bits").inspect(|bit| aimed_bits.add(bit, silent, 1));
        }
    }
    [aimed_tensors.or(tensors), aimed_bits.or(bits)]
}

fn of_activations<'a>(results: &Results, records: impl Iterator<Item = &'a Record>) -> [Counts; 2] {
    let [mut aimed_layers, mut aimed_bits, mut layers, mut bits] = <[Counts; 4]>::default();
    let (names, inputs) = (results.manifest.activation_layers(), results.manifest.workload.inputs);
    let coverage = results.manifest.coverage.as_ref().and_then(|all| all.activations.as_ref());
    let mixed = coverage.filter(|coverage| coverage.dtypes.len() > 1);
    for record in records.filter(|record| record.activation_flips > 0) {
        aim(&record.fault, "layers").inspect(|name| aimed_layers.add(name, record.changed, inputs));
        if record.activation_sites.is_empty() {
            aim(&record.fault, "bits").inspect(|bit| aimed_bits.add(bit, record.changed, inputs));
        }
        for &ActivationSite(layer, bit, changed) in &record.activation_sites {
            let dtype = mixed.and_then(|coverage| coverage.layer_dtypes.get(layer as usize));
            layers.add(&names[layer as usize], changed.into(), 1);
            bits.add(&bit_name(bit, dtype.map(String::as_str)), changed.into(), 1);
        }
    }
    [aimed_layers.or(layers), aimed_bits.or(bits)]
}

/// `fc` for `fc.bias`, and for the parts of a quantized weight such as `fc.weight.scale`.
fn layer_of(tensor: &str) -> &str {
    let parts = tensor.split_once(".weight.").or(tensor.rsplit_once('.'));
    parts.map_or(tensor, |(layer, _)| layer)
}
