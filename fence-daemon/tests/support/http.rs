//! Plain HTTP to the daemon, without the project's own client.

use super::{Fence, patience};
use serde_json::Value;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    pub body: String,
}

impl Response {
    /// Sends one request on `stream` and reads to the end. Each of `headers` is `Name: value`.
    pub fn fetch(
        mut stream: impl Read + Write,
        method: &str,
        path: &str,
        headers: &[&str],
        body: &str,
    ) -> io::Result<Self> {
        // With HTTP/1.0 the reply is not chunked, and ends with the connection.
        let mut request = format!("{method} {path} HTTP/1.0\r\nHost: localhost\r\n");
        headers.iter().for_each(|header| request += &format!("{header}\r\n"));
        request += &format!("Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes())?;
        let reply = io::read_to_string(stream)?;
        let parse = || {
            let (head, body) = reply.split_once("\r\n\r\n")?;
            let status = head.split(' ').nth(1)?.parse().ok()?;
            Some(Self { status, head: head.into(), body: body.into() })
        };
        parse().ok_or_else(|| io::Error::other(format!("not an HTTP reply: {reply:?}")))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        Some(headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl Fence {
    /// Sends a POST and does not wait for its answer. The caller keeps the connection open.
    pub fn begin_post(&self, path: &str) -> UnixStream {
        let mut stream = self.connect().unwrap();
        write!(stream, "POST {path} HTTP/1.0\r\n\r\n").unwrap();
        stream
    }

    /// A connection to the daemon's socket, for streams and malformed requests.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(patience()))?;
        Ok(stream)
    }

    pub fn try_http(&self, method: &str, path: &str, body: &str) -> io::Result<Response> {
        Response::fetch(self.connect()?, method, path, &["Content-Type: application/json"], body)
    }

    #[track_caller]
    pub fn http(&self, method: &str, path: &str, body: &str) -> Response {
        self.try_http(method, path, body).unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.http("GET", path, "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Response {
        self.http("POST", path, &body.to_string())
    }

    /// The sum of the series whose names and labels start with this.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").body;
        let lines = text.lines().filter(|line| line.starts_with(series));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no series {series}"))
    }
}
