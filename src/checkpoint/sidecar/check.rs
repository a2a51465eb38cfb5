//! Compares bytes with a seal and works out what they should be. Nothing is written here.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::container::Seal;
use super::index::{Kept, Span};
use crate::checkpoint::Progress;
use crate::code::{TILE_BYTES, mix};
use crate::error::Result;
use crate::parallel;
use crate::report::Tier;

/// Tiles that one job checks.
const BATCH_TILES: usize = 128;

/// Gives the bytes of a span as found, or `None` if they are not at hand. Zeros stand in for any
/// that are missing at the end.
pub(super) type Source<'a> = &'a (dyn Fn(usize) -> Result<Option<Cow<'a, [u8]>>> + Sync);

/// The repair of one tile.
pub(super) struct Repair {
    pub tier: Tier,
    /// Each wrong byte's offset in the tile, and its sealed value.
    bytes: Vec<(u16, u8)>,
}

impl Repair {
    fn between(found: &[u8], sealed: &[u8], tier: Tier) -> Option<Self> {
        let wrong =
            (0..).zip(found.iter().zip(sealed)).filter(|(_, (found, sealed))| found != sealed);
        (found != sealed)
            .then(|| Self { tier, bytes: wrong.map(|(at, (_, &byte))| (at, byte)).collect() })
    }
}

/// What is wrong with one span. Tiles are counted from its start.
#[derive(Default)]
pub(super) struct Findings {
    pub repairs: BTreeMap<usize, Repair>,
    /// Tiles that differ from the seal in an unknown way.
    pub lost: BTreeSet<usize>,
    /// The sum of the mixed digests of the tiles as they are, once repaired.
    sum: u64,
}

impl Findings {
    /// The offset in the span and the sealed value of each byte that is known to be wrong.
    pub fn wrong_bytes(&self) -> impl Iterator<Item = (usize, u8)> {
        self.repairs.iter().flat_map(|(tile, repair)| {
            repair.bytes.iter().map(move |&(at, byte)| (tile * TILE_BYTES + usize::from(at), byte))
        })
    }

    /// The lost tiles as offsets in the span, neighbours joined.
    pub fn lost_ranges(&self, span: &Span) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for range in self.lost.iter().map(|&tile| tile_range(span, tile)) {
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            }
        }
        ranges
    }

    /// A tile as found, with the repair that is known for it.
    fn tile<'a>(&self, span: &Span, bytes: &'a [u8], tile: usize) -> Cow<'a, [u8]> {
        let range = tile_range(span, tile);
        let mut found =
            Cow::Borrowed(&bytes[range.start.min(bytes.len())..range.end.min(bytes.len())]);
        if found.len() < range.len() {
            found.to_mut().resize(range.len(), 0);
        }
        for &(at, byte) in self.repairs.get(&tile).iter().flat_map(|repair| &repair.bytes) {
            found.to_mut()[usize::from(at)] = byte;
        }
        found
    }

    /// Lets the sum in the index have the last word: it clears tiles whose records were lost, and
    /// would expose a wrong repair.
    fn settle(&mut self, span: &Span) {
        match span.kept {
            Kept::Coded { sum, .. } if sum == self.sum => self.lost.clear(),
            Kept::Coded { .. } if self.lost.is_empty() => {
                self.repairs.clear();
                self.lost.extend(0..span.len.div_ceil(TILE_BYTES));
            }
            _ => {}
        }
    }
}

fn tile_range(span: &Span, tile: usize) -> Range<usize> {
    tile * TILE_BYTES..span.len.min((tile + 1) * TILE_BYTES)
}

/// The findings for each span. Spans that are not at hand have none.
pub(super) fn check(
    seal: &Seal<'_>,
    source: Source<'_>,
    progress: Progress<'_>,
) -> Result<Vec<Findings>> {
    let spans = &seal.index.spans;
    let all = parallel::map(spans.len(), |number| {
        let found = source(number)?;
        Ok(found
            .map(|bytes| check_span(seal, &spans[number], &bytes, progress))
            .unwrap_or_default())
    });
    let mut all = all.into_iter().collect::<Result<Vec<_>>>()?;
    if !seal.parity.is_empty() && all.iter().any(|findings| !findings.lost.is_empty()) {
        rebuild(seal, source, &mut all)?;
    }
    Ok(all)
}

fn check_span(seal: &Seal<'_>, span: &Span, bytes: &[u8], progress: Progress<'_>) -> Findings {
    let tiles = span.len.div_ceil(TILE_BYTES);
    let batches = parallel::map(tiles.div_ceil(BATCH_TILES), |batch| {
        let (mut findings, mut done) = (Findings::default(), 0);
        for tile in (batch * BATCH_TILES..tiles).take(BATCH_TILES) {
            let found = findings.tile(span, bytes, tile);
            let repair = match span.kept {
                Kept::Verbatim(ref kept) => {
                    let sealed = &seal.index.unpacked[kept.clone()][tile_range(span, tile)];
                    Repair::between(&found, sealed, Tier::Code)
                }
                Kept::Coded { first_tile, .. } => {
                    let number = first_tile + tile;
                    let (sealed, digest) = seal
                        .coder
                        .mend(number, &found, &seal.records[number])
                        .unwrap_or_else(|| {
                            findings.lost.insert(tile);
                            (Cow::Borrowed(&found), seal.coder.digest(number, &found))
                        });
                    findings.sum = findings.sum.wrapping_add(mix(digest));
                    match sealed {
                        Cow::Borrowed(_) => None,
                        Cow::Owned(sealed) => Repair::between(&found, &sealed, Tier::Code),
                    }
                }
            };
            findings.repairs.extend(repair.map(|repair| (tile, repair)));
            done += found.len();
        }
        progress(done);
        findings
    });
    let mut findings = Findings::default();
    for batch in batches {
        findings.repairs.extend(batch.repairs);
        findings.lost.extend(batch.lost);
        findings.sum = findings.sum.wrapping_add(batch.sum);
    }
    findings.settle(span);
    findings
}

/// XORs the bytes that start at `position` of the striped spans into their parity bytes.
pub(super) fn xor_into(parity: &mut [u8], position: usize, mut bytes: &[u8]) {
    let mut column = position % parity.len();
    while !bytes.is_empty() {
        let stripe = &mut parity[column..];
        stripe.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum ^= byte);
        (bytes, column) = (&bytes[stripe.len().min(bytes.len())..], 0);
    }
}

/// Rebuilds lost tiles from the parity.
fn rebuild(seal: &Seal<'_>, source: Source<'_>, all: &mut [Findings]) -> Result<()> {
    let striped = || {
        seal.index.spans.iter().enumerate().filter_map(|(number, span)| match span.kept {
            Kept::Coded { first_tile, position, .. } => {
                span.place.map(|_| (number, span, first_tile, position))
            }
            Kept::Verbatim(_) => None,
        })
    };
    // With all bytes XORed in again, what is left of the parity is the XOR of the errors.
    let mut errors = seal.parity.to_vec();
    for (number, span, _, position) in striped() {
        let Some(bytes) = source(number)? else { continue };
        for tile in 0..span.len.div_ceil(TILE_BYTES) {
            xor_into(
                &mut errors,
                position + tile * TILE_BYTES,
                &all[number].tile(span, &bytes, tile),
            );
        }
    }
    for (number, span, first_tile, position) in striped() {
        let findings = &mut all[number];
        if findings.lost.is_empty() {
            continue;
        }
        let Some(bytes) = source(number)? else { continue };
        let lost: Vec<usize> = findings.lost.iter().copied().collect();
        let rebuilt = parallel::map(lost.len(), |i| {
            let (found, number) = (findings.tile(span, &bytes, lost[i]), first_tile + lost[i]);
            let (before, from) = errors.split_at((position + lost[i] * TILE_BYTES) % errors.len());
            let errors = from.iter().chain(before).cycle();
            let candidate: Vec<u8> =
                found.iter().zip(errors).map(|(byte, error)| byte ^ error).collect();
            // The tile code takes care of flips in the parity, and its digest confirms the result.
            let (sealed, digest) = seal.coder.mend(number, &candidate, &seal.records[number])?;
            let change = mix(digest).wrapping_sub(mix(seal.coder.digest(number, &found)));
            Some((Repair::between(&found, &sealed, Tier::Parity), change))
        });
        for (tile, rebuilt) in lost.into_iter().zip(rebuilt) {
            let Some((repair, change)) = rebuilt else { continue };
            findings.lost.remove(&tile);
            findings.repairs.extend(repair.map(|repair| (tile, repair)));
            findings.sum = findings.sum.wrapping_add(change);
        }
        findings.settle(span);
    }
    Ok(())
}
