//! Aligned columns of text.

use std::io::{self, Write};

/// Prints rows, the first of which is the heading. Columns from `numeric_from` on are set to the right.
pub fn print(rows: &[Vec<String>], numeric_from: usize) -> io::Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let mut out = io::stdout().lock();
    for row in rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| match (width(column), column < numeric_from) {
                (width, true) => format!("{cell:<width$}"),
                (width, false) => format!("{cell:>width$}"),
            });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("   ").trim_end())?;
    }
    Ok(())
}

/// A row of fixed texts.
pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}
