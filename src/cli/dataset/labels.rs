//! Labels: the rows of a `labels.csv` as people and spreadsheets save it, and the class that a
//! label or a folder's name stands for.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use crate::error::{Error, Result};
use crate::support::text;

const FILE_COLUMNS: [&str; 8] =
    ["file", "filename", "filepath", "path", "image", "imagename", "imagepath", "imageid"];
const LABEL_COLUMNS: [&str; 6] = ["label", "labels", "class", "classid", "classindex", "target"];
/// The WordNet IDs of ImageNet's thousand classes, in the order of their numbers.
const SYNSETS: &str = include_str!("synsets.txt");

pub(crate) struct Row {
    pub line: u64,
    pub file: String,
    /// Empty if the image has none.
    pub label: String,
}

pub(crate) fn read_rows(file: &Path) -> Result<Vec<Row>> {
    let text = text::read(file).map_err(|error| Error::file(file, error))?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let tables = b",;\t|".map(|delimiter| table(&text, delimiter));
    // Anything above the header is a title.
    let headed = tables.iter().find_map(|table| {
        let mut rows = table.iter().enumerate();
        rows.find_map(|(row, (_, cells))| Some((&table[row + 1..], columns(cells)?)))
    });
    let bare = || {
        let is_row =
            |cells: &[String]| cells.len() == 2 && Path::new(&cells[0]).extension().is_some();
        let table = tables.iter().find(|table| table.first().is_some_and(|(_, row)| is_row(row)));
        Some((&table?[..], [0, 1]))
    };
    let (rows, [files, labels]) = headed.or_else(bare).ok_or_else(|| {
        Error::file(file, "has no header row with the columns `file` and `label`")
    })?;
    let mut found = Vec::new();
    for (line, cells) in rows.iter().filter(|(_, cells)| columns(cells).is_none()) {
        let [name, label] = [files, labels].map(|i| cells.get(i).cloned().unwrap_or_default());
        if name.is_empty() {
            return Err(Error::file(file, format_args!("line {line} names no file")));
        }
        found.push(Row { line: *line, file: name, label });
    }
    Ok(found)
}

/// The rows that are not blank, each with its line number.
fn table(text: &str, delimiter: u8) -> Vec<(u64, Vec<String>)> {
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    // With text in memory and rows of any length, reading cannot fail.
    let records = reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    (records.filter(|record| record.iter().any(|cell| !cell.is_empty())))
        .map(|row| {
            (row.position().map_or(0, csv::Position::line), row.iter().map(Into::into).collect())
        })
        .collect()
}

/// Where a header has the file and the label.
fn columns(cells: &[String]) -> Option<[usize; 2]> {
    let find = |names: &[&str]| {
        let bare = |cell: &String| cell.to_lowercase().replace([' ', '_', '-'], "");
        names.iter().find_map(|name| cells.iter().position(|cell| bare(cell) == *name))
    };
    Some([find(&FILE_COLUMNS)?, find(&LABEL_COLUMNS)?])
}

/// The classes of one model.
pub(crate) struct Classes {
    pub count: usize,
    /// `None` for a name that several classes have.
    names: HashMap<String, Option<usize>>,
}

impl Classes {
    pub fn new(count: usize, names: &BTreeMap<usize, String>) -> Self {
        let synsets = SYNSETS.split_whitespace().enumerate().filter(|_| count == 1000);
        let mut known = HashMap::new();
        for (class, name) in synsets.chain(names.iter().map(|(&class, name)| (class, &**name))) {
            let entry = known.entry(name.to_lowercase()).or_insert(Some(class));
            *entry = entry.filter(|&first| first == class);
        }
        Self { count, names: known }
    }

    /// The class that a number, a WordNet ID or one of the model's own names stands for.
    pub fn find(&self, label: &str) -> Option<usize> {
        // A column with gaps comes out of pandas as 7.0, and out of NumPy as 7.000e+00. But 1.000
        // may be a thousand.
        let text = label.replace(',', ".").to_lowercase();
        let ambiguous = text.split_once('.').is_some_and(|(_, decimals)| decimals == "000");
        let number =
            text.parse().ok().filter(|n: &f64| n.fract() == 0.0 && *n >= 0.0 && !ambiguous);
        let class =
            number.map(|n| n as usize).or_else(|| *self.names.get(&label.to_lowercase())?);
        class.filter(|&class| class < self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(bytes: &[u8]) -> Result<Vec<(String, String)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Ok(read_rows(file.path())?.into_iter().map(|row| (row.file, row.label)).collect())
    }

    #[test]
    fn spreadsheets_dialects_all_give_the_same_rows() {
        let utf16 = "\u{feff}file\tlabel\r\ncafé, 1.jpg\t7\r\nb.png\t\r\n".encode_utf16();
        for bytes in [
            "file,label\n\"café, 1.jpg\",7\nb.png,\n".as_bytes(),
            "\u{feff}sep=;\r\nMy photos;\r\n;\r\n Label ;File Name\r\n7;café, 1.jpg\r\n;b.png"
                .as_bytes(),
            "\"café, 1.jpg\", 7\r\rb.png,".as_bytes(),
            b",file,note,label\n0,\"caf\xe9, 1.jpg\",x,7\n1,b.png\n,,,\n",
            &utf16.flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        ] {
            let expected = [("café, 1.jpg", "7"), ("b.png", "")].map(|(a, b)| (a.into(), b.into()));
            assert_eq!(rows(bytes).unwrap(), expected, "{}", String::from_utf8_lossy(bytes));
        }
        assert!(rows(b"a,b\n1,2").unwrap_err().to_string().contains("no header row"));
        assert!(rows(b"file,label\n,2").unwrap_err().to_string().contains("line 2 names no file"));
    }

    #[test]
    fn a_label_is_a_number_a_synset_or_a_name_that_only_one_class_has() {
        let names = [(134, "crane"), (517, "crane"), (967, "Espresso")];
        let classes = Classes::new(1000, &names.map(|(class, name)| (class, name.into())).into());
        let found =
            ["7", "7.0", "7.000e+00", "n01484850", "espresso"].map(|label| classes.find(label));
        assert_eq!(found, [7, 7, 7, 2, 967].map(Some));
        assert_eq!(["crane", "1000", "-1", "7.5", "1,000"].map(|l| classes.find(l)), [None; 5]);
    }
}
