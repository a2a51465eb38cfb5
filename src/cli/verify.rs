//! `bitmend verify`: compares a checkpoint with its seal, and restores it byte for byte.

use std::path::PathBuf;

use serde::Serialize;

use super::Outcome;
use super::destination::Repair;
use super::output::{self, Output, Table};
use crate::checkpoint::sidecar;
use crate::checkpoint::sidecar::verify::{Difference, SealFile, Sealed};
use crate::error::{Error, Result};
use crate::text::{counted, printable};

/// The most rows that the text shows. `--json` has them all.
const ROWS: usize = 40;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The sealed file, or the index or folder of sealed shards
    file: PathBuf,
    /// The seal [default: FILE.bitmend]
    #[arg(long)]
    seal: Option<PathBuf>,
    #[command(flatten)]
    repair: Repair,
}

#[derive(Serialize)]
struct Document<'a> {
    intact: bool,
    repairable: bool,
    bytes: usize,
    wrong_bytes: usize,
    lost_bytes: usize,
    damage: &'a [Difference],
    seal_damaged: bool,
    output: Option<String>,
}

pub(super) fn run(args: Args, out: &Output) -> Result<Outcome> {
    std::fs::metadata(&args.file).map_err(|error| Error::file(&args.file, error))?;
    let seal_path = args.seal.map_or_else(|| sidecar::find(&args.file), Ok)?;
    let seal = SealFile::open(&seal_path)?;
    let sealed = Sealed::open(&args.file, &seal, args.repair.name().is_some())?;
    let outputs = args.repair.start(|path, force| sealed.outputs(path, force))?;
    let verdict = output::with_bytes("Verifying", sealed.len(), |done| sealed.verify(done))?;
    let repairable = verdict.lost_bytes() == 0;
    if let Some(outputs) = outputs.filter(|_| repairable) {
        output::with_bytes("Writing", sealed.len(), |done| {
            sealed.restore(&verdict, outputs, done)
        })?;
    }
    let document = Document {
        intact: verdict.differences.is_empty(),
        repairable,
        bytes: sealed.len(),
        wrong_bytes: verdict.differences.iter().filter_map(|damage| damage.wrong_bytes).sum(),
        lost_bytes: verdict.lost_bytes(),
        damage: &verdict.differences,
        seal_damaged: sealed.seal_is_damaged(),
        output: args.repair.name().filter(|_| repairable),
    };
    if document.seal_damaged {
        output::warn(if repairable {
            "the seal itself is damaged, but was usable; replace it by sealing an intact copy"
        } else {
            "the seal itself is damaged, so the fault may lie there and not in the checkpoint"
        });
    }
    out.result(&document, || document.text())?;
    Ok(if document.intact || document.output.is_some() { Outcome::Done } else { Outcome::Damaged })
}

impl Document<'_> {
    fn text(&self) -> String {
        let (size, path) =
            (output::bytes(self.bytes as u64), self.output.as_deref().map(printable));
        if self.intact {
            let copy =
                path.map(|path| format!(" {path} is an unchanged copy.")).unwrap_or_default();
            return format!("Intact: all {size} match the seal.{copy}");
        }
        let mut rows: Vec<_> = self.damage.iter().collect();
        rows.sort_by_key(|damage| damage.wrong_bytes.is_some());
        let mut table = Table::new(["file", "tensor", "bytes", "damage"]);
        for Difference { file, tensor, offset, len, wrong_bytes } in rows.into_iter().take(ROWS) {
            table.row([
                file.clone(),
                tensor.clone().unwrap_or_else(|| "(header or other bytes)".to_owned()),
                format!("{offset}..{}", offset + len),
                wrong_bytes.map_or("beyond repair".to_owned(), |n| counted(n, "wrong byte")),
            ]);
        }
        if self.damage.len() > ROWS {
            table.row([format!("and {} more", self.damage.len() - ROWS)]);
        }
        let (wrong, lost) =
            (counted(self.wrong_bytes, "wrong byte"), output::bytes(self.lost_bytes as u64));
        let verdict = match path {
            Some(path) => format!("Repaired {wrong}: {path} is byte for byte what was sealed."),
            None if self.repairable => {
                format!("Damaged: {wrong}. --repair -o OUT restores all of it.")
            }
            None if self.lost_bytes > self.bytes / 2 => {
                format!(
                    "{lost} of {size} differ from the seal, which is probably that of another model."
                )
            }
            None => {
                format!("Damaged beyond repair in {lost}; nothing was written. Get another copy.")
            }
        };
        format!("{table}\n{verdict}")
    }
}
