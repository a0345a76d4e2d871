//! Records of HTTP requests, which a session's gateway makes.

use super::record::Record;
use super::translator::Translator;
use fence_model::{Event, Kind, Outcome, secrets};
use fence_policy::judge::HANDSHAKE;
use fence_policy::requests::{Fault, Report, judge_request};

impl Translator {
    /// `None` if the report cannot be read.
    pub(super) fn request(&mut self, record: &Record, event: &mut Event) -> Option<()> {
        let Report { request, fault, status, command, call } =
            Report::parse(str::from_utf8(record.parts[0]).ok()?)?;
        let bound = self.version.policy.bound();
        let mut judgement = judge_request(bound, &request, None);
        self.note_change_to(&request, &mut judgement);
        if let Some(fault) = fault {
            judgement = fault.judge(bound.mode, judgement);
        }
        let text = request.to_string();
        event.target = secrets::mask(&text).into_owned();
        if event.target != text {
            judgement.drop_hint();
        }
        (event.kind, event.op) = (Kind::Http, "request".into());
        if status == 0 && fault.is_some() && request.method == "CONNECT" {
            event.op = HANDSHAKE.into();
        }
        event.result = match (judgement.outcome, fault) {
            (Outcome::Allowed, _) => "ok",
            (_, Some(Fault::Distrusted | Fault::Certificate | Fault::Compressed)) => "EPROTO",
            (Outcome::Failed, _) => "ECONNREFUSED",
            _ => "EPERM",
        }
        .into();
        event.truncated = fault == Some(Fault::TooLarge);
        if event.exe.is_empty() {
            (event.command, event.call) =
                ((command != 0).then_some(command), (call != 0).then_some(call));
        }
        let details = event.details_mut();
        (details.host, details.status) =
            (Some(request.host), (status != 0).then_some(status.into()));
        self.apply(judgement, event);
        Some(())
    }
}
