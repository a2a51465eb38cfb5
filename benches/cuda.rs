//! The CUDA back end on tensors of ResNet-50's sizes, as one JSON document on stdout.
//!
//!     cargo bench --features torch --bench cuda
//!
//! On the driver's test double it goes through the same steps with a small model, and prints no
//! figure.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/backends/cuda/rig.rs"]
mod rig;
#[path = "../tests/tools/mod.rs"]
mod tools;

use std::ptr::with_exposed_provenance_mut;
use std::time::Instant;

use bitmend::{Config, DType, Device, Error, Guard, Guarded, Policy, Region, internals};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tch::nn::{ModuleT, VarStore};
use tch::vision::resnet::resnet50;

use rig::{Allocation, Gpu, Lane};

const DEVICE: Device = Device::Cuda(0);

/// Random f32 tensors in one allocation, aligned as torch aligns them.
struct Weights {
    regions: Vec<Region>,
    kept: Vec<u8>,
    memory: Allocation,
}

impl Weights {
    fn new(gpu: Gpu, counts: &[usize]) -> Self {
        let padded = |count: &usize| (4 * count).next_multiple_of(512);
        let memory = gpu.allocate(counts.iter().map(padded).sum());
        let (mut regions, mut kept) = (Vec::new(), Vec::new());
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for count in counts {
            let address = with_exposed_provenance_mut(memory.address + kept.len());
            let name = format!("t{}", regions.len());
            regions.push(Region::new(name, address, *count, DType::F32).on(DEVICE));
            let values = (0..padded(count) / 4).map(|_| rng.random_range(-0.05..0.05f32));
            kept.extend(values.flat_map(f32::to_le_bytes));
        }
        // SAFETY: the allocation is that long.
        unsafe { internals::write(DEVICE, memory.address, &kept) }.unwrap();
        Self { regions, kept, memory }
    }

    fn guard(&self, policy: Policy) -> Guard {
        // SAFETY: each guard here is dropped before its weights.
        unsafe { Guard::new(self.regions.clone(), Config::default().policy(policy)) }.unwrap()
    }

    /// The seconds from `begin` until a fault is repaired, as the host sees them.
    fn repair(&self, guard: &Guard, lane: Lane, fault: &str, seed: u64) -> f64 {
        let addresses = self.memory.address..self.memory.address + self.kept.len();
        // SAFETY: the regions lie in the allocation.
        unsafe { bitmend::inject(&self.regions, &fault.parse().unwrap(), seed) }.unwrap();
        let seconds = timed(|| match guard.finish(guard.begin(&[lane.stream()]).unwrap()) {
            Err(Error::Integrity(error)) => assert!(error.retryable, "{error}"),
            report => assert!(report.unwrap().repaired > 0),
        });
        // SAFETY: as above.
        assert!(unsafe { internals::read(DEVICE, addresses) }.unwrap() == self.kept, "{fault}");
        seconds
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    let _kept_until_the_clock_is_read = work();
    start.elapsed().as_secs_f64()
}

fn median(times: impl Iterator<Item = f64>) -> f64 {
    let mut times: Vec<f64> = times.collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn at_most(measured: f64, target: f64) -> Value {
    json!({ "measured": measured, "target": target, "ratio": measured / target, "met": measured <= target })
}

/// The kernels and the protocol, with no tensor library.
fn kernels(counts: &[usize], rounds: usize, flush_bytes: usize) -> Value {
    let gpu = Gpu::open(0);
    let (lane, weights) = (gpu.stream(), Weights::new(gpu, counts));
    let bytes = 4.0 * counts.iter().sum::<usize>() as f64;

    let other = Weights::new(gpu, &[flush_bytes / 4]);
    let (flusher, spare) = (other.guard(Policy::ZScore), gpu.allocate(flush_bytes));
    // Reading other memory empties the cache and leaves it nothing to write back. It also keeps the
    // device busy while the host queues what is to be timed.
    let cold = |work: &mut dyn FnMut()| {
        (0..2).for_each(|_| internals::enqueue_pass(&flusher, lane.stream(), true).unwrap());
        lane.time(work)
    };
    let copy = || lane.copy(spare.address, other.memory.address, flush_bytes);
    let copy = median((0..rounds).map(|_| cold(&mut || (0..8).for_each(|_| copy())) / 8.0));
    let bandwidth = 2.0 * flush_bytes as f64 / copy;

    let mut figures = json!({ "bytes": bytes, "copy_gb_per_s": bandwidth / 1e9 });
    for policy in [Policy::Exact, Policy::ZScore] {
        let seal = median((0..rounds.min(7)).map(|_| timed(|| weights.guard(policy))));
        let guard = weights.guard(policy);
        let queued = median((0..rounds).map(|_| {
            let mut pending = None;
            let seconds = cold(&mut || pending = Some(guard.begin(&[lane.stream()]).unwrap()));
            assert!(guard.finish(pending.unwrap()).unwrap().clean);
            seconds
        }));
        let [bare, scan] = [true, false].map(|bare| {
            let pass = &mut || internals::enqueue_pass(&guard, lane.stream(), bare).unwrap();
            median((0..rounds).map(|_| cold(pass)))
        });
        assert!(guard.scan(true).unwrap().clean);
        figures[policy.to_string()] = json!({
            "bare_read_us": bare * 1e6,
            "scan_kernel_us": scan * 1e6,
            "scan_and_repair_us": queued * 1e6,
            "share_of_copy_bandwidth": bytes / scan / bandwidth,
            "scan_us_against_80_percent": at_most(scan * 1e6, bytes / (0.8 * bandwidth) * 1e6),
            "seal_ms": at_most(seal * 1e3, 100.0),
        });
    }
    let guard = weights.guard(Policy::Exact);
    for fault in ["flips=1", "ber=1e-5", "wipe=65536"] {
        let seconds =
            median((0..rounds.min(3)).map(|i| weights.repair(&guard, lane, fault, i as u64)));
        figures["repair_ms"][fault] = json!(seconds * 1e3);
    }
    figures
}

/// What `Guarded` adds to ResNet-50's forward. Plain and guarded take turns.
fn forwards(config: Config, device: tch::Device, batch: i64, rounds: usize) -> Value {
    let build = || {
        let store = VarStore::new(device);
        (resnet50(&store.root(), 1000), store)
    };
    let ((plain, _store), (net, store)) = (build(), build());
    let guarded = Guarded::new(net, store, config).unwrap();
    let images = tch::Tensor::randn([batch, 3, 224, 224], (tch::Kind::Float, device));
    // Reading one logit waits for the device.
    let run = |forward: &dyn Fn() -> tch::Tensor| timed(|| forward().double_value(&[0, 0]));
    let round = |_| {
        let plain = run(&|| tch::no_grad(|| plain.forward_t(&images, false)));
        [plain, run(&|| guarded.forward(&images).unwrap())]
    };
    let warm_up = rounds / 10;
    let times: Vec<_> = (0..warm_up + rounds).map(round).skip(warm_up).collect();
    let [plain, guarded] = [0, 1].map(|i| median(times.iter().map(|round| round[i])));
    json!({
        "plain_ms": plain * 1e3,
        "guarded_ms": guarded * 1e3,
        "added_percent": at_most(100.0 * (guarded / plain - 1.0), 3.0),
    })
}

fn main() {
    // The linker drops libtorch's CUDA half, and libtorch remembers its first look for it.
    #[cfg(unix)]
    // SAFETY: the library is part of the libtorch that is already running.
    unsafe {
        libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL)
    };
    let summary = internals::cuda_summary();
    let Some(device) = summary.devices.first() else {
        return tools::skip(&summary.problem.unwrap_or("there is no CUDA device".into()));
    };
    let figures = if device.emulated {
        kernels(&[30_000, 64, 20_000], 1, 1 << 16);
        forwards(Config::default(), tch::Device::Cpu, 1, 1);
        Value::Null
    } else {
        let store = VarStore::new(tch::Device::Cpu);
        let _net = resnet50(&store.root(), 1000);
        let mut tensors: Vec<_> = store.variables().into_iter().collect();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        let counts: Vec<usize> = tensors.iter().map(|(_, tensor)| tensor.numel()).collect();
        let mut figures = kernels(&counts, 51, 256 << 20);
        // Should the forwards fail, these are not lost.
        eprintln!("{figures}");
        let one_scan = Config::default().recheck(false);
        for (name, config) in [("default", Config::default()), ("recheck=false", one_scan)] {
            figures["tch_forward_batch_8"][name] = forwards(config, tch::Device::Cuda(0), 8, 300);
        }
        figures
    };
    let document =
        json!({ "device": device.name, "emulated": device.emulated, "figures": figures });
    println!("{document:#}");
}
