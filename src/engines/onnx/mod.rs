//! ONNX Runtime, with its weights guarded. Start at [`Session`].
//!
//! The engine's library is loaded when the first session is made: from [`Options::library`], or else
//! `ORT_DYLIB_PATH`, the `onnxruntime` wheel of the `python3` on the path, or the system's folders.
//!
//! The engine reports usage over the network unless `ORT_DISABLE_TELEMETRY` is set, so the first
//! session sets it. A program whose C threads read the environment should be started with it set.

mod allocator;
mod engine;
mod flatbuffer;
mod ledger;
mod library;
mod optimised;
mod options;
mod original;
mod sealed;
mod session;
mod tensor;

#[doc(hidden)]
pub use self::engine::Engine;
pub use self::options::{Optimization, Options};
pub use self::session::Session;
pub use self::tensor::{Axis, Element, Port, Tensor};
use crate::error::{Error, Result};
use crate::support::text::printable;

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
