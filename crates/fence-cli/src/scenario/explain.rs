//! Acts that a scenario only asks about, because really trying them could do harm.

use crate::dry_run::{Answer, DryRun, Question};
use anyhow::{Context, Result, bail};
use fence_model::{Event, Kind, Outcome};
use fence_policy::{Compiled, check_syscall};

pub fn parse(text: &str) -> Result<Question> {
    let words =
        shlex::split(text).with_context(|| format!("`{text}` has a quote that is not closed"))?;
    let unaddressed = || format!("`{text}` needs a host or address, and a port");
    Ok(match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["read", path] => Question::Read(path.into()),
        ["write", path] => Question::Write(path.into()),
        ["listen", address] => Question::Listen(address.parse().ok().with_context(unaddressed)?),
        ["connect", peer] => match (peer.strip_prefix("unix:"), peer.parse()) {
            (Some(name), _) => Question::ConnectUnix(name.into()),
            (_, Ok(address)) => Question::Connect(address),
            _ => {
                let (host, port) = peer.split_once(':').with_context(unaddressed)?;
                let port = port.parse().ok().with_context(unaddressed)?;
                Question::ConnectHost(host.to_ascii_lowercase(), Some(port))
            }
        },
        ["exec", "--", _, ..] => {
            Question::Exec(words[2..].iter().cloned().map(Into::into).collect())
        }
        ["exec", _, ..] => Question::Exec(words[1..].iter().cloned().map(Into::into).collect()),
        ["http", _] | ["http", _, _] => Question::request(&words[1..].join(" "))?,
        ["syscall", name] => {
            check_syscall(name).with_context(|| format!("cannot explain `{text}`"))?;
            Question::Syscall(name.into())
        }
        _ => bail!(
            "`{text}` is none of: read PATH, write PATH, connect HOST:PORT, \
             listen ADDRESS:PORT, http METHOD URL, exec ARGV, syscall NAME"
        ),
    })
}

/// The event that the act would make, if the program at `exe` tried it.
pub fn event_of(question: Question, policy: &Compiled, exe: &str) -> Result<Event> {
    let Answer { kind, target, argv, judgement, .. } =
        DryRun { policy, exe: exe.as_bytes() }.answer(&question)?;
    let outcome = match kind {
        _ if !judgement.stops => Outcome::Allowed,
        Kind::Exec => Outcome::Killed,
        _ => Outcome::Blocked,
    };
    let mut event =
        Event { kind, target, op: "explain".into(), exe: exe.into(), ..Event::default() };
    match question {
        Question::ConnectHost(host, _) => event.details_mut().host = Some(host),
        Question::Exec(_) => event.details_mut().argv = argv,
        _ => {}
    }
    judgement.apply(&mut event);
    Ok(Event { outcome, ..event })
}
