//! ONNX Runtime, with its weights guarded.

mod allocator;
mod engine;
mod flatbuffer;
mod ledger;
mod library;
mod optimised;
mod options;
mod original;
mod session;
mod tensor;

#[doc(hidden)]
pub use self::engine::Engine;
pub use self::options::{Optimization, Options};
pub use self::session::Session;
pub use self::tensor::{Axis, Element, Port, Tensor};
use crate::error::{Error, Result};
use crate::text::printable;

/// The engine's error, on one line.
fn failed<R>(error: ort::Error<R>) -> Error {
    let message = printable(&error.message().split_whitespace().collect::<Vec<_>>().join(" "));
    match error.code() {
        ort::ErrorCode::InvalidArgument => Error::Invalid(message),
        _ => Error::Model(message),
    }
}

/// # Safety
///
/// The status has just been returned by the C API.
unsafe fn check(status: ort::sys::OrtStatusPtr) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { ort::Error::result_from_status(status) }.map_err(failed)
}
