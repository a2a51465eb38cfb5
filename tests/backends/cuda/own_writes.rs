//! Forwards that write to the model or move it, under an engine that records that.

use std::sync::{Arc, Mutex};

use bitmend::adapter::{Adapter, Hold, OwnWrites, Protected, Weight, Weights};
use bitmend::{Config, DType, Device, Policy, Result, Stream, internals};

use super::own_device;
use super::rig::{Gpu, Graph, Lane};
use crate::support::{Memory, REFERENCE, Target, Tensor, integrity};

const COUNT: usize = 5000;
const NAMES: [&str; 2] = ["weight", "cache"];
const WEIGHT: usize = 0;
const CACHE: usize = 1;

/// Each tensor's memory and version.
type Tensors = [(Arc<Memory>, u32); 2];

#[derive(Clone)]
struct Engine {
    lane: Lane,
    tensors: Arc<Mutex<Tensors>>,
}

struct Listed(Engine, Tensors);

fn sealed() -> Vec<u8> {
    Tensor::weights(DType::F32, COUNT, 1).bytes
}

impl Engine {
    fn new((target, gpu): (Target, Gpu)) -> Self {
        let tensors = NAMES.map(|_| (Arc::new(Memory::new(target, &sealed())), 0));
        Self { lane: gpu.stream(), tensors: Arc::new(Mutex::new(tensors)) }
    }

    fn tensors(&self) -> Tensors {
        self.tensors.lock().unwrap().clone()
    }

    fn memory(&self, tensor: usize) -> Arc<Memory> {
        self.tensors()[tensor].0.clone()
    }

    fn put(&self, tensor: usize, memory: &Arc<Memory>) {
        self.tensors.lock().unwrap()[tensor].0 = memory.clone();
    }

    /// Queues a recorded write to the start of the cache.
    fn write_cache(&self, from: &Memory) {
        self.lane.copy(self.memory(CACHE).start(), from.start(), from.len());
        self.tensors.lock().unwrap()[CACHE].1 += 1;
    }

    fn capture(&self, protected: &Protected, forward: impl Fn()) -> Graph {
        self.lane.capture(|| run(protected, forward).unwrap())
    }
}

fn run(protected: &Protected, forward: impl Fn()) -> Result<()> {
    protected.run(|| {
        forward();
        Ok(())
    })
}

impl Hold for Listed {
    fn is_current(&self) -> bool {
        let mut pairs = self.0.tensors().into_iter().zip(&self.1);
        pairs.all(|(now, then)| Arc::ptr_eq(&now.0, &then.0) && now.1 == then.1)
    }
}

// SAFETY: the hold shares each tensor's memory, which is only ever copied to and from.
unsafe impl Adapter for Engine {
    fn weights(&self) -> Result<Weights> {
        let tensors = self.tensors();
        let weights =
            [(WEIGHT, OwnWrites::Possible), (CACHE, OwnWrites::Expected)].map(|(n, own)| {
                let mut weight =
                    Weight::new(tensors[n].0.region(NAMES[n], 0, &[(COUNT, 1)], DType::F32));
                (weight.version, weight.own_writes) = (Some(tensors[n].1), own);
                weight
            });
        Ok(Weights::new(weights.into(), Listed(self.clone(), tensors)))
    }

    fn stream(&self, device: Device) -> Option<Stream> {
        (device != Device::Cpu).then(|| self.lane.stream())
    }
}

#[test]
fn a_cache_that_replays_write_to_is_never_repaired_and_the_rest_stays_guarded() {
    let Some((target, gpu)) = own_device() else { return };
    let configs = [Config::default(), Config::default().recheck(false)];
    let configs = configs.into_iter().chain([Config::default().policy(Policy::ZScore)]);
    for (config, warms_up) in configs.flat_map(|config| [(config.clone(), false), (config, true)]) {
        let (engine, input) = (Engine::new((target, gpu)), Memory::new(target, &[0; 400]));
        let protected = Protected::new(engine.clone(), config).unwrap();
        let earlier = engine.capture(&protected, || ());
        if warms_up {
            run(&protected, || engine.write_cache(&input)).unwrap();
        }
        let graph = engine.capture(&protected, || engine.write_cache(&input));
        // Beyond any bounds, and beyond the code of a tile.
        for byte in [0x7c, 0x7d, 0x7e] {
            input.write(0, &[byte; 400]);
            for graph in [&graph, &earlier] {
                engine.memory(WEIGHT).flip(30);
                graph.replay();
                assert_eq!(protected.poll().unwrap().events.len(), 1);
            }
            run(&protected, || ()).unwrap();
            assert!(protected.scan(true).unwrap().clean);
            assert!(engine.memory(CACHE).read()[..400] == [byte; 400]);
            run(&protected, || engine.write_cache(&input)).unwrap();
        }
        assert!(engine.memory(WEIGHT).read() == sealed());
    }
}

#[test]
fn the_parity_is_right_beside_a_cache_that_replays_write_to() {
    let Some((target, gpu)) = own_device() else { return };
    let (engine, input) = (Engine::new((target, gpu)), Memory::new(target, &[7; 4 * COUNT]));
    let protected = Protected::new(engine.clone(), Config::default()).unwrap();
    engine.capture(&protected, || engine.write_cache(&input)).replay();
    engine.memory(WEIGHT).write(0, &[0; 4 * COUNT]);
    assert_eq!(protected.scan(true).unwrap().repaired, COUNT as u64);
    assert!(
        engine.memory(WEIGHT).read() == sealed() && engine.memory(CACHE).read() == input.read()
    );
}

#[test]
fn a_capture_survives_whatever_was_repaired_just_before_it() {
    let Some((target, gpu)) = own_device() else { return };
    let (engine, input) = (Engine::new((target, gpu)), Memory::new(target, &[1; 40]));
    let weight = engine.memory(WEIGHT);
    let repairs: [&dyn Fn(&Protected); 4] = [
        &|protected| protected.updating(|| ()).unwrap(),
        &|protected| protected.updating(|| weight.flip(32 * 4500 + 30)).unwrap(),
        &|protected| drop(protected.scan(true).unwrap()),
        &|protected| {
            weight.write(0, &[0; 400]);
            assert!(integrity(run(protected, || ())).retryable);
        },
    ];
    for (repair, writes) in repairs.into_iter().flat_map(|repair| [(repair, false), (repair, true)])
    {
        let protected = Protected::new(engine.clone(), Config::default()).unwrap();
        weight.flip(30);
        repair(&protected);
        let graph = engine.capture(&protected, || _ = writes.then(|| engine.write_cache(&input)));
        weight.flip(62);
        graph.replay();
        assert!(protected.poll().unwrap().repaired > 0 && weight.read() == sealed());
    }
}

#[test]
fn a_capture_survives_a_repair_by_the_scrubber_in_the_middle_of_it() {
    let Some((target, gpu)) = own_device() else { return };
    let (engine, other) = (Engine::new((target, gpu)), gpu.stream());
    let config = internals::scrubbed_by_hand(Config::default().scrub_rate(1e9));
    let protected = Protected::new(engine.clone(), config).unwrap();
    let wrong = Memory::new(target, &sealed()[..4]);
    wrong.flip(30);
    let mode = cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let graph = engine.lane.capture_in(mode, || {
        other.copy(engine.memory(WEIGHT).start(), wrong.start(), 4);
        other.wait();
        // One round finds the flip, and the next repairs it.
        let _pauses = [(); 2].map(|()| internals::scrub(&protected));
        assert_eq!(protected.stats().repaired, 1);
        run(&protected, || ()).unwrap();
    });
    graph.replay();
    assert!(protected.poll().unwrap().clean && engine.memory(WEIGHT).read() == sealed());
}

#[test]
fn a_forward_that_writes_or_moves_weights_ruins_no_capture_on_another_stream() {
    let Some((target, gpu)) = own_device() else { return };
    let (engine, input) = (Engine::new((target, gpu)), Memory::new(target, &[1; 40]));
    let protected = Protected::new(engine.clone(), Config::default()).unwrap();
    let (other, _old) = (gpu.stream(), engine.tensors());
    let new = Arc::new(Memory::new(target, &sealed()));
    other.capture(|| {
        other.fill(input.start(), 1, 4);
        run(&protected, || engine.write_cache(&input)).unwrap();
        run(&protected, || engine.put(WEIGHT, &new)).unwrap();
    });
}

#[test]
fn a_forward_that_writes_is_refused_for_a_repair_beside_it_but_not_for_one_ahead_of_it() {
    let Some((target, gpu)) = own_device() else { return };
    let (engine, input) = (Engine::new((target, gpu)), Memory::new(target, &[1; 40]));
    let protected = Protected::new(engine.clone(), Config::default()).unwrap();
    let (graph, weight) = (engine.capture(&protected, || ()), engine.memory(WEIGHT));
    weight.flip(30);
    run(&protected, || engine.write_cache(&input)).unwrap();
    let struck = run(&protected, || {
        weight.flip(30);
        graph.replay();
        assert!(weight.read() == sealed());
        engine.write_cache(&input);
    });
    assert!(integrity(struck).retryable && protected.stats().repaired == 2);
}

#[test]
fn a_move_with_equal_bytes_is_no_change() {
    let Some((target, gpu)) = own_device() else { return };
    let engine = Engine::new((target, gpu));
    let protected = Protected::new(engine.clone(), Config::default()).unwrap();
    for repairs in 0..3 {
        // As an RNN does when it flattens its parameters.
        let (old, new) = (engine.memory(WEIGHT), Arc::new(Memory::new(target, &[0; 4 * COUNT])));
        let flatten = || {
            engine.lane.copy(new.start(), old.start(), old.len());
            engine.put(WEIGHT, &new);
        };
        std::thread::scope(|scope| scope.spawn(|| run(&protected, flatten)).join())
            .unwrap()
            .unwrap();
        assert!(protected.stats().repaired == repairs && new.read() == sealed());
        new.flip(30);
    }
}

#[test]
fn no_replay_is_accepted_once_the_weights_have_moved_even_to_the_host_and_back() {
    let Some((target, gpu)) = own_device() else { return };
    let engine = Engine::new((target, gpu));
    let protected = Protected::new(engine.clone(), Config::default()).unwrap();
    let (graph, _kept_for_the_graph) = (engine.capture(&protected, || ()), engine.tensors());
    let assert_refused = || {
        protected.poll().unwrap();
        graph.replay();
        let error = integrity(protected.poll()).to_string();
        assert!(error.contains("capture"), "{error}");
    };
    let cache = Arc::new(Memory::new(target, &sealed()));
    run(&protected, || engine.put(CACHE, &cache)).unwrap();
    assert_refused();
    for target in [REFERENCE, target] {
        let moved = [WEIGHT, CACHE].map(|n| (n, Arc::new(Memory::new(target, &sealed()))));
        protected.updating(|| moved.iter().for_each(|(n, memory)| engine.put(*n, memory))).unwrap();
        assert_refused();
    }
}
