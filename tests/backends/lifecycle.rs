//! A guard's life: options, updates, detaching, callbacks and threads.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use bitmend::{Config, Guard, Policy, Statistics};

use crate::support::{Model, TILE, integrity, noise, tuned_targets};

#[test]
fn bad_options_are_refused() {
    let model = Model::f32(tuned_targets().next().unwrap(), &[4]);
    for threshold in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let error = model.try_guard(Config::default().threshold(threshold)).unwrap_err();
        assert!(error.to_string().starts_with("threshold must be"));
    }
    let error = model.try_guard(Config::default().statistics(Statistics::Live)).unwrap_err();
    assert!(error.to_string().contains("needs policy `zscore`"));
    assert_eq!(
        "z".parse::<Policy>().unwrap_err().to_string(),
        "unknown policy `z`; use exact or zscore"
    );
}

#[test]
fn an_update_is_repaired_first_and_accepted_after() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[100, 100]);
        let guard = model.guard(Config::default());
        model.memory.flip(5);
        let update = guard.updating().unwrap();
        assert!(model.is_intact() && update.damaged().is_empty());
        model.memory.write(400, &[0; 400]);
        let updated = model.memory.read();
        assert!(guard.scan(true).unwrap_err().to_string().contains("being updated"));
        // SAFETY: the model outlives the guard.
        unsafe { guard.finish_update(update, model.regions.clone()) }.unwrap();

        model.memory.flip(8 * 500);
        assert_eq!(guard.scan(true).unwrap().repaired, 1);
        assert!(model.memory.read() == updated);
        assert_eq!(guard.stats().repaired, 2);
    }
}

#[test]
fn damage_that_an_update_does_not_replace_stays_marked() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[6 * 4096, 4096]);
        let guard = model.guard(Config::default());
        model.memory.write(0, &noise(7 * TILE, 1));
        let mut update = guard.updating().unwrap();
        assert_eq!(update.damaged(), ["t0", "t1"]);
        model.memory.write(0, &model.kept[4..6 * TILE + 4]);
        update.replaced("t0");
        // SAFETY: the model outlives the guard.
        unsafe { guard.finish_update(update, model.regions.clone()) }.unwrap();
        let damaged = integrity(guard.scan(true)).damaged;
        assert_eq!((damaged.len(), &*damaged[0].tensor), (1, "t1"));

        // An update that is abandoned forgets nothing.
        drop(guard.updating().unwrap());
        assert_eq!(guard.updating().unwrap().damaged(), ["t1"]);
        // SAFETY: as above.
        unsafe { guard.reseal(model.regions.clone()) }.unwrap();
        assert!(guard.scan(true).unwrap().clean);
    }
}

#[test]
fn after_a_failed_reseal_or_a_detach_no_memory_is_touched() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[100]);
        let guard = model.guard(Config::default());
        // SAFETY: there are no regions.
        unsafe { guard.reseal(Vec::new()) }.unwrap_err();
        model.memory.flip(0);
        guard.scan(true).unwrap_err();
        guard.detach();
        assert!(guard.scan(true).unwrap_err().to_string().contains("detached"));
        assert!(
            guard.updating().is_err() && guard.coverage().tensors.is_empty() && !model.is_intact()
        );
    }
}

#[test]
fn the_event_handler_may_call_the_guard() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[100]);
        let (seen, this) =
            (Arc::new(Mutex::new(Vec::new())), Arc::new(OnceLock::<Weak<Guard>>::new()));
        let guard = Arc::new(model.guard(Config::default().on_event({
            let (seen, this) = (seen.clone(), this.clone());
            move |event| {
                let repaired = this.get().unwrap().upgrade().unwrap().stats().repaired;
                seen.lock().unwrap().push((event.index, repaired));
            }
        })));
        this.set(Arc::downgrade(&guard)).unwrap();
        model.memory.flip(32 * 7);
        guard.finish(guard.begin(&target.streams()).unwrap()).unwrap();
        assert_eq!(*seen.lock().unwrap(), [(7, 1)]);
    }
}

#[test]
fn threads_that_share_guards_repair_each_fault_once() {
    for target in tuned_targets() {
        let models = [Model::f32(target, &[300_000]), Model::f32(target, &[300_000])];
        let guards = models.each_ref().map(|model| model.guard(Config::default()));
        let mut injected = 0;
        for seed in 0..10 {
            injected += models
                .iter()
                .map(|m| m.inject("flips=5", seed).unwrap().changes().len())
                .sum::<usize>();
            std::thread::scope(|scope| {
                for guard in guards.iter().cycle().take(4) {
                    scope.spawn(|| guard.finish(guard.begin(&target.streams()).unwrap()).unwrap());
                }
            });
            assert!(models.iter().all(Model::is_intact));
        }
        assert_eq!(guards.iter().map(|guard| guard.stats().repaired).sum::<u64>(), injected as u64);
    }
}
