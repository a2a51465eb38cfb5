//! Sealing: chooses the regions to guard, and gives each device's share of them to a shard.

use std::collections::{BTreeMap, BTreeSet};

use super::shard::Shard;
use crate::backend::{Layout, memory};
use crate::config::{Config, Policy};
use crate::error::{Error, Result};
use crate::region::Region;
use crate::report::{Coverage, TensorCoverage};
use crate::stats::Float;
use crate::support::text::printable;

/// All that is known about the weights as they should be.
pub(crate) struct Seal {
    pub shards: Vec<Shard>,
    skipped: BTreeMap<String, String>,
    /// Of the regions that are skipped, though no pattern leaves them out.
    missed_bytes: usize,
}

impl Seal {
    /// Seals the regions as they are now.
    ///
    /// # Safety
    ///
    /// As for [`Guard::new`](crate::Guard::new).
    pub unsafe fn new(regions: Vec<Region>, config: &Config) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let mut seal = unsafe { Self::open(regions, config, None, &[])? };
        for shard in &mut seal.shards {
            // Work on any stream may still be writing the weights.
            memory::wait(shard.layout.device, &[])?;
            let groups: Vec<usize> = (0..shard.layout.groups.len()).collect();
            shard.seal(&groups, 0..shard.layout.tiles, config)?;
        }
        Ok(seal)
    }

    /// Lays out the regions. Memory that `old` guarded too keeps its check data, as do the tensors
    /// in `copied`. The rest is left for [`Shard::seal`].
    ///
    /// # Safety
    ///
    /// As for [`Guard::new`](crate::Guard::new). The regions of `old` may be gone.
    pub unsafe fn open(
        mut regions: Vec<Region>,
        config: &Config,
        old: Option<&Self>,
        copied: &[String],
    ) -> Result<Self> {
        let mut names = BTreeSet::new();
        for region in &regions {
            region.validate()?;
            if !names.insert(region.name()) {
                return Err(Error::Invalid(format!(
                    "two regions are named {}",
                    printable(region.name())
                )));
            }
        }
        memory::mark_read_only(&mut regions);

        let mut seal = Self { shards: Vec::new(), skipped: BTreeMap::new(), missed_bytes: 0 };
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for region in regions {
            match runs_to_guard(&region, config) {
                Ok(runs) => devices.entry(region.device).or_default().push((region, runs)),
                Err(reason) => {
                    if config.leaves_out(&region.name).is_none() {
                        seal.missed_bytes += region.count().saturating_mul(region.dtype.size());
                    }
                    seal.skipped.insert(region.name, reason);
                }
            }
        }
        for (device, regions) in devices {
            let layout = Layout::new(device, regions);
            for (number, group) in layout.groups.iter().enumerate() {
                if config.policy == Policy::ZScore && Float::of(group.dtype).is_none() {
                    let reason =
                        "overlaps a tensor of another dtype or alignment; use policy `exact`";
                    let names = layout.regions_of(number).map(|region| region.name.clone());
                    seal.skipped.extend(names.map(|name| (name, reason.into())));
                    seal.missed_bytes += layout.bytes_of(number);
                }
            }
            let old = old.and_then(|old| old.shards.iter().find(|s| s.layout.device == device));
            // SAFETY: the layout covers only the caller's regions.
            seal.shards.push(unsafe { Shard::open(layout, config, old, copied)? });
        }
        if seal.regions().next().is_none() {
            return Err(Error::Invalid(match seal.skipped.first_key_value() {
                None => "nothing to guard: there are no tensors".into(),
                Some((name, reason)) => printable(&format!(
                    "nothing to guard: all {} tensors are skipped ({name}: {reason})",
                    seal.skipped.len()
                )),
            }));
        }
        Ok(seal)
    }

    /// The regions that are guarded.
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        let all = self.shards.iter().flat_map(|shard| &shard.layout.regions);
        all.filter(|region| !self.skipped.contains_key(&region.name))
    }

    /// The tensors that looked flipped when they were sealed, each with the reason.
    pub fn suspects(&self) -> BTreeMap<String, String> {
        let mut suspects = BTreeMap::new();
        for shard in &self.shards {
            for (&group, reason) in &shard.suspects {
                let regions = shard.layout.regions_of(group);
                suspects.extend(regions.map(|region| (region.name.clone(), reason.clone())));
            }
        }
        suspects
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = Coverage::default();
        (coverage.skipped, coverage.suspects) = (self.skipped.clone(), self.suspects());
        for shard in &self.shards {
            let layout = &shard.layout;
            coverage.overhead_bytes += shard.backend.check_data().len();
            let mut tensors = BTreeMap::new();
            for (number, group) in layout.groups.iter().enumerate() {
                if layout.regions_of(number).any(|region| self.skipped.contains_key(&region.name)) {
                    continue;
                }
                coverage.protected_bytes += layout.bytes_of(number);
                let stats = shard.summary(number).filter(|(_, summary)| summary.finite > 0);
                for (&order, region) in group.regions.iter().zip(layout.regions_of(number)) {
                    let tensor = TensorCoverage {
                        name: region.name.clone(),
                        dtype: region.dtype,
                        count: region.count(),
                        median: stats.map(|(float, summary)| float.value(summary.median)),
                        mad: stats.map(|(float, summary)| float.value(summary.mad)),
                    };
                    tensors.insert(order, tensor);
                }
            }
            coverage.tensors.extend(tensors.into_values());
        }
        coverage.miss(self.missed_bytes);
        coverage
    }
}

/// The memory of a region, or the reason to skip it.
pub(crate) fn runs_to_guard(
    region: &Region,
    config: &Config,
) -> Result<Vec<std::ops::Range<usize>>, String> {
    if let Some(reason) = config.leaves_out(&region.name) {
        Err(reason)
    } else if region.count() == 0 {
        Err("has no elements".into())
    } else if config.policy == Policy::ZScore && Float::of(region.dtype).is_none() {
        Err(format!("policy `zscore` covers only floats, and this is {}", region.dtype))
    } else {
        region
            .runs()
            .ok_or(format!("is a view in over {} pieces; make it contiguous", Region::MAX_RUNS))
    }
}
