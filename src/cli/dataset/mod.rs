//! Finds a campaign's images and their labels: in a flat folder, in a folder for each class, or
//! through a `labels.csv`.

mod labels;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use unicode_normalization::UnicodeNormalization;
use walkdir::WalkDir;

pub(crate) use self::labels::Classes;
use self::labels::Row;
use crate::cli::terminal;
use crate::cli::zoo::check_image;
use crate::error::{Error, Result};
use crate::support::text::counted;

/// A file with one of these extensions is meant as an image, whether or not it can be read.
const EXTENSIONS: [&str; 12] =
    ["avif", "bmp", "gif", "heic", "jfif", "jpeg", "jpg", "png", "ppm", "tif", "tiff", "webp"];

pub(crate) struct Data {
    folder: PathBuf,
    /// Each image's path from the folder, in order, and its label.
    images: BTreeMap<PathBuf, Option<Label>>,
    /// The file that the labels come from, unless they are the names of folders.
    table: Option<PathBuf>,
}

struct Label {
    text: String,
    line: u64,
}

impl Data {
    /// `path` is a folder, or a CSV file that lists all the images.
    pub fn find(path: &Path) -> Result<Self> {
        let is_folder = path.metadata().map_err(|error| Error::file(path, error))?.is_dir();
        let folder = if is_folder { path } else { path.parent().unwrap_or(Path::new("")) };
        let table = (!is_folder).then(|| path.to_owned());
        let mut data = Self { folder: folder.into(), images: BTreeMap::new(), table };
        if is_folder {
            data.walk()?;
        }
        if let Some(table) = data.table.clone() {
            data.images.values_mut().for_each(|label| *label = None);
            labels::read_rows(&table)?.into_iter().try_for_each(|row| data.list(&table, row))?;
        }
        if data.images.is_empty() {
            return Err(Error::file(path, "holds no images (JPEG, PNG, WebP, GIF or BMP)"));
        }
        Ok(data)
    }

    fn walk(&mut self) -> Result<()> {
        let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
        let entries = WalkDir::new(&self.folder).min_depth(1).follow_links(true).into_iter();
        let mut strays = BTreeSet::new();
        for entry in entries.filter_entry(|entry| !is_hidden(entry.file_name())) {
            let path = match entry {
                Ok(entry) if !entry.file_type().is_file() => continue,
                Ok(entry) => entry.into_path(),
                Err(error) => match error.path() {
                    // A dead link to an image is an unreadable image.
                    Some(path) if has_image_extension(path) => path.to_owned(),
                    _ => return Err(Error::file(&self.folder, error)),
                },
            };
            let name = path.strip_prefix(&self.folder).unwrap_or(&path).to_owned();
            if name.as_os_str().eq_ignore_ascii_case("labels.csv") {
                self.table = Some(path);
            } else if has_image_extension(&path) || check_image(&path).is_ok() {
                let class = name.parent().and_then(|folders| folders.iter().next());
                let label =
                    class.map(|class| Label { text: class.to_string_lossy().into(), line: 0 });
                self.images.insert(name, label);
            } else {
                strays.insert(name);
            }
        }
        if let Some(first) = strays.first().filter(|_| !self.images.is_empty()) {
            let (count, first) = (counted(strays.len(), "other file"), first.display());
            terminal::note(format_args!("ignoring {count}, such as {first}"));
        }
        Ok(())
    }

    fn list(&mut self, table: &Path, Row { line, file, label: text }: Row) -> Result<()> {
        // Windows writes paths with backslashes, and macOS keeps accents apart from their letters.
        let slashed = file.replace('\\', "/");
        let spellings = [
            file.clone(),
            slashed.nfc().collect(),
            slashed.nfd().collect(),
            slashed.nfkc().collect(),
        ];
        let file =
            spellings.into_iter().find(|name| self.folder.join(name).exists()).unwrap_or(file);
        let whole = std::path::absolute(&self.folder).unwrap_or_default();
        let file = Path::new(&file).strip_prefix(whole).unwrap_or(Path::new(&file));
        let name = file.components().filter(|part| *part != Component::CurDir).collect();
        match self.images.entry(name).or_default() {
            _ if text.is_empty() => Ok(()),
            Some(first) if first.text != text => Err(Error::file(
                table,
                format_args!("lines {} and {line} give {} two labels", first.line, file.display()),
            )),
            label => {
                *label = Some(Label { text, line });
                Ok(())
            }
        }
    }

    /// At most `limit` of the images, evenly spaced, each with its class.
    pub fn choose(&self, classes: &Classes, limit: usize) -> Result<Vec<(PathBuf, Option<usize>)>> {
        let labels = || self.images.values().flatten();
        let texts: BTreeSet<&str> = labels().map(|label| &*label.text).collect();
        let unknown = labels().filter(|label| classes.find(&label.text).is_none());
        let known: BTreeMap<&str, usize> = match (unknown.min_by_key(|l| l.line), &self.table) {
            (None, _) => texts.iter().filter_map(|&t| Some((t, classes.find(t)?))).collect(),
            (Some(Label { text, line }), Some(table)) => {
                let last = classes.count - 1;
                let why =
                    format!("line {line}: `{text}` is no class; use a number from 0 to {last}");
                return Err(Error::file(table, why));
            }
            // As torchvision numbers them.
            (Some(_), None) if texts.len() == classes.count => texts.into_iter().zip(0..).collect(),
            (Some(Label { text, .. }), None) => {
                terminal::warn(format_args!(
                    "going on without labels: the folder `{text}` is none of the model's {} classes",
                    classes.count
                ));
                BTreeMap::new()
            }
        };
        let all: Vec<_> = self.images.iter().collect();
        let count = limit.min(all.len());
        let class = |label: &Option<Label>| known.get(&*label.as_ref()?.text).copied();
        let chosen = (0..count).map(|i| all[i * all.len() / count]);
        Ok(chosen.map(|(name, label)| (self.folder.join(name), class(label))).collect())
    }
}

fn has_image_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.iter().any(|e| found.eq_ignore_ascii_case(e)))
}
