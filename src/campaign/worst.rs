//! The worst case, `worst=N`: one flip in each of the N largest weights of the first layers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::kept::Kept;
use crate::campaign::fault::parse::refuse;
use crate::campaign::fault::{Fault, Place, Strike};
use crate::dtype::DType;
use crate::error::Result;
use crate::stats::Float;

/// An error in an early layer spreads through all that follow.
const FIRST_LAYERS: usize = 3;

/// The number that an element stands for; `None` if its type has no order of size.
fn value(dtype: DType, bits: u64) -> Option<f64> {
    match dtype {
        DType::I8 => Some(f64::from(bits as i8)),
        _ => Float::of(dtype).map(|float| float.value(bits)),
    }
}

/// `fault` holds the qualifiers of the fault `text`. Without `quantized`, only floats are struck.
pub(super) fn strikes(
    kept: &Kept,
    layers: &[String],
    (text, fault): (&str, &Fault),
    count: usize,
    quantized: bool,
) -> Result<Vec<Strike>> {
    let chosen = |name: &str| {
        if fault.names_tensors() {
            fault.may_strike(name)
        } else {
            layers.iter().take(FIRST_LAYERS).any(|layer| layer == name)
        }
    };
    // Among equals the earlier weight wins.
    let mut largest = BinaryHeap::new();
    for (number, piece) in kept.pieces.iter().enumerate() {
        let dtype = kept.dtype(piece);
        if fault.mask(dtype) == 0 || (dtype == DType::I8 && !quantized) {
            continue;
        }
        if kept.regions(piece).any(|r| chosen(&r.name)) && kept.regions(piece).all(|r| !r.read_only)
        {
            for (element, bits) in dtype.elements(&piece.bytes).enumerate() {
                let Some(value) = value(dtype, bits).filter(|value| value.is_finite()) else {
                    continue;
                };
                largest.push((Reverse(value.abs().to_bits()), number, element, bits));
                if largest.len() > count {
                    largest.pop();
                }
            }
        }
    }
    if largest.len() < count {
        let found = largest.len();
        let why = format!("only {found} weights there have such bits; name others with tensors=");
        return Err(refuse(text, why));
    }
    let strike = |(_, number, element, bits): (_, usize, usize, u64)| {
        let piece = &kept.pieces[number];
        let dtype = kept.dtype(piece);
        let (device, width) = (piece.device, dtype.size());
        let place = Place { device, address: piece.address + element * width, width };
        let (region, index) = kept.element(piece, place.address);
        let bits = worst_flip(dtype, bits, fault.mask(dtype))?;
        Some(Strike { tensor: region.name.clone(), index, place, bits, source: None })
    };
    Ok(largest.into_sorted_vec().into_iter().filter_map(strike).collect())
}

/// The bit of `mask` whose flip moves the value furthest.
fn worst_flip(dtype: DType, bits: u64, mask: u64) -> Option<u64> {
    // Without its sign, NaN sorts above infinity.
    let distance =
        |bit: &u64| Some((value(dtype, bits ^ bit)? - value(dtype, bits)?).abs().to_bits());
    (0..64).map(|bit| 1 << bit).filter(|bit| mask & bit != 0).max_by_key(distance)
}
