//! The part of a seal that concerns one device: its check data, and what the host knows besides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::damage::Taint;
use super::sample::{self, Sample};
use crate::backend::memory::{self, Place};
use crate::backend::{self, Backend, Change, CheckData, Findings, Layout, Lost, ranges};
use crate::code::{Keys, mix};
use crate::config::{Config, Policy};
use crate::error::{Error, Result};
use crate::stats::{Bounds, Float, Summary};

/// Policy `zscore` has no digests. Tensors up to this size get a checksum instead, to tell whether
/// a recorded write changed them.
const CHECKSUM_BYTES: usize = 256 << 10;

pub(crate) struct Shard {
    pub layout: Arc<Layout>,
    pub backend: Box<dyn Backend>,
    /// One for each group of floats.
    summaries: Vec<Option<Summary>>,
    /// A hash of the bounds that `summaries` gave when they were fresh.
    bounds_hash: u64,
    /// One for each group, if the guard tells updates from faults.
    pub(super) samples: Vec<Sample>,
    checksums: BTreeMap<usize, u32>,
    /// Why groups looked flipped when they were sealed.
    pub(super) suspects: BTreeMap<usize, String>,
    /// The groups that have no check data yet.
    pub(super) unsealed: BTreeSet<usize>,
    /// Tiles that were sealed with damage in them.
    pub(super) tainted: BTreeMap<usize, Taint>,
    /// The parity was computed over tiles that were not as sealed.
    pub(super) stale_parity: bool,
}

impl Shard {
    /// Opens the back end. Groups that lie just where one of `old` did inherit all from it, and so do
    /// the tensors in `copied`, which have been moved byte for byte.
    ///
    /// # Safety
    ///
    /// As for [`backend::open`].
    pub(super) unsafe fn open(
        layout: Layout,
        config: &Config,
        old: Option<&Self>,
        copied: &[String],
    ) -> Result<Self> {
        let old = old.filter(|old| old.bounds(config.threshold).is_ok());
        let old_seed = old.map(|old| old.check_data(config).seed()).transpose()?.flatten();
        let seed = match old_seed.or(config.seed) {
            Some(seed) => seed,
            None => getrandom::u64()
                .map_err(|e| Error::Device(format!("no randomness for the keys: {e}")))?,
        };
        let (groups, layout) = (layout.groups.len(), Arc::new(layout));
        let mut shard = Self {
            // SAFETY: passed on from the caller.
            backend: unsafe {
                backend::open(layout.clone(), config.policy, seed, config.engine, None)?
            },
            layout,
            summaries: vec![None; groups],
            bounds_hash: 0,
            samples: vec![Sample::default(); if config.sees_updates { groups } else { 0 }],
            checksums: BTreeMap::new(),
            suspects: BTreeMap::new(),
            unsealed: (0..groups).collect(),
            tainted: BTreeMap::new(),
            stale_parity: false,
        };
        if let Some(old) = old.filter(|_| old_seed.is_some()) {
            shard.inherit(old, copied, seed, config)?;
        }
        Ok(shard)
    }

    fn inherit(&mut self, old: &Self, copied: &[String], seed: u64, config: &Config) -> Result<()> {
        let (layout, before) = (self.layout.clone(), &old.layout);
        let mut spans = Vec::new();
        for (group, now) in layout.groups.iter().enumerate() {
            let start = layout.spans[now.spans[0]].addresses.start;
            let first = &layout.regions[now.regions[0]];
            let (origin, shift) = if copied.contains(&first.name) {
                let Some(&origin) = before.groups_of(|name| name == first.name).first() else {
                    continue;
                };
                if !before.regions_of(origin).any(|old| old.has_layout_of(first)) {
                    continue;
                }
                let old_start = before.spans[before.groups[origin].spans[0]].addresses.start;
                (origin, old_start.wrapping_sub(start))
            } else {
                let found = before.spans.binary_search_by_key(&start, |span| span.addresses.start);
                let Ok(span) = found else { continue };
                (before.spans[span].group, 0)
            };
            let then = &before.groups[origin];
            let places = now.spans.iter().map(|&span| &layout.spans[span].addresses);
            let places = places.map(|at| at.start.wrapping_add(shift)..at.end.wrapping_add(shift));
            if now.dtype == then.dtype
                && places.eq(then.spans.iter().map(|&span| before.spans[span].addresses.clone()))
            {
                spans.extend(then.spans.iter().copied().zip(now.spans.iter().copied()));
                self.unsealed.remove(&group);
                self.summaries[group] = old.summaries[origin];
                if let Some(sample) = self.samples.get_mut(group) {
                    *sample = old.samples[origin];
                }
                self.checksums.extend(old.checksums.get(&origin).map(|&sum| (group, sum)));
                self.suspects.extend(old.suspects.get(&origin).map(|why| (group, why.clone())));
            }
        }
        if config.policy == Policy::Exact {
            self.check_data(config).inherit(&old.check_data(config), &Keys::new(seed), &spans)?;
        }
        self.set_bounds(config)
    }

    /// Accepts `tiles` as they are now, and measures `groups` again. Those must include the groups
    /// that the tiles lie in.
    pub(super) fn seal(
        &mut self,
        groups: &[usize],
        tiles: impl IntoIterator<Item = usize>,
        config: &Config,
    ) -> Result<()> {
        for (&group, summary) in groups.iter().zip(self.backend.summarise(groups)?) {
            self.summaries[group] = summary;
        }
        self.set_bounds(config)?;
        if config.policy == Policy::Exact {
            self.backend.seal(&ranges(tiles))?;
        }
        if config.sees_updates {
            for (&group, sample) in groups.iter().zip(sample::take(self, groups, &[])?) {
                self.samples[group] = sample;
            }
        }
        for &group in groups {
            if config.sees_updates && config.policy == Policy::ZScore {
                let checksum = self.checksum(group)?;
                self.checksums.extend(checksum.map(|checksum| (group, checksum)));
            }
            // Known damage needs no suspicion.
            let tainted = self.layout.tiles_of(group).any(|tile| self.tainted.contains_key(&tile));
            match if tainted { None } else { self.suspicion(group, config.threshold)? } {
                Some(reason) => self.suspects.insert(group, reason),
                None => self.suspects.remove(&group),
            };
        }
        self.unsealed.clear();
        Ok(())
    }

    fn set_bounds(&mut self, config: &Config) -> Result<()> {
        let bounds = self.derive_bounds(config.threshold);
        self.bounds_hash = hash(&bounds);
        if config.policy == Policy::ZScore { self.backend.set_bounds(&bounds) } else { Ok(()) }
    }

    pub(super) fn check_data(&self, config: &Config) -> CheckData<'_> {
        CheckData::of(&*self.backend, &self.layout, config.policy)
    }

    /// The tiles of these groups that are not as sealed. Nothing is written.
    pub(super) fn find_in(&mut self, groups: impl Iterator<Item = usize>) -> Result<Lost> {
        let mut dirty = Lost::new();
        for tiles in ranges(groups.flat_map(|group| self.layout.tiles_of(group))) {
            dirty.append(&mut self.backend.find(tiles, false, &mut Findings::default())?);
        }
        Ok(dirty)
    }

    /// Where a wrong element lies.
    pub(super) fn place(&self, change: &Change) -> Place {
        let span = &self.layout.spans[change.span];
        let width = self.layout.groups[span.group].dtype.size();
        Place { device: self.layout.device, address: span.addresses.start + change.offset, width }
    }

    /// A copy of a tile of weights.
    pub(super) fn read(&self, tile: usize) -> Result<Vec<u8>> {
        let addresses = self.layout.tile(tile).1;
        let mut bytes = vec![0; addresses.len()];
        // SAFETY: whoever uses a shard vouches for its layout.
        unsafe { memory::read_now(self.layout.device, addresses.start, &mut bytes)? };
        Ok(bytes)
    }

    fn checksum(&self, group: usize) -> Result<Option<u32>> {
        if self.layout.bytes_of(group) > CHECKSUM_BYTES {
            return Ok(None);
        }
        let mut hasher = crc32fast::Hasher::new();
        for tile in self.layout.tiles_of(group) {
            hasher.update(&self.read(tile)?);
        }
        Ok(Some(hasher.finalize()))
    }

    /// Policy `zscore`: whether a group is known to hold the very bytes that were sealed.
    pub(super) fn has_its_checksum(&self, group: usize) -> Result<bool> {
        let Some(&sealed) = self.checksums.get(&group) else { return Ok(false) };
        Ok(self.checksum(group)? == Some(sealed))
    }

    /// The sealed statistics of a group of floats.
    pub fn summary(&self, group: usize) -> Option<(Float, Summary)> {
        Float::of(self.layout.groups[group].dtype).zip(self.summaries[group])
    }

    fn derive_bounds(&self, threshold: f64) -> Vec<Option<Bounds>> {
        let bounds = |(float, summary)| Bounds::sealed(float, &summary, threshold);
        (0..self.summaries.len()).map(|group| self.summary(group).map(bounds)).collect()
    }

    /// The sealed bounds of each group. They decide what is written, and the statistics behind
    /// them lie outside the guarded tables, so a flip there has to end in an error.
    pub fn bounds(&self, threshold: f64) -> Result<Vec<Option<Bounds>>> {
        let bounds = self.derive_bounds(threshold);
        if hash(&bounds) == self.bounds_hash { Ok(bounds) } else { Err(self.layout.tables_lost()) }
    }

    /// Why a group looks flipped already, if it does.
    fn suspicion(&mut self, group: usize, threshold: f64) -> Result<Option<String>> {
        let Some((float, summary)) = self.summary(group) else { return Ok(None) };
        if summary.nan > 0 {
            return Ok(Some(format!("holds {} NaN", summary.nan)));
        }
        if summary.positive_inf + summary.negative_inf > 0
            && summary.is_suspect(float, float.infinity(), 0)
        {
            return Ok(Some("holds a lone Inf".into()));
        }
        let bounds = Bounds::within(float, &summary, threshold);
        let outliers =
            [summary.min, summary.max].into_iter().filter(|&bits| !bounds.contains(bits));
        let Some(worst) = outliers.max_by_key(|&bits| float.magnitude(bits)) else {
            return Ok(None);
        };
        let inside = self.backend.largest_inside(group, &bounds)?;
        Ok(summary.is_suspect(float, worst, inside).then(|| {
            let (worst, inside) = (float.value(worst), float.value(inside));
            format!(
                "holds {worst:.3e}, while no value within the threshold is larger than {inside:.3e}"
            )
        }))
    }
}

fn hash(bounds: &[Option<Bounds>]) -> u64 {
    let words =
        bounds.iter().flatten().flat_map(|b| b.to_words().into_iter().chain([b.float as u64]));
    words.fold(0, |hash, word| mix(hash ^ word))
}
