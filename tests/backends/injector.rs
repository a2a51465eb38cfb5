//! The injector, judged by comparing memory with a kept copy.

use std::collections::BTreeSet;

use bitmend::{DType, Fault, internals};

use crate::support::{Model, Tensor, tuned_targets};

fn model(counts: &[usize]) -> Model {
    Model::f32(tuned_targets().next().unwrap(), counts)
}

/// The numbers of the bits that differ from the kept copy.
fn flipped(model: &Model) -> Vec<usize> {
    let now = model.memory.read();
    (0..8 * now.len())
        .filter(|bit| (now[bit / 8] ^ model.kept[bit / 8]) >> (bit % 8) & 1 == 1)
        .collect()
}

#[test]
fn the_list_is_what_changed_and_undoes_it() {
    let faults = [
        "flips=50",
        "ber=1e-3",
        "at=t1[3]",
        "burst=301",
        "wipe=1KiB",
        "flips=99,stuck=1",
        "wipe=4100",
        "pages=2",
        "lane=5",
    ];
    for (target, fault) in tuned_targets().flat_map(|target| faults.map(|fault| (target, fault))) {
        let model = Model::f32(target, &[700, 9, 500]);
        let injection = model.inject(fault, 3).unwrap();
        let mut expected = model.kept.clone();
        for change in injection.changes() {
            let start =
                model.places[change.tensor[1..].parse::<usize>().unwrap()].start + 4 * change.index;
            assert_eq!(expected[start..start + 4], change.old_bits.to_le_bytes()[..4]);
            expected[start..start + 4].copy_from_slice(&change.new_bits.to_le_bytes()[..4]);
        }
        assert!(!model.is_intact() && model.memory.read() == expected, "{fault}");
        assert_eq!(injection.flipped_bits(), flipped(&model).len() as u64);
        // SAFETY: the model is alive.
        unsafe { injection.undo() }.unwrap();
        assert!(model.is_intact());
    }
}

#[test]
fn the_damage_depends_on_the_seed_and_not_on_addresses() {
    let (a, mut b) = (model(&[300, 300]), model(&[300, 300]));
    b.regions = [("t0", 1200), ("t1", 0)]
        .map(|(name, at)| b.memory.region(name, at, &[(300, 1)], DType::F32))
        .into();
    let hits = |model: &Model, fault, seed| -> Vec<_> {
        let injection = model.inject(fault, seed).unwrap();
        injection
            .changes()
            .iter()
            .map(|c| (c.tensor.clone(), c.index, c.old_bits ^ c.new_bits))
            .collect()
    };
    for fault in ["flips=20", "ber=1e-3", "burst=40"] {
        assert_eq!(hits(&a, fault, 1), hits(&b, fault, 1));
        assert_ne!(hits(&a, fault, 1), hits(&a, fault, 2));
    }
}

#[test]
fn the_bits_named_are_the_bits_flipped() {
    let fields = [(DType::F32, 23), (DType::F16, 10), (DType::BF16, 7), (DType::F64, 52)];
    for (dtype, mantissa) in fields {
        let sign = 8 * dtype.size() - 1;
        let named =
            [("sign", sign..sign + 1), ("exponent", mantissa..sign), ("mantissa", 0..mantissa)];
        for (name, bits) in named.into_iter().chain([("13", 13..14), ("2-4|5", 2..6)]) {
            let model =
                Model::new(tuned_targets().next().unwrap(), &[Tensor::weights(dtype, 1, 0)]);
            model.inject(&format!("ber=1,bits={name}"), 0).unwrap();
            assert_eq!(flipped(&model), bits.collect::<Vec<_>>(), "{dtype} {name}");
        }
    }
    let model = model(&[10, 40]);
    model.inject(" at = t1[17] , bits=30 ", 0).unwrap();
    assert_eq!(flipped(&model), [32 * 27 + 30]);
}

#[test]
fn sites_are_uniform_over_all_bits_and_drawn_without_replacement() {
    let mut model = model(&[1000, 3000]);
    model.regions.push(model.memory.region("tied to t0", 0, &[(1000, 1)], DType::F32));
    model.inject("flips=32000", 1).unwrap();
    let bits = flipped(&model);
    assert_eq!(bits.len(), 32_000);
    // Each margin is over four standard deviations.
    assert!(bits.iter().filter(|&&bit| bit < 32_000).count().abs_diff(8000) < 300);
    assert!(
        (0..32).all(|position| bits
            .iter()
            .filter(|&&bit| bit % 32 == position)
            .count()
            .abs_diff(1000)
            < 120)
    );
    assert!(model.inject("ber=0.01", 1).unwrap().flipped_bits().abs_diff(1280) < 150);
}

#[test]
fn qualifiers_narrow_the_damage_and_the_count_is_what_changed() {
    let model = model(&[100, 100, 100]);
    let injection = model.inject("ber=1,bits=sign,tensors=?1|none,stuck=1", 0).unwrap();
    let positive = |word: &usize| model.kept[4 * word + 3] < 0x80;
    assert_eq!(
        flipped(&model),
        (100..200).filter(positive).map(|word| 32 * word + 31).collect::<Vec<_>>()
    );
    assert!((30..70).contains(&injection.flipped_bits()));
}

#[test]
fn a_wipe_is_one_run_of_zeros() {
    for (len, seed) in [(1, 0), (33, 1), (400, 2), (777, 3)] {
        let ones = Tensor { dtype: DType::U32, bytes: vec![0xff; 400], gap: 0 };
        let model = Model::new(tuned_targets().next().unwrap(), &[ones.clone(), ones]);
        model.inject(&format!("wipe={len}"), seed).unwrap();
        let bits = flipped(&model);
        assert_eq!(
            (bits.len(), bits[0] % 8, bits[bits.len() - 1] - bits[0] + 1),
            (8 * len, 0, 8 * len)
        );
    }
}

#[test]
fn a_bad_fault_is_one_line_that_names_the_cause_and_changes_nothing() {
    let model = model(&[10]);
    for (fault, cause) in [
        ("", "needs one of flips=N"),
        ("bits=3", "needs one of flips=N"),
        ("flip=3\n\x1b[2J", "unknown word `flip`"),
        ("flips", "flips takes a whole number"),
        ("flips=-1", "flips takes a whole number"),
        ("flips=321", "only 320 bits"),
        ("flips=1,ber=0.1", "a kind of fault twice"),
        ("ber=2", "from 0 to 1"),
        ("ber=nan", "from 0 to 1"),
        ("at=t0", "conv1.weight[17]"),
        ("at=t0[1,2]", "one index"),
        ("at=t0[10]", "t0 has only 10 elements"),
        ("at=t9[0]", "no tensor has that name; one is named t0"),
        ("wipe=41", "only 40 bytes"),
        ("burst=99999999999999999MiB", "a number of bytes"),
        ("flips=1,bits=64", "a bit from 0 to 63"),
        ("flips=1,bits=32", "no such bits"),
        ("flips=1,tensors=layer*", "no tensor matches"),
        ("flips=1,stuck=2", "0 or 1"),
        ("lane=8", "from 0 to 7"),
        ("misaddressed=1", "no tensor has another 4 KiB"),
        ("misaddressed=3", "pages to hit"),
    ] {
        let message = model.inject(fault, 0).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains(char::is_control), "{message}");
        assert!(model.is_intact());
    }
    assert_eq!("ber=1e-6,bits=30".parse::<Fault>().unwrap().to_string(), "ber=1e-6,bits=30");
}

#[test]
fn pages_are_whole_distinct_and_random() {
    let model = model(&[40 * 1024]);
    model.inject("pages=7", 0).unwrap();
    let mut bits = [0; 40];
    flipped(&model).into_iter().for_each(|bit| bits[bit / (8 * 4096)] += 1);
    let struck: Vec<_> = bits.into_iter().filter(|&count| count > 0).collect();
    assert!(struck.len() == 7 && struck.iter().all(|count| (15_000..17_500).contains(count)));
    assert!(model.inject("pages=41", 0).unwrap_err().to_string().contains("only 40 pages"));
}

#[test]
fn misaddressed_pages_lie_on_real_addresses_and_hold_other_weights() {
    let counts = [3000, 9, 100, 2100, 30, 30, 1500];
    for (target, seed) in tuned_targets().zip(0..).flat_map(|(t, n)| [(t, n), (t, n + 9)]) {
        let model = Model::f32(target, &counts);
        let start = internals::addresses(&model.regions[0]).start;
        let page = |byte: usize| (start + byte) / 4096;
        let all = page(model.kept.len() - 1) + 1 - page(0);
        for count in [1, 3, all] {
            let injection = model.inject(&format!("misaddressed={count}"), seed).unwrap();
            let struck: BTreeSet<_> =
                flipped(&model).into_iter().map(|bit| page(bit / 8)).collect();
            assert_eq!(struck.len(), count);
            let now = model.memory.read();
            for number in struck {
                let first = (number * 4096).saturating_sub(start);
                let copy = &now[first..now.len().min((number + 1) * 4096 - start)];
                assert!(model.kept.windows(copy.len()).any(|source| source == copy));
            }
            // SAFETY: the model is alive.
            unsafe { injection.undo() }.unwrap();
            assert!(model.is_intact());
        }
    }
}

#[test]
fn a_lane_is_one_byte_of_every_aligned_eight() {
    let tensors = [(DType::U8, 1003), (DType::F16, 1001), (DType::F32, 501), (DType::F64, 200)]
        .map(|(dtype, count)| Tensor { dtype, bytes: vec![1; count * dtype.size()], gap: 0 });
    for lane in 0..8 {
        let model = Model::new(tuned_targets().next().unwrap(), &tensors);
        let start = internals::addresses(&model.regions[0]).start;
        model.inject(&format!("lane={lane}"), 0).unwrap();
        let bytes: BTreeSet<_> = flipped(&model).into_iter().map(|bit| bit / 8).collect();
        assert!(bytes.iter().all(|byte| (start + byte) % 8 == lane));
        // Of 826 bytes, about one in 256 is drawn as it was.
        assert!((810..=828).contains(&bytes.len()), "{}", bytes.len());
    }
}
