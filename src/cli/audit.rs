//! `bitmend audit`: statistics of each tensor, and the values that look flipped.

use std::fmt::Write;
use std::path::PathBuf;

use serde::Serialize;

use super::Outcome;
use super::destination::Repair;
use super::output::{self, Output, Table};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::audit::{self, Suspect, TensorAudit};
use crate::config::Config;
use crate::error::Result;
use crate::support::text::{counted, printable};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A safetensors, PyTorch, GGUF or ONNX file, an index of shards, or their folder
    file: PathBuf,
    /// The z-score over which a value is an outlier
    #[arg(long, value_name = "Z", default_value_t = Config::default().threshold)]
    threshold: f64,
    #[command(flatten)]
    repair: Repair,
}

#[derive(Serialize)]
struct Document<'a> {
    threshold: f64,
    tensors: &'a [TensorAudit],
    suspect_count: u64,
    /// The first few of each tensor.
    suspects: Vec<&'a Suspect>,
    failed_checksums: Vec<String>,
    output: Option<String>,
}

pub(super) fn run(args: Args, out: &Output) -> Result<Outcome> {
    Config::default().threshold(args.threshold).validate()?;
    let checkpoint = Checkpoint::open(&args.file)?;
    let outputs = args.repair.start(|path, force| checkpoint.outputs(path, force))?;
    let len = checkpoint.len();
    let all: Vec<_> = checkpoint.tensors.iter().collect();
    let tensors = output::with_bytes("Auditing", len, |done| {
        audit::audit(&checkpoint, &all, args.threshold, done)
    })?;
    let failed_checksums = audit::failed_checksums(&checkpoint)?;
    checkpoint.check_unchanged()?;
    if let Some(outputs) = outputs {
        output::with_bytes("Writing", len, |done| {
            audit::repair(&checkpoint, &tensors, outputs, done)
        })?;
    }
    let document = Document {
        threshold: args.threshold,
        tensors: &tensors,
        suspect_count: tensors.iter().map(|tensor| tensor.suspects).sum(),
        suspects: tensors.iter().flat_map(|tensor| &tensor.listed).collect(),
        failed_checksums,
        output: args.repair.name(),
    };
    out.result(&document, || document.text())?;
    Ok(if document.suspect_count == 0 || document.output.is_some() {
        Outcome::Done
    } else {
        Outcome::Damaged
    })
}

impl Document<'_> {
    fn text(&self) -> String {
        let header =
            ["tensor", "dtype", "count", "median", "MAD", "max z", "outliers", "NaN", "Inf"];
        let mut table = Table::new(header).right(2..9);
        for tensor in self.tensors {
            let statistics =
                [tensor.median, tensor.mad, tensor.max_z].map(|n| n.map_or("-".into(), number));
            let counts = [tensor.outliers, tensor.nan, tensor.inf].map(|count| count.to_string());
            let start = [tensor.name.clone(), tensor.dtype.to_owned(), tensor.count.to_string()];
            table.row(start.into_iter().chain(statistics).chain(counts));
        }
        let mut text = format!("{table}\n");
        let mut line = |line: &dyn std::fmt::Display| _ = writeln!(text, "{line}");
        if self.suspect_count > 0 {
            line(&self.suspect_table());
        }
        if let Some(first) = self.failed_checksums.first() {
            line(&format_args!(
                "Note: the zip archive's own checksum fails for {}, such as {}: bytes there have \
                 changed since it was saved.",
                counted(self.failed_checksums.len(), "tensor"),
                printable(first),
            ));
        }
        let notes: u64 = self.tensors.iter().filter(|t| t.suspects == 0).map(|t| t.outliers).sum();
        if notes > 0 {
            let notes = counted(notes as usize, "outlier");
            line(&format_args!("Note: {notes} in scale with their tensors, and so left alone."));
        }
        let suspects = counted(self.suspect_count as usize, "suspect");
        line(&match (self.suspect_count, self.output.as_deref().map(printable)) {
            (0, None) => "No suspects.".to_owned(),
            (0, Some(path)) => format!("No suspects; {path} is an unchanged copy."),
            (_, None) => {
                format!("{suspects}. --repair -o OUT writes a copy with the repairs above.")
            }
            (_, Some(path)) => format!("{suspects} repaired, approximately, in {path}."),
        });
        line(&"An audit sees only large exponent flips. To see every change, use seal and verify.");
        text
    }

    fn suspect_table(&self) -> Table {
        let mut table =
            Table::new(["suspect", "bits", "value", "z", "repair", "value", "by"]).right(1..6);
        for suspect in &self.suspects {
            let bits = |bits: u64| format!("{bits:#0width$x}", width = 2 + 2 * suspect.size);
            let flipped = suspect.old_bits ^ suspect.new_bits;
            table.row([
                format!("{}[{}]", suspect.tensor, suspect.index),
                bits(suspect.old_bits),
                number(suspect.value),
                number(suspect.z),
                bits(suspect.new_bits),
                number(suspect.repair),
                if flipped.is_power_of_two() {
                    format!("bit {}", flipped.ilog2())
                } else {
                    "median".into()
                },
            ]);
        }
        if let more @ 1.. = self.suspect_count - self.suspects.len() as u64 {
            table.row([format!("and {more} more")]);
        }
        table
    }
}

/// Four significant digits.
fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size @ 0.001..100_000.0 => {
            format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}
