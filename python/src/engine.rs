//! An engine that is written in Python, as the protocol's adapter. `bitmend._core.engine` has the other side.

use std::collections::BTreeMap;

use bitmend::adapter::{Adapter, Hold, OwnWrites, Weight, Weights};
use bitmend::{Device, Result, Stream};
use pyo3::intern;
use pyo3::prelude::*;

use crate::convert::{self, Described};

/// The garbage collector cannot see these objects, so they refer to their model only weakly.
pub struct Engine(pub Py<PyAny>);
struct Lease(Py<PyAny>);

/// A region, and its `Weight`'s identity, version, steps, own writes, saved and alias writes.
type Listed = (Described, usize, Option<u64>, u64, String, bool, u64);

/// A `bitmend._core.engine.Listing`.
#[derive(FromPyObject)]
struct Listing {
    weights: Vec<Listed>,
    left_out: BTreeMap<String, String>,
    out_of_reach: BTreeMap<String, (String, Option<usize>)>,
    refusal: Option<String>,
    hold: Py<PyAny>,
}

impl Listing {
    fn into_weights(self) -> PyResult<Weights> {
        let mut tensors = Vec::with_capacity(self.weights.len());
        for (region, identity, version, steps, own_writes, saved, alias_writes) in self.weights {
            let mut weight = Weight::new(convert::region(region)?);
            (weight.identity, weight.saved) = (identity, saved);
            (weight.version, weight.steps) = (version.map(|count| count as u32), steps as u32);
            weight.alias_writes = alias_writes as u32;
            weight.own_writes = match own_writes.as_str() {
                "expected" => OwnWrites::Expected,
                "never" => OwnWrites::Never,
                _ => OwnWrites::Possible,
            };
            tensors.push(weight);
        }
        let mut weights = Weights::new(tensors, Lease(self.hold));
        (weights.left_out, weights.out_of_reach) = (self.left_out, self.out_of_reach);
        weights.refusal = self.refusal;
        Ok(weights)
    }
}

// SAFETY: the package keeps a listing's memory alive while its hold is, or the model dies; and it
// keeps the model alive during each call on the guard.
unsafe impl Adapter for Engine {
    fn weights(&self) -> Result<Weights> {
        let list = |py: Python<'_>| {
            self.0
                .bind(py)
                .call_method0(intern!(py, "weights"))?
                .extract::<Listing>()?
                .into_weights()
        };
        convert::uninterrupted(list).map_err(convert::carry)
    }

    fn stream(&self, device: Device) -> Option<Stream> {
        let Device::Cuda(ordinal) = device else { return None };
        let ask = |py: Python<'_>| -> PyResult<Option<usize>> {
            self.0.bind(py).call_method1(intern!(py, "stream"), (ordinal,))?.extract()
        };
        // SAFETY: it is the engine's current stream, and torch destroys none of its own.
        Some(unsafe { Stream::cuda(ordinal, convert::uninterrupted(ask).ok()??) })
    }

    fn relocate(&self, tensor: &str) -> Result<bool> {
        agrees(&self.0, "relocate", tensor)
    }
}

fn agrees(object: &Py<PyAny>, method: &str, tensor: &str) -> Result<bool> {
    convert::uninterrupted(|py| object.bind(py).call_method1(method, (tensor,))?.is_truthy())
        .map_err(convert::carry)
}

impl Hold for Lease {
    fn is_current(&self) -> bool {
        let ask =
            |py: Python<'_>| self.0.bind(py).call_method0(intern!(py, "is_current"))?.is_truthy();
        convert::uninterrupted(ask).unwrap_or(false)
    }

    fn freed(&self) -> Vec<String> {
        convert::uninterrupted(|py| self.0.bind(py).call_method0("freed")?.extract())
            .unwrap_or_else(|_| vec!["(unknown)".into()])
    }

    fn restore(&self, tensor: &str) -> Result<bool> {
        agrees(&self.0, "restore", tensor)
    }
}
