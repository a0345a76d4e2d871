//! Streaming files and folders to and from a session.

use super::connection::Connection;
use super::{Client, escape, session_path};
use anyhow::{Context, Result};
use fence_model::Uploaded;
use serde::Deserialize;
use std::io::{self, BufReader, BufWriter, Read, Write};

const CHUNK_BYTES: usize = 256 << 10;

/// A path in a session, as a request names it.
pub struct Route(String);

impl Route {
    pub fn file(session: &str, path: &str) -> Self {
        Self(format!("{}/files?path={}", session_path(session), escape(path)))
    }

    pub fn folder(session: &str, path: &str) -> Self {
        Self(format!("{}/archive?path={}", session_path(session), escape(path)))
    }

    pub fn with(self, name: &str, value: Option<impl ToString>) -> Self {
        match value {
            Some(value) => Self(format!("{}&{name}={}", self.0, escape(&value.to_string()))),
            None => self,
        }
    }
}

/// Reading it fails if it ends before the length that it has stated.
pub struct Download {
    head: String,
    body: BufReader<Connection>,
    left: Option<u64>,
}

impl Download {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        Some(headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim())
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) || buffer.is_empty() {
            return Ok(0);
        }
        let length = self.body.read(buffer)?;
        self.left = self.left.map(|left| left.saturating_sub(length as u64));
        match (length, self.left) {
            (0, Some(left)) => Err(io::Error::other(format!("it broke off {left} bytes early"))),
            _ => Ok(length),
        }
    }
}

impl Client {
    /// For the routes that do not answer in JSON, such as `/metrics`.
    pub fn get_text(&self, path: &str) -> Result<String> {
        Ok(String::from_utf8(self.read_rest(self.download(&Route(path.into()))?)?)?)
    }

    pub fn download(&self, Route(path): &Route) -> Result<Download> {
        let mut stream = self.open(path)?;
        let head = self.address.head("GET", path) + "\r\n";
        let sent = stream.write_all(head.as_bytes()).and_then(|()| stream.flush());
        let (head, body) = self.receive(stream, sent)?;
        let mut download = Download { head, body, left: None };
        download.left = download.header("content-length").and_then(|length| length.parse().ok());
        Ok(download)
    }

    /// Sends what `write` writes. If that fails, the daemon sees an upload that was cut off.
    pub fn upload(
        &self,
        Route(path): &Route,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Uploaded> {
        let mut chunks = Chunks { stream: self.open(path)?, sent: Ok(()) };
        // Only HTTP/1.1 can send a body whose length is not known.
        let head = self.address.head("PUT", path).replacen(" HTTP/1.0\r", " HTTP/1.1\r", 1);
        let host = if head.contains("\nhost: ") { "" } else { "host: fence\r\n" };
        let head = format!(
            "{head}{host}connection: close\r\ntransfer-encoding: chunked\r\nexpect: 100-continue\r\n\r\n"
        );
        let asked = chunks.stream.write_all(head.as_bytes()).and_then(|()| chunks.stream.flush());
        // A refusal can be lost if it comes while the body is being sent.
        self.await_success(&mut BufReader::with_capacity(1, &mut chunks.stream), asked)?;
        let mut body = BufWriter::with_capacity(CHUNK_BYTES, &mut chunks);
        let written = write(&mut body).and_then(|()| Ok(body.flush()?));
        drop(body.into_parts());
        let Chunks { mut stream, mut sent } = chunks;
        if sent.is_ok() {
            written?;
            sent = stream.write_all(b"0\r\n\r\n").and_then(|()| stream.flush());
        }
        let answer = &mut serde_json::Deserializer::from_reader(self.receive(stream, sent)?.1);
        Uploaded::deserialize(answer).context("cannot understand the daemon's answer")
    }
}

struct Chunks {
    stream: Connection,
    /// Tells a failure of the connection from one of whatever is being read.
    sent: io::Result<()>,
}

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.sent.is_ok() && !bytes.is_empty() {
            let size = format!("{:x}\r\n", bytes.len());
            self.sent = self.stream.write_all(&[size.as_bytes(), bytes, b"\r\n"].concat());
        }
        self.sent.as_ref().map(|()| bytes.len()).map_err(|error| error.kind().into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
