//! A daemon with one session, and short ways to call it.

use crate::support::{Fence, Response, User, wait_until};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

pub struct Site {
    pub fence: Fence,
    pub id: String,
}

impl Site {
    pub fn start() -> Self {
        Self::with(json!({}))
    }

    /// With further fields for the session. Its user is not root.
    pub fn with(fields: Value) -> Self {
        Self::prepared(|_| fields)
    }

    pub fn prepared(prepare: impl FnOnce(&Fence) -> Value) -> Self {
        let fence = Fence::start_as(User::Nobody);
        fence.write("~/.bash_history", "decoy");
        let mut fields = prepare(&fence);
        fields["user"] = json!("nobody");
        Self { id: fence.create(fields), fence }
    }

    /// `route` is below the session's.
    pub fn ask(&self, method: &str, route: &str, body: &str) -> Response {
        self.fence.http(method, &format!("/v1/sessions/{}/{route}", self.id), body)
    }

    pub fn try_exec(&self, request: Value) -> Response {
        self.ask("POST", "exec", &request.to_string())
    }

    #[track_caller]
    pub fn exec(&self, request: Value) -> Value {
        self.try_exec(request).ok()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Value {
        self.exec(sh(script))
    }

    /// Starts a background call, and gives its route.
    #[track_caller]
    pub fn spawn(&self, request: Value) -> String {
        format!("calls/{}", self.ask("POST", "calls", &request.to_string()).ok()["call"])
    }

    #[track_caller]
    pub fn result(&self, call: &str) -> Value {
        self.ask("GET", &format!("{call}?wait=1h"), "").ok()
    }

    /// Sends a request that claims `length` bytes of body, and leaves it open.
    pub fn begin(&self, method: &str, route: &str, length: usize, body: &str) -> UnixStream {
        let mut socket = self.fence.connect().unwrap();
        let path = format!("/v1/sessions/{}/{route}", self.id);
        write!(socket, "{method} {path} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n{body}")
            .unwrap();
        socket
    }

    /// The body of a successful answer, unread.
    pub fn open(&self, route: &str) -> BufReader<UnixStream> {
        let mut answer = BufReader::new(self.begin("GET", route, 0, ""));
        let head: String =
            (&mut answer).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        assert!(head.contains(" 200 "), "{head}");
        answer
    }

    #[track_caller]
    pub fn await_sleepers(&self, count: usize) {
        wait_until("that many to sleep", || {
            self.sh("pgrep -cx sleep")["stdout"] == format!("{count}\n")
        });
    }

    pub fn conclusion(&self) -> Value {
        self.fence.describe(&self.id)["conclusion"].take()
    }
}

pub fn sh(script: &str) -> Value {
    json!({"argv": ["sh", "-c", script]})
}

/// `request` with further fields.
pub fn and(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn assert_has(answer: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(&answer[name], value, "`{name}` in {answer:.2000}");
    }
}

/// A script that waits until the test has made the file `go`.
pub const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.01; done";
