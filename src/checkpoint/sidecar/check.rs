//! Compares bytes with a seal and works out what they should be. Nothing is written here.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::container::Seal;
use super::index::{Kept, Span};
use crate::checkpoint::Progress;
use crate::checkpoint::input::{Data, PIECE_BYTES, split};
use crate::code::parity::{self, LostTiles};
use crate::code::{TILE_BYTES, mix};
use crate::error::{Error, Result};
use crate::report::Tier;
use crate::support::parallel;

/// Tiles that one job checks.
const JOB_TILES: usize = 256;

/// Gives the bytes of a span as found, or `None` if they are not at hand.
pub(super) type Source<'a> = &'a (dyn Fn(usize) -> Result<Option<Data<'a>>> + Sync);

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
        for range in self.lost.iter().map(|&tile| span.bytes_of(tile..tile + 1)) {
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            }
        }
        ranges
    }

    /// A tile as found, with the repair that is known for it.
    fn repaired<'a>(&self, tile: usize, found: &'a [u8]) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(found);
        for &(at, byte) in self.repairs.get(&tile).iter().flat_map(|repair| &repair.bytes) {
            bytes.to_mut()[usize::from(at)] = byte;
        }
        bytes
    }

    /// Lets the sum in the index have the last word: it clears tiles whose records were lost, and
    /// would expose a wrong repair.
    fn settle(&mut self, span: &Span) {
        match span.kept {
            Kept::Coded { sum, .. } if sum == self.sum => self.lost.clear(),
            Kept::Coded { .. } if self.lost.is_empty() => {
                self.repairs.clear();
                self.lost.extend(span.tiles());
            }
            _ => {}
        }
    }
}

/// The findings for each span. Spans that are not at hand have none.
pub(super) fn check(
    seal: &Seal,
    source: Source<'_>,
    progress: Progress<'_>,
) -> Result<Vec<Findings>> {
    let spans = &seal.index.spans;
    let all = parallel::map(spans.len(), |number| match source(number)? {
        Some(data) => check_span(seal, &spans[number], &data, progress),
        None => Ok(Findings::default()),
    });
    let mut all = all.into_iter().collect::<Result<Vec<_>>>()?;
    if !seal.parity.is_empty() && all.iter().any(|findings| !findings.lost.is_empty()) {
        rebuild(seal, source, &mut all)?;
    }
    Ok(all)
}

/// All that can be found without the parity.
pub(super) fn check_span(
    seal: &Seal,
    span: &Span,
    data: &Data,
    progress: Progress<'_>,
) -> Result<Findings> {
    let jobs: Vec<_> = split(span.tiles(), JOB_TILES).collect();
    let jobs = parallel::map(jobs.len(), |job| {
        let findings = check_tiles(seal, span, data, jobs[job].clone());
        progress(span.bytes_of(jobs[job].clone()).len());
        findings
    });
    let mut findings = Findings::default();
    for job in jobs {
        let job = job?;
        findings.repairs.extend(job.repairs);
        findings.lost.extend(job.lost);
        findings.sum = findings.sum.wrapping_add(job.sum);
    }
    findings.settle(span);
    Ok(findings)
}

/// Puts some tiles of a span through their digests and their code.
pub(super) fn check_tiles(
    seal: &Seal,
    span: &Span,
    data: &Data,
    tiles: Range<usize>,
) -> Result<Findings> {
    let records = seal.records(span, tiles.clone())?;
    let mut findings = Findings::default();
    each_tile(span, data, tiles.clone(), |tile, found| {
        let repair = match span.kept {
            Kept::Verbatim(ref kept) => {
                let sealed = &seal.index.unpacked[kept.clone()][span.bytes_of(tile..tile + 1)];
                Repair::between(found, sealed, Tier::Code)
            }
            Kept::Coded { first_tile, .. } => {
                let number = first_tile + tile;
                let mended = seal.coder.mend(number, found, &records[tile - tiles.start]);
                let (sealed, digest) = mended.unwrap_or_else(|| {
                    findings.lost.insert(tile);
                    (Cow::Borrowed(found), seal.coder.digest(number, found))
                });
                findings.sum = findings.sum.wrapping_add(mix(digest));
                match sealed {
                    Cow::Borrowed(_) => None,
                    Cow::Owned(sealed) => Repair::between(found, &sealed, Tier::Code),
                }
            }
        };
        findings.repairs.extend(repair.map(|repair| (tile, repair)));
    })?;
    Ok(findings)
}

/// Calls `visit` with the number and the bytes of each of these tiles.
fn each_tile(
    span: &Span,
    data: &Data,
    tiles: Range<usize>,
    mut visit: impl FnMut(usize, &[u8]),
) -> Result<()> {
    let mut buffer = Vec::new();
    for piece in split(tiles, PIECE_BYTES / TILE_BYTES) {
        let bytes = data.read(span.bytes_of(piece.clone()), &mut buffer)?;
        piece.zip(bytes.chunks(TILE_BYTES)).for_each(|(tile, bytes)| visit(tile, bytes));
    }
    Ok(())
}

/// Rebuilds lost tiles from the parity.
fn rebuild(seal: &Seal, source: Source<'_>, all: &mut [Findings]) -> Result<()> {
    let mut errors = seal.read_parity()?;
    let mut spans = Vec::new();
    for (number, (span, findings)) in seal.index.spans.iter().zip(all).enumerate() {
        let (Kept::Coded { first_tile, position, .. }, Some(_)) = (&span.kept, span.place) else {
            continue;
        };
        let Some(data) = source(number)? else { continue };
        each_tile(span, &data, span.tiles(), |tile, found| {
            parity::fold_in(
                &mut errors,
                position + tile * TILE_BYTES,
                &findings.repaired(tile, found),
            );
        })?;
        if !findings.lost.is_empty() {
            let (first_tile, position) = (*first_tile, *position);
            spans.push(Damaged { span, first_tile, position, data, findings });
        }
    }
    let mut lost = Rebuild { seal, spans };
    parity::rebuild(&mut errors, &mut lost)?;
    lost.spans.iter_mut().for_each(|damaged| damaged.findings.settle(damaged.span));
    Ok(())
}

/// The spans that have lost tiles and a share in the parity.
struct Rebuild<'a> {
    seal: &'a Seal,
    spans: Vec<Damaged<'a>>,
}

struct Damaged<'a> {
    span: &'a Span,
    first_tile: usize,
    position: usize,
    data: Data<'a>,
    findings: &'a mut Findings,
}

impl LostTiles for Rebuild<'_> {
    /// One of `spans`, and a tile of it.
    type Tile = (usize, usize);
    type Error = Error;

    fn lost(&self) -> Result<Vec<(Self::Tile, Range<usize>)>> {
        let mut lost = Vec::new();
        for (number, Damaged { span, position, findings, .. }) in self.spans.iter().enumerate() {
            for &tile in &findings.lost {
                let bytes = span.bytes_of(tile..tile + 1);
                lost.push(((number, tile), position + bytes.start..position + bytes.end));
            }
        }
        Ok(lost)
    }

    fn read(&self, (number, tile): Self::Tile) -> Result<Vec<u8>> {
        let Damaged { span, data, .. } = &self.spans[number];
        Ok(data.read(span.bytes_of(tile..tile + 1), &mut Vec::new())?.to_vec())
    }

    fn confirm(
        &mut self,
        (number, tile): Self::Tile,
        found: &[u8],
        candidate: Vec<u8>,
    ) -> Result<Option<Vec<u8>>> {
        let Damaged { span, first_tile, findings, .. } = &mut self.spans[number];
        let (coder, number) = (&self.seal.coder, *first_tile + tile);
        // The tile code takes care of flips in the parity, and its digest confirms the result.
        let record = self.seal.records(span, tile..tile + 1)?[0];
        let Some((sealed, digest)) = coder.mend(number, &candidate, &record) else {
            return Ok(None);
        };
        findings.lost.remove(&tile);
        findings.repairs.extend(Repair::between(found, &sealed, Tier::Parity).map(|r| (tile, r)));
        let change = mix(digest).wrapping_sub(mix(coder.digest(number, found)));
        findings.sum = findings.sum.wrapping_add(change);
        Ok(Some(sealed.into_owned()))
    }
}
