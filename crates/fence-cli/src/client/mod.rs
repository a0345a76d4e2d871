//! A blocking client of the API, over the unix socket or TCP.
//!
//! It speaks HTTP/1.0, one request to a connection: an answer then simply runs to the end of the
//! stream, and `fencectl` starts no runtime or thread for it.

mod connection;
mod files;
mod remote;
pub mod tls;

pub use connection::Address;
pub(crate) use connection::connect;
pub use files::{Download, Route};
pub use remote::{Remote, host_and_port, parse_url, read_token};

use anyhow::{Context, Result, anyhow, bail, ensure};
use connection::{Connection, PATIENCE, chosen_patience};
use fence_model::Page;
use fence_model::{Event, Session};
use fence_model::{SessionList, Synced};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

pub use fence_model::{Filter, escape};

const PAGE_EVENTS: usize = 5000;
const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_ANSWER_BYTES: u64 = 1 << 30;
/// How long [`Client::follow`] waits for a daemon to come back.
const RESTART_TIME: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct Client {
    address: Address,
    patience: Duration,
}

/// No daemon answered, or it went away before it had finished.
#[derive(Debug)]
struct Unreachable {
    address: Address,
    cause: io::Error,
}

impl std::fmt::Display for Unreachable {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "cannot reach the daemon at {}: {}", self.address, self.cause)?;
        match self.cause.kind() {
            ErrorKind::PermissionDenied if matches!(self.address, Address::Socket(_)) => {
                out.write_str("; use sudo, or join the socket's group")
            }
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Unreachable {}

/// The daemon's own account of why it refused.
#[derive(Debug, Deserialize)]
struct Refused {
    status: u16,
    detail: String,
    /// For a file.
    errno: Option<String>,
    #[serde(default)]
    violations: Vec<Event>,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.detail)
    }
}

impl std::error::Error for Refused {}

pub fn is_unreachable(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<Unreachable>())
}

/// The HTTP status, if the error is the daemon's refusal.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error.chain().find_map(|cause| cause.downcast_ref::<Refused>()).map(|refused| refused.status)
}

/// The name of the system's error, if the error is the daemon's refusal of a file.
pub(crate) fn errno_of(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Refused>()?.errno.as_deref()
}

/// The rules that such a request broke.
pub(crate) fn violations_of(error: &anyhow::Error) -> &[Event] {
    error.downcast_ref::<Refused>().map_or(&[], |refused| &refused.violations)
}

pub fn session_path(id_or_name: &str) -> String {
    format!("/v1/sessions/{}", escape(id_or_name))
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self::at(Address::Socket(socket.to_owned()))
    }

    pub fn at(address: Address) -> Self {
        Self { address, patience: PATIENCE }
    }

    /// One that takes the daemon for gone after this long without a sign of life.
    pub(crate) fn with_patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// Empty for another machine's daemon.
    pub fn socket(&self) -> &Path {
        match &self.address {
            Address::Socket(socket) => socket,
            Address::Remote(_) => Path::new(""),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call("GET", path, &[])
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call("POST", path, &serde_json::to_vec(body)?)
    }

    pub fn patch<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call("PATCH", path, &serde_json::to_vec(body)?)
    }

    pub fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call("DELETE", path, &[])
    }

    pub fn session(&self, id_or_name: &str) -> Result<Session> {
        self.get(&session_path(id_or_name))
    }

    /// Every session that the query string selects, newest first.
    pub fn sessions(&self, query: &str) -> Result<Vec<Session>> {
        let (mut sessions, mut before) = (Vec::new(), Some(String::new()));
        while let Some(place) = before {
            let page: SessionList =
                self.get(&format!("/v1/sessions?before={}&{query}", escape(&place)))?;
            sessions.extend(page.sessions);
            before = page.next;
        }
        Ok(sessions)
    }

    /// Waits until all that has happened is in the record, and returns its newest `seq`.
    pub fn sync(&self) -> Result<u64> {
        self.sync_for(&Filter::from(""))
    }

    /// As [`Self::sync`]. If the filter names a session, it waits for no other.
    pub fn sync_for(&self, filter: &Filter) -> Result<u64> {
        let session = filter.conditions.iter().find(|it| it.starts_with("session="));
        let query = session.map(|session| format!("?{session}")).unwrap_or_default();
        // A read-only token needs the one, and the first release has only the other.
        let method = if matches!(self.address, Address::Remote(_)) { "GET" } else { "POST" };
        let synced: Synced = self.call(method, &format!("/v1/sync{query}"), &[])?;
        Ok(synced.seq)
    }

    /// The first stored matches.
    pub fn page(&self, filter: impl Into<Filter>, limit: usize) -> Result<Page> {
        self.page_of(&filter.into(), limit)
    }

    fn page_of(&self, filter: &Filter, limit: usize) -> Result<Page> {
        self.get(&format!("/v1/events?limit={limit}&{}", filter.query_string()))
    }

    /// Passes on every stored match, in order.
    pub fn each_event(
        &self,
        filter: impl Into<Filter>,
        mut each: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        let (mut filter, mut end) = (filter.into(), None);
        loop {
            let page = self.page_of(&filter, PAGE_EVENTS)?;
            page.events.into_iter().try_for_each(&mut each)?;
            let Some(next) = page.next else { return Ok(()) };
            // A busy session would otherwise keep a slow reader going for ever.
            if next >= *end.insert(end.map_or_else(|| self.sync_for(&filter), Ok)?) {
                return Ok(());
            }
            filter.after = next;
        }
    }

    /// Passes on every match after that `seq`, as it happens and across restarts of the daemon.
    /// Returns when `each` breaks or, if the filter names a session, when that has ended.
    pub fn follow(
        &self,
        filter: impl Into<Filter>,
        after: u64,
        mut each: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut filter = filter.into();
        filter.after = filter.after.max(after);
        if filter.conditions.iter().any(|condition| condition.starts_with("session=")) {
            filter.conditions.push("until=ended".into());
        }
        let mut last_seen = Instant::now();
        loop {
            match self.send("GET", &format!("/v1/events/stream?{}", filter.query_string()), &[]) {
                Ok(stream) => {
                    if read_stream(stream, &mut filter.after, &mut each)?.is_break() {
                        return Ok(());
                    }
                    last_seen = Instant::now();
                }
                Err(error) if is_unreachable(&error) && last_seen.elapsed() < RESTART_TIME => {}
                Err(error) => return Err(error),
            }
            std::thread::sleep(RECONNECT_PAUSE);
        }
    }

    fn call<T: DeserializeOwned>(&self, method: &str, path: &str, body: &[u8]) -> Result<T> {
        let answer = self.read_rest(self.send(method, path, body)?)?;
        serde_json::from_slice(&answer).map_err(|error| match error.is_eof() {
            true => self.unreachable(ErrorKind::UnexpectedEof.into()),
            false => anyhow!(error).context(format!("cannot understand the answer to {path}")),
        })
    }

    /// Returns the body of a successful answer.
    fn send(&self, method: &str, path: &str, body: &[u8]) -> Result<BufReader<Connection>> {
        let mut stream = self.open(path)?;
        let head = format!(
            "{}content-type: application/json\r\ncontent-length: {}\r\n\r\n",
            self.address.head(method, path),
            body.len()
        );
        let sent =
            stream.write_all(&[head.as_bytes(), body].concat()).and_then(|()| stream.flush());
        Ok(self.receive(stream, sent)?.1)
    }

    fn open(&self, path: &str) -> Result<Connection> {
        if !path.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!("`{path}` is not a valid path for a request");
        }
        let stream =
            Connection::open(&self.address, path, chosen_patience()?.unwrap_or(self.patience));
        stream.map_err(|cause| self.unreachable(cause))
    }

    /// Returns the head and the body of a successful answer.
    fn receive(
        &self,
        stream: Connection,
        sent: io::Result<()>,
    ) -> Result<(String, BufReader<Connection>)> {
        let mut answer = BufReader::with_capacity(64 << 10, stream);
        Ok((self.await_success(&mut answer, sent)?, answer))
    }

    /// Returns the head of an answer that is no refusal.
    fn await_success(&self, answer: &mut impl BufRead, sent: io::Result<()>) -> Result<String> {
        // The daemon may refuse before it has read it all, and its answer then says why.
        if let Err(cause) = sent
            && cause.kind() == ErrorKind::TimedOut
        {
            return Err(self.unreachable(cause));
        }
        let (status, head) = read_head(answer).map_err(|cause| self.unreachable(cause))?;
        if status < 300 {
            return Ok(head);
        }
        let refused = Refused::deserialize(&mut serde_json::Deserializer::from_reader(answer));
        let detail = format!("the daemon answered {status}");
        Err(refused
            .unwrap_or(Refused { status, detail, errno: None, violations: Vec::new() })
            .into())
    }

    fn read_rest(&self, answer: impl Read) -> Result<Vec<u8>> {
        let (mut body, mut answer) = (Vec::new(), answer.take(MAX_ANSWER_BYTES));
        answer.read_to_end(&mut body).map_err(|cause| self.unreachable(cause))?;
        ensure!(answer.limit() > 0, "the answer is larger than {} MiB", MAX_ANSWER_BYTES >> 20);
        Ok(body)
    }

    fn unreachable(&self, cause: io::Error) -> anyhow::Error {
        Unreachable { address: self.address.clone(), cause }.into()
    }
}

/// Reads the whole head of an answer, and gives its status too.
fn read_head(answer: &mut impl BufRead) -> io::Result<(u16, String)> {
    let (mut head, mut answer) = (String::new(), answer.take(MAX_HEAD_BYTES));
    while !head.ends_with("\r\n\r\n") {
        if answer.read_line(&mut head)? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"));
        }
    }
    let status = head.strip_prefix("HTTP/").and_then(|head| head.split(' ').nth(1)?.parse().ok());
    Ok((
        status.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its answer is not HTTP"))?,
        head,
    ))
}

/// Breaks if there is no more to follow; continues if the connection was lost.
fn read_stream(
    mut stream: impl BufRead,
    after: &mut u64,
    each: &mut impl FnMut(Event) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let (mut line, mut is_problem) = (String::new(), false);
    while stream.read_line(&mut line).is_ok() && line.ends_with('\n') {
        match line.trim_end().split_once(": ") {
            Some(("event", "end")) => return Ok(ControlFlow::Break(())),
            Some(("event", "problem")) => is_problem = true,
            Some(("data", json)) if is_problem => bail!(serde_json::from_str::<Refused>(json)?),
            Some(("data", json)) => {
                let event: Event = serde_json::from_str(json).context("cannot read an event")?;
                *after = event.seq;
                if each(event).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            _ => {}
        }
        line.clear();
    }
    Ok(ControlFlow::Continue(()))
}
