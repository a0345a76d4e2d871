//! Servers of the session's own, names, and git over ssh.

use crate::as_each_user;
use crate::machine::with_own_etc;
use crate::support::{Fence, Mock, Resolver, User, finish, wait_for, wait_until};
use serde_json::json;
use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

#[test]
fn a_dev_server_is_reached_from_inside_and_from_the_host_whose_own_ports_stay_closed() {
    let program = "
import os, socket
for family, host in (socket.AF_INET, '127.0.0.1'), (socket.AF_INET6, '::1'):
    server = socket.create_server((host, 0), family=family)
    port = server.getsockname()[1]
    client = socket.create_connection(('localhost' if family == socket.AF_INET else host, port))
    server.accept()[0].send(b'inside')
    print(client.recv(9).decode())
    open('new', 'w').write(str(port)); os.rename('new', f'port-{host}')
    server.accept()[0].send(b'outside')
";
    as_each_user(|fence| {
        std::thread::scope(|scope| {
            let server = scope.spawn(|| {
                fence
                    .run(&[], &["python3", "-c", program])
                    .assert_clean()
                    .assert_stdout("inside\ninside\n");
            });
            for host in ["127.0.0.1", "::1"] {
                let file = format!("port-{host}");
                wait_until("the server's port", || fence.exists(&file) || server.is_finished());
                let stream =
                    TcpStream::connect((host, fence.read(&file).parse().unwrap())).unwrap();
                assert_eq!(std::io::read_to_string(stream).unwrap(), "outside");
            }
        });
        let other = Mock::http("127.0.0.1:0");
        let run = fence.sh(&format!("curl -s {}", other.target));
        run.assert_violations(&[json!({"rule": "default-connect", "target": other.target})]);
        assert_eq!(other.hits(), 0);
    });
}

#[test]
fn a_server_on_every_address_admits_only_this_machine_unless_that_address_is_allowed() {
    let fence = Fence::start();
    let mut far = fence.command("unshare");
    let far = Daemon::start(far.args(["--net", "sleep", "600"]));
    let pid = far.0.id();
    let own = fs::read_link("/proc/thread-self/ns/net").unwrap();
    wait_until("its namespace", || fs::read_link(format!("/proc/{pid}/ns/net")).unwrap() != own);
    let link = format!(
        "set -e; ip link add near type veth peer name far netns {pid}; ip address add 192.0.2.1/24 dev near
        ip link set near up; nsenter -n -t {pid} sh -c 'ip address add 192.0.2.2/24 dev far; ip link set far up'"
    );
    fence.unfenced(&link).assert_status(0);
    let server = "import socket, threading
def stream(it):
    it.listen()
    while True: it.accept()[0].send(b'y')
def datagrams(it):
    while True: it.sendto(b'y', it.recvfrom(9)[1])
bound, any_port, udp = socket.socket(socket.AF_INET6), socket.socket(), socket.socket(type=socket.SOCK_DGRAM)
bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1); bound.bind(('::', 8000)); udp.bind(('', 8000)); bound.listen()
try: any_port.bind(('', 8000))
except OSError: any_port.bind(('', 0)); any_port.listen()
for work, it in (stream, bound), (stream, any_port), (datagrams, udp): threading.Thread(target=work, args=[it]).start()
open('port', 'w').write(str(any_port.getsockname()[1]))";
    let client = "import socket
for kind, port in (1, 8000), (1, int(open('port').read())), (2, 8000):
    it = socket.socket(type=kind); it.settimeout(1)
    try: it.connect(('192.0.2.1', port)); kind == 2 and it.send(b'?'); print(it.recv(1).decode(), end='')
    except TimeoutError: print('n', end='')";
    fence.write("server.py", server);
    fence.write("client.py", client);
    let script = "rm -f port; python3 server.py >&- 2>&- & until [ -s port ]; do sleep 0.05; done; python3 client.py";
    fence.sh(script).assert_clean().assert_stdout("yyy");
    for (option, from_afar) in [
        ("--mode=enforce", "nnn"),
        ("--allow-listen=0.0.0.0:8000", "nny"),
        ("--allow-listen=*", "yyy"),
    ] {
        // For the answers over UDP.
        let id = fence.session(&[option, "--allow-connect=192.0.2.0/24"]);
        fence.exec(&id, script).assert_clean().assert_stdout("yyy");
        fence.unfenced("python3 client.py").assert_stdout("yyy");
        fence.unfenced(&format!("nsenter -n -t {pid} python3 client.py")).assert_stdout(from_afar);
        fence.fencectl(&["kill", &id]);
    }
}

#[test]
fn a_session_follows_the_hosts_name_settings_as_they_change() {
    with_own_etc(|| {
        let replace = |server: &str| {
            fs::write("/run/resolve/draft", format!("nameserver {server}\n")).unwrap();
            fs::rename("/run/resolve/draft", "/run/resolve/stub.conf").unwrap();
        };
        fs::create_dir("/run/resolve").unwrap();
        replace("127.0.0.53");
        fs::remove_file("/etc/resolv.conf").ok();
        std::os::unix::fs::symlink("../run/resolve/stub.conf", "/etc/resolv.conf").unwrap();
        let _old = Resolver::start_at("127.0.0.53:53", &[("api.example.test", "127.0.0.8")]);
        let _new = Resolver::start_at("127.0.0.54:53", &[("api.example.test", "127.0.0.9")]);
        let fence = Fence::start();
        let id = fence.session(&["--allow-connect=api.example.test"]);
        let finds = |address: &str| {
            wait_until(address, || {
                fence.exec(&id, "getent hosts api.example.test").stdout.starts_with(address)
            });
        };
        finds("127.0.0.8");
        replace("127.0.0.54");
        finds("127.0.0.9");
        fs::write("/etc/hosts", "127.0.0.10 api.example.test\n").unwrap();
        finds("127.0.0.10");
        fence.fencectl(&["stop", &id, "--fail-on-violation"]).assert_status(0);
    });
}

#[test]
fn names_resolve_for_each_client_when_resolv_conf_is_a_link_into_run() {
    with_own_etc(|| {
        fs::create_dir("/run/resolve").unwrap();
        fs::write("/run/resolve/resolv.conf", "nameserver 127.0.0.53\nsearch corp.test\n").unwrap();
        fs::remove_file("/etc/resolv.conf").ok();
        std::os::unix::fs::symlink("../run/resolve/resolv.conf", "/etc/resolv.conf").unwrap();
        let resolver = Resolver::start(&[("api.example.test", "127.0.0.9")]);
        let (web, plain) = (Mock::http("127.0.0.9:80"), Mock::tcp("127.0.0.9:22"));
        let fence = Fence::with_args(&["--resolver", &resolver.address]);
        let get = "System.out.write(new java.net.URL(args[0]).openStream().readAllBytes());";
        let main = format!("public static void main(String[] args) throws Exception {{ {get} }}");
        fence.write("Get.java", format!("class Get {{ {main} }}"));
        let script = "set -e; url=http://api.example.test/; curl -s $url; java Get.java $url
            node -e 'fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))' $url
            ssh -F none -o BatchMode=yes api.example.test 2>/dev/null || env | grep -ci proxy || true";
        let run = fence.sh_with(&["--allow-connect", "api.example.test"], script);
        run.assert_clean().assert_stdout("hello\nhello\nhello\n0\n");
        assert_eq!(web.hits(), 3);
        plain.wait_to_receive("SSH-2.0");
    });
}

/// A server that the test started, and ends.
struct Daemon(Child);

impl Daemon {
    fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn git_pushes_over_ssh_through_an_agent_whose_key_it_cannot_read() {
    with_own_etc(|| {
        let fence = Fence::start_as(User::Nobody);
        let (home, outside) = (&fence.home, &fence.outside);
        // ssh finds the home in this file, and the server wants a shell.
        let accounts = fs::read_to_string("/etc/passwd").unwrap();
        let others = accounts.lines().filter(|line| !line.starts_with("nobody:"));
        let others: String = others.flat_map(|line| [line, "\n"]).collect();
        fs::write("/etc/passwd", format!("{others}nobody:*:65534:65534::{home}:/bin/sh\n"))
            .unwrap();
        fs::write("/etc/nsswitch.conf", "passwd: files\nshadow: files\n").unwrap();

        fence.write("~/.gitconfig", crate::git::GITCONFIG);
        let setup = "set -e; mkdir -m 700 ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id_ed25519
            cd ../outside; ssh-keygen -qt ed25519 -N '' -f host; git init -q --bare remote
            echo \"[127.0.0.1]:2222 $(cat host.pub)\" >~/.ssh/known_hosts";
        fence.unfenced(setup).assert_status(0);
        let config = format!(
            "ListenAddress 127.0.0.1:2222\nHostKey {outside}/host\nStrictModes no\nPidFile none\n\
             AuthorizedKeysFile .ssh/id_ed25519.pub\n"
        );
        let config = fence.write(&format!("{outside}/sshd.conf"), config);
        let as_nobody = |program: &str| {
            use std::os::unix::process::CommandExt;
            let mut command = fence.command(program);
            command.uid(crate::support::NOBODY).gid(crate::support::NOBODY);
            command
        };
        let socket = format!("{home}/.ssh/agent.sock");
        let _server = Daemon::start(as_nobody("/usr/sbin/sshd").args(["-De", "-f", &config]));
        let _agent = Daemon::start(as_nobody("ssh-agent").args(["-Da", &socket]));
        wait_for("sshd", || TcpStream::connect("127.0.0.1:2222").ok());
        wait_until("the agent", || {
            finish(as_nobody("ssh-add").env("SSH_AUTH_SOCK", &socket)).status == 0
        });

        let login = format!("SSH_AUTH_SOCK={socket} ssh -p 2222 127.0.0.1 true");
        fence.unfenced(&login).assert_status(0);

        let policy =
            fence.policy("[allow]\nconnect = ['127.0.0.1:2222', 'unix:~/.ssh/agent.sock']");
        let options = ["--policy", &policy, "--env", &format!("SSH_AUTH_SOCK={socket}")];
        let push = format!("git push -q ssh://127.0.0.1:2222{outside}/remote main");
        fence
            .sh_with(&options, &format!("git init -q && git commit -qm a --allow-empty && {push}"))
            .assert_clean();
        fence.unfenced("git -C ../outside/remote log --format=%s main").assert_stdout("a\n");
        let run = fence.sh_with(&options, "cat ~/.ssh/id_ed25519");
        run.assert_stdout("")
            .assert_violations(&[json!({"rule": "credentials", "outcome": "blocked"})]);
    });
}
