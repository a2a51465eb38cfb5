//! Computes a checkpoint's seal and writes it, a batch of tiles at a time.

use std::borrow::Cow;

use super::check::xor_into;
use super::container::{Coder, PREAMBLE_BYTES, Preamble, digest_in};
use super::plan::{Plan, Source};
use crate::checkpoint::output::Output;
use crate::checkpoint::{Checkpoint, Progress};
use crate::code::{TILE_BYTES, mix};
use crate::error::{Error, Result};
use crate::parallel;

const BATCH_BYTES: usize = 512 * TILE_BYTES;
/// The tiles under any run of 64 KiB fit into this.
const MIN_PARITY: usize = 96 << 10;
/// Parity is held in memory.
const MAX_PARITY: usize = 32 << 20;

/// Writes the seal, and gives its size.
pub(crate) fn write(
    checkpoint: &Checkpoint,
    mut output: Output,
    progress: Progress<'_>,
) -> Result<usize> {
    let seed =
        getrandom::u64().map_err(|e| Error::Device(format!("no randomness for the keys: {e}")))?;
    let coder = Coder::new(seed);
    let Plan { mut table, sources, .. } = Plan::new(checkpoint);
    let striped: usize = (table.spans.iter().zip(&sources))
        .filter(|(span, source)| span.sum.is_some() && matches!(source, Source::File(_)))
        .map(|(span, _)| span.len)
        .sum();
    let mut parity = vec![0; (striped / 256).clamp(MIN_PARITY, MAX_PARITY).min(striped)];

    output.append(&[0; PREAMBLE_BYTES])?;
    let mut crc = crc32fast::Hasher::new();
    let mut append = |bytes: &[u8]| {
        crc.update(bytes);
        output.append(bytes)
    };
    let (mut tiles, mut position, mut verbatim) = (0, 0, Vec::new());
    for (span, source) in table.spans.iter_mut().zip(&sources) {
        let (bytes, in_file) = match *source {
            Source::File(bytes) => (Cow::Borrowed(bytes), true),
            Source::View(tensor) => (checkpoint.elements(tensor), false),
        };
        let Some(sum) = &mut span.sum else {
            verbatim.extend_from_slice(&bytes);
            continue;
        };
        for batch in bytes.chunks(BATCH_BYTES) {
            let batch_tiles: Vec<_> = batch.chunks(TILE_BYTES).collect();
            let records =
                parallel::map(batch_tiles.len(), |i| coder.record(tiles + i, batch_tiles[i]));
            *sum = records.iter().map(digest_in).map(mix).fold(*sum, u64::wrapping_add);
            append(records.as_flattened())?;
            tiles += records.len();
            if in_file {
                xor_into(&mut parity, position, batch);
                position += batch.len();
                progress(batch.len());
            }
        }
    }

    let packed =
        table.pack(&verbatim).map_err(|why| Error::file(&checkpoint.parts[0].path, why))?;
    let index = coder.protect(tiles, &packed);
    let (index_bytes, parity_bytes) = (index.len(), parity.len());
    let mut preamble =
        Preamble { index_copies: 2, seed, tiles, index_bytes, parity_bytes, body_crc: 0 };
    if preamble.seal_bytes() > budget(checkpoint) {
        preamble.index_copies = 1;
    }
    [&index, &parity, &index]
        .into_iter()
        .take(preamble.index_copies + 1)
        .try_for_each(|part| append(part))?;
    preamble.body_crc = crc.finalize();
    output.append(&preamble.to_bytes().repeat(2))?;
    output.patch(0, &preamble.to_bytes())?;
    Output::finish(vec![output])?;
    Ok(preamble.seal_bytes())
}

/// What the guard's check data may take in memory: 1.5%, 128 KiB, and 256 bytes a tensor.
fn budget(checkpoint: &Checkpoint) -> usize {
    checkpoint.len() / 200 * 3 + (128 << 10) + 256 * checkpoint.tensors.len()
}
