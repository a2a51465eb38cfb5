//! A policy of a campaign: what stands between a fault and the forward.

use std::sync::Arc;
use std::time::Instant;

use super::baselines::{self, Clamp};
use super::kept::Kept;
use super::{Description, Plan, Workload, activations};
use crate::campaign::fault::{Change, Place, Strike};
use crate::config::{Backup, Policy};
use crate::error::{Error, Result};
use crate::guard::{FixedRegions, Protected};
use crate::region::Region;

pub(super) enum Defence {
    Off,
    Guard(Box<Sealed>),
    Clamp(Clamp),
    Secded,
    /// It leaves the weights alone, and acts during the forward.
    ClampActivations,
    /// The workload's, by its name.
    Own(String),
}

pub(super) struct Sealed {
    guard: Protected,
    pub check_data: Vec<Region>,
    kept: Kept,
}

/// What a defence says that it did.
#[derive(Default)]
pub(super) struct Claim {
    pub detected: bool,
    pub approximate: bool,
    pub milliseconds: Option<f64>,
}

impl Sealed {
    /// # Safety
    ///
    /// As for [`Guard::new`](crate::Guard::new).
    pub unsafe fn new(
        policy: Policy,
        workload: &impl Workload,
        description: &Description,
        weights: &[Region],
        plan: &Plan,
    ) -> Result<Self> {
        let mut config = workload.adapt(plan.config().policy(policy));
        if let Some(backup) = plan.backup.as_ref().filter(|_| policy == Policy::Exact) {
            config = config.backup(Backup::named(backup));
        }
        config.seed = Some(plan.seed);
        // Injected faults are no news for the operator's log.
        config.on_line = Some(Arc::new(|line| {
            if line.kind == "backup" {
                line.trace();
            }
        }));
        let guarded = weights.iter().filter(|region| !description.unguarded.contains(&region.name));
        // SAFETY: passed on from the caller.
        let guard =
            Protected::new(unsafe { FixedRegions::new(guarded.cloned().collect()) }, config)?;
        let check_data = guard.with_seal(|seal| Ok(seal.check_data()))?;
        // SAFETY: the check data stays where it is, since the guard is never resealed.
        let kept = unsafe { Kept::new(&check_data)? };
        Ok(Self { guard, check_data, kept })
    }
}

impl Defence {
    /// # Safety
    ///
    /// As for [`Guard::new`](crate::Guard::new); `kept` is a copy of `weights`.
    pub unsafe fn new(
        name: &str,
        workload: &impl Workload,
        description: &Description,
        weights: &[Region],
        kept: &Kept,
        plan: &Plan,
    ) -> Result<Self> {
        Ok(match (name, name.parse()) {
            (_, Ok(policy)) => {
                // SAFETY: passed on from the caller.
                let sealed = unsafe { Sealed::new(policy, workload, description, weights, plan)? };
                Self::Guard(Box::new(sealed))
            }
            _ if description.defences.iter().any(|own| own == name) => Self::Own(name.into()),
            (activations::CLAMP, _) => Self::ClampActivations,
            ("clamp", _) => Self::Clamp(Clamp::new(kept)),
            ("secded", _) => Self::Secded,
            _ => Self::Off,
        })
    }

    /// Moves a strike on check data to the same word of this defence's, if it has that word.
    pub fn aim(&self, strike: &Strike) -> Option<Strike> {
        let Self::Guard(sealed) = self else { return None };
        let region = sealed.check_data.iter().find(|region| region.name == strike.tensor)?;
        let address = (strike.index < region.count()).then(|| region.address_of(strike.index))?;
        Some(Strike { place: Place { address, ..strike.place }, ..strike.clone() })
    }

    /// # Safety
    ///
    /// `kept` is a copy of the workload's weights, among which the changes lie.
    pub unsafe fn apply(
        &self,
        workload: &mut dyn Workload,
        kept: &Kept,
        changes: &[Change],
    ) -> Result<Claim> {
        let (start, mut claim) = (Instant::now(), Claim::default());
        match self {
            Self::Off | Self::ClampActivations => {}
            // SAFETY: passed on from the caller.
            Self::Clamp(clamp) => claim.approximate = unsafe { clamp.apply(changes)? },
            // SAFETY: passed on from the caller.
            Self::Secded => claim.detected = !unsafe { baselines::secded(kept, changes)? },
            Self::Own(name) => claim.detected = !workload.defend(name)?,
            Self::Guard(sealed) => match sealed.guard.scan(true) {
                Ok(report) => claim.approximate = report.approximate > 0,
                Err(Error::Integrity(_) | Error::WeightsChanged(_)) => claim.detected = true,
                Err(error) => return Err(error),
            },
        }
        if matches!(self, Self::Own(_) | Self::Guard(_)) {
            claim.milliseconds = Some(start.elapsed().as_secs_f64() * 1e3);
        }
        Ok(claim)
    }

    /// Makes a guard what it was when sealed. The weights are clean again.
    pub fn reset(&self, claim: &Claim) -> Result<()> {
        let Self::Guard(sealed) = self else { return Ok(()) };
        sealed.kept.restore(&sealed.kept.differences()?)?;
        if claim.detected || claim.approximate {
            // It forgets the tiles that it gave up when it sees them whole.
            sealed.guard.scan(true)?;
        }
        Ok(())
    }
}
