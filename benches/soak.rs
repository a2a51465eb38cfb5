//! Threads serve one ResNet while another flips bits in its weights and in the guard's check
//! data, wipes runs of weights, and now and then has a cell stick. Every answer must be the clean one or an error. `scripts/soak` runs it at length, and
//! `cargo test` for a few seconds.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/resnet/real.rs"]
mod real;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use bitmend::{Config, Error, Guarded, internals};
use clap::Parser;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::Exp1;
use tch::vision::resnet::{resnet18, resnet50};
use tch::{Kind, Tensor};

use real::{Real, bytes};

/// Well within what a process may retire.
const STUCK_CELLS: usize = 50;
/// Memory is compared between the second of these parts of the run and the last.
const PARTS: usize = 5;
const SAMPLES_PER_PART: usize = 40;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Args {
    #[arg(long, default_value_t = 8)]
    seconds: u64,
    #[arg(long, default_value = "resnet18", value_parser = ["resnet18", "resnet50"])]
    model: String,
    /// The mean time between strikes, each of one to four flips [default: four forwards' time]
    #[arg(long, value_name = "MILLISECONDS")]
    interval: Option<u32>,
    /// How many call the model, which has up to four workers
    #[arg(long, default_value_t = 4)]
    threads: usize,
    /// Only flips bits in the weights, under default options
    #[arg(long)]
    plain: bool,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Gives up the check of each answer: the soak then fails
    #[arg(long)]
    without_recheck: bool,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Debug, Default)]
struct Counts {
    clean_answers: AtomicU64,
    wrong_answers: AtomicU64,
    retryable_errors: AtomicU64,
    other_errors: AtomicU64,
    weight_flips: AtomicU64,
    check_data_flips: AtomicU64,
    wipes: AtomicU64,
    stuck_cells: AtomicU64,
}

fn serve(model: &Guarded, photo: Tensor, clean: &[u8], counts: &Counts, stop: &AtomicBool) {
    // Each thread has its own setting, and the number of threads decides how sums are rounded.
    tch::set_num_threads(1);
    while !stop.load(Relaxed) {
        let count = match model.forward(&photo) {
            Ok(logits) if bytes(&logits) == clean => &counts.clean_answers,
            Ok(_) => &counts.wrong_answers,
            Err(Error::Integrity(error)) if error.retryable => &counts.retryable_errors,
            Err(_) => &counts.other_errors,
        };
        count.fetch_add(1, Relaxed);
    }
}

/// Flips one bit, uniform over the ranges, with no regard for whoever is reading it.
fn flip(ranges: &[Range<usize>], rng: &mut ChaCha8Rng) {
    let offset = rng.random_range(0..ranges.iter().map(Range::len).sum::<usize>());
    flip_at(ranges, offset, rng.random_range(0..8));
}

fn flip_top_exponent_bit(weights: &[Range<usize>], rng: &mut ChaCha8Rng) {
    flip_at(weights, rng.random_range(0..weights.iter().map(Range::len).sum::<usize>()) | 3, 6);
}

fn flip_at(ranges: &[Range<usize>], mut offset: usize, bit: u8) {
    for range in ranges {
        if offset < range.len() {
            let byte = std::ptr::with_exposed_provenance_mut(range.start + offset);
            // SAFETY: the byte is in the weights or the check data, which outlive the threads.
            unsafe { AtomicU8::from_ptr(byte) }.fetch_xor(1 << bit, Relaxed);
            return;
        }
        offset -= range.len();
    }
}

/// Zeroes from 4 KiB to 1 MiB of the largest tensor.
fn wipe(largest: &Range<usize>, rng: &mut ChaCha8Rng) {
    let len = 4096 << rng.random_range(0..=8);
    let start = rng.random_range(largest.start..largest.end - len);
    // SAFETY: as in `flip`.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(0, len) };
}

/// Holds one bit of a weight wrong, until the guard retires that memory. The bit is tied to its
/// address, so the count of retirements stands in for the page having changed.
fn stick(
    model: &Guarded,
    largest: &Range<usize>,
    kept: &[u8],
    rng: &mut ChaCha8Rng,
    stop: &AtomicBool,
) {
    let offset = rng.random_range(1 << 16..largest.len() - (1 << 16)) | 3;
    // SAFETY: as in `flip`.
    let byte = unsafe {
        AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(largest.start + offset))
    };
    let (retired, is_over) = (model.stats().retired, AtomicBool::new(false));
    scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                byte.store(kept[offset] ^ 0x40, Relaxed);
                sleep(Duration::from_micros(200));
            }
        });
        while model.stats().retired == retired && !stop.load(Relaxed) {
            sleep(Duration::from_millis(1));
        }
        is_over.store(true, Relaxed);
    });
}

/// The process's anonymous memory in MB, where the system tells.
fn resident() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0 / 1e6)
}

fn main() {
    let args = Args::parse();
    tch::set_num_threads(1);
    let config =
        if args.without_recheck { Config::default().recheck(false) } else { Config::default() };
    let config =
        if args.plain { config } else { config.scrub_rate(50e6).backup(true).retire(true) };
    let real = Real::load(&args.model, Kind::Float, config);
    let model = &real.model;
    for _ in 1..args.threads.min(4) {
        match &*args.model {
            "resnet18" => model.add_worker(|path| resnet18(path, 1000)),
            _ => model.add_worker(|path| resnet50(path, 1000)),
        }
        .unwrap();
    }
    real.assert_clean_forward("before the soak");
    let began = Instant::now();
    let clean = bytes(&model.forward(&real.photo).unwrap());
    let interval = args.interval.map_or(4 * began.elapsed(), |ms| Duration::from_millis(ms.into()));
    let start = |weight: &real::Weight| weight.tensor.data_ptr().expose_provenance();
    let weights: Vec<_> = real.weights.iter().map(|w| start(w)..start(w) + w.kept.len()).collect();
    let check_data = [internals::addresses(&internals::check_data(model)[0])];
    let (largest, weight) =
        weights.iter().zip(&real.weights).max_by_key(|(at, _)| at.len()).unwrap();
    let kept = &weight.kept;

    let (counts, stop, mut memory) = (&Counts::default(), &AtomicBool::new(false), Vec::new());
    scope(|scope| {
        for photo in (0..args.threads).map(|_| real.photo.copy()) {
            scope.spawn(|| serve(model, photo, &clean, counts, stop));
        }
        scope.spawn(|| {
            let rng = &mut ChaCha8Rng::seed_from_u64(args.seed);
            for strike in (0..).take_while(|_| !stop.load(Relaxed)) {
                if args.plain {
                    flip_top_exponent_bit(&weights, rng);
                    counts.weight_flips.fetch_add(1, Relaxed);
                    sleep(interval.mul_f64(rng.sample(Exp1)));
                    continue;
                } else if strike % 10 == 1 {
                    wipe(largest, rng);
                    counts.wipes.fetch_add(1, Relaxed);
                } else if strike % 100 == 2 && strike < 100 * STUCK_CELLS {
                    stick(model, largest, kept, rng, stop);
                    counts.stuck_cells.fetch_add(1, Relaxed);
                }
                // The check data is a hundredth of the bytes, so it gets more than its share.
                let (ranges, count) = match rng.random_ratio(1, 3) {
                    true => (&check_data[..], &counts.check_data_flips),
                    false => (&weights[..], &counts.weight_flips),
                };
                for _ in 0..rng.random_range(1..=4) {
                    flip(ranges, rng);
                    count.fetch_add(1, Relaxed);
                }
                sleep(interval.mul_f64(rng.sample(Exp1)));
            }
        });
        for _ in 0..PARTS * SAMPLES_PER_PART {
            sleep(Duration::from_secs(args.seconds) / (PARTS * SAMPLES_PER_PART) as u32);
            memory.extend(resident());
        }
        // On a machine too busy to have shown anything yet, it goes on a while longer.
        let shown =
            || counts.clean_answers.load(Relaxed) > 0 && (args.plain || model.stats().retired > 0);
        (0..300).take_while(|_| !shown()).for_each(|_| sleep(Duration::from_secs(1)));
        stop.store(true, Relaxed);
    });

    model.scan(true).unwrap();
    let stats = model.stats();
    let median = |part: &mut [f64]| *part.select_nth_unstable_by(part.len() / 2, f64::total_cmp).1;
    let memory: Vec<f64> = memory.chunks_mut(SAMPLES_PER_PART).map(median).collect();
    println!("{counts:#?}\n{stats:#?}\nmedian memory in each part of the run, MB: {memory:.1?}");

    assert_eq!([&counts.wrong_answers, &counts.other_errors].map(|c| c.load(Relaxed)), [0, 0]);
    assert!(
        counts.clean_answers.load(Relaxed) > 0 && (args.plain || stats.retired > 0),
        "nothing was shown"
    );
    real.assert_clean_forward("after the soak");
    assert!(model.scan(false).unwrap().clean, "the check data is damaged");
    if args.seconds >= 60 && memory.len() == PARTS {
        assert!(memory[PARTS - 1] <= 1.05 * memory[1], "memory grew");
    } else {
        println!("SKIPPED the test of memory: it needs a minute, and Linux");
    }
}
