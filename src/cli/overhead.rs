//! From paired timings to a table, a JSON document and a plot. `bitmend bench` and the comparison
//! with the alternatives in Python both end here.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Device;
use crate::backend::machine::{cpu_summary, cuda_summary};
use crate::campaign::interval::Estimate;
use crate::campaign::render::plot::{self, Bar};
use crate::checkpoint::output::{self as files, Overwrite};
use crate::cli::terminal::{self, Output, Table};
use crate::error::{Error, Result};
use crate::support::text::{percent, printable};

const CONFIDENCE: f64 = 0.95;

/// What a benchmark measured.
#[derive(Deserialize)]
pub struct Samples {
    pub(crate) model: String,
    pub(crate) batch: u32,
    pub(crate) device: String,
    pub(crate) variants: Vec<Variant>,
}

/// Each list has one time for each round, in milliseconds.
#[derive(Default, Deserialize)]
pub(crate) struct Variant {
    pub name: String,
    pub forward: Vec<f64>,
    /// The unguarded forward that each one is paired with.
    pub unguarded: Vec<f64>,
    /// The check alone, and a bare read of all weights, each straight after a forward.
    pub scan: Vec<f64>,
    pub bare_read: Vec<f64>,
    /// The bytes of all weights, and of those that one check reads.
    pub weight_bytes: u64,
    pub scanned_bytes: u64,
    pub extra_bytes: u64,
    /// The share of random single flips that it restores bit for bit.
    pub restores: Option<f64>,
}

#[derive(Serialize)]
struct Document<'a> {
    model: &'a str,
    batch: u32,
    device: &'a str,
    hardware: String,
    rounds: usize,
    unguarded: Percentiles,
    bare_read_ms: f64,
    bare_read_gb_per_s: f64,
    variants: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Percentiles {
    p50_ms: f64,
    p99_ms: f64,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    #[serde(flatten)]
    forward: Percentiles,
    /// The median of the pairs' ratios, less one.
    overhead: Estimate,
    /// True if that interval reaches down to zero.
    under_noise: bool,
    scan_ms: f64,
    scan_share_of_forward: f64,
    scan_gb_per_s: f64,
    scan_over_bare_read: f64,
    extra_bytes: u64,
    restores: Option<f64>,
}

fn median(samples: &[f64]) -> f64 {
    Estimate::median(samples, CONFIDENCE).value
}

fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    above.iter().zip(below).map(|(above, below)| above / below).collect()
}

impl Percentiles {
    fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        Self { p50_ms: median(samples), p99_ms: sorted[(99 * sorted.len()).div_ceil(100) - 1] }
    }
}

impl<'a> Row<'a> {
    fn of(variant: &'a Variant) -> Self {
        let Variant { forward, unguarded, scan, bare_read, .. } = variant;
        let added: Vec<_> = ratios(forward, unguarded).iter().map(|ratio| ratio - 1.0).collect();
        let overhead = Estimate::median(&added, CONFIDENCE);
        Self {
            name: &variant.name,
            forward: Percentiles::of(forward),
            overhead,
            under_noise: overhead.low <= 0.0,
            scan_ms: median(scan),
            scan_share_of_forward: median(&ratios(scan, unguarded)),
            scan_gb_per_s: variant.scanned_bytes as f64 / median(scan) / 1e6,
            scan_over_bare_read: median(&ratios(scan, bare_read)),
            extra_bytes: variant.extra_bytes,
            restores: variant.restores,
        }
    }

    fn overhead_text(&self) -> String {
        let Estimate { value, low, high } = self.overhead;
        let [value, low, high] = [value, low, high].map(|share| format!("{:+.1}%", 100.0 * share));
        let verdict = if self.under_noise { "under the noise" } else { &value };
        if self.overhead.high.is_finite() {
            format!("{verdict} ({low} to {high})")
        } else {
            "too few rounds to tell".into()
        }
    }
}

/// Starts the plot's file, so that a wrong name is refused before the long work.
pub struct Plot(files::Output);

impl Plot {
    /// The file appears when the samples are shown.
    pub fn start(path: &Path, force: bool) -> Result<Self> {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            return Err(Error::file(path, "the plot is an SVG file; end its name with .svg"));
        }
        Overwrite { force, inputs: Vec::new() }.file(path).map(Self)
    }
}

impl Samples {
    /// Prints the table, or the JSON document, and writes the plot.
    pub fn show(&self, json: bool, plot: Option<Plot>) -> Result<()> {
        self.show_on(&Output::new(json), plot)
    }

    pub(crate) fn show_on(&self, out: &Output, plot: Option<Plot>) -> Result<()> {
        let rounds = self.variants.first().map_or(0, |variant| variant.forward.len());
        let mut lists =
            self.variants.iter().flat_map(|v| [&v.forward, &v.unguarded, &v.scan, &v.bare_read]);
        if rounds == 0 || lists.any(|list| list.len() != rounds) {
            return Err(Error::Invalid("each variant needs one time of each kind a round".into()));
        }
        let all = |list: fn(&Variant) -> &[f64]| {
            Vec::from_iter(self.variants.iter().flat_map(list).copied())
        };
        let bare_read_ms = median(&all(|variant| &variant.bare_read));
        let document = Document {
            model: &self.model,
            batch: self.batch,
            device: &self.device,
            hardware: hardware(self.device.parse()?),
            rounds,
            unguarded: Percentiles::of(&all(|variant| &variant.unguarded)),
            bare_read_ms,
            bare_read_gb_per_s: self.variants[0].weight_bytes as f64 / bare_read_ms / 1e6,
            variants: self.variants.iter().map(Row::of).collect(),
        };
        out.result(&document, || document.text())?;
        let Some(Plot(mut file)) = plot else { return Ok(()) };
        file.append(document.svg()?.as_bytes())?;
        files::Output::finish(vec![file])
    }
}

impl Document<'_> {
    fn title(&self) -> String {
        format!("{}, batch {}, on {}", self.model, self.batch, self.device)
    }

    fn text(&self) -> String {
        let restores = self.variants.iter().any(|row| row.restores.is_some());
        let header =
            ["", "p50, ms", "p99, ms", "overhead (95% interval)", "scan, ms", "of forward"];
        let more = ["GB/s", "× bare read", "extra memory", if restores { "restores" } else { "" }];
        let mut table = Table::new(header.into_iter().chain(more)).right([1, 2, 4, 5, 6, 7, 8, 9]);
        let time = |ms: f64| format!("{ms:.*}", if ms < 1.0 { 3 } else { 2 });
        table.row(["unguarded".into(), time(self.unguarded.p50_ms), time(self.unguarded.p99_ms)]);
        for row in &self.variants {
            table.row([
                row.name.into(),
                time(row.forward.p50_ms),
                time(row.forward.p99_ms),
                row.overhead_text(),
                time(row.scan_ms),
                percent(row.scan_share_of_forward),
                format!("{:.1}", row.scan_gb_per_s),
                format!("{:.2}", row.scan_over_bare_read),
                terminal::bytes(row.extra_bytes).to_string(),
                row.restores.map(percent).unwrap_or_default(),
            ]);
        }
        format!(
            "{}\n{}\n\n{table}\nA bare read of the weights takes {} ms, at {:.1} GB/s. Medians of {} rounds.",
            printable(&self.title()),
            printable(&self.hardware),
            time(self.bare_read_ms),
            self.bare_read_gb_per_s,
            self.rounds
        )
    }

    fn svg(&self) -> Result<String> {
        let bars: Vec<_> = (self.variants.iter())
            .map(|row| Bar {
                name: row.name,
                length: row.scan_share_of_forward,
                mark: row.overhead,
                note: format!("{}; {}", percent(row.scan_share_of_forward), row.overhead_text()),
            })
            .collect();
        let caption =
            "Bar: the check alone, as a share of the forward. Point: the measured overhead.";
        plot::bars(&self.title(), caption, &bars)
    }
}

fn hardware(device: Device) -> String {
    let cpu = cpu_summary();
    // Only Linux on x86 tells the processor's name this way.
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let name = name.map_or(std::env::consts::ARCH, |(_, name)| name.trim());
    let host = format!("{name}, {}, threads: {}", cpu.isa, cpu.threads);
    let Device::Cuda(ordinal) = device else { return host };
    match cuda_summary().devices.get(ordinal) {
        Some(gpu) => format!("{}; host: {host}", gpu.name),
        None => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairing_finds_an_overhead_far_smaller_than_the_drift_and_none_in_noise() {
        let unguarded: Vec<f64> = (1..=20).map(|round| f64::from(100 * round)).collect();
        let variant = |factors: [f64; 2]| Variant {
            forward: unguarded.iter().zip(factors.iter().cycle()).map(|(t, f)| t * f).collect(),
            unguarded: unguarded.clone(),
            scan: vec![10.0; 20],
            bare_read: vec![8.0; 20],
            scanned_bytes: 100_000_000,
            ..Variant::default()
        };
        let (steady, noisy) = (variant([1.01, 1.03]), variant([0.97, 1.05]));
        let row = Row::of(&steady);
        assert_eq!(row.overhead_text(), "+2.0% (+1.0% to +3.0%)");
        assert_eq!(
            [row.forward.p99_ms, row.scan_gb_per_s, row.scan_over_bare_read],
            [2060.0, 10.0, 1.25]
        );
        assert_eq!(Row::of(&noisy).overhead_text(), "under the noise (-3.0% to +5.0%)");
    }
}
