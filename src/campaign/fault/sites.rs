//! Draws the bits that a fault hits. It reads no weights, so the draw depends only on the seed,
//! on the tensors' shapes and order, and under [`Neighbours::InMemory`] on their addresses.

use rand::Rng;
use rand::seq::index::sample;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Binomial, Distribution};

use super::addresses::{AddressMap, Sources};
use super::parse::{Fault, Kind};
use crate::backend::Layout;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::region::Region;
use crate::support::memory;

/// Each hit is listed, so that it can be undone; more than this would take gigabytes.
const MAX_HITS: usize = 1 << 24;
/// The most that listing one hit takes, with its tensor's name and the lists' spare room.
const BYTES_PER_HIT: usize = 448;
pub(super) const PAGE: usize = 4096;

/// Which tensor comes next, for a fault that goes on past the end of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Neighbours {
    InMemory,
    /// The next one given, so that the damage is the same in every process.
    InOrder,
}

/// A span that the fault can touch.
pub(super) struct Target<'a> {
    pub layout: &'a Layout,
    pub span: usize,
    pub address: usize,
    pub len: usize,
    pub dtype: DType,
    /// The bits of each element that it may hit; never none.
    pub mask: u64,
}

/// The bits hit in one element.
pub(super) struct Hit<'a> {
    pub target: &'a Target<'a>,
    /// Bytes from the start of the span.
    pub offset: usize,
    pub bits: u64,
    /// The device and address that these bits are copied from, if they are not flipped.
    pub source: Option<(Device, usize)>,
}

impl<'a> Hit<'a> {
    pub fn new(target: &'a Target<'a>, offset: usize, bits: u64) -> Self {
        Self { target, offset, bits, source: None }
    }
}

/// The spans that `fault` can touch, in the order of their tensors rather than of their addresses.
pub(super) fn targets<'a>(layouts: &'a [Layout], fault: &Fault) -> Vec<Target<'a>> {
    let mut targets = Vec::new();
    for layout in layouts {
        for group in &layout.groups {
            let (dtype, mask) = (group.dtype, fault.mask(group.dtype));
            targets.extend(group.spans.iter().filter(|_| mask != 0).map(|&span| {
                let addresses = &layout.spans[span].addresses;
                Target { layout, span, address: addresses.start, len: addresses.len(), dtype, mask }
            }));
        }
    }
    targets
}

/// Misaddressed pages are copies from `weights`.
pub(super) fn draw<'a>(
    targets: &'a [Target],
    weights: &[Region],
    fault: &Fault,
    neighbours: Neighbours,
    rng: &mut ChaCha8Rng,
) -> Result<Vec<Hit<'a>>> {
    let sites: usize = targets.iter().map(Target::sites).sum();
    let bytes: usize = targets.iter().map(|target| target.len).sum();
    let narrowest = targets.iter().map(|target| target.dtype.size()).min().unwrap_or(1);
    let check = |wanted: u64, available: usize, unit: &str| match usize::try_from(wanted) {
        Ok(wanted) if wanted <= available.min(MAX_HITS) => Ok(wanted),
        _ if available <= MAX_HITS => {
            Err(fault.refuse(format!("there are only {available} {unit} to hit")))
        }
        _ => Err(fault.refuse(format!("that is {wanted} {unit}, and the limit is {MAX_HITS}"))),
    };
    // Also checks that there is memory to list them, at `per_element` of these units to a hit.
    let afford = |wanted: u64, available: usize, unit: &str, per_element: usize| -> Result<usize> {
        let wanted = check(wanted, available, unit)?;
        memory::check_room((wanted / per_element).saturating_mul(BYTES_PER_HIT))?;
        Ok(wanted)
    };
    let bit_count = |count: u64| afford(count, sites, "bits", 1);
    let run_length = |len: usize| afford(len as u64, bytes, "bytes", narrowest);
    let page_count = |count: u64, all: usize| -> Result<usize> {
        let count = check(count, all, "pages")?;
        afford((count * PAGE) as u64, usize::MAX, "bytes", narrowest).map(|_| count)
    };
    Ok(match fault.kind {
        Kind::Flips(count) => scatter(targets, bit_count(count)?, rng),
        Kind::Ber(rate) => {
            let count = Binomial::new(sites as u64, rate).map_err(|e| fault.refuse(e))?.sample(rng);
            scatter(targets, bit_count(count)?, rng)
        }
        // The only target is that element.
        Kind::At { .. } => scatter(targets, 1, rng),
        Kind::Wipe(len) => run(targets, run_length(len)?, neighbours, rng),
        Kind::Burst(len) => at_random(run(targets, run_length(len)?, neighbours, rng), rng),
        Kind::Pages(count) => {
            let count = page_count(count, targets.iter().map(Target::pages).sum())?;
            at_random(pages(targets, count, rng), rng)
        }
        Kind::Misaddressed(count) => {
            let map = AddressMap::new(targets, neighbours);
            let hits = map.misaddress(page_count(count, map.pages())?, &Sources::new(weights), rng);
            hits.ok_or_else(|| fault.refuse("no tensor has another 4 KiB to copy from"))?
        }
        Kind::Lane(lane) => {
            afford(bytes as u64 / 8, usize::MAX, "bytes", 1)?;
            at_random(AddressMap::new(targets, neighbours).lane(lane), rng)
        }
    })
}

/// Lays the items end to end, each with `size` places, and draws `count` of the places without
/// replacement. Gives each one's item and its number there, in order.
pub(super) fn pick<'a, T>(
    items: &'a [T],
    size: impl Fn(&T) -> usize,
    count: usize,
    rng: &mut ChaCha8Rng,
) -> Vec<(&'a T, usize)> {
    let mut chosen = sample(rng, items.iter().map(&size).sum(), count).into_vec();
    chosen.sort_unstable();
    let (mut item, mut first) = (0, 0);
    let locate = |place: usize| {
        while place >= first + size(&items[item]) {
            first += size(&items[item]);
            item += 1;
        }
        (&items[item], place - first)
    };
    chosen.into_iter().map(locate).collect()
}

/// Each of these bits by the toss of a coin.
fn at_random<'a>(mut hits: Vec<Hit<'a>>, rng: &mut ChaCha8Rng) -> Vec<Hit<'a>> {
    hits.iter_mut().for_each(|hit| hit.bits &= rng.random::<u64>());
    hits
}

/// All bits of `count` pages. They are counted from each tensor's start, so that the damage does
/// not depend on its address.
fn pages<'a>(targets: &'a [Target], count: usize, rng: &mut ChaCha8Rng) -> Vec<Hit<'a>> {
    let mut hits = Vec::new();
    for (target, page) in pick(targets, Target::pages, count, rng) {
        cover(target, page * PAGE, target.len.min((page + 1) * PAGE), &mut hits);
    }
    hits
}

impl Target<'_> {
    /// The number of bits that the fault may hit.
    fn sites(&self) -> usize {
        self.len / self.dtype.size() * self.mask.count_ones() as usize
    }

    fn pages(&self) -> usize {
        self.len.div_ceil(PAGE)
    }
}

/// `count` single bits.
fn scatter<'a>(targets: &'a [Target], count: usize, rng: &mut ChaCha8Rng) -> Vec<Hit<'a>> {
    let mut hits: Vec<Hit> = Vec::new();
    for (target, site) in pick(targets, Target::sites, count, rng) {
        let per_element = target.mask.count_ones() as usize;
        let offset = site / per_element * target.dtype.size();
        // Clears the mask's lowest bits, until the chosen one is the lowest.
        let rest = (0..site % per_element).fold(target.mask, |mask, _| mask & (mask - 1));
        let bits = 1 << rest.trailing_zeros();
        match hits.last_mut() {
            Some(last) if std::ptr::eq(last.target, target) && last.offset == offset => {
                last.bits |= bits
            }
            _ => hits.push(Hit::new(target, offset, bits)),
        }
    }
    hits
}

/// All bits of `len` consecutive bytes, which the targets together have.
fn run<'a>(
    targets: &'a [Target],
    len: usize,
    neighbours: Neighbours,
    rng: &mut ChaCha8Rng,
) -> Vec<Hit<'a>> {
    let starts = |target: &Target| (target.len + 1).saturating_sub(len);
    let mut hits = Vec::new();
    if let total @ 1.. = targets.iter().map(starts).sum() {
        let mut start = rng.random_range(0..total);
        for target in targets {
            if start < starts(target) {
                cover(target, start, start + len, &mut hits);
                break;
            }
            start -= starts(target);
        }
    } else {
        let mut row: Vec<&Target> = targets.iter().collect();
        if neighbours == Neighbours::InMemory {
            row.sort_by_key(|target| (target.layout.device, target.address));
        }
        let total: usize = targets.iter().map(|target| target.len).sum();
        let (start, mut first) = (rng.random_range(0..=total - len), 0);
        for target in row {
            let inside = |position: usize| position.saturating_sub(first).min(target.len);
            cover(target, inside(start), inside(start + len), &mut hits);
            first += target.len;
        }
    }
    hits
}

fn cover<'a>(target: &'a Target, start: usize, end: usize, hits: &mut Vec<Hit<'a>>) {
    let width = target.dtype.size();
    for offset in (start - start % width..end).step_by(width) {
        let bytes = (0..width).filter(|byte| (start..end).contains(&(offset + byte)));
        let bits = bytes.fold(0, |bits, byte| bits | 0xff << (8 * byte)) & target.mask;
        hits.push(Hit::new(target, offset, bits));
    }
}
