//! What `check` prints, in each format. Only JUnit waits for the end, and keeps a bounded sample.

use crate::formats::Format;
use crate::formats::junit::{self, Case, Problem, Suite};
use crate::formats::sarif::{Finding, Sarif};
use crate::offline::{Before, Judged, Summary};
use fence_model::text::{counted, printable};
use fence_model::{Conclusion, Event};
use fence_policy::host::LoadedPolicy;
use fence_policy::{Action, builtin};
use std::collections::BTreeMap;
use std::io::{self, Write};

const MAX_LISTED_PER_RULE: usize = 100;

pub enum Findings {
    Text,
    Json,
    /// Each rule is a test case, with its number of violations and the first of them.
    Junit {
        policy: String,
        rules: BTreeMap<String, (u64, Vec<String>)>,
    },
    Sarif(Sarif),
}

#[derive(serde::Serialize)]
struct Rejudged<'a> {
    #[serde(flatten)]
    event: &'a Event,
    was: &'a Before,
}

impl Findings {
    pub fn new(format: Format, loaded: &LoadedPolicy) -> Self {
        match format {
            Format::Text => Self::Text,
            Format::Json => Self::Json,
            Format::Sarif => Self::Sarif(Sarif::default()),
            Format::Junit => {
                let denies =
                    loaded.policy.denies.iter().filter(|rule| rule.action != Action::Quiet);
                let ids = denies.map(|rule| &*rule.id).chain(builtin::DEFAULT_RULES);
                let rules = ids.map(|id| (id.to_owned(), Default::default())).collect();
                Self::Junit { policy: loaded.name.clone(), rules }
            }
        }
    }

    pub fn add(&mut self, out: &mut impl Write, mut judged: Judged) -> io::Result<()> {
        // One violation settles it, so there is no need to wait for the end.
        if judged.event.is_violation() {
            judged.event.details_mut().conclusion = Some(Conclusion::Violated);
        }
        let (judged, event) = (&judged, &judged.event);
        let rule = event.rule.as_deref().unwrap_or("-");
        match self {
            Self::Text => writeln!(out, "{}", placed(judged)),
            Self::Json => {
                match judged.before.as_ref().filter(|was| has_changed(event, was)) {
                    Some(was) => serde_json::to_writer(&mut *out, &Rejudged { event, was })?,
                    None => serde_json::to_writer(&mut *out, event)?,
                }
                writeln!(out)
            }
            Self::Junit { rules, .. } if event.is_violation() => {
                let (count, listed) = rules.entry(rule.to_owned()).or_default();
                *count = count.saturating_add(event.count);
                listed.extend((listed.len() < MAX_LISTED_PER_RULE).then(|| placed(judged)));
                Ok(())
            }
            Self::Sarif(sarif) if event.is_violation() => {
                sarif.add(out, &finding(event, rule, &describe(judged)))
            }
            Self::Junit { .. } | Self::Sarif(_) => Ok(()),
        }
    }

    pub fn finish(self, out: &mut impl Write, summary: &Summary) -> io::Result<()> {
        let (gaps, conclusion) = (&summary.gaps, summary.conclusion());
        match self {
            Self::Text => Ok(()),
            Self::Json => gaps.events().try_for_each(|mut event| {
                event.details_mut().conclusion = Some(conclusion);
                serde_json::to_writer(&mut *out, &event)?;
                writeln!(out)
            }),
            Self::Sarif(mut sarif) => {
                for (event, message) in gaps.events().zip(gaps.lines()) {
                    sarif.add(
                        out,
                        &finding(&event, &format!("inconclusive/{}", event.op), &message),
                    )?;
                }
                sarif.concluded(conclusion).finish(out)
            }
            Self::Junit { policy, rules } => {
                let case = |name, problem| Case { name, problem, seconds: 0.0 };
                let of_rule = |(id, (count, lines))| {
                    let message = counted(count, "violation");
                    case(id, (count > 0).then_some(Problem { is_error: false, message, lines }))
                };
                let mut cases: Vec<_> = rules.into_iter().map(of_rule).collect();
                let message = "inconclusive: a violation may have been missed".to_owned();
                let problem = Problem { is_error: true, message, lines: gaps.lines().collect() };
                cases.push(case(
                    "the whole log was judged".into(),
                    (!gaps.is_empty()).then_some(problem),
                ));
                let suite = Suite { name: policy, cases };
                junit::write_concluded(out, "fencectl check", &[suite], &[conclusion])
            }
        }
    }
}

fn has_changed(event: &Event, was: &Before) -> bool {
    (event.verdict, &event.rule) != (was.verdict, &was.rule)
}

fn finding<'a>(event: &'a Event, rule: &'a str, message: &'a str) -> Finding<'a> {
    let details = event.details();
    Finding {
        rule,
        about: details.reason.as_deref().unwrap_or(rule),
        is_warning: !event.is_violation(),
        message,
        file: details.file.as_deref(),
        line: details.line,
    }
}

fn placed(judged: &Judged) -> String {
    let details = judged.event.details();
    match details.file.as_deref().zip(details.line) {
        Some((file, line)) => format!("{}:{line}: {}", printable(file), describe(judged)),
        None => describe(judged),
    }
}

fn describe(Judged { event, before, .. }: &Judged) -> String {
    let (verdict, rule) = match before {
        Some(was) if was.is_violation() && !event.is_violation() => ("lifted", &was.rule),
        Some(was) if !was.is_violation() && event.is_violation() => ("new violation", &event.rule),
        _ => (event.verdict.as_str(), &event.rule),
    };
    let rule = rule.as_ref().map_or_else(String::new, |rule| format!(" [{rule}]"));
    let times = if event.count > 1 { format!(", {} times", event.count) } else { String::new() };
    let exe = if event.exe.is_empty() { "?" } else { &event.exe };
    let Event { op, result, pid, .. } = event;
    let line =
        format!("{verdict}: {}{rule} ({op} = {result}, {exe}, pid {pid}{times})", event.act());
    printable(&line).into_owned()
}
