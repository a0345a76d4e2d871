//! Placeholders, and the headers in which the real secrets take their place.

use super::scrub::{Scrubber, Swap};
use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use fence_policy::requests::{BoundSecret, Fault, HttpRequest, USUAL_HEADERS};
use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

const SECRET_BYTES: std::ops::RangeInclusive<usize> = 8..=8192;
/// Programs tell the kinds of key apart by these, which are no secret.
const PREFIXES: &str = "sk-ant-api03- sk-ant-oat01- sk-ant- sk-or-v1- sk-proj- sk- github_pat_ ghp_ gho_ ghs_ \
    ghu_ glpat- AIza npm_ pypi- hf_ xoxb-";
/// Besides [`USUAL_HEADERS`].
const OTHER_HEADERS: [&str; 3] = ["job-token", "x-auth-token", "x-access-token"];
const KEYS_IN_QUERIES: [&str; 6] =
    ["key", "api_key", "apikey", "api-key", "access_token", "private_token"];
/// A run of letters and digits that is this long may be a key.
const KEY_BYTES: usize = 20;
const MAX_COOKIES: usize = 4096;
const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A variable's real value, and what the session has in its place.
pub struct Hidden {
    pub env: String,
    pub value: String,
    pub placeholder: String,
}

/// It has the value's length, and nothing else of it but a well-known prefix. The rest comes from the
/// variable's name, so that an agent which asks its user to approve each new key asks only once.
pub fn placeholder_for(name: &str, value: &str) -> Result<String> {
    const LETTERS: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    ensure!(SECRET_BYTES.contains(&value.len()), "a secret has 8 to 8,192 bytes");
    ensure!(
        value.bytes().all(|it| it == b' ' || it.is_ascii_graphic()),
        "it has a line break, or another character that no header can hold"
    );
    let prefix = PREFIXES.split(' ').find(|it| value.starts_with(it)).unwrap_or_default();
    let starts = [format!("{prefix}fence_placeholder_"), format!("{prefix}fence_"), "fence".into()];
    let mut text = starts.into_iter().find(|it| it.len() + 8 <= value.len()).unwrap_or_default();
    let mix = |state: u64, byte| (state ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut state = name.bytes().fold(1, mix);
    while text.len() < value.len() {
        state = mix(state, text.len() as u8);
        text.push(LETTERS[(state >> 59) as usize].into());
    }
    Ok(text)
}

pub struct Credentials {
    bindings: Vec<(BoundSecret, Arc<Hidden>)>,
    /// For every secret, in each of the forms in which servers echo one.
    swaps: Vec<Arc<Swap>>,
    /// Hashes of those that the servers have set.
    cookies: Mutex<VecDeque<u64>>,
    hasher: RandomState,
}

/// As it is, in JSON, in HTML, in a URL or a form, and in Base64 at each of its three offsets.
fn forms(text: &str) -> Vec<String> {
    let in_json = text.replace('\\', "\\\\").replace('"', "\\\"");
    let in_base64 = (0..3).map(|lead| {
        let whole = &text.as_bytes()[lead..];
        BASE64_STANDARD_NO_PAD.encode(&whole[..whole.len() / 3 * 3])
    });
    let in_url = utf8_percent_encode(text, ESCAPED_IN_URLS).to_string();
    let but_for = |plain: &str| {
        let unescape =
            |text: String, it: char| text.replace(&format!("%{:02X}", it as u8), &it.to_string());
        plain.chars().fold(in_url.clone(), unescape)
    };
    let in_form = but_for("*").replace('~', "%7E").replace("%20", "+");
    let in_html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let in_urls =
        [but_for(""), but_for("/"), but_for("!'()*"), in_url.replace("%20", "+"), in_form];
    let others = [text.into(), in_json.replace('/', "\\/"), in_json, in_html];
    others.into_iter().chain(in_urls).chain(in_base64).collect()
}

/// The long stretches between a secret's punctuation, which servers escape in too many ways to list.
fn plain_runs(secret: &Hidden) -> impl Iterator<Item = (String, String)> {
    const RUN_BYTES: usize = 12;
    let runs = secret.value.split(|it: char| !it.is_ascii_alphanumeric() && !"-_".contains(it));
    runs.filter(|run| run.len() >= RUN_BYTES).map(|run| (run.into(), String::new()))
}

impl Credentials {
    pub fn new(bound: &[BoundSecret], secrets: Vec<Hidden>) -> Self {
        let secrets = Vec::from_iter(secrets.into_iter().map(Arc::new));
        let pair = |it: &BoundSecret| {
            Some((it.clone(), secrets.iter().find(|own| own.env == it.env)?.clone()))
        };
        let mut pairs = Vec::from_iter(
            secrets.iter().flat_map(|it| forms(&it.value).into_iter().zip(forms(&it.placeholder))),
        );
        pairs.extend(secrets.iter().flat_map(|it| plain_runs(it)));
        // It is stable, so a whole secret keeps its placeholder.
        pairs.sort_by(|a, b| (b.0.len(), &a.0).cmp(&(a.0.len(), &b.0)));
        pairs.dedup_by(|a, b| a.0 == b.0);
        Self {
            bindings: bound.iter().filter_map(pair).collect(),
            swaps: pairs
                .iter()
                .map(|(real, stand_in)| Swap::new(real.as_bytes(), stand_in.as_bytes()))
                .collect(),
            cookies: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    fn bound_to(&self, request: &HttpRequest) -> Vec<&(BoundSecret, Arc<Hidden>)> {
        self.bindings
            .iter()
            .filter(|(it, _)| it.hosts.iter().any(|host| request.is_to(host)))
            .collect()
    }

    /// Puts the real secrets in. For a host that has one, it gives what the answer must go through.
    pub fn present(
        &self,
        request: &HttpRequest,
        head: &mut Parts,
    ) -> (Option<Scrubber>, Option<Fault>) {
        let bound = self.bound_to(request);
        if bound.is_empty() {
            return (None, None);
        }
        let (mut swaps, mut is_foreign) = (Vec::new(), self.has_other_key(request, head));
        for (name, value) in head.headers.iter_mut() {
            let name = name.as_str();
            let own = Vec::from_iter(
                bound.iter().filter(|(it, _)| it.headers.iter().any(|it| it == name)),
            );
            if own.is_empty() && !USUAL_HEADERS.contains(&name) && !OTHER_HEADERS.contains(&name) {
                continue;
            }
            let given = Given::of(value);
            is_foreign |= self.is_foreign(&given.text);
            let swap = |text: String, (_, it): &&&(_, Arc<Hidden>)| {
                text.replace(&it.placeholder, &it.value)
            };
            let real = own.iter().fold(given.text.clone(), swap);
            if real == given.text {
                continue;
            } else if !request.is_tls {
                return (None, Some(Fault::Unencrypted));
            }
            let [real, stand_in] = [real, given.text.clone()].map(|text| given.encoded(text));
            if let Ok(new) = HeaderValue::try_from(format!("{}{real}", given.scheme)) {
                swaps.extend(
                    (!given.scheme.is_empty())
                        .then(|| Swap::new(real.as_bytes(), stand_in.as_bytes())),
                );
                *value = new;
                value.set_sensitive(true);
            }
        }
        swaps.extend(self.swaps.iter().cloned());
        let is_refused = is_foreign && !bound.iter().any(|(it, _)| it.allow_others);
        (Some(Scrubber::new(swaps)), is_refused.then_some(Fault::Foreign))
    }

    /// Whether a credential is anything but a placeholder with a scheme or a user's name.
    fn is_foreign(&self, text: &str) -> bool {
        let without = |text: String, (_, it): &(_, Arc<Hidden>)| text.replace(&it.placeholder, " ");
        let rest = self.bindings.iter().fold(text.to_owned(), without);
        if rest == text {
            return !["", "bearer", "basic", "token", ":"]
                .contains(&&*text.trim().to_ascii_lowercase());
        }
        let is_key = |word: &str| {
            word.len() >= KEY_BYTES
                && word.contains(|it: char| it.is_ascii_digit())
                && !word.contains('@')
        };
        rest.split([' ', ':', ',', ';', '"']).any(is_key)
    }

    /// In its query, or as a cookie that the host has not set in this session.
    fn has_other_key(&self, request: &HttpRequest, head: &Parts) -> bool {
        let plain = |text| percent_decode_str(text).decode_utf8_lossy();
        let mut parameters = head
            .uri
            .query()
            .unwrap_or_default()
            .split(['&', ';'])
            .filter_map(|it| it.split_once('='));
        let is_key = |(name, value)| {
            KEYS_IN_QUERIES.contains(&&*plain(name).to_ascii_lowercase())
                && self.is_foreign(&plain(value))
                && (name != "key" || (value.len() >= KEY_BYTES && value.contains(char::is_numeric)))
        };
        let known = self.cookies.lock();
        let cookies = head
            .headers
            .get_all(header::COOKIE)
            .iter()
            .flat_map(|it| it.as_bytes().split(|&it| it == b';'));
        let mut cookies = cookies.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty());
        let is_own = |cookie| {
            known.contains(&self.hasher.hash_one(cookie)) || {
                let takes_it =
                    |(it, _): &&(BoundSecret, _)| it.headers.iter().any(|it| it == "cookie");
                self.bound_to(request).iter().any(takes_it)
                    && !self.is_foreign(&String::from_utf8_lossy(cookie))
            }
        };
        parameters.any(is_key) || !cookies.all(is_own)
    }

    pub fn note_cookies(&self, request: &HttpRequest, headers: &HeaderMap) {
        let set = headers
            .get_all(header::SET_COOKIE)
            .iter()
            .filter(|_| !self.bound_to(request).is_empty());
        for cookie in set.filter_map(|it| it.as_bytes().split(|&it| it == b';').next()) {
            let (mut known, hash) =
                (self.cookies.lock(), self.hasher.hash_one(cookie.trim_ascii()));
            if !known.contains(&hash) {
                known.truncate(MAX_COOKIES - 1);
                known.push_front(hash);
            }
        }
    }
}

/// A header's value, with Basic's Base64 undone.
struct Given {
    /// Empty unless it is Basic.
    scheme: &'static str,
    text: String,
}

impl Given {
    fn of(value: &HeaderValue) -> Self {
        let text = String::from_utf8_lossy(value.as_bytes());
        let basic = text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let decoded = basic.and_then(|(_, it)| {
            BASE64_STANDARD_NO_PAD.decode(it.trim().trim_end_matches('=')).ok()
        });
        match decoded.and_then(|it| String::from_utf8(it).ok()) {
            Some(text) => Self { scheme: "Basic ", text },
            None => Self { scheme: "", text: text.into() },
        }
    }

    fn encoded(&self, text: String) -> String {
        if self.scheme.is_empty() { text } else { BASE64_STANDARD.encode(text) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_usual_escapes_are_among_a_secrets_forms() {
        let forms = super::forms("a~*!+/ =&<");
        for escaped in [
            "a%7E*%21%2B%2F+%3D%26%3C",
            "a~*!%2B%2F%20%3D%26%3C",
            "a~%2A%21%2B/%20%3D%26%3C",
            "a~*!+/ =&amp;&lt;",
        ] {
            assert!(forms.iter().any(|it| it == escaped), "{escaped} is not in {forms:?}");
        }
    }
}
