//! The maps by which the programs cope with full tables.

use super::pins::Pins;
use super::session_maps::{Plain, found};
use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use fence_common::maps::{GrantEffect, GrantKey, Overflows};
use parking_lot::Mutex;

pub struct OverflowMaps {
    counts: Mutex<HashMap<MapData, u64, Overflows>>,
    effects: Mutex<HashMap<MapData, Plain<GrantKey>, Plain<GrantEffect>>>,
}

impl OverflowMaps {
    pub fn open(pins: &Pins) -> Result<Self> {
        let hash = |name| MapData::from_pin(pins.map(name)).map(Map::HashMap);
        Ok(Self {
            counts: Mutex::new(hash("OVERFLOWS")?.try_into()?),
            effects: Mutex::new(hash("EFFECTS")?.try_into()?),
        })
    }

    pub fn of(&self, key: u64) -> Result<Overflows> {
        let counts = found(self.counts.lock().get(&key, 0));
        Ok(counts.context("cannot read the counts of full tables")?.unwrap_or_default())
    }

    pub fn keys(&self) -> Result<Vec<u64>> {
        let keys: Result<_, _> = self.counts.lock().keys().collect();
        keys.context("cannot list the counts of full tables")
    }

    /// Removes what the session has in them, and every session's expired grants.
    pub fn remove(&self, key: u64) -> Result<()> {
        found(self.counts.lock().remove(&key))?;
        let now = super::clock::now();
        let mut effects = self.effects.lock();
        let all: Vec<_> = effects.iter().collect::<Result<_, _>>()?;
        for (grant, _) in all.iter().filter(|(of, it)| of.0.session == key || it.0.expires < now) {
            found(effects.remove(grant))?;
        }
        Ok(())
    }
}
