//! Tools that bind every address, and servers on the host that a session's tools meet.

use crate::desk::{Desk, at_desk, tool};
use crate::support::{NOBODY, Resolver, finish, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::process::{Child, Stdio};

/// A server outside any session. It is ended when dropped.
struct OnHost(Child);

impl OnHost {
    /// Waits until the script `ready` succeeds.
    fn start(desk: &Desk, command: &str, ready: &str) -> Self {
        let mut shell = desk.shell(&format!("exec {command}"));
        shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut server = Self(shell.spawn().unwrap());
        wait_until(command, || {
            assert_eq!(server.0.try_wait().unwrap(), None, "{command} ended");
            desk.bare(ready).status == 0
        });
        server
    }
}

impl Drop for OnHost {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = (kill_process(Pid::from_child(&self.0), Signal::TERM), self.0.wait());
        }
    }
}

#[test]
fn redis_serves_with_no_bind_option() {
    at_desk(|desk| {
        let script = "redis-server >&2 &
            until redis-cli ping >&2; do kill -0 $!; sleep 0.05; done
            redis-cli incr n; redis-cli -h ::1 incr n; redis-cli shutdown; wait $!; ls";
        desk.beside_bare(&[], &[], script, "1\n2\ndump.rdb\n");
    });
}

#[test]
fn java_reaches_its_own_server_on_any_port_of_every_address() {
    at_desk(|desk| {
        let source = r#"void main() throws Exception {
            var server = new ServerSocket(0);
            for (var host : List.of("127.0.0.1", "::1", server.getInetAddress().getHostAddress())) {
                new Socket(host, server.getLocalPort()).getOutputStream().write(42);
                IO.println(server.accept().getInputStream().read());
            }
        }"#;
        desk.write("Serve.java", source);
        desk.beside_bare(&[], &[], "java Serve.java", "42\n42\n42\n");
    });
}

#[test]
fn dig_asks_over_tcp_and_udp() {
    at_desk(|desk| {
        let _resolver = Resolver::start_at("127.0.0.53:53", &[("api.example.test", "127.0.0.9")]);
        let _ = std::fs::remove_file("/etc/resolv.conf");
        std::fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
        desk.restart();
        let debian = tool("debian/usr");
        desk.add_to_path(&format!("{debian}/bin"));
        desk.set("LD_LIBRARY_PATH", &format!("{debian}/lib/{}-linux-gnu", std::env::consts::ARCH));
        let script = "dig +short +tcp api.example.test; dig +short api.example.test";
        let options = ["--allow-connect", "api.example.test"];
        desk.beside_bare(&options, &[], script, "127.0.0.9\n127.0.0.9\n");
    });
}

const MAKE_KEY: &str =
    "gpg -q --batch --passphrase '' --quick-gen-key test@example.invalid ed25519";
const SIGN: &str = "echo 42 | gpg -q --batch --sign | gpg -q --decrypt";

/// Gives the user a GNUPGHOME, and the folder in `/run` that a login makes, where gpg puts sockets.
fn log_in(desk: &mut Desk) {
    let folder = format!("/run/user/{NOBODY}");
    let mut install = desk.command("install");
    finish(install.args(["-dm700", "-onobody", &folder])).assert_status(0);
    desk.set("GNUPGHOME", &desk.path("keys"));
    desk.bare("mkdir -m700 keys").assert_status(0);
}

#[test]
fn gpg_starts_an_agent_of_its_own() {
    at_desk(|desk| {
        log_in(desk);
        let script = format!("trap 'gpgconf --kill all' EXIT; {MAKE_KEY}; {SIGN}");
        desk.beside_bare(&[], &[], &script, "42\n");
    });
}

#[test]
fn gpg_finds_the_hosts_agent_if_its_socket_is_allowed() {
    at_desk(|desk| {
        log_in(desk);
        desk.write("keys/gpg.conf", "no-autostart");
        let socket = desk.bare("gpgconf --list-dirs agent-socket").stdout.trim().to_owned();
        assert!(socket.starts_with("/run/user/"), "{socket}");
        // With a command, the agent lives only as long as that does.
        let _agent =
            OnHost::start(desk, "gpg-agent --daemon sleep inf", &format!("test -S {socket}"));
        desk.bare(MAKE_KEY).assert_status(0);
        desk.beside_bare(&["--allow-connect", &format!("unix:{socket}")], &[], SIGN, "42\n");
        desk.bare("gpgconf --kill all").assert_status(0);
    });
}

#[test]
fn a_postgresql_on_the_host_is_warned_of_while_the_session_can_write_its_data() {
    at_desk(|desk| {
        let warns = |options: &[&str]| {
            desk.fenced(options, "true").assert_clean().stderr.contains("PostgreSQL is running")
        };
        let start = |data| OnHost::start(desk, &format!("postgres -D {data}"), "pg_isready");
        desk.bare("initdb --no-sync data").assert_status(0);
        assert!(!warns(&[]));

        let server = start("data");
        let warning = format!("PostgreSQL is running on {}.", desk.path("data"));
        desk.fenced(&[], "true").assert_clean().assert_stderr_has(&warning);
        let query = "psql -h 127.0.0.1 -Atc 'select 42' postgres";
        desk.tidy(&["--allow-connect", "localhost:5432"], &[], query, "42\n");
        drop(server);
        assert!(!warns(&[]));

        desk.bare("mv data ../outside").assert_status(0);
        let _server = start("../outside/data");
        assert!(!warns(&[]));
        assert!(warns(&["--allow-write", &desk.outside]));
    });
}
