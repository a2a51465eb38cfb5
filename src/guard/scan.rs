//! One device's scan from start to end: the tiers in order, giving up, and the report.

use crate::backend::{Findings, Lost};
use crate::config::{Config, OnFailure, Policy, Statistics};
use crate::error::{Cause, Result};
use crate::report::{Event, Report, Stats};
use crate::seal::Shard;
use crate::stats::Summary;

/// Scans one device. `given_up` is its memory of the damage that earlier scans had to leave.
///
/// Damage that remains is in the report; the cause beside it says that it is an error.
pub(super) fn scan(
    shard: &mut Shard,
    given_up: &mut Lost,
    config: &Config,
    repair: bool,
    stats: &mut Stats,
) -> Result<(Report, Option<Cause>)> {
    let live = match config.statistics {
        Statistics::Sealed => None,
        Statistics::Live => Some(refresh_bounds(shard, config.threshold)?),
    };
    let mut findings = Findings::default();
    let outcome = shard.backend.scan(repair, given_up, &mut findings).and_then(|()| {
        if repair && findings.lost != *given_up {
            last_tiers(shard, given_up, config, &mut findings, stats)?;
        }
        Ok(())
    });
    // Writes are counted even if the scan failed after making them.
    stats.repaired += findings.repaired;
    if config.policy == Policy::ZScore {
        stats.approximate += findings.approximate;
    }
    outcome?;
    if findings.is_clean() {
        return Ok((Report::CLEAN, None));
    }

    let (left, cause) = standing(shard, &findings.lost, config);
    let report = Report {
        clean: false,
        repaired: findings.repaired,
        approximate: match config.policy {
            Policy::ZScore => findings.approximate,
            Policy::Exact if repair => left.approximate,
            Policy::Exact => 0,
        },
        check_data: findings.check_data,
        events: events(shard, &findings, live.as_deref()),
        damaged: left.damaged,
    };
    Ok((report, cause.filter(|_| repair)))
}

/// The report for tiles that stay lost, and the cause if that is an error.
pub(super) fn standing(shard: &Shard, lost: &Lost, config: &Config) -> (Report, Option<Cause>) {
    let layout = &shard.layout;
    let tiles = || lost.range(..layout.tiles).map(|(&tile, _)| tile);
    let cause = if tiles().next().is_none() {
        return (Report::CLEAN, None);
    } else if tiles().any(|tile| !layout.tile(tile).0.writable) {
        Some(Cause::ReadOnly)
    } else {
        (config.on_failure == OnFailure::Error).then_some(Cause::BeyondRepair)
    };
    let approximate = tiles().map(|tile| elements(shard, tile)).sum();
    (Report { clean: false, approximate, damaged: layout.damage(tiles()), ..Report::CLEAN }, cause)
}

/// Makes the bounds those of the weights as they are now, and returns the statistics behind them.
fn refresh_bounds(shard: &mut Shard, threshold: f64) -> Result<Vec<Option<Summary>>> {
    let summaries = shard.backend.summarise()?;
    let bounds: Vec<_> = (shard.bounds(threshold)?.iter().zip(&summaries))
        .map(|(sealed, now)| Some(sealed.as_ref()?.live(now.as_ref()?, threshold)))
        .collect();
    shard.backend.set_bounds(&bounds)?;
    Ok(summaries)
}

/// Tiers 2 and 3, for lost tiles that are not the very ones given up before.
fn last_tiers(
    shard: &mut Shard,
    given_up: &mut Lost,
    config: &Config,
    findings: &mut Findings,
    stats: &mut Stats,
) -> Result<()> {
    let exact = config.policy == Policy::Exact;
    if exact && !findings.lost.is_empty() {
        shard.backend.rebuild(findings)?;
    }
    let fresh: Vec<usize> = (findings.lost.range(..shard.layout.tiles))
        .filter(|&(tile, digest)| given_up.get(tile) != Some(digest))
        .map(|(&tile, _)| tile)
        .collect();
    stats.unrecoverable += fresh.len() as u64;
    if exact && config.on_failure == OnFailure::Approximate && !fresh.is_empty() {
        let bounds = shard.bounds(config.threshold)?;
        for tile in fresh {
            let span = shard.layout.tile(tile).0;
            if span.writable {
                stats.approximate += elements(shard, tile);
                if let Some(bounds) = &bounds[span.group] {
                    shard.backend.approximate(tile, bounds, findings)?;
                }
            }
        }
    }
    given_up.clone_from(&findings.lost);
    Ok(())
}

fn elements(shard: &Shard, tile: usize) -> u64 {
    let (span, addresses) = shard.layout.tile(tile);
    (addresses.len() / shard.layout.groups[span.group].dtype.size()) as u64
}

fn events(shard: &Shard, findings: &Findings, live: Option<&[Option<Summary>]>) -> Vec<Event> {
    (findings.changes.iter())
        .map(|change| {
            let (region, index) = shard.layout.element(change.span, change.offset);
            let group = shard.layout.spans[change.span].group;
            let z = shard.summary(group).map(|(float, sealed)| {
                live.and_then(|live| live[group]).unwrap_or(sealed).z(float, change.old)
            });
            let tensor = region.name.clone();
            Event {
                tensor,
                index,
                old_bits: change.old,
                new_bits: change.new,
                z,
                tier: change.tier,
            }
        })
        .collect()
}
