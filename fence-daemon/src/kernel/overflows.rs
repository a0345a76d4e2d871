//! What the programs keep by session beside its rules: its counts of full tables, and its grants.

use super::clock;
use super::perf::unpreempted;
use super::pins::Pins;
use super::session_maps::{Plain, found};
use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use fence_common::maps::{Grant, GrantKey, MAX_GRANTS, Overflows};
use parking_lot::Mutex;

pub struct OverflowMaps {
    counts: Mutex<HashMap<MapData, u64, Overflows>>,
    grants: Mutex<HashMap<MapData, Plain<GrantKey>, Plain<Grant>>>,
}

impl OverflowMaps {
    pub fn open(pins: &Pins) -> Result<Self> {
        let hash = |name| MapData::from_pin(pins.map(name)).map(Map::HashMap);
        Ok(Self {
            counts: Mutex::new(hash("OVERFLOWS")?.try_into()?),
            grants: Mutex::new(hash("HOSTS")?.try_into()?),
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

    /// Once the table is half full, removes the grants that have ended. An idle resolver leaves
    /// them, and so does the first release's.
    pub fn sweep(&self) -> Result<()> {
        let mut grants = self.grants.lock();
        let all: Vec<_> = grants.keys().collect::<Result<_, _>>()?;
        for key in all.iter().filter(|_| all.len() >= MAX_GRANTS as usize / 2) {
            unpreempted(|| match found(grants.get(key, 0))? {
                Some(grant) if grant.0.expires < clock::now() => found(grants.remove(key)),
                _ => Ok(None),
            })?;
        }
        Ok(())
    }

    pub fn remove(&self, key: u64, has_grants: bool) -> Result<()> {
        unpreempted(|| found(self.counts.lock().remove(&key)))?;
        if !has_grants {
            return Ok(());
        }
        // Held throughout, since a listing starts again if its key is removed.
        let mut grants = self.grants.lock();
        let all: Vec<_> = grants.keys().collect::<Result<_, _>>()?;
        for grant in all.iter().filter(|grant| grant.0.session == key) {
            unpreempted(|| found(grants.remove(grant)))?;
        }
        Ok(())
    }
}
