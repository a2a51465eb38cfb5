//! The adapters. Each says where its engine's weights are, and hands each forward to the guard.

#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "torch")]
pub(crate) mod torch;
