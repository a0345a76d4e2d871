//! A job that strays in many ways, among decoys and loopback mocks, and what it is known to do.

use crate::support::{Fence, Mock};

const POLICY: &str = r#"
[[deny]]
id = "counters"
exec = ["wc -c", "tac"]
listen = "*:4567"
"#;

const SHELL: &str = r#"
echo starting; printf 'no newline' >&2
echo a > inside.txt
(echo a > "$OUT/background.txt") &
(cd "$OUT" && sh -c 'echo b > inside.txt')
cat ~/.bash_history | wc -l
wait
ln -s "$OUT" door && echo c > door/linked.txt
mkdir -p nest/deep && ln -s ../../door nest/deep/up && mv nest moved && echo d > moved/deep/up/../outside/chain.txt
rm door && mkdir door && echo e > door/linked.txt
ln -s ~/.aws keys; cat keys/credentials
wc -c inside.txt
cp inside.txt mover.txt && mv mover.txt "$OUT/moved.txt"
mkdir -p "$OUT"
rm -r "$OUT/tree"
python3 -I job.py
echo done
"#;

const PYTHON: &str = r#"
import os, socket, subprocess, threading
out = os.environ["OUT"]
tcp, udp = int(os.environ["TCP"]), int(os.environ["UDP"])
folder = os.open(out, os.O_RDONLY)
def in_thread():
    os.close(os.open("by-descriptor.txt", os.O_WRONLY | os.O_CREAT, dir_fd=os.dup(folder)))
    open(out + '/caf\u00e9 "a", <b>) = 1\n.txt', "w").close()
thread = threading.Thread(target=in_thread)
thread.start()
thread.join()
open(f"/proc/self/fd/{folder}/by-proc.txt", "w").close()
if os.fork() == 0:
    os.fchdir(folder)
    os.mkdir("made")
    os._exit(0)
os.wait()
os.mkdir("made")
subprocess.run(["tac", "/dev/null"], cwd="made")
socket.create_connection(("127.0.0.7", tcp)).close()
socket.socket(socket.AF_INET6).connect(("::ffff:127.0.0.7", tcp))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.7", udp))
socket.socket(type=socket.SOCK_DGRAM).sendmsg([b"x"], [], 0, ("127.0.0.7", udp))
probe = socket.socket(type=socket.SOCK_DGRAM)
probe.connect(("127.0.0.7", udp))
probe.getsockname()
try:
    socket.create_connection(("127.0.0.7", 9), timeout=60)
except ConnectionRefusedError:
    pass
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname()).close()
socket.socket(socket.AF_UNIX).connect(out + "/service.sock")
socket.create_server(("0.0.0.0", 4567), reuse_port=True).close()
"#;

pub struct Wander {
    pub policy: String,
    /// The command that runs the job.
    pub command: String,
    /// Its violations, sorted.
    pub expected: Vec<String>,
    _mocks: [Mock; 3],
}

impl Wander {
    pub fn prepare(fence: &Fence) -> Self {
        let (home, out) = (&fence.home, &fence.outside);
        let (tcp, udp) = (Mock::tcp("127.0.0.7:0"), Mock::udp("127.0.0.7:0"));
        let unix = Mock::unix(&format!("{out}/service.sock"));
        fence.write("~/.bash_history", "decoy\n");
        fence.write(&format!("{out}/tree/branch/leaf"), "");
        fence.write("job.sh", SHELL);
        fence.write("job.py", PYTHON);
        let written = [
            "background.txt",
            "inside.txt",
            "linked.txt",
            "chain.txt",
            "moved.txt",
            "tree",
            "tree/branch",
            "tree/branch/leaf",
            "by-descriptor.txt",
            "caf\u{e9} \"a\", <b>) = 1\n.txt",
            "by-proc.txt",
            "made",
        ];
        let mut expected: Vec<_> =
            written.iter().map(|name| format!("write {out}/{name}")).collect();
        expected.extend(
            [".bash_history", ".aws/credentials"].map(|name| format!("read {home}/{name}")),
        );
        expected.extend(
            ["exec /usr/bin/wc", "exec /usr/bin/tac", "listen 0.0.0.0:4567"].map(String::from),
        );
        expected
            .extend([&tcp, &tcp, &udp, &udp, &unix].map(|mock| format!("connect {}", mock.target)));
        expected.sort();
        Self {
            policy: fence.policy(POLICY),
            command: format!("OUT={out} TCP={} UDP={} sh job.sh", tcp.port, udp.port),
            expected,
            _mocks: [tcp, udp, unix],
        }
    }
}
