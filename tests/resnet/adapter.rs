//! `Guarded` on small modules: what it covers, how it fails, TorchScript, and threads.

use std::sync::{Arc, Barrier, Mutex, OnceLock, Weak};

use bitmend::{Config, Error, Guarded};
use tch::nn::{self, ModuleT, VarStore};
use tch::{CModule, Device, IValue, Kind, Tensor};

use crate::memory::alone;
use crate::real::bytes;
use crate::updates::update;

pub fn net(path: &nn::Path) -> impl ModuleT + use<> {
    nn::seq_t().add(nn::linear(path / "fc", 512, 256, Default::default())).add(nn::batch_norm1d(
        path / "bn",
        256,
        Default::default(),
    ))
}

pub fn input() -> Tensor {
    Tensor::linspace(-1, 1, 512, (Kind::Float, Device::Cpu)).view([1, 512])
}

/// A guarded `net`, and a stray handle on its `fc.weight`.
pub fn small(config: Config) -> (Guarded, Tensor) {
    tch::manual_seed(0);
    let mut vs = VarStore::new(Device::Cpu);
    let net = net(&vs.root());
    vs.freeze();
    let weight = vs.variables().remove("fc.weight").unwrap();
    (Guarded::new(net, vs, config).unwrap(), weight)
}

pub fn inject(model: &Guarded, fault: &str) {
    assert!(model.inject(&fault.parse().unwrap(), 0).unwrap().flipped_bits() > 0);
}

#[test]
fn batch_norm_statistics_are_guarded_and_events_reach_the_handler() {
    let _alone = alone();
    let (seen, own) =
        (Arc::new(Mutex::new(Vec::new())), Arc::new(OnceLock::<Weak<Guarded>>::new()));
    let (log, handle) = (seen.clone(), own.clone());
    let config = Config::default().on_event(move |event| {
        let tensors = handle.get().unwrap().upgrade().unwrap().coverage().tensors.len();
        log.lock().unwrap().push((event.tensor.clone(), event.index, tensors));
    });
    let model = Arc::new(small(config).0);
    own.set(Arc::downgrade(&model)).unwrap();
    let clean = model.forward(&input()).unwrap();

    inject(&model, "at=bn.running_var[3],bits=30");
    assert_eq!(model.forward(&input()).unwrap(), clean);
    inject(&model, "at=fc.bias[5]");
    model.updating(|_| Ok(())).unwrap();

    let expected = [("bn.running_var".to_owned(), 3, 6), ("fc.bias".to_owned(), 5, 6)];
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[test]
fn every_dense_tensor_is_covered_and_the_others_are_named() {
    let _alone = alone();
    let random = |shape: &[i64]| Tensor::randn(shape, (Kind::Float, Device::Cpu));
    let (tied, wide) = (random(&[40, 9]), random(&[6, 50]));
    let dense = [
        ("channels_last", random(&[4, 5, 6, 3]).permute([0, 3, 1, 2])),
        ("view", wide.narrow(1, 3, 7)),
        ("tied", tied.shallow_clone()),
        ("transposed", tied.tr()),
        ("scalar", random(&[])),
        ("bool", random(&[33]).gt(0)),
        ("long", Tensor::arange(77, (Kind::Int64, Device::Cpu))),
        ("float8", random(&[35]).to_kind(Kind::Float8e4m3fn)),
        ("complex", random(&[9]).to_kind(Kind::ComplexDouble)),
    ];
    let others = [
        ("empty", random(&[0, 3])),
        ("quantized", random(&[8]).quantize_per_tensor(0.1, 0, Kind::QInt8)),
        ("sparse", random(&[3, 3]).to_sparse_sparse_dim(2)),
    ];
    let vs = VarStore::new(Device::Cpu);
    for (name, tensor) in dense.iter().chain(&others) {
        drop(vs.root().add(name, tensor.shallow_clone(), false));
    }
    let model = Guarded::new(nn::seq_t(), vs, Config::default()).unwrap();
    let skipped = model.coverage().skipped;
    assert!(skipped["quantized"].contains("quantized") && skipped["sparse"].contains("dense"));

    for (name, tensor) in &dense {
        let kept = bytes(tensor);
        inject(&model, &format!("flips=3,tensors={name}"));
        assert_ne!(bytes(tensor), kept, "{name}");
        model.scan(true).unwrap();
        assert_eq!(bytes(tensor), kept, "{name}");
    }
}

#[test]
fn a_wrong_input_is_one_line_and_the_model_goes_on() {
    let _alone = alone();
    let (model, _) = small(Config::default());
    let error = model.forward(&input().narrow(1, 0, 100)).unwrap_err();
    assert!(matches!(error, Error::Model(_)));
    assert_eq!(error.to_string(), "mat1 and mat2 shapes cannot be multiplied (1x100 and 512x256)");
    assert_eq!(model.forward(&input()).unwrap().size(), [1, 256]);
}

#[test]
fn detaching_gives_back_a_working_model_without_a_guard() {
    let _alone = alone();
    let (model, _) = small(Config::default());
    let clean = model.forward(&input()).unwrap();
    let (net, vs) = model.detach();
    assert_eq!(net.forward_t(&input(), false), clean);
    drop(vs.variables().get_mut("fc.weight").unwrap().zero_());
    assert_ne!(net.forward_t(&input(), false), clean);
}

#[test]
fn workers_run_side_by_side_over_one_set_of_weights() {
    let _alone = alone();
    // No forward ends until two are running.
    let meeting = Arc::new(Barrier::new(2));
    let build = |path: &nn::Path| {
        let (net, meeting) = (net(path), meeting.clone());
        nn::func_t(move |input, train| {
            meeting.wait();
            net.forward_t(input, train)
        })
    };
    let vs = VarStore::new(Device::Cpu);
    let model = Guarded::new(build(&vs.root()), vs, Config::default()).unwrap();
    model.add_worker(build).unwrap();
    let both = |kind| {
        let request = || model.forward(&input().to_kind(kind)).unwrap();
        let [a, b] = std::thread::scope(|s| [s.spawn(request), s.spawn(request)].map(|t| t.join()));
        assert_eq!(a.as_ref().unwrap(), b.as_ref().unwrap());
        a.unwrap()
    };

    let clean = both(Kind::Float);
    inject(&model, "flips=40,bits=exponent");
    assert_eq!(both(Kind::Float), clean);
    assert_eq!(model.stats().repaired, 40);

    update(&model, VarStore::double);
    assert!(both(Kind::Double).to_kind(Kind::Float).allclose(&clean, 1e-4, 1e-4, false));

    let error = model.add_worker(|path| nn::linear(path / "fc", 3, 256, Default::default()));
    assert!(error.unwrap_err().to_string().contains("fc.weight of shape [256, 3]"));
}

#[test]
fn threads_get_right_answers_while_faults_arrive() {
    let _alone = alone();
    let (model, _) = small(Config::default());
    model.add_worker(net).unwrap();
    let clean = bytes(&model.forward(&input()).unwrap());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..100 {
                    assert_eq!(bytes(&model.forward(&input()).unwrap()), clean);
                }
            });
        }
        for seed in 0..100 {
            model.inject(&"flips=1,bits=30".parse().unwrap(), seed).unwrap();
        }
    });
    model.scan(true).unwrap();
    assert_eq!(model.stats().repaired, 100);
}

#[test]
fn torchscript_parameters_are_guarded_and_its_buffers_are_named_as_skipped() {
    let _alone = alone();
    let folder = tempfile::tempdir().unwrap();
    let script = "
import sys, torch
from torch import nn
net = nn.Sequential(nn.Linear(512, 8), nn.BatchNorm1d(8))
torch.jit.script(net).save(sys.argv[1] + '/net.pt')
torch.jit.freeze(torch.jit.script(net.eval())).save(sys.argv[1] + '/frozen.pt')";
    if !crate::python::run(script, folder.path()) {
        return;
    }
    let load = |name| CModule::load(folder.path().join(name)).unwrap();
    let model = Guarded::torchscript(load("net.pt"), Config::default()).unwrap();
    let coverage = model.coverage();
    assert_eq!(coverage.tensors.len(), 4);
    assert!(coverage.skipped["(buffers)"].contains("tch cannot list"));

    let clean = model.forward(&input()).unwrap();
    inject(&model, "flips=9,bits=30");
    assert_eq!(model.forward_is(&[input().into()]).unwrap(), IValue::Tensor(clean));
    assert_eq!(model.stats().repaired, 9);

    let error = model.forward(&input().narrow(1, 0, 100)).unwrap_err();
    assert_eq!(error.to_string(), "mat1 and mat2 shapes cannot be multiplied (1x100 and 512x8)");
    let error = Guarded::torchscript(load("frozen.pt"), Config::default()).unwrap_err();
    assert!(error.to_string().contains("frozen"), "{error}");
}

#[test]
fn only_the_matching_libtorch_is_accepted() {
    let _alone = alone();
    bitmend::internals::check_libtorch(None).unwrap().unwrap();
    let error = bitmend::internals::check_libtorch(Some([2, 13, 0])).unwrap().unwrap_err();
    assert!(error.to_string().contains("is libtorch 2.13, but tch 0.24 needs 2.11"), "{error}");
}
