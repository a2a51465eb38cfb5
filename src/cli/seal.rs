//! `bitmend seal`: writes the sidecar that `verify` and the `seal` option check against.

use std::path::PathBuf;

use serde_json::json;

use super::Outcome;
use super::output::{self, Output};
use super::verify::left_out_note;
use crate::checkpoint::{self, Checkpoint, Tensor, audit, folder, sidecar};
use crate::config::Config;
use crate::error::Result;
use crate::support::text::{counted, printable};

#[derive(clap::Args)]
#[command(after_help = "A seal detects accidents. It is no signature: whoever can change the \
                        checkpoint and the seal can make them agree.")]
pub(super) struct Args {
    /// Any file, an index of shards, or a folder
    file: PathBuf,
    /// Seal every file beneath the folder, and not only its weights
    #[arg(long)]
    all: bool,
    /// Where to write the seal [default: FILE.bitmend, or FOLDER/all.bitmend with --all]
    #[arg(short, long, value_name = "SEAL")]
    output: Option<PathBuf>,
    /// Replace the seal if it exists
    #[arg(long)]
    force: bool,
}

pub(super) fn run(args: Args, out: &Output) -> Result<Outcome> {
    let (checkpoint, path) = if args.all {
        let path = args.output.unwrap_or_else(|| sidecar::path_for_all(&args.file));
        (Checkpoint::open_all(&args.file, &sidecar::own_files(&args.file, &path))?, path)
    } else {
        let checkpoint = Checkpoint::open_any(&args.file)?;
        (checkpoint, args.output.map_or_else(|| sidecar::path_for(&args.file), Ok)?)
    };
    let covered = checkpoint.parts.iter().map(|part| &*part.input.path);
    let left_out = if args.all { Vec::new() } else { folder::left_out(&args.file, covered, &path) };
    let mut file = checkpoint.overwrite(args.force).file(&path)?;
    let len = checkpoint.len();
    let written =
        output::with_bytes("Sealing", len, |done| sidecar::write(&checkpoint, &mut file, done))?;
    let suspects = suspects(&checkpoint, &written.to_audit)?;
    checkpoint.check_unchanged()?;
    checkpoint::output::Output::finish(vec![file])?;

    for (name, reason) in &checkpoint.unparsed {
        output::note(format_args!("note: {name} is sealed as plain bytes ({reason})"));
    }
    if let Some(first) = suspects.first() {
        let tensors = counted(suspects.len(), "tensor");
        output::warn(format_args!(
            "{tensors} may be damaged already, such as {first}; see `bitmend audit`"
        ));
    }
    let (path, tensors) = (path.to_string_lossy(), checkpoint.tensors.len());
    let files: Vec<_> = checkpoint.parts.iter().map(|part| &part.name).collect();
    let document = json!({
        "seal": path, "seal_bytes": written.seal_bytes, "files": files, "bytes": len,
        "tensors": tensors, "suspect_tensors": suspects, "unparsed": checkpoint.unparsed,
        "left_out": left_out,
    });
    out.result(&document, || {
        format!(
            "Sealed {}{} ({}) with {} ({}).\n{}",
            if tensors == 0 { String::new() } else { counted(tensors, "tensor") + " in " },
            counted(files.len(), "file"),
            output::bytes(len as u64),
            printable(&path),
            output::bytes(written.seal_bytes as u64),
            left_out_note(&left_out),
        )
    })?;
    Ok(Outcome::Done)
}

/// The names of those of `tensors` that look flipped, and of any that fail a checksum. A seal
/// blesses whatever is there, so this is the last chance to notice damage.
fn suspects(checkpoint: &Checkpoint, tensors: &[&Tensor]) -> Result<Vec<String>> {
    let (len, threshold) =
        (tensors.iter().map(|t| t.layout.extent).sum(), Config::default().threshold);
    let audits = output::with_bytes("Auditing", len, |done| {
        audit::audit(checkpoint, tensors, threshold, done)
    })?;
    let mut names: Vec<_> = audits.into_iter().filter(|t| t.suspects > 0).map(|t| t.name).collect();
    names.extend(audit::failed_checksums(checkpoint)?);
    names.sort();
    names.dedup();
    Ok(names)
}
