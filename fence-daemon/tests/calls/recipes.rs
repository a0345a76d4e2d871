//! The manual's examples, as they stand.

use crate::support::{Fence, installed, repository};

/// The first block of code in this language, below this heading of the page.
fn example(page: &str, heading: &str, language: &str) -> String {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let (_, section) = text.split_once(&format!("# {heading}\n")).unwrap();
    let (_, code) = section.split_once(&format!("```{language}\n")).unwrap();
    code.split_once("```").unwrap().0.into()
}

#[test]
fn a_job_of_several_steps_has_one_verdict() {
    let (fence, script) = (Fence::start(), example("testing.md", "A job of several steps", "sh"));
    for (build, test, status) in [
        ("touch /tmp/built", "test -e /tmp/built", 0),
        ("cat ~/.bash_history || true", "true", 1),
        ("true", "false", 2),
    ] {
        fence.write("Makefile", format!("build:\n\t{build}\ntest:\n\t{test}\n"));
        fence.as_reader("sh", &["-c", &script]).assert_status(status);
        assert!(fence.read("fence-report.html").contains("make build"));
        assert_eq!(fence.get("/v1/sessions?state=running").ok()["sessions"], serde_json::json!([]));
    }
}

#[test]
fn the_first_examples_print_what_the_manual_says() {
    let fence = Fence::start();
    let code = example("python.md", "A session", "python");
    fence.as_reader(&installed("client/bin/python"), &["-c", &code]).assert_stdout(&example(
        "python.md",
        "A session",
        "text",
    ));
    fence
        .as_reader("sh", &["-c", &example("calls.md", "Calls", "sh")])
        .assert_stdout(&example("calls.md", "Calls", "text"));
}
