//! A session whose weights are known, with no guard yet.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use ort::AsPointer;

use super::allocator::Allocator;
use super::ledger::Census;
use super::optimised::Optimised;
use super::tensor::{Port, Tensor, Value};
use super::{Options, check, library, sealed};
use crate::backend::{self, cpu::Isa};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::region::Region;
use crate::support::text::printable;

/// An unguarded session. Campaigns put guards of their own on its weights.
pub struct Engine {
    /// Before the allocator, through which it frees its weights.
    session: ort::session::Session,
    allocator: Arc<Allocator>,
    pub(super) census: Census,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    options: Options,
    /// The model's file and its seal, if it was checked against one.
    pub(super) sealed: Option<(PathBuf, PathBuf)>,
}

impl Engine {
    /// Optimises the model and loads it.
    pub fn new(model: &Path, options: &Options) -> Result<Self> {
        options.validate()?;
        if !model.metadata().map_err(|error| Error::file(model, error))?.is_file() {
            return Err(Error::file(model, "not a file; name the model's .onnx file"));
        }
        library::load(options.library.as_deref())?;
        let optimised = Arc::new(Optimised::new(model, options)?);
        release_free_memory();
        let allocator = Allocator::new(options)?;
        let (session, census) = allocator.load(&optimised, options)?;
        drop(optimised);
        release_free_memory();
        let inputs = session.inputs().iter().map(Port::of).collect::<Result<_>>()?;
        let outputs = session.outputs().iter().map(Port::of).collect::<Result<_>>()?;
        Ok(Self {
            session,
            allocator,
            census,
            inputs,
            outputs,
            options: options.clone(),
            sealed: None,
        })
    }

    /// Adds what any guard over these weights has to know.
    pub fn adapt(&self, mut config: Config) -> Config {
        let options = Options { intra_threads: 1, parallel: false, ..self.options.clone() };
        let checked = self.sealed.clone();
        // Only the engine knows how it packs weights, so a backup is loaded as the model was.
        config.backup_loader = Some(Arc::new(move |path| {
            let seal = checked.as_ref().filter(|(model, _)| model == path).map(|(_, seal)| &**seal);
            let (engine, _) = sealed::load(path, seal, &options)?;
            Ok((engine.regions(), Box::new(engine)))
        }));
        config.owns_pages = true;
        // torch's team would still be spinning when the engine's threads start.
        config.engine.get_or_insert(backend::Engine::CpuWithoutTorch(Isa::best()));
        config
    }

    /// What a run has to be given.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What a run can give.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The memory that it computes from, which is valid for as long as it lives.
    pub fn regions(&self) -> Vec<Region> {
        self.census.found.iter().map(|found| found.region.clone()).collect()
    }

    /// The names of the kernels and matrices, in the order in which an input meets them.
    pub fn layers(&self) -> Vec<String> {
        let layers = self.census.found.iter().filter(|found| found.is_layer);
        layers.map(|found| found.region.name().into()).collect()
    }

    /// Each weight that [`Self::regions`] lacks, with the reason, and its bytes if they are known.
    pub fn out_of_reach(&self) -> &BTreeMap<String, (String, Option<usize>)> {
        &self.census.out_of_reach
    }

    pub(super) fn has_let_go(&self) -> bool {
        self.allocator.has_let_go()
    }

    /// Computes the named outputs, or all if none is named.
    pub fn run(&self, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Result<Vec<Tensor<'static>>> {
        let wanted = match outputs {
            [] => self.outputs.iter().collect(),
            names => names.iter().map(|name| self.output(name)).collect::<Result<Vec<_>>>()?,
        };
        let is_given = |port: &Port| inputs.iter().any(|(name, _)| *name == port.name);
        if let Some(missing) = self.inputs.iter().find(|port| !is_given(port)) {
            let (missing, all) = (printable(&missing.name), names(&self.inputs));
            return Err(Error::Invalid(format!(
                "input `{missing}` is missing; the model takes {all}"
            )));
        }
        let input_names = c_strings(inputs.iter().map(|&(name, _)| name))?;
        let output_names = c_strings(wanted.iter().map(|port| &*port.name))?;
        let lent = inputs.iter().map(|(_, tensor)| tensor.lend(&self.allocator));
        let lent = lent.collect::<Result<Vec<_>>>()?;
        let given: Vec<_> = lent.iter().map(|value| value.raw.cast_const()).collect();
        let mut made = vec![null_mut(); wanted.len()];
        // `ort`'s own method needs the session to itself, for the sake of other providers. The CPU
        // provider takes runs from many threads at once, as in the engine's Python package.
        // SAFETY: each list has the length that is passed with it, and outlives the call.
        let ran = unsafe {
            check((ort::api().Run)(
                self.session.ptr().cast_mut(),
                null(),
                pointers(&input_names).as_ptr(),
                given.as_ptr(),
                given.len(),
                pointers(&output_names).as_ptr(),
                made.len(),
                made.as_mut_ptr(),
            ))
        };
        // SAFETY: the engine gave these values away, or left them null.
        let own = |raw| unsafe { Value::new(raw, &self.allocator) };
        let made: Vec<_> = made.into_iter().map(own).collect();
        ran?;
        let mut tensors = Vec::new();
        for (value, port) in made.into_iter().zip(wanted) {
            tensors.push(Tensor::output(value, port.dtype, inputs, &tensors)?);
        }
        Ok(tensors)
    }

    fn output(&self, name: &str) -> Result<&Port> {
        self.outputs.iter().find(|port| port.name == name).ok_or_else(|| {
            let (name, all) = (printable(name), names(&self.outputs));
            Error::Invalid(format!("there is no output `{name}`; the model gives {all}"))
        })
    }
}

fn names(ports: &[Port]) -> String {
    printable(&ports.iter().map(|port| &*port.name).collect::<Vec<_>>().join(", "))
}

fn c_strings<'a>(names: impl Iterator<Item = &'a str>) -> Result<Vec<CString>> {
    let unknown = |name| Error::Invalid(format!("the model has no `{}`", printable(name)));
    names.map(|name| CString::new(name).map_err(|_| unknown(name))).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

/// Loading leaves several copies of the weights behind as free memory, which glibc would keep.
fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
