//! Entries of `connect` and `listen`: addresses, ranges, host names and unix sockets.

use super::{Glob, WrittenPath};
use anyhow::{Context, Result, bail, ensure};
use fence_common::automaton::Endpoint;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The bits before an IPv4 address in its `::ffff:a.b.c.d` form.
const MAPPED_BITS: u8 = 96;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    /// Every address and every name.
    Any,
    /// The addresses that share the first `bits` of this one. IPv4 is in its mapped form.
    Range { address: Ipv6Addr, bits: u8 },
    /// One name, in lower case.
    Host(String),
    /// Every name below this one, at any depth.
    Below(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerPattern {
    pub peer: Peer,
    /// `None` is every port.
    pub port: Option<u16>,
}

impl PeerPattern {
    pub fn is_name(&self) -> bool {
        matches!(self.peer, Peer::Host(_) | Peer::Below(_))
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    pub fn matches_address(&self, peer: SocketAddr) -> bool {
        let in_range = match self.peer {
            Peer::Any => true,
            Peer::Range { address, bits } => {
                let other = u128::from_be_bytes(Endpoint::from(peer).address);
                (address.to_bits() ^ other).leading_zeros() >= u32::from(bits)
            }
            Peer::Host(_) | Peer::Below(_) => false,
        };
        in_range && self.has_port(peer.port())
    }

    /// Whether it covers `name` on some port. Case and a trailing dot make no difference.
    pub fn matches_name(&self, name: &str) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name).as_bytes();
        match &self.peer {
            Peer::Any => true,
            Peer::Range { .. } => false,
            Peer::Host(host) => name.eq_ignore_ascii_case(host.as_bytes()),
            Peer::Below(domain) => name.len().checked_sub(domain.len() + 1).is_some_and(|dot| {
                name[dot] == b'.' && name[dot + 1..].eq_ignore_ascii_case(domain.as_bytes())
            }),
        }
    }
}

impl fmt::Display for PeerPattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.peer {
            Peer::Any => write!(out, "*")?,
            Peer::Host(host) => write!(out, "{host}")?,
            Peer::Below(domain) => write!(out, "*.{domain}")?,
            Peer::Range { address, bits } => match (address.to_ipv4_mapped(), *bits) {
                (Some(address), 128) => write!(out, "{address}")?,
                (Some(address), MAPPED_BITS..) => write!(out, "{address}/{}", bits - MAPPED_BITS)?,
                (_, 128) => write!(out, "[{address}]")?,
                _ => write!(out, "[{address}]/{bits}")?,
            },
        }
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

/// One entry of `connect` or `listen`, before variables have values.
#[derive(Clone, Debug)]
pub enum WrittenPeer {
    /// `self`.
    Own,
    Network(Vec<PeerPattern>),
    /// `unix:*`.
    AnyUnix,
    UnixPath(WrittenPath),
    /// `unix:@name`, with its `@`.
    Abstract(Glob),
}

impl WrittenPeer {
    pub fn parse(text: &str) -> Result<Self> {
        match text.strip_prefix("unix:") {
            Some("*") => Ok(Self::AnyUnix),
            Some(name) if name.starts_with('@') => Ok(Self::Abstract(Glob::text(name)?)),
            Some(path) => Ok(Self::UnixPath(WrittenPath::parse(path)?)),
            None if text == "self" => Ok(Self::Own),
            None => network(text).map(Self::Network),
        }
    }

    pub fn has_name(&self) -> bool {
        matches!(self, Self::Network(patterns) if patterns.iter().any(PeerPattern::is_name))
    }
}

/// One address or name that a program might be given, such as `localhost:80` or `0x7f.1`.
pub fn parse_peer(text: &str) -> Result<PeerPattern> {
    let (host, port) = text.split_once(':').unwrap_or((text, "*"));
    if let Some(address) = loose_ipv4(host) {
        let peer = Peer::Range { address: address.to_ipv6_mapped(), bits: 128 };
        return Ok(PeerPattern { peer, port: parse_port(port)? });
    }
    // Rules take no notice of an address's interface.
    let zone =
        text.split_once('%').map(|(start, zone)| (start, zone.find(']').map(|at| &zone[at..])));
    let text = zone.map_or(text.to_owned(), |(start, end)| [start, end.unwrap_or("")].concat());
    Ok(network(&text)?.swap_remove(0))
}

/// The spellings that `inet_aton` takes: one to four numbers in decimal, octal or hex.
fn loose_ipv4(host: &str) -> Option<Ipv4Addr> {
    let number = |text: &str| match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => u32::from_str_radix(&text[2..], 16).ok(),
        [b'0', ..] => u32::from_str_radix(text, 8).ok(),
        _ => text.parse().ok(),
    };
    let numbers: Vec<u32> = host.split('.').map(number).collect::<Option<_>>()?;
    let (last, leading) = numbers.split_last().filter(|_| numbers.len() <= 4)?;
    let mut octets = last.to_be_bytes();
    for (octet, &number) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(number).ok().filter(|_| *octet == 0)?;
    }
    Some(octets.into())
}

fn network(text: &str) -> Result<Vec<PeerPattern>> {
    ensure!(!text.contains("://"), "write a host and port, such as `example.com:443`, not a URL");
    ensure!(!text.starts_with(['/', '~', '$', '@']), "a socket is written `unix:{text}`");
    let is_bare_ipv6 = !text.starts_with('[') && text.matches(':').count() > 1;
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !is_bare_ipv6 && !port.contains(']') => (host, parse_port(port)?),
        _ => (text, None),
    };
    let host = host.to_ascii_lowercase();
    let peers = match host.strip_suffix('.').unwrap_or(&host) {
        "*" => vec![Peer::Any],
        // Programs find this name in /etc/hosts, so no lookup would ever open it.
        "localhost" => [Ipv4Addr::LOCALHOST.to_ipv6_mapped(), Ipv6Addr::LOCALHOST]
            .map(|address| Peer::Range { address, bits: 128 })
            .into(),
        "self" => bail!("`self` is written in lower case and takes no port"),
        host if looks_like_address(host) => vec![range(host)?],
        host => match host.strip_prefix("*.") {
            Some(domain) => vec![Peer::Below(host_name(domain)?)],
            None => vec![Peer::Host(host_name(host)?)],
        },
    };
    Ok(peers.into_iter().map(|peer| PeerPattern { peer, port }).collect())
}

fn parse_port(text: &str) -> Result<Option<u16>> {
    match text.parse() {
        _ if text == "*" => Ok(None),
        Ok(port @ 1..) => Ok(Some(port)),
        _ => bail!("`{text}` is not a port from 1 to 65535; leave it out for every port"),
    }
}

fn looks_like_address(host: &str) -> bool {
    let is_numeric = host.bytes().all(|byte| byte.is_ascii_digit() || b".*".contains(&byte));
    host.contains([':', '/', '[']) || (is_numeric && !host.is_empty())
}

fn range(text: &str) -> Result<Peer> {
    let bare = match text.strip_prefix('[') {
        Some(inside) if inside.contains(']') => inside.replacen(']', "", 1),
        _ => text.to_owned(),
    };
    let (address, bits) = bare.split_once('/').map_or((&*bare, None), |(a, bits)| (a, Some(bits)));
    let address: IpAddr = address.parse().ok().with_context(|| {
        let advice = match address.parse::<u16>() {
            Ok(port) => format!("a port goes after one, as in `127.0.0.1:{port}` or `*:{port}`"),
            Err(_) => "a range is written like `10.0.0.0/8`".into(),
        };
        format!("`{address}` is not an IP address; {advice}")
    })?;
    let (address, skipped) = match address {
        IpAddr::V4(address) => (address.to_ipv6_mapped(), MAPPED_BITS),
        IpAddr::V6(address) => (address, 0),
    };
    let most = 128 - skipped;
    let bits = bits.map_or(Some(most), |bits| bits.parse().ok().filter(|&bits| bits <= most));
    let bits = bits.with_context(|| format!("the length after `/` must be from 0 to {most}"))?;
    Ok(Peer::Range { address, bits: skipped + bits })
}

fn host_name(name: &str) -> Result<String> {
    ensure!(!name.contains('*'), "in a host name, `*` can only come first, as in `*.example.org`");
    ensure!(name.is_ascii(), "write an international name in its `xn--` form");
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    ensure!(name.len() <= 253 && name.split('.').all(is_label), "it is not a host name or address");
    Ok(name.to_owned())
}
