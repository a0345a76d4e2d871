//! The kernel's side of grants and revokes: the amended policies, and what allowed each connection.

use super::Kernel;
use super::dfa_tables::Lease;
use super::perf::unpreempted;
use super::session_maps::{Plain, found};
use anyhow::{Context, Result};
use aya::maps::{Map, MapData, SkStorage};
use fence_common::sockets::Connection;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub struct Connections(SkStorage<MapData, Plain<Connection>>);

impl Connections {
    /// `None` for a socket that was accepted, or is older than its session.
    pub fn of(&self, socket: &OwnedFd) -> Option<Connection> {
        unpreempted(|| found(self.0.get(socket, 0))).ok()?.map(|connection| connection.0)
    }
}

impl Kernel {
    /// Switches a session to the stages that were written there.
    pub(crate) fn amend_session(&self, key: u64, stages: Arc<Lease>) -> Result<()> {
        unpreempted(|| self.session_maps.lock().amend(key, stages))
    }

    pub(crate) fn connections(&self) -> Result<Connections> {
        let map = MapData::from_pin(self.pins.map("CONNECTIONS")).map(Map::SkStorage);
        map.and_then(TryInto::try_into).map(Connections).context("cannot open the connections")
    }
}
