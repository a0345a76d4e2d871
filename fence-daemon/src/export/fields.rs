//! An event as a log record, under OpenTelemetry's attribute names where it has one.

use super::context::{Described, cut};
use fence_model::text::printable;
use fence_model::{Event, Kind};
use std::net::SocketAddr;

pub const LABEL_PREFIX: &str = "fence.label.";
/// The labels that come from a container's cgroup or engine.
const WELL_KNOWN_LABELS: [(&str, &str); 4] = [
    ("container_id", "container.id"),
    ("container_name", "container.name"),
    ("container_image", "container.image.name"),
    ("pod_id", "k8s.pod.uid"),
];

pub enum Value {
    Text(String),
    Number(i64),
}

/// Unique among all machines' events. Its length counts towards a NATS message's size.
pub fn message_id(event: &Event) -> String {
    // Cloned machines share a name and a numbering, but not their sessions' ids. The time keeps
    // apart two events that a power cut gave one number.
    format!("{}-{}-{}", fence_nats::token(&event.session), event.seq, event.time.0)
}

pub fn name(event: &Event) -> String {
    match event.kind {
        _ if event.is_violation() => "fence.violation".into(),
        Kind::Lost => "fence.lost".into(),
        kind => format!("fence.{kind}.{}", event.op),
    }
}

/// One line.
pub fn message(Described { event, command, .. }: &Described) -> String {
    let line = match (event.kind, event.details().conclusion) {
        _ if event.is_violation() => return cut(&event.refusal()).into(),
        (Kind::Lost, _) => {
            format!("lost {} at {}", fence_model::text::counted(event.count, "event"), event.op)
        }
        (Kind::Command, _) if event.op == "end" => {
            let status =
                event.details().status.map(|it| format!(", status {it}")).unwrap_or_default();
            format!("command end{status}: {}", command.as_deref().unwrap_or_default())
        }
        (kind, Some(conclusion)) => format!("{kind} {}: {}, {conclusion}", event.op, event.target),
        (kind, None) => format!("{kind} {}: {}", event.op, event.target),
    };
    cut(&printable(&line)).into()
}

pub fn attributes(Described { event, session, command }: &Described) -> Vec<(String, Value)> {
    let (details, (id, name)) = (event.details(), (message_id(event), name(event)));
    let (is_act, is_file) =
        (event.is_violation(), matches!(event.kind, Kind::Read | Kind::Write | Kind::Exec));
    let peer = event.target.parse::<SocketAddr>().ok().filter(|_| event.kind == Kind::Connect);
    let (address, argv) = (
        peer.map(|it| it.ip().to_string()),
        details.argv.as_deref().map(fence_model::text::command_line),
    );
    let request = event.target.split_once(' ').filter(|_| event.kind == Kind::Http);
    let texts = [
        ("log.record.uid", Some(&*id)),
        ("event.name", Some(&name)),
        ("session.id", Some(&event.session)),
        ("fence.session.name", session.name.as_deref()),
        ("fence.policy", session.policy.as_deref()),
        ("security_rule.ruleset.name", session.policy.as_deref().filter(|_| is_act)),
        ("security_rule.name", event.rule.as_deref()),
        ("process.command_line", command.as_deref()),
        ("process.executable.path", Some(&*event.exe)),
        ("process.working_directory", details.cwd.as_deref()),
        ("user.name", details.user.as_deref()),
        ("file.path", is_file.then_some(&event.target)),
        (
            "server.address",
            details
                .host
                .as_deref()
                .or(address.as_deref())
                .filter(|_| peer.is_some() || request.is_some()),
        ),
        ("http.request.method", request.map(|it| it.0)),
        ("url.full", request.map(|it| it.1)),
        ("dns.question.name", (event.kind == Kind::Dns).then_some(&event.target)),
        ("error.type", Some(&*event.result).filter(|&it| it != "ok")),
        ("fence.kind", Some(event.kind.as_str())),
        ("fence.op", Some(&event.op)),
        ("fence.target", Some(&event.target)),
        ("fence.from", details.from.as_deref()),
        ("fence.argv", argv.as_deref()),
        ("fence.verdict", is_act.then_some(event.verdict.as_str())),
        ("fence.outcome", is_act.then_some(event.outcome.as_str())),
        ("fence.reason", details.reason.as_deref()),
        ("fence.mode", details.mode.map(|it| it.as_str())),
        ("fence.conclusion", details.conclusion.map(|it| it.as_str())),
    ];
    let numbers = [
        ("process.pid", (event.pid != 0).then_some(event.pid.into())),
        ("process.parent_pid", (event.ppid != 0).then_some(event.ppid.into())),
        (
            if event.kind == Kind::Http {
                "http.response.status_code"
            } else {
                "process.exit.code"
            },
            details.status.map(i64::from),
        ),
        ("server.port", peer.map(|it| it.port().into())),
        ("fence.seq", Some(event.seq as i64)),
        ("fence.truncated", event.truncated.then_some(1)),
        ("fence.count", Some(event.count as i64)),
        ("fence.command.number", event.command.map(i64::from)),
        ("fence.call", event.call.map(i64::from)),
        ("fence.violations", details.counts.map(|it| it.violations as i64)),
        ("fence.lost", details.counts.map(|it| it.lost as i64)),
        ("fence.unresolved", details.counts.map(|it| it.unresolved as i64)),
    ];
    let labels = event.labels.iter().flat_map(|labels| labels.iter());
    let known = WELL_KNOWN_LABELS.map(|(key, name)| {
        (name, event.labels.as_ref().and_then(|it| it.get(key)).map(|it| &**it))
    });
    let text = |(key, value): (&str, Option<&str>)| {
        Some((key.into(), Value::Text(cut(value.filter(|it| !it.is_empty())?).into())))
    };
    (texts.into_iter().chain(known).filter_map(text))
        .chain(
            numbers
                .into_iter()
                .filter_map(|(key, value)| Some((key.into(), Value::Number(value?)))),
        )
        .chain(
            labels.map(|(key, value)| (format!("{LABEL_PREFIX}{key}"), Value::Text(value.clone()))),
        )
        .collect()
}
