//! ONNX Runtime, with its weights guarded. Start at [`Session`].
//!
//! The engine's library is loaded when the first session is made: from [`Options::library`], or else
//! `ORT_DYLIB_PATH`, the `onnxruntime` wheel of the `python3` on the path, or the system's folders.
//!
//! The engine reports usage over the network unless `ORT_DISABLE_TELEMETRY` is set, so the first
//! session sets it. A program whose C threads read the environment should be started with it set.

mod engine;
mod library;
#[doc(hidden)]
pub mod load;
mod options;
mod session;
mod tensor;

#[doc(hidden)]
pub use self::engine::Engine;
pub use self::options::{Optimization, Options};
pub use self::session::Session;
pub use self::tensor::{Axis, Element, Port, Tensor};
