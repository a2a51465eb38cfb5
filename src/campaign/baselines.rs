//! Two defences to compare the guard with. Both are simulated on the elements that a fault changed,
//! since neither would alter any other.

use std::collections::{BTreeMap, HashMap};

use super::kept::Kept;
use crate::backend::memory;
use crate::campaign::fault::{Change, Place};
use crate::device::Device;
use crate::error::Result;
use crate::stats::Float;

/// Clamps each float tensor to the range of its clean values. NaN becomes zero first.
pub(super) struct Clamp(HashMap<String, Range>);

/// The ranks of the least and the greatest value that is not NaN.
struct Range(Float, u64, u64);

impl Clamp {
    pub fn new(kept: &Kept) -> Self {
        let mut ranges = HashMap::new();
        for piece in &kept.pieces {
            let Some(float) = Float::of(kept.dtype(piece)) else { continue };
            let values = float.dtype().elements(&piece.bytes).filter(|&bits| !float.is_nan(bits));
            let (low, high) = (values.map(|bits| float.rank(bits)))
                .fold((u64::MAX, 0), |(low, high), rank| (low.min(rank), high.max(rank)));
            for region in kept.regions(piece).filter(|_| low <= high) {
                let range = ranges.entry(region.name.clone()).or_insert(Range(float, low, high));
                *range = Range(float, range.1.min(low), range.2.max(high));
            }
        }
        Self(ranges)
    }

    /// Returns whether it rewrote anything.
    ///
    /// # Safety
    ///
    /// The changes' places are valid for writes.
    pub unsafe fn apply(&self, changes: &[Change]) -> Result<bool> {
        let mut writes = Vec::new();
        for change in changes {
            let Some(&Range(float, low, high)) = self.0.get(&change.tensor) else { continue };
            let number = if float.is_nan(change.new_bits) { 0 } else { change.new_bits };
            let clamped = float.unrank(float.rank(number).clamp(low, high));
            if clamped != change.new_bits {
                writes.push((change.place, clamped));
            }
        }
        let rewrote = !writes.is_empty();
        // SAFETY: passed on from the caller.
        unsafe { memory::scatter(writes) }.map(|()| rewrote)
    }
}

/// Reads the weights through SECDED(72,64) memory: an extended Hamming code on each aligned word of
/// 64 bits, whose 8 check bits are never struck. Returns false if a word cannot be corrected.
///
/// # Safety
///
/// The kept weights, among which the changes lie, are valid for reads and writes.
pub(super) unsafe fn secded(kept: &Kept, changes: &[Change]) -> Result<bool> {
    let mut errors = BTreeMap::<(Device, usize), u64>::new();
    for Change { place, old_bits, new_bits, .. } in changes {
        for (address, &wrong) in (place.address..).zip(&(old_bits ^ new_bits).to_le_bytes()) {
            if wrong != 0 {
                *errors.entry((place.device, address / 8)).or_default() |=
                    u64::from(wrong) << (8 * (address % 8));
            }
        }
    }
    let (mut whole, mut flips) = (true, Vec::new());
    for ((device, word), error) in errors {
        match decode(error) {
            Decoded::Uncorrectable => whole = false,
            Decoded::AsRead => {}
            Decoded::Flip(bit) => {
                let place = Place { device, address: 8 * word + bit / 8, width: 1 };
                // A wrong correction may fall beyond the end of a tensor.
                let is_weight = error >> bit & 1 == 1
                    || (kept.pieces.iter())
                        .any(|p| p.device == device && p.addresses().contains(&place.address));
                if is_weight {
                    flips.push((place, 1 << (bit % 8)));
                }
            }
        }
    }
    // SAFETY: each byte is one of the weights, and lies in a word of its own.
    unsafe {
        let found = memory::gather(flips.iter().map(|&(place, _)| place))?;
        memory::scatter(flips.iter().zip(found).map(|(&(place, bit), byte)| (place, byte ^ bit)))?;
    }
    Ok(whole)
}

#[derive(Debug, PartialEq, Eq)]
enum Decoded {
    /// The code sees no error, or blames one of its own bits.
    AsRead,
    /// It blames this data bit, rightly or not.
    Flip(usize),
    Uncorrectable,
}

/// What the decoder makes of a word in which the bits of `error` are wrong.
fn decode(error: u64) -> Decoded {
    // Data bits take the positions from 1 to 71 that are no power of two.
    let positions = || (3..72u8).filter(|position| !position.is_power_of_two());
    let wrong = positions().enumerate().filter(|(bit, _)| error >> bit & 1 == 1);
    let syndrome = wrong.fold(0, |syndrome, (_, position)| syndrome ^ position);
    match (error.count_ones() % 2, syndrome) {
        (0, 1..) | (_, 72..) => Decoded::Uncorrectable,
        _ => positions().position(|p| p == syndrome).map_or(Decoded::AsRead, Decoded::Flip),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secded_corrects_one_flip_detects_two_and_can_be_fooled_by_more() {
        for a in 0..64 {
            assert_eq!(decode(1 << a), Decoded::Flip(a));
            assert!((0..a).all(|b| decode(1 << a | 1 << b) == Decoded::Uncorrectable));
        }
        // Positions 3, 5 and 9 make 15, which is data bit 10; with that bit too, they cancel.
        assert_eq!(decode(0b10011), Decoded::Flip(10));
        assert_eq!(decode(0b10011 | 1 << 10), Decoded::AsRead);
    }
}
