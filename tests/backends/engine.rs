//! An engine in host memory whose records a test can set.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use bitmend::adapter::{Adapter, Hold, Protected, Weight, Weights};
use bitmend::{Config, DType, Error, Region, Result};

pub const NAMES: [&str; 2] = ["body.w", "head.w"];
const COUNT: usize = 1 << 15;

#[derive(Clone, Default, PartialEq)]
pub struct Records {
    pub versions: [u32; 2],
    pub alias_writes: [u32; 2],
    /// Bytes of weights that cannot be guarded.
    pub out_of_reach: usize,
    pub cannot_list: bool,
}

#[derive(Clone)]
pub struct Engine {
    pub tensors: Arc<[Vec<AtomicU32>; 2]>,
    records: Arc<Mutex<Records>>,
}

struct Listed(Engine, Records);

impl Hold for Listed {
    fn is_current(&self) -> bool {
        *self.0.records() == self.1
    }
}

// SAFETY: the hold shares the tensors, whose elements are atomics.
unsafe impl Adapter for Engine {
    fn weights(&self) -> Result<Weights> {
        let records = self.records().clone();
        if records.cannot_list {
            return Err(Error::Model("the engine is broken".into()));
        }
        let weight = |tensor: usize| {
            let start = self.tensors[tensor].as_ptr().cast_mut().cast();
            let mut weight = Weight::new(Region::new(NAMES[tensor], start, COUNT, DType::F32));
            weight.version = Some(records.versions[tensor]);
            weight.alias_writes = records.alias_writes[tensor];
            weight
        };
        let mut weights =
            Weights::new([0, 1].map(weight).into(), Listed(self.clone(), records.clone()));
        if records.out_of_reach > 0 {
            let part = ("is packed".into(), Some(records.out_of_reach));
            weights.out_of_reach.insert("packed".into(), part);
        }
        Ok(weights)
    }
}

impl Engine {
    pub fn protected(config: Config) -> (Self, Protected) {
        let value = |i: usize| AtomicU32::new(((i as f32).sin() / 20.0 + 0.06).to_bits());
        let tensors = [0, COUNT].map(|first| (first..first + COUNT).map(value).collect());
        let engine = Self { tensors: Arc::new(tensors), records: Arc::default() };
        (engine.clone(), Protected::new(engine, config).unwrap())
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap()
    }

    /// Any flip changes it.
    pub fn answer(&self) -> u64 {
        self.tensors.iter().flatten().map(|word| u64::from(word.load(SeqCst))).sum()
    }

    pub fn flip(&self, tensor: usize, index: usize) {
        self.tensors[tensor][index % COUNT].fetch_xor(1 << 30, SeqCst);
    }

    pub fn set(&self, tensor: usize, index: usize, value: f32) {
        self.tensors[tensor][index].store(value.to_bits(), SeqCst);
    }
}
