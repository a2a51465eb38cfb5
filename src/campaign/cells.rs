//! A plan's faults for one model: their sweeps written out, and where each strikes in a trial.

use std::collections::BTreeSet;

use super::activations::{Flip, Outputs};
use super::kept::Kept;
use super::sweep::{self, Cell, Names};
use super::{Plan, worst};
use crate::campaign::fault::parse::refuse;
use crate::campaign::fault::{self, Neighbours, Strike};
use crate::dtype::DType;
use crate::error::Result;
use crate::region::Region;
use crate::stats::Float;

/// All that faults are drawn over.
pub(super) struct Targets {
    /// The weights, and after them perhaps the check data of policy `exact`.
    pub regions: Vec<Region>,
    /// How many of the regions are weights.
    pub weights: usize,
    /// The layers' weights, for `worst=N`.
    pub layers: Vec<String>,
    /// Empty unless the plan needs them.
    pub outputs: Outputs,
    /// False for a campaign of format 1.
    pub quantized: bool,
}

impl Targets {
    /// Each fault of the plan with the cells that it stands for, all of which fit the model.
    pub fn sweeps<'a>(&self, plan: &'a Plan, kept: &Kept) -> Result<Vec<(&'a str, Vec<Cell>)>> {
        let weights = self.regions[..self.weights].iter().filter(|region| self.is_in_each(region));
        let tensors: Vec<_> = weights.map(Region::name).collect();
        let layers: Vec<_> = self.outputs.layers().into_iter().map(|(name, _)| name).collect();
        let sweep = |text: &'a String| {
            let (mut cells, mut misfit) = (Vec::new(), None);
            for cell in sweep::expand(text, Names { tensors: &tensors, layers: &layers })? {
                match self.strikes(kept, &cell, 0).and_then(|_| self.flips(&cell, 0)) {
                    Ok(_) => cells.push(cell),
                    // An int8 tensor has no exponent, and a zero point has no room for a burst.
                    Err(error) if cell.is_of_each && self.quantized => misfit = Some(error),
                    Err(error) => return Err(error),
                }
            }
            if cells.is_empty() {
                let what = if sweep::strikes_weights(text) { "tensor" } else { "layer" };
                return Err(misfit.unwrap_or_else(|| refuse(text, format!("no {what} matches"))));
            }
            Ok((&**text, cells))
        };
        plan.faults.iter().map(sweep).collect()
    }

    fn is_in_each(&self, region: &Region) -> bool {
        // BatchNorm has one, which no forward reads.
        let is_counter = region.dtype == DType::I64 && region.count() == 1;
        region.count() > 0 && (Float::of(region.dtype).is_some() || (self.quantized && !is_counter))
    }

    /// The types that the manifest names: the floats, and integers that make up 1% of the bytes.
    pub fn dtype(&self) -> String {
        let weights = self.regions[..self.weights].iter().filter(|region| region.count() > 0);
        let bytes = |dtype: Option<DType>| -> usize {
            let chosen = weights.clone().filter(|r| dtype.is_none_or(|dtype| r.dtype == dtype));
            chosen.map(|region| region.count() * region.dtype.size()).sum()
        };
        let counts = |dtype: &DType| {
            let is_index = matches!(dtype, DType::I64 | DType::Bool);
            Float::of(*dtype).is_some()
                || (self.quantized && !is_index && 100 * bytes(Some(*dtype)) >= bytes(None))
        };
        let dtypes = weights.clone().map(|region| region.dtype).filter(counts);
        Vec::from_iter(dtypes.map(DType::name).collect::<BTreeSet<_>>()).join(", ")
    }

    /// Where a cell strikes the regions.
    pub fn strikes(&self, kept: &Kept, cell: &Cell, seed: u64) -> Result<Vec<Strike>> {
        match (&cell.fault, cell.worst) {
            (None, _) => Ok(Vec::new()),
            (Some(fault), None) => {
                let weights = &self.regions[..self.weights];
                fault::draw(&self.regions, weights, fault, seed, Neighbours::InOrder)
            }
            (Some(fault), Some(count)) => {
                worst::strikes(kept, &self.layers, (&cell.text, fault), count, self.quantized)
            }
        }
    }

    /// Where a cell strikes the layers' outputs.
    pub fn flips(&self, cell: &Cell, seed: u64) -> Result<Vec<Flip>> {
        let Some(fault) = &cell.activations else { return Ok(Vec::new()) };
        fault.draw(&self.outputs, seed).map_err(|why| refuse(&cell.text, why))
    }
}
