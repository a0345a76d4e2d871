//! How the host resolves names: its `resolv.conf` and its `hosts`.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

const DNS_PORT: u16 = 53;

#[derive(Debug, Default, PartialEq)]
pub struct System {
    pub servers: Vec<SocketAddr>,
    pub suffixes: Vec<String>,
    /// In lower case, as are all names here.
    pub hosts: Vec<(String, IpAddr)>,
    pub own_name: String,
}

impl System {
    pub fn read(server: Option<SocketAddr>) -> io::Result<Self> {
        let resolv_conf = if server.is_some() { String::new() } else { read("/etc/resolv.conf")? };
        Ok(Self::new(&resolv_conf, &read("/etc/hosts")?, server))
    }

    /// The suffixes belong to the file's own servers, so they go when those are overridden.
    pub fn new(resolv_conf: &str, hosts: &str, server: Option<SocketAddr>) -> Self {
        let mut system = match server {
            Some(server) => Self { servers: vec![server], ..Self::default() },
            None => Self::from_resolv_conf(&resolv_conf.to_ascii_lowercase()),
        };
        system.hosts = parse_hosts(&hosts.to_ascii_lowercase());
        system.own_name = rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase();
        system
    }

    fn from_resolv_conf(text: &str) -> Self {
        let mut system = Self::default();
        for mut words in lines(text) {
            match words.next() {
                Some("nameserver") => system.servers.extend(words.next().and_then(server)),
                Some("search" | "domain") => {
                    let suffixes = words.map(|suffix| suffix.trim_matches('.').to_owned());
                    system.suffixes = suffixes.filter(|suffix| !suffix.is_empty()).collect();
                }
                _ => {}
            }
        }
        if system.servers.is_empty() {
            system.servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        system
    }

    pub fn listed(&self, name: &str) -> Vec<IpAddr> {
        self.hosts.iter().filter(|(host, _)| host == name).map(|&(_, address)| address).collect()
    }
}

/// A missing file is an empty one, as for the C library.
fn read(path: &str) -> io::Result<String> {
    match std::fs::read(path) {
        Ok(text) => Ok(String::from_utf8_lossy(&text).into()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {path}: {error}"))),
    }
}

fn lines(text: &str) -> impl Iterator<Item = std::str::SplitWhitespace<'_>> {
    text.lines().map(|line| line.split(['#', ';']).next().unwrap_or("").split_whitespace())
}

fn server(text: &str) -> Option<SocketAddr> {
    let Some((address, interface)) = text.split_once('%') else {
        return Some(SocketAddr::new(text.parse().ok()?, DNS_PORT));
    };
    let index = || {
        let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
        rustix::net::netdevice::name_to_index(socket, interface).ok()
    };
    let scope = interface.parse().ok().or_else(index)?;
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, scope).into())
}

fn parse_hosts(text: &str) -> Vec<(String, IpAddr)> {
    let mut hosts = Vec::new();
    for mut words in lines(text) {
        if let Some(Ok(address)) = words.next().map(str::parse) {
            hosts.extend(words.map(|name| (name.trim_end_matches('.').to_owned(), address)));
        }
    }
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_gives_every_server_and_the_last_search_list() {
        let system = System::from_resolv_conf(
            "# made up\nnameserver 192.0.2.1 # first\nnameserver fe80::1%3\nnameserver what\n\
             domain old.test\nsearch a.test. b.test .\r\n",
        );
        let servers = ["192.0.2.1:53", "[fe80::1%3]:53"].map(|text| text.parse().unwrap());
        assert_eq!(system.servers, servers);
        assert_eq!(system.suffixes, ["a.test", "b.test"]);
        assert_eq!(System::from_resolv_conf("").servers, ["127.0.0.1:53".parse().unwrap()]);
    }

    #[test]
    fn hosts_gives_every_address_of_a_name_or_alias() {
        let hosts = parse_hosts("192.0.2.1 db.test db # x\n::1\tdb\n#192.0.2.9 db\nnonsense db\n");
        let system = System { hosts, ..System::default() };
        assert_eq!(system.listed("db"), ["192.0.2.1", "::1"].map(|a| a.parse::<IpAddr>().unwrap()));
        assert!(system.listed("x").is_empty());
    }
}
