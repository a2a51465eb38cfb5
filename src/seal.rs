//! Sealing: chooses the regions to guard, measures them, and has each device's back end record them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::backend::{self, Backend, Layout, memory};
use crate::code::mix;
use crate::config::{Config, Policy};
use crate::error::{Error, Result};
use crate::region::Region;
use crate::report::{Coverage, TensorCoverage};
use crate::stats::{Bounds, Float, Summary};
use crate::text::printable;

/// All that is known about the weights as they should be.
pub(crate) struct Seal {
    pub shards: Vec<Shard>,
    skipped: BTreeMap<String, String>,
    suspects: BTreeMap<String, String>,
}

/// The part of a seal that concerns one device.
pub(crate) struct Shard {
    pub layout: Arc<Layout>,
    pub backend: Box<dyn Backend>,
    /// One for each group of floats.
    summaries: Vec<Option<Summary>>,
    /// A hash of the bounds that `summaries` gave when they were fresh.
    bounds_hash: u64,
}

impl Seal {
    /// # Safety
    ///
    /// As for [`Guard::new`](crate::Guard::new).
    pub unsafe fn new(mut regions: Vec<Region>, config: &Config) -> Result<Self> {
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

        let mut seal =
            Self { shards: Vec::new(), skipped: BTreeMap::new(), suspects: BTreeMap::new() };
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for region in regions {
            match runs_to_guard(&region, config) {
                Ok(runs) => devices.entry(region.device).or_default().push((region, runs)),
                Err(reason) => drop(seal.skipped.insert(region.name, reason)),
            }
        }
        for (device, regions) in devices {
            // SAFETY: the layout covers only the caller's regions.
            let mut shard = unsafe { Shard::new(Layout::new(device, regions), config)? };
            for group in 0..shard.layout.groups.len() {
                let untested = config.policy == Policy::ZScore && shard.summaries[group].is_none();
                let suspicion = shard.suspicion(group, config.threshold)?;
                for region in shard.regions(group) {
                    if untested {
                        let reason =
                            "overlaps a tensor of another dtype or alignment; use policy `exact`";
                        seal.skipped.insert(region.name.clone(), reason.into());
                    }
                    if let Some(reason) = &suspicion {
                        tracing::warn!(
                            "{} may be damaged already: it {reason}",
                            printable(&region.name)
                        );
                        seal.suspects.insert(region.name.clone(), reason.clone());
                    }
                }
            }
            seal.shards.push(shard);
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

    pub fn coverage(&self) -> Coverage {
        let mut coverage = Coverage {
            skipped: self.skipped.clone(),
            suspects: self.suspects.clone(),
            ..Coverage::default()
        };
        for shard in &self.shards {
            let layout = &shard.layout;
            coverage.overhead_bytes += shard.backend.check_data().len();
            let mut tensors = BTreeMap::new();
            for (number, group) in layout.groups.iter().enumerate() {
                if shard.regions(number).any(|region| self.skipped.contains_key(&region.name)) {
                    continue;
                }
                coverage.protected_bytes += group
                    .spans
                    .iter()
                    .map(|&span| layout.spans[span].addresses.len())
                    .sum::<usize>();
                let stats = shard.summary(number).filter(|(_, summary)| summary.finite > 0);
                for (&order, region) in group.regions.iter().zip(shard.regions(number)) {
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
        coverage
    }
}

/// The memory of a region, or the reason to skip it.
fn runs_to_guard(region: &Region, config: &Config) -> Result<Vec<std::ops::Range<usize>>, String> {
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

impl Shard {
    /// # Safety
    ///
    /// As for [`backend::open`].
    unsafe fn new(layout: Layout, config: &Config) -> Result<Self> {
        let seed = match config.seed {
            Some(seed) => seed,
            None => getrandom::u64()
                .map_err(|e| Error::Device(format!("no randomness for the keys: {e}")))?,
        };
        let layout = Arc::new(layout);
        // SAFETY: passed on from the caller.
        let mut backend =
            unsafe { backend::open(layout.clone(), config.policy, seed, config.engine)? };
        // Work on any stream may still be writing the weights.
        memory::wait(layout.device, &[])?;
        let mut summaries = backend.summarise()?;
        summaries.shrink_to_fit();
        let mut shard = Self { layout, backend, summaries, bounds_hash: 0 };
        let bounds = shard.derive_bounds(config.threshold);
        shard.bounds_hash = hash(&bounds);
        match config.policy {
            Policy::Exact => shard.backend.seal()?,
            Policy::ZScore => shard.backend.set_bounds(&bounds)?,
        }
        Ok(shard)
    }

    fn regions(&self, group: usize) -> impl Iterator<Item = &Region> {
        self.layout.groups[group].regions.iter().map(|&region| &self.layout.regions[region])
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
