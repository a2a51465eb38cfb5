//! Reads the header of a safetensors file.
//!
//! The `safetensors` crate buffers a header as a tree before it looks at it, which takes many
//! times the header's size in memory, and it lets a repeated name hide a tensor.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::MAX_HEADER_BYTES;
use super::tensor::{Axes, Layout, MAX_TENSORS, Tensor, brief};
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
pub(super) fn read(file: &[u8]) -> Result<Vec<Tensor>, String> {
    let header_len = little_endian(&file[..8]);
    if header_len > MAX_HEADER_BYTES as u64 {
        return Err(format!("the header claims {header_len} bytes, over the limit of 100 MB"));
    }
    let start = 8 + header_len as usize;
    let Some(header) = file.get(8..start) else {
        return Err(format!(
            "truncated: the header ends at byte {start}, the file at {}",
            file.len()
        ));
    };
    let mut json = serde_json::Deserializer::from_slice(header);
    let Header(mut entries) = (json.deserialize_map(Header(Vec::new())))
        .and_then(|header| json.end().map(|()| header))
        .map_err(|error| format!("the header is damaged: {}", brief(&error.to_string())))?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let mut tensors = Vec::with_capacity(entries.len());
    let mut next = 0;
    for (name, entry) in entries {
        let fault = |reason: String| format!("tensor {} {reason}", brief(&name));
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
        if to > file.len() - start {
            let (end, len) = (start + to, file.len());
            return Err(format!(
                "truncated: {}",
                fault(format!("ends at byte {end}, the file at {len}"))
            ));
        }
        next = to;
        tensors.push(Tensor { name, type_name, part: 0, offset: start + from, layout });
    }
    match file.len() - start - next {
        0 => Ok(tensors),
        extra => Err(format!("the last tensor is followed by {extra} stray byte(s)")),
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
        Ok((name, Layout::new(DType::U8, vec![layout.count * bits / 8], None)?))
    } else {
        Err("does not fill a whole number of bytes".to_owned())
    }
}
