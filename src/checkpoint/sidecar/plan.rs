//! Cuts a checkpoint into spans, and chooses which of them to keep verbatim.

use std::collections::HashMap;

use super::container::RECORD_BYTES;
use super::index::{FileEntry, SpanEntry, Table, TensorEntry, compress};
use crate::checkpoint::tensor::Axes;
use crate::checkpoint::{Checkpoint, Tensor};

/// The headers between the entries of a zip archive are shorter, and compress to almost nothing.
const SHORT_GAP: usize = 512;
/// The most that longer gaps may add to the unpacked index.
const LONG_GAPS: usize = 32 << 20;

/// Where a span's bytes come from.
pub(super) enum Source<'a> {
    File(&'a [u8]),
    /// A tensor with gaps, or one that partly overlaps another, in row-major order.
    View(&'a Tensor),
}

pub(super) struct Plan<'a> {
    /// The sum of each coded span is still zero.
    pub table: Table,
    /// One for each span.
    pub sources: Vec<Source<'a>>,
    /// What is left for gaps that are not short: of their bytes, and of those once compressed.
    room: usize,
    allowance: usize,
}

impl<'a> Plan<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let allowance = (16 << 10) + 64 * checkpoint.tensors.len();
        let mut plan =
            Self { table: Table::default(), sources: Vec::new(), room: LONG_GAPS, allowance };
        let mut tensors: Vec<_> =
            checkpoint.tensors.iter().filter(|t| t.layout.count > 0).collect();
        tensors.sort_by_key(|t| (t.part, t.offset, std::cmp::Reverse(t.layout.extent)));
        let mut tensors = tensors.into_iter().peekable();
        let mut views = Vec::new();
        for (number, part) in checkpoint.parts.iter().enumerate() {
            let (first_span, mut last) = (plan.sources.len(), 0..0);
            while let Some(tensor) = tensors.next_if(|tensor| tensor.part == number) {
                let extent = tensor.extent();
                if !tensor.layout.is_dense() || (extent != last && extent.start < last.end) {
                    views.push(tensor);
                    continue;
                }
                if extent != last {
                    plan.add_gap(&part.bytes[last.end..extent.start]);
                    plan.add_tensor_span(Source::File(&part.bytes[extent.clone()]), extent.len());
                    last = extent;
                }
                let strides =
                    (!tensor.layout.is_row_major()).then(|| Axes(tensor.layout.strides.clone()));
                plan.add_tensor(tensor, strides, plan.sources.len() - 1);
            }
            plan.add_gap(&part.bytes[last.end..]);
            let spans = plan.sources.len() - first_span;
            plan.table.files.push(FileEntry { name: part.name.clone(), spans });
        }
        let mut spans = HashMap::new();
        for view in views {
            let span = *spans.entry((view.part, view.offset, &view.layout)).or_insert_with(|| {
                plan.add_tensor_span(Source::View(view), view.layout.bytes());
                plan.sources.len() - 1
            });
            plan.add_tensor(view, None, span);
        }
        plan
    }

    /// A loaded model has no gaps to offer, so a coded one leaves its share of the parity unusable
    /// there. Verbatim ones also come back from any amount of damage.
    fn add_gap(&mut self, gap: &'a [u8]) {
        let mut coded = gap.len() > SHORT_GAP;
        if coded
            && let Some(room) = self.room.checked_sub(gap.len())
            && let Some(allowance) = self.allowance.checked_sub(compress(gap).len())
        {
            (self.room, self.allowance, coded) = (room, allowance, false);
        }
        if !gap.is_empty() {
            self.add_span(Source::File(gap), gap.len(), coded);
        }
    }

    fn add_tensor_span(&mut self, source: Source<'a>, len: usize) {
        self.add_span(source, len, len > RECORD_BYTES);
    }

    fn add_span(&mut self, source: Source<'a>, len: usize, coded: bool) {
        self.sources.push(source);
        self.table.spans.push(SpanEntry { len, sum: coded.then_some(0) });
    }

    fn add_tensor(&mut self, tensor: &Tensor, strides: Option<Axes>, span: usize) {
        self.table.tensors.push(TensorEntry {
            name: tensor.name.clone(),
            dtype: tensor.layout.dtype.name().to_owned(),
            shape: Axes(tensor.layout.shape.clone()),
            strides,
            span,
        });
    }
}
