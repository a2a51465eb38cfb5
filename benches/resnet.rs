//! The guard's cost on the real ResNet-50, ending with the ratio of each figure to its target.
//!
//!     cargo bench --features torch --bench resnet

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/resnet/real.rs"]
mod real;

use std::cell::Cell;
use std::time::{Duration, Instant};

use bitmend::{Config, Policy, internals};
use criterion::{Criterion, SamplingMode};

use real::Real;

fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

/// Leaves the caches and torch's threads as a scan finds them in service.
fn forward(real: &Real) -> Duration {
    timed(|| real.model.forward(&real.photo).unwrap()).0
}

fn bare_read(real: &Real) -> Duration {
    let read = || internals::bare_read(&real.model);
    let expected = read();
    forward(real);
    let (time, sum) = timed(read);
    assert_eq!(sum, expected);
    time
}

/// The whole of what `Guarded` adds to a forward, the check of addresses included.
fn clean_scan(real: &Real) -> Duration {
    forward(real);
    let (time, report) = timed(|| real.model.scan(true).unwrap());
    assert!(report.clean);
    time
}

fn repair(real: &Real, fault: &str, seed: u64) -> Duration {
    forward(real);
    let injection = real.model.inject(&fault.parse().unwrap(), seed).unwrap();
    let (time, report) = timed(|| real.model.scan(true).unwrap());
    assert_eq!(report.repaired, injection.changes().len() as u64);
    real.assert_intact(fault);
    time
}

fn seal(real: &Real) -> Duration {
    let (time, ()) = timed(|| real.model.reseal().unwrap());
    assert!(real.model.scan(false).unwrap().clean);
    time
}

type Case<'a> = (&'a str, &'a dyn Fn() -> Duration);

/// The median of each case, in milliseconds. They take turns, so that drift hits all alike.
fn medians<const N: usize>(cases: [Case; N], rounds: usize) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| cases.map(|(_, case)| case())).collect();
    std::array::from_fn(|case| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[case]).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e3
    })
}

fn main() {
    let exact = &Real::resnet50(Config::default());
    let zscore = &Real::resnet50(Config::default().policy(Policy::ZScore));
    let seeds = Cell::new(0);
    let seed = || seeds.replace(seeds.get() + 1);
    let quick: [Case; 6] = [
        ("guarded forward", &|| forward(exact)),
        ("bare read, exact", &|| bare_read(exact)),
        ("clean scan, exact", &|| clean_scan(exact)),
        ("bare read, zscore", &|| bare_read(zscore)),
        ("clean scan, zscore", &|| clean_scan(zscore)),
        ("repair one flip", &|| repair(exact, "flips=1", seed())),
    ];
    let slow: [Case; 3] = [
        ("seal", &|| seal(exact)),
        ("repair BER 1e-5", &|| repair(exact, "ber=1e-5", seed())),
        ("repair a 64 KiB wipe", &|| repair(exact, "wipe=65536", seed())),
    ];

    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(4))
        .configure_from_args();
    let mut group = criterion.benchmark_group("resnet50");
    group.sampling_mode(SamplingMode::Flat);
    for (name, case) in quick.into_iter().chain(slow) {
        group.bench_function(name, |b| b.iter_custom(|count| (0..count).map(|_| case()).sum()));
    }
    group.finish();
    criterion.final_summary();
    // `cargo test` runs each case once, to check it; only `cargo bench` passes this flag.
    if !std::env::args().any(|arg| arg == "--bench") {
        return;
    }

    let [forward, read, scan, zscore_read, zscore_scan, one_flip] = medians(quick, 31);
    let [seal, ber, wipe] = medians(slow, 7);
    let cpu = internals::cpu_summary();
    // The repairs above are watched for a while, and meanwhile no scan is reused.
    let fresh = &Real::resnet50(Config::default());
    (0..50).for_each(|_| _ = self::forward(fresh));
    println!("{}, {}; medians", cpu.isa, cpu.threads);
    println!("guarded forward {forward:.1} ms, bare read {read:.2} ms, 64 KiB wipe {wipe:.1} ms");
    println!("clean scan {scan:.2} ms under exact, {zscore_scan:.2} ms under zscore\n");
    println!("{:32}{:>10}{:>10}{:>8}", "", "measured", "target", "ratio");
    for (name, measured, target) in [
        ("scans a forward, back to back", fresh.model.stats().scans as f64 / 50.0, 1.1),
        ("clean scan / bare read, exact", scan / read, 1.10),
        ("clean scan / bare read, zscore", zscore_scan / zscore_read, 1.25),
        ("sealing, ms", seal, 1000.0),
        ("one flip adds, ms", one_flip - scan, 1.0),
        ("BER 1e-5, ms", ber, 2000.0),
    ] {
        let verdict = if measured <= target { "met" } else { "MISSED" };
        println!("{name:32}{measured:10.2}{target:10.2}{:8.2}  {verdict}", measured / target);
    }
}
