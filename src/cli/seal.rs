//! `bitmend seal`: writes the sidecar that `verify` and the `seal` option check against.

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::output::{self, Output};
use crate::checkpoint::{Checkpoint, audit, sidecar};
use crate::config::Config;
use crate::error::Result;
use crate::text::{counted, printable};

#[derive(clap::Args)]
#[command(after_help = "A seal detects accidents. It is no signature: whoever can change the \
                        checkpoint and the seal can make them agree.")]
pub(super) struct Args {
    /// A safetensors or PyTorch file, an index of shards, or their folder
    file: PathBuf,
    /// Where to write the seal [default: FILE.bitmend]
    #[arg(short, long, value_name = "SEAL")]
    output: Option<PathBuf>,
    /// Replace the seal if it exists
    #[arg(long)]
    force: bool,
}

pub(super) fn run(args: Args, out: &Output) -> Result<Outcome> {
    let checkpoint = Checkpoint::open(&args.file)?;
    let path = args.output.map_or_else(|| sidecar::path_for(&args.file), Ok)?;
    let file = checkpoint.overwrite(args.force).file(&path)?;
    let (len, threshold) = (checkpoint.len(), Config::default().threshold);

    // A seal blesses whatever is there, so this is the last chance to notice damage.
    let audits =
        output::with_bytes("Auditing", len, |done| audit::audit(&checkpoint, threshold, done));
    let mut suspects: Vec<_> =
        audits.into_iter().filter(|t| t.suspects > 0).map(|t| t.name).collect();
    suspects.extend(audit::failed_checksums(&checkpoint));
    suspects.sort();
    suspects.dedup();
    if let Some(first) = suspects.first() {
        let tensors = counted(suspects.len(), "tensor");
        output::warn(format_args!(
            "{tensors} may be damaged already, such as {first}; see `bitmend audit`"
        ));
    }

    let seal_bytes =
        output::with_bytes("Sealing", len, |done| sidecar::write(&checkpoint, file, done))?;
    let (path, tensors) = (path.to_string_lossy(), checkpoint.tensors.len());
    let files: Vec<_> = checkpoint.parts.iter().map(|part| &part.name).collect();
    let document = json!({
        "seal": path, "seal_bytes": seal_bytes, "files": files, "bytes": len, "tensors": tensors,
        "suspect_tensors": suspects,
    });
    out.result(&document, || {
        format!(
            "Sealed {} in {} ({}) with {} ({}).",
            counted(tensors, "tensor"),
            counted(files.len(), "file"),
            output::bytes(len as u64),
            printable(&path),
            output::bytes(seal_bytes as u64),
        )
    })?;
    Ok(Outcome::Done)
}
