//! The guard's promises on the real ResNet-50 and ResNet-18, and the tch adapter. The weights are
//! downloaded once. Each test starts with `memory::alone()`, since one of them counts allocations.

mod adapter;
mod exact;
mod memory;
#[path = "../command/python.rs"]
mod python;
mod real;
#[path = "../scenario/mod.rs"]
mod scenario;
mod scenarios;
#[path = "../tools/mod.rs"]
mod tools;
mod updates;
mod zscore;
