//! Chooses the plots that a campaign's results allow, and gathers their numbers.

use std::collections::BTreeMap;

use super::plot::{self, Palette, Series};
use super::{summary, sweeps};
use crate::campaign::record::{ActivationSite, Outcome, Site};
use crate::campaign::store::Results;
use crate::campaign::{Estimate, Tally};
use crate::error::Result;

pub(super) const HEAT_MAP: &str = "heat-map";
/// The rows of a heat map that fit a printed page.
const ROWS_A_PAGE: usize = 40;

pub(super) struct Figure {
    /// For its file.
    pub name: &'static str,
    pub svg: String,
    /// The same, in pieces that each fit a printed page.
    pub pieces: Vec<String>,
}

pub(super) fn draw(results: &Results, palette: &Palette) -> Result<Vec<Figure>> {
    let (tallies, mut figures) = (results.tallies(), Vec::new());
    for sweep in sweeps::of(&tallies) {
        let title = summary::name(results) + &sweep.qualifiers;
        let mut draw = |name, y_name, y: fn(&Tally) -> Option<Estimate>| {
            let line = |name: &str| {
                let own = sweep.points.iter().filter(|point| point.tally.policy == name);
                own.filter_map(|point| Some((point.size, y(point.tally)?))).collect()
            };
            let series: Vec<_> = (results.manifest.plan.policies.iter())
                .map(|name| Series { name, colour: palette.of(name), points: line(name) })
                .collect();
            let svg = plot::lines(&title, [sweep.axis, y_name], &series);
            svg.map(|svg| figures.push(Figure { name, pieces: vec![svg.clone()], svg }))
        };
        if results.manifest.workload.labelled > 0 {
            draw("accuracy", "accuracy; an error counts as wrong", |tally| tally.accuracy)?;
        }
        draw("silent", "answers changed silently", |tally| Some(tally.silent_per_image))?;
    }
    figures.extend(heat_maps(results, false)?);
    figures.extend(heat_maps(results, true)?);
    Ok(figures)
}

/// Each single flip under a policy: its tensor or layer, its bit, and whether it was silent.
fn single_flips<'a>(
    results: &'a Results,
    policy: &str,
    activations: bool,
) -> Vec<(&'a str, u8, bool)> {
    let (layers, mut flips) = (results.manifest.activation_layers(), Vec::new());
    for record in results.records().filter(|record| record.policy == policy) {
        if activations {
            let sites = record.activation_sites.iter();
            flips.extend(sites.map(|&ActivationSite(layer, bit, changed)| {
                (&*layers[layer as usize], bit, changed)
            }));
        } else if let Some(Site { tensor, bit: bit @ ..64, .. }) = &record.site {
            flips.push((tensor, *bit, record.outcome == Outcome::Silent));
        }
    }
    flips
}

/// A map for the first policy, and for any other that let a flip by and has a map of its own.
fn heat_maps(results: &Results, activations: bool) -> Result<Vec<Figure>> {
    let (manifest, mut figures, mut drawn) = (&results.manifest, Vec::new(), Vec::new());
    let (order, what) = match activations {
        true => (manifest.activation_layers(), "flips in activations"),
        false => (&manifest.workload.layers[..], "single flips"),
    };
    // A tensor stands where its layer does; a norm's, or any other, after all layers.
    let place = |name: &str| order.iter().position(|layer| layer == name).unwrap_or(order.len());
    for policy in &manifest.plan.policies {
        let mut counts = BTreeMap::<&str, BTreeMap<u8, (u32, u32)>>::new();
        for (name, bit, is_silent) in single_flips(results, policy, activations) {
            let (silent, all) = counts.entry(name).or_default().entry(bit).or_default();
            *silent += u32::from(is_silent);
            *all += 1;
        }
        let shares = |bits: BTreeMap<u8, (u32, u32)>| {
            bits.into_iter().map(|(bit, (silent, all))| (bit, f64::from(silent) / f64::from(all)))
        };
        let mut rows: Vec<(&str, Vec<_>)> =
            counts.into_iter().map(|(name, bits)| (name, shares(bits).collect())).collect();
        rows.sort_by_cached_key(|(name, _)| place(name));
        let cells = || rows.iter().flat_map(|(_, cells)| cells);
        let bits = cells().map(|&(bit, _)| bit);
        if let Some((low, high)) = bits.clone().min().zip(bits.max())
            && (figures.is_empty() || cells().any(|&(_, share)| share > 0.0))
            && !(activations && drawn.contains(&rows))
        {
            let title = format!("{}, {policy}: {what} that were silent", summary::name(results));
            let map = |rows| plot::heat_map(&title, low..high + 1, rows);
            let pieces = rows.chunks(ROWS_A_PAGE).map(map).collect::<Result<_>>()?;
            figures.push(Figure { name: HEAT_MAP, svg: map(&rows)?, pieces });
            drawn.push(rows);
        }
    }
    Ok(figures)
}
