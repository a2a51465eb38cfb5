//! The stripe parity, for memory and for files. With all bytes end to end, byte p is XORed into
//! byte p mod P of the stripe.

use std::ops::Range;

/// A tile is not tried if each of its places lies under more lost tiles than this. The errors of all
/// the others would have to cancel, and trying doubles the time to report a ruined model.
const MAX_SHARERS: u32 = 32;
/// Sharers are counted for this many places together.
const CELL_BYTES: usize = 1024;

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

/// A tile with the positions of its bytes.
type Placed<T> = (T, Range<usize>);

/// The tiles that are beyond their own code, wherever they are kept.
pub(crate) trait LostTiles {
    type Tile: Copy;
    type Error;

    /// Those that are lost now.
    fn lost(&self) -> Result<Vec<Placed<Self::Tile>>, Self::Error>;

    /// A tile's bytes as found.
    fn read(&self, tile: Self::Tile) -> Result<Vec<u8>, Self::Error>;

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
        for (tile, Range { start: position, .. }) in uncrowded(tiles.lost()?, errors.len()) {
            let found = tiles.read(tile)?;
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

/// Those of the lost tiles that have some place in the stripe with at most [`MAX_SHARERS`].
fn uncrowded<T>(mut lost: Vec<Placed<T>>, stripe_len: usize) -> Vec<Placed<T>> {
    // A tile is counted in each cell whose first place it has.
    let cells = |positions: &Range<usize>| {
        let start = positions.start % stripe_len;
        let end = start + positions.len();
        let [first, wrapped] = [start..end.min(stripe_len), 0..end.saturating_sub(stripe_len)]
            .map(|places| places.start.div_ceil(CELL_BYTES)..places.end.div_ceil(CELL_BYTES));
        first.chain(wrapped).filter(move |cell| cell * CELL_BYTES < stripe_len)
    };
    let mut sharers = vec![0; stripe_len.div_ceil(CELL_BYTES)];
    lost.iter().flat_map(|(_, positions)| cells(positions)).for_each(|cell| sharers[cell] += 1);
    lost.retain(|(_, positions)| {
        cells(positions).map(|cell| sharers[cell]).min().is_none_or(|least| least <= MAX_SHARERS)
    });
    lost
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tiles_that_are_crowded_in_all_their_places_are_passed_over() {
        const STRIPE: usize = 10_000;
        let kept = |crowd: usize| {
            let crowd = (0..crowd).map(|i| ("crowd", i * STRIPE + 8000..i * STRIPE + 13_000));
            let others = [("inside", 500..2500), ("partly", 2000..6000), ("apart", 6000..7000)];
            let mut names: Vec<_> =
                uncrowded(crowd.chain(others).collect(), STRIPE).iter().map(|t| t.0).collect();
            names.dedup();
            names
        };
        assert_eq!(kept(31), ["crowd", "inside", "partly", "apart"]);
        assert_eq!(kept(33), ["partly", "apart"]);
    }
}
