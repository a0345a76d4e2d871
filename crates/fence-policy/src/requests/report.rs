//! What a gateway says of one request, as the text of a record.

use super::{Fault, HttpRequest};
use std::fmt;

const VERSION: &str = "1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub request: HttpRequest,
    pub fault: Option<Fault>,
    /// That of the answer which the client got; 0 if it got none.
    pub status: u16,
    /// Those of the process as it connected, in case it has ended since.
    pub command: u32,
    pub call: u32,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { request, fault, status, command, call } = self;
        let fault = fault.map_or(0, |fault| fault as u32 + 1);
        write!(out, "{VERSION} {fault} {status} {command} {call} {request}")
    }
}

impl Report {
    pub fn parse(text: &str) -> Option<Self> {
        let [VERSION, fault, status, command, call, request] =
            Vec::from_iter(text.splitn(6, ' '))[..]
        else {
            return None;
        };
        let fault = match fault.parse::<usize>().ok()?.checked_sub(1) {
            Some(place) => Some(*Fault::ALL.get(place)?),
            None => None,
        };
        let (status, command, call) =
            (status.parse().ok()?, command.parse().ok()?, call.parse().ok()?);
        Some(Self { request: HttpRequest::parse(request).ok()?, fault, status, command, call })
    }
}
