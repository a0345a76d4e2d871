//! How much of the kernel's state is already in the store, so that nothing is stored twice.

use anyhow::{Context, Result};
use fence_common::maps::Overflows;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Cursor {
    version: u32,
    /// Ring ids start again at each boot.
    boot: String,
    rings: [u32; 2],
    pub positions: [u64; 2],
    /// By session key: its records before these later positions are stored too.
    #[serde(default)]
    pub ahead: BTreeMap<u64, [u64; 2]>,
    /// By session key: how many of its records before `positions` are not stored.
    #[serde(default)]
    pub parked: BTreeMap<u64, u64>,
    /// A generation of the programs, and its recursion misses.
    pub misses: (u32, u64),
    /// By session key, for those that have lost any records.
    pub lost: BTreeMap<u64, u64>,
    /// By session key, for those for which a table has had no room.
    #[serde(default)]
    pub overflows: BTreeMap<u64, Overflows>,
    /// By key: how many records came before their session was known.
    #[serde(default)]
    pub unclaimed: BTreeMap<u64, u64>,
    /// It was stored before any record was freed. The first release skipped some positions.
    #[serde(default)]
    is_exact: bool,
    /// What became of the records that were freed before this daemon started.
    #[serde(skip)]
    pub past: Past,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Past {
    /// The store has them all, or there were none.
    Stored,
    /// The store is not known to have them.
    #[default]
    Unproven,
    /// The store is an older copy, or could not take them.
    Missing,
}

impl Cursor {
    /// The stored cursor if it is about these very rings, or else one at their start. `freed` is
    /// how far earlier daemons have freed them.
    pub fn resume(stored: Option<Vec<u8>>, rings: [u32; 2], freed: [u64; 2]) -> Result<Self> {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        let boot =
            std::fs::read_to_string(BOOT_ID).with_context(|| format!("cannot read {BOOT_ID}"))?;
        let stored = stored.and_then(|bytes| {
            let parsed = serde_json::from_slice::<Self>(&bytes);
            parsed.inspect_err(|error| log::error!("the store's cursor is damaged: {error}")).ok()
        });
        let stored =
            stored.filter(|it| (it.version, &it.boot, it.rings) == (VERSION, &boot, rings));
        let cursor = stored.unwrap_or(Self { version: VERSION, boot, rings, ..Self::default() });
        let past = match cursor.positions.iter().zip(freed).any(|(&stored, freed)| stored < freed) {
            false => Past::Stored,
            true if cursor.is_exact => Past::Missing,
            true => Past::Unproven,
        };
        Ok(Self { is_exact: true, past, ..cursor })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a cursor is plain data")
    }
}
