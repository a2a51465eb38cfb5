//! Runs single trials: inject, defend, compare with the kept copy, answer, restore.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::Path;

use super::activations::{self, Flip, Outputs, Verdict};
use super::cells::Targets;
use super::coverage::Coverage;
use super::defence::{Claim, Defence, Sealed};
use super::kept::{Differences, Kept};
use super::manifest::Manifest;
use super::record::{ActivationSite, Outcome, Record, Site};
use super::sweep::Cell;
use super::{Plan, Score, Workload};
use crate::backend::memory;
use crate::campaign::fault::{self, Change, Strike};
use crate::code::mix;
use crate::config::Policy;
use crate::error::{Error, Result};
use crate::region::Region;
use crate::support::text::printable;

/// How many of the last passes are remembered. Policies often leave the very same damage.
const REMEMBERED: usize = 4;

/// All that the answers of one pass over the inputs depend on.
#[derive(PartialEq)]
struct Pass {
    damage: Differences,
    flips: Vec<Flip>,
    clamp: bool,
}

/// How a pass went.
#[derive(Clone)]
struct Answers {
    score: Score,
    /// One for each input, if the pass went through the layers' outputs.
    verdicts: Vec<Verdict>,
}

/// A trial under each policy, and what its fault did.
#[derive(serde::Serialize)]
pub(crate) struct Replay {
    pub results: Vec<Record>,
    pub changes: Vec<Change>,
    pub activations: Vec<Flip>,
}

/// A workload that is ready for trials.
pub struct Trials<W> {
    /// Before the workload, so that guards are dropped before the memory that they point at.
    defences: Vec<Defence>,
    workload: W,
    kept: Kept,
    targets: Targets,
    cells: Vec<Cell>,
    manifest: Manifest,
    passes: VecDeque<(Pass, Result<Answers, String>)>,
}

impl<W: Workload> Trials<W> {
    /// Checks the plan, and that `folder` holds no other campaign; then runs the clean model.
    pub fn new(mut workload: W, plan: &Plan, folder: Option<&Path>) -> Result<Self> {
        let mut description = workload.describe();
        plan.validate(&description.defences)?;
        let format = plan.format_in(folder)?;
        let mut weights = workload.weights();
        memory::mark_read_only(&mut weights);
        // SAFETY: the workload vouches for its weights, and is kept for as long as this is.
        let kept = unsafe { Kept::new(&weights)? };

        let mut targets = Targets {
            regions: weights.clone(),
            weights: weights.len(),
            layers: description.layers.clone(),
            outputs: Outputs::default(),
            quantized: format > 1,
        };
        if plan.needs_activations(&description.defences) {
            targets.outputs = workload.activations().ok_or_else(no_activations)?.outputs()?;
            require_unchanged(&kept)?;
        }
        if plan.check_data {
            // Only the size is used: each strike there is aimed at a policy's own check data.
            // SAFETY: as above.
            let exact =
                unsafe { Sealed::new(Policy::Exact, &workload, &description, &weights, plan)? };
            targets.regions.extend(exact.check_data);
        }
        let sweeps = targets.sweeps(plan, &kept)?;
        let coverage = Coverage::new(&kept, &description, &sweeps, &targets.outputs);
        let has_guard = plan.policies.iter().any(|name| name.parse::<Policy>().is_ok());
        description.warnings.extend(coverage.warnings(&sweeps, has_guard));
        let mut seen = BTreeSet::new();
        let cells = sweeps.into_iter().flat_map(|(_, cells)| cells);
        let cells: Vec<_> = cells.filter(|cell| seen.insert(cell.text.clone())).collect();
        let mut manifest = Manifest {
            format,
            bitmend: env!("CARGO_PKG_VERSION").into(),
            plan: plan.clone(),
            faults: cells.iter().map(|cell| cell.text.clone()).collect(),
            weights_hash: kept.hash(),
            dtype: targets.dtype(),
            coverage: Some(coverage),
            workload: description,
            clean_correct: 0,
        };
        manifest.validate()?;
        folder.map(|folder| manifest.resumes(folder)).transpose()?;

        let clean = workload.baseline()?;
        manifest.clean_correct = clean.correct;
        manifest.workload.warnings.extend(clean.warning(&manifest.workload));
        require_unchanged(&kept)?;
        // The clean answers may have given the workload more to warn of.
        let late = workload.describe().warnings.into_iter();
        let late: Vec<_> = late.filter(|text| !manifest.warnings().contains(text)).collect();
        manifest.workload.warnings.extend(late);
        // SAFETY: as above.
        let defence = |name: &String| unsafe {
            Defence::new(name, &workload, &manifest.workload, &weights, &kept, plan)
        };
        let defences = plan.policies.iter().map(defence).collect::<Result<_>>()?;
        Ok(Self { defences, workload, kept, targets, cells, manifest, passes: VecDeque::new() })
    }

    /// What the results depend on.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Runs a trial under each policy. Even after an error, the weights are clean.
    pub fn run(&mut self, trial: u64) -> Result<Vec<Record>> {
        Ok(self.replay(trial)?.results)
    }

    /// [`Self::run`], and what the trial's fault changed.
    pub(crate) fn replay(&mut self, trial: u64) -> Result<Replay> {
        let last = self.manifest.trials() - 1;
        if trial > last {
            return Err(Error::Invalid(format!("there is no trial {trial}; the last is {last}")));
        }
        let cell = self.cells[self.manifest.fault_of(trial)].clone();
        // 53 bits, which is all that some readers of JSON keep.
        let seed = mix(mix(!self.manifest.plan.seed).wrapping_add(trial)) >> 11;
        let check_data = &self.targets.regions[self.targets.weights..];
        let is_check_data = |strike: &Strike| check_data.iter().any(|r| r.name == strike.tensor);
        let (on_check_data, on_weights): (Vec<_>, Vec<_>) =
            self.targets.strikes(&self.kept, &cell, seed)?.into_iter().partition(is_check_data);
        let flips = self.targets.flips(&cell, seed)?;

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
                activation_flips: 0,
                activation_sites: Vec::new(),
            };
            if let Some(fault) = &cell.fault {
                // SAFETY: the strikes lie in the workload's weights and in a live guard's check data.
                let injection = unsafe {
                    fault::strike(aimed, fault)?;
                    fault::strike(on_weights.clone(), fault)?
                };
                record.flips = injection.flipped_bits();
                changes = injection.changes;
            }
            if let [Change { tensor, index, old_bits, new_bits, .. }] = &changes[..] {
                let bit = (old_bits ^ new_bits).trailing_zeros() as u8;
                record.site = (record.flips == 1 && flips.is_empty()).then(|| Site {
                    tensor: tensor.clone(),
                    index: *index,
                    bit,
                    dtype: self.dtype_if_mixed(tensor),
                });
            }
            if record.flips + record.check_words > 0 || !flips.is_empty() {
                let verdicts = self.run_policy(policy, &changes, &flips, &mut record)?;
                if cell.fault.is_none() && flips.len() == verdicts.len() {
                    record.activation_sites = self.sites(&flips, &verdicts);
                }
            }
            records.push(record);
        }
        Ok(Replay { results: records, changes, activations: flips })
    }

    fn dtype_if_mixed(&self, tensor: &str) -> Option<String> {
        let region = self.targets.regions.iter().find(|region| region.name == tensor)?;
        let is_mixed = self.targets.quantized && self.manifest.dtype.contains(',');
        is_mixed.then(|| region.dtype.to_string())
    }

    /// There is one flip and one verdict for each input.
    fn sites(&self, flips: &[Flip], verdicts: &[Verdict]) -> Vec<ActivationSite> {
        let numbers: HashMap<_, _> = self.manifest.activation_layers().iter().zip(0..).collect();
        let site = |(flip, verdict): (&Flip, &Verdict)| {
            ActivationSite(numbers[&flip.layer], flip.bit, verdict.changed)
        };
        flips.iter().zip(verdicts).map(site).collect()
    }

    /// Applies one policy to the damage, notes what comes of it, and restores the weights.
    fn run_policy(
        &mut self,
        policy: usize,
        changes: &[Change],
        flips: &[Flip],
        record: &mut Record,
    ) -> Result<Vec<Verdict>> {
        // SAFETY: the copy is of this workload's weights, and so are the changes.
        let claim = unsafe { self.defences[policy].apply(&mut self.workload, &self.kept, changes) };
        let claim = self.unless_moved(claim)?;
        let damage = self.kept.differences()?;
        let answers = match claim {
            // Whole weights give the clean answers only if no activation is struck.
            Ok(Claim { detected: false, .. }) if !(damage.is_empty() && flips.is_empty()) => {
                record.activation_flips = flips.len() as u64;
                let clamp = matches!(self.defences[policy], Defence::ClampActivations);
                self.answer(Pass { damage, flips: flips.to_vec(), clamp }).map(Some)
            }
            _ => self.kept.restore(&damage).map(|()| None),
        };
        let claim = claim?;
        self.defences[policy].reset(&claim)?;

        (record.approximate, record.repair_ms) = (claim.approximate, claim.milliseconds);
        let Answers { score, verdicts } = match answers? {
            None if !claim.detected => {
                record.outcome = Outcome::Corrected;
                return Ok(Vec::new());
            }
            Some(Ok(answers)) => answers,
            no_answer => {
                (record.outcome, record.correct) = (Outcome::Detected, 0);
                record.error = no_answer.and_then(Result::err);
                return Ok(Vec::new());
            }
        };
        (record.changed, record.correct) = (score.changed, score.correct);
        record.error = verdicts.iter().find_map(|verdict| verdict.error.clone());
        // One input's error does not excuse another's wrong answer.
        record.outcome = match (score.changed, &record.error) {
            (1.., _) => Outcome::Silent,
            (0, Some(_)) => Outcome::Detected,
            (0, None) => Outcome::Masked,
        };
        Ok(verdicts)
    }

    /// Fails at once if a failure has taken the weights with it, so that they are not restored.
    fn unless_moved<T>(&self, result: Result<T>) -> Result<Result<T>> {
        let place = |region: &Region| (region.device, region.extent());
        let weights = self.targets.regions[..self.targets.weights].iter().map(place);
        match result {
            Err(error) if !self.workload.weights().iter().map(place).eq(weights) => Err(error),
            result => Ok(result),
        }
    }

    /// The answers, or the model's complaint about its damaged weights. It restores them.
    fn answer(&mut self, pass: Pass) -> Result<Result<Answers, String>> {
        if let Some((_, known)) = self.passes.iter().find(|(known, _)| *known == pass) {
            return self.kept.restore(&pass.damage).map(|()| known.clone());
        }
        let answers = evaluate(&mut self.workload, &self.kept.damaged(&pass.damage), &pass);
        let answers = self.unless_moved(answers)?;
        // Not only the known damage: a damaged model may have written to itself.
        self.kept.restore(&self.kept.differences()?)?;
        let answers = match answers {
            // Only if the clean model works were the faults to blame.
            Err(Error::Model(error)) => self.workload.baseline().map(|_| Err(error))?,
            answers => Ok(answers?),
        };
        self.passes.truncate(REMEMBERED - 1);
        self.passes.push_front((pass, answers.clone()));
        Ok(answers)
    }
}

fn evaluate(workload: &mut impl Workload, damaged: &[&str], pass: &Pass) -> Result<Answers> {
    if pass.flips.is_empty() && !pass.clamp {
        return Ok(Answers { score: workload.evaluate(damaged)?, verdicts: Vec::new() });
    }
    let activations = workload.activations().ok_or_else(no_activations)?;
    let verdicts = activations.evaluate_inputs(damaged, &pass.flips, pass.clamp)?;
    Ok(Answers { score: Score::of(&verdicts), verdicts })
}

fn no_activations() -> Error {
    Error::Invalid(format!(
        "activations= and policy `{}` need the layers' outputs, which only the built-in ResNets \
         and eager PyTorch models expose",
        activations::CLAMP
    ))
}

/// Restores the weights and fails, if a clean forward has written to them.
fn require_unchanged(kept: &Kept) -> Result<()> {
    let changed = kept.differences()?;
    let Some(&tensor) = kept.damaged(&changed).first() else { return Ok(()) };
    kept.restore(&changed)?;
    Err(Error::Invalid(format!(
        "the forward itself changes {}; put the model in evaluation mode",
        printable(tensor)
    )))
}
