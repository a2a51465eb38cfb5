//! Targets to run on, and models in their memory with a kept copy to compare with.

use std::io::Write;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use bitmend::internals::{self, Engine, Isa};
use bitmend::{
    Config, DType, Device, Error, Guard, Injection, IntegrityError, Region, Result, Stream,
};
use half::{bf16, f16};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::cuda::{self, rig::Gpu};

pub const TILE: usize = 16 * 1024;
pub const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Target {
    pub device: Device,
    pub engine: Engine,
}

impl Target {
    /// What to hand to `Guard::begin`.
    pub fn streams(self) -> Vec<Stream> {
        match self.device {
            // SAFETY: 0 is the default stream.
            Device::Cuda(ordinal) => vec![unsafe { Stream::cuda(ordinal, 0) }],
            _ => Vec::new(),
        }
    }
}

pub const REFERENCE: Target = Target { device: Device::Cpu, engine: Engine::Reference };

/// Every target that this machine has, the reference first. Those it lacks are named once.
pub fn targets() -> impl Iterator<Item = Target> {
    static TARGETS: OnceLock<Vec<Target>> = OnceLock::new();
    let all = TARGETS.get_or_init(|| {
        if cuda::is_the_only_target() {
            return Vec::from_iter(cuda::target());
        }
        let mut targets = vec![REFERENCE];
        for isa in Isa::ALL {
            let verdict = if isa.is_available() { "runs" } else { "is SKIPPED: this CPU lacks it" };
            // Written directly, since the test harness hides what passing tests print.
            std::io::stderr().write_all(format!("back end {isa} {verdict}\n").as_bytes()).unwrap();
            targets.extend(
                isa.is_available().then_some(Target { engine: Engine::Cpu(isa), ..REFERENCE }),
            );
        }
        targets.extend(cuda::target());
        targets
    });
    all.iter().copied().inspect(|target| println!("on {target:?}"))
}

/// One target for each way to repair, for tests that are too large for the reference's arithmetic.
pub fn tuned_targets() -> impl Iterator<Item = Target> {
    targets()
        .filter(|target| target.device != Device::Cpu || target.engine == Engine::Cpu(Isa::best()))
}

/// Bytes on a device that the test may read and overwrite.
pub struct Memory {
    device: Device,
    addresses: Range<usize>,
    _owner: Option<Box<dyn Send + Sync>>,
}

impl Memory {
    pub fn new(target: Target, bytes: &[u8]) -> Self {
        let (start, owner): (_, Box<dyn Send + Sync>) = if let Device::Cuda(ordinal) = target.device
        {
            let allocation = Gpu::open(ordinal).allocate(bytes.len());
            (allocation.address, Box::new(allocation))
        } else {
            let words: Vec<AtomicU64> =
                (0..bytes.len().div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
            (words.as_ptr().expose_provenance(), Box::new(words))
        };
        let memory = Self {
            device: target.device,
            addresses: start..start + bytes.len(),
            _owner: Some(owner),
        };
        memory.write(0, bytes);
        memory
    }

    /// The check data of a guard, which must outlive the result.
    pub fn check_data(target: Target, guard: &Guard) -> Self {
        Self::borrowed(target, internals::addresses(&internals::check_data(guard)[0]))
    }

    /// Memory of a guard, which must outlive the result.
    pub fn borrowed(target: Target, addresses: Range<usize>) -> Self {
        Self { device: target.device, addresses, _owner: None }
    }

    pub fn start(&self) -> usize {
        self.addresses.start
    }

    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: the memory is this value's own, or a live guard's.
        unsafe { internals::read(self.device, self.addresses.clone()) }.unwrap()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len());
        // SAFETY: as for `read`, and the bytes fit.
        unsafe { internals::write(self.device, self.addresses.start + offset, bytes) }.unwrap();
    }

    /// XORs `mask` into the bytes at `offset`.
    pub fn xor(&self, offset: usize, mask: &[u8]) {
        assert!(offset + mask.len() <= self.len());
        let start = self.addresses.start + offset;
        // SAFETY: as for `write`.
        let found = unsafe { internals::read(self.device, start..start + mask.len()) }.unwrap();
        self.write(
            offset,
            &found.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect::<Vec<_>>(),
        );
    }

    pub fn flip(&self, bit: usize) {
        self.xor(bit / 8, &[1 << (bit % 8)]);
    }

    pub fn region(
        &self,
        name: &str,
        offset: usize,
        axes: &[(usize, usize)],
        dtype: DType,
    ) -> Region {
        let address = with_exposed_provenance_mut(self.addresses.start + offset);
        let region = Region::strided(name, address, axes.iter().copied(), dtype).on(self.device);
        assert!(internals::addresses(&region).end <= self.addresses.end);
        region
    }
}

/// The contents of a tensor, and how many bytes that nobody guards lie before it.
#[derive(Clone)]
pub struct Tensor {
    pub dtype: DType,
    pub bytes: Vec<u8>,
    pub gap: usize,
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes of {} after a gap of {}", self.bytes.len(), self.dtype, self.gap)
    }
}

impl Tensor {
    pub fn of(dtype: DType, values: impl IntoIterator<Item = f64>) -> Self {
        Self {
            dtype,
            bytes: values.into_iter().flat_map(|value| encode(dtype, value)).collect(),
            gap: 0,
        }
    }

    /// Weights as training leaves them; for integers, any bits.
    pub fn weights(dtype: DType, count: usize, seed: u64) -> Self {
        let mut rng = rng(seed);
        if FLOATS.contains(&dtype) {
            Self::of(dtype, (0..count).map(|_| 0.02 * rng.sample::<f64, _>(StandardNormal)))
        } else {
            Self::noise(dtype, count, seed)
        }
    }

    /// Any bits at all: NaN, Inf and subnormals too.
    pub fn noise(dtype: DType, count: usize, seed: u64) -> Self {
        Self { dtype, bytes: noise(count * dtype.size(), seed), gap: 0 }
    }
}

pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng(seed).fill(&mut bytes[..]);
    bytes
}

pub fn encode(dtype: DType, value: f64) -> Vec<u8> {
    match dtype {
        DType::F16 => f16::from_f64(value).to_le_bytes().into(),
        DType::BF16 => bf16::from_f64(value).to_le_bytes().into(),
        DType::F32 => (value as f32).to_le_bytes().into(),
        DType::F64 => value.to_le_bytes().into(),
        other => panic!("{other} is no float"),
    }
}

/// Tensors named `t0`, `t1`… one after the other in one block of a target's memory.
pub struct Model {
    pub target: Target,
    pub memory: Memory,
    pub regions: Vec<Region>,
    /// Each tensor's bytes in the block.
    pub places: Vec<Range<usize>>,
    /// The whole block as it was made, gaps included.
    pub kept: Vec<u8>,
}

impl Model {
    pub fn new(target: Target, tensors: &[Tensor]) -> Self {
        let (mut kept, mut places) = (Vec::new(), Vec::new());
        for tensor in tensors {
            kept.resize(kept.len() + tensor.gap, 0xa5);
            places.push(kept.len()..kept.len() + tensor.bytes.len());
            kept.extend(&tensor.bytes);
        }
        let memory = Memory::new(target, &kept);
        let regions = (tensors.iter().zip(&places).zip(0..))
            .map(|((tensor, place), n)| {
                memory.region(
                    &format!("t{n}"),
                    place.start,
                    &[(place.len() / tensor.dtype.size(), 1)],
                    tensor.dtype,
                )
            })
            .collect();
        Self { target, memory, regions, places, kept }
    }

    pub fn f32(target: Target, counts: &[usize]) -> Self {
        let tensors: Vec<_> = counts
            .iter()
            .zip(0..)
            .map(|(&count, seed)| Tensor::weights(DType::F32, count, seed))
            .collect();
        Self::new(target, &tensors)
    }

    /// A guard with fixed keys, which must not outlive the model.
    pub fn try_guard(&self, config: Config) -> Result<Guard> {
        let config = internals::with_seed(internals::with_engine(config, self.target.engine), 42);
        // SAFETY: the regions lie in the model's memory, which is only reached through addresses.
        unsafe { Guard::new(self.regions.clone(), config) }
    }

    pub fn guard(&self, config: Config) -> Guard {
        self.try_guard(config).unwrap()
    }

    pub fn inject(&self, fault: &str, seed: u64) -> Result<Injection> {
        // SAFETY: as for `try_guard`.
        unsafe { bitmend::inject(&self.regions, &fault.parse()?, seed) }
    }

    pub fn is_intact(&self) -> bool {
        self.memory.read() == self.kept
    }
}

pub fn integrity<T: std::fmt::Debug>(result: Result<T>) -> IntegrityError {
    match result {
        Err(Error::Integrity(error)) => error,
        other => panic!("expected an integrity error, got {other:?}"),
    }
}

/// Seeded and quick.
pub fn cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Default::default()
    }
}

/// One to three tensors of any dtype, length and alignment.
pub fn any_tensors() -> impl proptest::strategy::Strategy<Value = Vec<Tensor>> {
    use proptest::prelude::*;
    let dtype =
        prop_oneof![3 => prop::sample::select(&FLOATS[..]), 1 => prop::sample::select(DType::ALL)];
    let bytes = prop_oneof![1..200usize, TILE - 70..TILE + 70, 1..3 * TILE];
    let tensor = (dtype, bytes, 0..67usize, any::<u64>()).prop_map(|(dtype, bytes, gap, seed)| {
        let make = if seed % 3 == 0 { Tensor::noise } else { Tensor::weights };
        Tensor { gap, ..make(dtype, bytes.div_ceil(dtype.size()), seed) }
    });
    prop::collection::vec(tensor, 1..4)
}
