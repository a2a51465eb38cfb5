//! Tables for the terminal.

use std::fmt::{self, Display};

use crate::support::text::printable;

/// Text in aligned columns. Cells are made printable.
#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
    right_aligned: Vec<usize>,
}

impl Table {
    /// A table whose first row is `header`. `Table::default()` has none.
    pub(crate) fn new(header: impl IntoIterator<Item: Display>) -> Self {
        let mut table = Self::default();
        table.row(header);
        table
    }

    /// Aligns these columns, counted from 0, to the right.
    pub(crate) fn right(self, columns: impl IntoIterator<Item = usize>) -> Self {
        Self { right_aligned: columns.into_iter().collect(), ..self }
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item: Display>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell.to_string())).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &self.rows {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
                let padding = " ".repeat(width - cell.chars().count());
                if self.right_aligned.contains(&column) {
                    line.extend([&padding, cell, "  "]);
                } else {
                    line.extend([cell, &padding, "  "]);
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn a_table_aligns_and_escapes_its_cells() {
        let mut table = Table::new(["name", "n", "note"]).right([1]);
        table.row(["é\n", "100", ""]);
        assert_eq!(table.to_string(), "name    n  note\né\\n   100\n");
    }
}
