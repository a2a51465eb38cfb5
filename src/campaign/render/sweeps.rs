//! Faults that differ only in their size, gathered so that they can be read from small to large.

use std::collections::BTreeMap;

use crate::campaign::Tally;
use crate::campaign::fault::parse::bytes;

/// The words of a fault that give its size, with their names on an axis.
const AXES: [(&str, &str); 7] = [
    ("ber", "bit error rate"),
    ("flips", "flips"),
    ("worst", "largest weights struck"),
    ("burst", "bytes of noise"),
    ("wipe", "bytes of zeros"),
    ("pages", "scattered pages"),
    ("activations", "flips in activations, for each input"),
];
/// A sweep over tensors and rates together would otherwise make hundreds of plots.
const MAX_SWEEPS: usize = 12;

pub(super) struct Sweep<'a> {
    /// What the size measures.
    pub axis: &'static str,
    /// The rest of the fault, each word after a comma.
    pub qualifiers: String,
    /// From the smallest fault to the largest.
    pub points: Vec<Point<'a>>,
}

pub(super) struct Point<'a> {
    pub size: f64,
    /// As the fault spells it.
    pub text: &'a str,
    pub tally: &'a Tally,
}

/// The words of a fault, each with its value.
pub(super) fn words(fault: &str) -> impl Iterator<Item = (&str, &str)> {
    fault.split(',').filter_map(|part| part.split_once('='))
}

pub(super) fn of(tallies: &[Tally]) -> Vec<Sweep<'_>> {
    let mut sweeps = BTreeMap::<_, Vec<_>>::new();
    for tally in tallies {
        for (key, text) in words(&tally.fault) {
            let Some(axis) = AXES.iter().position(|axis| axis.0 == key) else { continue };
            let size = text.parse().ok().or_else(|| bytes(text).map(|bytes| bytes as f64));
            let Some(size) = size.filter(|&size| size > 0.0 && size < f64::MAX) else { continue };
            let others = words(&tally.fault).filter(|(other, _)| *other != key);
            let qualifiers: String =
                others.map(|(key, value)| format!(", {key}={value}")).collect();
            sweeps.entry((axis, qualifiers)).or_default().push(Point { size, text, tally });
        }
    }
    sweeps.retain(|(axis, _), all| *axis == 0 || all.iter().any(|point| point.size != all[0].size));
    let sweep = |((axis, qualifiers), mut points): ((usize, String), Vec<_>)| {
        points.sort_by(|a: &Point, b: &Point| a.size.total_cmp(&b.size));
        Sweep { axis: AXES[axis].1, qualifiers, points }
    };
    sweeps.into_iter().take(MAX_SWEEPS).map(sweep).collect()
}
