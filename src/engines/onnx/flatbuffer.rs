//! As much of the FlatBuffers format as is needed to list a model's weights.
//!
//! A field that is absent reads as `None` or as empty, and so does one that lies outside the file.

use std::ops::Range;

/// A table, whose fields are known by their numbers in the schema.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    file: &'a [u8],
    start: usize,
}

impl<'a> Table<'a> {
    pub fn root(file: &'a [u8]) -> Option<Self> {
        Some(Self { file, start: follow(file, 0)? })
    }

    pub fn table(self, field: usize) -> Option<Self> {
        Some(Self { start: follow(self.file, self.field(field)?)?, ..self })
    }

    pub fn i32(self, field: usize) -> Option<i32> {
        read(self.file, self.field(field)?).map(i32::from_le_bytes)
    }

    /// Where in the file the elements of a vector lie, if each takes `width` bytes.
    pub fn vector(self, field: usize, width: usize) -> Range<usize> {
        self.field(field).and_then(|at| vector(self.file, at, width)).unwrap_or_default()
    }

    pub fn text(self, field: usize) -> &'a str {
        str::from_utf8(&self.file[self.vector(field, 1)]).unwrap_or_default()
    }

    pub fn tables(self, field: usize) -> impl Iterator<Item = Self> {
        let starts = self.vector(field, 4).step_by(4).filter_map(move |at| follow(self.file, at));
        starts.map(move |start| Self { start, ..self })
    }

    pub fn texts(self, field: usize) -> impl Iterator<Item = &'a [u8]> {
        let texts = self.vector(field, 4).step_by(4).filter_map(move |at| vector(self.file, at, 1));
        texts.map(move |range| &self.file[range])
    }

    /// A table starts with the distance back to a list of 16-bit numbers: the list's own size, the
    /// table's size, and then each field's offset in the table, or 0.
    fn field(self, number: usize) -> Option<usize> {
        let back = i32::from_le_bytes(read(self.file, self.start)?);
        let list = self.start.checked_add_signed((back as isize).checked_neg()?)?;
        let entry = |at| read(self.file, list + at).map(|n| usize::from(u16::from_le_bytes(n)));
        let at = 4 + 2 * number;
        let offset = if at < entry(0)? { entry(at)? } else { 0 };
        (offset != 0).then_some(self.start + offset)
    }
}

fn read<const N: usize>(file: &[u8], at: usize) -> Option<[u8; N]> {
    file.get(at..)?.first_chunk().copied()
}

/// The place to which the offset at `at` points.
fn follow(file: &[u8], at: usize) -> Option<usize> {
    at.checked_add(u32::from_le_bytes(read(file, at)?) as usize)
}

fn vector(file: &[u8], at: usize, width: usize) -> Option<Range<usize>> {
    let head = follow(file, at)?;
    let len = (u32::from_le_bytes(read(file, head)?) as usize).checked_mul(width)?;
    let range = head + 4..(head + 4).checked_add(len)?;
    file.get(range.clone()).map(|_| range)
}
