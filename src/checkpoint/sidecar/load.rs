//! Checks a loaded model against the seal of its checkpoint, and repairs it in memory.
//!
//! Each tensor is put into the order that it had in the file, whatever its layout is now, and is
//! then checked as that part of the file would be.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::ptr::with_exposed_provenance;

use super::check::{Findings, check};
use super::container::Seal;
use super::index::Tensor;
use super::verify::SealFile;
use crate::backend::memory;
use crate::checkpoint::names;
use crate::code::TILE_BYTES;
use crate::config::Config;
use crate::device::Device;
use crate::dtype::little_endian;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::region::Region;
use crate::report::{Damage, Event, Report, Tier};
use crate::stats::{self, Float};
use crate::text::printable;

/// A tensor of the model, and the sealed tensor of its name.
#[derive(Clone, Copy)]
struct Pair<'a> {
    region: &'a Region,
    sealed: &'a Tensor,
}

/// The elements of one tensor that are to be rewritten.
struct Edit<'a> {
    region: &'a Region,
    events: Vec<Event>,
}

/// Makes the regions that `config` guards equal to the tensors in its seal, if it names one. If
/// that cannot be done for all of them, nothing is written.
///
/// # Safety
///
/// As for [`Guard::new`](crate::Guard::new).
pub(crate) unsafe fn restore(regions: &[Region], config: &Config) -> Result<Report> {
    let Some(path) = &config.seal else { return Ok(Report::CLEAN) };
    regions.iter().try_for_each(Region::validate)?;
    let mut regions = regions.to_vec();
    regions.retain(|region| region.count() > 0 && !config.unsaved.contains(&region.name));
    memory::mark_read_only(&mut regions);

    let path = if path.is_dir() { super::find(path)? } else { path.clone() };
    let file = SealFile::open(&path)?;
    let seal = file.parse()?;
    let foreign = |reason| {
        Error::Invalid(printable(&format!("{} is a seal of another {reason}", path.display())))
    };
    let pairs = pair_up(&seal, &regions, config).map_err(foreign)?;

    // Tensors that were tied in the file may be apart in memory. The first stands for their span.
    let mut firsts = vec![None; seal.index.spans.len()];
    pairs.iter().rev().for_each(|pair| firsts[pair.sealed.span] = Some(*pair));
    // SAFETY: passed on from the caller. Nothing is written while an image is alive.
    let source = |span: usize| firsts[span].map(|pair| unsafe { pair.image() }).transpose();
    let findings = check(&seal, &source, &|_| ())?;

    let (mut edits, mut damaged) = (Vec::new(), Vec::new());
    let total: usize = pairs.iter().map(|pair| pair.sealed.layout.extent).sum();
    let mut differing = 0;
    for pair in &pairs {
        let span = pair.sealed.span;
        let (first, found) = (firsts[span].unwrap_or(*pair), &findings[span]);
        if !found.lost.is_empty() {
            let lost = found.lost_ranges(&seal.index.spans[span]);
            differing += lost.iter().map(Range::len).sum::<usize>();
            damaged.extend(pair.damage(lost));
        } else if !found.repairs.is_empty() || first.region.name != pair.region.name {
            // SAFETY: as for `source`.
            let events = unsafe { pair.events(first, found)? };
            differing += events.len() * pair.region.dtype.size();
            edits.extend((!events.is_empty()).then_some(Edit { region: pair.region, events }));
        }
        if differing > total / 2 {
            return Err(foreign(
                "model: the names and shapes fit, but most of the weights differ".into(),
            ));
        }
    }
    if !damaged.is_empty() {
        return Err(IntegrityError::new(Cause::BeyondRepair, damaged).into());
    }
    if seal.damaged {
        tracing::warn!("{}", Error::file(&path, "the seal is damaged, but still usable"));
    }
    // SAFETY: passed on from the caller.
    unsafe { apply(edits) }
}

/// # Safety
///
/// As for [`restore`].
unsafe fn apply(edits: Vec<Edit<'_>>) -> Result<Report> {
    let read_only = edits.iter().filter(|edit| edit.region.read_only);
    let damaged: Vec<_> = read_only.map(|edit| Damage::whole(edit.region)).collect();
    if !damaged.is_empty() {
        return Err(IntegrityError::new(Cause::ReadOnly, damaged).into());
    }
    let mut report = Report::CLEAN;
    // Memory that tensors share is repaired, and counted, once.
    let mut written = HashSet::new();
    for Edit { region, events } in edits {
        for event in events {
            let address = region.address_of(event.index);
            if !written.insert((region.device, address)) {
                continue;
            }
            let bytes = &event.new_bits.to_le_bytes()[..region.dtype.size()];
            // SAFETY: it is an element of one of the caller's regions, which is writable.
            unsafe { memory::write(region.device, address, bytes)? };
            (report.clean, report.repaired) = (false, report.repaired + 1);
            if report.events.len() < Report::MAX_EVENTS {
                report.events.push(event);
            }
        }
    }
    Ok(report)
}

/// Finds each region's tensor in the seal. The error completes "a seal of another".
fn pair_up<'a>(
    seal: &'a Seal<'_>,
    regions: &'a [Region],
    config: &Config,
) -> Result<Vec<Pair<'a>>, String> {
    let tensors = &seal.index.tensors;
    let regions: Vec<&Region> =
        regions.iter().filter(|region| config.leaves_out(region.name()).is_none()).collect();
    let ours: Vec<&str> = regions.iter().map(|region| region.name()).collect();
    let theirs: Vec<&str> = tensors.iter().map(|tensor| &*tensor.name).collect();
    let (mut pairs, mut absent) = (Vec::new(), Vec::new());
    for (&region, found) in regions.iter().zip(names::pair(&ours, &theirs)) {
        match found {
            Some(number) => pairs.push(Pair { region, sealed: &tensors[number] }),
            None if names::is_counter(region.name()) => {}
            None => absent.push(region),
        }
    }
    // A file keeps tied tensors under one of their names.
    let covered: HashSet<_> =
        pairs.iter().map(|pair| (pair.region.device, pair.region.extent())).collect();
    absent.retain(|region| !covered.contains(&(region.device, region.extent())));
    if let Some(first) = absent.first() {
        return Err(format!(
            "model: it lacks {} of this one's {} tensors, such as {}; `exclude` any that are not \
             from the checkpoint",
            absent.len(),
            regions.len(),
            first.name,
        ));
    }
    if let Some(Pair { region, sealed }) =
        pairs.iter().find(|p| p.region.count() != p.sealed.layout.count)
    {
        let (name, count, shape) = (region.name(), region.count(), &sealed.layout.shape);
        return Err(format!(
            "model: {name} has {count} elements, and was sealed with shape {shape:?}"
        ));
    }
    if let Some(Pair { region, sealed }) =
        pairs.iter().find(|p| p.region.dtype != p.sealed.layout.dtype)
    {
        return Err(format!(
            "dtype: {} is {}, and was sealed as {}; check the model before converting it, or seal \
             a converted checkpoint",
            region.name, region.dtype, sealed.layout.dtype,
        ));
    }
    Ok(pairs)
}

impl<'a> Pair<'a> {
    /// The tensor as it is in memory, in the order of its span.
    ///
    /// # Safety
    ///
    /// The region is valid for reads, and is not written while the result is alive.
    unsafe fn image(self) -> Result<Cow<'a, [u8]>> {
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
    unsafe fn events(self, first: Self, findings: &Findings) -> Result<Vec<Event>> {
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
        let statistics =
            Float::of(region.dtype).map(|float| (float, stats::summarise(float, &[&sealed])));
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
    fn damage(self, ranges: Vec<Range<usize>>) -> Vec<Damage> {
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
