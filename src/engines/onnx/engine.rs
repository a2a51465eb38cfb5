//! A session whose weights are known, with no guard yet.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::load::api::{RawSession, Side, call};
use super::load::{Memory, Model, Prepared, in_file};
use super::tensor::{Port, Tensor, Value};
use super::{Options, library};
use crate::error::{Error, Result};
use crate::support::text::printable;

/// An unguarded session. Campaigns put guards of their own on its weights.
pub struct Engine {
    session: RawSession,
    memory: Memory,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Engine {
    /// Optimises the model and loads it. With a seal, its files are checked first.
    pub fn new(model: &Path, options: &Options, seal: Option<&Path>) -> Result<Self> {
        if !model.metadata().map_err(|error| Error::file(model, error))?.is_file() {
            return Err(Error::file(model, "not a file; name the model's .onnx file"));
        }
        let request = Arc::new(options.request(library::load(options.library.as_deref())?)?);
        let loaded = Prepared::new(&Model::file(model, seal)?, request).and_then(Prepared::load);
        let (session, memory) = loaded.map_err(|error| in_file(model, error))?;
        let inputs = Port::list(&session, Side::Inputs)?;
        let outputs = Port::list(&session, Side::Outputs)?;
        Ok(Self { session, memory, inputs, outputs })
    }

    /// The memory that it computes from.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// What a run has to be given.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What a run can give.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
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
        let runtime = self.session.runtime;
        let input_names = c_strings(inputs.iter().map(|&(name, _)| name))?;
        let output_names = c_strings(wanted.iter().map(|port| &*port.name))?;
        let lent = inputs.iter().map(|(_, tensor)| tensor.lend(runtime));
        let lent = lent.collect::<Result<Vec<_>>>()?;
        let given: Vec<_> = lent.iter().map(|value| value.raw.cast_const()).collect();
        let mut made = vec![null_mut(); wanted.len()];
        // SAFETY: each list has the length that is passed with it, and outlives the call.
        let ran = unsafe {
            call!(
                runtime,
                Run(
                    self.session.raw,
                    null(),
                    pointers(&input_names).as_ptr(),
                    given.as_ptr(),
                    given.len(),
                    pointers(&output_names).as_ptr(),
                    made.len(),
                    made.as_mut_ptr(),
                )
            )
        };
        // SAFETY: the engine gave these values away, or left them null.
        let own = |raw| unsafe { Value::new(raw, runtime) };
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

impl Drop for Engine {
    fn drop(&mut self) {
        self.memory.close();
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
