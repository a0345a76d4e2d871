//! Where a log comes from, what is no log, and how much memory a large one takes.

use crate::logs::{check, strace};
use crate::support::{Fence, binary, finish, finish_with_input};
use serde_json::json;
use std::io::Write;

const OPEN: &str = "1 openat(AT_FDCWD, \"/etc/x\", O_WRONLY) = 3\n";

fn gzip(text: &str) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

#[test]
fn gzip_crlf_and_stdin_give_the_same_findings() {
    let fence = Fence::without_daemon();
    strace(&fence, "-f -o log", "touch ../outside/x; true");
    let (text, plain) = (fence.read("log"), fence.fencectl(&["check", "log"]));
    plain.assert_status(1).assert_stdout_has("violation: write /");
    let crlf = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for form in [gzip(&text), gzip(&crlf), crlf.into(), text.trim_end().into()] {
        let piped = finish_with_input(&mut fence.ctl(&["check", "-"]), form.clone());
        assert_eq!(piped.stdout.replace("stdin:", "log:"), plain.stdout);
        fence.write("log", form);
        let read = fence.fencectl(&["check", "log"]);
        assert_eq!((read.status, &read.stdout, &read.stderr), (1, &plain.stdout, &plain.stderr));
    }
}

#[test]
fn check_needs_neither_root_nor_a_daemon() {
    let fence = Fence::without_daemon();
    fence.write("agent.log.1", OPEN);
    let run = finish(&mut fence.ctl_as_nobody(&["check", "agent.log.1"]));
    run.assert_status(1)
        .assert_stdout_has("agent.log.1:1: violation: write /etc/x [default-write]");
    assert!(!fence.exists(&fence.socket));
}

#[test]
fn what_is_no_log_gives_status_2_and_no_output() {
    let fence = Fence::without_daemon();
    let program = std::fs::read("/usr/bin/true").unwrap();
    let texts =
        ["", "Dear reader,\nhello(world)\n", "{\"a\": 1}\n", "fn main() {\n  open(x);\n}\n"];
    for content in texts.map(str::as_bytes).into_iter().chain([&program[..]]) {
        fence.write("file", content);
        let run = fence.fencectl(&["check", "file", "--format", "sarif"]);
        run.assert_status(2).assert_stdout("").assert_stderr_has("not an strace log");
    }
    check(&fence, &[&fence.outside]).assert_status(2).assert_stderr_has("not a log");
    fence.write("file", format!("1 getpid() = 1\n{OPEN}").replace('\n', "\r"));
    check(&fence, &["file"]).assert_status(2).assert_stderr_has("CR alone");
    check(&fence, &["absent"]).assert_status(2).assert_stderr_has("cannot read absent");
}

#[test]
fn a_log_that_is_cut_short_is_inconclusive_unless_something_worse_was_found() {
    let fence = Fence::without_daemon();
    let clean = "1 getpid() = 1\n".repeat(100);
    let packed = gzip(&clean);
    let ends = ["1 openat(AT_FDCWD, \"/et", "1 ope", "1"].map(|end| format!("{clean}{end}"));
    for cut in ends.iter().map(String::as_bytes).chain([&packed[..packed.len() - 4]]) {
        fence.write("log", cut);
        check(&fence, &["log"])
            .assert_status(3)
            .assert_event(json!({"kind": "lost", "op": "cut-short"}));
    }
    fence.write("log", format!("{OPEN}1 ope"));
    check(&fence, &["log"])
        .assert_status(1)
        .assert_stderr_has("middle of a line: 1, first at log:2");
}

#[test]
fn a_missing_file_of_a_split_log_is_a_gap() {
    let fence = Fence::without_daemon();
    fence.write("ff/trace.900", "chdir(\"/etc\") = 0\nfork() = 5\nfork() = 6\n");
    fence.write("ff/trace.5.gz", gzip("creat(\"x\", 0644) = 3\n"));
    let run = check(&fence, &["ff"]);
    run.assert_event(json!({"target": "/etc/x", "pid": 5, "ppid": 900, "file": "ff/trace.5.gz"}));
    run.assert_event(json!({"op": "unfollowed", "file": "ff/trace.900", "line": 3}));
}

#[test]
fn a_terminal_shows_progress() {
    let fence = Fence::without_daemon();
    // The log stays open until the terminal has shown the meter.
    let feed = "(echo '1 getpid() = 1'; until grep -q ' MB' shown; do sleep 0.1; done)";
    let command = format!("{feed} | {} check -", binary("fencectl").display());
    let run = finish(fence.command("script").args(["-qefc", &command, "shown"]));
    run.assert_status(0).assert_stdout_has("fence: read 0.0 MB");
}

#[test]
fn a_log_ten_times_larger_needs_no_more_memory() {
    let fence = Fence::without_daemon();
    let fits = |processes: u32, kilobytes: u32| {
        let process = |pid: u32| {
            format!(
                "1 vfork( <unfinished ...>\n{pid} execve(\"/bin/p{pid}\", [\"p\"], NULL) = 0\n\
                 1 <... vfork resumed>) = {pid}\n{pid} creat(\"/etc/{pid}\", 0644) = 3\n\
                 {pid} symlink(\"x\", \"l{pid}\") = 0\n{pid} unlink(\"l{pid}\") = 0\n\
                 not a line\n{pid} exit_group(0) = ?\n"
            )
        };
        fence.write("log", OPEN.to_owned() + &(2..1 + processes).map(process).collect::<String>());
        // A limit on data is exact. The resident size also counts code, which varies by a megabyte.
        let mut limited = fence.command("prlimit");
        limited.args(["--core=0", &format!("--data={}", kilobytes << 10)]);
        let run = finish(limited.arg(binary("fencectl")).args(["check", "log"]));
        run.status == 1 && run.stdout.lines().count() == processes as usize
    };
    let least = (500..16_000).step_by(250).find(|kilobytes| fits(2_000, *kilobytes)).unwrap();
    assert!(least > 500, "the limit has no effect");
    assert!(fits(20_000, least + 250), "{least} kB are no longer enough");
}
