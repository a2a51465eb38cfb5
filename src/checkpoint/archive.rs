//! Reads the zip archives that torch writes. Those of `torch.save` have one pickle, and one entry for
//! each storage.

use std::collections::HashMap;
use std::ops::Range;

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::format::Unreadable;
use super::open::Contents;
use super::pickle::Pickle;
use super::tensor::{MAX_TENSORS, Tensor, brief, check_expansion};
use super::{Input, MAX_HEADER_BYTES, exported, state_dict};
use crate::dtype::little_endian;

/// An entry of the archive, with the checksum that the archive keeps of it.
#[derive(Debug)]
pub(crate) struct Storage {
    pub bytes: Range<usize>,
    pub crc: u32,
    /// The places in the file that may hold `crc`: the directory has it, and either the entry's
    /// header or the descriptor after its bytes.
    pub crc_at: [usize; 3],
}

/// The archive's tensors, and its storages in the order of their bytes.
pub(super) fn read(input: &Input) -> Result<Contents, Unreadable> {
    let entries = entries(input)?;
    let places: Vec<_> =
        entries.iter().map(|(name, entry)| (&**name, entry.bytes.clone())).collect();
    for (name, bytes) in &places {
        if name.ends_with("/byteorder") && bytes.len() == 3 && input.read(bytes.clone())? == b"big"
        {
            return Err(
                "saved on a big-endian machine; load it with torch and save it again".into()
            );
        }
    }
    let pickle = (places.iter())
        .filter_map(|(name, bytes)| Some((name.strip_suffix("data.pkl")?, bytes)))
        .find(|(folder, _)| folder.find('/').map(|slash| slash + 1) == Some(folder.len()));
    let tensors = match pickle {
        Some((folder, pickle)) => pickled(input, folder, pickle, &places)?,
        None if places.iter().any(|(name, _)| exported::is_table(name)) => {
            exported::read(input, &places)?
        }
        None => {
            return Err("a zip archive, but no PyTorch checkpoint: it has no data.pkl, and no \
                        table of exported weights"
                .into());
        }
    };
    check_expansion(&tensors, input.len())?;
    let storages = entries.into_iter().map(|(_, entry)| entry).collect();
    Ok(Contents { tensors, storages, ..Contents::default() })
}

fn pickled(
    input: &Input,
    folder: &str,
    pickle: &Range<usize>,
    entries: &[(&str, Range<usize>)],
) -> Result<Vec<Tensor>, Unreadable> {
    if pickle.len() > MAX_HEADER_BYTES {
        return Err(
            format!("the pickle has {} bytes, over the limit of 100 MB", pickle.len()).into()
        );
    }
    let storages: HashMap<_, _> = (entries.iter())
        .filter_map(|(name, bytes)| {
            Some((name.strip_prefix(folder)?.strip_prefix("data/")?, bytes.clone()))
        })
        .collect();
    Ok(state_dict::read(&Pickle::decode(&input.read(pickle.clone())?)?, &storages)?)
}

/// The uncompressed entries, with their names.
fn entries(input: &Input) -> Result<Vec<(String, Storage)>, Unreadable> {
    let damaged = |error| format!("the zip archive is damaged: {error}");
    check_directory(input)?;
    // Left to guess where the archive starts, `zip` is misled by the zip64 records that torch writes
    // even in small files, whenever the directory's first entry is as long as they are.
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(config, input.stream()).map_err(damaged)?;
    let mut entries = Vec::new();
    for number in 0..archive.len() {
        let entry = archive.by_index_raw(number).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        if entry.compression() != CompressionMethod::Stored {
            // TorchScript compresses its source code, which is of no use here.
            if name.contains("/code/") {
                continue;
            }
            return Err(Unreadable::Unknown(format!(
                "entry {} is compressed ({} bytes to {}), which torch.save never does. \
                 It may be a zip bomb; if you trust it, unzip it or save it again with torch",
                brief(&name),
                entry.size(),
                entry.compressed_size(),
            )));
        }
        // Opening an entry finds its start. Were it unknown, the entry would not fit.
        let start = entry.data_start().unwrap_or(u64::MAX);
        let end = start.saturating_add(entry.size());
        if end > input.len() as u64 || entry.size() != entry.compressed_size() {
            let (name, len) = (brief(&name), input.len());
            return Err(Unreadable::Unknown(format!(
                "entry {name} has offsets {start}..{end}, which do not fit the file of {len} bytes"
            )));
        }
        let (bytes, crc) = (start as usize..end as usize, entry.crc32());
        let places = [entry.central_header_start() + 16, entry.header_start() + 14, end + 4];
        entries.push((name, Storage { bytes, crc, crc_at: places.map(|at| at as usize) }));
    }
    entries.sort_by_key(|(_, entry)| (entry.bytes.start, entry.bytes.end));
    match entries.windows(2).find(|pair| pair[0].1.bytes.end > pair[1].1.bytes.start) {
        Some(pair) => Err(Unreadable::Unknown(format!(
            "entries {} and {} overlap, as in a zip bomb",
            brief(&pair[0].0),
            brief(&pair[1].0)
        ))),
        None => Ok(entries),
    }
}

/// Refuses at once what would have the zip reader search the whole file, or fill memory.
///
/// An entry may be an archive itself, as the sample inputs in a `.pt2` are. So only the last end
/// record counts, and only if its offsets are those of this file.
fn check_directory(input: &Input) -> Result<(), Unreadable> {
    const END: usize = 22;
    const LOCATOR: usize = 20;
    let truncated = || {
        Unreadable::Truncated("truncated: the zip archive does not end with its directory".into())
    };
    let tail_at = input.len().saturating_sub((1 << 16) + 128);
    let tail = input.read(tail_at..input.len())?;
    let end =
        tail.windows(END).rposition(|end| end.starts_with(b"PK\x05\x06")).ok_or_else(truncated)?;
    let locator =
        tail[..end].last_chunk::<LOCATOR>().filter(|bytes| bytes.starts_with(b"PK\x06\x07"));
    let Some(locator) = locator else {
        let [size, start] = [12, 16].map(|at| little_endian(&tail[end + at..][..4]));
        return if start + size == (tail_at + end) as u64 { Ok(()) } else { Err(truncated()) };
    };
    // More than 65,535 entries need a zip64 end record, whose place the locator gives.
    let at = little_endian(&locator[8..16]).min(input.len() as u64) as usize;
    let record = input.read(at..at + 40)?;
    if record.len() < 40 || !record.starts_with(b"PK\x06\x06") {
        return Err(truncated());
    }
    match little_endian(&record[32..]) {
        count if count > MAX_TENSORS as u64 + 64 => {
            Err(format!("the zip archive claims {count} entries, as a zip bomb would").into())
        }
        _ => Ok(()),
    }
}
