//! The stripe parity, for memory and for files. With all bytes end to end, byte p is XORed into
//! byte p mod P of the stripe.

pub(crate) fn xor(target: &mut [u8], source: &[u8]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target ^= source);
}

/// XORs `bytes`, the first of which has this `position`, into their places in a stripe.
pub(crate) fn fold_in(stripe: &mut [u8], position: usize, mut bytes: &[u8]) {
    let mut column = position % stripe.len();
    while !bytes.is_empty() {
        let places = &mut stripe[column..];
        xor(places, bytes);
        (bytes, column) = (&bytes[places.len().min(bytes.len())..], 0);
    }
}

/// `bytes`, the first of which has this `position`, XORed with their places in a stripe.
fn folded_out(stripe: &[u8], position: usize, bytes: &[u8]) -> Vec<u8> {
    let (mut result, mut column) = (bytes.to_vec(), position % stripe.len());
    let mut rest = &mut result[..];
    while !rest.is_empty() {
        let places = &stripe[column..];
        xor(rest, places);
        let done = places.len().min(rest.len());
        (rest, column) = (&mut rest[done..], 0);
    }
    result
}

/// The tiles that are beyond their own code, wherever they are kept.
pub(crate) trait LostTiles {
    type Tile: Copy;
    type Error;

    /// Those that are lost now.
    fn lost(&self) -> Vec<Self::Tile>;

    /// The position of a tile's first byte, and its bytes as found.
    fn read(&mut self, tile: Self::Tile) -> Result<(usize, Vec<u8>), Self::Error>;

    /// Puts `candidate` through the tile's code and digest. If they confirm it, the tile is
    /// repaired and no longer lost, and the answer is its sealed bytes.
    fn confirm(
        &mut self,
        tile: Self::Tile,
        found: &[u8],
        candidate: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Self::Error>;
}

/// Rebuilds all the lost tiles that can be. `errors` is the XOR of all that is wrong in each place
/// of the stripe: the sealed parity with all bytes, as found, folded in again.
///
/// A tile that shares places with another lost one gets that one's errors instead of its own. The
/// tile code may still mend those, and then the other is alone in the next round.
pub(crate) fn rebuild<L: LostTiles>(errors: &mut [u8], tiles: &mut L) -> Result<(), L::Error> {
    loop {
        let mut progress = false;
        for tile in tiles.lost() {
            let (position, found) = tiles.read(tile)?;
            let candidate = folded_out(errors, position, &found);
            if let Some(sealed) = tiles.confirm(tile, &found, candidate)? {
                fold_in(errors, position, &found);
                fold_in(errors, position, &sealed);
                progress = true;
            }
        }
        if !progress {
            return Ok(());
        }
    }
}
