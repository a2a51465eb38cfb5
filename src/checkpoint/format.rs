//! Tells a file's format by its content, and names the things that get mistaken for checkpoints.

use super::sidecar;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Safetensors,
    TorchZip,
    /// The JSON file that lists the shards of a checkpoint.
    ShardIndex,
}

/// What `torch.save` pickled first before torch 1.6.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

impl Format {
    pub fn of(file: &[u8]) -> Result<Self, &'static str> {
        let start = &file[..file.len().min(64)];
        let text = without_bom(start).trim_ascii_start().to_ascii_lowercase();
        // The upper half of the header's length is zero, which no text has.
        if matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) {
            Ok(Self::Safetensors)
        } else if start.starts_with(b"PK\x03\x04") {
            Ok(Self::TorchZip)
        } else if text.starts_with(b"version https://git-lfs") {
            Err("a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
        } else if text.starts_with(b"<") && !start.contains(&0) {
            Err("an HTML or XML page, not a checkpoint; the download probably failed")
        } else if text.starts_with(b"{") && !start.contains(&0) {
            Ok(Self::ShardIndex)
        } else if start.windows(LEGACY_MAGIC.len()).any(|bytes| bytes == LEGACY_MAGIC) {
            Err("a PyTorch checkpoint in the old, non-zip format; convert it with \
                 torch.save(torch.load(OLD, map_location='cpu', weights_only=True), NEW)")
        } else if start.starts_with(sidecar::MAGIC) {
            Err("a seal, not a checkpoint; give the checkpoint that it belongs to")
        } else if start.starts_with(b"GGUF") {
            Err("a GGUF file; only safetensors and PyTorch zip checkpoints are read")
        } else if start.starts_with(b"\x1f\x8b\x08") {
            Err("compressed with gzip; unpack it first")
        } else if start.get(8) == Some(&b'{') {
            // Its length is damaged or absurd, which the reader will say.
            Ok(Self::Safetensors)
        } else if matches!(start, [0x80, 2..=5, ..]) {
            Err("a plain pickle, not a PyTorch checkpoint; save the weights with torch.save")
        } else if start.is_empty() {
            Err("the file is empty")
        } else if start.len() <= 8 {
            Err("truncated: too short to be a checkpoint")
        } else {
            Err("neither safetensors nor a PyTorch zip checkpoint, or else its header is damaged")
        }
    }
}

/// Editors on Windows put a byte order mark before JSON.
pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}
