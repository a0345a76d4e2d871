//! How two entries of a list relate.

use crate::{Glob, HttpPattern, PathPattern, Peer, PeerPattern};
use std::net::{Ipv4Addr, Ipv6Addr};

pub trait Overlap: Clone + PartialEq {
    /// Whether it is certain to match all that `other` does.
    fn covers(&self, other: &Self) -> bool;

    /// An entry for all that both match, and for nothing that `self` does not.
    fn shared_with(&self, other: &Self) -> Option<Self>;
}

impl Overlap for PathPattern {
    fn covers(&self, other: &Self) -> bool {
        (self.prefix(), self.rest()) == (other.prefix(), other.rest())
            || self.matches(other.prefix().as_bytes())
    }

    fn shared_with(&self, other: &Self) -> Option<Self> {
        let leads_to = |one: &Self, two: &Self| one.may_match_in(two.prefix().as_bytes());
        match self.covers(other) {
            true => Some(other.clone()),
            false => (leads_to(self, other) && leads_to(other, self)).then(|| self.clone()),
        }
    }
}

impl Overlap for Glob {
    fn covers(&self, other: &Self) -> bool {
        self == other || other.literal().is_some_and(|name| self.matches(name.as_bytes()))
    }

    fn shared_with(&self, other: &Self) -> Option<Self> {
        match (self.literal(), other.literal()) {
            (_, Some(_)) => self.covers(other).then(|| other.clone()),
            (Some(_), None) => other.covers(self).then(|| self.clone()),
            (None, None) => Some(self.clone()),
        }
    }
}

impl Peer {
    /// Two of a kind either nest or have nothing in common.
    fn covers(&self, other: &Self) -> bool {
        let own = PeerPattern { peer: self.clone(), port: None };
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Range { bits, .. }, Self::Range { address, bits: more }) => {
                bits <= more && own.matches_address((*address, 0).into())
            }
            (Self::Below(_), Self::Below(name)) => self == other || own.matches_name(name),
            (_, Self::Host(name)) => own.matches_name(name),
            _ => false,
        }
    }
}

impl PeerPattern {
    fn shared_port(&self, other: &Self) -> Option<Option<u16>> {
        self.port.is_none_or(|port| other.has_port(port)).then(|| self.port.or(other.port))
    }

    /// For a range: the part of it to which this name might lead.
    pub(super) fn behind(&self, name: &Self) -> Option<Self> {
        let applies = matches!(self.peer, Peer::Range { .. }) && name.is_name();
        let port = self.shared_port(name).filter(|_| applies)?;
        Some(Self { peer: self.peer.clone(), port })
    }

    pub(super) fn on_loopback(&self) -> Vec<Self> {
        let ranges =
            [(Ipv4Addr::new(127, 0, 0, 0).to_ipv6_mapped(), 104), (Ipv6Addr::LOCALHOST, 128)];
        let entry = |(address, bits)| Self { peer: Peer::Range { address, bits }, port: None };
        ranges.into_iter().filter_map(|range| entry(range).shared_with(self)).collect()
    }
}

impl Overlap for PeerPattern {
    fn covers(&self, other: &Self) -> bool {
        self.peer.covers(&other.peer) && (self.port.is_none() || self.port == other.port)
    }

    fn shared_with(&self, other: &Self) -> Option<Self> {
        let nested =
            [(self, other), (other, self)].into_iter().find(|(a, b)| a.peer.covers(&b.peer));
        Some(Self { peer: nested?.1.peer.clone(), port: self.shared_port(other)? })
    }
}

impl Overlap for HttpPattern {
    fn covers(&self, other: &Self) -> bool {
        let has_methods = self.methods.is_empty()
            || (!other.methods.is_empty()
                && other.methods.iter().all(|it| self.methods.contains(it)));
        let tree = self.path.as_str().strip_suffix("**");
        let has_path = self.path.covers(&other.path)
            || tree.is_some_and(|it| other.path.as_str().starts_with(it));
        self.host.covers(&other.host) && has_methods && has_path
    }

    fn shared_with(&self, other: &Self) -> Option<Self> {
        self.host.shared_with(&other.host).map(|_| self.clone())
    }
}
