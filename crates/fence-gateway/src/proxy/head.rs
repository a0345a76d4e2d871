//! Reading a request's head, and what of a head belongs to one hop alone.

use fence_policy::requests::{Fault, split_authority};
use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;

/// Some servers obey these in place of what the rules have seen.
const OVERRIDES: [&str; 7] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
];
const OF_ONE_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
    "expect",
];

/// The host and port that it names, if it names one and only one.
pub fn authority(head: &Parts, is_tls: bool, own_port: u16) -> Option<(String, u16)> {
    let in_headers = head.headers.get_all(header::HOST).iter().map(|it| it.to_str().ok());
    let named = head.uri.authority().map(|it| Some(it.as_str())).into_iter().chain(in_headers);
    let split = |text: Option<&str>| {
        // Many programs leave the port out of this header, whatever it is.
        let has_port = text?.rsplit_once(':').is_some_and(|(_, port)| !port.contains(']'));
        split_authority(text?, is_tls)
            .map(|(host, port)| (host, if has_port { port } else { own_port }))
    };
    let all = Vec::from_iter(named.map(split));
    let is_one =
        all.iter().all(|it| *it == all[0]) && head.headers.get_all(header::HOST).iter().count() < 2;
    all.into_iter().next().filter(|_| is_one)?
}

pub fn fault(headers: &HeaderMap) -> Option<Fault> {
    if super::connection::is_too_large(headers) {
        Some(Fault::TooLarge)
    } else if has_other_coding(headers) {
        Some(Fault::Framing)
    } else {
        OVERRIDES.iter().any(|&name| headers.contains_key(name)).then_some(Fault::Method)
    }
}

fn words(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lists = headers.get_all(name).into_iter();
    lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

fn has_other_coding(headers: &HeaderMap) -> bool {
    let mut codings = words(headers, header::TRANSFER_ENCODING);
    codings.next().is_some_and(|it| !it.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

pub fn is_compressed(headers: &HeaderMap) -> bool {
    let is_plain = |coding: &[u8]| coding.is_empty() || coding.eq_ignore_ascii_case(b"identity");
    has_other_coding(headers) || !words(headers, header::CONTENT_ENCODING).all(is_plain)
}

pub fn asks_for_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// With `upgrades`, it still asks for a WebSocket, or agrees to one.
pub fn end_hop(headers: &mut HeaderMap, upgrades: bool) {
    let named = words(headers, header::CONNECTION).filter_map(|it| HeaderName::from_bytes(it).ok());
    for name in Vec::from_iter(named.chain(OF_ONE_HOP.map(HeaderName::from_static))) {
        headers.remove(name);
    }
    if upgrades {
        headers.insert(header::CONNECTION, header::HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, header::HeaderValue::from_static("websocket"));
    }
}

/// HTTP/2 sends each cookie apart, which HTTP/1 does not allow.
pub fn join_cookies(headers: &mut HeaderMap) {
    let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(|it| it.as_bytes()));
    if let (2.., Ok(joined)) = (cookies.len(), cookies.join(&b"; "[..]).try_into()) {
        headers.insert(header::COOKIE, joined);
    }
}
