//! Allocations that grow with the model. `Vec`'s own would abort a process that runs out of memory.

use bytemuck::Zeroable;

/// An allocation failed.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("out of memory: cannot allocate {bytes} bytes; free some, or raise the process's limit")]
pub(crate) struct OutOfMemory {
    bytes: usize,
}

impl OutOfMemory {
    fn of<T>(len: usize) -> Self {
        Self { bytes: len.saturating_mul(size_of::<T>()) }
    }
}

/// `len` zeros.
pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>, OutOfMemory> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| OutOfMemory::of::<T>(len))
}

/// Makes room for `additional` more elements.
pub(crate) fn reserve<T>(list: &mut Vec<T>, additional: usize) -> Result<(), OutOfMemory> {
    let len = list.len().saturating_add(additional);
    list.try_reserve(additional).map_err(|_| OutOfMemory::of::<T>(len))
}

/// A list of all the items.
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>, OutOfMemory> {
    let (items, mut list) = (items.into_iter(), Vec::new());
    reserve(&mut list, items.size_hint().0)?;
    for item in items {
        reserve(&mut list, 1)?;
        list.push(item);
    }
    Ok(list)
}

/// All the parts, end to end.
pub(crate) fn concat<T: Copy>(parts: &[Vec<T>]) -> Result<Vec<T>, OutOfMemory> {
    let mut list = Vec::new();
    reserve(&mut list, parts.iter().map(Vec::len).sum())?;
    parts.iter().for_each(|part| list.extend_from_slice(part));
    Ok(list)
}

/// Fails unless this many bytes can be had now. It goes ahead of work that makes many small
/// allocations, or makes them inside a library.
pub(crate) fn check_room(bytes: usize) -> Result<(), OutOfMemory> {
    // Without `black_box` the compiler removes an allocation that nothing uses.
    reserve(std::hint::black_box(&mut Vec::<u8>::new()), bytes)
}
