//! Cuts a checkpoint into spans, and chooses which of them to keep verbatim.

use std::collections::HashMap;
use std::ops::Range;

use super::container::RECORD_BYTES;
use super::index::{FileEntry, SpanEntry, Table, TensorEntry, compress};
use crate::checkpoint::input::Data;
use crate::checkpoint::tensor::Axes;
use crate::checkpoint::{Checkpoint, Input, Tensor};
use crate::dtype::DType;
use crate::error::Result;

/// The headers between the entries of a zip archive are shorter, and compress to almost nothing.
const SHORT_GAP: usize = 512;
/// The most bytes of longer gaps that are tried. It bounds the time and the unpacked index.
const LONG_GAPS: usize = 32 << 20;
/// A gap is not tried if it would have to compress better than this.
const BEST_RATIO: usize = 32;

/// A span that gets the tile code.
pub(super) struct Coded<'a> {
    /// Its place in the table.
    pub number: usize,
    pub data: Data<'a>,
    /// That of its first tensor, or `U8` for a gap.
    pub dtype: DType,
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// The sum of each coded span is still zero.
    pub table: Table,
    pub coded: Vec<Coded<'a>>,
    /// The bytes of the other spans.
    pub verbatim: Vec<u8>,
    /// The tensor behind each entry of the table.
    pub tensors: Vec<&'a Tensor>,
    /// What is left for gaps that are not short: of their bytes, and of those once compressed.
    room: usize,
    allowance: usize,
}

impl<'a> Plan<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let allowance = (16 << 10) + 64 * (checkpoint.tensors.len() + checkpoint.parts.len() - 1);
        let mut plan = Self { room: LONG_GAPS, allowance, ..Self::default() };
        plan.table.folder = checkpoint.whole_folder;
        let mut tensors: Vec<_> =
            checkpoint.tensors.iter().filter(|t| t.layout.count > 0).collect();
        tensors.sort_by_key(|t| (t.part, t.offset, std::cmp::Reverse(t.layout.extent)));
        let mut tensors = tensors.into_iter().peekable();
        let mut views = Vec::new();
        for (number, part) in checkpoint.parts.iter().enumerate() {
            let (first_span, mut last) = (plan.table.spans.len(), 0..0);
            while let Some(tensor) = tensors.next_if(|tensor| tensor.part == number) {
                let extent = tensor.extent();
                if !tensor.layout.is_dense() || (extent != last && extent.start < last.end) {
                    views.push(tensor);
                    continue;
                }
                if extent != last {
                    plan.add_gap(&part.input, last.end..extent.start)?;
                    plan.add_tensor_span(Data::File(&part.input, extent.start), tensor)?;
                    last = extent;
                }
                let strides =
                    (!tensor.layout.is_row_major()).then(|| Axes(tensor.layout.strides.clone()));
                plan.add_tensor(tensor, strides, plan.table.spans.len() - 1);
            }
            plan.add_gap(&part.input, last.end..part.input.len())?;
            let spans = plan.table.spans.len() - first_span;
            plan.table.files.push(FileEntry { name: part.name.clone(), spans });
        }
        let mut spans = HashMap::new();
        for view in views {
            let next = plan.table.spans.len();
            let span = *spans.entry((view.part, view.offset, &view.layout)).or_insert(next);
            if span == next {
                plan.add_tensor_span(Data::View(&checkpoint.parts[view.part].input, view), view)?;
            }
            plan.add_tensor(view, None, span);
        }
        Ok(plan)
    }

    /// A loaded model has only tensors, so the parity cannot repair it if a coded gap has a share
    /// in that. Verbatim gaps also come back from any amount of damage.
    fn add_gap(&mut self, input: &'a Input, gap: Range<usize>) -> Result<()> {
        let mut coded = gap.len() > SHORT_GAP;
        if coded && gap.len() <= self.room.min(BEST_RATIO * self.allowance) {
            self.room -= gap.len();
            let packed = compress(&input.read(gap.clone())?).len();
            if let Some(allowance) = self.allowance.checked_sub(packed) {
                (self.allowance, coded) = (allowance, false);
            }
        }
        match gap.len() {
            0 => Ok(()),
            len => self.add_span(Data::File(input, gap.start), len, DType::U8, coded),
        }
    }

    fn add_tensor_span(&mut self, data: Data<'a>, tensor: &Tensor) -> Result<()> {
        let len = tensor.layout.bytes();
        self.add_span(data, len, tensor.layout.dtype, len > RECORD_BYTES)
    }

    fn add_span(&mut self, data: Data<'a>, len: usize, dtype: DType, coded: bool) -> Result<()> {
        if coded {
            self.coded.push(Coded { number: self.table.spans.len(), data, dtype });
        } else {
            self.verbatim.extend_from_slice(data.read(0..len, &mut Vec::new())?);
        }
        self.table.spans.push(SpanEntry { len, sum: coded.then_some(0) });
        Ok(())
    }

    fn add_tensor(&mut self, tensor: &'a Tensor, strides: Option<Axes>, span: usize) {
        self.tensors.push(tensor);
        self.table.tensors.push(TensorEntry {
            name: tensor.name.clone(),
            dtype: tensor.layout.dtype.name().to_owned(),
            shape: Axes(tensor.layout.shape.clone()),
            strides,
            span,
        });
    }
}
