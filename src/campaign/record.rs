//! What is kept of one trial under one policy.

use serde::{Deserialize, Serialize};

/// How a trial ended under one policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    FaultFree,
    Corrected,
    Detected,
    Masked,
    Silent,
}

/// One trial under one policy: a line of `trials.jsonl`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub(crate) trial: u64,
    pub(crate) fault: String,
    /// The injector's seed for this trial.
    pub(crate) seed: u64,
    pub(crate) policy: String,
    pub(crate) outcome: Outcome,
    /// The bits of the weights that changed.
    pub(crate) flips: u64,
    /// The words of this policy's check data that were struck.
    pub(crate) check_words: u64,
    /// Where the flip was, if there was exactly one.
    pub(crate) site: Option<Site>,
    pub(crate) approximate: bool,
    /// The answers that differ from the clean ones, and those that match their labels.
    pub(crate) changed: u64,
    pub(crate) correct: u64,
    pub(crate) repair_ms: Option<f64>,
    /// Why the model itself gave no answer.
    pub(crate) error: Option<String>,
    /// The bits of layers' outputs that were to flip, over all inputs; 0 if no forward ran.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) activation_flips: u64,
    /// One for each input, under `activations=1` with no fault in the weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) activation_sites: Vec<ActivationSite>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Site {
    pub tensor: String,
    pub index: usize,
    pub bit: u8,
    /// Given if the model has weights of several types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
}

/// An input's only flip: the layer's number in the manifest, the bit, and whether the answer
/// changed silently. There are many, so they are stored as arrays.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ActivationSite(pub u32, pub u8, pub bool);

impl ActivationSite {
    pub fn layer(&self) -> usize {
        self.0 as usize
    }

    pub fn bit(&self) -> u8 {
        self.1
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
