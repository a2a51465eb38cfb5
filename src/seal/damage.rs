//! Damage follows the data: values that were lost stay lost until others take their place.
//!
//! No library says what a new value was computed from. So for the length of a declared update, each
//! lost tile holds a marker that arithmetic, conversion and copying all carry along. Wherever the
//! marker is afterwards, the damage is. An update that nobody declared has run by the time it is
//! seen, so there the damage stays with every tensor that may have inherited it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use super::device::DeviceSeal;
use super::{marker, values};
use crate::backend::{Layout, memory};
use crate::code::{Keys, TILE_BYTES};
use crate::config::{Config, OnFailure, Policy};
use crate::device::Device;
use crate::dtype::{DType, little_endian};
use crate::error::Result;
use crate::region::Region;
use crate::stats::Float;

/// A tile that is beyond its code has over 16 wrong words, which are over this many elements.
const FEWEST_WRONG: usize = 8;

/// What is known of the damage in a tile.
#[derive(Debug, Clone, Copy)]
pub(super) struct Taint {
    /// The right values differ from these in many places. It may also be the check data that was
    /// lost, or a conversion may have rounded the difference away.
    certain: bool,
    /// No right value is as large as this.
    limit: f64,
}

impl Taint {
    pub const UNKNOWN: Self = Self { certain: false, limit: f64::INFINITY };
}

/// What an update has made of a damaged tile, or of one that its damage has reached.
#[derive(Debug, Clone, Copy)]
pub(super) enum Fate {
    Replaced,
    Damaged {
        taint: Taint,
        /// The tile's check data, if it has kept any, is still that of the right values.
        checkable: bool,
        untouched: bool,
    },
}

/// The damage that went into an update.
#[derive(Default)]
pub(super) struct Damaged {
    spans: Vec<DamagedSpan>,
    /// The tensors that held NaN when all was well.
    holding_nan: HashSet<String>,
}

struct DamagedSpan {
    device: Device,
    addresses: Range<usize>,
    dtype: DType,
    writable: bool,
    regions: Vec<Region>,
    tiles: Vec<DamagedTile>,
}

struct DamagedTile {
    /// Bytes from the start of the span.
    place: Range<usize>,
    taint: Taint,
    checkable: bool,
    /// What it held before a declared update.
    found: Option<Vec<u8>>,
    marked: bool,
}

/// Where the elements of a damaged span are in a span of the new layout.
enum Heir<'a> {
    InPlace,
    /// Moved or converted, in the same order.
    InOrder,
    Reordered(&'a Region, &'a Region),
    Unknown,
}

impl Damaged {
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The tensors that hold it.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.spans.iter().flat_map(DamagedSpan::names)
    }

    /// Adds the lost and the tainted tiles of a device, or all if its tables are lost. No weight is read.
    pub fn note(&mut self, seal: &DeviceSeal, has_tables: bool, config: &Config) -> Result<()> {
        let layout = &seal.layout;
        let mut tiles: BTreeMap<usize, Option<Taint>> = match has_tables {
            true => seal.given_up.range(..layout.tiles).map(|(&tile, _)| (tile, None)).collect(),
            false => (0..layout.tiles).map(|tile| (tile, Some(Taint::UNKNOWN))).collect(),
        };
        tiles.extend(seal.tainted.iter().map(|(&tile, &taint)| (tile, Some(taint))));
        for group in 0..layout.groups.len() {
            if seal.summary(group).is_some_and(|(_, s)| s.nan > 0) && !seal.is_tainted(group) {
                self.holding_nan.extend(layout.regions_of(group).map(|r| r.name.clone()));
            }
        }
        // The exponent repair may have brought a tile as near to the right values as it likes.
        let as_found = config.policy == Policy::Exact && config.on_failure == OnFailure::Error;
        let check_data = seal.check_data(config);
        let keys = if as_found && !tiles.is_empty() { check_data.seed()? } else { None };
        let keys = keys.map(Keys::new);
        for (number, inherited) in tiles {
            let (span, addresses) = layout.tile(number);
            let taint = match (inherited, &keys) {
                (Some(taint), _) => taint,
                (None, keys) => Taint {
                    certain: match keys.as_ref().filter(|_| span.writable) {
                        Some(keys) => check_data.codes(number..number + 1)?[0].is_whole(keys),
                        None => false,
                    },
                    limit: (seal.summary(span.group))
                        .map_or(f64::INFINITY, |(float, s)| 2.0 * values::largest(float, &s)),
                },
            };
            let start = addresses.start - span.addresses.start;
            let place = start..start + addresses.len();
            let checkable = inherited.is_none();
            let tile = DamagedTile { place, taint, checkable, found: None, marked: false };
            match self.spans.last_mut() {
                Some(last)
                    if (last.device, &last.addresses) == (layout.device, &span.addresses) =>
                {
                    last.tiles.push(tile);
                }
                _ => self.spans.push(DamagedSpan {
                    device: layout.device,
                    addresses: span.addresses.clone(),
                    dtype: layout.groups[span.group].dtype,
                    writable: span.writable,
                    regions: layout.regions_of(span.group).cloned().collect(),
                    tiles: vec![tile],
                }),
            }
        }
        Ok(())
    }

    /// Keeps a copy of each damaged tile, and puts the marker in its place. Returns false if no
    /// tile has one.
    ///
    /// # Safety
    ///
    /// The regions that were noted are still valid.
    pub unsafe fn mark(&mut self) -> Result<bool> {
        for span in &mut self.spans {
            for tile in &mut span.tiles {
                let address = span.addresses.start + tile.place.start;
                let mut found = vec![0; tile.place.len()];
                // SAFETY: passed on from the caller.
                unsafe { memory::read_now(span.device, address, &mut found)? };
                let marker = marker::bytes(span.dtype, found.len()).filter(|_| span.writable);
                (tile.found, tile.marked) = (Some(found), marker.is_some());
                if let Some(marker) = marker {
                    // SAFETY: as above, and the span is writable.
                    unsafe { memory::write_now(span.device, address, &marker)? };
                }
            }
        }
        Ok(self.is_marked())
    }

    /// Puts the copies back wherever the marker is as it was written.
    ///
    /// # Safety
    ///
    /// As for [`Self::mark`].
    pub unsafe fn lift(&mut self) -> Result<()> {
        for span in &mut self.spans {
            for tile in span.tiles.iter_mut().filter(|tile| tile.marked) {
                let (address, mut now) =
                    (span.addresses.start + tile.place.start, vec![0; tile.place.len()]);
                // SAFETY: passed on from the caller.
                unsafe { memory::read_now(span.device, address, &mut now)? };
                if let Some(found) = &tile.found
                    && marker::bytes(span.dtype, now.len()) == Some(now)
                {
                    // SAFETY: as above, and a span with a marker is writable.
                    unsafe { memory::write_now(span.device, address, found)? };
                    // From here on it is as if nobody had declared the update.
                    (tile.found, tile.marked) = (None, false);
                }
            }
        }
        Ok(())
    }

    fn is_marked(&self) -> bool {
        self.spans.iter().flat_map(|span| &span.tiles).any(|tile| tile.marked)
    }

    /// Finds the damage in a new layout, and puts the copies back wherever the marker is still in
    /// its place. `regions` are those of all devices.
    ///
    /// # Safety
    ///
    /// The layout's spans are valid.
    pub unsafe fn trace(
        &self,
        layout: &Layout,
        regions: &[Region],
        update: &Written<'_>,
    ) -> Result<BTreeMap<usize, Fate>> {
        let mut by_name = HashMap::<&str, Vec<&DamagedSpan>>::new();
        for span in &self.spans {
            span.names().for_each(|name| by_name.entry(name).or_default().push(span));
        }
        let by_place: HashMap<_, _> =
            self.spans.iter().map(|span| ((span.device, &span.addresses), span)).collect();
        let (vanished, known) = (self.vanished(regions), self.known_bytes());
        let mut fates = BTreeMap::new();
        for (number, span) in layout.spans.iter().enumerate() {
            let (dtype, mine) = (layout.groups[span.group].dtype, layout.regions_of(span.group));
            let mut heirs = Vec::new();
            let in_place = by_place.get(&(layout.device, &span.addresses)).copied();
            let in_place = in_place.filter(|old| old.dtype == dtype);
            heirs.extend(in_place.map(|old| (old, Heir::InPlace)));
            for region in mine.clone().filter(|_| in_place.is_none()) {
                for &old in by_name.get(region.name()).into_iter().flatten() {
                    heirs.extend(old.heir(region, &span.addresses).map(|heir| (old, heir)));
                }
            }
            let mut trace = Trace { layout, span: number, dtype, bytes: None, fates: &mut fates };
            if (update.is_new)(span.group) && mine.clone().any(|r| vanished.contains(&r.count())) {
                trace.all();
            }
            let is_recorded = mine.clone().any(|region| (update.is_recorded)(region.name()));
            // SAFETY: passed on from the caller.
            unsafe {
                for (old, heir) in &heirs {
                    for tile in &old.tiles {
                        trace.follow(old, tile, heir, is_recorded)?;
                    }
                }
                if self.is_marked() && (!heirs.is_empty() || (update.has_changed)(span.group)) {
                    let held_nan = mine.clone().any(|r| self.holding_nan.contains(r.name()));
                    trace.search(&known, !held_nan, update.goes_on)?;
                }
                trace.write_back()?;
            }
        }
        Ok(fates)
    }

    /// The sizes of damaged tensors that have lost both their name and their place unobserved.
    fn vanished(&self, regions: &[Region]) -> HashSet<usize> {
        let names: HashSet<_> = regions.iter().map(Region::name).collect();
        let places: HashSet<_> = regions.iter().map(|r| (r.device, r.address)).collect();
        let is_left =
            |r: &Region| names.contains(r.name()) || places.contains(&(r.device, r.address));
        let unobserved = self.spans.iter().filter(|span| span.tiles[0].found.is_none());
        let vanished = unobserved.filter(|span| !span.regions.iter().any(is_left));
        vanished.flat_map(|span| span.regions.iter().map(Region::count)).collect()
    }

    /// The contents of tiles that are wrong wherever they turn up. Zeros are right in many places.
    fn known_bytes(&self) -> HashSet<&[u8]> {
        let tiles = self.spans.iter().flat_map(|span| &span.tiles);
        let certain =
            tiles.filter(|tile| tile.taint.certain).filter_map(|tile| tile.found.as_deref());
        certain.filter(|bytes| bytes.iter().any(|&byte| byte != 0)).collect()
    }
}

/// What the guard knows of an update, for [`Damaged::trace`].
pub(super) struct Written<'a> {
    /// Of a group: its memory was not guarded before; that, or it is not as sealed.
    pub is_new: &'a dyn Fn(usize) -> bool,
    pub has_changed: &'a dyn Fn(usize) -> bool,
    /// Of a tensor: its engine recorded a write to it.
    pub is_recorded: &'a dyn Fn(&str) -> bool,
    /// Forwards will run on the damage, so no marker may stay in the weights.
    pub goes_on: bool,
}

impl DamagedSpan {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.regions.iter().map(Region::name)
    }

    /// How the tensor that has this span's name, and lies in `addresses`, relates to it.
    fn heir<'a>(&'a self, new: &'a Region, addresses: &Range<usize>) -> Option<Heir<'a>> {
        let old = self.regions.iter().find(|old| old.name == new.name)?;
        if old.is_at(new) && addresses.len() < new.extent().len() {
            // Another piece of a view with gaps, which has not moved.
            return None;
        }
        let is_dense = old.extent() == self.addresses && new.extent() == *addresses;
        Some(if !is_dense || old.count() != new.count() {
            Heir::Unknown
        } else if old.has_order_of(new) {
            Heir::InOrder
        } else {
            Heir::Reordered(old, new)
        })
    }
}

/// The search for damage in one span of the new layout.
struct Trace<'a> {
    layout: &'a Layout,
    span: usize,
    dtype: DType,
    /// A copy of the span once it is needed, and the tiles of the copy that were edited.
    bytes: Option<(Vec<u8>, HashSet<usize>)>,
    fates: &'a mut BTreeMap<usize, Fate>,
}

impl Trace<'_> {
    fn len(&self) -> usize {
        self.layout.spans[self.span].addresses.len()
    }

    unsafe fn copy(&mut self) -> Result<&mut (Vec<u8>, HashSet<usize>)> {
        if self.bytes.is_none() {
            let (mut bytes, span) = (memory::zeroed(self.len())?, &self.layout.spans[self.span]);
            // SAFETY: the caller of `Damaged::trace` vouches for the span.
            unsafe { memory::read_now(self.layout.device, span.addresses.start, &mut bytes)? };
            self.bytes = Some((bytes, HashSet::new()));
        }
        Ok(self.bytes.get_or_insert_default())
    }

    unsafe fn write_back(self) -> Result<()> {
        let span = &self.layout.spans[self.span];
        let Some((bytes, edited)) = self.bytes.filter(|_| span.writable) else { return Ok(()) };
        edited.into_iter().try_for_each(|tile| {
            let start = tile * TILE_BYTES;
            let bytes = &bytes[start..bytes.len().min(start + TILE_BYTES)];
            // SAFETY: as for `copy`, and the span is writable.
            unsafe { memory::write_now(self.layout.device, span.addresses.start + start, bytes) }
        })
    }

    fn reach(&mut self, offsets: impl Iterator<Item = usize>, fate: Fate) {
        let mut last = None;
        for tile in offsets.map(|offset| self.layout.tile_at(self.span, offset)) {
            if last.replace(tile) != Some(tile) {
                let known = self.fates.entry(tile).or_insert(fate);
                if matches!(known, Fate::Replaced) {
                    *known = fate;
                }
            }
        }
    }

    fn all(&mut self) {
        self.reach((0..self.len()).step_by(TILE_BYTES), derived(Taint::UNKNOWN));
    }

    /// Looks at the elements that stand where those of a damaged tile did.
    unsafe fn follow(
        &mut self,
        old: &DamagedSpan,
        tile: &DamagedTile,
        heir: &Heir<'_>,
        is_recorded: bool,
    ) -> Result<()> {
        let (dtype, width) = (self.dtype, self.dtype.size());
        let floats = Float::of(old.dtype).zip(Float::of(dtype));
        let before = tile.place.clone().step_by(old.dtype.size());
        let offsets: Vec<usize> = match heir {
            Heir::InPlace | Heir::InOrder => {
                before.map(|at| at / old.dtype.size() * width).collect()
            }
            Heir::Reordered(from, to) => {
                let indices = before.filter_map(|at| from.index_at(from.address + at));
                indices.map(|index| to.address_of(index) - to.address).collect()
            }
            // The search for the marker covers these.
            Heir::Unknown if tile.marked && floats.is_some() => return Ok(()),
            Heir::Unknown => {
                self.all();
                return Ok(());
            }
        };
        let same_bytes = old.dtype == dtype && !matches!(heir, Heir::Reordered(..));
        let mut taint = Taint { certain: tile.taint.certain && same_bytes, ..tile.taint };
        let checkable = tile.checkable && same_bytes;
        let Some(found) = tile.found.as_ref().filter(|_| floats.is_some() || old.dtype == dtype)
        else {
            taint.certain &= !is_recorded;
            let fate = Fate::Damaged { taint, checkable, untouched: !is_recorded };
            self.reach(offsets.into_iter(), fate);
            return Ok(());
        };

        let convert = |bits| match floats {
            Some((from, to)) if from != to => to.near(from.value(bits)),
            _ => bits,
        };
        let kept: Vec<u64> = old.dtype.elements(found).map(convert).collect();
        // SAFETY: passed on from the caller.
        let (bytes, edited) = unsafe { self.copy()? };
        let now: Vec<u64> =
            offsets.iter().map(|&at| little_endian(&bytes[at..][..width])).collect();
        let left = if tile.marked { marker::left_in(dtype, &now) } else { Vec::new() };
        for &element in &left {
            let at = offsets[element];
            bytes[at..][..width].copy_from_slice(&kept[element].to_le_bytes()[..width]);
            edited.insert(at / TILE_BYTES);
        }
        if !left.is_empty() {
            taint.certain &= left.len() == now.len();
            let untouched = marker::is_untouched(dtype, &now);
            let fate = Fate::Damaged { taint, checkable, untouched };
            self.reach(left.into_iter().map(|element| offsets[element]), fate);
            return Ok(());
        }

        // The marker is gone, but a copy of the damage from before the update may have replaced it.
        let differing = kept.iter().zip(&now).filter(|(kept, now)| kept != now).count();
        let is_copy = if tile.taint.certain && old.dtype == dtype {
            differing <= FEWEST_WRONG.min(now.len() / 2)
        } else {
            differing == 0 && !tile.marked && !is_recorded
        };
        let shows = floats.is_some_and(|(_, float)| shows(float, tile.taint, &kept, &now));
        let fate = if is_copy || shows {
            taint.certain &= differing == 0;
            Fate::Damaged { taint, checkable, untouched: differing == 0 }
        } else {
            Fate::Replaced
        };
        self.reach(offsets.into_iter(), fate);
        Ok(())
    }

    /// Looks for the marker, and for copies of damaged tiles, anywhere in the span.
    unsafe fn search(&mut self, known: &HashSet<&[u8]>, for_nan: bool, clear: bool) -> Result<()> {
        let float = Float::of(self.dtype).filter(|_| for_nan);
        let mut reached = Vec::new();
        // SAFETY: passed on from the caller.
        let (bytes, edited) = unsafe { self.copy()? };
        for (number, tile) in bytes.chunks_mut(TILE_BYTES).enumerate() {
            let mut is_damaged = known.contains(&*tile);
            if let Some(float) = float {
                let elements = tile.chunks_exact_mut(float.dtype().size());
                for element in elements.filter(|element| float.is_nan(little_endian(element))) {
                    is_damaged = true;
                    if !clear {
                        break;
                    }
                    element.fill(0);
                    edited.insert(number);
                }
            }
            reached.extend(is_damaged.then_some(number * TILE_BYTES));
        }
        self.reach(reached.into_iter(), derived(Taint::UNKNOWN));
        Ok(())
    }
}

fn derived(taint: Taint) -> Fate {
    Fate::Damaged { taint, checkable: false, untouched: false }
}

/// True if `now` has, give or take a conversion, a value of `kept` that is wrong for certain.
fn shows(float: Float, taint: Taint, kept: &[u64], now: &[u64]) -> bool {
    let is_near =
        |kept: f64, now: f64| (kept - now).abs() <= kept.abs() / 128.0 || now.is_infinite();
    let pairs = kept.iter().zip(now).map(|(&kept, &now)| (float.value(kept), float.value(now)));
    let is_wiped = taint.certain && kept.iter().all(|&bits| bits == kept[0]);
    is_wiped && pairs.clone().all(|(kept, now)| is_near(kept, now))
        || pairs.into_iter().any(|(kept, now)| {
            kept.is_finite() && kept.abs() > taint.limit && taint.limit > 0.0 && is_near(kept, now)
        })
}
