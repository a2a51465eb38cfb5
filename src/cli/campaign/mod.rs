//! `bitmend campaign`: fault-injection trials on an image classifier.

#[cfg(feature = "models")]
mod images;
#[cfg(feature = "onnx")]
mod onnx;
mod settings;
#[cfg(feature = "torch")]
mod workload;

use std::path::PathBuf;

use self::settings::Settings;
use super::Outcome;
use super::output::Output;
use crate::error::Result;

#[derive(clap::Args)]
#[cfg_attr(not(feature = "models"), allow(dead_code))]
pub(super) struct Args {
    /// A TOML file with any of these options; flags override it
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Run one trial of the campaign in DIR again, and show its faults; nothing is written
    #[arg(long, value_name = "TRIAL")]
    replay: Option<u64>,
}

#[cfg(not(feature = "models"))]
pub(super) fn run(_: Args, _: &Output) -> Result<Outcome> {
    Err(super::model_args::needs_torch("campaign"))
}

#[cfg(feature = "models")]
pub(super) use with_models::run;

#[cfg(feature = "models")]
mod with_models {
    use std::path::Path;

    use serde::Serialize;

    use super::{Args, Outcome, Output, Result, Settings};
    use crate::campaign::manifest::Manifest;
    use crate::campaign::trial::{Record, Trials};
    use crate::campaign::{Plan, Workload};
    use crate::cli::output::{self, Table};
    use crate::cli::report;
    use crate::dataset::Data;
    use crate::text::{counted, printable};
    use crate::{Change, Error, campaign};

    pub(in crate::cli) fn run(args: Args, out: &Output) -> Result<Outcome> {
        let mut settings = args.settings;
        if let Some(file) = &args.config {
            settings = settings.or(Settings::read(file)?);
        }
        if args.replay.is_none() {
            settings.model_args().choice("campaign")?;
        }
        let missing = |what| Error::Invalid(format!("a campaign needs {what}; see --help"));
        let folder =
            settings.output.clone().ok_or_else(|| missing("a folder for results, -o DIR"))?;
        if folder.exists() && !folder.is_dir() {
            return Err(Error::file(folder, "not a folder"));
        }
        let stored = Manifest::read(&folder)?;
        if args.replay.is_some() {
            let stored =
                stored.ok_or_else(|| Error::file(&folder, "holds no campaign to replay"))?;
            settings = settings.or(Settings::of(&stored, &folder)?);
        }
        let plan = settings.plan()?;
        let data =
            Data::find(settings.data.as_ref().ok_or_else(|| missing("images, --data DIR"))?)?;
        let choice = settings.model_args().choice("campaign")?;
        match choice.is_onnx() {
            #[cfg(feature = "onnx")]
            true => {
                let workload = super::onnx::Images::new(&settings, &choice, data)?;
                run_on(workload, &plan, &folder, args.replay, out)
            }
            #[cfg(feature = "torch")]
            false => {
                let workload = super::workload::Images::new(&settings, &choice, data)?;
                run_on(workload, &plan, &folder, args.replay, out)
            }
            #[cfg(not(all(feature = "onnx", feature = "torch")))]
            _ => Err(choice.no_engine()),
        }
    }

    fn run_on(
        workload: impl Workload,
        plan: &Plan,
        folder: &Path,
        replay: Option<u64>,
        out: &Output,
    ) -> Result<Outcome> {
        if let Some(trial) = replay {
            let (results, changes) = Trials::new(workload, plan, Some(folder))?.replay(trial)?;
            let replay = Replay { results, changes };
            return out.result(&replay, || replay.text()).map(|()| Outcome::Done);
        }
        let mut bar = None;
        let results = campaign::run(workload, plan, Some(folder), &mut |left| match &bar {
            None => {
                output::note(format_args!("{} to run", counted(left, "trial")));
                bar = Some(output::progress("trials", left as u64));
            }
            Some(bar) => bar.inc(1),
        })?;
        drop(bar);
        report::print(&[results], out).map(|()| Outcome::Done)
    }

    #[derive(Serialize)]
    struct Replay {
        results: Vec<Record>,
        changes: Vec<Change>,
    }

    impl Replay {
        fn text(&self) -> String {
            const SHOWN: usize = 40;
            let Record { trial, fault, seed, flips, .. } = &self.results[0];
            let (fault, flips) = (printable(fault), counted(flips, "bit"));
            let mut changes = Table::new(["tensor", "index", "clean", "faulty"]).right(1..4);
            for Change { tensor, index, old_bits, new_bits, .. } in self.changes.iter().take(SHOWN)
            {
                let [old, new] = [old_bits, new_bits].map(|bits| format!("{bits:#x}"));
                changes.row([tensor, &index.to_string(), &old, &new]);
            }
            let more = match self.changes.len().saturating_sub(SHOWN) {
                0 => String::new(),
                more => format!("and {more} more; --json lists them all\n"),
            };
            let mut outcomes = Table::new(["policy", "outcome", "answers changed", ""]).right([2]);
            for Record { policy, outcome, changed, approximate, error, .. } in &self.results {
                let note = error.as_deref().or(approximate.then_some("repaired approximately"));
                let outcome = serde_json::to_value(outcome).unwrap_or_default();
                let outcome = outcome.as_str().unwrap_or_default().replace('_', "-");
                outcomes.row([policy, &outcome, &changed.to_string(), note.unwrap_or_default()]);
            }
            format!("trial {trial}: {fault}, seed {seed}, {flips}\n\n{changes}{more}\n{outcomes}")
        }
    }
}
