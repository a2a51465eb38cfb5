//! Finds the tensors of an ONNX model: initializers and constants, in subgraphs and functions too.
//!
//! It walks the protocol buffer and skips the data. A generated decoder would hold all weights in
//! memory, and would not tell where in the file they lie.

use std::io::{BufReader, Read};
use std::ops::Range;

use super::format::Unreadable;
use super::input::Cursor;
use super::open::Contents;
use super::shards::check_name;
use super::tensor::{Layout, MAX_AXES, MAX_TENSORS, Names, Tensor, brief};
use super::{Input, MAX_HEADER_BYTES};
use crate::dtype::DType;

/// The deepest nesting of messages, which is the protocol buffer library's limit too.
const MAX_DEPTH: usize = 100;
const MAX_TEXT_BYTES: usize = 1 << 16;

/// The type of a tensor whose elements are stored with a variable length. Damage there is named,
/// but it has no elements at fixed places to audit or to flip.
pub(crate) const VARINTS: &str = "varints";

/// ONNX's number for each type, the type to handle it as, and our name if it differs.
const TYPES: &[(u64, DType, Option<&str>)] = &[
    (1, DType::F32, None),
    (2, DType::U8, None),
    (3, DType::I8, None),
    (4, DType::U16, None),
    (5, DType::I16, None),
    (6, DType::I32, None),
    (7, DType::I64, None),
    (9, DType::Bool, None),
    (10, DType::F16, None),
    (11, DType::F64, None),
    (12, DType::U32, None),
    (13, DType::U64, None),
    (14, DType::U64, Some("c64")),
    (16, DType::BF16, None),
    (17, DType::U8, Some("f8_e4m3")),
    (18, DType::U8, Some("f8_e4m3fnuz")),
    (19, DType::U8, Some("f8_e5m2")),
    (20, DType::U8, Some("f8_e5m2fnuz")),
    (24, DType::U8, Some("f8_e8m0")),
];

/// The types that are handled as a flat list of bytes: number, name, and bits per element.
const PACKED_TYPES: &[(u64, &str, usize)] =
    &[(15, "c128", 128), (21, "u4", 4), (22, "i4", 4), (23, "f4", 4), (25, "u2", 2), (26, "i2", 2)];

/// A tensor whose offset counts in another file.
pub(super) struct External {
    /// From the model's folder.
    pub file: String,
    pub tensor: Tensor,
}

/// ONNX has no magic number, but a model starts with its small `ir_version` and then another of
/// its first fields.
pub(super) fn starts_a_model(start: &[u8]) -> bool {
    matches!(start, [0x08, 1..32, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a, ..])
}

pub(super) fn read(input: &Input) -> Result<Contents, Unreadable> {
    let mut reader = Reader {
        stream: input.stream(),
        position: 0,
        len: input.len(),
        contents: Contents::default(),
        names: Names::default(),
        name_bytes: 0,
    };
    reader.model()?;
    Ok(reader.contents)
}

/// The messages that may lead to tensors.
#[derive(Clone, Copy)]
enum Message {
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
}

enum Value {
    Number(u64),
    /// The place in the file of a string, a message or a packed list.
    Bytes(Range<usize>),
}

/// A `TensorProto`.
#[derive(Default)]
struct Entry {
    name: String,
    shape: Vec<usize>,
    onnx_type: u64,
    /// Elements of a fixed width, or else of a variable one.
    data: Option<Range<usize>>,
    varints: Option<Range<usize>>,
    is_external: bool,
    location: String,
    offset: usize,
    length: Option<usize>,
}

struct Reader<'a> {
    stream: BufReader<Cursor<'a>>,
    position: usize,
    len: usize,
    contents: Contents,
    names: Names,
    name_bytes: usize,
}

fn damaged(at: usize) -> Unreadable {
    format!("not an ONNX model, or one that is damaged near byte {at}").into()
}

impl Reader<'_> {
    fn model(&mut self) -> Result<(), Unreadable> {
        let (mut version, mut has_graph, mut has_opset) = (0, false, false);
        let truncated = || Unreadable::Truncated("truncated: the ONNX model ends too early".into());
        while self.position < self.len {
            let field = match self.field(usize::MAX) {
                Err(Unreadable::Truncated(_)) if !has_graph => return Err(damaged(self.position)),
                Err(Unreadable::Truncated(_)) => return Err(truncated()),
                field => field?,
            };
            match field {
                (1, Value::Number(number)) => version = number,
                (number, Value::Bytes(bytes)) if bytes.end > self.len => {
                    // Other data may start like a model by chance; a graph starts with a node or a name.
                    let is_graph = number == 7 && matches!(self.byte(), Ok(0x0a | 0x12));
                    return Err(if has_graph || is_graph {
                        truncated()
                    } else {
                        damaged(bytes.start)
                    });
                }
                (number, Value::Bytes(bytes)) => {
                    (has_graph, has_opset) = (has_graph || number == 7, has_opset || number == 8);
                    match number {
                        7 => self.search(Message::Graph, bytes.end, "", 0)?,
                        25 => self.search(Message::Function, bytes.end, "", 0)?,
                        _ => self.go_to(bytes.end)?,
                    }
                }
                _ => {}
            }
        }
        match (has_graph, has_opset || version < 3) {
            (false, _) => Err(damaged(self.len)),
            // The operator sets are required, and they follow the graph.
            (true, false) => Err(truncated()),
            (true, true) => Ok(()),
        }
    }

    /// Looks for tensors in the message that lies before `end`. `output` is the name of the
    /// enclosing node's result, which is what the graph calls a constant.
    fn search(
        &mut self,
        message: Message,
        end: usize,
        output: &str,
        depth: usize,
    ) -> Result<(), Unreadable> {
        use Message::*;
        if depth > MAX_DEPTH {
            return Err("the ONNX model is nested too deeply".into());
        }
        let mut output = std::borrow::Cow::Borrowed(output);
        while self.position < end {
            let (number, Value::Bytes(bytes)) = self.field(end)? else { continue };
            match (message, number) {
                (Function, 7) | (Graph, 1) => self.search(Node, bytes.end, "", depth + 1)?,
                (Node, 2) if output.is_empty() => output = self.text(bytes)?.into(),
                (Node, 5) => self.search(Attribute, bytes.end, &output, depth + 1)?,
                (Attribute, 6 | 11) => self.search(Graph, bytes.end, "", depth + 1)?,
                (Graph, 15) | (Attribute, 22 | 23) => {
                    self.search(SparseTensor, bytes.end, &output, depth + 1)?;
                }
                (Graph, 5) | (Attribute, 5 | 10) | (SparseTensor, 1 | 2) => {
                    let entry = self.entry(bytes.end)?;
                    self.add(entry, &output)?;
                }
                _ => self.go_to(bytes.end)?,
            }
        }
        Ok(())
    }

    fn entry(&mut self, end: usize) -> Result<Entry, Unreadable> {
        let mut entry = Entry::default();
        let size = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
        while self.position < end {
            match self.field(end)? {
                (1, Value::Number(number)) => entry.shape.push(size(number)),
                (1, Value::Bytes(packed)) => {
                    while self.position < packed.end && entry.shape.len() <= MAX_AXES {
                        entry.shape.push(size(self.varint(packed.end)?));
                    }
                }
                (2, Value::Number(number)) => entry.onnx_type = number,
                (8, Value::Bytes(name)) => entry.name = self.text(name)?,
                (13, Value::Bytes(pair)) => self.external_data(pair.end, &mut entry)?,
                (14, Value::Number(location)) => entry.is_external = location == 1,
                (number, Value::Bytes(bytes)) => {
                    self.go_to(bytes.end)?;
                    match number {
                        4 | 9 | 10 => entry.data = Some(bytes),
                        5 | 7 | 11 => entry.varints = Some(bytes),
                        _ => {}
                    }
                }
                _ => {}
            }
            if entry.shape.len() > MAX_AXES {
                return Err(format!("a tensor has more than {MAX_AXES} axes").into());
            }
        }
        Ok(entry)
    }

    fn external_data(&mut self, end: usize, entry: &mut Entry) -> Result<(), Unreadable> {
        let (mut key, mut value) = (String::new(), String::new());
        while self.position < end {
            match self.field(end)? {
                (1, Value::Bytes(text)) => key = self.text(text)?,
                (2, Value::Bytes(text)) => value = self.text(text)?,
                (_, Value::Bytes(other)) => self.go_to(other.end)?,
                _ => {}
            }
        }
        let number = || value.parse().map_err(|_| damaged(end));
        match &*key {
            "offset" => entry.offset = number()?,
            "length" => entry.length = Some(number()?),
            "location" => entry.location = value,
            _ => {}
        }
        Ok(())
    }

    fn add(&mut self, mut entry: Entry, output: &str) -> Result<(), Unreadable> {
        let name = [output, &entry.name, "tensor"].into_iter().find(|name| !name.is_empty());
        let name = name.unwrap_or_default().to_owned();
        let fault = |reason: String| format!("tensor {} {reason}", brief(&name));
        let shape = std::mem::take(&mut entry.shape);
        let (offset, (type_name, layout)) = match (entry.is_external, entry.data, entry.varints) {
            (true, ..) => {
                (entry.offset, describe(entry.onnx_type, shape, entry.length).map_err(fault)?)
            }
            (_, Some(data), _) => {
                (data.start, describe(entry.onnx_type, shape, Some(data.len())).map_err(fault)?)
            }
            (_, _, Some(data)) => (data.start, (VARINTS, Layout::of_bytes(data.len())?)),
            // Strings, or no elements.
            _ => return Ok(()),
        };
        self.name_bytes += name.len() + entry.location.len();
        let Contents { tensors, external, .. } = &mut self.contents;
        if tensors.len() + external.len() == MAX_TENSORS || self.name_bytes > MAX_HEADER_BYTES {
            return Err(format!(
                "the model has more than {MAX_TENSORS} tensors, or 100 MB of names"
            )
            .into());
        }
        let tensor = Tensor::new(self.names.unique(name), type_name, offset, layout);
        if entry.is_external {
            external.push(External { file: check_name(&entry.location)?, tensor });
        } else {
            tensors.push(tensor);
        }
        Ok(())
    }

    /// The number and the value of the next field, which must lie before `end`. Bytes are not
    /// skipped: the reader stands at the first of them.
    fn field(&mut self, end: usize) -> Result<(u64, Value), Unreadable> {
        let key = self.varint(end)?;
        let len = match key % 8 {
            0 => return Ok((key / 8, Value::Number(self.varint(end)?))),
            1 => 8,
            2 => usize::try_from(self.varint(end)?).unwrap_or(usize::MAX),
            5 => 4,
            _ => return Err(damaged(self.position)),
        };
        let bytes = self.position..self.position.saturating_add(len);
        if bytes.end > end || key / 8 == 0 {
            return Err(damaged(self.position));
        }
        // A lone number of a fixed width is of no use here. No field has the number 0.
        Ok((if key % 8 == 2 { key / 8 } else { 0 }, Value::Bytes(bytes)))
    }

    fn varint(&mut self, end: usize) -> Result<u64, Unreadable> {
        let mut number = 0;
        for shift in (0..64).step_by(7).take(end - self.position) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged(self.position))
    }

    fn byte(&mut self) -> Result<u8, Unreadable> {
        let mut byte = [0];
        self.stream.read_exact(&mut byte)?;
        self.position += 1;
        Ok(byte[0])
    }

    /// A string, or the start of a very long one.
    fn text(&mut self, bytes: Range<usize>) -> Result<String, Unreadable> {
        let mut text = vec![0; bytes.len().min(MAX_TEXT_BYTES)];
        self.stream.read_exact(&mut text)?;
        self.position += text.len();
        self.go_to(bytes.end)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn go_to(&mut self, position: usize) -> Result<(), Unreadable> {
        self.stream.seek_relative((position - self.position) as i64)?;
        self.position = position;
        Ok(())
    }
}

/// The layout of a tensor whose data has `len` bytes, if the model says so.
fn describe(
    onnx_type: u64,
    shape: Vec<usize>,
    len: Option<usize>,
) -> Result<(&'static str, Layout), String> {
    let plain = TYPES.iter().find(|(number, ..)| *number == onnx_type);
    let packed = PACKED_TYPES.iter().find(|(number, ..)| *number == onnx_type);
    let (name, layout) = match (plain, packed, len) {
        (Some(&(_, dtype, name)), ..) => {
            (name.unwrap_or(dtype.name()), Layout::new(dtype, shape, None)?)
        }
        (_, Some(&(_, name, bits)), _) => {
            let count = Layout::new(DType::U8, shape, None)?.count;
            (name, Layout::of_bytes((count * bits).div_ceil(8))?)
        }
        (.., Some(len)) => ("unknown", Layout::of_bytes(len)?),
        _ => return Err(format!("has the unknown type {onnx_type}")),
    };
    match len {
        Some(len) if len != layout.extent => {
            Err(format!("has {len} bytes, but its shape takes {}", layout.extent))
        }
        _ => Ok((name, layout)),
    }
}
