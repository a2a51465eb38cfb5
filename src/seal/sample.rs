//! A few of each tensor's sealed values, and what a change to them looks like.
//!
//! Check data says that a tile has changed, but not how, once that is more than the code can mend.
//! Seventeen flips and a whole new tensor look the same to it. A sample tells them apart.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::shard::Shard;
use crate::backend::memory::{self, Place};
use crate::backend::{Change, Layout, Lost};
use crate::code::mix;
use crate::dtype::DType;
use crate::error::Result;
use crate::stats::{Float, Summary};

const PIECES: usize = 16;
const PIECE_BYTES: usize = 8;

/// Pieces from all over a group, or the whole of a small one.
pub(super) type Sample = [[u8; PIECE_BYTES]; PIECES];

/// The span and the bytes in it of each piece.
fn places(layout: &Layout, group: usize) -> Vec<(usize, Range<usize>)> {
    let (total, width) = (layout.bytes_of(group), layout.groups[group].dtype.size());
    let step = (total / PIECES).max(PIECE_BYTES);
    // Even steps could land in the same column of every row.
    let jitter = |piece: usize| mix(piece as u64) as usize % (step - PIECE_BYTES + 1);
    let mut positions = (0..PIECES).map(|piece| piece * step + jitter(piece)).peekable();
    let (mut places, mut passed) = (Vec::new(), 0);
    for &span in &layout.groups[group].spans {
        let len = layout.spans[span].addresses.len();
        while let Some(position) = positions.next_if(|&position| position < passed + len) {
            let offset = (position - passed) / width * width;
            places.push((span, offset..len.min(offset + PIECE_BYTES)));
        }
        passed += len;
    }
    places
}

/// The samples of these groups as they are now, or were before a GPU made the repairs in `undo`.
pub(super) fn take(shard: &Shard, groups: &[usize], undo: &[Change]) -> Result<Vec<Sample>> {
    let layout = &shard.layout;
    let pieces: Vec<_> = groups.iter().map(|&group| places(layout, group)).collect();
    // A GPU loads whole words, or else single bytes.
    let step = |bytes: &Range<usize>| if bytes.len() == PIECE_BYTES { PIECE_BYTES } else { 1 };
    let parts = |(span, bytes): &(usize, Range<usize>)| {
        let (device, start, width) =
            (layout.device, layout.spans[*span].addresses.start, step(bytes));
        bytes.clone().step_by(width).map(move |at| Place { device, address: start + at, width })
    };
    // SAFETY: the bytes lie in spans, and whoever uses a shard vouches for those.
    let mut bits =
        unsafe { memory::gather_now(pieces.iter().flatten().flat_map(parts))? }.into_iter();
    let found: HashMap<_, _> = undo.iter().map(|c| ((c.span, c.offset), c.old)).collect();
    let mut samples = vec![Sample::default(); groups.len()];
    for ((sample, &group), pieces) in samples.iter_mut().zip(groups).zip(pieces) {
        let width = layout.groups[group].dtype.size();
        for (piece, (span, bytes)) in sample.iter_mut().zip(pieces) {
            for (part, bits) in piece[..bytes.len()].chunks_mut(step(&bytes)).zip(&mut bits) {
                part.copy_from_slice(&bits.to_le_bytes()[..part.len()]);
            }
            for (element, offset) in piece.chunks_mut(width).zip(bytes.step_by(width)) {
                if let Some(old) = found.get(&(span, offset)) {
                    element.copy_from_slice(&old.to_le_bytes()[..width]);
                }
            }
        }
    }
    Ok(samples)
}

/// What has become of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pattern {
    /// Flips, or so few elements that the sample has missed them.
    Sparse,
    /// Values that no model holds.
    Noise,
    /// One value, over and over.
    Fill,
    /// A part holds new values that look like weights.
    Partial,
    /// All of it is new, but it is too small or too plain for that to say much.
    Unclear,
    /// All of it holds new values that look like weights.
    Rewritten,
}

impl Pattern {
    pub fn has_new_weights(self) -> bool {
        matches!(self, Self::Partial | Self::Unclear | Self::Rewritten)
    }
}

/// Compares a group's sample with the sealed one, except in tiles that are known to be damaged.
pub(super) fn pattern(shard: &Shard, group: usize, now: &Sample, given_up: &Lost) -> Pattern {
    let (layout, dtype) = (&shard.layout, shard.layout.groups[group].dtype);
    let mut pieces: Vec<Vec<(u64, u64)>> = Vec::new();
    for (n, (span, bytes)) in places(layout, group).into_iter().enumerate() {
        let tile = layout.tile_at(span, bytes.start);
        if !given_up.contains_key(&tile) && !shard.tainted.contains_key(&tile) {
            let [old, new] = [&shard.samples[group], now].map(|sample| &sample[n][..bytes.len()]);
            pieces.push(dtype.elements(old).zip(dtype.elements(new)).collect());
        }
    }
    // Zeros that stay so, as in a pruned matrix, say nothing.
    pieces.iter_mut().for_each(|piece| piece.retain(|&pair| pair != (0, 0)));
    pieces.retain(|piece| !piece.is_empty());
    let sampled = pieces.concat();
    let changed: Vec<_> = sampled.iter().copied().filter(|(old, new)| old != new).collect();
    let (summary, count) = (shard.summary(group), layout.bytes_of(group) / dtype.size());
    let written = changed.iter().filter(|&&(old, new)| !is_flip(dtype, old, new)).count();
    let all_changed = changed.len() == sampled.len() && count >= 8;
    let was_constant = is_one_value(sampled.iter().map(|pair| pair.0));

    // A bad data line changes the same bits of every word, with no carry as arithmetic has. Negating
    // does that too, and so may going from one round number to another.
    let lines = changed.iter().fold(0, |lines, (old, new)| lines | (old ^ new));
    let is_sign = summary.is_some_and(|(float, _)| lines == float.sign());
    let may_be_meant = all_changed && lines.is_power_of_two() && (is_sign || was_constant);
    let is_lowest_lines = summary.is_some() && dtype.size() >= 4 && lines < 8;
    if written == 0 && !may_be_meant || is_lowest_lines {
        // A counter's step may be one bit, too.
        let is_counter = summary.is_none() && count == 1 && !changed.is_empty();
        return if is_counter { Pattern::Unclear } else { Pattern::Sparse };
    }
    let scale = summary.map(|(float, sealed)| Scale::new(float, &sealed));
    let wild = changed.iter().filter(|pair| scale.is_some_and(|scale| !scale.admits(pair.1)));
    if wild.count() >= count.min(2) {
        return Pattern::Noise;
    }

    // An update leaves many elements as they were only if it is too small to show in them.
    let untouched = |piece: &Vec<(u64, u64)>| piece.iter().all(|(old, new)| old == new);
    let has_gap = pieces.windows(3).any(|three| three.iter().all(untouched));
    let steps = changed.iter().filter(|&&(old, new)| is_step(dtype, summary, old, new)).count();
    let is_slight = 4 * written >= sampled.len() && 4 * steps >= 3 * changed.len();
    let is_thorough = 4 * changed.len() >= 3 * sampled.len();
    // A few flips may reach every element of a tiny tensor.
    let is_telling = may_be_meant || count >= 64 || count >= 4 && 2 * written >= changed.len();
    let whole = may_be_meant || (is_thorough || is_slight) && !has_gap;
    // A run changes whole pieces, and a dead chip the same part of each. Only a mask zeroes at will.
    let zeroed =
        |piece: &Vec<(u64, u64)>| piece.iter().map(|(old, new)| old != new).collect::<Vec<_>>();
    let masks: Vec<_> =
        pieces.iter().map(zeroed).filter(|m| m.contains(&true) && m.contains(&false)).collect();
    let is_zero = |bits| summary.map_or(bits, |(float, _)| float.magnitude(bits)) == 0;
    if masks.len() >= 3
        && masks.iter().any(|mask| *mask != masks[0])
        && changed.iter().all(|pair| is_zero(pair.1))
    {
        return Pattern::Rewritten;
    }
    // A run may start or end inside an element.
    let mut news: Vec<u64> = changed.iter().map(|pair| pair.1).collect();
    news.sort_unstable();
    let most = news.chunk_by(|a, b| a == b).map(<[u64]>::len).max().unwrap_or(0);
    if count > 1 && (most == news.len() || most >= 3 && most + 2 >= news.len()) {
        return match changed.len() {
            1 => Pattern::Sparse,
            _ if whole && was_constant => Pattern::Unclear,
            _ => Pattern::Fill,
        };
    }
    let values: Vec<u64> = sampled.iter().map(|pair| pair.1).collect();
    if !whole {
        let is_run =
            written >= (PIECE_BYTES / dtype.size()).min(3) && 4 * written >= 3 * changed.len();
        if is_run { Pattern::Partial } else { Pattern::Sparse }
    } else if is_telling && (is_slight || looks_like_weights(dtype, summary, &values)) {
        Pattern::Rewritten
    } else {
        Pattern::Unclear
    }
}

fn is_one_value(values: impl Iterator<Item = u64>) -> bool {
    BTreeSet::from_iter(values).len() <= 1
}

/// True for a change that is small beside the tensor's values.
fn is_step(dtype: DType, summary: Option<(Float, Summary)>, old: u64, new: u64) -> bool {
    let Some((float, sealed)) = summary else {
        return (new.wrapping_sub(old).wrapping_add(2) << (64 - 8 * dtype.size()))
            >> (64 - 8 * dtype.size())
            <= 4;
    };
    let (old, new) = (float.value(old), float.value(new));
    4.0 * (new - old).abs() <= old.abs().max(float.value(sealed.mad))
}

/// True if a tile of single bytes holds some values far more often than random bytes do. Quantized
/// weights crowd around zero, so equal pairs are about twice the 1 in 256.
pub(super) fn is_crowded(bytes: &[u8]) -> bool {
    let mut counts = [0usize; 256];
    bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    let pairs = |count: usize| (count * count.saturating_sub(1) / 2) as f64;
    let (equal, by_chance) = (counts.map(pairs).iter().sum::<f64>(), pairs(bytes.len()) / 256.0);
    equal > by_chance * 1.1 + 6.0 * by_chance.sqrt() + 6.0
}

/// True if the first few of a group's dirty tiles hold values that are out of its scale, or did
/// before a GPU `repaired` these.
pub(super) fn is_wild(shard: &Shard, group: usize, dirty: &Lost, repaired: &[u64]) -> Result<bool> {
    let Some((float, sealed)) = shard.summary(group) else { return Ok(false) };
    let scale = Scale::new(float, &sealed);
    let mut wild = repaired.iter().filter(|&&bits| !scale.admits(bits)).count();
    for &tile in dirty.keys().take(16) {
        let bytes = shard.read(tile)?;
        wild += float.dtype().elements(&bytes).filter(|&bits| !scale.admits(bits)).count();
    }
    Ok(wild >= 2)
}

/// True if a group's sample holds one value and no other.
pub(super) fn is_constant(shard: &Shard, group: usize) -> Result<bool> {
    let now = &take(shard, &[group], &[])?[0];
    let (dtype, places) = (shard.layout.groups[group].dtype, places(&shard.layout, group));
    let values =
        places.iter().zip(now).flat_map(|((_, at), piece)| dtype.elements(&piece[..at.len()]));
    Ok(is_one_value(values))
}

/// One bit, unless it is the step between neighbouring values that a small update makes in 16 bits.
fn is_flip(dtype: DType, old: u64, new: u64) -> bool {
    let is_step = matches!(dtype, DType::F16 | DType::BF16) && old ^ new <= 2;
    (old ^ new).count_ones() == 1 && !is_step
}

/// False if random bytes could well have given these values, of which none is out of scale. For
/// single bytes that takes more than a sample; see [`is_crowded`].
fn looks_like_weights(dtype: DType, summary: Option<(Float, Summary)>, values: &[u64]) -> bool {
    if let Some((float, sealed)) = summary {
        // Random floats that are not huge are mostly vanishingly small, or in f16 merely large.
        let (floor, largest) =
            (if float == Float::F16 { 1e-4 } else { 1e-8 }, largest(float, &sealed));
        let ceiling = if float == Float::F16 { (16.0 * largest).max(1.0) } else { f64::INFINITY };
        let ordinary = |&bits: &u64| {
            float.magnitude(bits) == 0 || (floor..ceiling).contains(&float.value(bits).abs())
        };
        return values.len() >= 32 || values.iter().all(ordinary);
    }
    if dtype.size() == 1 {
        return true;
    }
    let top = |bits: u64| bits >> (6 * dtype.size());
    values.iter().all(|&bits| top(bits) == 0 || top(bits) == (1 << (2 * dtype.size())) - 1)
}

/// The values that a new version of a float tensor may hold.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    float: Float,
    limit: f64,
    infinite: bool,
    nan: bool,
}

impl Scale {
    pub fn new(float: Float, sealed: &Summary) -> Self {
        // Trained models stay under 65,536, and 42% of random words do not. f16 ends there.
        let (floor, growth) = if float == Float::F16 { (256.0, 16.0) } else { (65_536.0, 256.0) };
        Self {
            float,
            limit: (growth * largest(float, sealed)).max(floor),
            infinite: sealed.positive_inf + sealed.negative_inf > 0,
            nan: sealed.nan > 0,
        }
    }

    pub fn admits(&self, bits: u64) -> bool {
        match self.float.value(bits).abs() {
            value if value.is_nan() => self.nan,
            f64::INFINITY => self.infinite,
            value => value < self.limit,
        }
    }

    pub fn admits_all(&self, now: &Summary) -> bool {
        (self.nan || now.nan == 0)
            && (self.infinite || now.positive_inf + now.negative_inf == 0)
            && largest(self.float, now) < self.limit
    }
}

/// The largest finite magnitude.
pub(super) fn largest(float: Float, summary: &Summary) -> f64 {
    float.value(summary.min).abs().max(float.value(summary.max).abs())
}

/// True for a change of one bit that no assignment would make by chance. Halving, negating and going
/// from one round number to another may all change a single bit, and so may any small step in 16.
pub(super) fn is_certain_flip(dtype: DType, sealed: u64, found: u64) -> bool {
    let Some(float) = Float::of(dtype).filter(|_| (sealed ^ found).count_ones() == 1) else {
        return false;
    };
    let is_low = (sealed ^ found).trailing_zeros() + 7 < float.mantissa_bits();
    is_low && dtype.size() >= 4 || is_gross_flip(dtype, sealed, found)
}

/// True for a change of one bit that scales a value by 65,536 or more.
pub(super) fn is_gross_flip(dtype: DType, sealed: u64, found: u64) -> bool {
    let Some(float) = Float::of(dtype).filter(|_| (sealed ^ found).count_ones() == 1) else {
        return false;
    };
    let high_exponent = float.mantissa_bits() + 4..float.bits() - 1;
    high_exponent.contains(&(sealed ^ found).trailing_zeros()) && float.magnitude(sealed) != 0
}

/// True if a tile holds several different values that only random bytes give.
pub(super) fn holds_noise(dtype: DType, bytes: &[u8]) -> bool {
    let Some(float) = Float::of(dtype) else { return false };
    let absurd = |&bits: &u64| float.is_nan(bits) || float.value(bits).abs() > 1e20;
    let mut seen = BTreeSet::new();
    dtype.elements(bytes).filter(absurd).any(|bits| seen.insert(bits) && seen.len() > 4)
}

/// True if a tile holds what a failing disk leaves: random bytes, or a run of one byte.
pub(super) fn holds_rot(dtype: DType, bytes: &[u8]) -> bool {
    holds_noise(dtype, bytes) || bytes.chunk_by(|a, b| a == b).any(|run| run.len() > 64)
}
