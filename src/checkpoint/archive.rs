//! Reads the zip archive that `torch.save` writes: one pickle, and one entry for each storage.

use std::collections::{HashMap, HashSet};
use std::io::Cursor;
use std::ops::Range;

use zip::{CompressionMethod, ZipArchive};

use super::tensor::{MAX_TENSORS, Tensor, brief};
use super::{MAX_HEADER_BYTES, state_dict};
use crate::dtype::little_endian;

/// An entry of the archive, with the checksum that the archive keeps of it.
#[derive(Debug)]
pub(crate) struct Storage {
    pub bytes: Range<usize>,
    pub crc: u32,
    /// The places in the file that hold `crc`.
    pub crc_at: Vec<usize>,
}

/// The archive's tensors, and its storages in the order of their bytes.
pub(super) fn read(file: &[u8]) -> Result<(Vec<Tensor>, Vec<Storage>), String> {
    let entries = entries(file)?;
    let Some((folder, pickle)) = (entries.iter())
        .filter_map(|(name, entry)| Some((name.strip_suffix("data.pkl")?, entry)))
        .find(|(folder, _)| folder.find('/').map(|slash| slash + 1) == Some(folder.len()))
    else {
        return Err("a zip archive, but no PyTorch checkpoint: it has no data.pkl".to_owned());
    };
    if pickle.bytes.len() > MAX_HEADER_BYTES {
        return Err(format!(
            "the pickle has {} bytes, over the limit of 100 MB",
            pickle.bytes.len()
        ));
    }
    let mut keys = HashMap::new();
    for (name, entry) in &entries {
        match name.strip_prefix(folder) {
            Some("byteorder") if file[entry.bytes.clone()] == *b"big" => {
                return Err(
                    "saved on a big-endian machine; load it with torch and save it again".into()
                );
            }
            name => keys
                .extend(name.and_then(|n| n.strip_prefix("data/")).zip(Some(entry.bytes.clone()))),
        }
    }
    let tensors = state_dict::read(&file[pickle.bytes.clone()], &keys)?;

    // Strides let a few bytes stand for any number of elements. Tied tensors are read only once.
    let views: HashSet<_> = tensors.iter().map(|tensor| (tensor.offset, &tensor.layout)).collect();
    let bytes = views.iter().fold(0usize, |sum, (_, layout)| sum.saturating_add(layout.bytes()));
    if bytes > 4 * file.len() + (128 << 20) {
        return Err(format!(
            "its views expand {} bytes to {bytes}; save contiguous copies",
            file.len()
        ));
    }
    Ok((tensors, entries.into_iter().map(|(_, entry)| entry).collect()))
}

/// The uncompressed entries, with their names.
fn entries(file: &[u8]) -> Result<Vec<(String, Storage)>, String> {
    let damaged = |error| format!("the zip archive is truncated or damaged: {error}");
    check_directory(file)?;
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(damaged)?;
    let mut entries = Vec::new();
    for number in 0..archive.len() {
        let entry = archive.by_index_raw(number).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if entry.compression() != CompressionMethod::Stored {
            // TorchScript compresses its source code, which is of no use here.
            if name.contains("/code/") {
                continue;
            }
            return Err(format!(
                "entry {} is compressed ({} bytes to {}), which torch.save never does. \
                 It may be a zip bomb; if you trust it, unzip it or save it again with torch",
                brief(&name),
                entry.size(),
                entry.compressed_size(),
            ));
        }
        let start = entry.data_start();
        let end = start.saturating_add(entry.size());
        if end > file.len() as u64 || entry.size() != entry.compressed_size() {
            let (name, len) = (brief(&name), file.len());
            return Err(format!(
                "entry {name} has offsets {start}..{end}, which do not fit the file of {len} bytes"
            ));
        }
        let (bytes, crc) = (start as usize..end as usize, entry.crc32());
        // The directory has it, and either the entry's header or the descriptor after its bytes.
        let places = [entry.central_header_start() + 16, entry.header_start() + 14, end + 4];
        let holds_crc = |&at: &usize| file.get(at..at + 4) == Some(&crc.to_le_bytes());
        let crc_at = places.into_iter().map(|at| at as usize).filter(holds_crc).collect();
        entries.push((name, Storage { bytes, crc, crc_at }));
    }
    entries.sort_by_key(|(_, entry)| (entry.bytes.start, entry.bytes.end));
    match entries.windows(2).find(|pair| pair[0].1.bytes.end > pair[1].1.bytes.start) {
        Some(pair) => Err(format!(
            "entries {} and {} overlap, as in a zip bomb",
            brief(&pair[0].0),
            brief(&pair[1].0)
        )),
        None => Ok(entries),
    }
}

/// Refuses at once what would have the zip reader search the whole file, or fill memory.
fn check_directory(file: &[u8]) -> Result<(), String> {
    let tail = &file[file.len().saturating_sub((1 << 16) + 128)..];
    if !tail.windows(4).any(|bytes| bytes == b"PK\x05\x06") {
        return Err("truncated: the zip archive does not end with its directory".to_owned());
    }
    // More than 65,535 entries need a zip64 end record, whose place a locator gives.
    for locator in tail.windows(16).filter(|bytes| bytes.starts_with(b"PK\x06\x07")) {
        let record =
            file.get(little_endian(&locator[8..]) as usize..).and_then(|rest| rest.get(..40));
        let Some(record) = record.filter(|record| record.starts_with(b"PK\x06\x06")) else {
            return Err("the zip archive is damaged: its directory is not where it says".to_owned());
        };
        let count = little_endian(&record[32..]);
        if count > MAX_TENSORS as u64 + 64 {
            return Err(format!("the zip archive claims {count} entries, as a zip bomb would"));
        }
    }
    Ok(())
}
