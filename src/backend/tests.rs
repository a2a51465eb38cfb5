//! The host back end in a process that is restricted, or whose memory goes away.

use memmap2::{MmapMut, MmapOptions};

use super::*;
use crate::code::{Keys, TILE_BYTES};
use crate::dtype::DType;
use crate::error::Error;
use crate::region::Region;
use crate::support::sandbox;

fn layout_of(weights: &mut [u8]) -> Arc<Layout> {
    let region = Region::new("fc.weight", weights.as_mut_ptr(), weights.len() / 4, DType::F32);
    let runs = region.runs().unwrap();
    Arc::new(Layout::new(Device::Cpu, vec![(region, runs)]))
}

fn opened(layout: &Arc<Layout>) -> Result<Box<dyn Backend>> {
    // SAFETY: each test keeps its weights for as long as it reads them other than by `peek`.
    unsafe { open(layout.clone(), Policy::Exact, 1, None, NonZeroUsize::new(1)) }
}

fn peek_at_a_file_that_is_cut_short() {
    const LEN: usize = 3 * TILE_BYTES + 100;
    let file = tempfile::tempfile().unwrap();
    file.set_len(LEN as u64).unwrap();
    // SAFETY: once the file is cut short, only the kernel reads the map.
    let mut weights = unsafe { MmapMut::map_mut(&file) }.unwrap();
    weights.iter_mut().zip(0u32..).for_each(|(byte, i)| *byte = (i % 251) as u8);
    let mut backend = opened(&layout_of(&mut weights)).unwrap();
    backend.seal(std::slice::from_ref(&(0..4))).unwrap();
    let mut peek = |tiles| backend.peek(tiles, &mut Findings::default());
    assert!(peek(0..10).unwrap().is_empty());
    weights[2 * TILE_BYTES - 1] ^= 1;
    assert_eq!(Vec::from_iter(peek(0..10).unwrap().into_keys()), [1]);

    file.set_len(2 * TILE_BYTES as u64 + 5000).unwrap();
    assert!(peek(0..2).is_ok());
    for tiles in [2..3, 3..4, 0..10] {
        assert!(matches!(peek(tiles), Err(Error::Device(why)) if why.contains("read fc.weight")));
    }
}

#[test]
fn peek_names_the_tensor_that_it_cannot_read() {
    peek_at_a_file_that_is_cut_short();
}

#[test]
fn peek_is_as_safe_where_the_sandbox_refuses_process_vm_readv() {
    sandbox::refusing(libc::SYS_process_vm_readv, peek_at_a_file_that_is_cut_short);
}

#[test]
fn running_out_of_address_space_is_an_error() {
    let mut weights = MmapOptions::new().len(256 << 20).map_anon().unwrap();
    let layout = layout_of(&mut weights);
    let mut backend = opened(&layout).unwrap();
    sandbox::short_of_memory(|| {
        let check_data = CheckData::of(&*backend, &layout, Policy::Exact);
        let results = [
            opened(&layout).map(drop),
            check_data.codes(0..layout.tiles).map(drop),
            check_data.inherit(&check_data, &Keys::new(1), &[(0, 0)]),
            backend.seal(&[]),
            backend.rebuild(&mut Findings::default()),
            backend.summarise(&[0]).map(drop),
        ];
        for result in results {
            assert!(matches!(result, Err(Error::Device(why)) if why.starts_with("out of memory")));
        }
    });
}

#[test]
fn only_shared_mappings_are_shared() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(100).unwrap();
    // SAFETY: neither map is read.
    let maps = unsafe { [MmapMut::map_mut(&file), MmapOptions::new().map_copy(&file)] };
    let [shared, private] = maps.map(Result::unwrap);
    let addresses = [shared.as_ptr().addr() + 99, private.as_ptr().addr(), 0];
    assert_eq!(addresses.map(memory::is_shared), [true, false, false]);
}
