//! Takes in an update, and nothing else: only the tiles that it changed are sealed anew. All others
//! keep their check data, so a fault that has struck meanwhile is still a fault afterwards.

use std::collections::{BTreeMap, BTreeSet};

use super::Guard;
use super::backup::Changed;
use super::damage::{Damaged, Fate, Taint, Written};
use super::judge;
use super::layout::Seal;
use super::sample::{self, Pattern};
use super::shard::Shard;
use super::state::State;
use crate::backend::{Change, Lost, memory};
use crate::config::{Config, OnFailure, Policy};
use crate::device::{Device, Stream};
use crate::error::Result;
use crate::region::Region;

/// What is known of the writes to a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claim {
    /// There were none, so any change is a fault.
    Untouched,
    /// There may have been some, so a change is kept unless it can only be a fault.
    Possible,
    Written,
}

/// Why the weights are sealed anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// A forward has written to its model.
    OwnWrite,
    /// Tensors have left stuck memory.
    Relocation,
    Update,
    /// Most of the weights were written, so this may be the sealed checkpoint over again.
    Reload,
}

pub(crate) struct Adoption<'a> {
    pub regions: Vec<Region>,
    pub claim: &'a (dyn Fn(&str) -> Claim + Sync),
    /// Tensors that have been moved byte for byte.
    pub copied: &'a [String],
    pub occasion: Occasion,
    /// Where the writes were queued. On any other GPU, all work is waited for.
    pub streams: &'a [Stream],
}

/// What is to become of one shard's tiles.
#[derive(Default)]
struct Plan {
    /// Those that have check data, and are not as it says.
    dirty: Lost,
    fates: BTreeMap<usize, Fate>,
    accepted: BTreeSet<usize>,
    /// The groups to measure again.
    groups: BTreeSet<usize>,
    given_up: Lost,
}

impl Guard {
    /// Ends an update, declared or not. Returns true if it leaves changes for a scan to deal with.
    /// If it fails, scans fail until another succeeds.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub(crate) unsafe fn adopt(&self, adoption: Adoption<'_>) -> Result<bool> {
        let mut state = self.state();
        let mut report = state.suspend(&self.config)?;
        // SAFETY: passed on from the caller.
        let adopted = unsafe { state.adopt(adoption, &self.config) };
        self.announce(state, &mut report);
        adopted
    }
}

impl State {
    unsafe fn adopt(&mut self, adoption: Adoption<'_>, config: &Config) -> Result<bool> {
        let Adoption { regions, claim, copied, occasion, streams } = adoption;
        let is_checked = occasion == Occasion::Reload && self.seal_applies;
        let names: Vec<_> = regions.iter().filter(|_| is_checked).map(|r| r.name.clone()).collect();
        let copied = if is_checked { &names } else { copied };
        let old = self.seal.as_ref().filter(|_| self.tables_lost.is_none());
        // SAFETY: passed on from the caller.
        let mut seal = unsafe { Seal::open(regions.clone(), config, old, copied)? };
        let (none, mut plans) = (Damaged::default(), Vec::new());
        let damaged = self.suspended.as_ref().unwrap_or(&none);
        for shard in &mut seal.shards {
            memory::wait(shard.layout.device, streams)?;
            // SAFETY: passed on from the caller.
            plans.push(unsafe { survey(shard, damaged, &regions, claim, config)? });
        }
        let was_sound = old.is_some_and(|old| old.shards.iter().all(|s| s.tainted.is_empty()));
        let is_rot = is_checked && was_sound && is_rot(&mut seal.shards, &plans, config)?;

        let mut leaves_checkpoint = old.is_none();
        for (shard, plan) in seal.shards.iter_mut().zip(&mut plans) {
            let stuck = self.books.cells.failing().filter(|at| at.device == shard.layout.device);
            let stuck = stuck.map(|place| place.address).collect();
            plan.keep_damage(shard, !is_rot);
            if !is_rot {
                // A flip in a checkpoint is no experiment, whatever else is new in it.
                let most = if is_checked { Claim::Possible } else { Claim::Written };
                plan.choose(shard, &|name| claim(name).min(most), &stuck, config)?;
            }
            let mut changed = shard.layout.names(plan.groups.iter().copied()).into_iter();
            leaves_checkpoint |= changed.any(|name| !config.unsaved.contains(&name));
            plan.accepted.extend(shard.unsealed.iter().flat_map(|&g| shard.layout.tiles_of(g)));
            plan.groups.extend(&shard.unsealed);
        }
        let is_in_place = old.is_some_and(|old| {
            let layouts =
                |seal: &'_ Seal| seal.shards.iter().map(|s| s.layout.clone()).collect::<Vec<_>>();
            layouts(old).iter().map(|l| &l.regions).eq(layouts(&seal).iter().map(|l| &l.regions))
        });
        let mut unmoved =
            self.seal.iter_mut().filter(|_| is_in_place).flat_map(|old| &mut old.shards);
        for (shard, plan) in seal.shards.iter_mut().zip(&mut plans) {
            plan.dirty.retain(|tile, _| !plan.accepted.contains(tile));
            let old = unmoved.next().filter(|_| shard.layout.device == Device::Cpu);
            if let Some(old) = old.filter(|_| plan.groups.is_empty()) {
                // Its parity is still that of the right values.
                std::mem::swap(&mut shard.backend, &mut old.backend);
                shard.stale_parity = old.stale_parity;
            } else {
                shard.seal(&Vec::from_iter(plan.groups.clone()), plan.accepted.clone(), config)?;
                shard.stale_parity = config.policy == Policy::Exact && !plan.dirty.is_empty();
            }
        }

        self.books.cells.retain(|place| {
            let mut shards = seal.shards.iter().zip(&plans);
            let found = shards.find(|(shard, _)| shard.layout.device == place.device);
            found.is_some_and(|(Shard { layout, .. }, plan)| {
                let tile = layout.tile_holding(place.address);
                tile.is_some_and(|tile| {
                    !plan.groups.contains(&layout.tile(tile).0.group)
                        || plan.dirty.contains_key(&tile)
                })
            })
        });
        self.install(seal)?;
        let mut is_left = false;
        for (ledger, plan) in self.ledgers.iter_mut().zip(&mut plans) {
            ledger.wary = plan.dirty != plan.given_up;
            is_left |= ledger.wary;
            ledger.alarmed = !plan.dirty.is_empty();
            ledger.given_up = std::mem::take(&mut plan.given_up);
        }
        match occasion {
            Occasion::OwnWrite => {}
            Occasion::Relocation => self.books.stats.retired += 1,
            Occasion::Update | Occasion::Reload => self.updates += 1,
        }
        self.books.has_guessed &= occasion != Occasion::Reload;
        if leaves_checkpoint {
            self.leave_checkpoint(config);
        }
        let changed: Vec<_> = plans.into_iter().map(|plan| Vec::from_iter(plan.accepted)).collect();
        let is_own = occasion == Occasion::OwnWrite;
        self.back_up_or_log(config, Some(Changed { tiles: &changed, is_own }));
        Ok(is_left)
    }
}

fn claim_on(shard: &Shard, group: usize, claim: &dyn Fn(&str) -> Claim) -> Claim {
    shard.layout.regions_of(group).map(|r| claim(r.name())).max().unwrap_or(Claim::Untouched)
}

/// Finds what has changed in a new shard, and where the damage has gone.
///
/// # Safety
///
/// The regions are valid.
unsafe fn survey(
    shard: &mut Shard,
    damaged: &Damaged,
    regions: &[Region],
    claim: &dyn Fn(&str) -> Claim,
    config: &Config,
) -> Result<Plan> {
    let (layout, unsealed) = (shard.layout.clone(), shard.unsealed.clone());
    let inherited = || (0..layout.groups.len()).filter(|group| !unsealed.contains(group));
    let mut plan = Plan { dirty: shard.find_in(inherited())?, ..Plan::default() };
    if !damaged.is_empty() {
        let changed = judge::news(shard, &plan.dirty, &Lost::new());
        let written = Written {
            is_new: &|group| unsealed.contains(&group),
            has_changed: &|group| unsealed.contains(&group) || changed.contains_key(&group),
            is_recorded: &|name| claim(name) == Claim::Written,
            goes_on: config.on_failure == OnFailure::Approximate,
        };
        // SAFETY: passed on from the caller.
        plan.fates = unsafe { damaged.trace(&layout, regions, &written)? };
        plan.dirty = shard.find_in(inherited())?;
    }
    Ok(plan)
}

/// True if a reload has brought the sealed values back but for what a rotten file does to them.
fn is_rot(shards: &mut [Shard], plans: &[Plan], config: &Config) -> Result<bool> {
    let dirty: usize = plans.iter().map(|plan| plan.dirty.len()).sum();
    let all: usize = shards.iter().map(|shard| shard.layout.tiles).sum();
    let mut is_spoilt = false;
    for (shard, plan) in shards.iter_mut().zip(plans) {
        let news = judge::news(shard, &plan.dirty, &Lost::new());
        for (group, pattern) in judge::patterns(shard, &news, &Lost::new(), &[])? {
            match pattern {
                // Rot does not stop just where a tensor does.
                Pattern::Fill => is_spoilt |= !sample::is_constant(shard, group)?,
                Pattern::Sparse | Pattern::Noise => is_spoilt = true,
                Pattern::Partial | Pattern::Unclear | Pattern::Rewritten => return Ok(false),
            }
            // The sample may have missed a few rows that were trained again.
            let dtype = shard.layout.groups[group].dtype;
            for (tile, changes) in judge::differences(shard, &news[&group])? {
                if changes.is_none() && !sample::holds_rot(dtype, &shard.read(tile)?) {
                    return Ok(false);
                }
            }
        }
    }
    // Most tiles differ after pruning, too, but not by single bits.
    Ok(is_spoilt && (2 * dirty <= all || dirty <= 16 || config.policy == Policy::ZScore))
}

impl Plan {
    fn accept(&mut self, shard: &Shard, tile: usize) {
        if self.dirty.contains_key(&tile) {
            self.accepted.insert(tile);
            self.groups.insert(shard.layout.tile(tile).0.group);
        }
    }

    /// Deals with the tiles that were damaged, or that damage has reached.
    fn keep_damage(&mut self, shard: &mut Shard, trusts_replacements: bool) {
        for (tile, fate) in self.fates.clone() {
            let Fate::Damaged { taint, checkable, untouched } = fate else {
                if trusts_replacements {
                    self.accept(shard, tile);
                }
                continue;
            };
            let has_check_data =
                checkable && !shard.unsealed.contains(&shard.layout.tile(tile).0.group);
            match self.dirty.get(&tile) {
                // Its digest says that the right values are back.
                None if has_check_data => {}
                Some(&digest) if has_check_data && untouched => {
                    self.given_up.extend([(tile, digest)])
                }
                _ => {
                    shard.tainted.insert(tile, taint);
                    self.accept(shard, tile);
                }
            }
        }
    }

    /// Decides on all other changes. `stuck` holds the addresses of failing cells.
    fn choose(
        &mut self,
        shard: &mut Shard,
        claim: &dyn Fn(&str) -> Claim,
        stuck: &BTreeSet<usize>,
        config: &Config,
    ) -> Result<()> {
        let mut dirty = self.dirty.clone();
        dirty.retain(|tile, _| !self.fates.contains_key(tile));
        let mut news = judge::news(shard, &dirty, &Lost::new());
        news.retain(|&group, _| claim_on(shard, group, claim) != Claim::Untouched);
        if config.policy == Policy::ZScore {
            // Without digests, all that may have changed is taken as it is.
            let groups = (0..shard.layout.groups.len()).filter(|g| !shard.unsealed.contains(g));
            let groups: Vec<_> = groups.collect();
            for (&group, now) in groups.iter().zip(sample::take(shard, &groups, &[])?) {
                let has_changed = match claim_on(shard, group, claim) {
                    Claim::Untouched => false,
                    Claim::Possible => news.contains_key(&group) || now != shard.samples[group],
                    Claim::Written => true,
                };
                if has_changed {
                    self.groups.insert(group);
                    self.accepted.extend(news.get(&group).into_iter().flat_map(Lost::keys));
                }
            }
            return Ok(());
        }
        for (group, pattern) in judge::patterns(shard, &news, &self.given_up, &[])? {
            let is_new = matches!(pattern, Pattern::Rewritten | Pattern::Unclear);
            let claim = claim_on(shard, group, claim);
            for (tile, is_sound) in written_tiles(shard, &news[&group], claim, is_new, stuck)? {
                self.accept(shard, tile);
                shard.tainted.extend((!is_sound).then_some((tile, Taint::UNKNOWN)));
            }
        }
        Ok(())
    }
}

/// Those of one group's dirty tiles that a write has changed, each with whether it can be trusted.
/// `is_new` says that the whole group holds new values, which no code need be asked about.
fn written_tiles(
    shard: &mut Shard,
    dirty: &Lost,
    claim: Claim,
    is_new: bool,
    stuck: &BTreeSet<usize>,
) -> Result<Vec<(usize, bool)>> {
    let layout = shard.layout.clone();
    let is_stuck = |tile: usize| stuck.range(layout.tile(tile).1).next().is_some();
    let Some(group) = dirty.keys().next().filter(|_| !is_new).map(|&t| layout.tile(t).0.group)
    else {
        return Ok(dirty.keys().map(|&tile| (tile, !is_stuck(tile))).collect());
    };
    let (dtype, differences) = (layout.groups[group].dtype, judge::differences(shard, dirty)?);
    let has_only = |tile: &usize, test: &dyn Fn(&Change) -> bool| {
        differences[tile].as_ref().is_some_and(|changes| changes.iter().all(test))
    };
    let was_ordinary = shard
        .summary(group)
        .is_some_and(|(float, sealed)| sealed.nan == 0 && sample::largest(float, &sealed) < 1e20);
    let mut noisy = BTreeSet::new();
    for (&tile, _) in differences.iter().filter(|(_, changes)| was_ordinary && changes.is_none()) {
        noisy.extend(sample::holds_noise(dtype, &shard.read(tile)?).then_some(tile));
    }
    let is_gross = |tile: &usize| has_only(tile, &|c| sample::is_gross_flip(dtype, c.new, c.old));
    if claim == Claim::Possible && dirty.keys().all(|tile| is_gross(tile) || noisy.contains(tile)) {
        return Ok(Vec::new());
    }
    // A recorded write that does nothing but flip is somebody's experiment, and is kept.
    let is_experiment = dirty.keys().all(is_gross);
    let is_fault = |tile: &usize| {
        is_gross(tile) && !is_experiment
            || has_only(tile, &|c| stuck.contains(&shard.place(c).address))
    };
    let written = dirty.keys().filter(|tile| !is_fault(tile));
    Ok(written.map(|&tile| (tile, !is_stuck(tile) && !noisy.contains(&tile))).collect())
}
