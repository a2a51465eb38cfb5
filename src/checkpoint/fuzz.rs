//! The ways into the parsers for the targets in `fuzz/`. Each panics if a promise is broken.

use std::collections::HashMap;

use super::{Tensor, shards, sidecar, state_dict};

/// Everything that reads a tensor later relies on this.
fn assert_inside(tensors: &[Tensor], file: &[u8]) {
    for tensor in tensors {
        let extent = &file[tensor.extent()];
        if tensor.layout.count < 1 << 12 {
            assert_eq!(tensor.layout.gather(extent).len(), tensor.layout.bytes());
        }
    }
}

/// A safetensors file, a PyTorch zip file, or an index of shards.
pub fn checkpoint(file: &[u8]) {
    if let Ok((tensors, _)) = super::parse(file) {
        assert_inside(&tensors, file);
    }
    let _ = shards::read_index(file);
}

/// The pickle of a PyTorch checkpoint.
pub fn pickle(pickle: &[u8]) {
    let storages = HashMap::from([("0", 0..512), ("1", 512..1024), ("2", 1024..1024)]);
    if let Ok(tensors) = state_dict::read(pickle, &storages) {
        assert_inside(&tensors, &[0; 1024]);
    }
}

/// A seal.
pub fn seal(file: &[u8]) {
    sidecar::fuzz(file);
}
