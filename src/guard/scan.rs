//! One device's scan from start to end: the tiers in order, giving up, and the report.

use std::ops::Range;

use crate::backend::{Backend, Findings, Lost};
use crate::config::{Config, OnFailure, Policy, Statistics};
use crate::error::{Cause, Result};
use crate::report::{Event, Report, Stats};
use crate::seal::Shard;
use crate::stats::Summary;

/// Which tiles a scan covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    /// Those whose turn it is under `scan_fraction`.
    Share,
    Whole,
}

/// What one device's scans remember from one to the next.
#[derive(Default)]
pub(super) struct Ledger {
    /// The tiles that scans had to leave damaged.
    pub given_up: Lost,
    /// The tiles of weights that tiers 2 and 3 last took on, whatever became of them.
    pub last_lost: Vec<usize>,
    /// The share that is scanned next.
    turn: usize,
    /// The last scan found damage. Faults come in bursts, so the next one covers every tile.
    alarmed: bool,
}

/// Into how many shares `scan_fraction` cuts a shard.
pub(super) fn shares(shard: &Shard, config: &Config) -> usize {
    // A fraction such as 1/49 must not round up to one share more.
    let shares = (1.0 / config.scan_fraction - 1e-9).ceil() as usize;
    shares.min(shard.backend.tiles())
}

impl Ledger {
    /// The tiles for a forward's scan.
    pub fn next_share(&mut self, shard: &Shard, config: &Config) -> Range<usize> {
        let (tiles, shares) = (shard.backend.tiles(), shares(shard, config));
        if self.alarmed {
            return 0..tiles;
        }
        let turn = self.turn;
        self.turn = (turn + 1) % shares;
        turn * tiles / shares..(turn + 1) * tiles / shares
    }
}

/// What was found. Damage that remains is in the report.
pub(super) struct Outcome {
    pub report: Report,
    /// Why that damage is an error, if it is.
    pub failure: Option<Cause>,
}

impl Outcome {
    pub const CLEAN: Self = Self { report: Report::CLEAN, failure: None };

    pub fn absorb(&mut self, other: Self) {
        self.report.absorb(other.report);
        self.failure = other.failure.or(self.failure);
    }
}

/// Scans one device, and waits for the result.
pub(super) fn scan(
    shard: &mut Shard,
    ledger: &mut Ledger,
    config: &Config,
    extent: Extent,
    repair: bool,
    stats: &mut Stats,
) -> Result<Outcome> {
    let all = 0..shard.backend.tiles();
    let tiles =
        if extent == Extent::Share { ledger.next_share(shard, config) } else { all.clone() };
    let live = match config.statistics {
        Statistics::Sealed => None,
        Statistics::Live => Some(refresh_bounds(shard, config.threshold)?),
    };
    let find = |backend: &mut dyn Backend, given_up: &Lost, findings: &mut Findings| {
        backend.scan(tiles.clone(), repair, given_up, findings)?;
        if tiles != all && !findings.is_clean() {
            backend.scan(all, repair, given_up, findings)?;
        }
        Ok(())
    };
    conclude(shard, ledger, config, repair, live.as_deref(), stats, find)
}

/// Takes what `find` finds through the last tiers, if `repair` is set, and into a report.
pub(super) fn conclude(
    shard: &mut Shard,
    ledger: &mut Ledger,
    config: &Config,
    repair: bool,
    live: Option<&[Option<Summary>]>,
    stats: &mut Stats,
    find: impl FnOnce(&mut dyn Backend, &Lost, &mut Findings) -> Result<()>,
) -> Result<Outcome> {
    let mut findings = Findings::default();
    let found = find(&mut *shard.backend, &ledger.given_up, &mut findings).and_then(|()| {
        if repair && findings.lost != ledger.given_up {
            let lost = findings.lost.range(..shard.layout.tiles);
            ledger.last_lost = lost.map(|(&tile, _)| tile).collect();
            last_tiers(shard, &mut ledger.given_up, config, &mut findings, stats)?;
        }
        let queue = shard.backend.queue().filter(|_| repair);
        queue.map_or(Ok(()), |queue| queue.give_up(&ledger.given_up))
    });
    // Writes are counted even if the scan failed after making them.
    stats.repaired += findings.repaired;
    if config.policy == Policy::ZScore {
        stats.approximate += findings.approximate;
    }
    if repair {
        ledger.alarmed = found.is_err() || !findings.is_clean();
    }
    found?;
    if findings.is_clean() {
        return Ok(Outcome::CLEAN);
    }

    let Outcome { report: left, failure } = standing(shard, &findings.lost, config);
    let report = Report {
        clean: false,
        repaired: findings.repaired,
        approximate: match config.policy {
            Policy::ZScore => findings.approximate,
            Policy::Exact if repair => left.approximate,
            Policy::Exact => 0,
        },
        check_data: findings.check_data,
        events: events(shard, &findings, live),
        damaged: left.damaged,
        ..Report::CLEAN
    };
    Ok(Outcome { report, failure: failure.filter(|_| repair) })
}

/// The outcome for tiles that stay lost.
fn standing(shard: &Shard, lost: &Lost, config: &Config) -> Outcome {
    let layout = &shard.layout;
    let tiles = || lost.range(..layout.tiles).map(|(&tile, _)| tile);
    let failure = if tiles().next().is_none() {
        return Outcome::CLEAN;
    } else if tiles().any(|tile| !layout.tile(tile).0.writable) {
        Some(Cause::ReadOnly)
    } else {
        (config.on_failure == OnFailure::Error).then_some(Cause::BeyondRepair)
    };
    let approximate = tiles().map(|tile| elements(shard, tile)).sum();
    let damaged = layout.damage(tiles());
    Outcome { report: Report { clean: false, approximate, damaged, ..Report::CLEAN }, failure }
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
                recurring: false,
            }
        })
        .collect()
}
