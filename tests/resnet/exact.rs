//! Policy `exact`: within its limit the weights and logits come back bit for bit; past it, nothing
//! wrong is written and no answer is given.

use bitmend::{Config, Error, Fault, Tier, inject, internals};
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::Kind;

use crate::memory::alone;
use crate::real::{Real, Weight};

const TILE: usize = 16 << 10;
const RUN: usize = 64 << 10;

fn fault(text: &str) -> Fault {
    text.parse().unwrap()
}

#[test]
fn any_single_flip_is_undone() {
    let _alone = alone();
    let mut real = Real::resnet50(Config::default());
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    // Every tensor, with its first, its last and a random element and the 32 bits in rotation.
    for (trial, weight) in real.weights.iter_mut().enumerate() {
        let bit = trial % 32;
        let count = weight.kept.len() / 4;
        let index = [0, count - 1, rng.random_range(0..count)][trial % 3];
        weight.memory()[4 * index + bit / 8] ^= 1 << (bit % 8);

        let report = real.model.scan(true).unwrap();

        let context = format!("bit {bit} of {}[{index}]", weight.name);
        assert!(weight.is_intact(), "{context}");
        let [event] = &report.events[..] else { panic!("{context}: {report:?}") };
        let found = (&event.tensor, event.index, event.old_bits ^ event.new_bits, event.tier);
        assert_eq!(found, (&weight.name, index, 1 << bit, Some(Tier::Code)));
    }
    for bit in [0, 22, 23, 30, 31] {
        real.model.inject(&fault(&format!("flips=1,bits={bit}")), bit).unwrap();
        assert_eq!(real.changed().len(), 1);
        real.assert_clean_forward(&format!("bit {bit}"));
    }
}

#[test]
fn a_bit_error_rate_of_1e_5_is_undone_with_the_check_data_hit_too() {
    let _alone = alone();
    let real = Real::resnet50(Config::default());
    let check_data = internals::check_data(&real.model);
    for seed in 0..2 {
        let in_weights = real.model.inject(&fault("ber=1e-5"), seed).unwrap();
        // SAFETY: the guard is alive and idle, and has not been resealed.
        let in_check_data = unsafe { inject(&check_data, &fault("ber=1e-5"), seed) }.unwrap();
        assert!((7800..8600).contains(&in_weights.flipped_bits()));
        assert!(in_check_data.flipped_bits() > 50);

        let before = real.model.stats().repaired;
        real.assert_clean_forward(&format!("seed {seed}"));

        assert_eq!(real.model.stats().repaired - before, in_weights.changes().len() as u64);
        assert!(real.model.scan(false).unwrap().clean, "the check data is repaired too");
    }
}

#[test]
fn sixteen_wrong_words_in_a_tile_are_undone() {
    let _alone = alone();
    let mut real = Real::resnet50(Config::default());
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    // The first, the last and a random tile of every tensor, one in each tensor at a time.
    for round in 0..3 {
        for weight in &mut real.weights {
            let mut tiles: Vec<_> = weight.memory().chunks_mut(TILE).collect();
            let chosen = [0, tiles.len() - 1, rng.random_range(0..tiles.len())][round];
            let (words, _) = tiles[chosen].as_chunks_mut::<4>();
            for word in sample(&mut rng, words.len(), 16) {
                let error = rng.random_range(1..=u32::MAX);
                words[word] = (u32::from_le_bytes(words[word]) ^ error).to_le_bytes();
            }
        }
        let report = real.model.scan(true).unwrap();
        assert_eq!(report.repaired, 16 * real.weights.len() as u64);
        assert!(report.events.iter().all(|event| event.tier == Some(Tier::Code)));
        real.assert_clean_forward(&format!("round {round}"));
    }
}

#[test]
fn a_wiped_run_of_64_kib_is_rebuilt_anywhere() {
    let _alone = alone();
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    for name in ["resnet50", "resnet18"] {
        let mut real = Real::load(name, Kind::Float, Config::default());
        // A wipe crosses tensors that are neighbours in memory.
        real.weights.sort_by_key(|weight| weight.tensor.data_ptr());
        let last = real.size() - RUN;
        let mut starts = vec![0, last];
        starts.extend((0..6).map(|_| rng.random_range(0..last)));
        let mut offset = 0;
        for (i, weight) in real.weights.iter().enumerate() {
            if i % 16 == 0 {
                starts.push(last.min(offset + rng.random_range(0..weight.kept.len())));
            }
            offset += weight.kept.len();
        }

        let mut most_crossed = 0;
        for (trial, start) in starts.into_iter().enumerate() {
            let crossed = real.fill(start..start + RUN, [0, 0, 0xff][trial % 3]);
            most_crossed = most_crossed.max(crossed);
            let context = format!("{name} from byte {start}, across {crossed} tensors");
            let report = real.model.scan(true).unwrap_or_else(|e| panic!("{context}: {e}"));
            assert!(report.events.iter().any(|event| event.tier == Some(Tier::Parity)));
            real.assert_intact(&context);
        }
        assert!(most_crossed >= 4, "no run crossed neighbouring small tensors");

        for text in ["wipe=65536", "burst=65536"] {
            real.model.inject(&fault(text), 0).unwrap();
            real.assert_clean_forward(text);
        }
    }
}

#[test]
fn no_run_of_wrecked_check_data_changes_a_weight() {
    let _alone = alone();
    let real = Real::resnet50(Config::default());
    let mut rng = ChaCha8Rng::seed_from_u64(4);
    let addresses = || internals::addresses(&internals::check_data(&real.model)[0]);
    let size = addresses().len();
    let mut runs = Vec::from_iter([0..size, 0..size, 0..size / 2, size / 2..size]);
    // Runs of 64 KiB that cover all of it between them, then others of any length.
    runs.extend((0..size).step_by(RUN).map(|start| start..size.min(start + RUN)));
    for len in [1, 8, 200, 4096, 300_000] {
        let start = rng.random_range(0..size - len);
        runs.push(start..start + len);
    }
    for (run, value) in runs.into_iter().zip([0, 0xff].into_iter().cycle()) {
        let start = std::ptr::with_exposed_provenance_mut::<u8>(addresses().start + run.start);
        // SAFETY: the run is inside the check data, and the guard is idle.
        unsafe { start.write_bytes(value, run.len()) };

        let outcome = real.model.scan(true);

        let context = format!("{value:#x} over {run:?}");
        real.assert_intact(&context);
        match outcome {
            Ok(_) => assert!(real.model.scan(false).unwrap().clean, "{context}"),
            Err(Error::Integrity(_)) if run.len() > RUN => real.model.reseal().unwrap(),
            Err(error) => panic!("{context}: {error}"),
        }
    }
    real.assert_clean_forward("afterwards");
}

#[test]
fn past_the_limit_it_is_exact_or_names_the_tensors_and_never_writes_wrongly() {
    let _alone = alone();
    let mut real = Real::resnet50(Config::default());
    let mut refusals = 0;
    for faults in [
        &["ber=1e-4"][..],
        &["ber=1e-3,tensors=layer1.*"],
        &["wipe=200000"],
        &["burst=2000000"],
        &["wipe=65536", "burst=65536", "wipe=65536", "ber=1e-6"],
        &["flips=100,tensors=bn1.weight", "wipe=1000000"],
    ] {
        for (seed, text) in (0..).zip(faults) {
            real.model.inject(&fault(text), seed).unwrap();
        }
        let found: Vec<_> = real.weights.iter_mut().map(|w| w.memory().to_vec()).collect();

        match real.model.forward(&real.photo) {
            Ok(_) => real.assert_clean_forward(&format!("{faults:?}")),
            Err(Error::Integrity(error)) => {
                refusals += 1;
                let mut named: Vec<_> = error.damaged.iter().map(|d| &*d.tensor).collect();
                let mut changed = real.changed();
                assert!(error.to_string().contains(named[0]));
                named.sort_unstable();
                named.dedup();
                changed.sort_unstable();
                assert_eq!(named, changed, "{faults:?}");
                assert!(matches!(real.model.forward(&real.photo), Err(Error::Integrity(_))));
            }
            Err(error) => panic!("{faults:?}: {error}"),
        }
        for (weight, found) in real.weights.iter_mut().zip(&found) {
            let (name, kept) = (weight.name.clone(), weight.kept.clone());
            let tiles = weight.memory().chunks(TILE).zip(found.chunks(TILE)).zip(kept.chunks(TILE));
            for ((now, found), kept) in tiles {
                assert!(now == found || now == kept, "{faults:?}: a wrong write in {name}");
            }
        }
        real.weights.iter_mut().for_each(Weight::restore);
        real.assert_clean_forward("restored");
    }
    assert!(refusals >= 3, "these faults no longer reach past the limit");
}
