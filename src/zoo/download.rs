//! Downloads over HTTPS, with the system's certificates and proxies, into files that appear whole
//! or not at all.

use std::env;
use std::fmt::Display;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};

use crate::error::{Error, Result};
use crate::terminal;

/// An environment variable, unless it is unset or empty.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `$XDG_CACHE_HOME` or `~/.cache`, on every system, as Hugging Face's own client has it.
pub(super) fn cache_home() -> Result<PathBuf> {
    path_variable("XDG_CACHE_HOME")
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .ok_or_else(|| Error::Invalid("no home folder for downloads; set XDG_CACHE_HOME".into()))
}

pub(super) fn agent() -> Agent {
    let bundle = path_variable("REQUESTS_CA_BUNDLE").or_else(|| path_variable("CURL_CA_BUNDLE"));
    // The system's certificates, or those of SSL_CERT_FILE and SSL_CERT_DIR.
    let mut roots = rustls_native_certs::load_native_certs().certs;
    roots.extend(rustls_native_certs::load_certs_from_paths(bundle.as_deref(), None).certs);
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
    #[allow(deprecated, reason = "the default, aws-lc, is a long C build for a few public files")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(roots.into());
    let silence = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    let silence: u32 = silence.filter(|&seconds| seconds > 0).unwrap_or(30);
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("bitmend/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(Duration::from_secs(10)))
        .timeout_connect(Some(Duration::from_secs(10)))
        .timeout_per_read(Some(Duration::from_secs(silence.into())))
        .build()
        .into()
}

pub(super) fn failed(url: &str, reason: impl Display) -> Error {
    // A mirror's address may carry a password.
    let shown = match url.split_once("://").zip(url.rsplit_once('@')) {
        Some(((scheme, _), (_, rest))) => &format!("{scheme}://{rest}"),
        None => url,
    };
    Error::file(shown, format_args!("cannot download it ({reason})"))
}

/// An empty file in `folder` that is deleted unless it is [`keep`]t.
fn draft(folder: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // Caches are often shared, so the umask decides, not the 0600 of a temporary file.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    fs::create_dir_all(folder)
        .and_then(|()| builder.tempfile_in(folder))
        .map_err(|error| Error::file(folder, error))
}

pub(super) fn keep(draft: NamedTempFile, path: &Path) -> Result<()> {
    draft.as_file().sync_all().map_err(|error| Error::file(path, error))?;
    draft.persist(path).map(drop).map_err(|error| Error::file(path, error.error))
}

/// Writes all of `content` to `folder/name`.
pub(super) fn store(folder: &Path, name: &str, mut content: impl Read) -> Result<()> {
    let (mut file, path) = (draft(folder)?, folder.join(name));
    io::copy(&mut content, &mut file).map_err(|error| Error::file(&path, error))?;
    keep(file, &path)
}

/// Reads a response into a temporary file in `folder`, showing progress, and checks its hash.
pub(super) fn receive(
    url: &str,
    response: Response<Body>,
    sha256: Option<&str>,
    label: &str,
    folder: &Path,
) -> Result<NamedTempFile> {
    let mut file = draft(folder)?;
    let size = response.body().content_length().unwrap_or(0);
    terminal::note(match size {
        0 => format!("downloading {label}"),
        _ => format!("downloading {label} ({})", terminal::bytes(size)),
    });
    let bar = terminal::byte_progress("", size);
    let mut body = bar.wrap_read(response.into_body().into_reader());
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 18]);
    loop {
        let count = body.read(&mut buffer).map_err(|error| failed(url, error))?;
        if count == 0 {
            break;
        }
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count]).map_err(|error| Error::file(folder, error))?;
    }
    if sha256.is_some_and(|expected| format!("{:x}", hash.finalize()) != expected) {
        return Err(failed(url, "what arrived has the wrong SHA-256"));
    }
    file.rewind().map_err(|error| Error::file(folder, error))?;
    Ok(file)
}
