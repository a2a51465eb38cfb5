//! Files from the Hugging Face hub, in the cache that its Python client uses, so that neither
//! downloads what the other already has. A cached file is used without asking the hub.
//!
//! The `hf-hub` crate cannot do this job. Its 1.0 needs tokio and reqwest, and its 0.5 has no way to
//! set certificates or a timeout, and fails behind a mirror that redirects to another host.

use std::fs;
use std::path::PathBuf;

use ureq::http::{HeaderMap, header};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::download::{self, Retries, failed, path_variable, variable};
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
    let label = format!("{repository}/{name}");
    let headers = describe(&agent, &url, &label)?;
    let hash = |header: &str, digits: usize| {
        let value = headers.get(header)?.to_str().ok()?.trim_matches('"');
        (value.len() == digits && value.bytes().all(|c| c.is_ascii_hexdigit())).then_some(value)
    };
    let commit = hash("x-repo-commit", 40)
        .ok_or_else(|| failed(&url, "the server does not answer as a model hub does"))?;
    // A large file's tag is its SHA-256.
    let sha256 = hash("x-linked-etag", 64).or_else(|| hash("etag", 64));

    let request = || authorized(agent.get(&url));
    download::receive(Retries::new(&url, &label), request, sha256, &snapshot(commit), name)?;
    download::store(&folder.join("refs"), "main", commit.as_bytes())?;
    Ok(snapshot(commit).join(name))
}

/// The hub's own headers for a file. A mirror may redirect to the hub, and the hub to its storage,
/// and neither of those has them.
fn describe(agent: &Agent, url: &str, label: &str) -> Result<HeaderMap> {
    let (mut retries, mut redirects) = (Retries::new(url, label), 0);
    while redirects <= agent.config().max_redirects() {
        // Each request goes one redirect further, so that ureq decides where the token may go.
        let request = authorized(agent.head(url)).config().max_redirects(redirects);
        match request.max_redirects_will_error(false).build().call() {
            Ok(response) => {
                let (head, _) = response.into_parts();
                if head.headers.contains_key("x-repo-commit") || !head.status.is_redirection() {
                    return Ok(head.headers);
                }
                redirects += 1;
            }
            Err(error) if download::reached_server(&error) => retries.wait(&error)?,
            // A machine that is offline should say so at once.
            Err(error) => return Err(failed(url, error)),
        }
    }
    Err(failed(url, "too many redirects"))
}
