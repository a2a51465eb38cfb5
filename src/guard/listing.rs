//! What an engine had recorded about its weights when they were sealed, and how that has changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use smallvec::SmallVec;

use super::adapter::{Hold, OwnWrites, Weight, Weights};
use crate::config::Config;
use crate::device::Device;
use crate::region::Region;
use crate::seal::runs_to_guard;

/// The records of the guarded tensors, and the hold on their memory.
pub(super) struct Listing {
    records: Box<[Record]>,
    /// `None` during an update, so that tensors can be freed one by one as they are converted.
    pub hold: Option<Box<dyn Hold>>,
    pub gpus: SmallVec<[Device; 2]>,
    pub left_out: BTreeMap<String, String>,
    pub out_of_reach: BTreeMap<String, (String, Option<usize>)>,
    pub refusal: Option<String>,
    /// False if the engine records no writes, so that none can be waited for.
    pub has_versions: bool,
}

/// Hashed, since the guard has the names and the regions already.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Record {
    name: u64,
    place: u64,
    identity: usize,
    version: u32,
    steps: u32,
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Record {
    fn of(&Weight { ref region, identity, version, steps, .. }: &Weight) -> Self {
        let version = version.unwrap_or(0);
        Self { name: hash(region.name()), place: hash(region.place()), identity, version, steps }
    }
}

/// What the engine has recorded about one tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Written,
    Stepped,
    Replaced,
    Moved,
    Removed,
    Joined,
}

impl Kind {
    /// It completes a sentence about the tensor.
    pub fn text(self) -> &'static str {
        match self {
            Self::Written => "has been written to",
            Self::Stepped => "has been stepped by an optimizer",
            Self::Replaced => "has been replaced",
            Self::Moved => "has moved",
            Self::Removed => "has been removed or freed",
            Self::Joined => "has joined the model",
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Change {
    pub name: String,
    pub kind: Kind,
    /// It is in the memory that was sealed under its name.
    pub in_place: bool,
    pub own_writes: OwnWrites,
}

pub(super) fn names(changes: &[Change]) -> Vec<String> {
    changes.iter().map(|change| change.name.clone()).collect()
}

pub(super) fn regions(weights: &Weights) -> Vec<Region> {
    weights.tensors.iter().map(|weight| weight.region.clone()).collect()
}

fn guarded<'a>(weights: &'a Weights, config: &'a Config) -> impl Iterator<Item = &'a Weight> {
    weights.tensors.iter().filter(|weight| runs_to_guard(&weight.region, config).is_ok())
}

impl Listing {
    pub fn new(weights: Weights, config: &Config) -> Self {
        let tensors: Vec<_> = guarded(&weights, config).collect();
        let mut gpus: SmallVec<[_; 2]> = SmallVec::new();
        for device in tensors.iter().map(|weight| weight.region.device) {
            if device != Device::Cpu && !gpus.contains(&device) {
                gpus.push(device);
            }
        }
        let has_versions = tensors.iter().any(|weight| weight.version.is_some());
        let records: Box<[_]> = tensors.into_iter().map(Record::of).collect();
        let Weights { left_out, mut out_of_reach, refusal, hold, .. } = weights;
        out_of_reach.retain(|name, _| name.starts_with('(') || config.leaves_out(name).is_none());
        Self { records, hold: Some(hold), gpus, left_out, out_of_reach, refusal, has_versions }
    }

    /// The same without its hold.
    pub fn released(&self) -> Self {
        Self {
            records: self.records.clone(),
            hold: None,
            gpus: self.gpus.clone(),
            left_out: self.left_out.clone(),
            out_of_reach: self.out_of_reach.clone(),
            refusal: None,
            has_versions: self.has_versions,
        }
    }

    /// The quick test. False may be a false alarm.
    pub fn is_current(&self) -> bool {
        self.refusal.is_none() && self.hold.as_ref().is_some_and(|hold| hold.is_current())
    }

    /// True if all the memory that was listed is still there.
    pub fn is_whole(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.freed().is_empty())
    }

    /// How `now` differs. `sealed` gives the regions that the guard has.
    pub fn changes(
        &self,
        now: &Weights,
        config: &Config,
        sealed: impl FnOnce() -> Vec<Region>,
    ) -> Vec<Change> {
        let mut old: HashMap<_, _> =
            self.records.iter().map(|record| (record.name, record)).collect();
        let mut changes = Vec::new();
        for weight in guarded(now, config) {
            let new = Record::of(weight);
            let old = old.remove(&new.name);
            let kind = match old {
                None => Kind::Joined,
                Some(old) if old.identity != new.identity => Kind::Replaced,
                Some(old) if old.place != new.place => Kind::Moved,
                Some(old) if old.steps != new.steps => Kind::Stepped,
                Some(old) if old.version != new.version => Kind::Written,
                Some(_) => continue,
            };
            let (name, own_writes) = (weight.region.name.clone(), weight.own_writes);
            let in_place = old.is_some_and(|old| old.place == new.place);
            changes.push(Change { name, kind, in_place, own_writes });
        }
        if !old.is_empty() {
            let gone = sealed().into_iter().filter(|region| old.contains_key(&hash(region.name())));
            let (kind, own_writes) = (Kind::Removed, OwnWrites::Possible);
            changes.splice(
                ..0,
                gone.map(|r| Change { name: r.name, kind, in_place: false, own_writes }),
            );
        }
        changes
    }

    /// The tensors of `now` that are not just as some tensor was, under whatever name.
    pub fn written<'a>(&self, now: &'a Weights) -> HashSet<&'a str> {
        let key = |record: &Record| (record.place, record.identity, record.version, record.steps);
        let old: HashSet<_> = self.records.iter().map(key).collect();
        let written = now.tensors.iter().filter(|weight| !old.contains(&key(&Record::of(weight))));
        written.map(|weight| weight.region.name()).collect()
    }
}
