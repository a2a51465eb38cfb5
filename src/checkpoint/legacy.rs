//! Reads what `torch.save` wrote before torch 1.6: five pickles, and then the storages.
//!
//! The pickles hold a magic number, a version, facts about the machine, the saved object, and the
//! keys of the storages. Each storage is its number of elements in 8 bytes, and then those.

use std::collections::HashMap;

use super::format::Unreadable;
use super::pickle::{Object, Pickle};
use super::tensor::{Tensor, brief};
use super::{Input, MAX_HEADER_BYTES, state_dict};
use crate::dtype::little_endian;

const MALFORMED: &str = "not laid out as torch.save laid out its old format";

pub(super) fn read(input: &Input) -> Result<Vec<Tensor>, Unreadable> {
    // Only decoding a pickle tells where it ends, so ever more of the file is tried.
    let mut len = 1 << 18;
    loop {
        let start = input.read(0..len)?;
        match pickles(&start) {
            Ok((object, keys, end)) => return tensors(input, &object, &keys, end),
            Err(Unreadable::Truncated(_)) if len < input.len() => {}
            Err(unreadable) => return Err(unreadable),
        }
        if len == MAX_HEADER_BYTES {
            return Err("the pickle is over the limit of 100 MB".into());
        }
        len = MAX_HEADER_BYTES.min(4 * len);
    }
}

/// The saved object, the keys, and the offset of the first storage.
fn pickles(start: &[u8]) -> Result<(Pickle<'_>, Pickle<'_>, usize), Unreadable> {
    let mut end = 0;
    let mut next = || Pickle::decode(&start[end..]).inspect(|pickle| end += pickle.bytes);
    for _ in 0..3 {
        next()?;
    }
    Ok((next()?, next()?, end))
}

fn tensors(
    input: &Input,
    object: &Pickle,
    keys: &Pickle,
    mut offset: usize,
) -> Result<Vec<Tensor>, Unreadable> {
    let mut classes = HashMap::new();
    for reference in object.references().filter_map(|id| object.list(id)) {
        let &[_, class, key, _, _, view] = reference else { continue };
        if !matches!(object.get(view), Object::Other) {
            return Err("it has views of storages, as torch wrote before version 0.4".into());
        }
        let key = object.text(key).filter(|key| key.len() < 256).ok_or(MALFORMED)?;
        classes.entry(key).or_insert(object.global(class).ok_or(MALFORMED)?.1);
    }
    let mut storages = HashMap::new();
    for &key in keys.list(keys.root).ok_or(MALFORMED)? {
        let (key, class) =
            keys.text(key).and_then(|key| classes.remove_entry(key)).ok_or(MALFORMED)?;
        let size = state_dict::element_size(class)
            .ok_or_else(|| format!("a storage has the unknown type `{}`", brief(class)))?;
        let count = usize::try_from(little_endian(&input.read(offset..offset + 8)?));
        let start = offset + 8;
        offset = start.saturating_add(count.unwrap_or(usize::MAX).saturating_mul(size));
        if offset > input.len() {
            return Err(Unreadable::Truncated(format!(
                "truncated: a storage ends at byte {offset}, the file at {}",
                input.len()
            )));
        }
        storages.insert(key, start..offset);
    }
    let tensors = state_dict::read(object, &storages)?;
    super::tensor::check_expansion(&tensors, input.len())?;
    Ok(tensors)
}
