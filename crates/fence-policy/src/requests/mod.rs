//! The rules on HTTP requests, which a session's gateway applies.

mod fault;
mod report;
pub(crate) mod spelling;
mod verdict;

pub use fault::Fault;
pub use report::Report;
pub use verdict::{judge_request, request_entry};

use crate::{Bound, BoundRule, PeerPattern};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

/// The headers that a secret goes into, unless it names others.
pub const USUAL_HEADERS: [&str; 5] =
    ["authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token"];
pub const MAX_PATH_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HttpRequest {
    pub method: String,
    pub is_tls: bool,
    /// In lower case, with no last dot. An IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
    /// As it was sent, without the query.
    pub path: String,
}

/// A `[[secret]]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BoundSecret {
    pub env: String,
    pub hosts: Vec<PeerPattern>,
    /// In lower case.
    pub headers: Vec<String>,
    pub allow_others: bool,
}

impl HttpRequest {
    /// As an event's `target` has it. Without a method it is a `GET`, and without a scheme, `https`.
    pub fn parse(text: &str) -> Result<Self> {
        let (method, url) = text.split_once(' ').unwrap_or(("GET", text));
        let (scheme, rest) =
            url.split_once("://").filter(|it| !it.0.contains('/')).unwrap_or(("https", url));
        ensure!(["http", "https"].contains(&scheme), "`{scheme}` is not http or https");
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
        let is_tls = scheme == "https";
        let (host, port) =
            split_authority(authority, is_tls).context("it has no host, or a bad port")?;
        Ok(Self { method: method.into(), is_tls, host, port, path: path.into() })
    }

    /// If the host is one, or is `localhost`.
    pub fn address(&self) -> Option<IpAddr> {
        match self.host.trim_matches(['[', ']']) {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse().ok(),
        }
    }

    pub fn is_to(&self, peer: &PeerPattern) -> bool {
        match self.address() {
            Some(address) => peer.matches_address((address, self.port).into()),
            None => peer.matches_name(&self.host) && peer.has_port(self.port),
        }
    }

    /// The host, and the port unless that is the scheme's own.
    pub fn authority(&self) -> String {
        match self.port == usual_port(self.is_tls) {
            true => self.host.clone(),
            false => format!("{}:{}", self.host, self.port),
        }
    }

    /// What is wrong with its form, whatever the policy.
    pub fn fault(&self) -> Option<Fault> {
        if self.path.len() > MAX_PATH_BYTES {
            Some(Fault::TooLarge)
        } else if self.method.eq_ignore_ascii_case("CONNECT") {
            Some(Fault::Tunnel)
        } else {
            spelling::ambiguity(&self.path).map(|_| Fault::Path)
        }
    }
}

fn usual_port(is_tls: bool) -> u16 {
    if is_tls { 443 } else { 80 }
}

/// A host as [`HttpRequest`] has it, and its port.
pub fn split_authority(authority: &str, is_tls: bool) -> Option<(String, u16)> {
    let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|_| !port.starts_with('+'))?),
        None => (authority, usual_port(is_tls)),
    };
    let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let is_valid = is_name || bare.is_some_and(|it| it.parse::<std::net::Ipv6Addr>().is_ok());
    (is_valid && (1..=253).contains(&host.len()) && !host.ends_with('.')).then_some((host, port))
}

impl fmt::Display for HttpRequest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.is_tls { "https" } else { "http" };
        write!(out, "{} {scheme}://{}{}", self.method, self.authority(), self.path)
    }
}

impl BoundRule {
    pub fn names_request(&self, request: &HttpRequest) -> bool {
        self.http.iter().any(|it| it.may_match(request))
            && !self.except_http.iter().any(|it| it.matches(request))
    }
}

impl Bound {
    /// Those with a secret or a rule on requests.
    pub fn gated_hosts(&self) -> Vec<PeerPattern> {
        let rules = self.denies.iter().flat_map(|rule| &rule.http);
        let ruled = self.http.iter().chain(rules).map(|it| &it.host);
        let mut hosts = Vec::new();
        for host in ruled.chain(self.secrets.iter().flat_map(|it| &it.hosts)) {
            hosts.extend((!hosts.contains(host)).then(|| host.clone()));
        }
        hosts
    }

    /// What a gateway needs of it, before and after [`Self::amended`].
    pub fn for_requests(&self) -> Self {
        let rules = |all: &[BoundRule]| {
            let matters = |it: &&BoundRule| !it.http.is_empty() || !it.connect.is_empty();
            Vec::from_iter(all.iter().filter(matters).cloned())
        };
        Self {
            mode: self.mode,
            connect: self.connect.clone(),
            http: self.http.clone(),
            listed_hosts: self.listed_hosts.clone(),
            secrets: self.secrets.clone(),
            denies: rules(&self.denies),
            fallbacks: rules(&self.fallbacks),
            ..Self::default()
        }
    }
}
