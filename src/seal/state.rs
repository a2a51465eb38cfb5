//! All that a guard knows, which one lock keeps.

use std::collections::BTreeSet;
use std::time::{Instant, SystemTime};

use super::backup::{Backup, Changed};
use super::damage::Damaged;
use super::journal::Journal;
use super::layout::Seal;
use super::scan::{self, Desk, Extent, Ledger, Mode, Outcome};
use super::scrub::Cursor;
use super::stuck::Cells;
use crate::backend::{Backend, Findings, Lost, memory};
use crate::config::Config;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::log::Line;
use crate::report::{Report, Stats};
use crate::support::text::printable;

#[derive(Default)]
pub(super) struct State {
    /// `None` once detached.
    pub seal: Option<Seal>,
    /// During an update, the damage that went into it. The sealed regions may be gone, so nothing
    /// may touch them until the next seal.
    pub suspended: Option<Damaged>,
    /// The number of seals made, which tells a scan whether its own is still there.
    pub generation: u64,
    /// How many of them took in changes that were not a forward's own.
    pub updates: u64,
    /// The weights are still those of the checkpoint that [`Config::seal`] vouches for.
    pub seal_applies: bool,
    /// One for each shard of the seal.
    pub ledgers: Vec<Ledger>,
    /// The guard's own tables are destroyed, and no whole scan has succeeded since.
    pub tables_lost: Option<IntegrityError>,
    pub last_scan: Option<SystemTime>,
    pub books: Books,
    pub journal: Journal,
    pub scrubbed: Cursor,
}

/// What the scans of all devices share.
#[derive(Default)]
pub(super) struct Books {
    pub stats: Stats,
    /// What is to be logged once the lock is free.
    pub lines: Vec<Line>,
    pub cells: Cells,
    pub backup: Option<Backup>,
    /// Policy `zscore` has rewritten elements since they were sealed.
    pub has_guessed: bool,
}

pub(super) fn detached() -> Error {
    Error::Invalid("the guard is detached; make a new one".into())
}

impl State {
    /// The seal, if its regions may be touched.
    pub fn active(&self) -> Result<&Seal> {
        if self.suspended.is_some() {
            return Err(Error::Invalid(
                "the weights are being updated; finish updating(), or call reseal()".into(),
            ));
        }
        self.seal.as_ref().ok_or_else(detached)
    }

    /// Puts a seal in the place of the last, whose queues have been stopped.
    pub fn install(&mut self, mut seal: Seal) -> Result<()> {
        for old in self.seal.iter_mut().flat_map(|seal| &mut seal.shards) {
            let device = old.layout.device;
            let new = seal.shards.iter_mut().find(|new| new.layout.device == device);
            if let Some((new, old)) =
                new.and_then(|new| new.backend.queue().zip(old.backend.queue()))
                && !new.succeed(old)?
            {
                let text =
                    format!("weights on {device} have moved: capture your CUDA graphs again");
                self.books.lines.push(Line::new("graphs", text));
            }
        }
        let known: BTreeSet<_> = self.seal.iter().flat_map(Seal::suspects).collect();
        for (name, reason) in seal.suspects().into_iter().filter(|pair| !known.contains(pair)) {
            let text = format!("'{}' may be damaged already: it {reason}", printable(&name));
            self.books.lines.push(Line::new("suspect", text));
        }
        self.generation += 1;
        self.scrubbed = Cursor::default();
        self.journal.resealed();
        self.tables_lost = None;
        self.ledgers = seal.shards.iter().map(|_| Ledger::default()).collect();
        (self.seal, self.suspended) = (Some(seal), None);
        Ok(())
    }

    /// Brings the backup up to date. Without `changed`, all of the seal is new.
    pub fn back_up(&mut self, config: &Config, changed: Option<Changed<'_>>) -> Result<()> {
        let (Some(backup), Some(seal)) = (&mut self.books.backup, &self.seal) else {
            return Ok(());
        };
        backup.follow(&seal.shards, changed, config, &mut self.books.lines)
    }

    /// [`Self::back_up`] after a change that stands whether or not the backup can follow it.
    pub fn back_up_or_log(&mut self, config: &Config, changed: Option<Changed<'_>>) {
        if let Err(error) = self.back_up(config, changed) {
            self.books
                .lines
                .push(Line::new("no-backup", format!("the backup is unusable: {error}")));
        }
    }

    pub fn detection_delay(&self, config: &Config) -> u64 {
        let shards = self.seal.iter().filter(|_| !config.recheck).flat_map(|seal| &seal.shards);
        shards.map(|shard| scan::shares(shard, config) as u64).max().unwrap_or(1)
    }

    /// Grows whenever the weights are found changed, or are updated.
    pub fn disturbances(&self) -> u64 {
        self.books.stats.changes() + self.updates
    }

    /// Enters a report in the journal, and returns what is to be logged.
    pub fn note(&mut self, report: &mut Report) -> Vec<Line> {
        if report.clean {
            return Vec::new();
        }
        let lines = self.journal.note(report);
        let recurring = report.events.iter().filter(|event| event.recurring);
        self.books.stats.recurring += recurring.count() as u64;
        lines
    }

    /// The outcome for the tiles that were sealed with damage in them.
    pub fn taints(&self, config: &Config) -> Outcome {
        let mut outcome = Outcome::CLEAN;
        for shard in self.seal.iter().flat_map(|seal| &seal.shards) {
            outcome.absorb(scan::standing(shard, shard.tainted.keys().copied(), config));
        }
        outcome
    }

    /// A whole scan that writes nothing.
    pub fn inspect(&mut self, config: &Config) -> Result<Outcome> {
        self.active()?;
        let (start, mut outcome) = (Instant::now(), self.taints(config));
        outcome.report.approximate = 0;
        self.each_shard(config, |_, mut desk| {
            memory::wait(desk.shard.layout.device, &[])?;
            desk.scan(Extent::Whole, Mode::Look).map(|found| outcome.absorb(found))
        })?;
        self.tables_lost = None;
        self.books.stats.scans += 1;
        self.books.stats.time_scan(start.elapsed());
        self.last_scan = Some(SystemTime::now());
        Ok(outcome)
    }

    /// Stops the scans that run without the host, and reports what they had found. No region is
    /// touched, here or afterwards.
    pub fn stop_queues(&mut self, config: &Config) -> Result<Report> {
        let mut report = Report::CLEAN;
        self.each_shard(config, |_, mut desk| {
            let find = |backend: &mut dyn Backend, _: &Lost, findings: &mut Findings| {
                backend.queue().map_or(Ok(()), |queue| queue.suspend(findings))
            };
            match desk.conclude(Mode::Look, None, find) {
                Ok(outcome) => report.absorb(outcome.report),
                // These tables are on their way out.
                Err(Error::Integrity(_)) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
        Ok(report)
    }

    pub fn each_shard(
        &mut self,
        config: &Config,
        mut visit: impl FnMut(usize, Desk<'_>) -> Result<()>,
    ) -> Result<()> {
        let shards = self.seal.iter_mut().flat_map(|seal| &mut seal.shards);
        let visited = (shards.zip(&mut self.ledgers).enumerate()).try_for_each(
            |(number, (shard, ledger))| {
                visit(number, Desk { shard, ledger, books: &mut self.books, config })
            },
        );
        if let Err(Error::Integrity(error)) = &visited
            && error.cause == Cause::TablesLost
        {
            self.tables_lost = Some(error.clone());
        }
        visited
    }
}
