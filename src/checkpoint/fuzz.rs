//! The ways into the parsers for the targets in `fuzz/`. Each panics if a promise is broken.

use std::collections::HashMap;
use std::path::Path;

use super::open::{self, Contents};
use super::pickle::Pickle;
use super::{Input, Tensor, shards, sidecar, state_dict};

fn input(bytes: &[u8]) -> Input {
    Input::in_memory(Path::new("input"), bytes.to_vec())
}

/// Everything that reads a tensor later relies on this.
fn assert_inside(tensors: &[Tensor], input: &Input) {
    for tensor in tensors {
        assert!(tensor.extent().end <= input.len() || tensor.layout.count == 0);
        if tensor.layout.count < 1 << 12 {
            input.read_tensor(tensor, 0, &mut vec![0; tensor.layout.bytes()]).unwrap();
        }
    }
}

/// A file of any format that is read.
pub fn checkpoint(file: &[u8]) {
    let input = input(file);
    let _ = super::format::failed_download(&input);
    if let Ok(Contents { tensors, external, shards, .. }) = open::parse(&input) {
        assert_inside(&tensors, &input);
        for name in shards.values().chain(external.iter().map(|tensor| &tensor.file)) {
            assert_eq!(shards::check_name(name).as_ref(), Ok(name));
        }
    }
}

/// A GGUF file, after its magic and version.
pub fn gguf(rest: &[u8]) {
    checkpoint(&[b"GGUF\x03\0\0\0", rest].concat());
}

/// An ONNX model, after its `ir_version` and an empty `producer_name`.
pub fn onnx(rest: &[u8]) {
    checkpoint(&[b"\x08\x0a\x12\0", rest].concat());
}

/// A PyTorch file of the old format, after its magic number.
pub fn legacy(rest: &[u8]) {
    checkpoint(&[b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", rest].concat());
}

/// The table of tensors in a `.pt2` archive.
pub fn exported(table: &[u8]) {
    let input = input(&[&[0; 1024], table].concat());
    let table = ("m/model_weights_config.json", 1024..input.len());
    let entries = [("m/weight_0", 0..512), ("m/weight_1", 512..1024), table];
    if let Ok(tensors) = super::exported::read(&input, &entries) {
        assert_inside(&tensors, &input);
    }
}

/// The pickle of a PyTorch checkpoint.
pub fn pickle(pickle: &[u8]) {
    let storages = HashMap::from([("0", 0..512), ("1", 512..1024), ("2", 1024..1024)]);
    if let Ok(Ok(tensors)) = Pickle::decode(pickle).map(|p| state_dict::read(&p, &storages)) {
        assert_inside(&tensors, &input(&[0; 1024]));
    }
}

/// A seal.
pub fn seal(file: &[u8]) {
    sidecar::fuzz(file);
}
