//! The check data in host memory, and all access to the weights that it describes.
//!
//! No address is used unless it comes from a descriptor that has just won its vote. Methods
//! answer `None` when no good copy of a record is left.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::Layout;
use crate::backend::check_data::Code;
use crate::backend::tables::{CODE_WORDS, COPIES, Descriptor, Format, Record, vote};
use crate::choices::Policy;
use crate::code::{Check, Keys, TILE_BYTES};
use crate::dtype::little_endian;
use crate::error::Result;
use crate::stats::Bounds;
use crate::support::memory;

pub(super) struct Store {
    pub format: Format,
    /// Atomic, so that the compiler assumes nothing about memory that faults change.
    words: Box<[AtomicU64]>,
}

impl Store {
    /// # Safety
    ///
    /// Whenever the store is used, the layout's spans are valid for reads, and for writes where
    /// they say so.
    pub unsafe fn new(layout: &Layout, policy: Policy, seed: u64) -> Result<Self> {
        let format = Format::new(layout, policy);
        let words = memory::collect((0..format.words).map(|_| AtomicU64::new(0)))?;
        let store = Self { format, words: words.into() };
        let base = store.words.as_ptr().expose_provenance();
        for (number, record) in format.records(layout, seed, base).iter().enumerate() {
            store.set_record(number, record);
        }
        Ok(store)
    }

    pub fn addresses(&self) -> Range<usize> {
        let words = self.words[self.format.digests..].as_ptr_range();
        words.start.expose_provenance()..words.end.addr()
    }

    fn record_words(&self, copy: usize, number: usize) -> &[AtomicU64] {
        let len = self.format.record_words;
        &self.words[self.format.records[copy] + number * len..][..len]
    }

    #[inline]
    fn copies(&self, number: usize) -> [Record; COPIES] {
        std::array::from_fn(|copy| {
            let words = self.record_words(copy, number);
            std::array::from_fn(|i| words.get(i).map_or(0, |word| word.load(Relaxed)))
        })
    }

    fn copies_agree(&self, number: usize) -> bool {
        let [a, b, c] = [0, 1, 2].map(|copy| self.record_words(copy, number));
        let words = a.iter().zip(b).zip(c);
        words
            .map(|((a, b), c)| [a, b, c].map(|word| word.load(Relaxed)))
            .all(|[a, b, c]| a == b && a == c)
    }

    fn set_record(&self, number: usize, record: &Record) {
        for copy in 0..COPIES {
            store(self.record_words(copy, number), record.iter().copied());
        }
    }

    /// Counts the records whose copies differ, and mends them if asked to. A scan of some of the
    /// tiles takes the same share of the records.
    pub fn vet(&self, tiles: &Range<usize>, repair: bool) -> Option<u64> {
        let share = |tile: usize| tile * (1 + self.format.spans) / self.format.tiles;
        let mut damaged = 0;
        for number in share(tiles.start)..share(tiles.end) {
            // Copies that agree on nonsense fail their vote when the scan reaches them.
            if !self.copies_agree(number) {
                damaged += 1;
                let record = vote(number, self.copies(number))?;
                if repair {
                    self.set_record(number, &record);
                }
            }
        }
        Some(damaged)
    }

    pub fn seed(&self) -> Option<u64> {
        vote(0, self.copies(0)).map(|record| record[0])
    }

    pub fn descriptor(&self, span: usize) -> Option<Descriptor> {
        Descriptor::from_record(vote(1 + span, self.copies(1 + span))?)
    }

    pub fn set_bounds(&self, span: usize, bounds: Bounds) -> Option<()> {
        let descriptor = Descriptor { bounds: bounds.to_words(), ..self.descriptor(span)? };
        self.set_record(1 + span, &descriptor.to_record(span));
        Some(())
    }

    /// The last of the first `spans` spans that `starts_by` holds for; it must for the first.
    pub fn find(&self, spans: usize, starts_by: impl Fn(&Descriptor) -> bool) -> Option<usize> {
        last_span(spans, |span| Some(starts_by(&self.descriptor(span)?)))
    }

    pub fn span_bytes(&self, span: usize) -> Option<&[u8]> {
        let Descriptor { address, len, .. } = self.descriptor(span)?;
        // SAFETY: a descriptor that wins its vote is one that `new` wrote, so it names a span of
        // the layout or the parity.
        Some(unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), len) })
    }

    fn span_holding(&self, tile: usize) -> Option<(usize, Descriptor)> {
        // A search of one copy is much quicker than a vote at each step, and one vote confirms it.
        let starts_by = |span: usize| {
            Some(self.record_words(0, 1 + span)[3].load(Relaxed) as u32 as usize <= tile)
        };
        let guess = last_span(self.format.spans, starts_by)?;
        let holds = |d: &Descriptor| {
            (d.first_tile..d.first_tile + d.len.div_ceil(TILE_BYTES)).contains(&tile)
        };
        if let Some(descriptor) = self.descriptor(guess).filter(holds) {
            return Some((guess, descriptor));
        }
        let span = self.find(self.format.spans, |d| d.first_tile <= tile)?;
        Some((span, self.descriptor(span)?))
    }

    /// Visits these tiles in order.
    pub fn walk<'a>(&'a self, tiles: Range<usize>, mut visit: impl FnMut(&Tile<'a>)) -> Option<()> {
        let (mut span, mut descriptor) = self.span_holding(tiles.start)?;
        for number in tiles {
            if (number - descriptor.first_tile) * TILE_BYTES >= descriptor.len {
                span += 1;
                descriptor = self.descriptor(span)?;
            }
            let offset = (number - descriptor.first_tile) * TILE_BYTES;
            visit(&Tile { number, span, offset, descriptor, store: PhantomData });
        }
        Some(())
    }

    pub fn tile(&self, number: usize) -> Option<Tile<'_>> {
        let mut found = None;
        self.walk(number..number + 1, |tile| found = Some(*tile))?;
        found
    }

    /// A tile's digest; and its check words in pairs, followed by its spare digest.
    pub fn code_words(&self, tile: usize) -> (&AtomicU64, &[AtomicU64; CODE_WORDS]) {
        let codes = self.words[self.format.codes..].as_chunks().0;
        (&self.words[self.format.digests + tile], &codes[tile])
    }

    pub fn code(&self, tile: usize) -> Code {
        let (digest, words) = self.code_words(tile);
        let words = words.each_ref().map(|word| word.load(Relaxed));
        Code {
            digest: digest.load(Relaxed),
            check: std::array::from_fn(|i| (words[i / 2] >> (32 * (i % 2))) as u32),
            spare: words[CODE_WORDS - 1],
        }
    }

    /// True if both of a tile's digests are this one, and so its check words are whole.
    #[inline]
    pub fn has_digest(&self, keys: &Keys, tile: usize, digest: u64) -> bool {
        let (first, [check @ .., spare]) = self.code_words(tile);
        // This is `Keys::spare`, on the words as they are stored.
        let second =
            check.iter().zip(keys.words.as_chunks().0).fold(digest, |sum, (pair, &[low, high])| {
                let pair = pair.load(Relaxed);
                sum.wrapping_add((pair & 0xffff_ffff) * u64::from(low))
                    .wrapping_add((pair >> 32) * u64::from(high))
            });
        digest == first.load(Relaxed) && second == spare.load(Relaxed)
    }

    pub fn set_code(&self, keys: &Keys, tile: usize, digest: u64, check: &Check) {
        let pairs =
            check.as_chunks().0.iter().map(|&[low, high]| u64::from(low) | u64::from(high) << 32);
        let (first, words) = self.code_words(tile);
        store(words, pairs.chain([keys.spare(digest, check)]));
        first.store(digest, Relaxed);
    }

    pub fn set_parity(&self, parity: &[u8]) {
        let words = parity.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes));
        store(&self.words[self.format.parity..][..self.format.parity_bytes / 8], words);
    }
}

/// A binary search for the last of `spans` that `starts_by` holds for.
fn last_span(spans: usize, starts_by: impl Fn(usize) -> Option<bool>) -> Option<usize> {
    let (mut low, mut high) = (0, spans);
    while high - low > 1 {
        let middle = low.midpoint(high);
        if starts_by(middle)? { low = middle } else { high = middle }
    }
    Some(low)
}

fn store(words: &[AtomicU64], values: impl Iterator<Item = u64>) {
    words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
}

/// One tile of a span whose descriptor has won its vote. Only a [`Store`] makes them.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub number: usize,
    pub span: usize,
    /// Bytes from the start of the span.
    pub offset: usize,
    pub descriptor: Descriptor,
    store: PhantomData<&'a Store>,
}

impl<'a> Tile<'a> {
    pub fn len(&self) -> usize {
        TILE_BYTES.min(self.descriptor.len - self.offset)
    }

    /// The tile's memory. It must not be held across [`Self::write`].
    pub fn bytes(&self) -> &'a [u8] {
        let start = with_exposed_provenance(self.descriptor.address + self.offset);
        // SAFETY: the tile lies inside a span that the store's maker vouched for.
        unsafe { std::slice::from_raw_parts(start, self.len()) }
    }

    /// Stores one whole element, so that a forward on another thread sees it old or new.
    pub fn write(&self, at: usize, element: &[u8]) {
        assert!(self.descriptor.writable && at + element.len() <= self.len());
        let address = self.descriptor.address + self.offset + at;
        let (target, bits) = (with_exposed_provenance_mut::<u8>(address), little_endian(element));
        // SAFETY: the bytes lie inside a writable span, and each wide store is aligned.
        unsafe {
            match (element.len(), address % element.len()) {
                (2, 0) => target.cast::<u16>().write_volatile((bits as u16).to_le()),
                (4, 0) => target.cast::<u32>().write_volatile((bits as u32).to_le()),
                (8, 0) => target.cast::<u64>().write_volatile(bits.to_le()),
                _ => target.copy_from(element.as_ptr(), element.len()),
            }
        }
    }
}
