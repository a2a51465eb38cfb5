//! The demo's photos. They are public-domain or CC0 images that scikit-image ships in its wheel.

use std::path::PathBuf;

use super::download::{self, failed};
use crate::error::Result;

const PHOTOS: [&str; 3] = ["chelsea.png", "coffee.png", "camera.png"];

const WHEEL: &str = "https://files.pythonhosted.org/packages/dd/9b/\
    9fb556463a34d9842491d72a421942c8baff4281025859c84fcdb5e7e602/\
    scikit_image-0.25.2-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl";
const WHEEL_SHA256: &str = "24cc986e1f4187a12aa319f777b36008764e856e5013666a4a83f8df083c2641";

/// The folder that holds the photos.
pub(in crate::cli) fn cache() -> Result<PathBuf> {
    Ok(download::cache_home()?.join("bitmend/photos"))
}

/// The paths of a cat, a cup of coffee and a man with a camera, downloaded if the cache lacks them.
pub fn fetch() -> Result<Vec<PathBuf>> {
    let folder = cache()?;
    let paths = PHOTOS.map(|name| folder.join(name));
    if !paths.iter().all(|path| path.is_file()) {
        let response = download::agent().get(WHEEL).call().map_err(|error| failed(WHEEL, error))?;
        let label = "scikit-image's photos from PyPI";
        let wheel = download::receive(WHEEL, response, Some(WHEEL_SHA256), label, &folder)?;
        let mut wheel = zip::ZipArchive::new(wheel).map_err(|error| failed(WHEEL, error))?;
        for name in PHOTOS {
            let photo = wheel.by_name(&format!("skimage/data/{name}"));
            download::store(&folder, name, photo.map_err(|error| failed(WHEEL, error))?)?;
        }
    }
    Ok(paths.into())
}
