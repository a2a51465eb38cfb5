//! The model after the engine has fused and reordered it, with its weights in a file apart.

use std::path::Path;

use super::api::{RawSession, SessionOptions, Side, call, os_string};
use super::lend::Given;
use super::original::Original;
use super::scratch::ScratchFile;
use super::sealed::Model;
use super::truncation;
use crate::checkpoint::Input;
use crate::error::{Error, Result};

pub(super) struct Optimised {
    /// An ONNX model.
    pub model: Vec<u8>,
    /// Its external data.
    pub data: ScratchFile,
    /// The inputs that a plain session asks for.
    pub inputs: Vec<String>,
    pub original: Original,
    pub given: Given,
}

impl Optimised {
    /// What the engine refuses is an [`Error::Model`].
    pub fn new(model: &Model, options: &SessionOptions) -> Result<Self> {
        let (original, files) = open(model);
        let given = Given::find(options, &original)?;
        let (saved, data) = (ScratchFile::new()?, ScratchFile::new()?);
        let options = for_saving(options, model, &saved.path, &data.path)?;
        let path = model.path.as_deref().unwrap_or(Path::new("the model"));
        let session = truncation::survive(|| match &model.bytes {
            Some(bytes) => RawSession::from_bytes(bytes, &options),
            None => RawSession::from_file(path, &options),
        });
        files.iter().try_for_each(Input::check_unchanged)?;
        let session = session.ok_or_else(|| Error::file(path, "shrank while it was being read"))?;
        let inputs = session.and_then(|session| session.names(Side::Inputs)).map_err(refused)?;
        Ok(Self { model: saved.read_all()?, data, inputs, original, given })
    }
}

/// The engine calls many a model that it cannot load an invalid argument.
pub(super) fn refused(error: Error) -> Error {
    match error {
        Error::Invalid(why) => Error::Model(why),
        error => error,
    }
}

pub(super) fn read_original(bytes: &[u8]) -> Original {
    Original::read(bytes.len(), &|range| bytes.get(range).unwrap_or_default().into())
}

/// Reads the model, and opens its files in order to see later whether they have changed. One that
/// cannot be opened is left for the engine to complain of.
fn open(model: &Model) -> (Original, Vec<Input>) {
    if let Some(bytes) = &model.bytes {
        return (read_original(bytes), Vec::new());
    }
    let Some(input) = model.path.as_ref().and_then(|path| Input::open(path).ok()) else {
        return Default::default();
    };
    let original = Original::read(input.len(), &|range| input.read(range).unwrap_or_default());
    let paths = original.files.iter().map(|name| input.path.with_file_name(name));
    let mut files: Vec<_> =
        paths.zip(1..).flat_map(|(path, n)| Input::open_nth(&path, n)).collect();
    files.push(input);
    (original, files)
}

/// For the session that optimises the model, and is never run.
fn for_saving(
    options: &SessionOptions,
    model: &Model,
    saved: &Path,
    data: &Path,
) -> Result<SessionOptions> {
    let mut options = options.copy()?.idle()?;
    options.save_to(saved)?;
    let data = data.file_name().unwrap_or_default().to_string_lossy();
    options.set("session.optimized_model_external_initializers_file_name", &data)?;
    options.set("session.optimized_model_external_initializers_min_size_in_bytes", "0")?;
    options.set("session.disable_prepacking", "1")?;
    options.reset("session.save_model_format", "ONNX")?;
    options.reset("session.save_external_prepacked_constant_initializers", "0")?;
    // It could take the allocator of a session that another thread is making.
    options.reset("session.use_env_allocators", "0")?;
    for (name, bytes) in &model.files {
        let (name, start) = (os_string(Path::new(name)), bytes.as_ptr().cast_mut().cast());
        // SAFETY: each list has one entry. The engine only reads the bytes, as the session is made.
        unsafe {
            let (runtime, raw, len) = (options.runtime, options.raw, bytes.len());
            call!(runtime, AddExternalInitializersFromMemory(raw, &name.as_ptr(), &start, &len, 1))?
        };
    }
    Ok(options)
}
