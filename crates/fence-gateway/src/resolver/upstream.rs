//! Asking the host's name servers.

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use rustix::rand::GetRandomFlags;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

const TRY_TIME: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

/// The first definite answer. The query is made afresh, so that only the name and type leave.
pub fn ask(servers: &[SocketAddr], name: &Name, kind: RecordType) -> Option<Message> {
    let is_definite = |reply: &Message| {
        matches!(reply.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain)
    };
    let tries = servers.iter().cycle().take(ROUNDS * servers.len());
    tries.filter_map(|&server| ask_one(server, name, kind).ok()).find(is_definite)
}

fn ask_one(server: SocketAddr, name: &Name, kind: RecordType) -> io::Result<Message> {
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, GetRandomFlags::empty())?;
    let mut query = Message::new(u16::from_ne_bytes(id), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name.to_lowercase(), kind));
    let packet = query.to_vec().map_err(io::Error::other)?;
    match by_udp(server, &query, &packet) {
        Ok(reply) if !reply.metadata.truncation => Ok(reply),
        Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error),
        _ => by_tcp(server, &query, &packet),
    }
}

fn by_udp(server: SocketAddr, query: &Message, packet: &[u8]) -> io::Result<Message> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.send(packet)?;
    let (deadline, mut buffer) = (Instant::now() + TRY_TIME, [0; 4096]);
    loop {
        // No time left is an error here, which ends the wait.
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let length = socket.recv(&mut buffer)?;
        if let Some(reply) = reply_to(query, &buffer[..length]) {
            return Ok(reply);
        }
    }
}

fn by_tcp(server: SocketAddr, query: &Message, packet: &[u8]) -> io::Result<Message> {
    let mut stream = TcpStream::connect_timeout(&server, TRY_TIME)?;
    stream.set_read_timeout(Some(TRY_TIME))?;
    write_framed(&mut stream, packet)?;
    reply_to(query, &read_framed(&mut stream)?).ok_or(ErrorKind::InvalidData.into())
}

fn reply_to(query: &Message, packet: &[u8]) -> Option<Message> {
    const TRUNCATED: u8 = 0x02;
    let reply = Message::from_vec(packet).ok().or_else(|| {
        // A server may cut a long answer in the middle of a record.
        let &[high, low, flags] = packet.first_chunk()?;
        let mut cut = query.truncate().into_response();
        cut.metadata.id = u16::from_be_bytes([high, low]);
        (flags & TRUNCATED != 0).then_some(cut)
    })?;
    let is_reply = reply.metadata.message_type == MessageType::Response
        && reply.metadata.id == query.metadata.id
        && reply.queries == query.queries;
    is_reply.then_some(reply)
}

pub fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut packet = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut packet)?;
    Ok(packet)
}

pub fn write_framed(stream: &mut TcpStream, packet: &[u8]) -> io::Result<()> {
    let length = u16::try_from(packet.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), packet].concat())
}
