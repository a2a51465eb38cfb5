//! `audit` and `inject`.

use half::{bf16, f16};
use safetensors::SafeTensors;
use serde_json::json;

use super::*;

#[test]
fn statistics_are_those_of_a_sort_and_only_suspects_fail() {
    let mut heavy = weights(5000, 1);
    // Far past the threshold, but with a tail that leads up to it.
    heavy[..3].copy_from_slice(&[9.0, 80.0, -400.0]);
    let mask = |fill: f32| bytes_of(&[0.0, 0.0, 0.0, 0.0, 0.0, fill, fill, fill]);
    let file = safetensors(&[
        ("heavy", Dtype::F32, &[50, 100], bytes_of(&heavy)),
        ("mask.inf", Dtype::F32, &[8], mask(f32::NEG_INFINITY)),
        ("mask.min", Dtype::F32, &[8], mask(f32::MIN)),
        ("range", Dtype::F32, &[2], bytes_of(&[0.001, 1.0])),
        ("steps", Dtype::U8, &[3], vec![0, 0, 255]),
    ]);
    let folder = Folder::new();
    folder.write("m", &file);
    let report = folder.json("audit m --repair -o out", 0);
    assert!(folder.read("out") == file);

    let lower_median = |mut values: Vec<f32>| {
        values.sort_by(f32::total_cmp);
        values[(values.len() - 1) / 2]
    };
    let median = lower_median(heavy.clone());
    let mad = f64::from(lower_median(heavy.iter().map(|value| (value - median).abs()).collect()));
    let [heavy, inf, min, _, steps] = &report["tensors"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    for (key, expected) in
        [("median", median.into()), ("mad", mad), ("max_z", (400.0 + f64::from(median)) / mad)]
    {
        assert!((heavy[key].as_f64().unwrap() / expected - 1.0).abs() < 1e-12, "{key}: {heavy}");
    }
    assert_eq!(
        [&heavy["outliers"], &heavy["count"], &inf["inf"], &min["outliers"]],
        [2, 5000, 3, 0]
    );
    assert_eq!(
        (&min["max_z"], &steps["median"], &steps["dtype"]),
        (&json!(null), &json!(null), &json!("u8"))
    );
    assert!(folder.text("audit m", 0).contains("2 outliers in scale"));
}

#[test]
fn a_scalar_infinity_and_live_channels_among_dead_ones_are_no_damage() {
    let mut mostly_dead: Vec<f32> = weights(1000, 4).iter().map(|value| value * 1e-9).collect();
    mostly_dead[..410].copy_from_slice(&weights(410, 5));
    let file = |values: &[f32]| {
        safetensors(&[
            ("best_loss", Dtype::F32, &[], bytes_of(&[f32::INFINITY])),
            ("w", Dtype::F32, &[1000], bytes_of(values)),
        ])
    };
    let folder = Folder::new();
    folder.write("m", file(&mostly_dead));
    let report = folder.json("audit m --repair -o out", 0);
    assert!(report["tensors"][1]["outliers"] == 410 && folder.read("out") == folder.read("m"));
    assert!(!folder.text("seal m", 0).contains("warning"));

    load::flip(&mut mostly_dead[3], 30);
    folder.write("bad", file(&mostly_dead));
    let report = folder.json("audit bad", 1);
    assert!(report["suspect_count"] == 1 && report["suspects"][0]["index"] == 3);
}

#[test]
fn a_flipped_top_exponent_bit_is_found_and_undone_in_each_float_type() {
    let mut values = weights(4000, 2);
    // That flip turns the first into a NaN and the second into Inf.
    values[..3].copy_from_slice(&[1.5, -1.0, 0.25]);
    let convert = |to: fn(f32) -> Vec<u8>| values.iter().flat_map(|&value| to(value)).collect();
    let types: [(Dtype, Vec<u8>); 4] = [
        (Dtype::F16, convert(|value| f16::from_f32(value).to_le_bytes().into())),
        (Dtype::BF16, convert(|value| bf16::from_f32(value).to_le_bytes().into())),
        (Dtype::F32, bytes_of(&values)),
        (Dtype::F64, convert(|value| f64::from(value).to_le_bytes().into())),
    ];
    for (dtype, bytes) in types {
        let (folder, size) = (Folder::new(), dtype.size());
        let start = |file: &[u8]| file.len() - 4000 * size;
        folder.write("m", safetensors(&[("w", dtype, &[4000], bytes)]));
        folder.edit("m", "bad", |file| {
            let start = start(file);
            (1..=3).for_each(|n| file[start + n * size - 1] ^= 0x40);
        });
        let report = folder.json("audit bad", 1);
        let suspects = report["suspects"].as_array().unwrap();
        assert_eq!(
            suspects.iter().map(|s| &s["repair"]).collect::<Vec<_>>(),
            [1.5, -1.0, 0.25],
            "{dtype:?}"
        );
        assert_eq!([&report["tensors"][0]["nan"], &report["tensors"][0]["inf"]], [1, 1]);
        let text = folder.text("audit bad --repair -o out", 0);
        assert!(text.contains("w[2]") && text.contains(&format!("bit {}", 8 * size - 2)), "{text}");
        assert!(folder.read("out") == folder.read("m"), "{dtype:?}");
        assert!(folder.text("seal bad", 0).contains("warning: 1 tensor may be damaged already"));
    }
}

#[test]
fn suspects_past_those_listed_are_counted_and_repaired_too() {
    let folder = Folder::new();
    folder.write("m", model(0));
    folder.json("inject m --fault flips=900,bits=30 -o bad", 0);
    let report = folder.json("audit bad --repair -o out", 0);
    assert!(report["suspect_count"] == 900 && report["suspects"].as_array().unwrap().len() < 200);
    assert!(folder.read("out") == folder.read("m"));
}

#[test]
fn inject_lists_exactly_what_it_changed_and_repeats_itself() {
    let (folder, file) = (Folder::new(), model(0));
    folder.write("m", &file);
    let printed = folder.json("inject m --fault ber=1e-5 --seed 7 -o a", 0);
    let list: Value = serde_json::from_slice(&folder.read("a.faults.json")).unwrap();
    assert_eq!(printed, list);

    let (tensors, mut replayed) = (SafeTensors::deserialize(&file).unwrap(), file.clone());
    for change in list["changes"].as_array().unwrap() {
        let data = tensors.tensor(change["tensor"].as_str().unwrap()).unwrap().data().as_ptr();
        let at =
            data.addr() - file.as_ptr().addr() + 4 * change["index"].as_u64().unwrap() as usize;
        let bytes = |key: &str| (change[key].as_u64().unwrap() as u32).to_le_bytes();
        assert_eq!(replayed[at..at + 4], bytes("old_bits"));
        replayed[at..at + 4].copy_from_slice(&bytes("new_bits"));
    }
    assert!(replayed == folder.read("a") && folder.read("m") == file);
    let flipped: u32 = file.iter().zip(&replayed).map(|(a, b)| (a ^ b).count_ones()).sum();
    assert!(list["injected"] == flipped && flipped > 30);

    folder.json("inject m --fault ber=1e-5 --seed 7 -o b", 0);
    folder.json("inject m --fault ber=1e-5 --seed 8 -o c", 0);
    assert!(folder.read("b") == replayed && folder.read("c") != replayed);
}

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    let mut values = weights(100, 3);
    values[0] = f32::NAN;
    let name = "a\x1b[2J\u{9b}\r\u{202e}b";
    let folder = Folder::new();
    folder.write("m", safetensors(&[(name, Dtype::F32, &[100], bytes_of(&values))]));
    let commands = [
        ("audit m", 1),
        ("seal m", 0),
        ("inject m --fault flips=1 -o x", 0),
        ("verify x --seal m.bitmend", 1),
    ];
    for (args, code) in commands {
        let text = folder.text(args, code);
        assert!(text.contains(r"a\u{1b}[2J\u{9b}\r\u{202e}b"), "{text}");
        assert!(!text.contains(['\x1b', '\u{9b}', '\r', '\u{202e}']), "{text:?}");
    }
    assert_eq!(folder.json("audit m", 1)["tensors"][0]["name"], name);
}
