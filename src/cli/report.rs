//! `bitmend report`: campaigns' results on the terminal, and as HTML, CSV and SVG.

use std::path::PathBuf;

use serde::Serialize;

use super::Outcome;
use super::output::{self, Output};
use crate::campaign::Tally;
use crate::campaign::manifest::Manifest;
use crate::campaign::render;
pub use crate::campaign::render::text;
use crate::campaign::store::Results;
use crate::checkpoint::output::{self as files, Overwrite};
use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Folders that `bitmend campaign` wrote; the shards of one campaign are merged
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Write this page, and beside it, under the same name, a CSV file and the plots as SVG
    #[arg(short, long, value_name = "FILE.html")]
    output: Option<PathBuf>,
    /// Replace those files if they exist
    #[arg(long, requires = "output")]
    force: bool,
}

pub(super) fn run(args: Args, out: &Output) -> Result<Outcome> {
    let campaigns = Results::read(&args.folders)?;
    if let Some(page) = args.output {
        let contents = render::files(&campaigns, &page)?;
        let overwrite = Overwrite { force: args.force, inputs: Vec::new() };
        let start = |(path, text): &(PathBuf, String)| {
            let mut file = overwrite.file(path)?;
            file.append(text.as_bytes()).map(|()| file)
        };
        files::Output::finish(contents.iter().map(start).collect::<Result<_>>()?)?;
        contents
            .iter()
            .for_each(|(path, _)| output::note(format_args!("wrote {}", path.display())));
    }
    print(&campaigns, out).map(|()| Outcome::Done)
}

#[derive(Serialize)]
struct Document<'a> {
    results: Vec<Row>,
    campaigns: Vec<Campaign<'a>>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    tally: Tally,
    /// Its place in `campaigns`.
    campaign: usize,
}

#[derive(Serialize)]
struct Campaign<'a> {
    #[serde(flatten)]
    manifest: &'a Manifest,
    clean_accuracy: Option<f64>,
    trials_done: u64,
    trials_planned: u64,
}

pub(super) fn print(campaigns: &[Results], out: &Output) -> Result<()> {
    let mut document = Document { results: Vec::new(), campaigns: Vec::new() };
    for (campaign, results) in campaigns.iter().enumerate() {
        let manifest = &results.manifest;
        document.results.extend(results.tallies().into_iter().map(|tally| Row { tally, campaign }));
        document.campaigns.push(Campaign {
            manifest,
            clean_accuracy: manifest.clean_accuracy(),
            trials_done: results.done(),
            trials_planned: manifest.trials(),
        });
    }
    out.result(&document, || campaigns.iter().map(text).collect::<Vec<_>>().join("\n"))
}
