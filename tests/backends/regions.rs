//! Which memory is guarded: ties, overlaps, views, patterns and read-only mappings.

use bitmend::{Config, DType, Policy};

use crate::support::{Model, Tensor, integrity, targets, tuned_targets};

#[test]
fn tied_and_overlapping_tensors_are_scanned_and_repaired_once() {
    for (target, policy) in tuned_targets().flat_map(|t| [(t, Policy::Exact), (t, Policy::ZScore)])
    {
        let mut model = Model::f32(target, &[100]);
        let region = |name, first: usize, count| {
            model.memory.region(name, 4 * first, &[(count, 1)], DType::F32)
        };
        model.regions = vec![region("embed", 0, 60), region("head", 0, 60), region("tail", 50, 50)];
        let guard = model.guard(Config::default().policy(policy));
        assert_eq!((guard.coverage().protected_bytes, guard.coverage().tensors.len()), (400, 3));

        model.memory.flip(32 * 55 + 30);
        model.memory.flip(32 * 70 + 30);
        let events = guard.scan(true).unwrap().events;
        let places: Vec<_> = events.iter().map(|event| (&*event.tensor, event.index)).collect();
        assert_eq!(places, [("embed", 55), ("tail", 20)]);
        assert!(model.is_intact());
    }
}

#[test]
fn memory_shared_by_two_dtypes_is_guarded_by_exact_and_skipped_by_zscore() {
    for target in tuned_targets() {
        let mut model = Model::f32(target, &[8, 8]);
        model.regions.push(model.memory.region("halves", 0, &[(16, 1)], DType::F16));
        let coverage = model.guard(Config::default().policy(Policy::ZScore)).coverage();
        assert_eq!(coverage.skipped.keys().collect::<Vec<_>>(), ["halves", "t0"]);
        assert_eq!((coverage.protected_bytes, coverage.tensors.len()), (32, 1));

        let guard = model.guard(Config::default());
        model.memory.flip(70);
        assert_eq!(guard.scan(true).unwrap().events[0].index, 2);
        assert!(model.is_intact());
    }
}

#[test]
fn the_gaps_of_a_view_are_neither_guarded_nor_counted() {
    for (target, policy) in targets().flat_map(|t| [(t, Policy::Exact), (t, Policy::ZScore)]) {
        // The transpose of the first two columns of a 3 × 3 matrix.
        let values = [0.1, 0.2, 90.0, 0.3, 0.25, 90.0, 0.5, 0.6, 90.0];
        let mut model = Model::new(target, &[Tensor::of(DType::F64, values)]);
        model.regions = vec![model.memory.region("view", 0, &[(2, 1), (3, 3)], DType::F64)];
        let guard = model.guard(Config::default().policy(policy));
        assert_eq!(
            (guard.coverage().protected_bytes, guard.coverage().tensors[0].median),
            (48, Some(0.25))
        );

        model.memory.flip(64 * 5 + 61);
        let expected = model.memory.read();
        model.memory.flip(64 * 4 + 62);
        let events = guard.scan(true).unwrap().events;
        assert_eq!((events.len(), events[0].index), (1, 4));
        assert!(model.memory.read() == expected);
    }
}

#[test]
fn what_is_left_out_is_named_with_the_reason() {
    let target = tuned_targets().next().unwrap();
    let float = |count| Tensor::weights(DType::F32, count, 0);
    let mut model =
        Model::new(target, &[float(9), float(9), float(0), Tensor::weights(DType::I64, 1, 0)]);
    model.regions.push(model.memory.region("other", 0, &[(1, 1)], DType::F32));
    let guard = model.guard(Config::default().policy(Policy::ZScore).include("t?").exclude("*1"));
    let skipped: Vec<_> =
        guard.coverage().skipped.into_iter().map(|(name, why)| format!("{name} {why}")).collect();
    let expected = [
        "other matches no `include` pattern",
        "t1 excluded by `*1`",
        "t2 has no elements",
        "t3 policy `zscore` covers only floats, and this is i64",
    ];
    assert_eq!(skipped, expected);
    model.memory.flip(8 * 36 + 30);
    assert!(guard.scan(true).unwrap().clean);

    let error = model.try_guard(Config::default().include("none")).unwrap_err();
    assert!(error.to_string().starts_with("nothing to guard"), "{error}");
    model.regions.push(model.regions[0].clone());
    assert_eq!(
        model.try_guard(Config::default()).unwrap_err().to_string(),
        "two regions are named t0"
    );
}

#[test]
fn damage_in_a_read_only_region_is_an_error_and_is_left_alone() {
    for (target, policy) in tuned_targets().flat_map(|t| [(t, Policy::Exact), (t, Policy::ZScore)])
    {
        let mut model = Model::f32(target, &[50]);
        model.regions[0] = model.regions[0].clone().read_only();
        let guard = model
            .guard(Config::default().policy(policy).on_failure(bitmend::OnFailure::Approximate));
        model.memory.flip(30);
        let found = model.memory.read();
        for _ in 0..2 {
            assert!(integrity(guard.scan(true)).to_string().contains("read-only"));
            assert!(integrity(guard.poll()).to_string().contains("read-only"));
        }
        assert!(model.memory.read() == found);
        assert_eq!(guard.stats().unrecoverable, 1);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_only_mapping_is_recognised_without_being_told() {
    use std::os::fd::{AsRawFd, FromRawFd};
    use std::os::unix::fs::FileExt;

    // SAFETY: the descriptor is new, and the mapping is only reached through the guard and the
    // injector, which are gone when it is unmapped.
    unsafe {
        let file = std::fs::File::from_raw_fd(libc::memfd_create(c"weights".as_ptr(), 0));
        file.write_all_at(&[7; 4096], 0).unwrap();
        let start = libc::mmap(
            std::ptr::null_mut(),
            4096,
            libc::PROT_READ,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        );
        let regions = vec![bitmend::Region::new("w", start.cast(), 1024, DType::F32)];
        let guard = bitmend::Guard::new(regions.clone(), Config::default()).unwrap();
        file.write_all_at(&[8], 100).unwrap();
        assert!(integrity(guard.scan(true)).to_string().contains("read-only"));
        let refusal = bitmend::inject(&regions, &"flips=1".parse().unwrap(), 0).unwrap_err();
        assert!(refusal.to_string().contains("w is read-only"));
        drop(guard);
        libc::munmap(start, 4096);
    }
}
