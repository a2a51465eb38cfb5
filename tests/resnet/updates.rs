//! Changes to the weights: declared ones are sealed, and undeclared ones follow `on_update`.

use bitmend::{Config, Error, Guarded, OnFailure, OnUpdate};
use tch::nn::VarStore;
use tch::{Kind, TchError, Tensor};

use crate::adapter::{inject, input, small};
use crate::memory::alone;
use crate::real::bytes;

const PAST_THE_LIMIT: &str = "burst=200000,tensors=fc.weight";

fn weight(vs: &VarStore) -> Tensor {
    vs.variables().remove("fc.weight").unwrap()
}

pub fn update(model: &Guarded, change: impl FnOnce(&mut VarStore)) {
    let change = |vs: &mut VarStore| {
        change(vs);
        Ok(())
    };
    model.updating(change).unwrap();
}

#[test]
fn an_undeclared_change_is_an_error_that_writes_nothing() {
    let _alone = alone();
    let changes: [fn(&mut Tensor); 4] = [
        |w| drop(w.get(0).get(0).fill_(3.0)),
        |w| w.set_data(&(&*w * 1.5)),
        |w| w.set_data(&w.to_kind(Kind::Half)),
        |w| w.set_data(&w.tr()),
    ];
    for change in changes {
        let (model, mut weight) = small(Config::default());
        change(&mut weight);
        let changed = bytes(&weight);
        let attempts = [
            model.forward(&input()).map(drop),
            model.scan(true).map(drop),
            model.updating(|_| Ok(())),
        ];
        for attempt in attempts {
            let Err(Error::WeightsChanged(error)) = attempt else { panic!("{attempt:?}") };
            assert_eq!(error.tensor, "fc.weight");
        }
        model.accept().unwrap();
        assert!(model.scan(true).unwrap().clean);
        assert!(bytes(&weight) == changed);
    }
}

#[test]
fn on_update_can_accept_a_change_or_undo_it() {
    let _alone = alone();
    for (on_update, kept) in [(OnUpdate::Reseal, true), (OnUpdate::Repair, false)] {
        let (model, weight) = small(Config::default().on_update(on_update));
        let clean = model.forward(&input()).unwrap();
        drop(weight.get(0).get(0).fill_(3.0));
        assert_eq!(model.forward(&input()).unwrap() != clean, kept);
        assert_eq!(weight.double_value(&[0, 0]) == 3.0, kept);
    }
    let (model, mut weight) = small(Config::default().on_update(OnUpdate::Repair));
    weight.set_data(&(&weight * 1.5));
    assert!(matches!(model.scan(true), Err(Error::WeightsChanged(_))), "tch cannot put it back");
}

#[test]
fn a_move_with_equal_bytes_is_no_change() {
    let _alone = alone();
    let moves: [fn(&mut Tensor); 2] =
        [|w| w.set_data(&w.copy()), |w| drop(w.data().resize_([4096, 4096]))];
    for relocate in moves {
        let (model, mut weight) = small(Config::default());
        let (clean, address) = (model.forward(&input()).unwrap(), weight.data_ptr());
        relocate(&mut weight);
        assert_ne!(weight.data_ptr(), address);
        inject(&model, "flips=3,tensors=fc.weight");
        assert_eq!(model.forward(&input()).unwrap(), clean);
        assert_eq!(model.stats().repaired, 3);
    }
}

#[test]
fn a_forward_that_has_written_to_its_input_is_not_run_again() {
    let _alone = alone();
    for writes in [false, true] {
        let store = VarStore::new(tch::Device::Cpu);
        let weight = store.root().var("w", &[64], tch::nn::Init::Const(0.3));
        let is_due = std::sync::atomic::AtomicBool::new(true);
        let module = tch::nn::func(move |input| {
            if is_due.swap(false, std::sync::atomic::Ordering::SeqCst) {
                drop(weight.data().view_dtype(Kind::Int).get(5).bitwise_xor_(1 << 30));
            }
            if writes {
                input.shallow_clone().g_add_scalar_(1.0) * &weight
            } else {
                input * &weight
            }
        });
        let model = Guarded::new(module, store, Config::default()).unwrap();
        let input = Tensor::ones([64], (Kind::Float, tch::Device::Cpu));
        match model.forward(&input) {
            Ok(answer) => assert!(!writes && answer.max().double_value(&[]) < 1.0),
            Err(Error::Integrity(error)) => assert!(writes && error.retryable),
            Err(error) => panic!("{error}"),
        }
        assert_eq!(input.double_value(&[0]), if writes { 2.0 } else { 1.0 });
    }
}

#[test]
fn an_excluded_tensor_may_change() {
    let _alone = alone();
    let (model, mut weight) = small(Config::default().exclude("fc.w*"));
    weight.set_data(&weight.zeros_like());
    assert!(model.scan(true).unwrap().clean);
}

#[test]
fn updating_repairs_first_and_guards_the_result() {
    let _alone = alone();
    let (model, weight) = small(Config::default());
    let expected = bytes(&weight.to_kind(Kind::Half));
    inject(&model, "flips=30,bits=30");
    update(&model, VarStore::half);
    assert!(bytes(&weight) == expected);
    inject(&model, "flips=30,tensors=fc.weight");
    assert_eq!(model.scan(true).unwrap().repaired, 30);
    assert!(bytes(&weight) == expected);
}

#[test]
fn a_failed_update_leaves_the_guard_working() {
    let _alone = alone();
    let (model, _) = small(Config::default());
    assert!(matches!(model.updating(|vs| vs.load("absent.safetensors")), Err(Error::Model(_))));
    let panicked = model.updating(|_| -> Result<(), TchError> { panic!("half-way") });
    assert_eq!(panicked.unwrap_err().to_string(), "half-way");
    inject(&model, "flips=1");
    assert_eq!(model.scan(true).unwrap().repaired, 1);
}

#[test]
fn damage_outlives_everything_but_new_values() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weights.safetensors");
    let (model, _) = small(Config::default());
    let clean = model.forward(&input()).unwrap();
    model.updating(|vs| vs.save(&file)).unwrap();
    inject(&model, PAST_THE_LIMIT);

    let no_cures: [fn(&mut VarStore); 7] = [
        |_| {},
        |vs| drop(weight(vs).get(100).fill_(0.5)),
        |vs| weight(vs).set_data(&weight(vs).copy()),
        VarStore::double,
        |vs| (vs.bfloat16(), vs.float()).1,
        VarStore::half,
        |vs| drop(weight(vs).get(0).fill_(0.5)),
    ];
    for (i, no_cure) in no_cures.into_iter().enumerate() {
        update(&model, no_cure);
        let outcome = model.scan(true);
        let Err(Error::Integrity(error)) = outcome else { panic!("update {i}: {outcome:?}") };
        assert!(error.damaged.iter().all(|damage| damage.tensor == "fc.weight"));
    }
    model.updating(|vs| vs.load(&file)).unwrap();
    assert_eq!(model.forward(&input()).unwrap(), clean);
}

#[test]
fn approximate_goes_on_and_says_so_until_the_tensor_is_replaced() {
    let _alone = alone();
    let (model, handle) = small(Config::default().on_failure(OnFailure::Approximate));
    let kept = handle.copy();
    inject(&model, PAST_THE_LIMIT);
    assert_eq!(model.forward(&input()).unwrap().isfinite().all().int64_value(&[]), 1);
    assert!(!model.poll().unwrap().clean);
    update(&model, VarStore::double);
    assert!(model.scan(true).unwrap().approximate > 0);
    update(&model, |vs| weight(vs).set_data(&kept));
    assert!(model.scan(true).unwrap().clean);
}
