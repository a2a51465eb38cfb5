//! Looks for flipped values in a checkpoint with nothing to compare it with.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use super::output::Output;
use super::{Checkpoint, Progress, Tensor};
use crate::error::Result;
use crate::parallel;
use crate::stats::{self, Bounds, Float, Summary};

/// The most suspects listed for one tensor. All are counted and repaired.
const LISTED_SUSPECTS: usize = 64;
const PIECE_BYTES: usize = 1 << 20;

/// What the audit says of one tensor. Those that are not of a float type have no statistics.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct TensorAudit {
    pub name: String,
    pub dtype: &'static str,
    pub count: usize,
    pub median: Option<f64>,
    pub mad: Option<f64>,
    /// Among the finite values. With MAD = 0 there is no z-score, and there are no outliers.
    pub max_z: Option<f64>,
    /// Finite values past the threshold, suspects or not.
    pub outliers: u64,
    pub nan: u64,
    pub inf: u64,
    /// Under the first name only, if tensors are tied.
    pub suspects: u64,
    #[serde(skip)]
    pub listed: Vec<Suspect>,
    #[serde(skip)]
    judge: Option<Judge>,
}

/// A value that looks flipped.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Suspect {
    pub tensor: String,
    pub index: usize,
    pub old_bits: u64,
    pub new_bits: u64,
    pub value: f64,
    pub repair: f64,
    pub z: f64,
    /// The width of the bits, in bytes.
    #[serde(skip)]
    pub size: usize,
}

/// Tells one tensor's suspects, and their repairs.
#[derive(Debug, Clone, Copy)]
struct Judge {
    summary: Summary,
    bounds: Bounds,
    largest_inside: u64,
}

impl Judge {
    fn is_suspect(&self, bits: u64) -> bool {
        !self.bounds.contains(bits)
            && self.summary.is_suspect(self.bounds.float, bits, self.largest_inside)
    }

    /// The index, the bits and the repair of each suspect.
    fn suspects(self, elements: &[u8]) -> impl Iterator<Item = (usize, u64, u64)> {
        let all = self.bounds.float.dtype().elements(elements).enumerate();
        all.filter(move |&(_, bits)| self.is_suspect(bits))
            .map(move |(i, bits)| (i, bits, self.repair(bits)))
    }

    fn repair(&self, bits: u64) -> u64 {
        // With MAD = 0 the bounds hold the median alone, and a mask has other values too.
        let bounds = match self.summary.mad {
            0 if !self.bounds.float.is_finite(bits) => {
                Bounds { allowed: 0, ..Bounds::sealed(self.bounds.float, &self.summary, 1.0) }
            }
            _ => self.bounds,
        };
        bounds.repair(bits)
    }
}

/// Audits each tensor. A value is an outlier if its z-score is over `threshold`.
pub(crate) fn audit(
    checkpoint: &Checkpoint,
    threshold: f64,
    progress: Progress<'_>,
) -> Vec<TensorAudit> {
    let tensors = &checkpoint.tensors;
    let mut seen = HashMap::new();
    let firsts: Vec<usize> = (tensors.iter().enumerate())
        .map(|(number, tensor)| {
            *seen.entry((tensor.part, tensor.offset, &tensor.layout)).or_insert(number)
        })
        .collect();
    let mut audits = parallel::map(tensors.len(), |number| {
        let mut audit = TensorAudit::default();
        if firsts[number] == number {
            audit = audit_tensor(checkpoint, &tensors[number], threshold);
            progress(tensors[number].layout.extent);
        }
        audit
    });
    for (number, first) in firsts.into_iter().enumerate().filter(|(number, first)| number != first)
    {
        let name = tensors[number].name.clone();
        audits[number] =
            TensorAudit { name, suspects: 0, listed: Vec::new(), ..audits[first].clone() };
    }
    audits
}

fn audit_tensor(checkpoint: &Checkpoint, tensor: &Tensor, threshold: f64) -> TensorAudit {
    let (name, dtype, count) = (tensor.name.clone(), tensor.type_name, tensor.layout.count);
    let mut audit = TensorAudit { name, dtype, count, ..TensorAudit::default() };
    let Some(float) = Float::of(tensor.layout.dtype) else { return audit };
    // Statistics do not depend on the order of the elements, so only a view needs a copy.
    let values = if tensor.layout.is_dense() {
        checkpoint.extent(tensor).into()
    } else {
        checkpoint.elements(tensor)
    };
    let summary = stats::summarise(float, &[&values]);
    let bounds = Bounds::within(float, &summary, threshold);
    (audit.nan, audit.inf) = (summary.nan, summary.positive_inf + summary.negative_inf);
    if summary.finite > 0 {
        (audit.median, audit.mad) =
            (Some(float.value(summary.median)), Some(float.value(summary.mad)));
        audit.max_z = (summary.mad != 0)
            .then(|| summary.z(float, summary.min).max(summary.z(float, summary.max)));
    }
    if audit.nan + audit.inf == 0 && bounds.contains(summary.min) && bounds.contains(summary.max) {
        return audit;
    }

    let pieces: Vec<&[u8]> = values.chunks(PIECE_BYTES).collect();
    let count = |test: &(dyn Fn(u64) -> bool + Sync)| {
        let outside = |piece| float.dtype().elements(piece).filter(|&bits| !bounds.contains(bits));
        parallel::map(pieces.len(), |i| {
            outside(pieces[i]).filter(|&bits| test(bits)).count() as u64
        })
        .iter()
        .sum()
    };
    let largest = parallel::map(pieces.len(), |i| stats::largest_inside(&[pieces[i]], &bounds));
    let judge = Judge { summary, bounds, largest_inside: largest.into_iter().max().unwrap_or(0) };
    if summary.mad != 0 {
        audit.outliers = count(&|bits| float.is_finite(bits));
    }
    if audit.nan + audit.inf > 0 || judge.is_suspect(summary.min) || judge.is_suspect(summary.max) {
        audit.suspects = count(&|bits| judge.is_suspect(bits));
    }
    if audit.suspects > 0 {
        let describe = |(index, old_bits, new_bits)| Suspect {
            tensor: tensor.name.clone(),
            index,
            old_bits,
            new_bits,
            value: float.value(old_bits),
            repair: float.value(new_bits),
            z: summary.z(float, old_bits),
            size: float.dtype().size(),
        };
        let listed = LISTED_SUSPECTS.min(audit.suspects as usize);
        audit.listed =
            judge.suspects(&checkpoint.elements(tensor)).take(listed).map(describe).collect();
        audit.judge = Some(judge);
    }
    audit
}

/// The tensors that lie in an entry of a zip archive which fails the archive's own checksum.
pub(crate) fn failed_checksums(checkpoint: &Checkpoint) -> Vec<String> {
    let failed: Vec<Vec<bool>> = (checkpoint.parts.iter())
        .map(|part| {
            // torch can be told to leave the checksums zero.
            let fails = |s: &super::Storage| {
                s.crc != 0 && s.crc != crc32fast::hash(&part.bytes[s.bytes.clone()])
            };
            parallel::map(part.storages.len(), |i| fails(&part.storages[i]))
        })
        .collect();
    let has_failed =
        |tensor: &&Tensor| storage_of(checkpoint, tensor).is_some_and(|i| failed[tensor.part][i]);
    checkpoint.tensors.iter().filter(has_failed).map(|tensor| tensor.name.clone()).collect()
}

fn storage_of(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<usize> {
    let storages = &checkpoint.parts[tensor.part].storages;
    let number = storages.partition_point(|storage| storage.bytes.end <= tensor.offset);
    (tensor.layout.count > 0 && number < storages.len()).then_some(number)
}

/// Writes a copy in which the suspects, and nothing else, are repaired.
pub(crate) fn repair(
    checkpoint: &Checkpoint,
    audits: &[TensorAudit],
    mut outputs: Vec<Output>,
    progress: Progress<'_>,
) -> Result<()> {
    for (output, part) in outputs.iter_mut().zip(&checkpoint.parts) {
        output.copy(&part.bytes, progress)?;
    }
    let mut touched = BTreeSet::new();
    for (tensor, audit) in checkpoint.tensors.iter().zip(audits) {
        let Some(judge) = audit.judge.filter(|_| audit.suspects > 0) else { continue };
        let (order, size) = (tensor.layout.at_zero(), tensor.layout.dtype.size());
        for (index, _, repair) in judge.suspects(&checkpoint.elements(tensor)) {
            outputs[tensor.part]
                .patch(tensor.offset + order.address_of(index), &repair.to_le_bytes()[..size])?;
        }
        touched.extend(storage_of(checkpoint, tensor).map(|storage| (tensor.part, storage)));
    }
    for (number, storage) in touched {
        let (part, output) = (&checkpoint.parts[number], &mut outputs[number]);
        let storage = &part.storages[storage];
        // A checksum that took in the damage follows the repair. One from before the damage stays,
        // and tells whether the repair was exact.
        if storage.crc == crc32fast::hash(&part.bytes[storage.bytes.clone()]) {
            let crc = output.crc(storage.bytes.clone())?.to_le_bytes();
            storage.crc_at.iter().try_for_each(|&at| output.patch(at, &crc))?;
        }
    }
    Output::finish(outputs)
}
