//! Reads a checkpoint's tensor as a loader has laid it out in memory: converted, and in any order.

use half::{bf16, f16};

use super::{Checkpoint, Tensor};
use crate::error::Result;
use crate::region::Region;
use crate::stats::Float;

impl Tensor {
    /// True if a loader could have made `region` from this.
    pub fn fits(&self, region: &Region) -> bool {
        let (from, to) = (self.layout.dtype, region.dtype);
        let converts = match (Float::of(from), Float::of(to)) {
            (Some(_), Some(_)) => true,
            _ => from.size() == to.size(),
        };
        converts && self.layout.count == region.count()
    }

    /// This tensor with its axes in the order that they have in the memory of `region`.
    fn ordered_as(&self, region: &Region) -> Self {
        let mut ordered = self.clone();
        let layout = &mut ordered.layout;
        if layout.is_row_major() {
            (layout.shape, layout.strides) = region.axes_by_stride().into_iter().unzip();
        } else if layout.at_zero().has_order_of(region) {
            (layout.shape, layout.strides) = (vec![layout.count], vec![1]);
        }
        ordered
    }
}

impl Checkpoint {
    /// Fills `bytes` with what `region` would hold from `address` on, had it been loaded from a
    /// tensor that [fits](Tensor::fits) it. They are left alone if the region has a gap there.
    pub fn read_as(
        &self,
        tensor: &Tensor,
        region: &Region,
        address: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (from, to) = (tensor.layout.dtype, region.dtype);
        let Some(first) = region.sorted().index_at(address) else { return Ok(()) };
        let count = (bytes.len() / to.size()).min(tensor.layout.count - first);
        let (ordered, bytes) = (tensor.ordered_as(region), &mut bytes[..count * to.size()]);
        let Some((from, to)) = Float::of(from).zip(Float::of(to)).filter(|(from, to)| from != to)
        else {
            return self.read(&ordered, first * from.size(), bytes);
        };
        let mut stored = vec![0; count * from.dtype().size()];
        self.read(&ordered, first * from.dtype().size(), &mut stored)?;
        let elements = bytes.chunks_exact_mut(to.dtype().size());
        for (element, bits) in elements.zip(from.dtype().elements(&stored)) {
            // As torch does it: through f32, to the nearest.
            match (to, from.value(bits)) {
                (Float::F16, value) => {
                    element.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes())
                }
                (Float::BF16, value) => {
                    element.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes())
                }
                (Float::F32, value) => element.copy_from_slice(&(value as f32).to_le_bytes()),
                (Float::F64, value) => element.copy_from_slice(&value.to_le_bytes()),
            }
        }
        Ok(())
    }
}
