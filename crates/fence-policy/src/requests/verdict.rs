//! The verdict on one request. The gateway, the daemon, `check` and `explain` all take it from here.

use super::{HttpRequest, spelling};
use crate::builtin::DEFAULT_HTTP;
use crate::judge::Judgement;
use crate::print::lift_key;
use crate::{Action, Bound, BoundRule, HttpPattern, escape, quoted};
use fence_model::{Entries, Mode, Outcome, Verdict};

const UNLISTED: &str =
    "The policy allows only certain requests to this host, and this is none of them.";
const CLOSED: &str = "The policy allows neither this host nor this request.";

/// `word` is a recorded change's, which then counts in place of the allow lists.
pub fn judge_request(bound: &Bound, request: &HttpRequest, word: Option<bool>) -> Judgement {
    let names_host = |rule: &BoundRule| match request.address() {
        Some(address) => rule.names_peer((address, request.port).into()),
        None => rule.names_host(&request.host, request.port),
    };
    let naming = Vec::from_iter(
        bound.denies.iter().filter(|it| it.names_request(request) || names_host(it)),
    );
    let is_open = bound.connect.iter().any(|it| request.is_to(it));
    let is_listed = !bound.listed_hosts.iter().any(|it| request.is_to(it))
        || bound.http.iter().any(|it| it.matches(request));
    let is_allowed = word.unwrap_or(is_open && is_listed);

    let mut hits = Vec::from_iter(naming.iter().map(|&it| (Some(it), it.stops(bound.mode))));
    if !is_allowed && naming.iter().all(|rule| rule.action == Action::Flag) {
        let is_for_all = |it: &&BoundRule| it.quiet_for.is_empty() && it.names_request(request);
        hits.push((bound.fallbacks.iter().find(is_for_all), bound.mode != Mode::Audit));
    }
    let action = |rule: Option<&BoundRule>| rule.map_or(Action::Block, |rule| rule.action);
    let Some(&(rule, _)) = hits.iter().min_by_key(|(rule, _)| action(*rule)) else {
        return Judgement::default();
    };
    let stops = hits.iter().any(|&(_, stops)| stops);
    let ends_session = |&(rule, stops): &(_, bool)| match action(rule) {
        Action::Kill => stops,
        action => action == Action::Block && bound.mode == Mode::Kill,
    };
    let mut judgement = Judgement {
        verdict: if action(rule) == Action::Quiet { Verdict::Quiet } else { Verdict::Violation },
        outcome: if stops { Outcome::Blocked } else { Outcome::Allowed },
        rule: Some(rule.map_or_else(|| DEFAULT_HTTP.into(), |rule| rule.id.clone())),
        reason: rule
            .map_or(Some(if is_open { UNLISTED } else { CLOSED }.into()), |it| it.reason.clone()),
        ends_session: hits.iter().any(ends_session),
        stops,
        ..Judgement::default()
    };
    if let Some(entry) = request_entry(request).filter(|_| !naming.iter().any(|it| names_host(it)))
    {
        let lifted = naming.iter().filter(|rule| &*rule.id != DEFAULT_HTTP);
        let mut keys = Vec::from_iter(lifted.map(|rule| lift_key(&rule.id)));
        let is_grantable = keys.is_empty();
        keys.extend((!is_allowed || is_grantable).then(|| "allow.http".into()));
        let lines = keys.iter().map(|key| format!("{key} = [{}]", quoted(&entry)));
        judgement.hint = Some(Vec::from_iter(lines).join("\n"));
        judgement.grantable =
            is_grantable.then(|| Entries { http: vec![entry], ..Entries::default() });
    }
    judgement
}

/// The entry for this request and no other, if there can be one.
pub fn request_entry(request: &HttpRequest) -> Option<String> {
    let HttpRequest { method, host, port, path, .. } = request;
    let port = if *port == 443 { String::new() } else { format!(":{port}") };
    let entry = format!("{method} {host}{port}{}", escape(&spelling::normal(path)));
    let is_exact = |it: &HttpPattern| it.methods == [&**method] && it.matches(request);
    HttpPattern::parse(&entry).ok()?.iter().any(is_exact).then_some(entry)
}
