//! Draws the bits that a fault hits. It reads no weights, so the draw depends only on the seed
//! and on the tensors' shapes and order.

use bitvec::order::Lsb0;
use bitvec::view::BitView;
use rand::Rng;
use rand::seq::index::sample;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Binomial, Distribution};

use super::parse::{Fault, Kind};
use crate::backend::Layout;
use crate::dtype::DType;
use crate::error::Result;
use crate::support::memory;

/// Each hit is listed, so that it can be undone; more than this would take gigabytes.
const MAX_HITS: usize = 1 << 24;
/// The most that listing one hit takes, with its tensor's name and the lists' spare room.
const BYTES_PER_HIT: usize = 384;
const PAGE: usize = 4096;

/// Which tensor a run goes on into, if none is long enough to hold it.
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
    mask: u64,
}

/// The bits hit in one element.
pub(super) struct Hit<'a> {
    pub target: &'a Target<'a>,
    /// Bytes from the start of the span.
    pub offset: usize,
    pub bits: u64,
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

pub(super) fn draw<'a>(
    targets: &'a [Target],
    fault: &Fault,
    neighbours: Neighbours,
    rng: &mut ChaCha8Rng,
) -> Result<Vec<Hit<'a>>> {
    let sites: usize = targets.iter().map(Target::sites).sum();
    let narrowest = targets.iter().map(|target| target.dtype.size()).min().unwrap_or(1);
    let check = |wanted: u64, available: usize, unit: &str| match usize::try_from(wanted) {
        Ok(wanted) if wanted <= available.min(MAX_HITS) => {
            let hits = if unit == "bytes" { wanted / narrowest } else { wanted };
            memory::check_room(hits * BYTES_PER_HIT)?;
            Ok(wanted)
        }
        _ if available <= MAX_HITS => {
            Err(fault.refuse(format!("there are only {available} {unit} to hit")))
        }
        _ => Err(fault.refuse(format!("that is {wanted} {unit}, and the limit is {MAX_HITS}"))),
    };
    let bytes = || targets.iter().map(|target| target.len).sum();
    Ok(match fault.kind {
        Kind::Flips(count) => scatter(targets, sites, check(count, sites, "bits")?, rng),
        Kind::Ber(rate) => {
            let count = Binomial::new(sites as u64, rate).map_err(|e| fault.refuse(e))?.sample(rng);
            scatter(targets, sites, check(count, sites, "bits")?, rng)
        }
        // The only target is that element.
        Kind::At { .. } => scatter(targets, sites, 1, rng),
        Kind::Wipe(len) => run(targets, check(len as u64, bytes(), "bytes")?, neighbours, rng),
        Kind::Burst(len) => {
            at_random(run(targets, check(len as u64, bytes(), "bytes")?, neighbours, rng), rng)
        }
        Kind::Pages(count) => {
            let all = targets.iter().map(|target| target.len.div_ceil(PAGE)).sum();
            let count = check(count, all, "pages")?;
            check((count * PAGE) as u64, usize::MAX, "bytes")?;
            at_random(pages(targets, all, count, rng), rng)
        }
    })
}

/// Each of these bits by the toss of a coin.
fn at_random<'a>(mut hits: Vec<Hit<'a>>, rng: &mut ChaCha8Rng) -> Vec<Hit<'a>> {
    hits.iter_mut().for_each(|hit| hit.bits &= rng.random::<u64>());
    hits
}

/// All bits of `count` of the targets' `all` pages. They are counted from each tensor's start, so
/// that the damage does not depend on its address.
fn pages<'a>(
    targets: &'a [Target],
    all: usize,
    count: usize,
    rng: &mut ChaCha8Rng,
) -> Vec<Hit<'a>> {
    let mut chosen = sample(rng, all, count).into_vec();
    chosen.sort_unstable();
    let (mut chosen, mut first, mut hits) = (chosen.into_iter().peekable(), 0, Vec::new());
    for target in targets {
        let end = first + target.len.div_ceil(PAGE);
        while let Some(page) = chosen.next_if(|&page| page < end) {
            let start = (page - first) * PAGE;
            cover(target, start, target.len.min(start + PAGE), &mut hits);
        }
        first = end;
    }
    hits
}

impl Target<'_> {
    fn sites(&self) -> usize {
        self.len / self.dtype.size() * self.mask.count_ones() as usize
    }
}

/// `count` of the targets' `sites` bits, without replacement.
fn scatter<'a>(
    targets: &'a [Target],
    sites: usize,
    count: usize,
    rng: &mut ChaCha8Rng,
) -> Vec<Hit<'a>> {
    let mut chosen = sample(rng, sites, count).into_vec();
    chosen.sort_unstable();
    let (mut chosen, mut first) = (chosen.into_iter().peekable(), 0);
    let mut hits: Vec<Hit> = Vec::new();
    for target in targets {
        let mask = target.mask.to_le_bytes();
        let positions: Vec<usize> = mask.view_bits::<Lsb0>().iter_ones().collect();
        while let Some(site) = chosen.next_if(|&site| site < first + target.sites()) {
            let offset = (site - first) / positions.len() * target.dtype.size();
            let bits = 1 << positions[(site - first) % positions.len()];
            match hits.last_mut() {
                Some(last) if std::ptr::eq(last.target, target) && last.offset == offset => {
                    last.bits |= bits
                }
                _ => hits.push(Hit { target, offset, bits }),
            }
        }
        first += target.sites();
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
        hits.push(Hit { target, offset, bits });
    }
}
