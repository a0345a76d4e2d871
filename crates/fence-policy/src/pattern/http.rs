//! Entries of `http`: methods, a host and a path.

use super::{Glob, Peer, PeerPattern, WrittenPeer};
use crate::requests::{HttpRequest, spelling};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::fmt;

/// With WebDAV's, and a cache's. A misspelt one would turn a deny rule off.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PROPFIND PROPPATCH MKCOL \
                       COPY MOVE LOCK UNLOCK REPORT SEARCH MERGE LINK UNLINK PURGE";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HttpPattern {
    /// In capitals. With none, any.
    pub methods: Vec<String>,
    pub host: PeerPattern,
    pub path: Glob,
    /// The same, to match a path in its [loosest spelling](spelling::loose).
    loose_path: Glob,
}

/// The hosts of an `http` entry or a secret: two for `localhost`, and else one.
pub fn gated_hosts(text: &str, usual_port: u16) -> Result<Vec<PeerPattern>> {
    const ONE_HOST: &str = "name a host, `*.` and a domain, or one address";
    ensure!(!text.contains('/'), "{ONE_HOST}, with no path or range");
    let WrittenPeer::Network(hosts) = WrittenPeer::parse(text)? else { bail!(ONE_HOST) };
    let is_one =
        |it: &PeerPattern| it.is_name() || matches!(it.peer, Peer::Range { bits: 128, .. });
    ensure!(hosts.iter().all(is_one), ONE_HOST);
    ensure!(!text.ends_with(":*"), "give one port; without one, it is {usual_port}");
    Ok(hosts
        .into_iter()
        .map(|it| PeerPattern { port: it.port.or(Some(usual_port)), ..it })
        .collect())
}

impl HttpPattern {
    /// As in `GET|HEAD api.example.com:8443/repos/**`.
    pub fn parse(text: &str) -> Result<Vec<Self>> {
        let (methods, place) = match Vec::from_iter(text.split_whitespace())[..] {
            [place] => ("*", place),
            [methods, place] => (methods, place),
            _ => bail!(
                "write methods, a space, and a host with its path: `GET|HEAD example.com/a/**`"
            ),
        };
        let methods = Vec::from_iter(methods.split('|').filter(|_| methods != "*"));
        let methods = Vec::from_iter(methods.iter().map(|it| it.to_ascii_uppercase()));
        let is_method = |word: &str| METHODS.split(' ').any(|it| it == word);
        if let Some(other) = methods.iter().find(|it| !is_method(it)) {
            bail!("`{other}` is no method of HTTP; they are written as `GET`, `GET|HEAD` or `*`");
        }
        let (usual_port, place) = match place.split_once("://") {
            Some(("http", rest)) => (80, rest),
            Some(("https", rest)) => (443, rest),
            Some((scheme, _)) if !scheme.contains('/') => bail!("`{scheme}` is not http or https"),
            _ => (443, place),
        };
        let (host, path) = place.find('/').map_or((place, "/**"), |at| place.split_at(at));
        ensure!(!host.split('|').all(is_method), "give a host after the method");
        ensure!(
            !path.contains(['?', '#']),
            "a rule sees no query, so leave out the `?` and what follows"
        );
        // An escaped character must not become a wildcard.
        let plain = path.replace("\\*", "%2A").replace("\\[", "%5B").replace("\\{", "%7B");
        spelling::ambiguity(&plain).map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
        let mut loose = Vec::new();
        for piece in plain.split_inclusive(['*', '[', ']']) {
            let (literal, wildcard) = piece.split_at(piece.trim_end_matches(['*', '[', ']']).len());
            loose.extend([super::escape(&spelling::decoded(literal)), wildcard.to_owned()]);
        }
        let loose_path = Glob::path(&spelling::tidied(&loose.concat()))?;
        let path = Glob::path(&spelling::normal(path))?;
        let pattern = |host| Self {
            methods: methods.clone(),
            host,
            path: path.clone(),
            loose_path: loose_path.clone(),
        };
        Ok(gated_hosts(host, usual_port)?.into_iter().map(pattern).collect())
    }

    /// For an allow entry or an exception: whether every server would take the request so.
    pub fn matches(&self, request: &HttpRequest) -> bool {
        request.is_to(&self.host)
            && (self.methods.is_empty() || self.methods.contains(&request.method))
            && has_path(&self.path, &spelling::normal(&request.path))
    }

    /// For a deny rule: whether some server might.
    pub fn may_match(&self, request: &HttpRequest) -> bool {
        let is_method = |method: &String| method.eq_ignore_ascii_case(&request.method);
        request.is_to(&self.host)
            && (self.methods.is_empty() || self.methods.iter().any(is_method))
            && (has_path(&self.path, &spelling::normal(&request.path))
                || has_path(&self.loose_path, &spelling::loose(&request.path)))
    }
}

/// `/a/**` covers `/a` too.
fn has_path(glob: &Glob, path: &str) -> bool {
    glob.matches(path.as_bytes())
        || (glob.as_str().ends_with("/**") && glob.matches(format!("{path}/").as_bytes()))
}

impl fmt::Display for HttpPattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let methods = if self.methods.is_empty() { "*".into() } else { self.methods.join("|") };
        write!(out, "{methods} {}{}", self.host, self.path.as_str())
    }
}
