//! One device's scan from start to end: the tiers in order, giving up, and the report.

use std::ops::Range;

use super::judge;
use super::shard::Shard;
use super::state::Books;
use crate::backend::{Backend, Findings, Lost, ranges};
use crate::config::{Config, OnFailure, OnUpdate, Policy, Statistics};
use crate::device::Device;
use crate::error::{Cause, IntegrityError, Result};
use crate::report::{Event, Report};
use crate::stats::Summary;

/// Lost tiles that keep changing, as when another process repairs the same memory, are tried this
/// many times more, if they are few enough for the parity.
const RETRIES: usize = 8;
const FEW: usize = 256;

/// Which tiles a scan covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Those whose turn it is under `scan_fraction`.
    Share,
    Whole,
}

/// What becomes of the changes that a scan finds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Nothing is written.
    Look,
    /// They are repaired, and put back if a GPU has repaired what turns out to be an update.
    Repair,
    /// They are known to be faults.
    Judged,
}

/// What one device's scans remember from one to the next.
#[derive(Default)]
pub(super) struct Ledger {
    /// The tiles that scans had to leave damaged.
    pub given_up: Lost,
    /// The tiles of weights that the last tiers last took on, whatever became of them.
    pub last_lost: Vec<usize>,
    /// The share that is scanned next.
    turn: usize,
    /// The last scan found damage. Faults come in bursts, so the next one covers every tile.
    pub alarmed: bool,
    /// A GPU holds changes that may be an update, so it must look before it repairs.
    pub wary: bool,
}

/// Into how many shares `scan_fraction` cuts a shard.
pub(super) fn shares(shard: &Shard, config: &Config) -> usize {
    // A fraction such as 1/49 must not round up to one share more.
    let shares = (1.0 / config.scan_fraction - 1e-9).ceil() as usize;
    shares.min(shard.backend.tiles())
}

impl Ledger {
    /// The tiles for a scan.
    pub fn next(&mut self, extent: Extent, shard: &Shard, config: &Config) -> Range<usize> {
        let (tiles, shares) = (shard.backend.tiles(), shares(shard, config));
        if self.alarmed || extent == Extent::Whole {
            return 0..tiles;
        }
        let turn = self.turn;
        self.turn = (turn + 1) % shares;
        turn * tiles / shares..(turn + 1) * tiles / shares
    }

    pub fn lost_weights(&self, shard: &Shard) -> impl Iterator<Item = usize> + Clone {
        self.given_up.range(..shard.layout.tiles).map(|(&tile, _)| tile)
    }
}

/// What was found. Damage that remains is in the report.
pub(super) struct Outcome {
    pub report: Report,
    /// Why that damage is an error, if it is.
    pub failure: Option<Cause>,
    /// Why the backup has not mended it.
    backup: Option<String>,
}

impl Outcome {
    pub const CLEAN: Self = Self { report: Report::CLEAN, failure: None, backup: None };

    pub fn absorb(&mut self, other: Self) {
        self.report.absorb(other.report);
        self.failure = match self.failure {
            None | Some(Cause::Overtaken) => other.failure.or(self.failure),
            worse => worse,
        };
        self.backup = other.backup.or(self.backup.take());
    }

    pub fn explain(&mut self, books: &Books) {
        if self.failure == Some(Cause::BeyondRepair) {
            self.backup = books.backup.as_ref().and_then(|backup| backup.problem.clone());
        }
    }

    pub fn verdict(self) -> Result<Report> {
        let Self { report, failure, backup } = self;
        match failure {
            None => Ok(report),
            Some(cause) => {
                Err(IntegrityError { backup, ..IntegrityError::new(cause, report.damaged) }.into())
            }
        }
    }
}

/// The first half of a scan.
pub(super) struct Look {
    /// The tiles that are not as sealed.
    pub dirty: Lost,
    /// The tiles given up earlier that this scan is not to touch.
    pub left_out: Lost,
    findings: Findings,
    live: Option<Vec<Option<Summary>>>,
}

/// All that the scan of one device works with.
pub(super) struct Desk<'a> {
    pub shard: &'a mut Shard,
    pub ledger: &'a mut Ledger,
    pub books: &'a mut Books,
    pub config: &'a Config,
}

impl Desk<'_> {
    fn live(&mut self) -> Result<Option<Vec<Option<Summary>>>> {
        match self.config.statistics {
            Statistics::Sealed => Ok(None),
            Statistics::Live => refresh_bounds(self.shard, self.config.threshold).map(Some),
        }
    }

    /// Scans in one step, and waits for the result.
    pub fn scan(&mut self, extent: Extent, mode: Mode) -> Result<Outcome> {
        let all = 0..self.shard.backend.tiles();
        let (tiles, live) = (self.ledger.next(extent, self.shard, self.config), self.live()?);
        let find = |backend: &mut dyn Backend, given_up: &Lost, findings: &mut Findings| {
            backend.scan(tiles.clone(), mode != Mode::Look, given_up, findings)?;
            if tiles != all && !findings.is_clean() {
                backend.scan(all, mode != Mode::Look, given_up, findings)?;
            }
            Ok(())
        };
        self.conclude(mode, live.as_deref(), find)
    }

    /// Finds the dirty tiles, and writes no weight.
    pub fn look(&mut self, extent: Extent) -> Result<Look> {
        let all = 0..self.shard.backend.tiles();
        let (tiles, live) = (self.ledger.next(extent, self.shard, self.config), self.live()?);
        let mut findings = Findings::default();
        let mut dirty = self.shard.backend.find(tiles.clone(), true, &mut findings)?;
        if tiles != all && !(dirty.is_empty() && findings.is_clean()) {
            dirty = self.shard.backend.find(all, true, &mut findings)?;
        }
        self.ledger.alarmed |= !dirty.is_empty();
        Ok(Look { dirty, left_out: Lost::new(), findings, live })
    }

    /// Repairs the tiles of a look, and no others.
    pub fn mend(&mut self, look: Look) -> Result<Outcome> {
        let Look { mut dirty, mut left_out, findings: seen, live } = look;
        self.ledger.given_up.retain(|tile, _| !left_out.contains_key(tile));
        let is_host = self.shard.layout.device == Device::Cpu;
        let find = |backend: &mut dyn Backend, given_up: &Lost, findings: &mut Findings| {
            if !is_host {
                // A GPU keeps its own list of lost tiles, which only a whole scan brings up to date.
                return backend.scan(0..backend.tiles(), true, given_up, findings);
            }
            *findings = seen;
            dirty.extend(given_up);
            backend.mend(&dirty, true, given_up, findings)
        };
        let outcome = self.conclude(Mode::Judged, live.as_deref(), find);
        self.ledger.given_up.append(&mut left_out);
        self.ledger.wary = false;
        outcome
    }

    /// Takes what `find` finds through the last tiers, if `mode` allows, and into a report.
    pub fn conclude(
        &mut self,
        mode: Mode,
        live: Option<&[Option<Summary>]>,
        find: impl FnOnce(&mut dyn Backend, &Lost, &mut Findings) -> Result<()>,
    ) -> Result<Outcome> {
        let (config, repair, mut findings) = (self.config, mode != Mode::Look, Findings::default());
        let found = find(&mut *self.shard.backend, &self.ledger.given_up, &mut findings);
        let judges = config.sees_updates && config.on_update != OnUpdate::Repair;
        if found.is_ok()
            && mode == Mode::Repair
            && judges
            && judge::overrule(self.shard, &mut findings, &self.ledger.given_up, config)?
        {
            (self.ledger.wary, self.ledger.alarmed) = (true, true);
            return Ok(Outcome { failure: Some(Cause::Overtaken), ..Outcome::CLEAN });
        }
        let found = found.and_then(|()| if repair { self.settle(&mut findings) } else { Ok(()) });
        // Writes are counted even if the scan failed after making them.
        self.books.stats.repaired += findings.repaired;
        if config.policy == Policy::ZScore {
            self.books.stats.approximate += findings.approximate;
            self.books.has_guessed |= findings.approximate > 0;
        }
        if repair {
            self.ledger.alarmed = found.is_err() || !findings.is_clean();
            self.ledger.wary &= judges;
            self.books.cells.watch(self.shard, &findings, config);
        }
        found?;
        if findings.is_clean() {
            return Ok(Outcome::CLEAN);
        }

        let lost = findings.lost.range(..self.shard.layout.tiles).map(|(&tile, _)| tile);
        let Outcome { report: left, failure, .. } = standing(self.shard, lost, config);
        let report = Report {
            clean: false,
            repaired: findings.repaired,
            approximate: match config.policy {
                Policy::ZScore => findings.approximate,
                Policy::Exact if repair => left.approximate,
                Policy::Exact => 0,
            },
            check_data: findings.check_data,
            events: events(self.shard, &findings, live),
            damaged: left.damaged,
            ..Report::CLEAN
        };
        let mut outcome = Outcome { report, failure: failure.filter(|_| repair), backup: None };
        outcome.explain(self.books);
        Ok(outcome)
    }

    /// Deals with the lost tiles, unless they are the very ones given up before.
    fn settle(&mut self, findings: &mut Findings) -> Result<()> {
        let retry = || self.books.backup.as_ref().is_some_and(|backup| backup.is_worth_a_retry());
        if findings.lost != self.ledger.given_up || !findings.lost.is_empty() && retry() {
            let lost = findings.lost.range(..self.shard.layout.tiles);
            self.ledger.last_lost = lost.map(|(&tile, _)| tile).collect();
            if self.config.policy == Policy::Exact && !findings.lost.is_empty() {
                self.rebuild(findings)?;
            }
            self.give_up(findings)?;
        }
        let queue = self.shard.backend.queue();
        queue.map_or(Ok(()), |queue| queue.give_up(&self.ledger.given_up))
    }

    /// The parity, then the backup.
    fn rebuild(&mut self, findings: &mut Findings) -> Result<()> {
        let backend = &mut self.shard.backend;
        backend.rebuild(findings)?;
        for _ in 0..if self.shard.layout.device == Device::Cpu { RETRIES } else { 0 } {
            if !(1..=FEW).contains(&findings.lost.len()) {
                break;
            }
            // Another process may have finished a repair, or been in the middle of one.
            let mut now = Lost::new();
            for tiles in ranges(findings.lost.keys().copied()) {
                now.append(&mut backend.find(tiles, false, &mut Findings::default())?);
            }
            if now == findings.lost {
                break;
            }
            findings.lost.clear();
            backend.mend(&now, true, &Lost::new(), findings)?;
            backend.rebuild(findings)?;
        }
        if let Some(backup) = &mut self.books.backup
            && backup.heal(self.shard, findings, self.config)?
            && !findings.lost.is_empty()
        {
            self.shard.backend.rebuild(findings)?;
        }
        Ok(())
    }

    /// Counts the tiles that stay lost, and applies the exponent repair if that is wanted.
    fn give_up(&mut self, findings: &mut Findings) -> Result<()> {
        let Self { shard, ledger, books, config } = self;
        let fresh: Vec<usize> = (findings.lost.range(..shard.layout.tiles))
            .filter(|&(tile, digest)| ledger.given_up.get(tile) != Some(digest))
            .map(|(&tile, _)| tile)
            .collect();
        books.stats.unrecoverable += fresh.len() as u64;
        let wanted = config.policy == Policy::Exact && config.on_failure == OnFailure::Approximate;
        if wanted && !fresh.is_empty() {
            let bounds = shard.bounds(config.threshold)?;
            for tile in fresh {
                let span = shard.layout.tile(tile).0;
                if span.writable {
                    books.stats.approximate += elements(shard, tile);
                    if let Some(bounds) = &bounds[span.group] {
                        shard.backend.approximate(tile, bounds, findings)?;
                    }
                }
            }
        }
        ledger.given_up.clone_from(&findings.lost);
        Ok(())
    }
}

/// The outcome for tiles of weights that stay damaged.
pub(super) fn standing(
    shard: &Shard,
    tiles: impl Iterator<Item = usize> + Clone,
    config: &Config,
) -> Outcome {
    let layout = &shard.layout;
    let failure = if tiles.clone().next().is_none() {
        return Outcome::CLEAN;
    } else if tiles.clone().any(|tile| !layout.tile(tile).0.writable) {
        Some(Cause::ReadOnly)
    } else {
        (config.on_failure == OnFailure::Error).then_some(Cause::BeyondRepair)
    };
    let approximate = tiles.clone().map(|tile| elements(shard, tile)).sum();
    let report =
        Report { clean: false, approximate, damaged: layout.damage(tiles), ..Report::CLEAN };
    Outcome { report, failure, backup: None }
}

/// Makes the bounds those of the weights as they are now, and returns the statistics behind them.
fn refresh_bounds(shard: &mut Shard, threshold: f64) -> Result<Vec<Option<Summary>>> {
    let summaries = shard.backend.summarise(&Vec::from_iter(0..shard.layout.groups.len()))?;
    let bounds: Vec<_> = (shard.bounds(threshold)?.iter().zip(&summaries))
        .map(|(sealed, now)| Some(sealed.as_ref()?.live(now.as_ref()?, threshold)))
        .collect();
    shard.backend.set_bounds(&bounds)?;
    Ok(summaries)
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
