//! What only the model's own file can tell: the size of its external data, and the names that its
//! convolutions' weights had before the engine reordered them.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use memmap2::Mmap;

use super::optimised::Initializer;
use crate::error::{Error, Result};

/// The most operators that the engine folds into the convolution before them.
const MAX_FUSED: usize = 4;

/// The numbers of the fields in `onnx.proto`.
mod field {
    pub const MODEL_GRAPH: u64 = 7;
    pub const GRAPH_NODE: u64 = 1;
    pub const GRAPH_INITIALIZER: u64 = 5;
    pub const TENSOR_EXTERNAL_DATA: u64 = 13;
    pub const ENTRY_KEY: u64 = 1;
    pub const ENTRY_VALUE: u64 = 2;
    pub const NODE_INPUT: u64 = 1;
    pub const NODE_OUTPUT: u64 = 2;
    pub const NODE_OPERATOR: u64 = 4;
}

pub(super) struct Original(Mmap);

impl Original {
    pub fn open(model: &Path) -> Result<Self> {
        // SAFETY: the engine too needs the file not to change while it loads.
        let file = File::open(model).and_then(|file| unsafe { Mmap::map(&file) });
        file.map(Self).map_err(|error| Error::file(model, error))
    }

    fn of_graph(&self, field: u64) -> impl Iterator<Item = &[u8]> {
        values(&self.0, field::MODEL_GRAPH).flat_map(move |graph| values(graph, field))
    }

    /// The size of the file and of the external data that it refers to.
    pub fn bytes(&self) -> usize {
        let tensors = self.of_graph(field::GRAPH_INITIALIZER);
        let entries = tensors.flat_map(|tensor| values(tensor, field::TENSOR_EXTERNAL_DATA));
        entries
            .filter(|entry| values(entry, field::ENTRY_KEY).any(|key| key == b"length"))
            .flat_map(|entry| values(entry, field::ENTRY_VALUE))
            .filter_map(|length| str::from_utf8(length).ok()?.parse().ok())
            .fold(self.0.len(), usize::saturating_add)
    }

    /// Renames each reordered initializer after the one in this file, or else after its node.
    ///
    /// On x86 the engine replaces the convolution that makes `OUTPUT` by a node `OUTPUT_nchwc`,
    /// and its weights by initializers with names such as `reorder_token_17`.
    pub fn rename(&self, initializers: &mut [Initializer]) {
        let mut makers = HashMap::new();
        for node in self.of_graph(field::GRAPH_NODE) {
            makers.extend(values(node, field::NODE_OUTPUT).map(|output| (output, node)));
        }
        for Initializer { name, reader: (node, slot), .. } in initializers {
            if name.split("_token_").next() == Some("reorder")
                && let Some((output, _)) = node.rsplit_once("_nchwc")
            {
                let original = weight_of(output.as_bytes(), *slot, &makers);
                let original = original.map_or(node.as_str().into(), String::from_utf8_lossy);
                *name = format!("{original}:reordered");
            }
        }
    }
}

/// Input `slot` of the convolution that makes `output`, alone or with the operators after it.
fn weight_of<'a>(
    output: &[u8],
    slot: usize,
    makers: &HashMap<&[u8], &'a [u8]>,
) -> Option<&'a [u8]> {
    let before = |&node: &&[u8]| makers.get(values(node, field::NODE_INPUT).next()?).copied();
    let mut nodes = std::iter::successors(makers.get(output).copied(), before).take(1 + MAX_FUSED);
    let convolution = nodes.find(|node| {
        matches!(values(node, field::NODE_OPERATOR).next(), Some(b"Conv" | b"FusedConv"))
    })?;
    values(convolution, field::NODE_INPUT).nth(slot).filter(|name| !name.is_empty())
}

/// The strings or messages in one field of a protocol buffer, as far as it can be read.
fn values(mut message: &[u8], field: u64) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let key = varint(&mut message)?;
            let len = match key % 8 {
                0 => varint(&mut message).map(|_| 0)?,
                1 => 8,
                2 => varint(&mut message)?.try_into().ok()?,
                5 => 4,
                _ => return None,
            };
            let value = message.split_off(..len)?;
            if key == 8 * field + 2 {
                return Some(value);
            }
        }
    })
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rfold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)))
}
