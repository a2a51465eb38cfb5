//! Accounts for every initializer of the optimised model, from what the allocator saw.
//!
//! The engine first takes each initializer that it is lent. Next, node by node, it may pack one
//! into a new block and let go of the first. So an initializer is either still held, or has a
//! packed block to show for it, or else has gone where the guard cannot follow.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::allocator::Block;
use super::lend::Loan;
use crate::error::{Error, Result};

pub(super) struct Ledger {
    /// By their numbers.
    initializers: Vec<Account>,
    entries: Vec<Entry>,
    /// The place of each block in `entries`, by its address.
    places: HashMap<usize, usize>,
}

struct Account {
    block: Arc<Block>,
    /// `None` if the program has given its own.
    loan: Option<Loan>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Held,
    /// With the [`sum`] of its values, which are gone.
    Released(u64),
    /// Taken again after that.
    Spoilt,
}

enum Entry {
    Allocated(Arc<Block>),
    /// The engine has let go of these initializers since the entry before.
    Released(Vec<usize>),
    /// A packed block of this size was freed, since an equal one serves in its place.
    Shared(usize),
    /// A block that was freed later, or that has been accounted for.
    Gone,
}

/// Where the weights went. Initializers are given by their numbers.
#[derive(Default)]
pub(super) struct Balance {
    /// The initializers that the engine still holds.
    pub held: Vec<usize>,
    /// The blocks that it has made, each with the initializer that it came from.
    pub packed: Vec<(Arc<Block>, Option<usize>)>,
    /// The initializers of which so many bytes are in neither.
    pub missing: Vec<(usize, usize)>,
}

impl Ledger {
    pub fn new(initializers: impl IntoIterator<Item = (Arc<Block>, Option<Loan>)>) -> Self {
        let account = |(block, loan)| Account { block, loan, state: State::Waiting };
        let initializers = initializers.into_iter().map(account).collect();
        Self { initializers, entries: Vec::new(), places: HashMap::new() }
    }

    pub fn allocated(&mut self, block: Arc<Block>) {
        self.follow_loans();
        self.places.insert(block.start().addr(), self.entries.len());
        self.entries.push(Entry::Allocated(block));
    }

    pub fn freed(&mut self, freed: &Block) {
        let Some(place) = self.places.remove(&freed.start().addr()) else { return };
        self.follow_loans();
        self.entries[place] = Entry::Gone;
        // SAFETY: the engine loads on one thread, which is in the allocator.
        let is_equal = |block: &Block| unsafe { block.bytes() == freed.bytes() };
        if self.entries.iter().any(|entry| matches!(entry, Entry::Allocated(b) if is_equal(b))) {
            self.entries.push(Entry::Shared(freed.len));
        }
    }

    fn follow_loans(&mut self) {
        let mut released = Vec::new();
        for (number, Account { block, loan, state }) in self.initializers.iter_mut().enumerate() {
            *state = match (*state, loan.as_ref().is_some_and(Loan::is_taken)) {
                (State::Waiting, true) => State::Held,
                (State::Released(_), true) => State::Spoilt,
                (State::Held, false) => {
                    released.push(number);
                    let sum = sum(block);
                    // SAFETY: only the ledger has it now.
                    unsafe { block.discard() };
                    State::Released(sum)
                }
                (state, _) => state,
            };
        }
        if !released.is_empty() {
            self.entries.push(Entry::Released(released));
        }
    }

    pub fn close(mut self) -> Result<Balance> {
        self.follow_loans();
        let mut balance = Balance::default();
        for (number, Account { block, state, .. }) in self.initializers.iter().enumerate() {
            match state {
                State::Waiting => balance.missing.push((number, block.len)),
                State::Held => balance.held.push(number),
                State::Released(_) => {}
                State::Spoilt => {
                    return Err(Error::Model("the engine took back a weight it had freed".into()));
                }
            }
        }
        let matched = self.match_by_values(&mut balance);
        self.match_by_order(&matched, &mut balance);
        self.name_copies(&mut balance);
        Ok(balance)
    }

    /// Finds the blocks that only reorder and pad a released initializer, as those of floats do.
    /// Returns for each initializer whether it has one.
    fn match_by_values(&mut self, balance: &mut Balance) -> Vec<bool> {
        let mut by_sum = HashMap::<_, Vec<_>>::new();
        for (number, account) in self.initializers.iter().enumerate().rev() {
            if let State::Released(sum @ 1..) = account.state {
                by_sum.entry(sum).or_default().push(number);
            }
        }
        let mut matched = vec![false; self.initializers.len()];
        for entry in &mut self.entries {
            let Entry::Allocated(block) = entry else { continue };
            let fits = |number: &mut usize| self.initializers[*number].block.len <= block.len;
            if let Some(number) = by_sum.get_mut(&sum(block)).and_then(|same| same.pop_if(fits)) {
                matched[number] = true;
                balance.packed.push((block.clone(), Some(number)));
                *entry = Entry::Gone;
            }
        }
        matched
    }

    /// Gives each other released initializer the blocks that were made just before.
    fn match_by_order(&mut self, matched: &[bool], balance: &mut Balance) {
        let len = |number: usize| self.initializers[number].block.len;
        let (mut recent, mut shared) = (Vec::<Arc<Block>>::new(), 0);
        for entry in std::mem::take(&mut self.entries) {
            let mut released = match entry {
                Entry::Released(released) => released,
                Entry::Allocated(block) => {
                    recent.push(block);
                    continue;
                }
                Entry::Shared(len) => {
                    shared += len;
                    continue;
                }
                Entry::Gone => continue,
            };
            released.retain(|&number| !matched[number]);
            released.sort_by_key(|&number| Reverse((len(number), number)));
            // Some operators pack their scales into the block of their weights.
            let mut spare = std::mem::take(&mut shared);
            for number in released {
                let needed = len(number);
                let mut room = if recent.is_empty() { spare } else { 0 };
                while room < needed && !recent.is_empty() {
                    let fitting = recent.iter().rposition(|block| room + block.len >= needed);
                    let block = recent.remove(fitting.unwrap_or(recent.len() - 1));
                    room += block.len;
                    balance.packed.push((block, Some(number)));
                }
                balance.missing.extend((room < needed).then(|| (number, needed - room)));
                spare = room.saturating_sub(needed);
            }
            balance.packed.extend(recent.drain(..).map(|block| (block, None)));
        }
        balance.packed.extend(recent.into_iter().map(|block| (block, None)));
    }

    /// Finds the source of further blocks. The engine keeps an initializer that is also read
    /// unpacked, and packs one for each node that reads it.
    fn name_copies(&self, balance: &mut Balance) {
        if balance.packed.iter().all(|(_, source)| source.is_some()) {
            return;
        }
        let sum_of = |account: &Account| match account.state {
            State::Released(sum) => sum,
            _ => sum(&account.block),
        };
        let mut by_sum: HashMap<_, _> = self.initializers.iter().map(sum_of).zip(0..).collect();
        by_sum.remove(&0);
        for (block, source) in balance.packed.iter_mut().filter(|(_, source)| source.is_none()) {
            *source = by_sum.get(&sum(block)).copied();
        }
    }
}

/// Stays the same when 32-bit values are reordered, and padded with zeros.
fn sum(block: &Block) -> u64 {
    // SAFETY: the engine is in the allocator or has finished loading, and no guard exists yet.
    let words = unsafe { block.bytes() }.as_chunks().0.iter();
    words.map(|&word| u64::from(u32::from_le_bytes(word)).pow(2)).fold(0, u64::wrapping_add)
}
