//! The model after the engine has fused and reordered it, saved in the engine's own format.
//!
//! From an ONNX file the engine keeps most weights in memory of its own choosing. From this format
//! it copies every one into the session's allocator. The file also says what the weights are, so
//! that what the allocator saw can be checked against it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;

use super::flatbuffer::Table;
use super::original::Original;
use super::{Options, failed, tensor};
use crate::dtype::DType;
use crate::error::{Error, Result};

/// The format's offsets are signed 32-bit numbers.
const MAX_BYTES: usize = i32::MAX as usize;

/// An attribute with fewer bytes is a setting, such as strides, and not a weight.
const LEAST_WEIGHT_BYTES: usize = 128;

/// The numbers of the fields in the engine's schema, `ort.fbs`.
mod field {
    pub const SESSION_MODEL: usize = 1;
    pub const MODEL_GRAPH: usize = 7;
    pub const GRAPH_INITIALIZERS: usize = 0;
    pub const GRAPH_NODES: usize = 2;
    /// Of a node, an attribute or a tensor.
    pub const NAME: usize = 0;
    pub const NODE_OPERATOR: usize = 5;
    pub const NODE_INPUTS: usize = 8;
    pub const NODE_OUTPUTS: usize = 9;
    pub const NODE_ATTRIBUTES: usize = 10;
    pub const ATTRIBUTE_TENSOR: usize = 6;
    pub const ATTRIBUTE_GRAPH: usize = 7;
    pub const ATTRIBUTE_FLOATS: usize = 8;
    pub const ATTRIBUTE_INTS: usize = 9;
    pub const ATTRIBUTE_STRINGS: usize = 10;
    pub const TENSOR_DIMS: usize = 2;
    pub const TENSOR_TYPE: usize = 3;
    pub const TENSOR_BYTES: usize = 4;
    pub const TENSOR_STRINGS: usize = 5;
}

pub(super) struct Optimised {
    pub file: Mmap,
    /// In the order in which an input meets them.
    pub initializers: Vec<Initializer>,
    /// The bytes of the weights that operators keep to themselves: attributes and strings.
    pub private: BTreeMap<String, usize>,
    /// After the map, so that the file is closed before it is removed.
    _folder: tempfile::TempDir,
}

pub(super) struct Initializer {
    pub name: String,
    /// The first node that reads it, and which of that node's inputs it is.
    pub reader: (String, usize),
    pub dtype: DType,
    pub axes: usize,
    /// Its place in the file.
    pub bytes: Range<usize>,
}

impl Optimised {
    pub fn new(model: &Path, options: &Options) -> Result<Self> {
        let original = Original::open(model)?;
        if original.bytes() > MAX_BYTES {
            return Err(too_large(model));
        }
        let folder = tempfile::tempdir().map_err(|e| Error::file(std::env::temp_dir(), e))?;
        let path = folder.path().join("optimised.ort");
        let mut builder =
            options.for_optimising()?.with_optimized_model_path(&path).map_err(failed)?;
        builder.commit_from_file(model).map_err(|error| Error::file(model, failed(error)))?;

        // SAFETY: the folder is this process's own, and nothing writes to the file again.
        let file = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let file = file.map_err(|error| Error::file(&path, error))?;
        if file.len() > MAX_BYTES {
            return Err(too_large(model));
        }
        let graph = Table::root(&file)
            .and_then(|session| session.table(field::SESSION_MODEL)?.table(field::MODEL_GRAPH))
            .ok_or_else(|| Error::file(&path, "cannot be read back; is the disk full?"))?;
        let (mut initializers, mut private) = (Vec::new(), BTreeMap::new());
        list(graph, &mut initializers, &mut private);
        original.rename(&mut initializers);
        Ok(Self { file, initializers, private, _folder: folder })
    }

    pub fn bytes(&self, initializer: &Initializer) -> &[u8] {
        &self.file[initializer.bytes.clone()]
    }
}

fn too_large(model: &Path) -> Error {
    Error::file(
        model,
        "the weights take over 2 GiB, the most that a session can guard; quantize or split the model",
    )
}

/// Adds the weights of a graph and of its subgraphs.
fn list(graph: Table, initializers: &mut Vec<Initializer>, private: &mut BTreeMap<String, usize>) {
    let nodes = in_order(graph.tables(field::GRAPH_NODES).collect());
    let mut readers = HashMap::new();
    for (number, node) in nodes.iter().enumerate().rev() {
        let inputs = node.texts(field::NODE_INPUTS).enumerate();
        readers.extend(inputs.map(|(slot, input)| (input, (number, slot))));
    }
    let reader = |tensor: &Table| readers.get(tensor.text(field::NAME).as_bytes()).copied();
    let mut tensors: Vec<_> = graph.tables(field::GRAPH_INITIALIZERS).collect();
    tensors.sort_by_key(|tensor| (reader(tensor), tensor.text(field::NAME)));

    for tensor in tensors {
        let (name, bytes) = (tensor.text(field::NAME), tensor.vector(field::TENSOR_BYTES, 1));
        let strings: usize = tensor.texts(field::TENSOR_STRINGS).map(<[u8]>::len).sum();
        if strings > 0 {
            *private.entry(name.into()).or_default() += strings;
        } else if !bytes.is_empty() {
            let dtype = tensor.i32(field::TENSOR_TYPE).and_then(tensor::dtype_of);
            initializers.push(Initializer {
                name: name.into(),
                reader: reader(&tensor)
                    .map(|(number, slot)| (label(nodes[number]), slot))
                    .unwrap_or_default(),
                dtype: dtype.unwrap_or(DType::U8),
                axes: tensor.vector(field::TENSOR_DIMS, 8).len() / 8,
                bytes,
            });
        }
    }
    for node in nodes {
        for attribute in node.tables(field::NODE_ATTRIBUTES) {
            if let Some(subgraph) = attribute.table(field::ATTRIBUTE_GRAPH) {
                list(subgraph, initializers, private);
            }
            let bytes = attribute_bytes(attribute);
            if bytes >= LEAST_WEIGHT_BYTES {
                let name = format!("{}.{}", label(node), attribute.text(field::NAME));
                *private.entry(name).or_default() += bytes;
            }
        }
    }
}

fn label(node: Table) -> String {
    let name = Some(node.text(field::NAME)).filter(|name| !name.is_empty());
    name.unwrap_or(node.text(field::NODE_OPERATOR)).into()
}

fn attribute_bytes(attribute: Table) -> usize {
    let tensor = attribute.table(field::ATTRIBUTE_TENSOR);
    tensor.map_or(0, |tensor| tensor.vector(field::TENSOR_BYTES, 1).len())
        + attribute.vector(field::ATTRIBUTE_FLOATS, 4).len()
        + attribute.vector(field::ATTRIBUTE_INTS, 8).len()
        + attribute.texts(field::ATTRIBUTE_STRINGS).map(<[u8]>::len).sum::<usize>()
}

/// Puts each node after those whose outputs it reads. In the file, fused nodes come last.
fn in_order(nodes: Vec<Table>) -> Vec<Table> {
    let mut makers = HashMap::new();
    for (number, node) in nodes.iter().enumerate() {
        // An optional input or output that is left out has no name.
        let outputs = node.texts(field::NODE_OUTPUTS).filter(|name| !name.is_empty());
        makers.extend(outputs.map(|name| (name, number)));
    }
    let (mut ordered, mut seen) = (Vec::new(), HashSet::new());
    let mut stack: Vec<_> = (0..nodes.len()).rev().map(|number| (number, false)).collect();
    while let Some((number, is_ready)) = stack.pop() {
        if is_ready {
            ordered.push(nodes[number]);
        } else if seen.insert(number) {
            stack.push((number, true));
            let inputs = nodes[number].texts(field::NODE_INPUTS);
            stack.extend(inputs.filter_map(|name| Some((*makers.get(name)?, false))));
        }
    }
    ordered
}
