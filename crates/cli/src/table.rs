//! Tables for the terminal.

use comfy_table::{CellAlignment, Row, Table, presets};

/// A table whose columns are numbers, after the first `labels`.
pub fn numbers(
    labels: usize,
    header: impl Into<Row>,
    rows: impl IntoIterator<Item: Into<Row>>,
) -> Table {
    let mut table = Table::new();
    table.load_style(presets::UTF8_FULL_CONDENSED).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(labels) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

pub fn seconds(seconds: f64) -> String {
    format!("{seconds:.2} s")
}
