//! What this machine offers the guard.

use crate::backend::cpu::{Isa, Team};
pub use crate::backend::cuda::{CudaDevice, CudaSummary, cuda_summary};

/// How a guard made now would scan host memory.
#[derive(Debug, Clone)]
pub struct CpuSummary {
    /// The instruction set in use.
    pub isa: Isa,
    /// All that this CPU could use.
    pub available: Vec<Isa>,
    /// How many threads, and whose.
    pub threads: String,
}

/// How a guard made now would scan host memory.
pub fn cpu_summary() -> CpuSummary {
    let available = Isa::ALL.into_iter().filter(|isa| isa.is_available()).collect();
    CpuSummary { isa: Isa::best(), available, threads: Team::find(usize::MAX).to_string() }
}
