//! A tensor in memory beside its sealed self.
//!
//! It is put into the order that it had in the file, whatever its layout is now, so that it can be
//! checked as that part of the file would be.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use super::check::Findings;
use super::index::Tensor;
use crate::backend::memory;
use crate::code::TILE_BYTES;
use crate::device::Device;
use crate::dtype::little_endian;
use crate::error::{Error, Result};
use crate::region::Region;
use crate::report::{Damage, Event, Tier};
use crate::stats::{self, Float};

/// A tensor of the model, and a sealed tensor of its type and size.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub region: &'a Region,
    pub sealed: &'a Tensor,
}

impl<'a> Pair<'a> {
    /// The tensor as it is in memory, in the order of its span.
    ///
    /// # Safety
    ///
    /// The region is valid for reads, and is not written while the result is alive.
    pub unsafe fn image(self) -> Result<Cow<'a, [u8]>> {
        let Self { region, sealed: Tensor { layout, .. } } = self;
        let (extent, size) = (region.extent(), region.dtype.size());
        let same_order = layout.at_zero().has_layout_of(region);
        if same_order && region.device == Device::Cpu {
            // SAFETY: sealed layouts are dense, so the whole extent is the caller's region.
            return Ok(unsafe {
                std::slice::from_raw_parts(with_exposed_provenance(extent.start), extent.len())
            }
            .into());
        }
        let too_sparse = || Error::Invalid("a view with too many gaps cannot be checked".into());
        let mut memory = vec![0; extent.len()];
        for run in region.runs().ok_or_else(too_sparse)? {
            let copy = &mut memory[run.start - extent.start..][..run.len()];
            // SAFETY: the run is part of the caller's region.
            unsafe { memory::read(region.device, run.start, copy)? };
        }
        if same_order {
            return Ok(memory.into());
        }
        let (mut image, sealed) = (vec![0; layout.extent], layout.at_zero());
        for index in 0..layout.count {
            let element = &memory[region.address_of(index) - extent.start..][..size];
            image[sealed.address_of(index)..][..size].copy_from_slice(element);
        }
        Ok(image.into())
    }

    /// One event for each wrong element, given what was found in the `first` tensor of the span.
    ///
    /// # Safety
    ///
    /// As for [`Self::image`], for both tensors.
    pub unsafe fn events(self, first: Self, findings: &Findings) -> Result<Vec<Event>> {
        let (first_region, region) = (first.region, self.region);
        let is_alias = (first_region.device, first_region.address)
            == (region.device, region.address)
            && first_region.has_layout_of(region)
            && first.sealed.layout == self.sealed.layout;
        if is_alias && first_region.name != region.name {
            return Ok(Vec::new());
        }
        // SAFETY: passed on from the caller.
        let (found, mut sealed) = unsafe { (self.image()?, first.image()?.into_owned()) };
        findings.wrong_bytes().for_each(|(at, byte)| sealed[at] = byte);
        let summarise = |float| stats::summarise(float, &[&sealed]).map(|summary| (float, summary));
        let statistics = Float::of(region.dtype).map(summarise).transpose()?;
        let (order, size) = (self.sealed.layout.at_zero(), region.dtype.size());
        let mut events = BTreeMap::new();
        for (number, (old, new)) in found.chunks(size).zip(sealed.chunks(size)).enumerate() {
            let at = number * size;
            let Some(index) = (old != new).then(|| order.index_at(at)).flatten() else { continue };
            let (old_bits, new_bits) = (little_endian(old), little_endian(new));
            let tier =
                findings.repairs.get(&(at / TILE_BYTES)).map_or(Tier::Code, |repair| repair.tier);
            let z = statistics.map(|(float, summary)| summary.z(float, old_bits));
            let tensor = region.name.clone();
            let (tier, recurring) = (Some(tier), false);
            events.insert(index, Event { tensor, index, old_bits, new_bits, z, tier, recurring });
        }
        Ok(events.into_values().collect())
    }

    /// Names the memory behind these ranges of the span.
    pub fn damage(self, ranges: Vec<Range<usize>>) -> Vec<Damage> {
        if !self.sealed.layout.at_zero().has_layout_of(self.region) {
            return vec![Damage::whole(self.region)];
        }
        let tensor = || self.region.name.clone();
        ranges
            .into_iter()
            .map(|range| Damage { tensor: tensor(), offset: range.start, len: range.len() })
            .collect()
    }
}
