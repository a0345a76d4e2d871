//! Columns for a terminal. Every cell goes through [`printable`], so agent text stays text.

use fence_model::Time;
use fence_model::text::{printable, printable_json};
use std::io::{self, Write};

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn row<S: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = S>) {
        self.rows.push(cells.into_iter().map(|cell| printable(cell.as_ref()).into()).collect());
    }

    /// The last cell of a row may have any length; the others line up.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut widths = Vec::new();
        for row in &self.rows {
            let padded = &row[..row.len().saturating_sub(1)];
            widths.resize(widths.len().max(padded.len()), 0);
            for (width, cell) in widths.iter_mut().zip(padded) {
                *width = cell.chars().count().max(*width);
            }
        }
        for row in &self.rows {
            let Some((last, padded)) = row.split_last() else { continue };
            let padded = padded.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            writeln!(out, "{}", (padded.collect::<String>() + last).trim_end())?;
        }
        Ok(())
    }
}

/// `2026-12-25 10:00:00`, in UTC.
pub fn date_and_time(time: Time) -> String {
    time.to_string()[..19].replace('T', " ")
}

/// A length of time in its one or two largest units.
pub fn span(milliseconds: f64) -> String {
    match (milliseconds / 1000.0) as u64 {
        0 => format!("{:.0}ms", milliseconds.clamp(0.0, 999.0)),
        1..60 => format!("{:.1}s", (milliseconds / 100.0).floor() / 10.0),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub fn write_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout().lock(), "{}", printable_json(serde_json::to_string_pretty(value)?))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_control_codes_stay_text() {
        let mut table = Table::default();
        table.row(["ID", "NAME", "NOTE"]);
        table.row(["1234", "a\nb", ""]);
        table.row(["", "a last cell widens no column"]);
        let mut text = Vec::new();
        table.write(&mut text).unwrap();
        let expected = "ID    NAME  NOTE\n1234  a\\nb\n      a last cell widens no column\n";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }

    #[test]
    fn spans_use_their_largest_units() {
        let spans = [0.2, 999.9, 59_999.0, 61_000.0, 3_660_000.0, 90_000_000.0].map(span);
        assert_eq!(spans, ["0ms", "999ms", "59.9s", "1m01s", "1h01m", "1d01h"]);
    }
}
