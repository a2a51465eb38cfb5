//! The index of a seal: its files, their spans, and the span of each tensor.

use std::collections::HashSet;
use std::ops::Range;

use miniz_oxide::{deflate, inflate};
use serde::{Deserialize, Serialize};

use crate::checkpoint::shards::check_name;
use crate::checkpoint::tensor::{Axes, Layout, brief};
use crate::code::TILE_BYTES;
use crate::dtype::{DType, little_endian};

const MAX_JSON_BYTES: usize = 64 << 20;
const MAX_UNPACKED_BYTES: usize = 128 << 20;
const MAX_SPANS: usize = 1 << 21;

/// The JSON part, as stored.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Table {
    /// True if the files are all those beneath a folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub folder: bool,
    pub files: Vec<FileEntry>,
    pub spans: Vec<SpanEntry>,
    pub tensors: Vec<TensorEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FileEntry {
    pub name: String,
    /// How many of the spans, in order, make up this file.
    pub spans: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SpanEntry {
    pub len: usize,
    /// Of a coded span, the sum of its mixed digests. A span without one is kept verbatim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TensorEntry {
    pub name: String,
    pub dtype: String,
    pub shape: Axes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strides: Option<Axes>,
    pub span: usize,
}

pub(super) fn compress(bytes: &[u8]) -> Vec<u8> {
    deflate::compress_to_vec_zlib(bytes, 7)
}

impl Table {
    /// The first version whose readers understand it. One of version 1 would not look for new files
    /// in a folder, and would call it intact.
    pub fn version(&self) -> u32 {
        if self.folder { 2 } else { 1 }
    }

    /// The index as stored, with the bytes of the verbatim spans.
    pub fn pack(&self, verbatim: &[u8]) -> Result<Vec<u8>, String> {
        let json = serde_json::to_vec(self).map_err(|error| error.to_string())?;
        let unpacked = [&(json.len() as u32).to_le_bytes(), &json[..], verbatim].concat();
        if json.len() > MAX_JSON_BYTES
            || unpacked.len() > MAX_UNPACKED_BYTES
            || self.spans.len() > MAX_SPANS
        {
            return Err(
                "too many tensors or files for one seal; seal each part by itself".to_owned()
            );
        }
        Ok(compress(&unpacked))
    }
}

/// An index that is known to be consistent.
pub(super) struct Index {
    pub folder: bool,
    pub files: Vec<File>,
    pub spans: Vec<Span>,
    pub tensors: Vec<Tensor>,
    /// The number of coded tiles.
    pub tiles: usize,
    pub unpacked: Vec<u8>,
}

pub(super) struct File {
    pub name: String,
    pub len: usize,
}

pub(super) struct Span {
    pub len: usize,
    /// Its file and its offset there. The span of a view lies in no file.
    pub place: Option<(usize, usize)>,
    pub kept: Kept,
}

impl Span {
    /// The numbers of its tiles, counted from its start.
    pub fn tiles(&self) -> Range<usize> {
        0..self.len.div_ceil(TILE_BYTES)
    }

    /// The offsets in it of some of its tiles.
    pub fn bytes_of(&self, tiles: Range<usize>) -> Range<usize> {
        tiles.start * TILE_BYTES..self.len.min(tiles.end * TILE_BYTES)
    }
}

pub(super) enum Kept {
    /// Its bytes, in `Index::unpacked`.
    Verbatim(Range<usize>),
    /// `position` counts the coded bytes before it, which gives its place in the parity.
    Coded { first_tile: usize, position: usize, sum: u64 },
}

pub(super) struct Tensor {
    pub name: String,
    /// Dense, and as long as the span.
    pub layout: Layout,
    pub span: usize,
}

impl Index {
    pub fn unpack(packed: &[u8]) -> Result<Self, String> {
        let unpacked = inflate::decompress_to_vec_zlib_with_limit(packed, MAX_UNPACKED_BYTES)
            .map_err(|_| "it does not unpack to at most 128 MiB")?;
        let json_len = little_endian(unpacked.get(..4).ok_or("it is empty")?) as usize;
        let json = unpacked[4..].get(..json_len).filter(|json| json.len() <= MAX_JSON_BYTES);
        let table: Table = serde_json::from_slice(json.ok_or("its table is too long")?)
            .map_err(|error| brief(&error.to_string()))?;
        let mut index = Self {
            folder: table.folder,
            files: Vec::new(),
            spans: Vec::new(),
            tensors: Vec::new(),
            tiles: 0,
            unpacked,
        };
        index.add_spans(table.spans, 4 + json_len)?;
        index.add_files(table.files)?;
        table.tensors.into_iter().try_for_each(|entry| index.add_tensor(entry))?;
        Ok(index)
    }

    fn add_spans(&mut self, entries: Vec<SpanEntry>, mut verbatim: usize) -> Result<(), String> {
        let total = entries.iter().fold(0usize, |total, entry| total.saturating_add(entry.len));
        if entries.len() > MAX_SPANS || total > usize::MAX >> 8 {
            return Err("its spans are too many or too long".to_owned());
        }
        let mut position = 0;
        for SpanEntry { len, sum } in entries {
            let kept = if let Some(sum) = sum {
                let kept = Kept::Coded { first_tile: self.tiles, position, sum };
                self.tiles += len.div_ceil(TILE_BYTES);
                position += len;
                kept
            } else {
                verbatim += len;
                Kept::Verbatim(verbatim - len..verbatim)
            };
            self.spans.push(Span { len, place: None, kept });
        }
        if verbatim == self.unpacked.len() {
            Ok(())
        } else {
            Err("its verbatim bytes do not add up".into())
        }
    }

    fn add_files(&mut self, entries: Vec<FileEntry>) -> Result<(), String> {
        let mut names = HashSet::new();
        if entries.is_empty() {
            return Err("it names no file".to_owned());
        }
        let mut rest = &mut self.spans[..];
        for FileEntry { name, spans } in entries {
            let name = check_name(&name)?;
            if !names.insert(name.clone()) {
                return Err(format!("it names {} twice", brief(&name)));
            }
            let mut len = 0;
            for span in rest.split_off_mut(..spans).ok_or("a file lacks its spans")? {
                span.place = Some((self.files.len(), len));
                len += span.len;
            }
            self.files.push(File { name, len });
        }
        Ok(())
    }

    fn add_tensor(&mut self, entry: TensorEntry) -> Result<(), String> {
        let TensorEntry { name, dtype, shape, strides, span } = entry;
        let fault = |reason: &str| format!("tensor {} {reason}", brief(&name));
        let dtype = DType::ALL.iter().find(|known| known.name() == dtype);
        let dtype = *dtype.ok_or_else(|| fault("has an unknown dtype"))?;
        let layout =
            Layout::new(dtype, shape.0, strides.map(|axes| axes.0)).map_err(|why| fault(&why))?;
        if !layout.is_dense() || self.spans.get(span).is_none_or(|span| span.len != layout.extent) {
            return Err(fault("does not fill its span"));
        }
        self.tensors.push(Tensor { name, layout, span });
        Ok(())
    }
}
