//! A ResNet's answers while bits of its layers' outputs flip.
//!
//! An input joins the forward at the block that its first fault is in, and leaves it when a block
//! puts out the clean values again. Those that are under way are batched anew for each block.

use std::collections::HashMap;

use tch::{Kind, TchError, Tensor};

use super::images::Answer;
use super::workload::{Batch, answers};
use crate::campaign::activations::Flip;
use crate::cli::zoo::Resnet;

/// Batches whose inputs are pooled. More would fill the new batches better, and take more memory.
const POOLED: usize = 8;

/// The least and the greatest value of each layer's clean outputs.
pub(super) type Ranges = HashMap<String, (f64, f64)>;

/// One pass over all inputs.
pub(super) struct Pass<'a> {
    pub resnet: &'a Resnet,
    pub batches: &'a [Batch],
    /// Turns pixels into the input of the first stage.
    pub prepare: &'a dyn Fn(&Tensor) -> Result<Tensor, TchError>,
    pub clean: &'a [Answer],
    /// The stages with damaged weights.
    pub damaged: Vec<usize>,
    /// Sorted by input.
    pub flips: &'a [Flip],
    pub clamp: Option<&'a Ranges>,
}

struct Input<'a> {
    batch: &'a Batch,
    row: i64,
    flips: &'a [Flip],
    /// The stages in which something is wrong for this input.
    struck: Vec<usize>,
    /// What the next stage takes, as a batch of one; `None` while that is the clean value.
    value: Option<Tensor>,
    answer: Answer,
    /// Its best two scores are so close that another batch size could round them the other way.
    is_close: bool,
}

impl Input<'_> {
    fn clean_before(&self, stage: usize) -> Result<Option<Tensor>, TchError> {
        self.batch.activations.get(&stage).map(|x| x.f_narrow(0, self.row, 1)).transpose()
    }

    /// Whether this is the last stage with a known clean input before the next fault.
    fn must_join(&self, stage: usize) -> bool {
        let next = self.struck.iter().filter(|&&struck| struck >= stage).min();
        let later = self.batch.activations.range(stage + 1..).next();
        next.is_some_and(|next| later.is_none_or(|(later, _)| later > next))
    }
}

impl Pass<'_> {
    pub fn answers(&self) -> Result<Vec<Answer>, TchError> {
        let mut all = Vec::new();
        for batches in self.batches.chunks(POOLED) {
            let mut inputs = Vec::new();
            for batch in batches {
                for row in 0..batch.pixels.size()[0] {
                    inputs.push(self.input(all.len() + inputs.len(), batch, row));
                }
            }
            self.with_short_cuts(&mut inputs, batches[0].pixels.size()[0] as usize)?;
            for batch in inputs.chunk_by(|a, b| std::ptr::eq(a.batch, b.batch)) {
                if batch.iter().any(|input| input.is_close) {
                    all.extend(self.whole(batch)?);
                } else {
                    all.extend(batch.iter().map(|input| input.answer));
                }
            }
        }
        Ok(all)
    }

    fn input<'a>(&'a self, number: usize, batch: &'a Batch, row: i64) -> Input<'a> {
        let start = |input| self.flips.partition_point(|flip| flip.input < input);
        let flips = &self.flips[start(number)..start(number + 1)];
        let struck = flips.iter().map(|flip| self.resnet.stage_of(&flip.layer));
        let struck = struck.chain(self.damaged.iter().copied()).collect();
        let answer = self.clean[number];
        Input { batch, row, flips, struck, value: None, answer, is_close: false }
    }

    fn with_short_cuts(&self, inputs: &mut [Input], batch_size: usize) -> Result<(), TchError> {
        for stage in 0..self.resnet.stages.len() {
            for input in inputs.iter_mut().filter(|i| i.value.is_none() && i.must_join(stage)) {
                input.value = match stage {
                    0 => Some((self.prepare)(&input.batch.pixels.f_narrow(0, input.row, 1)?)?),
                    _ => input.clean_before(stage)?,
                };
            }
            let mut under_way: Vec<_> = inputs.iter_mut().filter(|i| i.value.is_some()).collect();
            for batch in under_way.chunks_mut(batch_size) {
                let values: Vec<_> = batch.iter_mut().filter_map(|i| i.value.take()).collect();
                let flips: Vec<_> = batch.iter().map(|input| input.flips).collect();
                let output = self.run(stage, &Tensor::f_cat(&values, 0)?, &flips)?;
                for (input, value) in batch.iter_mut().zip(output.f_split(1, 0)?) {
                    self.take_output(input, stage, value)?;
                }
            }
        }
        Ok(())
    }

    /// Decides whether an input goes on after `stage`.
    fn take_output(&self, input: &mut Input, stage: usize, value: Tensor) -> Result<(), TchError> {
        if stage + 1 == self.resnet.stages.len() {
            (input.answer, input.is_close) = (answers(&value)?[0], is_close(&value)?);
            return Ok(());
        }
        if let Some(clean) = input.clean_before(stage + 1)?
            && value.f_equal(&clean)?
        {
            return Ok(());
        }
        // Later stages hand a NaN on, unless a clamp or another flip makes a number of it.
        let is_final = self.clamp.is_none()
            && input.flips.iter().all(|flip| self.resnet.stage_of(&flip.layer) <= stage);
        if is_final && value.f_max()?.f_double_value(&[])?.is_nan() {
            (input.answer, input.struck) = (None, Vec::new());
        } else {
            input.value = Some(value);
        }
        Ok(())
    }

    /// The inputs of one of the original batches, with no short cut.
    fn whole(&self, inputs: &[Input]) -> Result<Vec<Answer>, TchError> {
        let flips: Vec<_> = inputs.iter().map(|input| input.flips).collect();
        let mut stages = 0..self.resnet.stages.len();
        let first = (self.prepare)(&inputs[0].batch.pixels)?;
        answers(&stages.try_fold(first, |x, stage| self.run(stage, &x, &flips))?)
    }

    /// `flips` has a list for each row of `x`.
    fn run(&self, stage: usize, x: &Tensor, flips: &[&[Flip]]) -> Result<Tensor, TchError> {
        let mut result = Ok(());
        let strike = |layer: &str, call, output: &mut Tensor| {
            for (flips, row) in flips.iter().zip(0..) {
                for flip in flips.iter().filter(|flip| flip.call == call && flip.layer == layer) {
                    flip_bit(&output.f_get(row)?, flip)?;
                }
            }
            if let Some(&(low, high)) = self.clamp.and_then(|ranges| ranges.get(layer)) {
                drop(output.f_nan_to_num_(0.0, high, low)?.f_clamp_(low, high)?);
            }
            Ok(())
        };
        let output = self.resnet.stages[stage].forward(x, false, &mut |layer, call, output| {
            if result.is_ok() {
                result = strike(layer, call, output);
            }
        });
        result.map(|()| output)
    }
}

fn flip_bit(values: &Tensor, flip: &Flip) -> Result<(), TchError> {
    let (mut element, mut rest) = (values.shallow_clone(), flip.index as i64);
    for axis in (0..values.dim()).rev() {
        let length = values.size()[axis];
        (element, rest) = (element.f_select(axis as i64, rest % length)?, rest / length);
    }
    let (kind, mask) = match values.kind().elt_size_in_bytes() {
        2 => (Kind::Int16, i64::from(1i16 << flip.bit)),
        4 => (Kind::Int, i64::from(1i32 << flip.bit)),
        _ => (Kind::Int64, 1 << flip.bit),
    };
    element.f_view_dtype(kind)?.f_bitwise_xor_(mask).map(drop)
}

fn is_close(scores: &Tensor) -> Result<bool, TchError> {
    let rounding = if scores.kind().elt_size_in_bytes() == 2 { 3e-2 } else { 1e-4 };
    let scores = scores.f_get(0)?;
    if scores.numel() < 2 {
        return Ok(false);
    }
    let best = scores.f_topk(2, 0, true, true)?.0;
    let scale = scores.f_abs()?.f_max()?.f_double_value(&[])?;
    Ok(best.f_double_value(&[0])? - best.f_double_value(&[1])? <= rounding * scale)
}
