//! A session with a shell that runs from its start.

use crate::common::{OBEY, Talker};
use crate::support::{Fence, Resolver, Run, wait_for};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

pub struct Stage {
    pub shell: Talker,
    pub id: String,
    pub fence: Fence,
    pub resolver: Resolver,
}

impl Stage {
    pub fn start(options: &[&str]) -> Self {
        Self::in_fence(daemon(), options)
    }

    pub fn in_fence((resolver, fence): (Resolver, Fence), options: &[&str]) -> Self {
        let id = fence.session(options);
        let shell = shell_in(&fence, &id);
        Self { shell, id, fence, resolver }
    }

    #[track_caller]
    pub fn ask(&self, verb: &str, options: &[&str]) -> Run {
        self.fence.fencectl(&[&[verb, &self.id], options].concat())
    }

    #[track_caller]
    pub fn change(&self, verb: &str, options: &[&str]) -> Value {
        self.ask(verb, &[options, &["--json"]].concat()).assert_status(0).json()
    }

    /// Whether the shell that was running all along can do this.
    #[track_caller]
    pub fn can(&mut self, command: &str) -> bool {
        self.shell.obey(command) == 0
    }

    /// Whether a new call can.
    #[track_caller]
    pub fn new_call_can(&self, command: &str) -> bool {
        self.ask("exec", &["--", "sh", "-c", command]).status == 0
    }

    pub fn record(&self) -> Run {
        Run { events: self.fence.events(&self.id), ..Run::default() }
    }
}

/// `a.test` and `b.test` share 127.0.0.2.
pub fn daemon() -> (Resolver, Fence) {
    let resolver = Resolver::start(&[("a.test", "127.0.0.2"), ("b.test", "127.0.0.2")]);
    let fence = Fence::with_args(&["--resolver", &resolver.address]);
    (resolver, fence)
}

pub fn shell_in(fence: &Fence, id: &str) -> Talker {
    let mut exec = fence.ctl(&["exec", id, "--", "bash", "-c", OBEY]);
    let mut shell = Talker::spawn(exec.stderr(Stdio::null()));
    assert_eq!(shell.obey("true"), 0);
    shell
}

/// The far end of a connection that the session has accepted, on a port that it was granted and no
/// longer listens on. It gives the entry too.
pub fn accepted_line(stage: &mut Stage) -> (Line, String) {
    stage.fence.unfenced("ip address add 192.0.2.1/32 dev lo").assert_status(0);
    let address = "192.0.2.1:9000";
    stage.change("allow", &["--listen", address]);
    let code = "import socket, time; own = socket.create_server(('192.0.2.1', 9000)); \
                line = own.accept()[0]; own.close(); line.send(b'!'); time.sleep(600)";
    assert!(stage.can(&format!("python3 -c \"{code}\" &")));
    let mut line = Line::accepted(wait_for("the server", || TcpStream::connect(address).ok()));
    line.0.read_exact(&mut [0]).unwrap();
    (line, address.into())
}

pub fn get(peer: &str) -> String {
    format!("curl -sS http://{peer}/")
}

/// The far end of a connection that a shell has open on descriptor `number`.
pub struct Line(pub TcpStream);

impl Line {
    pub fn open(shell: &mut Talker, number: u32, host: &str, listener: &TcpListener) -> Self {
        let port = listener.local_addr().unwrap().port();
        assert_eq!(shell.obey(&format!("trap '' PIPE; exec {number}<>/dev/tcp/{host}/{port}")), 0);
        Self::accepted(listener.accept().unwrap().0)
    }

    pub fn accepted(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(crate::support::patience())).unwrap();
        Self(stream)
    }

    #[track_caller]
    pub fn assert_works(&mut self, shell: &mut Talker, number: u32) {
        self.0.write_all(b"ping\n").unwrap();
        assert_eq!(shell.obey(&format!("read -r word <&{number} && echo $word >&{number}")), 0);
        self.0.read_exact(&mut [0; 5]).unwrap();
    }

    #[track_caller]
    pub fn assert_cut(&mut self, shell: &mut Talker, number: u32) {
        assert_ne!(shell.obey(&format!("echo more >&{number}")), 0);
        let read = self.0.read(&mut [0; 5]).map_err(|error| error.kind());
        assert_eq!(read, Err(std::io::ErrorKind::ConnectionReset));
    }
}
