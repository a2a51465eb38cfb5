//! Runs single trials: inject, defend, compare with the kept copy, answer, restore.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::defence::{Claim, Defence, Sealed};
use super::kept::{Differences, Kept};
use super::manifest::{FORMAT, Manifest};
use super::sweep::{self, Cell};
use super::{Plan, Score, Workload, worst};
use crate::backend::memory;
use crate::code::mix;
use crate::config::Policy;
use crate::error::{Error, Result};
use crate::fault::parse::refuse;
use crate::fault::{self, Change, Neighbours, Strike};
use crate::region::Region;
use crate::stats::Float;
use crate::text::printable;

/// How many of the last passes are remembered. Policies often leave the very same damage.
const REMEMBERED: usize = 4;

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
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Site {
    pub tensor: String,
    pub index: usize,
    pub bit: u8,
}

/// A workload that is ready for trials.
pub struct Trials<W> {
    /// Before the workload, so that guards are dropped before the memory that they point at.
    defences: Vec<Defence>,
    workload: W,
    kept: Kept,
    /// What faults are drawn over: the weights, and perhaps the check data of policy `exact`.
    space: Vec<Region>,
    weights: usize,
    cells: Vec<Cell>,
    manifest: Manifest,
    passes: VecDeque<(Differences, Result<Score, String>)>,
}

impl<W: Workload> Trials<W> {
    /// Checks the plan, and that `folder` holds no other campaign; then runs the clean model.
    pub fn new(mut workload: W, plan: &Plan, folder: Option<&Path>) -> Result<Self> {
        let description = workload.describe();
        plan.validate(&description.defences)?;
        let mut weights = workload.weights();
        memory::mark_read_only(&mut weights);
        // SAFETY: the workload vouches for its weights, and is kept for as long as this is.
        let kept = unsafe { Kept::new(&weights)? };
        let floats = weights.iter().filter(|r| Float::of(r.dtype).is_some() && r.count() > 0);
        let cells = cells(plan, &floats.clone().map(Region::name).collect::<Vec<_>>())?;
        let dtypes: BTreeSet<_> = floats.map(|region| region.dtype.name()).collect();
        let mut manifest = Manifest {
            format: FORMAT,
            bitmend: env!("CARGO_PKG_VERSION").into(),
            plan: plan.clone(),
            faults: cells.iter().map(|cell| cell.text.clone()).collect(),
            weights_hash: kept.hash(),
            dtype: Vec::from_iter(dtypes).join(", "),
            workload: description,
            clean_correct: 0,
        };
        manifest.validate()?;
        folder.map(|folder| manifest.resumes(folder)).transpose()?;

        let mut space = weights.clone();
        if plan.check_data {
            // Only the size is used: each strike there is aimed at a policy's own check data.
            // SAFETY: as above.
            space.extend(
                unsafe { Sealed::new(Policy::Exact, &workload, &weights, plan)? }.check_data,
            );
        }
        for cell in &cells {
            draw(&space, &kept, &manifest, cell, 0)?;
        }

        manifest.clean_correct = workload.baseline()?.correct;
        let changed = kept.differences()?;
        if let Some(tensor) = kept.damaged(&changed).first() {
            kept.restore(&changed)?;
            return Err(Error::Invalid(format!(
                "the forward itself changes {}; put the model in evaluation mode",
                printable(tensor)
            )));
        }
        // SAFETY: as above.
        let defence =
            |name: &String| unsafe { Defence::new(name, &workload, &weights, &kept, plan) };
        let defences = plan.policies.iter().map(defence).collect::<Result<_>>()?;
        let (weights, passes) = (weights.len(), VecDeque::new());
        Ok(Self { defences, workload, kept, space, weights, cells, manifest, passes })
    }

    /// What the results depend on.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Runs a trial under each policy. Even after an error, the weights are clean.
    pub fn run(&mut self, trial: u64) -> Result<Vec<Record>> {
        Ok(self.replay(trial)?.0)
    }

    /// [`Self::run`], and the weights that the trial's fault changed.
    pub(crate) fn replay(&mut self, trial: u64) -> Result<(Vec<Record>, Vec<Change>)> {
        let last = self.manifest.trials() - 1;
        if trial > last {
            return Err(Error::Invalid(format!("there is no trial {trial}; the last is {last}")));
        }
        let cell = self.cells[self.manifest.fault_of(trial)].clone();
        // 53 bits, which is all that some readers of JSON keep.
        let seed = mix(mix(!self.manifest.plan.seed).wrapping_add(trial)) >> 11;
        let is_check_data =
            |s: &Strike| self.space[self.weights..].iter().any(|r| r.name == s.tensor);
        let (on_check_data, on_weights): (Vec<_>, Vec<_>) =
            draw(&self.space, &self.kept, &self.manifest, &cell, seed)?
                .into_iter()
                .partition(is_check_data);

        let (mut records, mut changes) = (Vec::new(), Vec::new());
        for policy in 0..self.defences.len() {
            let aimed: Vec<_> = on_check_data
                .iter()
                .filter_map(|strike| self.defences[policy].aim(strike))
                .collect();
            let mut record = Record {
                trial,
                fault: cell.text.clone(),
                seed,
                policy: self.manifest.plan.policies[policy].clone(),
                outcome: Outcome::FaultFree,
                flips: 0,
                check_words: aimed.len() as u64,
                site: None,
                approximate: false,
                changed: 0,
                correct: self.manifest.clean_correct,
                repair_ms: None,
                error: None,
            };
            // SAFETY: the strikes lie in the workload's weights and in a live guard's check data.
            let injection = unsafe {
                fault::strike(aimed, &cell.fault)?;
                fault::strike(on_weights.clone(), &cell.fault)?
            };
            record.flips = injection.flipped_bits();
            changes = injection.changes;
            if let [Change { tensor, index, old_bits, new_bits, .. }] = &changes[..] {
                let bit = (old_bits ^ new_bits).trailing_zeros() as u8;
                record.site = (record.flips == 1).then(|| Site {
                    tensor: tensor.clone(),
                    index: *index,
                    bit,
                });
            }
            if record.flips + record.check_words > 0 {
                self.face(policy, &changes, &mut record)?;
            }
            records.push(record);
        }
        Ok((records, changes))
    }

    /// Lets one policy face the damage, notes what comes of it, and restores the weights.
    fn face(&mut self, policy: usize, changes: &[Change], record: &mut Record) -> Result<()> {
        // SAFETY: the copy is of this workload's weights, and so are the changes.
        let claim = unsafe { self.defences[policy].apply(&mut self.workload, &self.kept, changes) };
        let claim = self.unless_moved(claim)?;
        let left = self.kept.differences()?;
        let answers = match claim {
            Ok(Claim { detected: false, .. }) if !left.is_empty() => self.answer(left).map(Some),
            _ => self.kept.restore(&left).map(|()| None),
        };
        let claim = claim?;
        self.defences[policy].reset(&claim)?;

        (record.approximate, record.repair_ms) = (claim.approximate, claim.milliseconds);
        record.outcome = match answers? {
            None if claim.detected => Outcome::Detected,
            None => Outcome::Corrected,
            Some(Err(error)) => {
                record.error = Some(error);
                Outcome::Detected
            }
            Some(Ok(Score { changed, correct })) => {
                (record.changed, record.correct) = (changed, correct);
                if changed == 0 { Outcome::Masked } else { Outcome::Silent }
            }
        };
        if record.outcome == Outcome::Detected {
            record.correct = 0;
        }
        Ok(())
    }

    /// Fails at once if a failure has taken the weights with it, so that they are not restored.
    fn unless_moved<T>(&self, result: Result<T>) -> Result<Result<T>> {
        let place = |region: &Region| (region.device, region.extent());
        let weights = self.space[..self.weights].iter().map(place);
        match result {
            Err(error) if !self.workload.weights().iter().map(place).eq(weights) => Err(error),
            result => Ok(result),
        }
    }

    /// The score of the damaged weights, or the model's complaint about them. It restores them.
    fn answer(&mut self, damage: Differences) -> Result<Result<Score, String>> {
        if let Some((_, known)) = self.passes.iter().find(|(known, _)| *known == damage) {
            return self.kept.restore(&damage).map(|()| known.clone());
        }
        let score = self.workload.evaluate(&self.kept.damaged(&damage));
        let score = self.unless_moved(score)?;
        // Not only the known damage: a damaged model may have written to itself.
        self.kept.restore(&self.kept.differences()?)?;
        let answer = match score {
            // Only if the clean model works were the faults to blame.
            Err(Error::Model(error)) => self.workload.baseline().map(|_| Err(error))?,
            score => Ok(score?),
        };
        self.passes.truncate(REMEMBERED - 1);
        self.passes.push_front((damage, answer.clone()));
        Ok(answer)
    }
}

/// The plan's faults with their sweeps written out, each once.
fn cells(plan: &Plan, tensors: &[&str]) -> Result<Vec<Cell>> {
    let (mut cells, mut seen) = (Vec::new(), BTreeSet::new());
    for text in &plan.faults {
        let sweep = sweep::expand(text, tensors)?;
        if sweep.is_empty() {
            return Err(refuse(text, "no float tensor matches"));
        }
        cells.extend(sweep.into_iter().filter(|cell| seen.insert(cell.text.clone())));
    }
    Ok(cells)
}

fn draw(
    space: &[Region],
    kept: &Kept,
    manifest: &Manifest,
    cell: &Cell,
    seed: u64,
) -> Result<Vec<Strike>> {
    match cell.worst {
        Some(worst) => worst::strikes(kept, &manifest.workload.layers, cell, worst),
        None => fault::draw(space, &cell.fault, seed, Neighbours::InOrder),
    }
}
