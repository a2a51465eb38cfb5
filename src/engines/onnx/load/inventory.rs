//! Names the memory that a session computes from, and the weights that are elsewhere.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::super::tensor::dtype_of;
use super::allocator::Block;
use super::graph::{Contents, Initializer};
use super::ledger::Balance;
use super::lend::Given;
use crate::dtype::DType;
use crate::region::Region;

const ELSEWHERE: &str = "is kept by ONNX Runtime outside the guard's allocator";
const PRIVATE: &str = "is kept inside its operator";
const GIVEN: &str = "was given by add_initializer, and may be read in the program's own memory";
const CACHED: &str =
    "is copied to a private cache on this processor; use ONNX Runtime 1.26 or later";

#[derive(Default)]
pub(super) struct Inventory {
    /// In the order in which an input meets them.
    pub found: Vec<Found>,
    /// Each with the reason, and its bytes.
    pub out_of_reach: BTreeMap<String, (String, Option<usize>)>,
    uses_of_names: HashMap<String, usize>,
}

pub(super) struct Found {
    pub region: Region,
    /// True for a kernel or a matrix, as opposed to a bias or a scale.
    pub is_layer: bool,
    _block: Arc<Block>,
}

impl Inventory {
    pub fn new(contents: &Contents, mut balance: Balance, given: &Given, has_cache: bool) -> Self {
        let (initializers, mut inventory) = (&contents.initializers, Self::default());
        name_given(initializers, given, &mut balance);
        let held = balance.held.iter().map(|&n| (initializers[n].block.clone(), Some(n), false));
        let packed = balance.packed.into_iter().map(|(block, source)| (block, source, true));
        let mut blocks: Vec<_> = held.chain(packed).collect();
        // A custom operator may keep state in memory that it asked for when it was made.
        blocks.retain(|(_, source, _)| source.is_some() || !contents.has_custom_operators);
        blocks.sort_by_key(|&(_, source, _)| source.unwrap_or(usize::MAX));
        for (block, source, is_packed) in blocks {
            inventory.add(block, source.map(|number| &initializers[number]), is_packed);
        }

        for (number, len) in balance.missing {
            let Initializer { name, key, .. } = &initializers[number];
            inventory.miss(name, if given.shared.contains(key) { GIVEN } else { ELSEWHERE }, len);
        }
        for (name, &len) in &contents.private {
            inventory.miss(name, PRIVATE, len);
        }
        let held = balance.held.iter().map(|&number| &initializers[number]);
        for weight in held.filter(|weight| has_cache && is_of_convolution(weight)) {
            inventory.miss(&format!("{}:cached", weight.name), CACHED, weight.block.len);
        }
        inventory.uses_of_names = HashMap::new();
        inventory
    }

    fn add(&mut self, block: Arc<Block>, source: Option<&Initializer>, is_packed: bool) {
        let name = source.map_or("unknown", |known| &known.name);
        let name = self.unique(if is_packed { format!("{name}:packed") } else { name.into() });
        // Packing f32 only reorders and pads it. Other packed blocks mix types, as with int8
        // weights and their 32-bit sums.
        let dtype = source
            .filter(|known| block.len >= known.block.len)
            .and_then(|known| dtype_of(known.kind))
            .filter(|&dtype| !is_packed || dtype == DType::F32)
            .filter(|dtype| block.len.is_multiple_of(dtype.size()))
            .unwrap_or(DType::U8);
        block.is_guarded.store(true, SeqCst);
        self.found.push(Found {
            region: Region::new(name, block.start(), block.len / dtype.size(), dtype),
            is_layer: source.is_some_and(|known| known.dims.len() > 1),
            _block: block,
        });
    }

    fn miss(&mut self, name: &str, reason: &str, len: usize) {
        let name = self.unique(name.into());
        self.out_of_reach.insert(name, (reason.into(), Some(len)));
    }

    /// Numbers a name from its second use on. Subgraphs may repeat one, and so do packed blocks.
    fn unique(&mut self, name: String) -> String {
        let count = self.uses_of_names.entry(name.clone()).or_default();
        *count += 1;
        match *count {
            1 => name,
            count => self.unique(format!("{name}:{count}")),
        }
    }
}

/// The engine packs the program's own matrices too, in the order of their nodes. Their values cannot
/// be compared, so each is taken for the source of the first block that has none and is large enough.
fn name_given(initializers: &[Initializer], given: &Given, balance: &mut Balance) {
    for (number, Initializer { key, dims, block, .. }) in initializers.iter().enumerate() {
        if dims.len() > 1 && given.shared.contains(key) {
            let mut packed = balance.packed.iter_mut();
            let found = packed.find(|(packed, source)| source.is_none() && packed.len >= block.len);
            if let Some((_, source)) = found {
                *source = Some(number);
            }
        }
    }
}

fn is_of_convolution(weight: &Initializer) -> bool {
    let is_conv = |operator: &str| matches!(operator, "Conv" | "FusedConv");
    dtype_of(weight.kind) == Some(DType::F32)
        && weight.reader.as_ref().is_some_and(|reader| is_conv(&reader.operator))
}

/// On Arm with SME, these engines pack a convolution's weights at its first run, into a cache of
/// their own, and compute from that.
pub(super) fn caches_convolutions(minor_version: u32) -> bool {
    minor_version <= 25 && has_sme()
}

#[cfg(all(target_arch = "aarch64", target_os = "linux"))]
fn has_sme() -> bool {
    const HWCAP2_SME: libc::c_ulong = 1 << 23;
    // SAFETY: it takes no pointer.
    unsafe { libc::getauxval(libc::AT_HWCAP2) & HWCAP2_SME != 0 }
}

#[cfg(all(target_arch = "aarch64", target_os = "macos"))]
fn has_sme() -> bool {
    let (name, mut value, mut len) = (c"hw.optional.arm.FEAT_SME", 0i32, size_of::<i32>());
    let start = (&raw mut value).cast();
    // SAFETY: `len` is the size of `value`, which stays 0 if the name is unknown.
    unsafe { libc::sysctlbyname(name.as_ptr(), start, &mut len, std::ptr::null_mut(), 0) };
    value != 0
}

#[cfg(not(all(target_arch = "aarch64", any(target_os = "linux", target_os = "macos"))))]
fn has_sme() -> bool {
    false
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::graph::Reader;
    use super::*;

    #[test]
    fn a_cached_convolution_is_out_of_reach_and_still_guarded() {
        let weight = |name: &str, operator: &str| Initializer {
            name: name.into(),
            key: name.into(),
            reader: Some(Reader { place: 0, node: "".into(), operator: operator.into(), slot: 1 }),
            kind: 1,
            dims: vec![4, 4],
            block: Block::new(64).unwrap().into(),
        };
        let initializers = vec![weight("kernel", "FusedConv"), weight("table", "Gather")];
        let contents = Contents { initializers, ..Contents::default() };
        let given = Given { shared: HashSet::new(), external: HashSet::new(), has_files: false };
        for (has_cache, missed) in [(false, &[][..]), (true, &["kernel:cached"])] {
            let balance = Balance { held: vec![0, 1], ..Balance::default() };
            let inventory = Inventory::new(&contents, balance, &given, has_cache);
            assert_eq!(inventory.found.len(), 2);
            assert_eq!(inventory.out_of_reach.keys().collect::<Vec<_>>(), missed);
        }
    }
}
