//! Files that are broken, mistaken or malicious: each gets one line and exit 2, in under 1 GB.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::*;
use crate::refuses;

const CAP: &str = "ulimit -d 1000000";

#[track_caller]
fn refused(file: impl AsRef<[u8]>, cause: &str) {
    let folder = Folder::new();
    folder.write("model.safetensors", file);
    refuses(&mut folder.limited(CAP, "audit model.safetensors"), cause);
}

fn with_header(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
}

fn entry(name: &str, shape: &str, offsets: &str) -> String {
    format!(r#""{name}":{{"dtype":"F32","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
}

fn zip(entries: &[(&str, &[u8])], method: CompressionMethod) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        archive.start_file(*name, SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn with_pickle(pickle: &[u8]) -> Vec<u8> {
    zip(&[("a/data.pkl", pickle), ("a/data/0", &[0; 16])], CompressionMethod::Stored)
}

/// The opcodes of a tensor in storage 0 with one axis, given those of its offset, size and stride.
fn tensor(offset: &[u8], size: &[u8], stride: &[u8]) -> Vec<u8> {
    let start = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04tQ";
    [start, offset, size, b"\x85", stride, b"\x85tR"].concat()
}

#[test]
fn things_mistaken_for_checkpoints_are_named() {
    refused(
        "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 102469840\n",
        "git lfs pull",
    );
    refused("\u{feff}\r\n<!DOCTYPE html><html>Sign in</html>", "HTML");
    refused(r#"{"error": "Repository not found"}"#, "JSON, but no valid index");
    refused("", "empty");
    refused("Entry not found", "neither safetensors nor");
    refused(zip(&[("weights.npy", b"")], CompressionMethod::Stored), "no data.pkl");
    refused(Folder::sealed(&model(0)).read("m.bitmend"), "a seal, not a checkpoint");
    refused(r#"{"weight_map": {"w": "../model.safetensors"}}"#, "not inside its folder");
    refused(r#"{"weight_map": {"w": "model.safetensors"}}"#, "where a shard of weights should be");
    let folder = Folder::new();
    refuses(&mut folder.command("audit ."), "a folder with no");
    refuses(&mut folder.command("verify absent"), "absent: No such file");
}

#[test]
fn a_safetensors_file_cannot_lie() {
    let file = model(0);
    for len in [5, 100, 1000, file.len() - 1] {
        refused(&file[..len], "truncated");
    }
    refused([&file[..], b"\n"].concat(), "followed by 1 stray byte");
    let lying = |entries: &[String], cause| {
        refused(with_header(&format!("{{{}}}", entries.join(",")), 16), cause)
    };
    lying(&[entry("w", "4", "0,8")], "its shape takes 16 bytes");
    lying(&[entry("w", "4", "16,0")], "offsets 16..0");
    lying(&[entry("w", "2", "8,16")], "leaves a hole");
    lying(&[entry("v", "3", "0,12"), entry("w", "2", "8,16")], "overlaps");
    lying(&[entry("w", "1000000000", "0,4000000000")], "truncated");
    lying(&[entry("w", "4611686018427387905,4", "0,16")], "overflows");
    lying(&[entry("w", "-4", "0,16")], "the header is damaged");
    lying(&[entry("w", "2", "0,8"), entry("w", "2", "8,16")], "two tensors have the name w");
    lying(&[entry("\\u001b[2J", "4", "0,16").replace("F32", "F33")], "unknown dtype `F33`");
    lying(&[entry("w", &"1,".repeat(45_000_000), "0,16")], "more than 32 axes");
    refused(
        with_header(&format!("{{{}}}", " ".repeat(100_000_000)), 0),
        "over the limit of 100 MB",
    );
    refused([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "over the limit of 100 MB");
    refused(
        with_header(&format!(r#"{{"__metadata__":{}"#, "[".repeat(1 << 20)), 0),
        "the header is damaged",
    );
}

#[test]
fn a_zip_archive_cannot_lie_or_explode() {
    let good = with_pickle(&[&tensor(b"K\0", b"K\x04", b"K\x01")[..], b"."].concat());
    Folder::sealed(&good);
    refused(&good[..good.len() - 30], "truncated");
    refused(zip(&[("a/data.pkl", &vec![0; 8 << 20])], CompressionMethod::Deflated), "zip bomb");

    let directory = good.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    let with_size = |size: u32| {
        let mut file = good.clone();
        file[directory + 20..directory + 28].copy_from_slice(&size.to_le_bytes().repeat(2));
        file
    };
    refused(with_size(1 << 31), "do not fit the file");
    refused(with_size(directory as u32 - 40), "overlap");

    let (body, end) = good.split_at(good.len() - 22);
    let record = [&b"PK\x06\x06"[..], &[0; 28], &(1u64 << 40).to_le_bytes(), &[0; 16]].concat();
    let locator =
        [&b"PK\x06\x07\0\0\0\0"[..], &(body.len() as u64).to_le_bytes(), &[1, 0, 0, 0]].concat();
    refused([body, &record, &locator, end].concat(), "claims 1099511627776 entries");
}

#[test]
fn a_pickle_cannot_lie_or_explode() {
    let pickle =
        |parts: &[&[u8]], cause| refused(with_pickle(&[&parts.concat()[..], b"."].concat()), cause);
    let huge = b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x3f";
    pickle(&[&tensor(b"K\x01", b"K\x04", b"K\x01")], "past the 16 bytes of its storage");
    pickle(&[&tensor(huge, b"K\x04", b"K\x01")], "past the 16 bytes of its storage");
    pickle(&[&tensor(b"K\0", huge, b"K\x01")], "a shape that overflows");
    pickle(&[&tensor(b"K\0", b"K\x04", huge)], "strides that overflow");
    pickle(&[&tensor(b"K\0", b"K\x04", b"J\xff\xff\xff\xff")], "negative");
    pickle(&[&tensor(b"K\0", b"J\xff\xff\xff\x7f", b"K\0")], "views expand");

    pickle(&[&b"(".repeat(1 << 20)], "nested too deeply");
    pickle(&[b")", &b"\x85".repeat(1 << 20)], "nested too deeply");
    pickle(&[&b"]".repeat(1 << 20), &b"a".repeat((1 << 20) - 1)], "nested too deeply");
    pickle(&[b"N", &b"2R".repeat(10 << 20)], "millions of objects");
    pickle(&[b"Nr\xff\xff\xff\xff"], "malformed");
    pickle(&[b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff"], "truncated");
    // A list that holds itself, and then 2⁶⁰ paths to nothing and to a tensor.
    pickle(&[b"]2a"], "no tensors");
    pickle(&[b")", &b"2\x86".repeat(60)], "no tensors");
    pickle(
        &[&tensor(b"K\0", b"K\x04", b"K\x01"), &b"2\x86".repeat(60)],
        "more than 262144 tensors",
    );
}

#[test]
fn a_gguf_file_cannot_lie_or_explode() {
    let number = |number: u64| number.to_le_bytes().to_vec();
    let gguf = |tensors, keys, rest: &[&[u8]], cause| {
        let start = [&b"GGUF\x03\0\0\0"[..], &number(tensors), &number(keys)].concat();
        refused([start, rest.concat(), vec![0; 256]].concat(), cause);
    };
    let name = &[number(1), b"w".to_vec()].concat();
    let tensor = |size, kind: u32, offset| {
        [name, &b"\x01\0\0\0"[..], &number(size), &kind.to_le_bytes(), &number(offset)].concat()
    };
    let array = |kind: u32, len| [&kind.to_le_bytes()[..], &number(len)].concat();
    gguf(1 << 60, 0, &[], "more than 262144 tensors");
    gguf(0, 1, &[&number(1 << 60)], "names are too long");
    gguf(0, 1, &[name, b"\x09\0\0\0", &array(8, u64::MAX)], "truncated");
    gguf(0, 1, &[name, b"\x09\0\0\0", &array(9, 1).repeat(1 << 20)], "nested too deeply");
    gguf(1, 0, &[name, &[0xff; 4]], "more than 32 axes");
    gguf(1, 0, &[&tensor(1 << 62, 0, 0)], "overflows");
    gguf(1, 0, &[&tensor(4, 0, u64::MAX)], "truncated");
    gguf(1, 0, &[&tensor(33, 8, 0)], "whole number of blocks");
    gguf(2, 0, &[&tensor(16, 0, 0), &tensor(16, 0, 32)], "overlaps");
}

#[test]
fn an_onnx_model_cannot_lie_or_explode() {
    // A field with a length of three bytes, which is longer than it need be but valid.
    let field = |number: u8, bytes: &[u8]| {
        let len = [0, 7, 14].map(|shift| (bytes.len() >> shift) as u8 & 0x7f);
        [&[number << 3 | 2, len[0] | 0x80, len[1] | 0x80, len[2]], bytes].concat()
    };
    let onnx = |graph: &[u8], cause| {
        refused([&b"\x08\x0a"[..], &field(7, graph), &field(8, b"")].concat(), cause)
    };
    let tensor = |sizes: &[u8]| field(5, &[sizes, b"\x10\x01", &field(9, &[0; 16])].concat());
    onnx(&tensor(b"\x08\x05"), "has 16 bytes, but its shape takes 20");
    onnx(&tensor(&b"\x08\xff\xff\xff\x7f".repeat(3)), "overflows");
    onnx(&tensor(&b"\x08\x01".repeat(500_000)), "more than 32 axes");
    onnx(b"\x2a\x7f", "damaged near byte");
    onnx(
        &(0..999).fold(Vec::new(), |g, _| field(1, &field(5, &field(6, &g)))),
        "nested too deeply",
    );
}

#[test]
fn a_seal_that_cannot_be_used_says_why() {
    let folder = Folder::sealed(&model(0));
    let refused = |cause: &str, change: &dyn Fn(&mut Vec<u8>)| {
        folder.edit("m.bitmend", "s", change);
        refuses(&mut folder.limited(CAP, "verify m --seal s"), cause);
    };
    let set_field = |seal: &mut Vec<u8>, at: usize, value: &[u8]| {
        for start in [0, seal.len() - 128, seal.len() - 64] {
            let preamble = &mut seal[start..start + 64];
            preamble[at..at + value.len()].copy_from_slice(value);
            let crc = crc32fast::hash(&preamble[..60]);
            preamble[60..].copy_from_slice(&crc.to_le_bytes());
        }
    };
    refused("version 3, newer than this Bitmend", &|seal| set_field(seal, 8, &[3]));
    refused("truncated", &|seal| set_field(seal, 24, &[0xff; 8]));
    refused("truncated", &|seal| seal.truncate(5000));
    refused("truncated", &|seal| seal.truncate(10));
    refused("not a seal", &|seal| *seal = model(0));
    refused("index is damaged beyond repair", &|seal| {
        let end = seal.len() - 128;
        seal[64..end].fill(0);
    });
    refuses(
        &mut folder.command("verify m --seal absent"),
        "no such seal; name the original's seal, or run `bitmend seal` on a copy that you know",
    );
}
