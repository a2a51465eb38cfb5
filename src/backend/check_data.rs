//! A back end's check data, read and written from the host. Its format is the same everywhere, so
//! work off the hot path needs no code for each device.

use std::ops::Range;

use super::tables::{CODE_WORDS, Format, Record, vote};
use super::{Backend, Layout, memory};
use crate::choices::Policy;
use crate::code::{self, Check, Keys, TILE_BYTES};
use crate::error::Result;
use crate::support::memory::{collect, reserve};

pub(crate) struct CheckData<'a> {
    layout: &'a Layout,
    format: Format,
    /// The address of word 0.
    base: usize,
}

/// The check data of one tile, as found.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Code {
    pub digest: u64,
    pub check: Check,
    pub spare: u64,
}

impl Code {
    /// What the spare digest says that the digest is.
    fn second_digest(&self, keys: &Keys) -> u64 {
        self.spare.wrapping_sub(keys.spare(0, &self.check))
    }

    /// True if the check data agrees with itself, so that a tile that differs from it is wrong.
    pub fn is_whole(&self, keys: &Keys) -> bool {
        // No digest is zero but by a chance of 2⁻⁶⁴, and zeroed check data agrees with itself.
        self.digest != 0 && self.digest == self.second_digest(keys)
    }

    /// True if either digest is this one.
    pub fn confirms(&self, keys: &Keys, digest: u64) -> bool {
        digest == self.digest || digest == self.second_digest(keys)
    }

    /// The check data of the same bytes under a salt that is `shift` greater. Damage stays damage.
    fn salted(self, keys: &Keys, shift: u64) -> Self {
        let digest = self.digest.wrapping_add(shift);
        // The code is linear, and the digest is the part of the message with the lowest degree.
        let difference = code::encode_plainly(&[], digest ^ self.digest);
        let check = std::array::from_fn(|i| self.check[i] ^ difference[i]);
        let spare = keys.spare(self.second_digest(keys).wrapping_add(shift), &check);
        Self { digest, check, spare }
    }
}

impl<'a> CheckData<'a> {
    /// `backend` is the one that was opened for `layout` under `policy`.
    pub fn of(backend: &'a dyn Backend, layout: &'a Layout, policy: Policy) -> Self {
        let format = Format::new(layout, policy);
        Self { layout, format, base: backend.check_data().start - 8 * format.digests }
    }

    fn read(&self, first: usize, count: usize) -> Result<Vec<u64>> {
        assert!(first + count <= self.format.words);
        let mut words = memory::zeroed(count)?;
        let bytes = bytemuck::cast_slice_mut(&mut words);
        // SAFETY: the words lie in the block of the back end that `self` borrows.
        unsafe { memory::read_now(self.layout.device, self.base + 8 * first, bytes)? };
        Ok(words)
    }

    fn write(&self, first: usize, words: &[u64]) -> Result<()> {
        assert!(first + words.len() <= self.format.words);
        // SAFETY: as for `read`, and a back end holds no plain reference to its block.
        unsafe {
            memory::write_now(
                self.layout.device,
                self.base + 8 * first,
                bytemuck::cast_slice(words),
            )
        }
    }

    /// The seed of the keys, unless no good copy is left.
    pub fn seed(&self) -> Result<Option<u64>> {
        let mut copies = [Record::default(); 3];
        let words = self.format.record_words;
        for (copy, first) in copies.iter_mut().zip(self.format.records) {
            copy[..words].copy_from_slice(&self.read(first, words)?);
        }
        Ok(vote(0, copies).map(|record| record[0]))
    }

    /// Policy `exact`: the check data of these tiles.
    pub fn codes(&self, tiles: Range<usize>) -> Result<Vec<Code>> {
        let digests = self.read(self.format.digests + tiles.start, tiles.len())?;
        let first = self.format.codes + tiles.start * CODE_WORDS;
        let words = self.read(first, tiles.len() * CODE_WORDS)?;
        let code = |(digest, words): (u64, &[u64; CODE_WORDS])| Code {
            digest,
            check: std::array::from_fn(|i| (words[i / 2] >> (32 * (i % 2))) as u32),
            spare: words[CODE_WORDS - 1],
        };
        Ok(collect(digests.into_iter().zip(words.as_chunks().0).map(code))?)
    }

    /// Policy `exact`: takes over the check data of spans that `old` has too, under the same keys.
    /// `spans` holds the old number and the new number of each. All other tiles are left unsealed.
    pub fn inherit(&self, old: &Self, keys: &Keys, spans: &[(usize, usize)]) -> Result<()> {
        let before = old.codes(0..old.layout.tiles)?;
        let mut codes = collect(std::iter::repeat_n(Code::default(), self.layout.tiles))?;
        for &(from, to) in spans {
            let (from, to) = (&old.layout.spans[from], &self.layout.spans[to]);
            for (n, offset) in (0..to.addresses.len()).step_by(TILE_BYTES).enumerate() {
                let len = TILE_BYTES.min(to.addresses.len() - offset);
                let (from, to) = (from.first_tile + n, to.first_tile + n);
                codes[to] = match keys.salt(to, len).wrapping_sub(keys.salt(from, len)) {
                    0 => before[from],
                    shift => before[from].salted(keys, shift),
                };
            }
        }
        let digests = collect(codes.iter().map(|code| code.digest))?;
        let mut words = Vec::new();
        reserve(&mut words, codes.len() * CODE_WORDS)?;
        for code in &codes {
            let pairs = code.check.as_chunks().0.iter();
            words.extend(pairs.map(|&[low, high]| u64::from(low) | u64::from(high) << 32));
            words.push(code.spare);
        }
        self.write(self.format.digests, &digests)?;
        self.write(self.format.codes, &words)
    }
}
