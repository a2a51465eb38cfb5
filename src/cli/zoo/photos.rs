//! The demo's photos. They are public-domain or CC0 images that scikit-image ships in its wheel.
//!
//! pip fetches the wheel, because it knows the user's package mirror, proxy and credentials.

use std::fs;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sha2::{Digest, Sha256};

use super::download;
use crate::cli::terminal;
use crate::engines::torch::libtorch::Library;
use crate::error::{Error, Result};
use crate::support::text::printable;

const PHOTOS: [&str; 3] = ["chelsea.png", "coffee.png", "camera.png"];

/// Nothing is installed, so one platform's wheel serves everywhere.
const PIP_DOWNLOAD: &str = "-m pip download --quiet --disable-pip-version-check --no-deps \
    --only-binary :all: --implementation cp --python-version 3.11 \
    --platform manylinux2014_x86_64 scikit-image==0.25.2 --dest";
const WHEEL: &str =
    "scikit_image-0.25.2-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl";
const WHEEL_SHA256: &str = "24cc986e1f4187a12aa319f777b36008764e856e5013666a4a83f8df083c2641";

/// The folder that holds the photos.
pub(crate) fn cache() -> Result<PathBuf> {
    Ok(download::cache_home()?.join("bitmend/photos"))
}

/// The paths of a cat, a cup of coffee and a man with a camera, downloaded if the cache lacks them.
pub fn fetch() -> Result<Vec<PathBuf>> {
    let folder = cache()?;
    let paths = PHOTOS.map(|name| folder.join(name));
    if !paths.iter().all(|path| path.is_file()) {
        let mut wheel = zip::ZipArchive::new(Cursor::new(wheel()?)).map_err(failed)?;
        for name in PHOTOS {
            let mut entry = wheel.by_name(&format!("skimage/data/{name}")).map_err(failed)?;
            let mut photo = Vec::new();
            entry.read_to_end(&mut photo).map_err(failed)?;
            download::store(&folder, name, &photo)?;
        }
    }
    Ok(paths.into())
}

fn wheel() -> Result<Vec<u8>> {
    terminal::note("downloading scikit-image's photos with pip (15 MB)");
    let folder = tempfile::tempdir().map_err(failed)?;
    let python = python_with_pip().ok_or_else(|| failed("no Python with pip was found"))?;
    let mut pip = Command::new(python);
    let pip = pip.args(PIP_DOWNLOAD.split(' ')).arg(folder.path()).output().map_err(failed)?;
    if !pip.status.success() {
        let complaint = String::from_utf8_lossy(&pip.stderr);
        return Err(failed(complaint.trim().lines().last().unwrap_or("pip failed")));
    }
    let wheel = fs::read(folder.path().join(WHEEL)).map_err(failed)?;
    if format!("{:x}", Sha256::digest(&wheel)) != WHEEL_SHA256 {
        return Err(failed("the wheel has the wrong SHA-256"));
    }
    Ok(wheel)
}

/// The Python on the path, or else the one in whose environment libtorch lies.
fn python_with_pip() -> Option<PathBuf> {
    let libtorch = Library::find().map(|library| library.folder);
    let beside =
        libtorch.iter().flat_map(|folder| folder.ancestors()).map(|env| env.join("bin/python"));
    let has_pip = |python: &Path| {
        let mut probe = Command::new(python);
        probe.args(["-m", "pip", "--version"]).stdout(Stdio::null()).stderr(Stdio::null());
        probe.status().is_ok_and(|status| status.success())
    };
    ["python3", "python"]
        .map(PathBuf::from)
        .into_iter()
        .chain(beside)
        .find(|python| has_pip(python))
}

fn failed(reason: impl std::fmt::Display) -> Error {
    let reason = printable(&reason.to_string());
    Error::Invalid(format!("cannot fetch the demo's photos ({reason}); name images of your own"))
}
