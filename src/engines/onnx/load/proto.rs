//! As much of the protocol buffer format as is needed to list and edit a model's initializers.

use std::ops::Range;

/// The numbers of the fields in `onnx.proto`.
pub(super) mod field {
    pub const MODEL_IR_VERSION: u64 = 1;
    pub const MODEL_GRAPH: u64 = 7;
    pub const GRAPH_NODE: u64 = 1;
    pub const GRAPH_INITIALIZER: u64 = 5;
    pub const GRAPH_INPUT: u64 = 11;
    pub const GRAPH_OUTPUT: u64 = 12;
    pub const GRAPH_VALUE_INFO: u64 = 13;
    pub const GRAPH_SPARSE_INITIALIZER: u64 = 15;
    pub const VALUE_NAME: u64 = 1;
    pub const NODE_INPUT: u64 = 1;
    pub const NODE_OUTPUT: u64 = 2;
    pub const NODE_NAME: u64 = 3;
    pub const NODE_OPERATOR: u64 = 4;
    pub const NODE_ATTRIBUTE: u64 = 5;
    pub const NODE_DOMAIN: u64 = 7;
    pub const ATTRIBUTE_NAME: u64 = 1;
    pub const ATTRIBUTE_TENSOR: u64 = 5;
    pub const ATTRIBUTE_GRAPH: u64 = 6;
    pub const ATTRIBUTE_FLOATS: u64 = 7;
    pub const ATTRIBUTE_INTS: u64 = 8;
    pub const ATTRIBUTE_STRINGS: u64 = 9;
    pub const SPARSE_VALUES: u64 = 1;
    pub const TENSOR_DIMS: u64 = 1;
    pub const TENSOR_TYPE: u64 = 2;
    pub const TENSOR_NAME: u64 = 8;
    pub const TENSOR_BYTES: u64 = 9;
    pub const TENSOR_EXTERNAL_DATA: u64 = 13;
    pub const TENSOR_LOCATION: u64 = 14;
    pub const ENTRY_KEY: u64 = 1;
    pub const ENTRY_VALUE: u64 = 2;
}

/// The most bytes that come before a field's content.
pub(super) const MAX_HEAD_BYTES: usize = 20;

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub number: u64,
    /// A string, a message, or the encoding of a number.
    pub content: &'a [u8],
    /// With its head.
    pub whole: &'a [u8],
}

/// The number of the field with which `bytes` start, and the place of its content, which may lie
/// beyond them.
pub(super) fn head(bytes: &[u8]) -> Option<(u64, Range<usize>)> {
    let mut rest = bytes;
    let key = varint(&mut rest)?;
    let len = match key % 8 {
        0 => rest.iter().position(|byte| byte & 0x80 == 0)? + 1,
        1 => 8,
        2 => varint(&mut rest)?.try_into().ok()?,
        5 => 4,
        _ => return None,
    };
    let start = bytes.len() - rest.len();
    Some((key / 8, start..start.checked_add(len)?))
}

/// The fields of a message, as far as it can be read.
pub(super) fn fields(mut message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || {
        let (number, content) = head(message)?;
        let whole = message.split_off(..content.end)?;
        Some(Field { number, content: &whole[content], whole })
    })
}

/// The strings or messages in one field.
pub(super) fn values(message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    fields(message).filter(move |field| field.number == number).map(|field| field.content)
}

/// The string or message in one field, which is empty if it is absent.
pub(super) fn value(message: &[u8], number: u64) -> &[u8] {
    values(message, number).next().unwrap_or_default()
}

pub(super) fn text(message: &[u8], number: u64) -> String {
    String::from_utf8_lossy(value(message, number)).into_owned()
}

/// The integers in one field, packed or not.
pub(super) fn integers(message: &[u8], number: u64) -> impl Iterator<Item = u64> {
    values(message, number).flat_map(|mut bytes| std::iter::from_fn(move || varint(&mut bytes)))
}

/// What a tensor says under this key about its external data.
pub(super) fn external(tensor: &[u8], key: &str) -> Option<String> {
    values(tensor, field::TENSOR_EXTERNAL_DATA)
        .find(|entry| value(entry, field::ENTRY_KEY) == key.as_bytes())
        .map(|entry| text(entry, field::ENTRY_VALUE))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rfold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)))
}

/// Appends a string or a message.
pub(super) fn put(message: &mut Vec<u8>, number: u64, content: &[u8]) {
    put_varint(message, 8 * number + 2);
    put_varint(message, content.len() as u64);
    message.extend(content);
}

pub(super) fn put_integer(message: &mut Vec<u8>, number: u64, integer: u64) {
    put_varint(message, 8 * number);
    put_varint(message, integer);
}

fn put_varint(message: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        message.push(number as u8 | 0x80);
        number >>= 7;
    }
    message.push(number as u8);
}
