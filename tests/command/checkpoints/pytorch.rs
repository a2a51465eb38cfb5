//! The files that torch writes, against what torch says is in them.

use bitmend::{Config, DType, Region};

use super::*;
use crate::{python, refuses};

/// One test, since importing torch takes longer than all the rest.
#[test]
fn files_written_by_torch() {
    let folder = Folder::new();
    if !python::run(include_str!("torch_files.py"), folder.0.path()) {
        return;
    }
    names_and_statistics_are_torchs(&folder);
    any_of_them_is_restored_byte_for_byte(&folder);
    views_are_loaded_in_logical_order(&folder);
    repairs_keep_the_archive_valid(&folder);
    for file in ["plain.pt", "legacy.pt", "legacy_views.pt", "exported.pt2"] {
        let bytes = folder.read(file);
        for len in [30, 300, bytes.len() / 2, bytes.len() - 1] {
            folder.write("cut", &bytes[..len]);
            refuses(&mut folder.command("seal cut"), "truncated");
        }
    }
    assert!(!folder.path("executed").exists(), "the pickle was run");
    refuses(&mut folder.command("audit expanding.pt"), "views expand");
}

fn names_and_statistics_are_torchs(folder: &Folder) {
    let expected: Value = serde_json::from_slice(&folder.read("expected.json")).unwrap();
    for (file, expected) in expected.as_object().unwrap() {
        let report = folder.json(&format!("audit {file}"), 0);
        let found = report["tensors"].as_array().unwrap().iter().map(|tensor| {
            let statistics = serde_json::json!({"median": tensor["median"], "mad": tensor["mad"]});
            (tensor["name"].as_str().unwrap().to_owned(), statistics)
        });
        assert_eq!(&Value::Object(found.collect()), expected, "{file}");
        assert_eq!(report["failed_checksums"], serde_json::json!([]));
    }
}

fn any_of_them_is_restored_byte_for_byte(folder: &Folder) {
    for file in ["types.pt", "views.pt", "many.pt", "legacy_views.pt", "exported.pt2"] {
        assert_within_budget(&folder.json(&format!("seal {file}"), 0));
        folder.edit(file, "bad", |bytes| {
            // The pickle, tensors with the headers between them, and the archive's directory.
            let len = bytes.len();
            bytes[..300].fill(0);
            bytes[len / 2..(len / 2 + (64 << 10)).min(len)].fill(0);
            // The old format ends in a tensor, where this would be a second run for the parity.
            if !file.starts_with("legacy") {
                bytes[len - 300..].fill(0);
            }
        });
        folder.restores("bad", file);
    }
}

fn views_are_loaded_in_logical_order(folder: &Folder) {
    let names = ["channels_last", "transposed", "left", "row", "tied", "tied_too", "expanded"];
    let kept = names.map(|name| folder.read(&format!("{name}.raw")));
    let mut loaded = kept.clone();
    let regions = names.iter().zip(&mut loaded).zip(100..).map(|((name, bytes), index)| {
        bytes[4 * index] ^= 1;
        Region::new(*name, bytes.as_mut_ptr(), bytes.len() / 4, DType::F32)
    });
    let events =
        load::load(folder, "views.pt.bitmend", regions.collect(), Config::default()).unwrap();
    assert!(
        events.iter().map(|event| (&*event.tensor, event.index)).eq(names.into_iter().zip(100..))
    );
    assert!(loaded == kept);
}

fn repairs_keep_the_archive_valid(folder: &Folder) {
    let list =
        folder.json("inject views.pt --fault flips=9,bits=0,tensors=transposed -o flipped", 0);
    assert_eq!(list["injected"], 9);
    assert_eq!(folder.json("audit flipped", 0)["failed_checksums"][0], "transposed");

    let report = folder.json("audit saved_damaged.pt --repair -o mended.pt", 0);
    assert_eq!(report["suspects"][0]["index"], 5 * 64 + 7);
    let mut archive =
        zip::ZipArchive::new(fs::File::open(folder.path("mended.pt")).unwrap()).unwrap();
    for number in 0..archive.len() {
        // Reading an entry to its end checks its checksum.
        std::io::copy(&mut archive.by_index(number).unwrap(), &mut std::io::sink()).unwrap();
    }
    assert_eq!(folder.json("audit mended.pt", 0)["suspect_count"], 0);
}
