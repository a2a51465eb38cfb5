//! `bitmend bench`: what each policy adds to a forward of the Rust path.

use std::path::PathBuf;

use super::Outcome;
use super::model_args::ModelArgs;
use super::output::Output;
pub use crate::cli::overhead::{Plot, Samples};
use crate::error::Result;

#[derive(clap::Args)]
#[cfg_attr(not(feature = "models"), allow(dead_code))]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Images in each forward
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    batch: u32,
    /// Pairs of forwards for each policy; an interval needs 6, and a true p99 needs 100
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Also measure exact with this share of the tiles scanned on each forward
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    scan_fraction: Option<f64>,
    /// Write a plot
    #[arg(short = 'o', long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Replace the plot if it exists
    #[arg(long, requires = "plot")]
    force: bool,
}

#[cfg(not(feature = "models"))]
pub(super) fn run(_: Args, _: &Output) -> Result<Outcome> {
    Err(super::model_args::needs_torch("bench"))
}

#[cfg(feature = "models")]
pub(super) use with_models::run;

#[cfg(feature = "models")]
mod with_models {
    use std::time::Instant;

    use super::{Args, Outcome, Output, Plot, Result, Samples};
    use crate::cli::output;
    use crate::cli::overhead::Variant;
    use crate::cli::zoo::{Timed, Work};
    use crate::{Config, Policy};

    const WARM_UP_ROUNDS: u32 = 2;

    pub(in crate::cli) fn run(args: Args, out: &Output) -> Result<Outcome> {
        let choice = args.model.choice("bench")?;
        let mut configs = vec![
            ("zscore".to_owned(), Config::default().policy(Policy::ZScore)),
            ("exact".to_owned(), Config::default()),
        ];
        configs.extend(args.scan_fraction.map(|share| {
            (format!("exact, scan_fraction {share}"), Config::default().scan_fraction(share))
        }));
        configs.iter().try_for_each(|(_, config)| config.validate())?;
        let plot = args.plot.as_ref().map(|path| Plot::start(path, args.force)).transpose()?;

        let mut subjects = Vec::new();
        for (name, config) in configs {
            subjects.push((
                choice.benchmark(config, args.batch)?,
                Variant { name, ..Variant::default() },
            ));
        }
        let bar = output::progress("measuring", u64::from(WARM_UP_ROUNDS) + u64::from(args.rounds));
        for round in bar.wrap_iter(0..args.rounds.saturating_add(WARM_UP_ROUNDS)) {
            for (model, variant) in &mut subjects {
                let times = measure(model.as_ref(), round % 2 == 0)?;
                let Variant { unguarded, bare_read, forward, scan, .. } = variant;
                for (list, time) in [unguarded, bare_read, forward, scan].into_iter().zip(times) {
                    list.extend((round >= WARM_UP_ROUNDS).then_some(time));
                }
            }
        }
        drop(bar);

        let mut variants = Vec::new();
        for (model, variant) in subjects {
            let (coverage, shares) = (model.coverage(), model.detection_delay()?);
            let (weight_bytes, extra_bytes) =
                (coverage.protected_bytes as u64, coverage.overhead_bytes as u64);
            variants.push(Variant {
                weight_bytes,
                scanned_bytes: weight_bytes / shares,
                extra_bytes,
                ..variant
            });
        }
        let (model, device) =
            (args.model.model.to_string_lossy().into(), args.model.device.to_string());
        Samples { model, batch: args.batch, device, variants }.show_on(out, plot)?;
        Ok(Outcome::Done)
    }

    /// The milliseconds of an unguarded forward, a bare read, a guarded forward and a scan. The
    /// read and the scan each find the caches and the threads as a forward leaves them.
    fn measure(model: &dyn Timed, unguarded_first: bool) -> Result<[f64; 4]> {
        let works = [Work::Unguarded, Work::BareRead, Work::Forward, Work::Scan];
        let mut times = [0.0; 4];
        for work in if unguarded_first { [0, 1, 2, 3] } else { [2, 3, 0, 1] } {
            let start = Instant::now();
            model.perform(works[work])?;
            times[work] = start.elapsed().as_secs_f64() * 1e3;
        }
        Ok(times)
    }
}
