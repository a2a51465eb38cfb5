//! The codes behind policy `exact`: a keyed digest that finds damage, and the tile code that
//! mends it. Everything here works on byte slices and is the same on every back end.

mod decode;
mod digest;
mod encode;
mod fast;
mod field;
mod hopeless;
pub(crate) mod parity;

pub(crate) use decode::{Codeword, mend};
pub(crate) use digest::{Keys, mix};
pub(crate) use encode::encode_plainly;
pub(crate) use fast::{Lanes, encode, encode_with};
pub(crate) use hopeless::is_hopeless;

/// The unit of scanning and of repair. A span's last tile may be shorter.
pub(crate) const TILE_BYTES: usize = 16 * 1024;
pub(crate) const TILE_WORDS: usize = TILE_BYTES / 4;
/// Check words per tile. They locate and mend half as many wrong words.
pub(crate) const CHECK_WORDS: usize = 32;
/// The digest is part of the coded message, so that the decoder can mend it too.
const DIGEST_WORDS: usize = 2;

/// A tile's check words; word `i` is the coefficient of xⁱ in the codeword.
pub(crate) type Check = [u32; CHECK_WORDS];

/// The little-endian words of a tile, the last one padded with zeros.
fn words(tile: &[u8]) -> impl DoubleEndedIterator<Item = u32> {
    let (whole, rest) = tile.as_chunks::<4>();
    let last = (!rest.is_empty()).then(|| crate::dtype::little_endian(rest) as u32);
    whole.iter().map(|word| u32::from_le_bytes(*word)).chain(last)
}
