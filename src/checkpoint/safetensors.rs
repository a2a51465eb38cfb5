//! Reads the header of a safetensors file.
//!
//! The `safetensors` crate buffers a header as a tree before it looks at it, which takes many
//! times the header's size in memory, and it lets a repeated name hide a tensor.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::format::Unreadable;
use super::tensor::{Axes, Layout, MAX_TENSORS, Tensor, brief};
use super::{Input, MAX_HEADER_BYTES};
use crate::dtype::{DType, little_endian};

/// Types that Bitmend handles as plain bits: the format's name, ours, and the width in bits.
const OPAQUE_TYPES: &[(&str, &str, usize)] = &[
    ("F4", "f4", 4),
    ("F6_E2M3", "f6_e2m3", 6),
    ("F6_E3M2", "f6_e3m2", 6),
    ("F8_E4M3", "f8_e4m3", 8),
    ("F8_E4M3FNUZ", "f8_e4m3fnuz", 8),
    ("F8_E5M2", "f8_e5m2", 8),
    ("F8_E5M2FNUZ", "f8_e5m2fnuz", 8),
    ("F8_E8M0", "f8_e8m0", 8),
    ("C64", "c64", 64),
];

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Axes,
    data_offsets: (usize, usize),
}

struct Header(Vec<(String, Entry)>);

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        while let Some(name) = table.next_key::<String>()? {
            if name == "__metadata__" {
                table.next_value::<IgnoredAny>()?;
            } else if self.0.len() == MAX_TENSORS {
                return Err(de::Error::custom(format!("more than {MAX_TENSORS} tensors")));
            } else {
                self.0.push((name, table.next_value()?));
            }
        }
        Ok(self)
    }
}

/// The tensors of a file of at least 8 bytes, in the order of their data.
pub(super) fn read(input: &Input) -> Result<Vec<Tensor>, Unreadable> {
    let (header_len, len) = (little_endian(&input.read(0..8)?), input.len());
    if header_len > MAX_HEADER_BYTES as u64 {
        return Err(
            format!("the header claims {header_len} bytes, over the limit of 100 MB").into()
        );
    }
    let start = 8 + header_len as usize;
    if start > len {
        let reason = format!("truncated: the header ends at byte {start}, the file at {len}");
        return Err(Unreadable::Truncated(reason));
    }
    let header = input.read(8..start)?;
    let mut json = serde_json::Deserializer::from_slice(&header);
    let Header(mut entries) = (json.deserialize_map(Header(Vec::new())))
        .and_then(|header| json.end().map(|()| header))
        .map_err(|error| format!("the header is damaged: {}", brief(&error.to_string())))?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let mut tensors = Vec::with_capacity(entries.len());
    let mut next = 0;
    for (name, entry) in entries {
        let fault = |reason| Unreadable::Unknown(format!("tensor {} {reason}", brief(&name)));
        let (from, to) = entry.data_offsets;
        let (type_name, layout) = describe(&entry.dtype, entry.shape.0).map_err(fault)?;
        if to.checked_sub(from) != Some(layout.extent) {
            let need = layout.extent;
            return Err(fault(format!(
                "has offsets {from}..{to}, but its shape takes {need} bytes"
            )));
        }
        if from != next {
            let what = if from < next { "overlaps another" } else { "leaves a hole" };
            return Err(fault(format!("has offsets {from}..{to}, which {what}; {next} is next")));
        }
        next = to;
        let tensor = Tensor::new(name, type_name, start + from, layout);
        tensor.check_inside(len)?;
        tensors.push(tensor);
    }
    match len - start - next {
        0 => Ok(tensors),
        extra => Err(format!("the last tensor is followed by {extra} stray byte(s)").into()),
    }
}

fn describe(dtype: &str, shape: Vec<usize>) -> Result<(&'static str, Layout), String> {
    if let Some(&known) = DType::ALL.iter().find(|d| d.name().to_ascii_uppercase() == dtype) {
        return Ok((known.name(), Layout::new(known, shape, None)?));
    }
    let Some(&(_, name, bits)) = OPAQUE_TYPES.iter().find(|(known, ..)| *known == dtype) else {
        return Err(format!("has the unknown dtype `{}`", brief(dtype)));
    };
    let layout = Layout::new(if bits == 64 { DType::U64 } else { DType::U8 }, shape, None)?;
    if bits >= 8 {
        Ok((name, layout))
    } else if (layout.count * bits).is_multiple_of(8) {
        Ok((name, Layout::of_bytes(layout.count * bits / 8)?))
    } else {
        Err("does not fill a whole number of bytes".to_owned())
    }
}
