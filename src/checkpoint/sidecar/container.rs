//! The parts of a seal file, and how each is read back when bits in it have flipped.
//!
//! In order: preamble, tile records, index, parity, perhaps the index again, the preamble twice.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use super::NO_SEAL_ADVICE;
use super::index::{Index, Kept, Span, compress};
use crate::backend::cpu::Vectors;
use crate::checkpoint::Input;
use crate::checkpoint::input::split;
use crate::code::{self, CHECK_WORDS, Codeword, Keys, TILE_BYTES};
use crate::dtype::little_endian;
use crate::error::{Error, Result};

pub(crate) const MAGIC: &[u8] = b"BITMEND\x1a";
/// The newest version that is read.
const VERSION: u32 = 2;
pub(super) const PREAMBLE_BYTES: usize = 64;
/// A tile's digest and check words.
pub(super) const RECORD_BYTES: usize = 8 + 4 * CHECK_WORDS;

pub(super) type Record = [u8; RECORD_BYTES];

/// The guard's digest and tile code, with a seal's keys.
pub(super) struct Coder {
    keys: Box<Keys>,
    pub vectors: Vectors,
}

impl Coder {
    pub fn new(seed: u64) -> Self {
        Self { keys: Box::new(Keys::new(seed)), vectors: Vectors::best() }
    }

    /// The part of a digest that does not depend on the tile's place.
    pub fn keyed_sum(&self, bytes: &[u8]) -> u64 {
        self.vectors.keyed_sum(&self.keys, bytes)
    }

    pub fn digest(&self, tile: usize, bytes: &[u8]) -> u64 {
        self.keys.salt(tile, bytes.len()).wrapping_add(self.keyed_sum(bytes))
    }

    pub fn record(&self, tile: usize, bytes: &[u8]) -> Record {
        let digest = self.digest(tile, bytes);
        let mut record = [0; RECORD_BYTES];
        let (first, words) = record.split_at_mut(8);
        first.copy_from_slice(&digest.to_le_bytes());
        words.copy_from_slice(
            self.vectors.encode(bytes, digest).map(u32::to_le_bytes).as_flattened(),
        );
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
        let encoded = self.vectors.encode(bytes, digest);
        if self.vectors.is_hopeless(&check, &encoded) {
            return None;
        }
        let found = Codeword { bytes: bytes.to_vec(), digest, check };
        let mended = code::mend(&self.keys, tile, found, &encoded)?;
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
    pub version: u32,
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
            [MAGIC, &self.version.to_le_bytes(), &(self.index_copies as u32).to_le_bytes()]
                .concat();
        let sizes = [self.tiles, self.index_bytes, self.parity_bytes].map(|size| size as u64);
        bytes.extend([self.seed].into_iter().chain(sizes).flat_map(u64::to_le_bytes));
        bytes.extend(self.body_crc.to_le_bytes());
        bytes.resize(PREAMBLE_BYTES - 4, 0);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// The first copy that is whole, or else their bitwise majority, given the start and the end of
    /// the file.
    fn read(start: &[u8], end: &[u8]) -> Result<Self, String> {
        let first = start.get(..PREAMBLE_BYTES).ok_or("too short to be a seal, or truncated")?;
        let [second, third] =
            [2, 1].map(|n| &end[end.len().saturating_sub(n * PREAMBLE_BYTES)..][..PREAMBLE_BYTES]);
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
            _ if !bytes.starts_with(MAGIC) => Err(format!("not a seal; {NO_SEAL_ADVICE}")),
            version if version > VERSION.into() => Err(format!(
                "a seal of version {version}, newer than this Bitmend, which reads up to version \
                 {VERSION}; upgrade Bitmend"
            )),
            version if version == 0 || whole.is_none() => Err(beyond_repair("preamble")),
            version => Ok(Self {
                version: version as u32,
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

/// A seal that has been opened. Its records and its parity stay in the file until they are needed.
pub(super) struct Seal {
    pub input: Input,
    pub coder: Coder,
    pub index: Index,
    /// Its place in the file.
    pub parity: Range<usize>,
    /// True if any byte of the seal itself is not as it was written.
    pub damaged: bool,
}

impl Seal {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Err(Error::file(path, format!("there is no such seal; {NO_SEAL_ADVICE}")));
        }
        Self::read(Input::open(path)?)
    }

    pub fn read(input: Input) -> Result<Self> {
        let (len, refuse) = (input.len(), |reason: String| Error::file(&input.path, reason));
        let start = input.read(0..PREAMBLE_BYTES)?;
        let end = input.read(len.saturating_sub(2 * PREAMBLE_BYTES)..len)?;
        let preamble = Preamble::read(&start, &end).map_err(refuse)?;
        let expected = preamble.seal_bytes();
        if len != expected {
            let what = if len < expected { "truncated" } else { "too long" };
            return Err(refuse(format!(
                "the seal is {what}: it has {len} bytes and should have {expected}"
            )));
        }
        if !(1..=2).contains(&preamble.index_copies) || preamble.index_bytes > 160 << 20 {
            return Err(refuse("the seal's preamble is not valid".to_owned()));
        }
        let body = PREAMBLE_BYTES..len - 2 * PREAMBLE_BYTES;
        let first = body.start + preamble.tiles * RECORD_BYTES;
        let parity =
            first + preamble.index_bytes..first + preamble.index_bytes + preamble.parity_bytes;
        let copies = &[first, parity.end][..preamble.index_copies];

        let coder = Coder::new(preamble.seed);
        let mut packed = Vec::new();
        for (piece, number) in
            split(0..preamble.index_bytes, TILE_BYTES + RECORD_BYTES).zip(preamble.tiles..)
        {
            let found = copies.iter().map(|copy| input.read(copy + piece.start..copy + piece.end));
            let found = found.collect::<Result<Vec<_>>>()?;
            let mut tiles = found.iter().filter_map(|copy| copy.split_last_chunk());
            let mended = tiles.find_map(|(bytes, record)| coder.mend(number, bytes, record));
            packed.extend_from_slice(&mended.ok_or_else(|| refuse(beyond_repair("index")))?.0);
        }
        let invalid = |why: &str| refuse(format!("the seal's index is not valid: {why}"));
        let index = Index::unpack(&packed).map_err(|why| invalid(&why))?;
        if index.tiles != preamble.tiles {
            return Err(invalid("it does not match the records"));
        }
        let whole = preamble.to_bytes();
        let damaged =
            input.crc(0, body)? != preamble.body_crc || start != whole || end != whole.repeat(2);
        Ok(Self { input, coder, index, parity, damaged })
    }

    /// The records of some tiles of a span. A verbatim span has none.
    pub fn records(&self, span: &Span, tiles: Range<usize>) -> Result<Vec<Record>> {
        let Kept::Coded { first_tile, .. } = span.kept else { return Ok(Vec::new()) };
        let mut records = vec![[0; RECORD_BYTES]; tiles.len()];
        let start = PREAMBLE_BYTES + (first_tile + tiles.start) * RECORD_BYTES;
        self.input.read_at(start, records.as_flattened_mut()).map(|()| records)
    }

    /// What [`Coder::keyed_sum`] gave for each tile of a span when it was sealed.
    pub fn weights(&self, span: &Span) -> Result<Vec<u64>> {
        let first_tile = match span.kept {
            Kept::Coded { first_tile, .. } => first_tile,
            Kept::Verbatim(ref kept) => {
                let tiles = self.index.unpacked[kept.clone()].chunks(TILE_BYTES);
                return Ok(tiles.map(|tile| self.coder.keyed_sum(tile)).collect());
            }
        };
        let weight = |(record, tile): (&Record, usize)| {
            let salt = self.coder.keys.salt(first_tile + tile, span.bytes_of(tile..tile + 1).len());
            digest_in(record).wrapping_sub(salt)
        };
        Ok(self.records(span, span.tiles())?.iter().zip(0..).map(weight).collect())
    }

    pub fn read_parity(&self) -> Result<Vec<u8>> {
        self.input.read(self.parity.clone())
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
    let preamble = Preamble {
        version: VERSION,
        index_copies: 1,
        seed: 0,
        tiles,
        index_bytes,
        parity_bytes,
        body_crc: 0,
    }
    .to_bytes();
    [&preamble[..], &vec![0; tiles * RECORD_BYTES], &index, &parity, &preamble, &preamble].concat()
}
