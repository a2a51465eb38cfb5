//! The parts of a seal file, and how each is read back when bits in it have flipped.
//!
//! In order: preamble, tile records, index, parity, perhaps the index again, the preamble twice.

use std::borrow::Cow;

use super::index::{Index, compress};
use crate::backend::cpu::{Isa, Vectors};
use crate::code::{self, CHECK_WORDS, Codeword, Keys, TILE_BYTES};
use crate::dtype::little_endian;

pub(crate) const MAGIC: &[u8] = b"BITMEND\x1a";
pub(super) const VERSION: u32 = 1;
pub(super) const PREAMBLE_BYTES: usize = 64;
/// A tile's digest and check words.
pub(super) const RECORD_BYTES: usize = 8 + 4 * CHECK_WORDS;

pub(super) type Record = [u8; RECORD_BYTES];

/// The guard's digest and tile code, with a seal's keys.
pub(super) struct Coder {
    keys: Box<Keys>,
    vectors: Option<Vectors>,
}

impl Coder {
    pub fn new(seed: u64) -> Self {
        Self { keys: Box::new(Keys::new(seed)), vectors: Vectors::new(Isa::best()).ok() }
    }

    pub fn digest(&self, tile: usize, bytes: &[u8]) -> u64 {
        match self.vectors {
            Some(vectors) => {
                self.keys.salt(tile, bytes.len()).wrapping_add(vectors.weigh(&self.keys, bytes))
            }
            None => self.keys.digest(tile, bytes),
        }
    }

    pub fn record(&self, tile: usize, bytes: &[u8]) -> Record {
        let digest = self.digest(tile, bytes);
        let check = code::encode(bytes, digest).into_iter().flat_map(u32::to_le_bytes);
        let mut record = [0; RECORD_BYTES];
        record
            .iter_mut()
            .zip(digest.to_le_bytes().into_iter().chain(check))
            .for_each(|(to, byte)| *to = byte);
        record
    }

    /// The tile as it was sealed and its digest, if the tile and its record are close enough to it.
    pub fn mend<'a>(
        &self,
        tile: usize,
        bytes: &'a [u8],
        record: &Record,
    ) -> Option<(Cow<'a, [u8]>, u64)> {
        let digest = digest_in(record);
        if self.digest(tile, bytes) == digest {
            return Some((bytes.into(), digest));
        }
        let check = std::array::from_fn(|i| little_endian(&record[8 + 4 * i..][..4]) as u32);
        let found = Codeword { bytes: bytes.to_vec(), digest, check };
        let mended = code::mend(&self.keys, tile, found, &code::encode(bytes, digest))?;
        Some((mended.bytes.into(), mended.digest))
    }

    /// The packed index with a record after each tile. Its tiles are numbered from `first`.
    pub fn protect(&self, first: usize, index: &[u8]) -> Vec<u8> {
        let tiles = index.chunks(TILE_BYTES).zip(first..);
        tiles.flat_map(|(bytes, tile)| [bytes, &self.record(tile, bytes)].concat()).collect()
    }
}

pub(super) fn digest_in(record: &Record) -> u64 {
    little_endian(&record[..8])
}

/// What is needed to find the other parts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Preamble {
    pub index_copies: usize,
    pub seed: u64,
    pub tiles: usize,
    /// Of one copy, records included.
    pub index_bytes: usize,
    pub parity_bytes: usize,
    /// Of all that lies between the preambles.
    pub body_crc: u32,
}

impl Preamble {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes =
            [MAGIC, &VERSION.to_le_bytes(), &(self.index_copies as u32).to_le_bytes()].concat();
        let sizes = [self.tiles, self.index_bytes, self.parity_bytes].map(|size| size as u64);
        bytes.extend([self.seed].into_iter().chain(sizes).flat_map(u64::to_le_bytes));
        bytes.extend(self.body_crc.to_le_bytes());
        bytes.resize(PREAMBLE_BYTES - 4, 0);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// The first copy that is whole, or else their bitwise majority.
    fn read(file: &[u8]) -> Result<Self, String> {
        let first = file.get(..PREAMBLE_BYTES).ok_or("too short to be a seal, or truncated")?;
        let [second, third] = [2, 1]
            .map(|n| &file[file.len().saturating_sub(n * PREAMBLE_BYTES)..][..PREAMBLE_BYTES]);
        let majority: Vec<u8> = (0..PREAMBLE_BYTES)
            .map(|i| first[i] & second[i] | third[i] & (first[i] | second[i]))
            .collect();
        let is_whole = |copy: &&[u8]| {
            copy.starts_with(MAGIC)
                && u64::from(crc32fast::hash(&copy[..60])) == little_endian(&copy[60..])
        };
        let whole = [first, second, third, &majority].into_iter().find(is_whole);
        let bytes = whole.unwrap_or(first);
        let field = |at: usize, len: usize| little_endian(&bytes[at..at + len]);
        let size = |at: usize| usize::try_from(field(at, 8)).unwrap_or(usize::MAX);
        match field(8, 4) {
            _ if !bytes.starts_with(MAGIC) => {
                Err("not a seal; `bitmend seal` makes one".to_owned())
            }
            version if version > VERSION.into() => Err(format!(
                "a seal of version {version}, newer than this Bitmend, which reads up to version \
                 {VERSION}; upgrade Bitmend"
            )),
            version if version == 0 || whole.is_none() => Err(beyond_repair("preamble")),
            _ => Ok(Self {
                index_copies: field(12, 4) as usize,
                seed: field(16, 8),
                tiles: size(24),
                index_bytes: size(32),
                parity_bytes: size(40),
                body_crc: field(48, 4) as u32,
            }),
        }
    }

    /// The size of the whole seal.
    pub fn seal_bytes(&self) -> usize {
        (self.tiles.saturating_mul(RECORD_BYTES))
            .saturating_add(self.index_bytes.saturating_mul(self.index_copies))
            .saturating_add(self.parity_bytes)
            .saturating_add(3 * PREAMBLE_BYTES)
    }
}

fn beyond_repair(part: &str) -> String {
    format!("the seal's {part} is damaged beyond repair; get another copy of the seal")
}

/// A seal that has been opened.
pub(super) struct Seal<'a> {
    pub coder: Coder,
    pub index: Index,
    pub records: &'a [Record],
    pub parity: &'a [u8],
    /// True if any byte of the seal itself is not as it was written.
    pub damaged: bool,
}

impl<'a> Seal<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, String> {
        let preamble = Preamble::read(file)?;
        let (len, expected) = (file.len(), preamble.seal_bytes());
        if len != expected {
            let what = if len < expected { "truncated" } else { "too long" };
            return Err(format!(
                "the seal is {what}: it has {len} bytes and should have {expected}"
            ));
        }
        if !(1..=2).contains(&preamble.index_copies) || preamble.index_bytes > 160 << 20 {
            return Err("the seal's preamble is not valid".to_owned());
        }
        let (body, end) = file[PREAMBLE_BYTES..].split_at(len - 3 * PREAMBLE_BYTES);
        let (records, rest) = body.split_at(preamble.tiles * RECORD_BYTES);
        let (first, rest) = rest.split_at(preamble.index_bytes);
        let (parity, second) = rest.split_at(preamble.parity_bytes);

        let coder = Coder::new(preamble.seed);
        let mut packed = Vec::new();
        for number in 0..first.len().div_ceil(TILE_BYTES + RECORD_BYTES) {
            let mend = |copy: &'a [u8]| {
                let (bytes, record) =
                    copy.chunks(TILE_BYTES + RECORD_BYTES).nth(number)?.split_last_chunk()?;
                coder.mend(preamble.tiles + number, bytes, record)
            };
            let (bytes, _) =
                mend(first).or_else(|| mend(second)).ok_or_else(|| beyond_repair("index"))?;
            packed.extend_from_slice(&bytes);
        }
        let index = Index::unpack(&packed)
            .map_err(|why| format!("the seal's index is not valid: {why}"))?;
        if index.tiles != preamble.tiles {
            return Err("the seal's index is not valid: it does not match the records".to_owned());
        }
        let whole = preamble.to_bytes();
        let damaged = crc32fast::hash(body) != preamble.body_crc
            || !file.starts_with(&whole)
            || end != whole.repeat(2);
        Ok(Self { coder, index, records: records.as_chunks().0, parity, damaged })
    }
}

/// A seal that is well formed but for this unpacked index, which the fuzzer could not get past
/// the checksums by itself.
pub(super) fn around(tiles: usize, unpacked: &[u8]) -> Vec<u8> {
    let json_len = unpacked.iter().position(|&byte| byte == 0).unwrap_or(unpacked.len()) as u32;
    let index =
        Coder::new(0).protect(tiles, &compress(&[&json_len.to_le_bytes(), unpacked].concat()));
    let parity = [7; 100];
    let (index_bytes, parity_bytes) = (index.len(), parity.len());
    let preamble =
        Preamble { index_copies: 1, seed: 0, tiles, index_bytes, parity_bytes, body_crc: 0 }
            .to_bytes();
    [&preamble[..], &vec![0; tiles * RECORD_BYTES], &index, &parity, &preamble, &preamble].concat()
}
