//! The worst case, `worst=N`: one flip in each of the N largest weights of the first layers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::kept::Kept;
use super::sweep::{Cell, Worst};
use crate::error::Result;
use crate::fault::parse::refuse;
use crate::fault::{Place, Strike};
use crate::stats::Float;

/// An error in an early layer spreads through all that follow.
const FIRST_LAYERS: usize = 3;

pub(super) fn strikes(
    kept: &Kept,
    layers: &[String],
    cell: &Cell,
    Worst { count, names_tensors }: Worst,
) -> Result<Vec<Strike>> {
    let chosen = |name: &str| {
        if names_tensors {
            cell.fault.may_strike(name)
        } else {
            layers.iter().take(FIRST_LAYERS).any(|layer| layer == name)
        }
    };
    // Among equals the earlier weight wins.
    let mut largest = BinaryHeap::new();
    for (number, piece) in kept.pieces.iter().enumerate() {
        let dtype = kept.dtype(piece);
        let Some(float) = Float::of(dtype).filter(|_| cell.fault.mask(dtype) != 0) else {
            continue;
        };
        if kept.regions(piece).any(|r| chosen(&r.name)) && kept.regions(piece).all(|r| !r.read_only)
        {
            let elements = dtype.elements(&piece.bytes).enumerate();
            for (element, bits) in elements.filter(|&(_, bits)| float.is_finite(bits)) {
                largest.push((Reverse(float.value(bits).abs().to_bits()), number, element, bits));
                if largest.len() > count {
                    largest.pop();
                }
            }
        }
    }
    if largest.len() < count {
        let found = largest.len();
        let why = format!("only {found} weights there have such bits; name others with tensors=");
        return Err(refuse(&cell.text, why));
    }
    let strike = |(_, number, element, bits): (_, usize, usize, u64)| {
        let piece = &kept.pieces[number];
        let dtype = kept.dtype(piece);
        let (device, width) = (piece.device, dtype.size());
        let place = Place { device, address: piece.address + element * width, width };
        let (region, index) = kept.element(piece, place.address);
        let bits = worst_flip(Float::of(dtype)?, bits, cell.fault.mask(dtype))?;
        Some(Strike { tensor: region.name.clone(), index, place, bits })
    };
    Ok(largest.into_sorted_vec().into_iter().filter_map(strike).collect())
}

/// The bit of `mask` whose flip moves the value furthest.
fn worst_flip(float: Float, bits: u64, mask: u64) -> Option<u64> {
    // Without its sign, NaN sorts above infinity.
    let distance = |bit: &u64| (float.value(bits ^ bit) - float.value(bits)).abs().to_bits();
    (0..float.bits()).map(|bit| 1 << bit).filter(|bit| mask & bit != 0).max_by_key(distance)
}
