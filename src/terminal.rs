//! Everything that is printed. Results go to stdout, as text or as one JSON document;
//! progress, warnings and errors go to stderr.

use std::fmt::{self, Display};
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::checkpoint::Progress;
use crate::error::{Error, Result};
use crate::report::Coverage;
use crate::text::printable;

/// Where a subcommand's result goes.
pub(crate) struct Output {
    json: bool,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self { json }
    }

    /// Prints the result: `document` under `--json`, else `text`, in which the caller has made
    /// users' text printable. A reader that has gone, as in `bitmend ... | head`, is no error.
    pub(crate) fn result<T: Display>(
        &self,
        document: &impl Serialize,
        text: impl FnOnce() -> T,
    ) -> Result<()> {
        let failed = |error: &dyn Display| Error::file("standard output", error);
        let text = if self.json {
            serde_json::to_string_pretty(document).map_err(|error| failed(&error))?
        } else {
            text().to_string()
        };
        let mut stdout = io::stdout().lock();
        match writeln!(stdout, "{}", text.trim_end()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(failed(&error)),
            _ => Ok(()),
        }
    }
}

/// Prints one line on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&line.to_string()));
}

pub(crate) fn warn(line: impl Display) {
    note(format_args!("warning: {line}"));
}

pub(crate) fn error(line: impl Display) {
    note(format_args!("error: {line}"));
}

/// Warns of each tensor that already looked flipped when it was sealed.
pub(crate) fn warn_of_suspects(coverage: &Coverage) {
    for (tensor, reason) in &coverage.suspects {
        warn(format_args!("{tensor} may have been damaged before it was sealed: {reason}"));
    }
}

/// A bar over `total` steps. It shows only on a terminal, and clears itself when dropped.
pub fn progress(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{msg} {wide_bar} {pos}/{len} {eta}")
}

/// A [`progress`] bar that counts bytes.
pub(crate) fn byte_progress(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {eta}")
}

/// Does `work` under a [`byte_progress`] bar, which it advances through its argument.
pub(crate) fn with_bytes<T>(label: &str, total: usize, work: impl FnOnce(Progress<'_>) -> T) -> T {
    let bar = byte_progress(label, total as u64);
    work(&|done| bar.inc(done as u64))
}

fn bar(label: &str, total: u64, template: &str) -> ProgressBar {
    ProgressBar::new(total)
        .with_style(ProgressStyle::with_template(template).expect("the templates above are valid"))
        .with_message(printable(label))
        .with_finish(ProgressFinish::AndClear)
}

/// A size such as `102.44 MB`.
pub(crate) fn bytes(count: u64) -> impl Display {
    indicatif::DecimalBytes(count)
}

/// Text in aligned columns. Cells are made printable.
#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
    right_aligned: Vec<usize>,
}

impl Table {
    /// A table whose first row is `header`. `Table::default()` has none.
    pub(crate) fn new(header: impl IntoIterator<Item: Display>) -> Self {
        let mut table = Self::default();
        table.row(header);
        table
    }

    /// Aligns these columns, counted from 0, to the right.
    pub(crate) fn right(self, columns: impl IntoIterator<Item = usize>) -> Self {
        Self { right_aligned: columns.into_iter().collect(), ..self }
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell.to_string())).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &self.rows {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
                let padding = " ".repeat(width - cell.chars().count());
                if self.right_aligned.contains(&column) {
                    line.extend([&padding, cell, "  "]);
                } else {
                    line.extend([cell, &padding, "  "]);
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn a_table_aligns_and_escapes_its_cells() {
        let mut table = Table::new(["name", "n", "note"]).right([1]);
        table.row(["é\n", "100", ""]);
        assert_eq!(table.to_string(), "name    n  note\né\\n   100\n");
    }
}
