//! What `test` prints, in each format.

use crate::formats::Format;
use crate::formats::junit::{self, Case, Problem, Suite};
use crate::formats::sarif::{Finding, Sarif};
use crate::scenario::{Failure, Report, Status};
use fence_model::Conclusion;
use fence_model::text::printable;
use serde_json::json;
use std::io::{self, Write};

const JSON_VERSION: u32 = 1;

fn word(status: Status) -> &'static str {
    match status {
        Status::Passed => "passed",
        Status::Inconclusive => "inconclusive",
        Status::Failed => "failed",
        Status::Error => "error",
    }
}

pub fn write_one(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let (name, file, line) = (printable(&report.name), printable(&report.file), report.line);
    match report.status {
        Status::Passed => writeln!(out, "ok    {name}")?,
        status => writeln!(out, "{:5} {name} ({file}:{line})", word(status).to_uppercase())?,
    }
    details(report).iter().try_for_each(|line| writeln!(out, "      {line}"))
}

/// Printable lines.
fn details(report: &Report) -> Vec<String> {
    let of_failure = |Failure { expected, happened, command, .. }: &Failure| {
        let command = command.as_ref().map(|command| format!("command:  {command}"));
        [format!("expected: {expected}"), format!("happened: {happened}")]
            .into_iter()
            .chain(command)
    };
    let session = report.session.iter().filter(|_| report.status != Status::Passed);
    let record = session.map(|id| format!("record:   fencectl events {id}"));
    let lines =
        report.failures.iter().flat_map(of_failure).chain(report.notes.clone()).chain(record);
    lines.map(|line| printable(&line).into_owned()).collect()
}

pub fn write_all(out: &mut impl Write, format: Format, reports: &[Report]) -> io::Result<()> {
    let count = |status| reports.iter().filter(|report| report.status == status).count();
    let [passed, failed, inconclusive, errors] =
        [Status::Passed, Status::Failed, Status::Inconclusive, Status::Error].map(count);
    match format {
        Format::Text => {}
        Format::Json => {
            let all = json!({
                "v": JSON_VERSION, "passed": passed, "failed": failed,
                "inconclusive": inconclusive, "errors": errors,
                "conclusion": worst(reports), "scenarios": reports,
            });
            writeln!(out, "{all}")?;
        }
        Format::Junit => {
            let files = reports.chunk_by(|one, next| one.file == next.file);
            let suite = |reports: &[Report]| Suite {
                name: reports[0].file.clone(),
                cases: reports.iter().map(case).collect(),
            };
            let (suites, conclusions): (Vec<_>, Vec<_>) =
                files.map(|reports| (suite(reports), worst(reports))).unzip();
            junit::write_concluded(out, "fencectl test", &suites, &conclusions)?;
        }
        Format::Sarif => {
            let mut sarif = Sarif::default();
            for report in reports.iter().filter(|report| report.status != Status::Passed) {
                let finding = Finding {
                    rule: &format!("scenario/{}", word(report.status)),
                    about: "A scenario did not pass.",
                    is_warning: report.status == Status::Inconclusive,
                    message: &format!(
                        "{}\n{}",
                        printable(&report.name),
                        details(report).join("\n")
                    ),
                    file: Some(&report.file),
                    line: Some(report.line),
                };
                sarif.add(out, &finding)?;
            }
            sarif.concluded(worst(reports)).finish(out)?;
        }
    }
    if let Some(cause) =
        reports.iter().find(|r| r.status == Status::Error).and_then(|r| r.notes.first())
    {
        eprintln!("fence: {errors} could not be run; the first: {}", printable(cause));
    }
    eprintln!("fence: {passed} passed, {failed} failed, {inconclusive} inconclusive");
    Ok(())
}

fn worst(reports: &[Report]) -> Conclusion {
    reports.iter().map(|report| report.conclusion).max().unwrap_or(Conclusion::Clean)
}

fn case(report: &Report) -> Case {
    let problem = (report.status != Status::Passed).then(|| {
        let first = report.failures.first().map(|failure| format!("expected {}", failure.expected));
        let first = first.or_else(|| report.notes.first().cloned()).unwrap_or_default();
        let message = format!("{}: {first}", word(report.status));
        Problem { is_error: report.status != Status::Failed, message, lines: details(report) }
    });
    Case { name: report.name.clone(), seconds: report.seconds, problem }
}
