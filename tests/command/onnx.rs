//! `onnx::Session` as a Rust program uses it. The Python package's tests go further, on the same code.

use std::fs;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use bitmend::onnx::{Axis, Options, Session, Tensor};
use bitmend::{Condition, Config, Error, Tier};

use crate::python;

/// Writes a model, an input, plain ONNX Runtime's answer, and where its library is.
const SCRIPT: &str = r#"
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnx, onnxruntime
from onnx import helper

os.chdir(sys.argv[1])
x, w = (np.random.default_rng(n).standard_normal((n, 256), np.float32) for n in (2, 256))
ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 256])] for name in "xy"]
nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], [onnx.numpy_helper.from_array(w, "w")]
graph = helper.make_graph(nodes, "graph", *ports, weights)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "m.onnx")
x.tofile("x")
onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": x})[0].tofile("y")
open("library", "w").write(os.path.dirname(onnxruntime.__file__))
"#;

/// Registers an allocator as a C program would, and looks for it again after `load`.
fn keeps_the_programs_allocator(load: impl FnOnce()) {
    let (api, environment) = (ort::api(), ort::environment::Environment::current().unwrap());
    let environment = ort::AsPointer::ptr(&*environment).cast_mut();
    let (mut own, mut found) = (null_mut(), null_mut());
    // SAFETY: the environment and the engine's default allocator live for ever.
    unsafe {
        assert!((api.GetAllocatorWithDefaultOptions)(&mut own).0.is_null());
        let info = (*own).Info.unwrap()(own);
        assert!((api.RegisterAllocator)(environment, own).0.is_null());
        load();
        assert!((api.GetSharedAllocator)(environment, info, &mut found).0.is_null());
        assert_eq!(found, own);
        assert!((api.UnregisterAllocator)(environment, info).0.is_null());
    }
}

#[test]
fn threads_share_a_session_that_repairs_itself_and_heals_from_its_file() {
    let folder = tempfile::tempdir().unwrap();
    if !python::run(SCRIPT, folder.path()) {
        return;
    }
    let file = |name| folder.path().join(name);
    let floats = |name| -> Vec<f32> {
        fs::read(file(name)).unwrap().as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect()
    };
    let (x, clean) = (floats("x"), floats("y"));
    let inputs = [("x", Tensor::new(&[2, 256], &x).unwrap())];
    let is_clean = |outputs: Vec<Tensor>| outputs[0].values() == Some(&clean[..]);

    let mut options = Options::default();
    options.library = Some(fs::read_to_string(file("library")).unwrap().into());
    let last_event = Arc::new(Mutex::new(None));
    let heard = last_event.clone();
    let config = Config::default().on_event(move |event| {
        *heard.lock().unwrap() = Some((event.tensor.clone(), event.tier));
    });
    let session = Session::with_options(file("m.onnx"), &options, config).unwrap();
    assert_eq!(session.inputs()[0].shape, [Axis::Dynamic("rows".into()), Axis::Fixed(256)]);
    assert_eq!(session.guard().coverage().share, 1.0);

    let damage = |fault: &str| {
        session.guard().inject(&fault.parse().unwrap(), 0).unwrap();
        assert!(!is_clean(session.engine().run(&inputs, &[]).unwrap()), "{fault}");
    };
    for (fault, tier) in [("flips=3,bits=30", Tier::Code), ("ber=0.01", Tier::Backup)] {
        damage(fault);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert!(is_clean(session.run(&inputs, &["y"]).unwrap())));
            }
        });
        assert_eq!(last_event.lock().unwrap().take(), Some(("w:packed".into(), Some(tier))));
    }

    keeps_the_programs_allocator(|| drop(Session::new(file("m.onnx"), Config::default()).unwrap()));

    fs::remove_file(file("m.onnx")).unwrap();
    damage("ber=0.01");
    assert!(matches!(session.run(&inputs, &[]), Err(Error::Integrity(_))));
    assert_eq!(session.guard().health().state, Condition::Failed);
}
