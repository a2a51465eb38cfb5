//! Takes the initializers out of the optimised model, and writes the model that is left.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::allocator::Block;
use super::optimised::Optimised;
use super::proto::{self, Field, field, fields, put, text, value, values};
use crate::error::{Error, Result};

/// An attribute with fewer bytes is a setting, such as strides, and not a weight.
const LEAST_WEIGHT_BYTES: usize = 128;

/// The engine infers shapes from the values in the model itself, so small ones stay there too.
const MAX_INLINE_BYTES: usize = 8 << 10;

/// Before this version of the format, each initializer is listed among the inputs.
const IR_WITH_CONSTANTS: u64 = 4;

pub(super) struct Initializer {
    /// For people.
    pub name: String,
    /// In the model, where no other that the guard lends has it.
    pub key: Vec<u8>,
    /// The first node that reads it.
    pub reader: Option<Reader>,
    /// ONNX's number for the type of its elements.
    pub kind: i32,
    pub dims: Vec<i64>,
    pub block: Arc<Block>,
}

pub(super) struct Reader {
    /// Its place among all nodes, in the order in which an input meets them.
    pub place: usize,
    pub node: String,
    pub operator: String,
    /// Which of its inputs the initializer is.
    pub slot: usize,
}

/// What a model holds.
#[derive(Default)]
pub(super) struct Contents {
    /// In the order in which an input meets them.
    pub initializers: Vec<Initializer>,
    /// The bytes of the weights that the engine keeps to itself: attributes, strings, sparse ones.
    pub private: BTreeMap<String, usize>,
    /// True if an operator is not the engine's own.
    pub has_custom_operators: bool,
}

/// Returns a model that refers to no file, and that needs each of the initializers to be lent.
pub(super) fn split(optimised: &Optimised) -> Result<(Vec<u8>, Contents)> {
    let version = proto::integers(&optimised.model, field::MODEL_IR_VERSION).next();
    let version = version.ok_or_else(|| Error::Model("the engine saved no optimised model".into()));
    let mut splitter = Splitter {
        optimised,
        lists_constants: version? < IR_WITH_CONSTANTS,
        contents: Contents::default(),
        scopes: Vec::new(),
        keys: HashSet::new(),
        nodes: 0,
    };
    let model = edit(&optimised.model, field::MODEL_GRAPH, |graph| splitter.graph(graph))?;
    let mut contents = splitter.contents;
    contents.initializers.sort_by_cached_key(|Initializer { reader, name, .. }| {
        (reader.as_ref().map(|reader| (reader.place, reader.slot)), name.clone())
    });
    optimised.original.rename(&mut contents.initializers);
    Ok((model, contents))
}

/// A copy of a message in which one field has been changed.
fn edit<'a>(
    message: &'a [u8],
    number: u64,
    mut change: impl FnMut(&'a [u8]) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    for field in fields(message) {
        if field.number == number {
            put(&mut copy, number, &change(field.content)?);
        } else {
            copy.extend(field.whole);
        }
    }
    Ok(copy)
}

struct Splitter<'a> {
    optimised: &'a Optimised,
    lists_constants: bool,
    contents: Contents,
    /// For each enclosing graph, the names that it defines, each with its initializer's number.
    scopes: Vec<HashMap<&'a [u8], Option<usize>>>,
    keys: HashSet<Vec<u8>>,
    nodes: usize,
}

impl<'a> Splitter<'a> {
    fn graph(&mut self, graph: &'a [u8]) -> Result<Vec<u8>> {
        let (mut copy, mut scope) = (Vec::new(), HashMap::new());
        // ONNX Runtime 1.23 saves a subgraph's initializers twice, and takes the last.
        let mut tensors: Vec<_> = values(graph, field::GRAPH_INITIALIZER).collect();
        let last: HashMap<_, _> =
            tensors.iter().map(|&t| (value(t, field::TENSOR_NAME), t)).collect();
        tensors.retain(|&tensor| std::ptr::eq(last[value(tensor, field::TENSOR_NAME)], tensor));
        for tensor in tensors {
            let (left, number) = self.initializer(tensor)?;
            put(&mut copy, field::GRAPH_INITIALIZER, &left);
            scope.insert(value(tensor, field::TENSOR_NAME), number);
        }
        // An old model still lists the constants that the engine has merged with equal ones.
        let is_main = self.scopes.is_empty();
        let mut inputs: Vec<_> = values(graph, field::GRAPH_INPUT).collect();
        inputs.retain(|input| {
            !(self.lists_constants && is_main)
                || scope.contains_key(value(input, field::VALUE_NAME))
                || self.optimised.inputs.contains(&text(input, field::VALUE_NAME))
        });
        let made = values(graph, field::GRAPH_NODE).flat_map(|n| values(n, field::NODE_OUTPUT));
        for name in inputs.iter().map(|input| value(input, field::VALUE_NAME)).chain(made) {
            scope.entry(name).or_insert(None);
        }

        self.scopes.push(scope);
        for input in inputs {
            put(&mut copy, field::GRAPH_INPUT, &self.renamed(input, field::VALUE_NAME)?);
        }
        for Field { number, content, whole } in fields(graph) {
            match number {
                field::GRAPH_INITIALIZER | field::GRAPH_INPUT => {}
                // The engine may save a constant of a nested graph both as a node and as an initializer.
                field::GRAPH_NODE if last.contains_key(value(content, field::NODE_OUTPUT)) => {}
                field::GRAPH_NODE => put(&mut copy, number, &self.node(content)?),
                field::GRAPH_OUTPUT | field::GRAPH_VALUE_INFO => {
                    put(&mut copy, number, &self.renamed(content, field::VALUE_NAME)?);
                }
                field::GRAPH_SPARSE_INITIALIZER => {
                    let name = text(value(content, field::SPARSE_VALUES), field::TENSOR_NAME);
                    self.keep_private(name, content.len());
                    copy.extend(whole);
                }
                _ => copy.extend(whole),
            }
        }
        self.scopes.pop();
        Ok(copy)
    }

    /// Returns what stays in the model, and the initializer's number if it is to be lent.
    fn initializer(&mut self, tensor: &[u8]) -> Result<(Vec<u8>, Option<usize>)> {
        let name = text(tensor, field::TENSOR_NAME);
        let dims: Vec<_> = proto::integers(tensor, field::TENSOR_DIMS).map(|n| n as i64).collect();
        let number = |key| proto::external(tensor, key).and_then(|text| text.parse().ok());
        let (offset, inline) = (number("offset"), value(tensor, field::TENSOR_BYTES));
        let len = number("length").unwrap_or(inline.len());
        if len == 0 && !dims.contains(&0) {
            self.keep_private(name, tensor.len());
            return Ok((tensor.into(), None));
        }
        let no_memory = || Error::Model(format!("there is no memory for {name}"));
        let mut block = Block::new(len).ok_or_else(no_memory)?;
        match offset {
            Some(offset) => self.optimised.data.take(offset, block.fill())?,
            None => block.fill().copy_from_slice(inline.get(..len).ok_or_else(no_memory)?),
        }

        // The engine finds what it is lent by name alone, and subgraphs may repeat a name.
        let given = &self.optimised.given;
        let mut key = value(tensor, field::TENSOR_NAME).to_vec();
        while len > 0 && !given.shared.contains(&key) && !self.keys.insert(key.clone()) {
            key.extend(format!(":{}", self.keys.len()).bytes());
        }
        let mut left = Vec::new();
        let is_kept = |f: &Field| matches!(f.number, field::TENSOR_DIMS | field::TENSOR_TYPE);
        fields(tensor).filter(is_kept).for_each(|field| left.extend(field.whole));
        put(&mut left, field::TENSOR_NAME, &key);
        // ONNX's checker, which sees only subgraphs, would refuse a placeholder.
        let is_in_subgraph = !self.scopes.is_empty();
        if is_in_subgraph || len <= MAX_INLINE_BYTES && !given.external.contains(&key) {
            put(&mut left, field::TENSOR_BYTES, block.fill());
        } else {
            put_placeholder(&mut left, len);
        }
        if len == 0 {
            return Ok((left, None));
        }
        let kind = proto::integers(tensor, field::TENSOR_TYPE).next().unwrap_or(0) as i32;
        let initializers = &mut self.contents.initializers;
        initializers.push(Initializer { name, key, reader: None, kind, dims, block: block.into() });
        Ok((left, Some(initializers.len() - 1)))
    }

    fn node(&mut self, node: &'a [u8]) -> Result<Vec<u8>> {
        let operator = text(node, field::NODE_OPERATOR);
        let name = Some(text(node, field::NODE_NAME)).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| operator.clone());
        self.contents.has_custom_operators |= !is_built_in(&text(node, field::NODE_DOMAIN));
        self.nodes += 1;
        for (slot, input) in values(node, field::NODE_INPUT).enumerate() {
            if let Some(number) = self.find(input) {
                let (place, node, operator) = (self.nodes, name.clone(), operator.clone());
                let reader = &mut self.contents.initializers[number].reader;
                reader.get_or_insert(Reader { place, node, operator, slot });
            }
        }
        let mut copy = Vec::new();
        for Field { number, content, whole } in fields(node) {
            match number {
                field::NODE_INPUT => put(&mut copy, number, self.key_of(content)),
                field::NODE_ATTRIBUTE => {
                    let label = format!("{name}.{}", text(content, field::ATTRIBUTE_NAME));
                    if let bytes @ LEAST_WEIGHT_BYTES.. = attribute_bytes(content) {
                        self.keep_private(label, bytes);
                    }
                    let attribute = edit(content, field::ATTRIBUTE_GRAPH, |g| self.graph(g))?;
                    put(&mut copy, number, &attribute);
                }
                _ => copy.extend(whole),
            }
        }
        Ok(copy)
    }

    /// The initializer that a name means in the current graph.
    fn find(&self, name: &[u8]) -> Option<usize> {
        *self.scopes.iter().rev().find_map(|scope| scope.get(name))?
    }

    fn key_of<'b>(&'b self, name: &'b [u8]) -> &'b [u8] {
        self.find(name).map_or(name, |number| &self.contents.initializers[number].key)
    }

    fn renamed(&self, message: &[u8], number: u64) -> Result<Vec<u8>> {
        edit(message, number, |name| Ok(self.key_of(name).into()))
    }

    fn keep_private(&mut self, name: String, bytes: usize) {
        *self.contents.private.entry(name).or_default() += bytes;
    }
}

/// Marks a tensor as external. The engine checks that the path exists, though it takes the value
/// that it is lent. This path is a folder, so an engine that did read from it would fail.
fn put_placeholder(tensor: &mut Vec<u8>, len: usize) {
    for (key, value) in [("location", "."), ("offset", "0"), ("length", &len.to_string())] {
        let mut entry = Vec::new();
        put(&mut entry, field::ENTRY_KEY, key.as_bytes());
        put(&mut entry, field::ENTRY_VALUE, value.as_bytes());
        put(tensor, field::TENSOR_EXTERNAL_DATA, &entry);
    }
    proto::put_integer(tensor, field::TENSOR_LOCATION, 1);
}

fn is_built_in(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx" | "ai.onnx.ml")
        || matches!(domain, "com.microsoft" | "com.microsoft.nchwc" | "com.ms.internal.nhwc")
}

fn attribute_bytes(attribute: &[u8]) -> usize {
    let bytes = |number| values(attribute, number).map(<[u8]>::len).sum::<usize>();
    bytes(field::ATTRIBUTE_TENSOR)
        + bytes(field::ATTRIBUTE_FLOATS)
        + bytes(field::ATTRIBUTE_STRINGS)
        + 8 * proto::integers(attribute, field::ATTRIBUTE_INTS).count()
}
