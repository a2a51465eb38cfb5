//! Whether a clean scan's time per byte depends on the dtype, the size or the number of tensors.
//! It needs 8 GB of memory. With `small` it measures only the fixed costs, on models in the cache.
//!
//!     cargo bench --bench scaling [-- small]

use std::time::Instant;

use bitmend::{Config, DType, Guard, Policy, Region, internals};

const MB: usize = 1_000_000;

struct Case {
    name: String,
    guard: Guard,
    bytes: usize,
    _memory: Vec<Vec<u32>>,
}

/// Tensors of one size, each allocated by itself as a tensor library would.
fn case(policy: Policy, dtype: DType, bytes: usize, tensors: usize) -> Case {
    let words = bytes / tensors / 4;
    // These bits are small, finite values in each of the float types.
    let word = |i: usize| (i as u32).wrapping_mul(0x9e37_79b9) & 0x81ff_81ff | 0x3c00_3c00;
    let mut memory: Vec<Vec<u32>> = (0..tensors).map(|_| (0..words).map(word).collect()).collect();
    let region = |(number, words): (usize, &mut Vec<u32>)| {
        let count = 4 * words.len() / dtype.size();
        Region::new(format!("t{number}"), words.as_mut_ptr().cast(), count, dtype)
    };
    let regions = memory.iter_mut().enumerate().map(region).collect();
    // SAFETY: the case keeps the memory, and nothing else touches it.
    let guard = unsafe { Guard::new(regions, Config::default().policy(policy)) }.unwrap();
    let name = format!("{policy}, {dtype}, {} MB, {tensors} tensors", bytes / MB);
    Case { name, guard, bytes: 4 * words * tensors, _memory: memory }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The processor time of all the process's threads, where the system tells it.
fn processor_seconds(work: impl FnOnce()) -> f64 {
    #[cfg(unix)]
    {
        let now = || {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: it writes only to `time`.
            unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
            time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
        };
        let start = now();
        work();
        now() - start
    }
    #[cfg(not(unix))]
    seconds(work)
}

fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<f64> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Models that stay in the cache, where the digest and the fixed costs show. Each forward is empty.
fn small_models(rounds: usize) {
    const CALLS: usize = 50;
    let each =
        |work: &dyn Fn()| processor_seconds(|| (0..CALLS).for_each(|_| work())) / CALLS as f64;
    println!("{:42}{:>12}{:>12}{:>14}", "processor time", "forward, µs", "read, µs", "/ bare read");
    // Tensors of two whole tiles, tensors that end inside a tile, and many small ones.
    for (bytes, tensors) in [(2 << 20, 64), (2 * MB, 64), (2 * MB, 1000)] {
        let Case { guard, .. } = &case(Policy::Exact, DType::F32, bytes, tensors);
        let forward = || assert!(guard.finish(guard.begin(&[]).unwrap()).unwrap().clean);
        let round = |_| (each(&forward), each(&|| _ = internals::bare_read(guard)));
        let rounds: Vec<_> = (0..rounds).map(round).collect();
        let name = format!("2 MB, {tensors} tensors of {} bytes", bytes / tensors);
        let forward = median(rounds.iter().map(|(forward, _)| forward * 1e6));
        let read = median(rounds.iter().map(|(_, read)| read * 1e6));
        let ratio = median(rounds.iter().map(|(forward, read)| forward / read));
        println!("{name:42}{forward:12.1}{read:12.1}{ratio:14.2}");
    }
}

fn main() {
    use {DType::*, Policy::*};
    // `cargo test` makes one small pass, to check it; only `cargo bench` passes this flag.
    let (shrink, rounds) =
        if std::env::args().any(|arg| arg == "--bench") { (1, 21) } else { (100, 1) };
    let cpu = internals::cpu_summary();
    println!("{}, {}; medians", cpu.isa, cpu.threads);
    small_models(rounds);
    if std::env::args().any(|arg| arg == "small") {
        return;
    }
    let cases = [
        (Exact, F32, 100, 100),
        (Exact, F16, 100, 100),
        (Exact, BF16, 100, 100),
        (Exact, F32, 100, 1000),
        (Exact, F32, 100, 10_000),
        (Exact, BF16, 1000, 100),
        (Exact, BF16, 4000, 100),
        (ZScore, F32, 100, 100),
        (ZScore, F16, 100, 100),
        (ZScore, BF16, 100, 100),
    ]
    .map(|(policy, dtype, size, tensors)| case(policy, dtype, size * MB / shrink, tensors));

    // The cases take turns, and so each pushes the others out of the caches.
    let round = |_| {
        let scan = |case: &Case| seconds(|| assert!(case.guard.scan(true).unwrap().clean));
        let read = |case: &Case| seconds(|| _ = internals::bare_read(&case.guard));
        (cases.each_ref().map(scan), cases.each_ref().map(read))
    };
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    println!("{:42}{:>8}{:>24}{:>14}", "", "GB/s", "time a byte / first's", "/ bare read");
    for (i, Case { name, bytes, .. }) in cases.iter().enumerate() {
        let rate = median(rounds.iter().map(|(scan, _)| *bytes as f64 / scan[i] / 1e9));
        let size = *bytes as f64 / cases[0].bytes as f64;
        let over_first = median(rounds.iter().map(|(scan, _)| scan[i] / scan[0] / size));
        let over_read = median(rounds.iter().map(|(scan, read)| scan[i] / read[i]));
        println!("{name:42}{rate:8.1}{over_first:24.2}{over_read:14.2}");
    }
}
