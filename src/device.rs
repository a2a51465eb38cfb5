//! Where memory lives, and the stream on which work for it is queued.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;
use crate::support::text::printable;

/// Where a region lives. Parses from `cpu`, `cuda` and `cuda:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| {
            Error::Device(format!("unknown device `{}`; use cpu, cuda or cuda:N", printable(text)))
        })
    }
}

/// The stream on which a device's forward runs, so that the scan is queued ahead of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub(crate) device: Device,
    pub(crate) handle: usize,
}

impl Stream {
    /// Wraps a raw `CUstream` of the CUDA device with this ordinal.
    ///
    /// # Safety
    ///
    /// `handle` is 0 (the default stream) or a stream of that device's primary context that
    /// outlives every scan queued on it.
    pub unsafe fn cuda(ordinal: usize, handle: usize) -> Self {
        Self { device: Device::Cuda(ordinal), handle }
    }
}
