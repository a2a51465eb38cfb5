//! What the records make of a change, and what the health says when an update goes wrong.

use std::sync::Barrier;
use std::thread::scope;

use bitmend::adapter::Protected;
use bitmend::{Condition, Config, Error, Policy, internals};

use crate::engine::Engine;

fn fails(protected: &Protected) -> Error {
    let error = protected.run(|| Ok(())).unwrap_err();
    assert_eq!(protected.health().state, Condition::Failed, "{error}");
    error
}

fn serves(protected: &Protected) {
    assert_eq!(protected.health().state, Condition::Ok);
    protected.run(|| Ok(())).unwrap();
}

#[test]
fn a_write_through_an_alias_is_an_update_unless_it_only_flips_bits() {
    for policy in [Policy::Exact, Policy::ZScore] {
        let (engine, protected) = Engine::protected(Config::default().policy(policy));
        let clean = engine.answer();
        engine.flip(0, 9);
        engine.records().alias_writes[0] += 1;
        assert_ne!(engine.answer(), clean);
        assert_eq!(protected.run(|| Ok(engine.answer())).unwrap(), clean);

        engine.set(0, 9, -1e4);
        engine.records().alias_writes[0] += 1;
        let edited = engine.answer();
        assert!(
            matches!(fails(&protected), Error::WeightsChanged(change) if change.tensor == "body.w")
        );
        protected.accept().unwrap();
        assert_eq!(protected.run(|| Ok(engine.answer())).unwrap(), edited);
    }
}

#[test]
fn the_scrubber_repairs_a_flip_that_came_through_an_alias_and_leaves_an_edit() {
    let (engine, protected) =
        Engine::protected(internals::scrubbed_by_hand(Config::default().scrub_rate(1e9)));
    let clean = engine.answer();
    engine.flip(0, 9);
    engine.records().alias_writes[0] += 1;
    (0..2).for_each(|_| _ = protected.scrub());
    assert_eq!((engine.answer(), protected.stats().repaired), (clean, 1));

    engine.set(0, 9, 0.5);
    engine.records().alias_writes[0] += 1;
    let edited = engine.answer();
    (0..4).for_each(|_| _ = protected.scrub());
    assert_eq!((engine.answer(), protected.health().state), (edited, Condition::Failed));
}

#[test]
fn the_health_fails_while_the_weights_cannot_be_listed() {
    let (engine, protected) = Engine::protected(Config::default());
    engine.records().cannot_list = true;
    assert!(fails(&protected).to_string().contains("the engine is broken"));
    engine.records().cannot_list = false;
    protected.run(|| Ok(())).unwrap();
    serves(&protected);

    let edit = || {
        engine.set(0, 9, 0.5);
        engine.records().cannot_list = true;
    };
    protected.updating(edit).unwrap_err();
    assert!(fails(&protected).to_string().contains("the engine is broken"));
    let edited = engine.answer();
    protected.updating(|| engine.records().cannot_list = false).unwrap();
    serves(&protected);
    assert_eq!(engine.answer(), edited);
}

#[test]
fn the_least_coverage_holds_after_an_update_too() {
    let (engine, protected) = Engine::protected(Config::default().min_coverage(0.9));
    let refused = protected.updating(|| engine.records().out_of_reach = 1 << 20).unwrap_err();
    assert!(refused.to_string().starts_with("only 20.0% of the weights' bytes"), "{refused}");
    assert!(matches!(fails(&protected), Error::Invalid(_)));
    protected.updating(|| engine.records().out_of_reach = 1000).unwrap();
    serves(&protected);
}

#[test]
fn overlapping_forwards_may_write_to_one_parameter_and_another_thread_may_not() {
    let write = |engine: &Engine, tensor: usize| {
        let mut records = engine.records();
        records.versions[tensor] += 1;
        engine.set(tensor, 0, records.versions[tensor] as f32 / 7.0);
    };
    let ((engine, protected), both) = (Engine::protected(Config::default()), Barrier::new(2));
    let forward = || {
        both.wait();
        write(&engine, 0);
        both.wait();
        Ok(())
    };
    for _ in 0..3 {
        scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| protected.run(forward).unwrap())));
    }
    serves(&protected);

    protected.run(|| Ok(scope(|scope| scope.spawn(|| write(&engine, 1)).join().is_ok()))).unwrap();
    assert!(
        matches!(fails(&protected), Error::WeightsChanged(change) if change.tensor == "head.w")
    );
}
