//! Everything that is printed. Results go to stdout, as text or as one JSON document;
//! progress, warnings and errors go to stderr.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub(crate) use crate::campaign::render::table::Table;
use crate::checkpoint::Progress;
use crate::error::{Error, Result};
use crate::report::Coverage;
use crate::support::text::printable;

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
