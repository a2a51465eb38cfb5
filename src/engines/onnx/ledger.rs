//! Accounts for every initializer of the optimised model, from what the allocator saw.
//!
//! The engine first copies each initializer into a block, which is then known by its bytes. Next,
//! node by node, it may pack one into a new block and free the first. So an initializer is either
//! still there, or was freed just after its replacement was made, or else has gone where the guard
//! cannot follow, and counts against the coverage.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::allocator::Block;
use super::optimised::Optimised;
use crate::dtype::DType;
use crate::region::Region;

const ELSEWHERE: &str = "is kept by ONNX Runtime outside the guard's allocator";
const PRIVATE: &str = "is kept inside its operator";

pub(super) struct Ledger {
    model: Arc<Optimised>,
    /// The initializers that no block has been matched with yet, by their size.
    unmatched: HashMap<usize, Vec<usize>>,
    /// The initializers whose bytes equal another's, so that their blocks cannot be told apart.
    twins: HashSet<usize>,
    entries: Vec<Entry>,
    /// The place of each block in `entries`, by its address.
    places: HashMap<usize, usize>,
}

enum Entry {
    Allocated(Arc<Block>),
    /// The block of this initializer was freed.
    Freed(usize),
    /// A packed block of this size was freed, since an equal one serves in its place.
    Shared(usize),
    /// A block that was freed later.
    Gone,
}

/// The memory that a session computes from.
#[derive(Default)]
pub(super) struct Census {
    /// In the order in which an input meets them.
    pub found: Vec<Found>,
    pub out_of_reach: BTreeMap<String, (String, Option<usize>)>,
}

pub(super) struct Found {
    pub block: Arc<Block>,
    pub region: Region,
    /// True for a kernel or a matrix, as opposed to a bias or a scale.
    pub is_layer: bool,
}

impl Ledger {
    pub fn new(model: Arc<Optimised>) -> Self {
        let mut unmatched = HashMap::<_, Vec<_>>::new();
        for (number, initializer) in model.initializers.iter().enumerate() {
            unmatched.entry(initializer.bytes.len()).or_default().push(number);
        }
        let (twins, entries, places) = Default::default();
        Self { model, unmatched, twins, entries, places }
    }

    pub fn allocate(&mut self, len: usize) -> Option<*mut u8> {
        let block = Block::new(len)?;
        let start = block.start();
        self.places.insert(start.addr(), self.entries.len());
        self.entries.push(Entry::Allocated(Arc::new(block)));
        Some(start)
    }

    /// Returns false if no block starts there.
    pub fn free(&mut self, start: *mut u8) -> bool {
        let Some(place) = self.places.remove(&start.addr()) else { return false };
        if let Entry::Allocated(block) = std::mem::replace(&mut self.entries[place], Entry::Gone) {
            match self.identify(&block) {
                Some(initializer) => self.entries.push(Entry::Freed(initializer)),
                None if self.has_equal(&block) => self.entries.push(Entry::Shared(block.len)),
                None => {}
            }
        }
        true
    }

    fn has_equal(&self, freed: &Block) -> bool {
        // SAFETY: the engine loads on one thread, which is in the allocator.
        let is_equal = |block: &Block| unsafe { block.bytes() == freed.bytes() };
        self.entries.iter().any(|entry| matches!(entry, Entry::Allocated(block) if is_equal(block)))
    }

    /// Matches a block with an initializer that has the same bytes.
    fn identify(&mut self, block: &Block) -> Option<usize> {
        // SAFETY: the engine has freed the block or has finished loading, and no guard exists yet.
        let bytes = unsafe { block.bytes() };
        let candidates = self.unmatched.get_mut(&block.len)?;
        let is_equal =
            |&number: &usize| self.model.bytes(&self.model.initializers[number]) == bytes;
        let number = candidates.remove(candidates.iter().position(is_equal)?);
        if !self.twins.contains(&number) && candidates.iter().any(is_equal) {
            self.twins.extend(candidates.iter().copied().filter(is_equal).chain([number]));
        }
        Some(number)
    }

    pub fn close(mut self) -> Census {
        let model = self.model.clone();
        let (mut blocks, mut missing) = (Vec::new(), Vec::new());
        // The blocks made since an initializer was last freed, and the bytes that the last packed
        // block had to spare: some operators pack their scales into the block of their weights.
        let (mut recent, mut spare, mut shared) = (Vec::new(), 0, 0);
        for entry in std::mem::take(&mut self.entries) {
            match entry {
                Entry::Gone => {}
                Entry::Shared(len) => shared += len,
                Entry::Allocated(block) => match self.identify(&block) {
                    Some(number) => blocks.push((block, Some(number), true)),
                    None => recent.push(block),
                },
                Entry::Freed(number) => {
                    let needed = model.initializers[number].bytes.len();
                    let mut room = if recent.is_empty() { spare + shared } else { 0 };
                    shared = 0;
                    while room < needed
                        && let Some(block) = recent.pop()
                    {
                        room += block.len;
                        blocks.push((block, Some(number), false));
                    }
                    blocks.extend(recent.drain(..).map(|block| (block, None, false)));
                    missing.extend((room < needed).then(|| (number, needed - room)));
                    spare = room.saturating_sub(needed);
                }
            }
        }
        blocks.extend(recent.into_iter().map(|block| (block, None, false)));
        for (&len, numbers) in &self.unmatched {
            missing.extend(numbers.iter().map(|&number| (number, len)));
        }

        if blocks.iter().any(|(_, initializer, _)| initializer.is_none()) {
            // The engine keeps an initializer that is also read unpacked, or that a subgraph has.
            let numbered = model.initializers.iter().zip(0..);
            let sums: HashMap<_, _> = numbered.map(|(i, n)| (sum(model.bytes(i)), n)).collect();
            for (block, initializer, _) in blocks.iter_mut().filter(|(_, i, _)| i.is_none()) {
                // SAFETY: the engine has finished loading, and no guard exists yet.
                let sum = Some(sum(unsafe { block.bytes() })).filter(|&sum| sum != 0);
                *initializer = sum.and_then(|sum| sums.get(&sum).copied());
            }
        }

        let mut census = Census::default();
        blocks.sort_by_key(|&(_, initializer, _)| initializer.unwrap_or(usize::MAX));
        let mut names = HashMap::new();
        for (block, initializer, is_unpacked) in blocks {
            census.found.push(self.describe(block, initializer, is_unpacked, &mut names));
        }
        missing.sort_unstable();
        let missing = missing.iter().map(|(number, len)| (&model.initializers[*number].name, len));
        let private = model.private.iter().map(|weight| (weight, PRIVATE));
        for ((name, &len), reason) in missing.map(|weight| (weight, ELSEWHERE)).chain(private) {
            let name = unique(name.clone(), &mut names);
            census.out_of_reach.insert(name, (reason.into(), Some(len)));
        }
        census
    }

    fn describe(
        &self,
        block: Arc<Block>,
        number: Option<usize>,
        is_unpacked: bool,
        names: &mut HashMap<String, usize>,
    ) -> Found {
        let initializer = number.map(|number| &self.model.initializers[number]);
        let mut name = initializer.map_or("unknown", |known| &known.name).to_owned();
        if number.is_some_and(|number| self.twins.contains(&number)) {
            name += ":or-equal";
        }
        if !is_unpacked {
            name += ":packed";
        }
        // Packing f32 only reorders and pads it. Other packed blocks mix types, as with int8
        // weights and their 32-bit sums.
        let dtype = initializer
            .filter(|known| {
                is_unpacked || known.dtype == DType::F32 && block.len >= known.bytes.len()
            })
            .map(|known| known.dtype)
            .filter(|dtype| block.len.is_multiple_of(dtype.size()))
            .unwrap_or(DType::U8);
        Found {
            region: Region::new(
                unique(name, names),
                block.start(),
                block.len / dtype.size(),
                dtype,
            ),
            block,
            is_layer: initializer.is_some_and(|known| known.axes > 1),
        }
    }
}

/// Stays the same when 32-bit values are reordered, and padded with zeros.
fn sum(bytes: &[u8]) -> u64 {
    let squares =
        bytes.as_chunks().0.iter().map(|&word| u64::from(u32::from_le_bytes(word)).pow(2));
    squares.fold(0, u64::wrapping_add)
}

/// Numbers a name from its second use on. Subgraphs may repeat one, and so do packed blocks.
fn unique(name: String, uses: &mut HashMap<String, usize>) -> String {
    let count = uses.entry(name.clone()).or_default();
    *count += 1;
    if *count == 1 { name } else { unique(format!("{name}:{count}"), uses) }
}
