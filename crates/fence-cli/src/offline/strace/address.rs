//! Socket addresses, by name or as `-X raw` and `-X verbose` print them.

use super::syntax::{self, Extent, Names, Values, member};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub const UNIX: u64 = 1;
pub const INET: u64 = 2;
pub const INET6: u64 = 10;
pub const NETLINK: u64 = 16;
pub const PACKET: u64 = 17;
pub const ALG: u64 = 38;
pub const VSOCK: u64 = 40;
/// Stands for a family whose number does not matter.
const UNRULED: u64 = u64::MAX;
/// Each follows `AF_`, or in an old log `PF_`.
const FAMILIES: &Names = &[
    ("UNIX", UNIX),
    ("LOCAL", UNIX),
    ("FILE", UNIX),
    ("INET", INET),
    ("INET6", INET6),
    ("NETLINK", NETLINK),
    ("ROUTE", NETLINK),
    ("PACKET", PACKET),
    ("ALG", ALG),
    ("VSOCK", VSOCK),
];

/// `None` if the value is not an address family.
pub fn family(value: &[u8]) -> Option<u64> {
    match value.strip_prefix(b"AF_").or_else(|| value.strip_prefix(b"PF_")) {
        Some(name) if syntax::word(name).is_empty() => None,
        Some(name) => Some(syntax::constant(name, FAMILIES).unwrap_or(UNRULED)),
        None => syntax::constant(value, &[]),
    }
}

#[derive(Debug, PartialEq)]
pub enum Address {
    Ip(SocketAddr),
    Path(Vec<u8>),
    /// With `@` in front.
    Abstract(Vec<u8>),
    /// The call gives none.
    Absent,
    /// Of a family that no rule is about.
    Other,
}

impl Address {
    /// `None` if strace did not decode it.
    pub fn parse(value: &[u8]) -> Option<Self> {
        if value.is_empty() || value.starts_with(b"NULL") {
            return Some(Self::Absent);
        }
        let (ip, port) = match family(member(value, "sa_family=")?)? {
            INET => (ip(member(value, "sin_addr=")?)?, member(value, "sin_port=")?),
            INET6 => {
                let named =
                    || Values::within(value)?.find(|value| value.starts_with(b"inet_pton("));
                (ip(member(value, "sin6_addr=").or_else(named)?)?, member(value, "sin6_port=")?)
            }
            // A family alone asks the kernel to choose a name. An old strace adds `NULL`.
            UNIX if Values::within(value)?.skip(1).all(|rest| rest == b"NULL") => {
                return Some(Self::Other);
            }
            UNIX => return unix(member(value, "sun_path=").or_else(|| member(value, "path="))?),
            _ => return Some(Self::Other),
        };
        let port = match port.strip_prefix(b"htons(") {
            Some(number) => syntax::number(number)?.try_into().ok()?,
            None => u16::from_be_bytes(whole(port)?.try_into().ok()?),
        };
        Some(Self::Ip(SocketAddr::new(ip.to_canonical(), port)))
    }
}

fn whole(value: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    (syntax::string(value, &mut bytes)? == Extent::Whole).then_some(bytes)
}

/// The address's own bytes, or a call such as `inet_addr("...")` with its text.
fn ip(value: &[u8]) -> Option<IpAddr> {
    let quote = memchr::memchr(b'"', value)?;
    let bytes = whole(&value[quote..])?;
    match (quote, bytes.len()) {
        (0, 4) => Some(Ipv4Addr::from_octets(bytes.try_into().ok()?).into()),
        (0, _) => Some(Ipv6Addr::from_octets(bytes.try_into().ok()?).into()),
        _ => str::from_utf8(&bytes).ok()?.parse().ok(),
    }
}

fn unix(value: &[u8]) -> Option<Address> {
    match value.strip_prefix(b"@") {
        Some(name) => Some(Address::Abstract([b"@".to_vec(), whole(name)?].concat())),
        None => whole(value).map(Address::Path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_alike_in_every_style() {
        for text in [
            r#"{sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("10.0.0.1")}"#,
            r#"{sa_family=0x2, sin_port="\x00\x50", sin_addr="\x0a\x00\x00\x01"}"#,
            r#"{sa_family=0x2 /* AF_INET */, sin_port="\x00\x50" /* htons(80) */, sin_addr="\x0a\x00\x00\x01" /* inet_addr("10.0.0.1") */}"#,
            r#"{sa_family=AF_INET6, sin6_port=htons(80), sin6_flowinfo=htonl(0), inet_pton(AF_INET6, "::ffff:10.0.0.1", &sin6_addr), sin6_scope_id=0}"#,
        ] {
            let expected = Address::Ip("10.0.0.1:80".parse().unwrap());
            assert_eq!(Address::parse(text.as_bytes()), Some(expected), "{text}");
        }
        assert_eq!(Address::parse(b"0x7ffd1000"), None);
    }
}
