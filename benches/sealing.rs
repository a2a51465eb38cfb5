//! What a clean scan costs in bare reads, and what sealing a model in memory and reporting it ruined
//! cost in clean scans. All is processor time, summed over the threads. It runs on Unix.
//!
//!     scripts/bench-checkpoints memory
//!     cargo bench --bench sealing -- model.safetensors

use std::ffi::OsString;

use bitmend::{Config, DType, Error, Guard, Region, internals};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::{Dtype, SafeTensors};

const ROUNDS: usize = 11;
/// A scan is short, so each round takes the mean of this many.
const SCANS: usize = 10;
const SMALL_TENSORS: usize = 10_000;

type Tensor = (String, Dtype, Vec<u8>);

fn processor_seconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call only writes `time`.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (start, result) = (now(), work());
    (now() - start, result)
}

/// The seconds of a bare read, a clean scan, sealing, and the scan that finds all weights lost.
fn round(mut tensors: Vec<Tensor>, rng: &mut ChaCha8Rng) -> [f64; 4] {
    let region = |(name, dtype, bytes): &mut Tensor| {
        let dtype = match dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            _ => DType::U8,
        };
        Region::new(&**name, bytes.as_mut_ptr(), bytes.len() / dtype.size(), dtype)
    };
    let regions = tensors.iter_mut().map(region).collect();
    // SAFETY: the tensors outlive the guard, and are not borrowed while it scans.
    let (seal, guard) = processor_seconds(|| unsafe { Guard::new(regions, Config::default()) });
    let guard = guard.unwrap();
    let (mut read, mut scan) = (0.0, 0.0);
    for _ in 0..SCANS {
        read += processor_seconds(|| internals::bare_read(&guard)).0;
        scan += processor_seconds(|| assert!(guard.scan(true).unwrap().clean)).0;
    }
    tensors.iter_mut().for_each(|(.., bytes)| rng.fill_bytes(bytes));
    let (ruined, result) = processor_seconds(|| guard.scan(true));
    assert!(matches!(result, Err(Error::Integrity(_))));
    [read / SCANS as f64, scan / SCANS as f64, seal, ruined]
}

/// The bytes of the tensors that have the largest one's type, cut into many equal ones.
fn cut_small(tensors: &[Tensor]) -> Vec<Tensor> {
    let dtype = tensors.iter().max_by_key(|t| t.2.len()).expect("the file has a tensor").1;
    let bytes: Vec<u8> =
        tensors.iter().filter(|t| t.1 == dtype).flat_map(|t| &t.2).copied().collect();
    let pieces = bytes.chunks_exact(bytes.len() / SMALL_TENSORS / 8 * 8).take(SMALL_TENSORS);
    pieces.zip(0..).map(|(piece, number)| (format!("t{number}"), dtype, piece.to_vec())).collect()
}

/// The name of each case after the bare read, its unit, the case that is that unit, and its target.
const CASES: [(&str, &str, usize, f64); 3] = [
    ("clean scan", "bare reads", 0, 1.1),
    ("sealing", "clean scans", 1, 30.0),
    ("reporting all weights lost", "clean scans", 1, 40.0),
];

/// Prints the first `cases` of [`CASES`].
fn measure(tensors: &[Tensor], cases: usize) {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let rounds: Vec<_> = (0..ROUNDS).map(|_| round(tensors.to_vec(), &mut rng)).collect();
    let median = |value: &dyn Fn(&[f64; 4]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    println!("{} tensors:", tensors.len());
    for (&(name, unit, base, target), case) in CASES[..cases].iter().zip(1..) {
        let (time, ratio) = (median(&|r| 1e3 * r[case]), median(&|r| r[case] / r[base]));
        let verdict = if ratio <= target { "met" } else { "MISSED" };
        println!("  {name:28}{time:8.1} ms{ratio:8.2} {unit:12} target {target}: {verdict}");
    }
}

fn main() {
    let is_path = |argument: &OsString| !argument.as_encoded_bytes().starts_with(b"--");
    let Some(path) = std::env::args_os().skip(1).find(is_path) else {
        return println!("SKIPPED: this benchmark needs the path of a safetensors file");
    };
    let bytes = std::fs::read(path).unwrap();
    let mut tensors: Vec<Tensor> =
        (SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter())
            .map(|(name, view)| (name, view.dtype(), view.data().to_vec()))
            .collect();
    // The library gives them in a new order on each run.
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let cpu = internals::cpu_summary();
    println!("{}, {}; medians of processor time", cpu.isa, cpu.threads);
    measure(&tensors, CASES.len());
    measure(&cut_small(&tensors), 1);
}
