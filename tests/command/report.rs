//! `report`, on a campaign in format 1 that every later release must open. Its model and one of its
//! policies have names that would do harm as markup or as a formula.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{bitmend, json, refuses};

fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command/campaign-v1")
}

fn lines() -> Vec<String> {
    fs::read_to_string(sample().join("trials.jsonl")).unwrap().lines().map(Into::into).collect()
}

#[test]
fn the_counts_are_those_of_the_lines() {
    let (document, _) = json(bitmend(["report"]).arg(sample()), 0);
    let records: Vec<Value> =
        lines().iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let results = document["results"].as_array().unwrap();
    assert_eq!((results.len(), records.len()), (9, 36));
    for row in results {
        let own =
            records.iter().filter(|r| r["fault"] == row["fault"] && r["policy"] == row["policy"]);
        for outcome in ["fault_free", "corrected", "detected", "masked", "silent"] {
            assert_eq!(row[outcome], own.clone().filter(|r| r["outcome"] == outcome).count());
        }
        let changed: f64 = own.map(|record| record["changed"].as_f64().unwrap()).sum();
        assert_eq!(row["silent_per_image"]["value"], changed / (4.0 * 8.0));
    }
}

#[test]
fn the_page_opens_with_the_findings_and_warns_that_format_1_has_no_coverage() {
    let folder = tempfile::tempdir().unwrap();
    let output = bitmend(["report", "-o", "r.html"]).arg(sample()).current_dir(&folder).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let page = fs::read_to_string(folder.path().join("r.html")).unwrap();
    let parts = ["did not record what its faults could strike", "first fails", "most vulnerable"];
    let places = parts.map(|part| page.find(part).unwrap());
    assert!(places.is_sorted() && places[2] < page.find("All results").unwrap());
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");

    let is_silent_unguarded = |line: &&String| {
        let record: Value = serde_json::from_str(line).unwrap();
        record["policy"] == "off" && record["outcome"] == "silent"
    };
    let silent = lines().iter().filter(is_silent_unguarded).count();
    let overall = text.lines().skip_while(|line| *line != "Each policy over all faults").nth(2);
    let words: Vec<_> = overall.unwrap().split_whitespace().take(4).collect();
    assert_eq!(words, ["off", &silent.to_string(), "of", "12"]);
}

#[test]
fn shards_in_several_folders_merge_and_count_nothing_twice() {
    let root = tempfile::tempdir().unwrap();
    let folders = [("a", 0..20), ("b", 15..36)].map(|(name, part)| {
        let folder = root.path().join(name);
        fs::create_dir(&folder).unwrap();
        fs::copy(sample().join("manifest.json"), folder.join("manifest.json")).unwrap();
        fs::write(folder.join("trials-1-of-2.jsonl"), lines()[part].join("\n") + "\n{\"tri")
            .unwrap();
        folder
    });
    let report = |folders: &[PathBuf]| json(bitmend(["report"]).args(folders), 0).0;
    assert_eq!(report(&folders), report(&[sample()]));
    let text = bitmend(["report"]).arg(&folders[0]).output().unwrap().stdout;
    assert!(String::from_utf8(text).unwrap().contains("INCOMPLETE: 6 of 12 trials"));
    refuses(bitmend(["report"]).arg(root.path()), "holds no campaign");
}

#[test]
fn names_stay_text_on_the_terminal_in_the_page_and_in_the_csv() {
    let folder = tempfile::tempdir().unwrap();
    let report = || {
        let mut command = bitmend(["report", "-o", "r.html"]);
        command.arg(sample()).current_dir(&folder);
        command
    };
    let text = String::from_utf8(report().output().unwrap().stdout).unwrap();
    assert!(text.contains(r"<script>\u{1b}") && text.contains("0 (≤ 49.0%)"), "{text}");

    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    let page = read("r.html");
    for plot in ["r-1-accuracy.svg", "r-2-silent.svg", "r-3-heat-map.svg"] {
        assert!(page.contains(&read(plot)) && read(plot).contains("&lt;script&gt;"));
    }
    assert!(!page.contains("<script") && !page.contains("<img") && !page.contains('\x1b'));

    let rows = csv::Reader::from_path(folder.path().join("r.csv")).unwrap().into_records();
    let rows: Vec<_> = rows.map(Result::unwrap).collect();
    assert_eq!((rows.len(), &rows[2][6]), (9, "'=1+1<img src=x>"));
    refuses(&mut report(), "pass --force");
}
