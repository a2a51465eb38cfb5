//! The options of every subcommand that runs a model. They parse in any build, so that the help is
//! the same everywhere and a build without libtorch can say what it lacks.

use std::path::PathBuf;

use crate::device::Device;

#[derive(clap::Args)]
#[cfg_attr(not(feature = "models"), allow(dead_code))]
pub(super) struct ModelArgs {
    /// resnet18, resnet34, resnet50, resnet101, resnet152, a TorchScript file, or FILE.onnx
    #[arg(long, default_value = Self::USUAL_MODEL)]
    pub(super) model: PathBuf,
    /// The ResNet's weights [default: timm's ImageNet weights, from huggingface.co]
    #[arg(long, value_name = "FILE")]
    pub(super) weights: Option<PathBuf>,
    /// cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub(super) device: Device,
    /// The type of the weights in memory [default: f32, or a TorchScript file's own]
    #[arg(long)]
    pub(super) dtype: Option<Precision>,
}

impl ModelArgs {
    pub(super) const USUAL_MODEL: &str = "resnet50";

    /// The model, unless this build lacks the engine that `subcommand` would need for it.
    #[cfg(feature = "models")]
    pub(super) fn choice(&self, subcommand: &str) -> crate::Result<crate::cli::zoo::Choice> {
        let dtype = self.dtype.map(|dtype| match dtype {
            Precision::F32 => crate::DType::F32,
            Precision::F16 => crate::DType::F16,
            Precision::Bf16 => crate::DType::BF16,
            Precision::F64 => crate::DType::F64,
        });
        let (model, weights) = (self.model.clone(), self.weights.clone());
        let choice = crate::cli::zoo::Choice { model, weights, device: self.device, dtype };
        match choice.is_onnx() {
            true if !cfg!(feature = "onnx") => Err(crate::Error::file(
                choice.model,
                "this build cannot run ONNX models; build with `--features onnx`",
            )),
            false if !cfg!(feature = "torch") => Err(needs_torch(subcommand)),
            _ => Ok(choice),
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Precision {
    F32,
    F16,
    Bf16,
    F64,
}

pub(super) fn needs_torch(subcommand: &str) -> crate::Error {
    let takes_onnx = cfg!(feature = "onnx") && subcommand != "demo";
    crate::Error::Invalid(format!(
        "`{subcommand}` needs {}libtorch, which this build lacks; in Bitmend's source folder run \
         `scripts/bitmend {subcommand}`, or build with `--features torch`",
        if takes_onnx { "--model FILE.onnx, or else " } else { "" }
    ))
}
