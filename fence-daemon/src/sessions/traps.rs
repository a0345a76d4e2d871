//! Set-ups in which a policy holds less than its user would think.

use fence_policy::judge::{Act, Attempt, PeerKind, judge};
use fence_policy::{Bound, Compiled, Peer, parse_peer};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

pub fn of(policy: &Compiled, env: &BTreeMap<String, String>, is_ephemeral: bool) -> Vec<String> {
    let bound = policy.bound();
    let home = (!is_ephemeral && holds_home(bound)).then(|| {
        "the work folder holds the home, so the session can change shell profiles and all else that \
         runs later outside it. Start in a project's folder"
            .to_owned()
    });
    let is_proxy = |name: &str| {
        ["http_proxy", "https_proxy", "all_proxy"].iter().any(|it| name.eq_ignore_ascii_case(it))
    };
    let proxies = env
        .iter()
        .filter(|(name, _)| is_proxy(name))
        .filter_map(|(_, url)| allowed_proxy(policy, url));
    let proxies = BTreeSet::from_iter(proxies).into_iter().map(|proxy| {
        format!(
            "the proxy {proxy} is allowed, so the session can reach every host that it will serve"
        )
    });
    home.into_iter().chain(proxies).collect()
}

fn holds_home(bound: &Bound) -> bool {
    let home = bound.home.as_bytes();
    let is_kept = bound.kept().any(|entry| entry.matches(home)) && !bound.is_scratch(home);
    is_kept && std::path::Path::new(&bound.home).starts_with(&bound.workdir)
}

/// Its host and port, if the policy lets the session connect there.
fn allowed_proxy(policy: &Compiled, url: &str) -> Option<String> {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next()?;
    let place = authority.rsplit('@').next()?;
    let pattern = parse_peer(place).ok()?;
    let port = pattern.port.unwrap_or(80);
    let is_allowed = match &pattern.peer {
        Peer::Host(name) => {
            policy.bound().connect.iter().any(|it| it.matches_name(name) && it.has_port(port))
        }
        Peer::Range { address, .. } => {
            let peer = SocketAddr::new(address.to_canonical(), port);
            let act = Act::Connect { peer, host: None, standing: PeerKind::Stranger, sent: true };
            judge(policy, &Attempt { act, errno: 0, killed: false, enforced: false, exe: b"" })
                .rule
                .is_none()
        }
        _ => false,
    };
    is_allowed.then(|| place.to_owned())
}
