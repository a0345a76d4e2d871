//! The servers on this machine, from the kernel's tables.

use super::{DryRun, Identity, WRITE};
use fence_model::text::from_bytes;
use fence_policy::Bound;
use fence_sandbox::proc::{BoundSocket, unix_sockets};
use procfs::net::{self, TcpState, UdpState};
use procfs::{ProcError, ProcResult};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const UNLISTED: &str = "some servers are not listed";

/// The servers that a session could reach, and how many others there are. A table that cannot be
/// read goes in `gaps`.
pub fn survey(dry_run: &DryRun, user: &Identity, gaps: &mut Vec<String>) -> (Vec<String>, usize) {
    let mut servers = BTreeMap::new();
    for (protocol, address) in ip_servers(gaps) {
        let is_open = ways_to(address).any(|peer| !dry_run.connect(peer, None).stops);
        servers.insert(format!("{address} ({protocol})"), is_open);
    }
    let unix = unix_sockets().inspect_err(|error| gaps.push(format!("{UNLISTED}: {error:#}")));
    for BoundSocket { name, .. } in unix.into_iter().flatten().filter(|it| it.is_server) {
        let is_abstract = name.starts_with(b"@");
        let name = if is_abstract { name } else { dry_run.resolve(&name) };
        let is_open = !dry_run.connect_unix(&name).stops
            && (is_abstract || user.may(WRITE, Path::new(OsStr::from_bytes(&name))));
        servers.insert(format!("unix:{}", from_bytes(&name)), is_open);
    }
    let all = servers.len();
    servers.retain(|_, is_open| *is_open);
    let closed = all - servers.len();
    (servers.into_keys().collect(), closed)
}

/// Whether a session sees the host's file at this path, rather than its own temp folder.
pub fn is_visible(bound: &Bound, path: &Path) -> bool {
    !bound.private.iter().any(|folder| path.starts_with(folder))
        || bound.real_in_private().any(|real| path.starts_with(real))
}

/// The TCP sockets that listen and the UDP sockets that are not connected.
fn ip_servers(gaps: &mut Vec<String>) -> Vec<(&'static str, SocketAddr)> {
    let tcp = rows(net::tcp(), net::tcp6(), gaps).into_iter();
    let tcp = tcp.filter(|socket| socket.state == TcpState::Listen);
    let udp = rows(net::udp(), net::udp6(), gaps).into_iter();
    let udp = udp.filter(|socket| socket.state == UdpState::Close);
    let all = tcp.map(|socket| ("tcp", socket.local_address));
    let all = all.chain(udp.map(|socket| ("udp", socket.local_address)));
    all.map(|(protocol, at)| (protocol, SocketAddr::new(at.ip().to_canonical(), at.port())))
        .collect()
}

fn rows<T>(v4: ProcResult<Vec<T>>, v6: ProcResult<Vec<T>>, gaps: &mut Vec<String>) -> Vec<T> {
    // A kernel without IPv6 has no table for it.
    let v6 = if matches!(v6, Err(ProcError::NotFound(_))) { Ok(Vec::new()) } else { v6 };
    let mut rows = Vec::new();
    for table in [v4, v6] {
        match table {
            Ok(table) => rows.extend(table),
            Err(error) => gaps.push(format!("{UNLISTED}: {error}")),
        }
    }
    rows
}

/// A server on every address answers on loopback too.
fn ways_to(server: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let ips: Vec<IpAddr> = match server.ip() {
        ip if !ip.is_unspecified() => vec![ip],
        IpAddr::V4(_) => vec![Ipv4Addr::LOCALHOST.into()],
        IpAddr::V6(_) => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
    };
    ips.into_iter().map(move |ip| SocketAddr::new(ip, server.port()))
}
