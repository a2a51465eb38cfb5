//! Lets go of the regions for an update, and seals them afresh.

use std::collections::BTreeSet;

use super::damage::{Damaged, Taint};
use super::layout::Seal;
use super::pass::Request;
use super::sample::{self, Pattern};
use super::scan::{Desk, Extent};
use super::state::{State, detached};
use super::{Guard, judge};
use crate::backend::Lost;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::log::Line;
use crate::region::Region;
use crate::report::Report;

/// An update in progress. Hand it to [`Guard::finish_update`].
#[derive(Debug)]
#[must_use = "the guard stays suspended until `Guard::finish_update` or `Guard::reseal`"]
pub struct Update {
    damaged: Vec<String>,
}

impl Update {
    /// The tensors that could not be repaired before the update, and have not been replaced.
    pub fn damaged(&self) -> &[String] {
        &self.damaged
    }

    /// Declares that a tensor was given new values, rather than kept or converted.
    pub fn replaced(&mut self, tensor: &str) {
        self.damaged.retain(|name| name != tensor);
    }
}

impl Guard {
    /// Accepts `regions`, exactly as they are now, in place of those sealed so far. The old ones
    /// are not touched. If this fails, scans fail until a reseal succeeds.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub unsafe fn reseal(&self, regions: Vec<Region>) -> Result<()> {
        self.state().books.cells.clear();
        // SAFETY: passed on from the caller.
        unsafe { self.finish_update(Update { damaged: Vec::new() }, regions) }
    }

    /// Repairs what can be repaired, then lets go of the regions so that they can be changed,
    /// moved or freed. Scans fail until [`Self::finish_update`].
    pub fn updating(&self) -> Result<Update> {
        if !self.is_suspended() {
            match self.repair(&Request::now(Extent::Whole)) {
                Ok(_) | Err(Error::Integrity(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let mut state = self.state();
        let mut report = state.suspend(&self.config)?;
        let names = state.suspended.iter().flat_map(Damaged::names);
        let damaged = names.map(str::to_owned).collect::<BTreeSet<_>>().into_iter().collect();
        self.announce(state, &mut report);
        Ok(Update { damaged })
    }

    /// Seals `regions` after an update. Tensors that were damaged and not
    /// [replaced](Update::replaced) go on counting as damaged.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub unsafe fn finish_update(&self, update: Update, regions: Vec<Region>) -> Result<()> {
        let mut state = self.state();
        let mut report = state.suspend(&self.config)?;
        // SAFETY: passed on from the caller.
        let sealed = unsafe { state.seal_afresh(regions, &self.config, &update.damaged) };
        self.announce(state, &mut report);
        sealed
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.state().suspended.is_some()
    }

    /// Lets go of the regions without a scan. With `mark`, which needs them to be still there, the
    /// lost tiles get their marker. Returns whether any has one.
    pub(crate) fn suspend(&self, mark: bool) -> Result<bool> {
        let mut state = self.state();
        let is_first = state.suspended.is_none();
        let mut report = state.suspend(&self.config)?;
        // SAFETY: the regions were sealed until now, and the caller says that they are still there.
        let marked = if mark && is_first { unsafe { state.mark(&self.config) } } else { Ok(()) };
        let is_marked = state.suspended.as_ref().is_some_and(Damaged::is_marked);
        self.announce(state, &mut report);
        marked.map(|()| is_marked)
    }

    /// Counts the plain faults in the sealed memory of these tensors as lost. The tensors have left
    /// that memory unscanned, and may have taken the faults along.
    pub(crate) fn give_up_faults(&self, names: &[String]) -> Result<()> {
        let mut state = self.state();
        state.active()?;
        state.each_shard(&self.config, |_, Desk { shard, ledger, .. }| {
            let groups = shard.layout.groups_of(|name| names.iter().any(|named| named == name));
            let dirty = shard.find_in(groups.into_iter())?;
            let news = judge::news(shard, &dirty, &ledger.given_up);
            for (group, pattern) in judge::patterns(shard, &news, &ledger.given_up, &[])? {
                if pattern.has_new_weights() {
                    continue;
                }
                let dtype = shard.layout.groups[group].dtype;
                for (tile, changes) in judge::differences(shard, &news[&group])? {
                    let is_fault = match changes {
                        Some(all) => all.iter().any(|c| sample::is_gross_flip(dtype, c.new, c.old)),
                        None => sample::holds_noise(dtype, &shard.read(tile)?),
                    };
                    ledger.given_up.extend(is_fault.then(|| (tile, dirty[&tile])));
                }
            }
            Ok(())
        })
    }

    /// Takes the markers out again.
    ///
    /// # Safety
    ///
    /// The regions that were sealed are still valid.
    pub(crate) unsafe fn lift_markers(&self) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.state().suspended.as_mut().map_or(Ok(()), |damaged| unsafe { damaged.lift() })
    }
}

impl State {
    /// Notes the damage and stops all scans, unless that has been done.
    pub(super) fn suspend(&mut self, config: &Config) -> Result<Report> {
        let seal = self.seal.as_ref().ok_or_else(detached)?;
        if self.suspended.is_none() {
            let mut damaged = Damaged::default();
            for (shard, ledger) in seal.shards.iter().zip(&self.ledgers) {
                let is_its = |error: &crate::IntegrityError| {
                    error.damaged.iter().any(|damage| damage.tensor == shard.layout.regions[0].name)
                };
                let has_tables = !self.tables_lost.as_ref().is_some_and(is_its);
                damaged.note(shard, has_tables.then_some(&ledger.given_up), config)?;
            }
            self.suspended = Some(damaged);
        }
        self.stop_queues(config)
    }

    /// # Safety
    ///
    /// The regions that were sealed are still valid.
    unsafe fn mark(&mut self, config: &Config) -> Result<()> {
        let damaged = self.suspended.get_or_insert_default();
        let shards = self.seal.iter().filter(|_| config.sees_updates).flat_map(|seal| &seal.shards);
        for (shard, ledger) in shards.zip(&self.ledgers) {
            let (layout, none) = (&shard.layout, Lost::new());
            let lost = judge::news(shard, &ledger.given_up, &none);
            for (group, pattern) in judge::patterns(shard, &lost, &none, &[])? {
                for &span in
                    layout.groups[group].spans.iter().filter(|_| pattern == Pattern::Rewritten)
                {
                    damaged.doubt(layout.device, &layout.spans[span].addresses);
                }
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { damaged.mark() }
    }

    /// Says so, the first time that the weights are no longer those of the sealed checkpoint.
    pub(super) fn leave_checkpoint(&mut self, config: &Config) {
        if let Some(path) = config.seal.as_ref().filter(|_| self.seal_applies) {
            let why = "the weights have been updated, so this seal no longer applies to them";
            self.books.lines.push(Line::new("seal", Error::file(path, why).to_string()));
        }
        self.seal_applies = false;
    }

    /// # Safety
    ///
    /// As for [`Guard::new`].
    unsafe fn seal_afresh(
        &mut self,
        regions: Vec<Region>,
        config: &Config,
        damaged: &[String],
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        let mut seal = unsafe { Seal::new(regions, config)? };
        for shard in &mut seal.shards {
            let layout = &shard.layout;
            let groups = layout.groups_of(|name| damaged.iter().any(|damaged| damaged == name));
            // Nobody knows what a stuck cell should hold now.
            let stuck = self.books.cells.failing().filter(|place| place.device == layout.device);
            let stuck = stuck.filter_map(|place| layout.tile_holding(place.address));
            let tiles = groups.into_iter().flat_map(|group| layout.tiles_of(group)).chain(stuck);
            shard.tainted = tiles.map(|tile| (tile, Taint::UNKNOWN)).collect();
        }
        self.install(seal)?;
        self.updates += 1;
        self.books.cells.clear();
        self.books.has_guessed = false;
        self.leave_checkpoint(config);
        self.back_up_or_log(config, None);
        Ok(())
    }
}
