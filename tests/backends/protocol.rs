//! The protocol under a small engine of its own, on each device.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bitmend::adapter::{Adapter, Hold, OwnWrites, Protected, Scope, Weight, Weights};
use bitmend::internals::{Engine as Kernels, Isa};
use bitmend::{Config, DType, Device, Error, Health, Result, Stream};

use crate::scenario::rules::Machine;
use crate::scenario::{self, Hook, NAMES, Subject, Tensors, Values};
use crate::support::{Memory, REFERENCE, Target, tuned_targets};

#[derive(Clone)]
struct Engine {
    target: Target,
    memory: Arc<Mutex<[Arc<Memory>; 3]>>,
    versions: Arc<[AtomicU32; 3]>,
    has_other_writers: bool,
}

struct Listed {
    engine: Engine,
    memory: [Arc<Memory>; 3],
    versions: [u32; 3],
}

impl Engine {
    fn new(target: Target, values: &Values) -> Self {
        let memory =
            values.each_ref().map(|bits| Arc::new(Memory::new(target, bytemuck::cast_slice(bits))));
        Self {
            target,
            memory: Arc::new(Mutex::new(memory)),
            versions: Arc::default(),
            has_other_writers: true,
        }
    }

    fn list(&self) -> Listed {
        let versions = self.versions.each_ref().map(|version| version.load(SeqCst));
        Listed { engine: self.clone(), memory: self.memory.lock().unwrap().clone(), versions }
    }
}

impl Hold for Listed {
    fn is_current(&self) -> bool {
        let now = self.engine.list();
        now.versions == self.versions
            && now.memory.iter().zip(&self.memory).all(|(a, b)| Arc::ptr_eq(a, b))
    }
}

// SAFETY: the hold shares each tensor's memory, which is only ever copied to and from.
unsafe impl Adapter for Engine {
    fn weights(&self) -> Result<Weights> {
        let listed = self.list();
        let weight = |(tensor, memory): (usize, &Arc<Memory>)| {
            let mut weight =
                Weight::new(memory.region(NAMES[tensor], 0, &[(memory.len() / 4, 1)], DType::F32));
            weight.version = Some(listed.versions[tensor]);
            weight.own_writes =
                if NAMES[tensor] == "cache" { OwnWrites::Expected } else { OwnWrites::Possible };
            weight
        };
        Ok(Weights::new(listed.memory.iter().enumerate().map(weight).collect(), listed))
    }

    fn stream(&self, _: Device) -> Option<Stream> {
        self.target.streams().pop()
    }

    fn has_other_writers(&self) -> bool {
        self.has_other_writers
    }

    fn relocate(&self, name: &str) -> Result<bool> {
        Tensors::relocate(self, NAMES.iter().position(|known| *known == name).unwrap());
        Ok(true)
    }
}

impl Tensors for Engine {
    fn read(&self, tensor: usize) -> Vec<u32> {
        let bytes = self.list().memory[tensor].read();
        bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    }

    fn write(&self, tensor: usize, start: usize, bits: &[u32], is_recorded: bool) {
        self.list().memory[tensor].write(4 * start, bytemuck::cast_slice(bits));
        // As in torch, a write is recorded once it is complete.
        self.versions[tensor].fetch_add(is_recorded.into(), SeqCst);
    }

    fn relocate(&self, tensor: usize) {
        let copy = Memory::new(self.target, &self.list().memory[tensor].read());
        self.memory.lock().unwrap()[tensor] = Arc::new(copy);
    }
}

struct Model {
    protected: Protected,
    engine: Engine,
    hook: Hook,
}

impl Tensors for Model {
    fn read(&self, tensor: usize) -> Vec<u32> {
        self.engine.read(tensor)
    }

    fn write(&self, tensor: usize, start: usize, bits: &[u32], is_recorded: bool) {
        self.engine.write(tensor, start, bits, is_recorded);
    }

    fn relocate(&self, tensor: usize) {
        Tensors::relocate(&self.engine, tensor);
    }
}

impl Subject for Model {
    fn forward(&self) -> Result<Values> {
        self.protected.run(|| {
            (self.hook)(&self.engine);
            Ok(std::array::from_fn(|tensor| self.read(tensor)))
        })
    }

    fn updating(&self, change: &dyn Fn()) -> Result<()> {
        self.protected.updating(change)
    }

    fn reload(&self, values: &Values) -> Result<()> {
        let update =
            self.protected.begin_update(Scope::Recorded(NAMES.map(String::from).into()))?;
        values.iter().enumerate().for_each(|(tensor, bits)| self.write(tensor, 0, bits, true));
        self.protected.finish_update(update)
    }

    fn accept(&self) -> Result<()> {
        self.protected.accept()
    }

    fn reseal(&self) -> Result<()> {
        self.protected.reseal()
    }

    fn health(&self) -> Health {
        self.protected.health()
    }
}

fn maker(
    target: Target,
    has_other_writers: bool,
) -> impl Fn(&Values, Hook, Config) -> Box<dyn Subject> {
    move |values, hook, config| {
        let engine = Engine { has_other_writers, ..Engine::new(target, values) };
        Box::new(Model { protected: Protected::new(engine.clone(), config).unwrap(), engine, hook })
    }
}

fn small_engine(target: Target) -> Engine {
    Engine::new(
        target,
        &std::array::from_fn(|_| (0..1000).map(|i| (i as f32).sin().to_bits()).collect()),
    )
}

#[test]
fn every_scenario_passes() {
    for target in tuned_targets() {
        scenario::run_all(&maker(target, true), target.device != Device::Cpu, false);
    }
}

#[test]
fn random_operations_keep_to_the_rules() {
    for target in tuned_targets() {
        let machine = if target.device == Device::Cpu { Machine::Host } else { Machine::Gpu };
        for seed in 0..if machine == Machine::Gpu { 4 } else { 40 } {
            scenario::rules::check(&maker(target, false), seed, 25, machine);
        }
    }
}

/// A fork waits for every guard in its process, so this test starts a process of its own.
#[test]
#[cfg(unix)]
fn after_every_random_operation_a_forked_child_fails_just_when_the_health_says_so() {
    const IS_ALONE: &str = "BITMEND_TEST_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        let target = Target { engine: Kernels::Cpu(Isa::best()), ..REFERENCE };
        let check =
            |seed| scenario::rules::check(&maker(target, false), seed, 25, Machine::Forking);
        return (200..220).for_each(check);
    }
    let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
    alone.args(["--nocapture", "protocol::after_every_random_operation"]).env(IS_ALONE, "1");
    let output = alone.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{said}");
}

#[test]
fn a_handler_may_reseal_and_an_update_does_not_block_the_health() {
    for target in tuned_targets() {
        let (engine, me) = (small_engine(target), Arc::new(OnceLock::<Weak<Protected>>::new()));
        let (known, heard) = (me.clone(), Arc::new(AtomicU32::new(0)));
        let count = heard.clone();
        let config = Config::default().on_event(move |_| {
            known.get().unwrap().upgrade().unwrap().reseal().unwrap();
            count.fetch_add(1, SeqCst);
        });
        let protected = Arc::new(Protected::new(engine.clone(), config).unwrap());
        me.set(Arc::downgrade(&protected)).unwrap();
        let kept = engine.read(0);
        engine.list().memory[0].flip(62);
        assert_eq!(protected.run(|| Ok(engine.read(0))).unwrap(), kept);
        engine.list().memory[0].flip(62);
        let ask = || std::thread::scope(|scope| scope.spawn(|| protected.health()).join().unwrap());
        assert!(protected.updating(ask).unwrap().last_scan.is_some());
        assert_eq!(heard.load(SeqCst), 2);
    }
}

#[test]
fn a_share_under_the_minimum_is_refused() {
    let target = tuned_targets().next().unwrap();
    let memory = Memory::new(target, &[1; 4000]);
    let regions = [("f", 0, DType::F32), ("i", 2000, DType::I32)];
    let regions =
        regions.map(|(name, offset, dtype)| memory.region(name, offset, &[(500, 1)], dtype));
    let config = Config::default().policy(bitmend::Policy::ZScore);
    // SAFETY: the memory outlives each guard.
    let guard = |config| unsafe { bitmend::Guard::new(regions.to_vec(), config) };
    assert_eq!(guard(config.clone()).unwrap().coverage().share, 0.5);
    assert!(matches!(guard(config.clone().min_coverage(0.6)), Err(Error::Invalid(_))));
    assert_eq!(guard(config.min_coverage(0.6).exclude("i")).unwrap().coverage().share, 1.0);
}
