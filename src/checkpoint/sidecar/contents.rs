//! Recognises a tensor in memory among the sealed ones by its bytes.
//!
//! A tile's digest is its *weight*, Σ kᵢ·wᵢ, plus a constant for its place. So a seal tells the
//! weight of every sealed tile, and equal weights mean equal tiles wherever they lie. A tensor with
//! flips is known by the tiles that have none, or else by whose code can mend it.

use std::collections::HashMap;

use super::check::{Findings, check_span, check_tiles};
use super::container::Seal;
use super::pair::Pair;
use crate::checkpoint::input::Data;
use crate::code::{TILE_BYTES, mix};
use crate::dtype::DType;
use crate::error::Result;
use crate::region::Region;
use crate::support::parallel;

/// Of each tensor, at most this many tiles can be looked up.
const INDEXED_TILES: usize = 16;
/// A tensor is put into at most this many orders, and compared in full with this many others.
const MAX_TRIED: usize = 16;
/// A tensor says little about its origin unless its value changes this often along it.
const DISTINCTIVE_CHANGES: usize = 8;

/// The type and the number of the elements, which no loader's renaming changes.
type Kind = (DType, usize);

/// Sealed tensors with the same bytes in the same order. The first of them stands for all.
pub(super) type Class = usize;

pub(super) struct Contents<'a> {
    seal: &'a Seal,
    /// For each kind, one sealed tensor for each order in which the file has elements.
    orders: HashMap<Kind, Vec<usize>>,
    classes: HashMap<Kind, Vec<Class>>,
    /// By an order and the hash of all weights.
    by_hash: HashMap<(usize, u64), Class>,
    /// By an order, the number of a tile and its weight.
    by_tile: HashMap<(usize, usize, u64), Vec<Class>>,
    /// For each sealed tensor.
    pub class_of: Vec<Class>,
}

/// What the digests say of a tensor in memory.
#[derive(Default)]
pub(super) struct Evidence {
    /// False for zeros, ones, scalars and the like, which many tensors hold.
    pub distinctive: bool,
    pub equal: Option<Class>,
    /// Failing that, those with which it shares the most tiles.
    pub similar: Vec<Class>,
}

fn indexed_tiles(weights: &[u64]) -> impl Iterator<Item = (usize, u64)> {
    let step = weights.len().div_ceil(INDEXED_TILES).max(1);
    // Tiles of zeros are no evidence.
    weights.iter().copied().enumerate().step_by(step).filter(|&(_, weight)| weight != 0)
}

fn hash(weights: &[u64]) -> u64 {
    weights.iter().fold(1, |hash, &weight| mix(hash ^ weight))
}

impl<'a> Contents<'a> {
    pub fn new(seal: &'a Seal) -> Result<Self> {
        let tensors = &seal.index.tensors;
        let (orders, classes, by_hash, by_tile, class_of) = Default::default();
        let mut contents = Self { seal, orders, classes, by_hash, by_tile, class_of };
        for (number, tensor) in tensors.iter().enumerate() {
            let (kind, own) = ((tensor.layout.dtype, tensor.layout.count), tensor.layout.at_zero());
            let orders = contents.orders.entry(kind).or_default();
            let known =
                orders.iter().copied().find(|&o| tensors[o].layout.at_zero().has_layout_of(&own));
            if known.is_none() && orders.len() < MAX_TRIED {
                orders.push(number);
            }
            let (order, weights) =
                (known.unwrap_or(number), seal.weights(&seal.index.spans[tensor.span])?);
            let class = *contents.by_hash.entry((order, hash(&weights))).or_insert(number);
            contents.class_of.push(class);
            if class == number {
                contents.classes.entry(kind).or_default().push(class);
                for (tile, weight) in indexed_tiles(&weights) {
                    contents.by_tile.entry((order, tile, weight)).or_default().push(class);
                }
            }
        }
        Ok(contents)
    }

    /// The classes that `region` could be.
    pub fn of_its_kind(&self, region: &Region) -> &[Class] {
        self.classes.get(&(region.dtype, region.count())).map_or(&[], Vec::as_slice)
    }

    /// Looks `region` up, first in the order of the tensor that has its name.
    ///
    /// # Safety
    ///
    /// The region is valid for reads, and nothing writes to it meanwhile.
    pub unsafe fn evidence(&self, region: &Region, named: Option<usize>) -> Result<Evidence> {
        let tensors = &self.seal.index.tensors;
        let mut orders =
            self.orders.get(&(region.dtype, region.count())).cloned().unwrap_or_default();
        let is_named = |order: usize| {
            named.is_some_and(|n| {
                tensors[n].layout.at_zero().has_layout_of(&tensors[order].layout.at_zero())
            })
        };
        orders.sort_by_key(|&order| !is_named(order));
        let (mut evidence, mut shared) = (Evidence::default(), HashMap::<Class, usize>::new());
        for order in orders {
            // SAFETY: passed on from the caller.
            let image = unsafe { Pair { region, sealed: &tensors[order] }.image()? };
            let elements = || image.chunks(region.dtype.size());
            let mut changes = elements().zip(elements().skip(1)).filter(|(a, b)| a != b);
            evidence.distinctive = changes.nth(DISTINCTIVE_CHANGES - 1).is_some();
            let weights: Vec<u64> =
                image.chunks(TILE_BYTES).map(|tile| self.seal.coder.keyed_sum(tile)).collect();
            evidence.equal = self.by_hash.get(&(order, hash(&weights))).copied();
            if evidence.equal.is_some() {
                return Ok(evidence);
            }
            for (tile, weight) in indexed_tiles(&weights) {
                for &class in self.by_tile.get(&(order, tile, weight)).into_iter().flatten() {
                    *shared.entry(class).or_default() += 1;
                }
            }
        }
        let most = shared.values().copied().max();
        evidence.similar =
            shared.into_iter().filter(|&(_, n)| Some(n) == most).map(|(class, _)| class).collect();
        evidence.similar.sort_unstable();
        Ok(evidence)
    }

    /// Those of `classes` whose code mends the first or the middle tile of `region`, changing little.
    ///
    /// # Safety
    ///
    /// As for [`Self::evidence`].
    pub unsafe fn within_reach(&self, region: &Region, classes: &[Class]) -> Result<Vec<Class>> {
        let index = &self.seal.index;
        let (mut rest, mut found) = (classes.to_vec(), Vec::new());
        while let Some(&first) = rest.first() {
            let sealed = &index.tensors[first];
            let same_order: Vec<Class>;
            let order = sealed.layout.at_zero();
            (same_order, rest) = rest
                .iter()
                .partition(|&&c| index.tensors[c].layout.at_zero().has_layout_of(&order));
            // SAFETY: passed on from the caller.
            let image = unsafe { Pair { region, sealed }.image()? };
            let reaches = parallel::map(same_order.len(), |i| -> Result<bool> {
                let span = &index.spans[index.tensors[same_order[i]].span];
                let middle = span.tiles().end / 2;
                for tile in [0, middle].into_iter().take(1 + usize::from(middle > 0)) {
                    let findings = check_tiles(
                        self.seal,
                        span,
                        &Data::Memory((*image).into()),
                        tile..tile + 1,
                    )?;
                    let bytes = span.bytes_of(tile..tile + 1);
                    let (words, bits) = wrong_words_and_bits(&findings, &image);
                    // The code would turn any short tile into any other.
                    let is_few = 16 * words <= bytes.len() || bits <= 2;
                    let is_zeros =
                        span.len > TILE_BYTES && image[bytes].iter().all(|&byte| byte == 0);
                    if findings.lost.is_empty() && is_few && !is_zeros {
                        return Ok(true);
                    }
                }
                Ok(false)
            });
            for (class, reaches) in same_order.into_iter().zip(reaches) {
                found.extend(reaches?.then_some(class));
            }
        }
        Ok(found)
    }

    /// The one of `classes` from which `region` differs least. A tie goes to `preferred`, or else
    /// there is none.
    ///
    /// # Safety
    ///
    /// As for [`Self::evidence`].
    pub unsafe fn nearest(
        &self,
        region: &Region,
        classes: &[Class],
        preferred: Option<Class>,
    ) -> Result<Option<Class>> {
        if classes.len() <= 1 && (preferred.is_none() || classes.first() == preferred.as_ref())
            || classes.is_empty()
        {
            return Ok(classes.first().copied());
        }
        let others = classes.iter().copied().filter(|&class| Some(class) != preferred);
        let mut distances = Vec::new();
        for class in preferred.into_iter().chain(others).take(MAX_TRIED) {
            let sealed = &self.seal.index.tensors[class];
            // SAFETY: passed on from the caller.
            let image = unsafe { Pair { region, sealed }.image()? };
            let span = &self.seal.index.spans[sealed.span];
            let findings = check_span(self.seal, span, &Data::Memory((*image).into()), &|_| ())?;
            distances
                .push(((findings.lost.len(), wrong_words_and_bits(&findings, &image).1), class));
        }
        distances.sort_by_key(|&(distance, _)| distance);
        Ok(match distances[..] {
            [(least, first), (next, _), ..] if least == next && Some(first) != preferred => None,
            _ => distances.first().map(|&(_, class)| class),
        })
    }
}

/// How many 32-bit words and how many bits of `image` the repairs would change.
fn wrong_words_and_bits(findings: &Findings, image: &[u8]) -> (usize, u64) {
    let mut words: Vec<usize> = findings.wrong_bytes().map(|(at, _)| at / 4).collect();
    words.dedup();
    (
        words.len(),
        findings.wrong_bytes().map(|(at, byte)| u64::from((image[at] ^ byte).count_ones())).sum(),
    )
}
