//! A tensor as a file describes it, and the limits that keep such descriptions harmless.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use super::format::Unreadable;
use crate::dtype::DType;
use crate::region::Region;

/// The most tensors in one file.
pub(super) const MAX_TENSORS: usize = 1 << 18;
pub(super) const MAX_AXES: usize = 32;

/// One tensor of a checkpoint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Tensor {
    pub name: String,
    /// The type as users know it. It differs from `layout.dtype` for float8, complex and the like.
    pub type_name: &'static str,
    /// Which of the checkpoint's files holds it.
    pub part: usize,
    /// The position of its first element in that file.
    pub offset: usize,
    pub layout: Layout,
}

impl Tensor {
    /// A tensor in the first file.
    pub(super) fn new(
        name: String,
        type_name: &'static str,
        offset: usize,
        layout: Layout,
    ) -> Self {
        // An empty one lies nowhere, and formats give it any offset.
        Self {
            name,
            type_name,
            part: 0,
            offset: if layout.count == 0 { 0 } else { offset },
            layout,
        }
    }

    /// Fails unless it lies in a file of `len` bytes.
    pub(super) fn check_inside(&self, len: usize) -> Result<(), Unreadable> {
        match self.offset.saturating_add(self.layout.extent) {
            end if end > len => Err(Unreadable::Truncated(format!(
                "truncated: tensor {} ends at byte {end}, the file at {len}",
                brief(&self.name)
            ))),
            _ => Ok(()),
        }
    }

    /// Its bytes in the file, from the first element to the end of the last.
    pub fn extent(&self) -> Range<usize> {
        self.offset..self.offset + self.layout.extent
    }
}

/// Strides let a few bytes stand for any number of elements. Tied tensors are read only once.
pub(super) fn check_expansion(tensors: &[Tensor], file_len: usize) -> Result<(), String> {
    let views: HashSet<_> = tensors.iter().map(|tensor| (tensor.offset, &tensor.layout)).collect();
    match views.iter().fold(0usize, |sum, (_, layout)| sum.saturating_add(layout.bytes())) {
        bytes if bytes > 4 * file_len + (128 << 20) => {
            Err(format!("its views expand {file_len} bytes to {bytes}; save contiguous copies"))
        }
        _ => Ok(()),
    }
}

/// How often each name has come up, in a format that lets names repeat.
#[derive(Default)]
pub(super) struct Names(HashMap<String, usize>);

impl Names {
    /// `name` the first time, and then `name#2` and so on.
    pub fn unique(&mut self, name: String) -> String {
        let uses = self.0.entry(name.clone()).and_modify(|uses| *uses += 1).or_insert(1);
        if *uses == 1 { name } else { format!("{name}#{uses}") }
    }
}

/// Where a tensor's elements lie, counted from the first. No size made from it overflows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    pub count: usize,
    /// Bytes from the first element to the end of the last.
    pub extent: usize,
}

impl Layout {
    /// Without `strides`, the elements are in row-major order.
    pub fn new(
        dtype: DType,
        shape: Vec<usize>,
        strides: Option<Vec<usize>>,
    ) -> Result<Self, String> {
        const MAX_BYTES: usize = usize::MAX >> 16;
        if shape.len() > MAX_AXES {
            return Err(format!("has more than {MAX_AXES} axes"));
        }
        let overflow = || format!("has a shape that overflows, {shape:?}");
        let mut row_major = vec![0; shape.len()];
        let mut count = 1usize;
        for (stride, &size) in row_major.iter_mut().zip(&shape).rev() {
            *stride = count;
            count = count.checked_mul(size).filter(|&n| n < MAX_BYTES / 8).ok_or_else(overflow)?;
        }
        let strides = strides.filter(|_| count > 0).unwrap_or(row_major);
        if strides.len() != shape.len() {
            return Err(format!("has {} axes but {} strides", shape.len(), strides.len()));
        }
        let last = shape.iter().zip(&strides).fold(0usize, |last, (size, stride)| {
            last.saturating_add(size.saturating_sub(1).saturating_mul(*stride))
        });
        if count > 0 && last >= MAX_BYTES / 8 {
            return Err(format!("has strides that overflow, {strides:?}"));
        }
        let extent = if count == 0 { 0 } else { (last + 1) * dtype.size() };
        Ok(Self { dtype, shape, strides, count, extent })
    }

    /// A flat list of bytes, for types whose elements are not whole bytes.
    pub fn of_bytes(len: usize) -> Result<Self, String> {
        Self::new(DType::U8, vec![len], None)
    }

    /// The size of a copy.
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The size and stride of each axis that is ever stepped along, outermost first.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let axes = self.shape.iter().copied().zip(self.strides.iter().copied());
        axes.filter(|&(size, _)| size != 1)
    }

    pub fn is_row_major(&self) -> bool {
        is_packed(self.axes().rev()) || self.count == 0
    }

    /// True if each element of the extent is one element of the tensor, in whatever order.
    pub fn is_dense(&self) -> bool {
        let mut axes: Vec<_> = self.axes().collect();
        axes.sort_by_key(|&(_, stride)| stride);
        is_packed(axes.into_iter()) || self.count == 0
    }

    /// The tensor as a region whose first element is at `address`.
    pub fn region(&self, name: &str, address: *mut u8) -> Region {
        Region::strided(name, address, self.axes(), self.dtype)
    }

    /// The tensor with its first element at address 0, to turn indices into offsets and back.
    pub fn at_zero(&self) -> Region {
        self.region("", std::ptr::null_mut())
    }
}

/// True if each axis, innermost first, steps over exactly the ones before it.
fn is_packed(mut axes: impl Iterator<Item = (usize, usize)>) -> bool {
    axes.try_fold(1usize, |run, (size, stride)| (stride == run).then(|| run.saturating_mul(size)))
        .is_some()
}

/// A list of sizes in JSON. Reading stops at the first axis too many, before it costs memory.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub(super) struct Axes(pub Vec<usize>);

impl<'de> Deserialize<'de> for Axes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Axes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of sizes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            if self.0.len() == MAX_AXES {
                return Err(de::Error::custom(format!("a shape has more than {MAX_AXES} axes")));
            }
            self.0.push(size);
        }
        Ok(self)
    }
}

/// The start of a text from a file, so that a message about it stays short.
pub(super) fn brief(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(shape: &[usize], strides: &[usize]) -> Layout {
        Layout::new(DType::U8, shape.to_vec(), Some(strides.to_vec())).unwrap()
    }

    #[test]
    fn views_are_told_apart() {
        for (view, row_major, dense) in [
            (layout(&[2, 1, 3], &[3, 99, 1]), true, true),
            (layout(&[3, 2], &[1, 3]), false, true),
            (layout(&[2, 2], &[3, 2]), false, false),
            (layout(&[2, 2], &[0, 1]), false, false),
            (layout(&[0, 2], &[7, 7]), true, true),
        ] {
            assert_eq!((view.is_row_major(), view.is_dense()), (row_major, dense), "{view:?}");
        }
    }
}
