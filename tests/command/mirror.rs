//! Downloads through a mirror that redirects, from servers on this machine that misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use sha2::{Digest, Sha256};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LEN: usize = 100_000;
/// Set in the process that downloads.
const CHILD: &str = "BITMEND_TEST_DOWNLOAD";

fn content() -> Vec<u8> {
    (0..LEN as u32 / 4).flat_map(u32::to_le_bytes).collect()
}

struct Server {
    port: u16,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gets the number of a request and its head. The connection closes after its bytes.
    fn new(answer: impl Fn(usize, &str) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = server.requests.clone();
        thread::spawn(move || {
            for (number, stream) in listener.incoming().enumerate() {
                let mut stream = stream.unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let request = lines.join("\n").to_lowercase();
                requests.lock().unwrap().push(request.clone());
                // A client that refuses an answer may hang up before it has read the rest.
                let _ = stream.write_all(&answer(number, &request));
            }
        });
        server
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn response(head: &str, len: usize, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {len}\r\nconnection: close\r\n\r\n");
    [head.as_bytes(), body].concat()
}

fn range_start(request: &str) -> usize {
    let range = request.lines().find_map(|line| line.strip_prefix("range: bytes="));
    range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap())
}

/// The file from `start` on, broken off after at most `sent` bytes.
fn file_from(start: usize, sent: usize, tag: &str) -> Vec<u8> {
    let status = match start {
        0 => "200 OK".into(),
        _ => format!("206 Partial Content\r\ncontent-range: bytes {start}-{}/{LEN}", LEN - 1),
    };
    let body = &content()[start..LEN.min(start + sent)];
    response(&format!("{status}\r\netag: \"{tag}\""), LEN - start, body)
}

/// A hub that sends its clients on to `storage`. It gives the SHA-256 only of large files.
fn hub(storage: &Server, large: bool) -> Server {
    let mut head = format!("302 Found\r\nx-repo-commit: {COMMIT}\r\n");
    if large {
        head += &format!("x-linked-etag: \"{:x}\"\r\n", Sha256::digest(content()));
    }
    head += &format!("location: http://127.0.0.1:{}/blob", storage.port);
    Server::new(move |_, _| response(&head, 0, b""))
}

/// The file that a download from `endpoint` leaves in a new cache, or else what it printed.
///
/// The settings are environment variables, so the calling test is run again in a process of its
/// own, where it ends at its first line, [`download_if_child`].
fn download(endpoint: &Server) -> Result<Vec<u8>, String> {
    let cache = tempfile::tempdir().unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "1");
    child.env("HF_ENDPOINT", format!("http://127.0.0.1:{}", endpoint.port));
    child
        .env("HF_HUB_CACHE", cache.path())
        .env("HF_TOKEN", "secret")
        .env("NO_PROXY", "127.0.0.1,localhost");
    child.env_remove("HF_HUB_OFFLINE").env_remove("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    let output = child.output().unwrap();
    if output.status.success() {
        let folder = cache.path().join("models--some--model");
        assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
        return Ok(fs::read(folder.join("snapshots").join(COMMIT).join("weights")).unwrap());
    }
    let mut left = walkdir::WalkDir::new(cache.path()).into_iter();
    assert!(left.all(|entry| entry.unwrap().file_type().is_dir()), "a failure left a file");
    Err(String::from_utf8(output.stderr).unwrap())
}

fn download_if_child() {
    if env::var_os(CHILD).is_some() {
        let fetched = bitmend::cli::zoo::hub::fetch("some/model", "weights");
        std::process::exit(fetched.inspect_err(|error| eprintln!("{error}")).is_err().into());
    }
}

#[track_caller]
fn fails(endpoint: &Server, cause: &str) {
    let stderr = download(endpoint).map(drop).unwrap_err();
    assert!(stderr.lines().last().unwrap().contains(cause), "{stderr}");
}

#[test]
fn a_download_follows_redirects_and_resumes_for_as_long_as_it_gains() {
    download_if_child();
    let storage = Server::new(|_, request| file_from(range_start(request), 18_000, "one"));
    let hub = hub(&storage, true);
    let elsewhere = format!("308 Permanent Redirect\r\nlocation: http://localhost:{}/x", hub.port);
    let mirror = Server::new(move |number, request| match number {
        0 => Vec::new(),
        1 => response("503 Service Unavailable", 0, b""),
        _ if request.contains(" /moved ") => response(&elsewhere, 0, b""),
        _ => response("307 Temporary Redirect\r\nlocation: /moved", 0, b""),
    });
    assert!(download(&mirror).unwrap() == content());
    let starts: Vec<_> = storage.requests().iter().map(|request| range_start(request)).collect();
    assert_eq!(starts, [0, 18_000, 36_000, 54_000, 72_000, 90_000]);

    assert!(mirror.requests().iter().all(|request| request.contains("bearer secret")));
    let others = [hub.requests(), storage.requests()].concat();
    assert!(!others.concat().contains("secret"), "the token went to another host");
}

#[test]
fn a_server_that_knows_no_ranges_starts_again() {
    download_if_child();
    let storage = Server::new(|number, _| file_from(0, [30_000, 10_000, LEN][number], "one"));
    assert!(download(&hub(&storage, false)).unwrap() == content());
}

#[test]
fn pieces_that_do_not_belong_together_are_not_joined() {
    download_if_child();
    let changing =
        Server::new(|number, request| file_from(range_start(request), 60_000, &number.to_string()));
    fails(&hub(&changing, false), "changed on the server");
    let skipping = Server::new(|number, _| file_from(number * 70_000, 60_000, "one"));
    fails(&hub(&skipping, false), "another part than was asked for");
    let wrong = Server::new(|_, _| response("200 OK", LEN, &[0; LEN]));
    fails(&hub(&wrong, true), "wrong SHA-256");
}

#[test]
fn only_what_may_pass_is_tried_again_and_not_for_ever() {
    download_if_child();
    for (status, requests) in [("404 Not Found", 1), ("502 Bad Gateway", 5)] {
        let storage = Server::new(move |_, _| response(status, 0, b""));
        fails(&hub(&storage, true), &status[..3]);
        assert_eq!(storage.requests().len(), requests);
    }
    let circle = Server::new(|_, _| response("302 Found\r\nlocation: /again", 0, b""));
    fails(&circle, "too many redirects");
    fails(&Server::new(|_, _| response("200 OK", 0, b"")), "does not answer as a model hub does");
}
