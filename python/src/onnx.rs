//! ONNX Runtime sessions, as `bitmend.onnx` drives them. Arrays cross as addresses, and are not
//! copied.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bitmend::adapter::{Call, Trace};
use bitmend::onnx::{Axis, Engine, Port, Session, Tensor};
use bitmend::{Config, DType, Region, binding};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::{self, Described, checked};
use crate::guard::{Guard, Settings};

/// An array's name, dtype, shape, address and size in bytes.
type Array = (String, String, Vec<usize>, usize, usize);
/// A port's name, dtype and axes.
type Signature<'py> = Vec<(String, &'static str, Vec<Bound<'py, PyAny>>)>;
/// A region's name, address, number of elements and dtype.
type Block = (String, usize, usize, &'static str);

/// An output, which NumPy wraps.
#[pyclass(frozen, module = "bitmend._native")]
pub struct OnnxOutput {
    tensor: Tensor<'static>,
    #[pyo3(get)]
    address: usize,
}

#[pymethods]
impl OnnxOutput {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.tensor.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.tensor.shape().into()
    }
}

/// Lends the arrays to `run`.
fn run_with(
    arrays: &[Array],
    outputs: &[String],
    run: impl FnOnce(&[(&str, Tensor)], &[&str]) -> bitmend::Result<Vec<Tensor<'static>>>,
) -> PyResult<Vec<OnnxOutput>> {
    let mut inputs = Vec::new();
    for (name, dtype, shape, address, len) in arrays {
        let known = DType::ALL.iter().find(|known| known.name() == dtype);
        let dtype = known.ok_or_else(|| PyValueError::new_err(format!("unknown dtype {dtype}")))?;
        let start = std::ptr::with_exposed_provenance(*address);
        let bytes = match *len {
            0 => &[],
            // SAFETY: the caller holds each array, which is contiguous, until this call returns.
            len => unsafe { std::slice::from_raw_parts(start, len) },
        };
        inputs.push((&**name, Tensor::from_bytes(*dtype, shape, bytes).map_err(convert::error)?));
    }
    let outputs: Vec<_> = outputs.iter().map(String::as_str).collect();
    let tensors = checked(run(&inputs, &outputs))?;
    let wrap = |mut tensor: Tensor<'static>| {
        let address = tensor.output_address().map_or(0, <*mut u8>::expose_provenance);
        OnnxOutput { tensor, address }
    };
    Ok(tensors.into_iter().map(wrap).collect())
}

fn signature<'py>(py: Python<'py>, ports: &[Port]) -> PyResult<Signature<'py>> {
    let axis = |axis: &Axis| match axis {
        Axis::Fixed(size) => size.into_bound_py_any(py),
        Axis::Dynamic(name) => Some(name).filter(|name| !name.is_empty()).into_bound_py_any(py),
    };
    let port = |port: &Port| {
        let shape = port.shape.iter().map(axis).collect::<PyResult<_>>()?;
        Ok((port.name.clone(), port.dtype.name(), shape))
    };
    ports.iter().map(port).collect()
}

/// What faults may strike: the weights of a session, or memory that Python has described.
#[derive(FromPyObject)]
pub enum Regions {
    Of(Py<OnnxEngine>),
    Described(Vec<Described>),
}

impl Regions {
    pub fn engine(&self) -> Option<Arc<Engine>> {
        if let Self::Of(engine) = self { Some(engine.get().0.clone()) } else { None }
    }

    pub fn list(self) -> PyResult<Vec<Region>> {
        match self {
            Self::Of(engine) => Ok(engine.get().0.regions()),
            Self::Described(regions) => convert::regions(regions),
        }
    }
}

/// A session below its guard, if it has one.
#[pyclass(frozen, module = "bitmend._native")]
pub struct OnnxEngine(Arc<Engine>);

#[pymethods]
impl OnnxEngine {
    #[new]
    fn new(py: Python<'_>, model: PathBuf, options: &str) -> PyResult<Self> {
        let options = convert::from_json(options)?;
        let engine = py.detach(|| Engine::new(&model, &options)).map_err(convert::error)?;
        Ok(Self(Arc::new(engine)))
    }

    /// An engine, and the guard over it.
    #[staticmethod]
    fn guarded(
        model: PathBuf,
        options: &str,
        settings: Settings,
        include: Vec<String>,
        exclude: Vec<String>,
    ) -> PyResult<(Self, Guard)> {
        let (options, config) = (convert::from_json(options)?, checked(settings.config())?);
        let config = include.iter().map(String::as_str).fold(config, Config::include);
        let config = exclude.iter().map(String::as_str).fold(config, Config::exclude);
        let (guard, engine) = checked(Session::with_options(model, &options, config))?.into_parts();
        Ok((Self(engine), Guard(guard)))
    }

    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Signature<'py>> {
        signature(py, self.0.inputs())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Signature<'py>> {
        signature(py, self.0.outputs())
    }

    fn blocks(&self) -> Vec<Block> {
        let block = |region: &Region| {
            let (addresses, dtype) = binding::memory_of(region);
            (region.name().into(), addresses.start, addresses.len() / dtype.size(), dtype.name())
        };
        self.0.regions().iter().map(block).collect()
    }

    fn layers(&self) -> Vec<String> {
        self.0.layers()
    }

    fn out_of_reach(&self) -> BTreeMap<String, (String, Option<usize>)> {
        self.0.out_of_reach().clone()
    }

    /// Runs the engine with the GIL released, under `guard` if there is one.
    fn run(
        &self,
        py: Python<'_>,
        arrays: Vec<Array>,
        outputs: Vec<String>,
        guard: Option<&Guard>,
    ) -> PyResult<Vec<OnnxOutput>> {
        run_with(&arrays, &outputs, |inputs, outputs| {
            let run = || py.detach(|| self.0.run(inputs, outputs));
            guard.map_or_else(run, |guard| guard.0.run_call(Call::new(Trace::None), run))
        })
    }
}
