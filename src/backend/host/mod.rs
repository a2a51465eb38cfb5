//! The back end for host memory, written once over the [`Kernels`] that do its arithmetic.
//!
//! Weights can change under a scan; that is the point. So the pass over them only marks tiles as
//! dirty, and each decision to write is taken on a private copy of one tile.

mod parity;
mod peek;
mod repair;
mod store;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use bitvec::boxed::BitBox;
use bitvec::vec::BitVec;

use self::store::{Store, Tile};
use super::{Backend, Findings, Layout, Lost};
use crate::choices::Policy;
use crate::code::{Check, Keys, TILE_BYTES};
use crate::error::Result;
use crate::stats::{self, Bounds, Float, Summary};
use crate::support::memory;

/// Threads take this many tiles at a time: enough to hide finding the first, few enough to finish
/// together.
const TILES_PER_JOB: usize = 32;

/// A hardware prefetcher runs only so far ahead in each page, so a core gets more from memory by
/// reading this many places side by side.
pub(super) const STREAMS: usize = 4;

/// Tiles that are read side by side.
pub(super) type Abreast<'a> = [&'a [u8]; STREAMS];

/// The arithmetic of the host back end, and the threads that it runs on.
pub(super) trait Kernels: Send + Sync + 'static {
    /// Σ kᵢ·wᵢ over a tile.
    fn keyed_sum(&self, keys: &Keys, tile: &[u8]) -> u64;
    /// The same over each of several.
    fn keyed_sums(&self, keys: &Keys, tiles: Abreast) -> [u64; STREAMS] {
        tiles.map(|tile| self.keyed_sum(keys, tile))
    }
    /// True if `bounds` admits every element of a tile.
    fn admits(&self, bounds: &Bounds, tile: &[u8]) -> bool;
    /// The XOR of a tile's 64-bit words, the last one padded with zeros.
    fn read(&self, tile: &[u8]) -> u64;
    /// Says that these words will be read soon.
    fn expect(&self, _words: &[AtomicU64]) {}
    fn encode(&self, tile: &[u8], digest: u64) -> Check;
    /// May answer true if decoding would fail, to spare it.
    fn is_hopeless(&self, _check: &Check, _encoded: &Check) -> bool {
        false
    }
    fn summarise(&self, float: Float, runs: &[&[u8]]) -> Result<Summary>;
    /// Calls `job(0)` to `job(count - 1)` without allocating.
    fn share(&self, count: usize, job: &(dyn Fn(usize) + Sync));
    /// The results of `job(0)` to `job(count - 1)`.
    fn map<T: Send>(&self, count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T>;
}

pub(super) struct Host<K> {
    kernels: K,
    layout: Arc<Layout>,
    policy: Policy,
    store: Store,
    dirty: BitBox<AtomicUsize>,
}

impl<K: Kernels> Host<K> {
    /// # Safety
    ///
    /// As for [`super::open`].
    pub unsafe fn new(kernels: K, layout: Arc<Layout>, policy: Policy, seed: u64) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let store = unsafe { Store::new(&layout, policy, seed)? };
        let words = store.format.tiles.div_ceil(usize::BITS as usize);
        let dirty = BitVec::from_vec(memory::collect((0..words).map(|_| AtomicUsize::new(0)))?)
            .into_boxed_bitslice();
        Ok(Self { kernels, layout, policy, store, dirty })
    }

    /// Turns the store's "no copy of that record is left" into an error.
    fn vouch<T>(&self, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.layout.tables_lost())
    }

    fn keys(&self) -> Result<Keys> {
        self.vouch(self.store.seed()).map(Keys::new)
    }

    fn digest(&self, keys: &Keys, tile: &Tile, bytes: &[u8]) -> u64 {
        keys.salt(tile.number, bytes.len()).wrapping_add(self.kernels.keyed_sum(keys, bytes))
    }

    /// Marks a tile unless it matches both its digests. The second vouches for its check words.
    fn compare_tile(&self, keys: &Keys, (tile, bytes): (usize, &[u8]), keyed_sum: u64) {
        let digest = keys.salt(tile, bytes.len()).wrapping_add(keyed_sum);
        if !self.store.has_digest(keys, tile, digest) {
            self.dirty.set_aliased(tile, true);
        }
    }

    /// One job of the pass under policy `exact`.
    fn compare(&self, keys: &Keys, tiles: Range<usize>) -> Option<()> {
        // Tiles wait until there are enough to read side by side: whole ones, and short ones apart.
        let mut queues = [([(0, &[][..]); STREAMS], 0); 2];
        self.store.walk(tiles, |tile| {
            // These arrive from memory while the tile is read.
            let (digest, code) = self.store.code_words(tile.number);
            self.kernels.expect(std::slice::from_ref(digest));
            self.kernels.expect(code);
            let (waiting, len) = &mut queues[usize::from(tile.len() < TILE_BYTES)];
            waiting[*len] = (tile.number, tile.bytes());
            *len = (*len + 1) % STREAMS;
            if *len == 0 {
                let sums = self.kernels.keyed_sums(keys, waiting.map(|(_, bytes)| bytes));
                waiting
                    .iter()
                    .zip(sums)
                    .for_each(|(&tile, sum)| self.compare_tile(keys, tile, sum));
            }
        })?;
        for &tile in queues.iter().flat_map(|(waiting, len)| &waiting[..*len]) {
            self.compare_tile(keys, tile, self.kernels.keyed_sum(keys, tile.1));
        }
        Some(())
    }

    /// Deals tiles out to all threads, without allocating.
    fn share(
        &self,
        tiles: Range<usize>,
        job: impl Fn(Range<usize>) -> Option<()> + Sync,
    ) -> Result<()> {
        let whole = AtomicBool::new(true);
        self.kernels.share(tiles.len().div_ceil(TILES_PER_JOB), &|number| {
            let first = tiles.start + number * TILES_PER_JOB;
            if job(first..tiles.end.min(first + TILES_PER_JOB)).is_none() {
                whole.store(false, Relaxed);
            }
        });
        self.vouch(whole.into_inner().then_some(()))
    }

    fn visit(&self, tiles: Range<usize>, visit: impl Fn(&Tile) + Sync) -> Result<()> {
        self.share(tiles, |tiles| self.store.walk(tiles, &visit))
    }

    /// The pass over the weights. It marks the tiles that are not as sealed.
    fn mark(&mut self, tiles: Range<usize>, repair: bool, findings: &mut Findings) -> Result<()> {
        findings.check_data += self.vouch(self.store.vet(&tiles, repair))?;
        self.dirty.fill(false);
        if self.policy == Policy::Exact {
            let keys = self.keys()?;
            return self.share(tiles, |tiles| self.compare(&keys, tiles));
        }
        self.visit(tiles, |tile| {
            if tile.descriptor.bounds().is_some_and(|b| !self.kernels.admits(&b, tile.bytes())) {
                self.dirty.set_aliased(tile.number, true);
            }
        })
    }

    fn mend_marked(&self, repair: bool, given_up: &Lost, findings: &mut Findings) -> Result<()> {
        if self.policy == Policy::Exact && self.dirty.any() {
            return self.mend_dirty(repair, given_up, findings);
        }
        for tile in self.dirty.iter_ones() {
            let tile = self.vouch(self.store.tile(tile))?;
            if let Some(bounds) = tile.descriptor.bounds() {
                repair::exponents(&tile, &bounds, repair, findings);
            }
        }
        Ok(())
    }

    fn runs(&self, group: usize) -> Result<Vec<&[u8]>> {
        let spans = self.layout.groups[group].spans.iter();
        self.vouch(spans.map(|&span| self.store.span_bytes(span)).collect())
    }
}

impl<K: Kernels> Backend for Host<K> {
    fn summarise(&mut self, groups: &[usize]) -> Result<Vec<Option<Summary>>> {
        let summarise = |group: usize| match Float::of(self.layout.groups[group].dtype) {
            Some(float) => Ok(Some(self.kernels.summarise(float, &self.runs(group)?)?)),
            None => Ok(None),
        };
        self.kernels.map(groups.len(), |i| summarise(groups[i])).into_iter().collect()
    }

    fn largest_inside(&mut self, group: usize, bounds: &Bounds) -> Result<u64> {
        Ok(stats::largest_inside(&self.runs(group)?, bounds))
    }

    fn set_bounds(&mut self, bounds: &[Option<Bounds>]) -> Result<()> {
        for (number, span) in self.layout.spans.iter().enumerate() {
            if let Some(bounds) = bounds[span.group] {
                self.vouch(self.store.set_bounds(number, bounds))?;
            }
        }
        Ok(())
    }

    fn seal(&mut self, tiles: &[Range<usize>]) -> Result<()> {
        self.store.set_parity(&self.stripes()?);
        let keys = self.keys()?;
        let parity = self.layout.tiles..self.store.format.tiles;
        let mut jobs = Vec::new();
        for tiles in tiles.iter().chain([&parity]) {
            let firsts = tiles.clone().step_by(TILES_PER_JOB);
            jobs.extend(firsts.map(|first| first..tiles.end.min(first + TILES_PER_JOB)));
        }
        let done = self.kernels.map(jobs.len(), |job| {
            self.store.walk(jobs[job].clone(), |tile| {
                let sealed = self.sealed(&keys, tile, tile.bytes().to_vec());
                self.store.set_code(&keys, tile.number, sealed.digest, &sealed.check);
            })
        });
        self.vouch(done.into_iter().collect())
    }

    fn tiles(&self) -> usize {
        self.store.format.tiles
    }

    fn scan(
        &mut self,
        tiles: Range<usize>,
        repair: bool,
        given_up: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        self.mark(tiles, repair, findings)?;
        self.mend_marked(repair, given_up, findings)
    }

    fn find(&mut self, tiles: Range<usize>, repair: bool, findings: &mut Findings) -> Result<Lost> {
        self.mark(tiles, repair, findings)?;
        let marked = memory::collect(self.dirty.iter_ones())?;
        if self.policy == Policy::ZScore || marked.is_empty() {
            return Ok(marked.into_iter().map(|tile| (tile, 0)).collect());
        }
        let keys = self.keys()?;
        let digests = self.kernels.map(marked.len(), |i| {
            let tile = self.store.tile(marked[i])?;
            Some((tile.number, self.digest(&keys, &tile, tile.bytes())))
        });
        self.vouch(digests.into_iter().collect())
    }

    fn peek(&mut self, tiles: Range<usize>, findings: &mut Findings) -> Result<Lost> {
        self.peek_at(tiles, findings)
    }

    fn mend(
        &mut self,
        dirty: &Lost,
        repair: bool,
        given_up: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        if dirty.is_empty() {
            return Ok(());
        }
        self.dirty.fill(false);
        dirty.keys().for_each(|&tile| self.dirty.set(tile, true));
        self.mend_marked(repair, given_up, findings)
    }

    fn rebuild(&mut self, findings: &mut Findings) -> Result<()> {
        self.rebuild_lost(findings)
    }

    fn approximate(&mut self, tile: usize, bounds: &Bounds, findings: &mut Findings) -> Result<()> {
        let tile = self.vouch(self.store.tile(tile))?;
        repair::exponents(&tile, bounds, true, findings);
        findings.lost.insert(tile.number, self.digest(&self.keys()?, &tile, tile.bytes()));
        Ok(())
    }

    fn check_data(&self) -> Range<usize> {
        self.store.addresses()
    }

    fn bare_read(&mut self) -> Result<u64> {
        let sum = AtomicU64::new(0);
        self.visit(0..self.layout.tiles, |tile| {
            sum.fetch_xor(self.kernels.read(tile.bytes()), Relaxed);
        })?;
        Ok(sum.into_inner())
    }
}
