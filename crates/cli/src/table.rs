//! Aligned columns of text.

use std::io::{self, Write};

/// The first row is the heading. Columns from `numeric_from` on are set to the right.
pub fn lines(rows: &[Vec<String>], numeric_from: usize, gap: &str) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| match column < numeric_from {
                true => format!("{cell:<width$}"),
                false => format!("{cell:>width$}"),
            });
        cells.collect::<Vec<_>>().join(gap).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Prints [`lines`].
pub fn print(rows: &[Vec<String>], numeric_from: usize) -> io::Result<()> {
    lines(rows, numeric_from, "   ").iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))
}

/// A row of fixed texts.
pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}
