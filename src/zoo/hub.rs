//! Files from the Hugging Face hub, in the cache that its Python client uses, so that neither
//! downloads what the other already has. A cached file is used without asking the hub.

use std::fs;
use std::path::PathBuf;

use ureq::http::{HeaderMap, header};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::download::{self, failed, path_variable, variable};
use crate::error::Result;

fn home() -> Result<PathBuf> {
    path_variable("HF_HOME").map_or_else(|| Ok(download::cache_home()?.join("huggingface")), Ok)
}

/// The folder that holds the downloads.
pub(crate) fn cache() -> Result<PathBuf> {
    let chosen = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    chosen.map_or_else(|| Ok(home()?.join("hub")), Ok)
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn authorized(request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
    let stored = || {
        let file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home().ok()?.join("token")))?;
        fs::read_to_string(file).ok()
    };
    match variable("HF_TOKEN").or_else(stored) {
        Some(token) if !token.trim().is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") => {
            request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()))
        }
        _ => request,
    }
}

/// The path of file `name` of the model `repository`, downloaded if the cache lacks it.
pub fn fetch(repository: &str, name: &str) -> Result<PathBuf> {
    let folder = cache()?.join(format!("models--{}", repository.replace('/', "--")));
    let snapshot = |commit: &str| folder.join("snapshots").join(commit);
    if let Ok(commit) = fs::read_to_string(folder.join("refs/main")) {
        let path = snapshot(commit.trim()).join(name);
        if path.is_file() {
            return Ok(path);
        }
    }

    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = format!("{}/{repository}/resolve/main/{name}", endpoint.trim_end_matches('/'));
    if is_on("HF_HUB_OFFLINE") {
        return Err(failed(&url, "HF_HUB_OFFLINE is set"));
    }
    let agent = download::agent();
    let headers = describe(&agent, &url)?;
    let hash = |header: &str, digits: usize| {
        let value = headers.get(header)?.to_str().ok()?.trim_matches('"');
        (value.len() == digits && value.bytes().all(|c| c.is_ascii_hexdigit())).then_some(value)
    };
    let commit = hash("x-repo-commit", 40)
        .ok_or_else(|| failed(&url, "the server does not answer as a model hub does"))?;
    // A large file's tag is its SHA-256.
    let sha256 = hash("x-linked-etag", 64).or_else(|| hash("etag", 64));

    let response = authorized(agent.get(&url)).call().map_err(|error| failed(&url, error))?;
    let label = format!("{repository}/{name}");
    let file = download::receive(&url, response, sha256, &label, &snapshot(commit))?;
    let path = snapshot(commit).join(name);
    download::keep(file, &path)?;
    download::store(&folder.join("refs"), "main", commit.as_bytes())?;
    Ok(path)
}

/// The hub's own headers for a file. The storage server to which it redirects has none of them.
fn describe(agent: &Agent, url: &str) -> Result<HeaderMap> {
    let head = |redirects| {
        let request = authorized(agent.head(url)).config().max_redirects(redirects).build();
        request.call().map(|response| response.into_parts().0.headers).map_err(|e| failed(url, e))
    };
    let headers = head(0)?;
    // A mirror may redirect before it answers.
    if headers.contains_key("x-repo-commit") { Ok(headers) } else { head(5) }
}
