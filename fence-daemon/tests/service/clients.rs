//! Clients that stall, and a daemon that does.

use crate::common::{Talker, open_many};
use crate::support::{Fence, Run, finish, wait_until};
use rustix::process::Signal;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

const MAX_DAEMON_BYTES: u64 = 200 << 20;

fn peak_memory(fence: &Fence) -> u64 {
    let status = fence.read(&format!("/proc/{}/status", fence.daemon_pid().unwrap()));
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
}

fn stalled(fence: &Fence, count: usize, request: &str) -> Vec<UnixStream> {
    let send = |_| {
        let mut stream = fence.connect().unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    };
    (0..count).map(send).collect()
}

fn has_hung_up(stream: &UnixStream) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

#[test]
fn five_hundred_clients_that_never_read_take_bounded_memory_and_are_dropped() {
    let fence = Fence::start();
    let mut agent = fence.agent(&["--name=agent"]);
    agent.obey(&open_many(&format!("absent-{}-", "x".repeat(200)), 12_000));
    let whole = fence.record("session=agent").len();

    let pages = stalled(&fence, 300, "GET /v1/events?limit=10000 HTTP/1.0\r\n\r\n");
    let streams = stalled(&fence, 200, "GET /v1/events/stream?after=0 HTTP/1.0\r\n\r\n");
    pages.iter().chain(&streams).for_each(|mut it| it.read_exact(&mut [0]).unwrap());
    assert_eq!(fence.record("session=agent").len(), whole, "short pages leave nothing out");
    fence.sh("true").assert_clean();
    assert!(peak_memory(&fence) < MAX_DAEMON_BYTES, "{} bytes", peak_memory(&fence));
    wait_until("the clients to be dropped", || pages.iter().chain(&streams).all(has_hung_up));
    assert_eq!(fence.metric("fence_stream_subscribers"), 0.0);
}

#[test]
fn uploads_that_stall_take_bounded_memory_and_hold_up_no_small_request() {
    let fence = Fence::start();
    let head = "POST /v1/sessions HTTP/1.0\r\ncontent-length: 8000000\r\n\r\n";
    let uploads = stalled(&fence, 60, head);
    std::thread::scope(|scope| {
        for mut upload in &uploads {
            scope.spawn(move || upload.write_all(&vec![b' '; 7_900_000]));
        }
        fence.sh("true").assert_clean();
    });
    wait_until("the uploads to be dropped", || uploads.iter().all(has_hung_up));
    assert!(peak_memory(&fence) < MAX_DAEMON_BYTES, "{} bytes", peak_memory(&fence));
}

#[test]
fn with_a_stopped_daemon_run_gives_its_status_and_other_commands_an_error() {
    let fence = Fence::start();
    let mut agents = [fence.agent(&[]), fence.agent(&["--fail-on-violation"])];
    agents.iter_mut().for_each(|agent| assert_eq!(agent.obey("true"), 0));
    fence.signal_daemon(Signal::STOP);
    agents.iter_mut().for_each(|agent| agent.say("exit 7"));
    fence.fencectl(&["sessions"]).assert_status(2).assert_stderr_has("has not answered");
    assert_eq!(agents.each_mut().map(Talker::status), [7, 3]);
}

#[test]
fn fencectl_waits_for_a_daemon_that_restarts_and_never_takes_a_configured_ones_socket() {
    let fence = Fence::with_config("");
    for stop in [Fence::kill_daemon, |fence: &Fence| _ = fence.stop_daemon()] {
        stop(&fence);
        let mut waiting = Talker::spawn(&mut fence.ctl(&["run", "--", "echo", "served"]));
        fence.spawn_daemon();
        assert_eq!((waiting.hear(), waiting.status()), ("served".into(), 0));
    }
    fence.stop_daemon();
    fence.fencectl(&["sessions"]).assert_status(2).assert_stderr_has("is not running");
    fence.restart();
}

#[test]
fn fencectl_starts_no_daemon_that_would_hide_anothers_sessions() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    fence.stop_daemon();
    let elsewhere = fence.path("other-state");
    let run = finish(fence.ctl(&["show", &id]).env("FENCE_STATE_DIR", &elsewhere));
    run.assert_status(2).assert_stderr_has("whose sessions are in");
    assert!(!fence.exists(&elsewhere));
    fence.restart();
}

#[test]
fn a_url_is_not_taken_for_a_socket() {
    let fence = Fence::without_daemon();
    let run = finish(fence.ctl(&["sessions"]).env("FENCE_SOCKET", "http://127.0.0.1:9477"));
    run.assert_status(2).assert_stderr_has("is a URL");
    fence.unfenced("ls -A").assert_stdout("");
}

/// Runs `fencectl report` by way of a relay, which changes each answer to a request for a report.
fn report_by_relay(fence: &Fence, change: fn(Vec<u8>) -> Vec<u8>) -> Run {
    let (path, daemon) = (fence.fresh("relay", "sock"), fence.socket.clone());
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut request, mut answer) = ([0; 4096], Vec::new());
            let Ok(length @ 1..) = client.read(&mut request) else { continue };
            let mut real = UnixStream::connect(&daemon).unwrap();
            real.write_all(&request[..length]).unwrap();
            real.read_to_end(&mut answer).unwrap();
            let is_report = String::from_utf8_lossy(&request).contains("/report ");
            client.write_all(&if is_report { change(answer) } else { answer }).unwrap();
        }
    });
    fence.fencectl(&["--socket", &path, "report", "job"])
}

#[test]
fn a_report_is_whole_or_fails_and_is_the_same_from_a_daemon_that_makes_none() {
    let fence = Fence::start();
    fence.run(&["--name=job"], &["cat", "/etc/hostname"]);
    let whole = report_by_relay(&fence, |answer| answer);
    whole.assert_status(0).assert_stdout_has("/etc/hostname");
    let cut = report_by_relay(&fence, |answer| answer[..answer.len() - 9].into());
    cut.assert_status(2).assert_stdout("").assert_stderr_has("9 bytes early");
    report_by_relay(&fence, |_| "HTTP/1.0 404 Not Found\r\n\r\n".into())
        .assert_stdout(&whole.stdout);
}
