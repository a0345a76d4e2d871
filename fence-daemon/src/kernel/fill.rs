//! How full the kernel's tables are.

use super::{Kernel, sys};
use anyhow::{Context, Result};

/// Each table's name in metrics and messages, and its map.
const HASH_TABLES: [(&str, &str); 5] = [
    ("sessions", "SESSIONS"),
    ("processes", "PROCESSES"),
    ("shells", "SHELLS"),
    ("connections", "PENDING"),
    ("hosts", "HOSTS"),
];

impl Kernel {
    /// From 0 to 1, by table. It takes a syscall for each entry.
    pub(crate) fn table_fills(&self) -> Result<Vec<(&'static str, f64)>> {
        let mut fills = vec![("policies", self.session_maps.lock().dfa_tables.fill())];
        for (table, map) in HASH_TABLES {
            let fill = sys::fill(&self.pins.map(map));
            fills
                .push((table, fill.with_context(|| format!("cannot count the table of {table}"))?));
        }
        Ok(fills)
    }
}
