//! Chooses the plots that a campaign's results allow, and gathers their numbers.

use std::collections::BTreeMap;

use super::plot::{self, Series};
use super::summary;
use crate::campaign::store::Results;
use crate::campaign::trial::{Outcome, Site};
use crate::campaign::{Estimate, Tally};
use crate::error::Result;

pub(super) const HEAT_MAP: &str = "heat-map";
/// The words of a fault that can be the x axis.
const AXES: [(&str, &str); 6] = [
    ("ber", "bit error rate"),
    ("flips", "flips"),
    ("worst", "largest weights struck"),
    ("burst", "bytes of noise"),
    ("wipe", "bytes of zeros"),
    ("pages", "scattered pages"),
];
/// A sweep over tensors and rates together would otherwise make hundreds of plots.
const MAX_SWEEPS: usize = 12;

pub(super) struct Figure {
    /// For its file.
    pub name: &'static str,
    pub svg: String,
}

pub(super) fn draw(results: &Results) -> Result<Vec<Figure>> {
    let tallies = results.tallies();
    // Faults that differ only in their size make one sweep.
    let mut sweeps = BTreeMap::<_, Vec<_>>::new();
    for tally in &tallies {
        if let Some((axis, size, qualifiers)) = split(&tally.fault) {
            sweeps.entry((axis, qualifiers)).or_default().push((size, tally));
        }
    }
    sweeps.retain(|(axis, _), points| *axis == 0 || points.iter().any(|p| p.0 != points[0].0));

    let mut figures = Vec::new();
    for ((axis, qualifiers), mut points) in sweeps.into_iter().take(MAX_SWEEPS) {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let title = summary::name(results) + &qualifiers;
        let mut draw = |name, y_name, y: fn(&Tally) -> Option<Estimate>| {
            let line = |policy: &str| {
                let own = points.iter().filter(|(_, tally)| tally.policy == policy);
                own.filter_map(|&(size, tally)| Some((size, y(tally)?))).collect()
            };
            let policies = results.manifest.plan.policies.iter();
            let series: Vec<_> = policies.map(|name| Series { name, points: line(name) }).collect();
            let svg = plot::lines(&title, [AXES[axis].1, y_name], &series);
            svg.map(|svg| figures.push(Figure { name, svg }))
        };
        if results.manifest.workload.labelled > 0 {
            draw("accuracy", "accuracy; an error counts as wrong", |tally| tally.accuracy)?;
        }
        draw("silent", "answers changed silently", |tally| Some(tally.silent_per_image))?;
    }
    figures.extend(heat_maps(results)?);
    Ok(figures)
}

/// A fault's axis, its size, and the rest of it.
fn split(fault: &str) -> Option<(usize, f64, String)> {
    let (mut found, mut qualifiers) = (None, String::new());
    for (key, value) in fault.split(',').filter_map(|part| part.split_once('=')) {
        match AXES.iter().position(|axis| axis.0 == key) {
            Some(axis) => {
                let bytes = || crate::fault::parse::bytes(value).map(|bytes| bytes as f64);
                found = Some((axis, value.parse().ok().or_else(bytes)?));
            }
            None => qualifiers += &format!(", {key}={value}"),
        }
    }
    found
        .filter(|&(_, size)| size > 0.0 && size < f64::MAX)
        .map(|(axis, size)| (axis, size, qualifiers))
}

/// From the trials with exactly one flip: a map for the first policy, and for any that let one by.
fn heat_maps(results: &Results) -> Result<Vec<Figure>> {
    let (manifest, mut figures) = (&results.manifest, Vec::new());
    // A tensor stands where its layer does; a norm's, or any other, after all layers.
    let place = |tensor: &str| {
        let layers = &manifest.workload.layers;
        layers.iter().position(|layer| layer == tensor).unwrap_or(layers.len())
    };
    for policy in &manifest.plan.policies {
        let mut tensors = BTreeMap::<&str, BTreeMap<u8, (u32, u32)>>::new();
        for record in results.records().filter(|record| record.policy == *policy) {
            if let Some(Site { tensor, bit: bit @ ..64, .. }) = &record.site {
                let (silent, all) = tensors.entry(tensor).or_default().entry(*bit).or_default();
                *silent += u32::from(record.outcome == Outcome::Silent);
                *all += 1;
            }
        }
        let shares = |bits: BTreeMap<u8, (u32, u32)>| {
            bits.into_iter().map(|(bit, (silent, all))| (bit, f64::from(silent) / f64::from(all)))
        };
        let mut rows: Vec<(&str, Vec<_>)> =
            tensors.into_iter().map(|(tensor, bits)| (tensor, shares(bits).collect())).collect();
        rows.sort_by_cached_key(|(tensor, _)| place(tensor));
        let cells = || rows.iter().flat_map(|(_, cells)| cells);
        let bits = cells().map(|&(bit, _)| bit);
        if let Some((low, high)) = bits.clone().min().zip(bits.max())
            && (figures.is_empty() || cells().any(|&(_, share)| share > 0.0))
        {
            let title =
                format!("{}, {policy}: single flips that were silent", summary::name(results));
            figures.push(Figure {
                name: HEAT_MAP,
                svg: plot::heat_map(&title, low..high + 1, &rows)?,
            });
        }
    }
    Ok(figures)
}
