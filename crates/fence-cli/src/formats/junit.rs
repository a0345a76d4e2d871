//! JUnit XML.

use fence_model::Conclusion;
use fence_model::text::printable;
use std::io::{self, Write};

#[derive(Default)]
pub struct Suite {
    pub name: String,
    pub cases: Vec<Case>,
}

#[derive(Default)]
pub struct Case {
    pub name: String,
    pub seconds: f64,
    pub problem: Option<Problem>,
}

pub struct Problem {
    /// The case could not be decided, rather than failed. CI systems pass a skipped one.
    pub is_error: bool,
    pub message: String,
    pub lines: Vec<String>,
}

pub fn write(out: &mut impl Write, name: &str, suites: &[Suite]) -> io::Result<()> {
    write_concluded(out, name, suites, &[])
}

/// Each suite has the conclusion at its own index as a property.
pub(crate) fn write_concluded(
    out: &mut impl Write,
    name: &str,
    suites: &[Suite],
    conclusions: &[Conclusion],
) -> io::Result<()> {
    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    let all = suites.iter().flat_map(|suite| &suite.cases);
    writeln!(out, r#"<testsuites name="{}" {}>"#, text(name), totals(all))?;
    for (index, Suite { name, cases }) in suites.iter().enumerate() {
        let suite = text(name);
        writeln!(out, r#"  <testsuite name="{suite}" {} skipped="0">"#, totals(cases.iter()))?;
        if let Some(conclusion) = conclusions.get(index) {
            let property = format!(r#"<property name="conclusion" value="{conclusion}"/>"#);
            writeln!(out, "    <properties>{property}</properties>")?;
        }
        for Case { name, seconds, problem } in cases {
            let name = text(name);
            write!(out, r#"    <testcase name="{name}" classname="{suite}" time="{seconds:.3}""#)?;
            let Some(Problem { is_error, message, lines }) = problem else {
                writeln!(out, "/>")?;
                continue;
            };
            let tag = if *is_error { "error" } else { "failure" };
            let body = lines.iter().map(|line| text(line)).collect::<Vec<_>>().join("\n");
            writeln!(out, ">\n      <{tag} message=\"{}\">{body}</{tag}>", text(message))?;
            writeln!(out, "    </testcase>")?;
        }
        writeln!(out, "  </testsuite>")?;
    }
    writeln!(out, "</testsuites>")
}

fn totals<'a>(cases: impl Iterator<Item = &'a Case> + Clone) -> String {
    let problems = || cases.clone().filter_map(|case| case.problem.as_ref());
    let errors = problems().filter(|problem| problem.is_error).count();
    let (tests, failures) = (cases.clone().count(), problems().count() - errors);
    let seconds = cases.clone().fold(0.0, |seconds, case| seconds + case.seconds);
    format!(r#"tests="{tests}" failures="{failures}" errors="{errors}" time="{seconds:.3}""#)
}

/// XML cannot hold control codes or these two characters, even escaped.
fn text(raw: &str) -> String {
    quick_xml::escape::escape(printable(raw).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}"))
        .into_owned()
}
