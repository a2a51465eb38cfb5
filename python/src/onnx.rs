//! The core's loader for ONNX Runtime, as `bitmend._onnx` drives it. The session is made and run by
//! the engine's own Python module.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Mutex, OnceLock};

use bitmend::onnx::load::{
    self, Loading, Memory, Model, Prepared, Request, Runtime, SessionOptions,
};
use bitmend::{Config, Error, Region, binding};
use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::convert::{self, Described, checked};
use crate::guard::{Guard, Settings};
use crate::{lock, unlocked};

create_exception!(
    bitmend._native,
    OnnxRefused,
    PyException,
    "The session cannot be made with its weights in reach. A plain one may still work."
);

/// The copy of the engine that is linked into its Python module, or why it will not do.
static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();

thread_local! {
    /// The options with which this thread was last called back.
    static OPTIONS: Cell<*mut c_void> = const { Cell::new(null_mut()) };
}

/// The engine calls this when it is given this library as one of custom operators. No other public
/// call leads from its Python module to its C API.
///
/// # Safety
///
/// `base` is the caller's `OrtApiBase`.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn RegisterCustomOps(
    options: *mut c_void,
    base: *const c_void,
) -> *mut c_void {
    OPTIONS.set(options);
    // SAFETY: Python never unloads a module.
    RUNTIME.get_or_init(|| unsafe { Runtime::new(base) }.map_err(|error| error.to_string()));
    null_mut()
}

fn refusal(error: Error) -> PyErr {
    match error {
        Error::Model(why) => OnnxRefused::new_err(why),
        error => convert::error(error),
    }
}

/// The address of what is behind an `onnxruntime.SessionOptions`, and a copy of that.
fn meet(options: &Bound<'_, PyAny>) -> PyResult<(*mut c_void, SessionOptions)> {
    let library = options.py().import("bitmend._native")?.getattr("__file__")?;
    OPTIONS.set(null_mut());
    let registered = options.call_method1("register_custom_ops_library", (library,));
    registered.map_err(|error| OnnxRefused::new_err(error.to_string()))?;
    let (raw, runtime) = (OPTIONS.get(), RUNTIME.get());
    let runtime = runtime.filter(|_| !raw.is_null()).ok_or_else(|| "it has no C API".to_owned());
    let runtime = runtime.and_then(Clone::clone).map_err(OnnxRefused::new_err)?;
    // SAFETY: the engine has just passed this pointer, and the caller holds the options.
    Ok((raw, unsafe { SessionOptions::copy_of(runtime, raw) }.map_err(refusal)?))
}

/// The configuration entries of an `onnxruntime.SessionOptions`, which Python cannot list.
#[pyfunction]
pub fn onnx_entries(options: &Bound<'_, PyAny>) -> PyResult<Vec<(String, String)>> {
    meet(options)?.1.entries().map_err(convert::error)
}

#[derive(FromPyObject)]
pub enum Source {
    Bytes(PyBackedBytes),
    File(PathBuf),
}

impl Source {
    fn open(&self, seal: Option<PathBuf>) -> bitmend::Result<Model<'_>> {
        match self {
            Self::Bytes(bytes) => Model::bytes(bytes, seal.as_deref()),
            Self::File(path) => Model::file(path, seal.as_deref()),
        }
    }
}

/// Whether a model is as it was sealed.
#[pyfunction]
pub fn onnx_is_intact(py: Python<'_>, model: Source, seal: PathBuf) -> PyResult<bool> {
    unlocked::run(py, || Ok(model.open(Some(seal))?.is_intact()))
}

/// The time in which one session is made.
#[pyclass(frozen, module = "bitmend._native")]
pub struct OnnxLoading(Mutex<Option<Loading>>);

fn ended() -> PyErr {
    PyRuntimeError::new_err("the loading has ended")
}

#[pymethods]
impl OnnxLoading {
    /// `options` are changed, and must serve that one session only.
    #[new]
    fn new(model: Source, seal: Option<PathBuf>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let has_arena = options.getattr("enable_cpu_mem_arena")?.extract()?;
        let threads = options.getattr("intra_op_num_threads")?.extract().unwrap_or(0);
        let (py, (raw, options)) = (options.py(), meet(options)?);
        let (raw, request) = (AtomicPtr::new(raw), Request { options, has_arena, threads });
        let start = || {
            let prepared = Prepared::new(&model.open(seal)?, Arc::new(request))?;
            // SAFETY: the request is a copy of these options, and the package uses them once.
            unsafe { prepared.start(raw.into_inner()) }
        };
        Ok(Self(Mutex::new(Some(py.detach(start).map_err(refusal)?))))
    }

    fn model<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, lock(&self.0).as_ref().ok_or_else(ended)?.model()))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<OnnxMemory> {
        let loading = lock(&self.0).take().ok_or_else(ended)?;
        py.detach(|| loading.finish()).map(OnnxMemory).map_err(refusal)
    }

    /// Lets other threads make their sessions, whether or not this one has finished.
    fn close(&self) {
        drop(lock(&self.0).take());
    }
}

/// A region's name, address, number of elements and dtype.
type Block = (String, usize, usize, &'static str);

fn config(settings: Settings, include: &[String], exclude: &[String]) -> PyResult<Config> {
    let config = checked(settings.config())?;
    let config = include.iter().map(String::as_str).fold(config, Config::include);
    Ok(exclude.iter().map(String::as_str).fold(config, Config::exclude))
}

/// Fails unless a guard could have these settings.
#[pyfunction]
pub fn onnx_check(settings: Settings) -> PyResult<()> {
    checked(settings.config().and_then(|config| load::check(&config)))
}

/// The guard of a session whose weights are out of reach.
#[pyfunction]
pub fn onnx_unreached(reason: String, settings: Settings) -> PyResult<Guard> {
    Ok(Guard(Arc::new(checked(load::unreached(reason, config(settings, &[], &[])?))?)))
}

/// The memory that a session computes from.
#[pyclass(frozen, module = "bitmend._native")]
pub struct OnnxMemory(Memory);

#[pymethods]
impl OnnxMemory {
    fn guard(
        &self,
        settings: Settings,
        include: Vec<String>,
        exclude: Vec<String>,
        heal_from_file: bool,
    ) -> PyResult<Guard> {
        let config = config(settings, &include, &exclude)?;
        Ok(Guard(Arc::new(checked(self.0.guard(config, heal_from_file))?)))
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

    fn is_repeatable(&self) -> bool {
        self.0.is_repeatable()
    }

    fn can_reload(&self) -> bool {
        self.0.can_reload()
    }

    fn shrink_arena(&self, py: Python<'_>) -> PyResult<()> {
        unlocked::run(py, || self.0.shrink_arena())
    }

    fn close(&self) {
        self.0.close();
    }
}

/// What faults may strike: the weights of a session, or memory that Python has described.
#[derive(FromPyObject)]
pub enum Regions {
    Of(Py<OnnxMemory>),
    Described(Vec<Described>),
}

impl Regions {
    pub fn session(&self) -> Option<Memory> {
        if let Self::Of(memory) = self { Some(memory.get().0.clone()) } else { None }
    }

    pub fn list(self) -> PyResult<Vec<Region>> {
        match self {
            Self::Of(memory) => Ok(memory.get().0.regions()),
            Self::Described(regions) => convert::regions(regions),
        }
    }
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("OnnxRefused", module.py().get_type::<OnnxRefused>())?;
    module.add_class::<OnnxLoading>()?;
    module.add_class::<OnnxMemory>()?;
    module.add_function(wrap_pyfunction!(onnx_entries, module)?)?;
    module.add_function(wrap_pyfunction!(onnx_check, module)?)?;
    module.add_function(wrap_pyfunction!(onnx_is_intact, module)?)?;
    module.add_function(wrap_pyfunction!(onnx_unreached, module)?)
}
