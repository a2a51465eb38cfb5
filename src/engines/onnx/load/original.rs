//! What only the model's own file can tell: which files it needs, and the names that its weights
//! had before the engine optimised them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::graph::Initializer;
use super::proto::{self, field, value, values};

/// The most operators that the engine folds into the convolution before them.
const MAX_FUSED: usize = 4;

/// The deepest nesting of graphs, which is more than the protocol buffer library takes.
const MAX_DEPTH: usize = 40;

/// As much as could be read. Whether a model is valid is for the engine to say.
#[derive(Default)]
pub(super) struct Original {
    /// Those of the main graph, without their attributes.
    nodes: Vec<Vec<u8>>,
    pub initializers: Vec<Vec<u8>>,
    /// The files of its external data, from its folder.
    pub files: BTreeSet<String>,
}

/// Gives the bytes at a place in the model, or as many as it has.
type Read<'a> = &'a dyn Fn(Range<usize>) -> Vec<u8>;

impl Original {
    /// Reads no weight, so it takes next to no time or memory.
    pub fn read(len: usize, read: Read) -> Self {
        let mut original = Self::default();
        for (_, graph) in places(0..len, read).filter(|(n, _)| *n == field::MODEL_GRAPH) {
            original.graph(graph, read, 0);
        }
        original
    }

    fn graph(&mut self, graph: Range<usize>, read: Read, depth: usize) {
        for (number, place) in places(graph, read) {
            match number {
                field::GRAPH_NODE => self.node(place, read, depth),
                field::GRAPH_INITIALIZER => self.tensor(place, read),
                _ => {}
            }
        }
    }

    fn node(&mut self, node: Range<usize>, read: Read, depth: usize) {
        let mut kept = Vec::new();
        for (number, place) in places(node, read) {
            if number != field::NODE_ATTRIBUTE {
                proto::put(&mut kept, number, &read(place));
                continue;
            }
            let holds = |number| matches!(number, field::ATTRIBUTE_GRAPH | field::ATTRIBUTE_TENSOR);
            // Each kind of content comes right after the name, and a list can be very long.
            match places(place, read).take(2).find(|(number, _)| holds(*number)) {
                Some((field::ATTRIBUTE_TENSOR, tensor)) => self.tensor(tensor, read),
                Some((_, graph)) if depth < MAX_DEPTH => self.graph(graph, read, depth + 1),
                _ => {}
            }
        }
        if depth == 0 {
            self.nodes.push(kept);
        }
    }

    fn tensor(&mut self, tensor: Range<usize>, read: Read) {
        let mut kept = Vec::new();
        for (number, place) in places(tensor, read) {
            if matches!(number, field::TENSOR_NAME | field::TENSOR_EXTERNAL_DATA) {
                proto::put(&mut kept, number, &read(place));
            }
        }
        self.files.extend(proto::external(&kept, "location"));
        self.initializers.push(value(&kept, field::TENSOR_NAME).into());
    }

    /// Renames each reordered initializer after the one in this file, or else after its node.
    ///
    /// On x86 the engine replaces the convolution that makes `OUTPUT` by a node `OUTPUT_nchwc`,
    /// and its weights by initializers with names such as `reorder_token_17`.
    pub fn rename(&self, initializers: &mut [Initializer]) {
        let mut makers = HashMap::new();
        for node in &self.nodes {
            makers.extend(values(node, field::NODE_OUTPUT).map(|output| (output, &**node)));
        }
        for Initializer { name, reader, .. } in initializers {
            if name.split("_token_").next() == Some("reorder")
                && let Some(reader) = reader
                && let Some((output, _)) = reader.node.rsplit_once("_nchwc")
            {
                let original = weight_of(output.as_bytes(), reader.slot, &makers);
                let original =
                    original.map_or(reader.node.as_str().into(), String::from_utf8_lossy);
                *name = format!("{original}:reordered");
            }
        }
    }
}

/// The number of each field of a message, and the place of its content.
fn places(mut message: Range<usize>, read: Read) -> impl Iterator<Item = (u64, Range<usize>)> {
    std::iter::from_fn(move || {
        let start = message.start;
        let (number, content) =
            proto::head(&read(start..message.end.min(start + proto::MAX_HEAD_BYTES)))?;
        message.start = start.checked_add(content.end).filter(|&end| end <= message.end)?;
        Some((number, start + content.start..message.start))
    })
}

/// Input `slot` of the convolution that makes `output`, alone or with the operators after it.
fn weight_of<'a>(
    output: &[u8],
    slot: usize,
    makers: &HashMap<&[u8], &'a [u8]>,
) -> Option<&'a [u8]> {
    let before = |&node: &&[u8]| makers.get(values(node, field::NODE_INPUT).next()?).copied();
    let mut nodes = std::iter::successors(makers.get(output).copied(), before).take(1 + MAX_FUSED);
    let convolution =
        nodes.find(|node| matches!(value(node, field::NODE_OPERATOR), b"Conv" | b"FusedConv"))?;
    values(convolution, field::NODE_INPUT).nth(slot).filter(|name| !name.is_empty())
}
