//! The faults that follow addresses, and take no notice of where a tensor ends: pages that hold
//! other pages' weights, and a dead chip's lane.

use std::ops::Range;

use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::sites::{Hit, Neighbours, PAGE, Target, pick};
use crate::device::Device;
use crate::region::Region;

/// What torch aligns each tensor to.
const ALIGNMENT: usize = 64;

/// A target and the addresses that the fault sees it at.
struct Placed<'a> {
    target: &'a Target<'a>,
    addresses: Range<usize>,
    /// The numbers of its pages, but for one that it shares with a target at lower addresses.
    pages: Range<usize>,
}

/// The targets as they lie in memory.
pub(super) struct AddressMap<'a> {
    /// In the order of the tensors.
    placed: Vec<Placed<'a>>,
    /// Indices into `placed`, in the order of devices and addresses.
    sorted: Vec<usize>,
}

impl<'a> AddressMap<'a> {
    pub fn new(targets: &'a [Target<'a>], neighbours: Neighbours) -> Self {
        let mut end: usize = 0;
        let place = |target: &'a Target| {
            let start = match neighbours {
                Neighbours::InMemory => target.address,
                Neighbours::InOrder => end.next_multiple_of(ALIGNMENT),
            };
            end = start + target.len;
            Placed { target, addresses: start..end, pages: start / PAGE..end.div_ceil(PAGE) }
        };
        let mut placed: Vec<_> = targets.iter().map(place).collect();
        let mut sorted: Vec<_> = (0..placed.len()).collect();
        sorted.sort_by_key(|&i| (placed[i].device(), placed[i].addresses.start));
        for pair in sorted.windows(2) {
            let (lower, higher) = (&placed[pair[0]], &placed[pair[1]]);
            if lower.device() == higher.device() {
                placed[pair[1]].pages.start = lower.pages.end.max(higher.pages.start);
            }
        }
        Self { placed, sorted }
    }

    /// How many pages hold any of the targets.
    pub fn pages(&self) -> usize {
        self.placed.iter().map(|placed| placed.pages.len()).sum()
    }

    /// The elements in `count` pages, each with the one that it will be a copy of. `None` if there
    /// is no other page to copy.
    pub fn misaddress(
        &self,
        count: usize,
        sources: &Sources,
        rng: &mut ChaCha8Rng,
    ) -> Option<Vec<Hit<'a>>> {
        let mut hits = Vec::new();
        for (owner, number) in pick(&self.placed, |placed| placed.pages.len(), count, rng) {
            let start = (owner.pages.start + number) * PAGE;
            let real = (owner.target.address + start).wrapping_sub(owner.addresses.start);
            let (device, source) = sources.other_than((owner.device(), real), rng)?;
            for Placed { target, addresses, .. } in self.in_page(owner.device(), start) {
                // An element belongs to the page of its first byte.
                let width = target.dtype.size();
                let [first, end] = [start, start + PAGE].map(|address| {
                    let offset = address.saturating_sub(addresses.start);
                    offset.next_multiple_of(width).min(target.len)
                });
                hits.extend((first..end).step_by(width).map(|offset| {
                    let within = (addresses.start + offset - start).min(PAGE - width);
                    let source = Some((device, source + within));
                    Hit { target, offset, bits: target.mask, source }
                }));
            }
        }
        Some(hits)
    }

    /// The targets that have a byte in the page at `start`.
    fn in_page(&self, device: Device, start: usize) -> impl Iterator<Item = &Placed<'a>> {
        let is_before =
            |placed: &Placed| (placed.device(), placed.addresses.end) <= (device, start);
        let first = self.sorted.partition_point(|&i| is_before(&self.placed[i]));
        (self.sorted[first..].iter().map(|&i| &self.placed[i]))
            .take_while(move |p| p.device() == device && p.addresses.start < start + PAGE)
    }

    /// All bits of the bytes whose addresses leave `lane` when divided by eight.
    pub fn lane(&self, lane: usize) -> Vec<Hit<'a>> {
        let mut hits = Vec::new();
        for &Placed { target, ref addresses, .. } in &self.placed {
            let (first, width) = (lane.wrapping_sub(addresses.start) % 8, target.dtype.size());
            hits.extend((first..target.len).step_by(8).map(|byte| {
                let bits = 0xff << (8 * (byte % width)) & target.mask;
                Hit::new(target, byte - byte % width, bits)
            }));
        }
        hits
    }
}

impl Placed<'_> {
    fn device(&self) -> Device {
        self.target.layout.device
    }
}

/// The pages that a misaddressed one can be a copy of: each whole 4 KiB of a tensor, counted from
/// its start.
pub(super) struct Sources {
    /// Each gapless run of weights: its device, its address, and the pages of the runs before it.
    runs: Vec<(Device, usize, usize)>,
    pages: usize,
}

impl Sources {
    pub fn new(weights: &[Region]) -> Self {
        let (mut runs, mut pages) = (Vec::new(), 0);
        for region in weights.iter().filter(|region| region.count() > 0) {
            for run in region.runs().into_iter().flatten().filter(|run| run.len() >= PAGE) {
                runs.push((region.device, run.start, pages));
                pages += run.len() / PAGE;
            }
        }
        Self { runs, pages }
    }

    /// The device and address of a random one.
    fn other_than(&self, page: (Device, usize), rng: &mut ChaCha8Rng) -> Option<(Device, usize)> {
        let first = (self.pages > 0).then(|| rng.random_range(0..self.pages))?;
        let nth = |number: usize| {
            let run = self.runs.partition_point(|&(.., before)| before <= number) - 1;
            let (device, address, before) = self.runs[run];
            (device, address + (number - before) * PAGE)
        };
        (first..self.pages).chain(0..first).map(nth).find(|&source| source != page)
    }
}
