//! One connection from the session, and which hosts may be asked for on it.

use super::{Origin, Shared};
use crate::resolver::gated::addresses_of;
use fence_policy::requests::{Fault, HttpRequest, Report, judge_request};
use fence_policy::{Bound, Peer};
use parking_lot::Mutex;
use std::net::IpAddr;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;

/// Before a name is taken not to have an address.
const LOOKUPS: usize = 3;

pub struct Link {
    pub shared: Arc<Shared>,
    pub origin: Origin,
    /// The last name that was found to agree with its address.
    agreed: Mutex<(String, Way)>,
    /// Among the session's connections.
    pub place: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// The address that the client chose.
    Own,
    /// The name's addresses change with each lookup, so the client's cannot be checked, and is not used.
    Fresh,
}

/// A request whose answer is still coming, and which a revoke may end.
pub struct Permit {
    pub link: Arc<Link>,
    pub request: HttpRequest,
    /// The last policy that allowed it.
    pub bound: Arc<Bound>,
}

impl Permit {
    pub fn holds(&mut self) -> bool {
        let (bound, _) = self.link.shared.session.policy();
        let holds =
            Arc::ptr_eq(&bound, &self.bound) || !judge_request(&bound, &self.request, None).stops;
        if holds {
            self.bound = bound;
        }
        holds
    }
}

impl Link {
    pub fn new(shared: Arc<Shared>, origin: Origin, place: Option<OwnedSemaphorePermit>) -> Self {
        Self { shared, origin, agreed: (String::new(), Way::Own).into(), place }
    }

    pub fn address_as_host(&self) -> String {
        match self.origin.peer.ip().to_canonical() {
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => format!("[{address}]"),
        }
    }

    pub fn usual_host(&self) -> String {
        if self.origin.host.is_empty() { self.address_as_host() } else { self.origin.host.clone() }
    }

    /// Stands for the connection itself.
    pub fn request_to(&self, host: &str, is_tls: bool) -> HttpRequest {
        let (method, path, port) = ("CONNECT".into(), "/".into(), self.origin.peer.port());
        HttpRequest { method, is_tls, host: host.into(), port, path }
    }

    pub fn is_gated(&self, request: &HttpRequest) -> bool {
        self.shared.hosts.iter().any(|host| request.is_to(host))
    }

    pub fn record(
        &self,
        request: &HttpRequest,
        fault: Option<Fault>,
        status: u16,
        (generation, is_refusal): (u32, bool),
    ) {
        let Origin { pid, command, call, .. } = self.origin;
        let report = Report { request: request.clone(), fault, status, command, call };
        self.shared.session.record(pid, &report, generation, is_refusal);
    }

    pub fn refuse_connection(&self, host: &str, is_tls: bool, fault: Fault) {
        self.record(
            &self.request_to(host, is_tls),
            Some(fault),
            0,
            (self.shared.session.policy().1, true),
        );
    }

    /// Fails unless the request's host has the address and the port that the connection was bound for.
    pub async fn way_to(&self, request: &HttpRequest, bound: &Bound) -> Result<Way, Fault> {
        let (peer, host) = (self.origin.peer.ip().to_canonical(), &request.host);
        let (agreed, way) = self.agreed.lock().clone();
        let way = match request.address() {
            _ if request.port != self.origin.peer.port() => Err(Fault::Host),
            _ if *host == self.origin.host => Ok(Way::Own),
            _ if *host == agreed => Ok(way),
            Some(address) if address.to_canonical() == peer => Ok(Way::Own),
            Some(_) if host == "localhost" && peer.is_loopback() => Ok(Way::Own),
            // A name that nothing allows is never looked up.
            None if bound.host_rules().decide(host).forward => {
                self.way_by_lookup(request, bound).await
            }
            _ => Err(Fault::Host),
        }?;
        *self.agreed.lock() = (host.clone(), way);
        Ok(way)
    }

    pub fn known_way(&self, host: &str) -> Way {
        Some(self.agreed.lock()).filter(|it| it.0 == host).map_or(Way::Own, |it| it.1)
    }

    async fn way_by_lookup(&self, request: &HttpRequest, bound: &Bound) -> Result<Way, Fault> {
        let mut answers = std::collections::BTreeSet::new();
        for _ in 0..LOOKUPS {
            let mut found = self.look_up(&request.host).await.ok_or(Fault::Unreachable)?;
            if found.contains(&self.origin.peer.ip().to_canonical()) {
                return Ok(Way::Own);
            }
            found.sort();
            answers.insert(found);
        }
        let is_open = bound.connect.iter().any(|it| request.is_to(it));
        if answers.len() > 1 && is_open { Ok(Way::Fresh) } else { Err(Fault::Host) }
    }

    /// `None` if no name server answers.
    pub async fn look_up(&self, name: &str) -> Option<Vec<IpAddr>> {
        let (shared, name) = (self.shared.clone(), name.to_owned());
        tokio::task::spawn_blocking(move || addresses_of(&shared.system, &name)).await.ok()?
    }

    /// Whether none of the gateway's hosts is known to be at its address.
    async fn is_apart(&self, bound: &Bound) -> bool {
        let (shared, peer) = (self.shared.clone(), self.origin.peer.ip());
        let mut rules = bound.host_rules();
        rules.gated.clone_from(&shared.hosts);
        let lacks = move || shared.addresses.lacks(peer, &rules, &shared.system, drop);
        !self.is_gated(&self.request_to(&self.usual_host(), true))
            && tokio::task::spawn_blocking(lacks).await.unwrap_or(false)
    }

    /// Whether none can be. The addresses of a whole domain are never all known.
    pub async fn is_surely_apart(&self, bound: &Bound) -> bool {
        !self.shared.hosts.iter().any(|host| matches!(host.peer, Peer::Below(_)))
            && self.is_apart(bound).await
    }

    /// For a host that is not the gateway's: fails unless the connection may go on as it would without one.
    pub async fn admit_bystander(&self, request: &HttpRequest, bound: &Bound) -> Result<(), Fault> {
        if self.is_apart(bound).await {
            return Ok(());
        }
        // At an address that it shares with a name of the gateway's, only its own name will do.
        let is_ruled = self.is_gated(&self.request_to(&self.address_as_host(), true));
        match is_ruled || request.address().is_some() {
            true => Err(Fault::Host),
            false => self.way_to(request, bound).await.map(drop),
        }
    }
}
