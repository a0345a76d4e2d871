//! What a lookup gets, and what it opens.

use super::gated::GatedAddresses;
use super::share::Share;
use super::system::System;
use super::upstream;
use fence_policy::{HostDecision, HostRules};

use fence_common::maps::Effect;
use fence_common::message::MAX_GRANT_SECONDS;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use parking_lot::{Mutex, MutexGuard, RwLock};
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

/// Programs connect a while after they look up, and some keep an answer past its time.
const GRACE_SECONDS: u32 = 120;
const FOR_GOOD: u32 = u32::MAX;
const LOCAL_TTL: u32 = 60;
const MAX_ALIAS_HOPS: usize = 16;
const MAX_KNOWN_ALIASES: usize = 4096;
/// Connections to any further address go by the gateway, which only costs time.
const MAX_DIRECT: usize = 512;
const MAX_NAME_BYTES: usize = 255;
const PAYLOAD_BYTES: u16 = 1232;
const ALL_PORTS: u16 = 0;

/// Takes what the resolver has found to the record and to the rules on addresses.
pub trait Reporter: Send + Sync {
    /// `errno` is 0 unless the lookup is refused.
    fn lookup(&self, name: &str, asker: SocketAddr, errno: i32);

    /// `peer` is an address of `name` for that long. Port 0 is every port.
    fn grant(&self, name: &str, peer: SocketAddr, effect: Effect, seconds: u32);

    /// Takes a grant back.
    fn forget(&self, peer: SocketAddr);

    /// For that long, connections to this address need not go by the gateway. `None` takes it back.
    fn mark_direct(&self, _address: IpAddr, _seconds: Option<u32>) {}

    /// The session's rules, if they have changed since the last call. It is asked before each lookup,
    /// and not again until that has been reported.
    fn new_rules(&self) -> Option<HostRules> {
        None
    }
}

pub struct Answerer {
    rules: RwLock<HostRules>,
    planning: Mutex<()>,
    pub system: System,
    reporter: Box<dyn Reporter>,
    /// A canonical name to the allowed name that led to it. Some programs go on to ask for it.
    aliases: Mutex<HashMap<String, String>>,
    share: Mutex<Share>,
    gated: GatedAddresses,
    direct: Mutex<HashSet<IpAddr>>,
}

pub enum Plan {
    Reply(Message),
    Forward(Lookup),
}

/// A lookup that may go upstream.
pub struct Lookup {
    /// The name by which the policy knows it.
    name: String,
    /// What to ask for, in turn, until one exists.
    tries: Vec<Name>,
    asker: SocketAddr,
}

impl Answerer {
    pub fn new(rules: HostRules, system: System, reporter: Box<dyn Reporter>) -> Self {
        let (planning, aliases, share, gated, direct) = Default::default();
        Self { rules: rules.into(), planning, system, reporter, aliases, share, gated, direct }
    }

    /// The rules stay as they are until the guard is dropped.
    fn renew_rules(&self) -> MutexGuard<'_, ()> {
        let planning = self.planning.lock();
        if let Some(rules) = self.reporter.new_rules() {
            *self.rules.write() = rules;
        }
        planning
    }

    /// Records the lookup and decides it, without waiting for anyone.
    pub fn plan(&self, question: &Message, asker: SocketAddr) -> Plan {
        let query = match &question.queries[..] {
            [query]
                if question.metadata.op_code == OpCode::Query
                    && query.query_class == DNSClass::IN =>
            {
                query
            }
            _ => return Plan::Reply(reply_to(question, ResponseCode::NotImp)),
        };
        let (asked, _planning) = (text(&query.name), self.renew_rules());
        if let Some(addresses) = self.about_this_machine(&asked) {
            return Plan::Reply(local_reply(question, &addresses));
        }
        let is_reverse =
            query.query_type == RecordType::PTR && query.name.parse_arpa_name().is_ok();
        if is_reverse && !self.opens(&asked) {
            // Servers and runtimes do this for their own addresses all the time. Nothing leaves.
            return Plan::Reply(local_reply(question, &[]));
        }
        let lookup = self.identify(&query.name, &asked, asker);
        let decision = self.decide(&lookup.name);
        // Before it is forwarded, since the session may end before the answer comes.
        self.reporter.lookup(&lookup.name, asker, if decision.forward { 0 } else { libc::EPERM });
        if !decision.forward {
            return Plan::Reply(local_reply(question, &[]));
        }
        let listed = self.system.listed(&asked);
        if listed.is_empty() {
            return Plan::Forward(lookup);
        }
        listed.iter().for_each(|&address| self.grant(&lookup.name, &decision, address, FOR_GOOD));
        Plan::Reply(local_reply(question, &listed))
    }

    /// The addresses of `localhost` and of the machine's own name, which are no secret and open
    /// nothing. A name that the policy has an entry for is treated like any other.
    fn about_this_machine(&self, name: &str) -> Option<Vec<IpAddr>> {
        let loopback = || vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let is_localhost = name == "localhost" || name.ends_with(".localhost");
        if !is_localhost && (name != self.system.own_name || self.is_named(name)) {
            return None;
        }
        let listed = self.system.listed(name);
        let addresses = if listed.is_empty() { loopback() } else { listed };
        if self.is_named(name) {
            let decision = self.decide(name);
            addresses.iter().for_each(|&address| self.grant(name, &decision, address, FOR_GOOD));
        }
        Some(addresses)
    }

    /// Finds the allowed name that the asked one stands for: itself, the one whose alias it is, or
    /// itself with one of the host's search suffixes.
    fn identify(&self, wire: &Name, asked: &str, asker: SocketAddr) -> Lookup {
        let suffixed = self.system.suffixes.iter().filter_map(|suffix| {
            let whole = wire.clone().append_domain(&Name::from_ascii(suffix).ok()?).ok()?;
            (!self.is_denied(&text(&whole))).then_some(whole)
        });
        let mut tries: Vec<Name> = suffixed.collect();
        if !self.opens(asked) && !self.is_denied(asked) {
            if let Some(name) = self.aliases.lock().get(asked) {
                return Lookup { name: name.clone(), tries: vec![wire.clone()], asker };
            }
            if let Some(whole) = tries.iter().find(|whole| self.is_allowed_by_name(whole, asked)) {
                return Lookup { name: text(whole), tries: vec![whole.clone()], asker };
            }
        }
        tries.insert(if asked.contains('.') { 0 } else { tries.len() }, wire.clone());
        Lookup { name: asked.to_owned(), tries, asker }
    }

    /// A wildcard over a suffix would take in every name there is, so it counts only for one label.
    fn is_allowed_by_name(&self, whole: &Name, asked: &str) -> bool {
        let sibling = format!("-.{}", text(&whole.base_name()));
        self.opens(&text(whole)) && !(asked.contains('.') && self.opens(&sibling))
    }

    fn decide(&self, name: &str) -> HostDecision {
        self.rules.read().decide(name)
    }

    fn opens(&self, name: &str) -> bool {
        !self.decide(name).ports.is_empty()
    }

    fn is_denied(&self, name: &str) -> bool {
        self.decide(name).denied_ports.contains(&ALL_PORTS)
    }

    /// Whether the rules treat it unlike a name that they do not mention.
    fn is_named(&self, name: &str) -> bool {
        self.decide(name) != self.decide("")
    }

    /// Blocks on the upstream.
    pub fn forward(&self, question: &Message, lookup: &Lookup) -> Message {
        let query = &question.queries[0];
        let mut reply = reply_to(question, ResponseCode::NXDomain);
        for name in &lookup.tries {
            reply = self.follow(question, lookup, name);
            if reply.metadata.response_code != ResponseCode::NXDomain {
                for record in reply.answers.iter_mut().filter(|record| record.name == *name) {
                    record.name = query.name.clone();
                }
                break;
            }
        }
        let decision = self.decide(&lookup.name);
        for record in &reply.answers {
            if let Some(address) = record.data.ip_addr() {
                let seconds = record.ttl.saturating_add(GRACE_SECONDS).min(MAX_GRANT_SECONDS);
                self.route(&lookup.name, &decision, address, seconds);
                self.grant(&lookup.name, &decision, address, seconds);
            }
        }
        reply
    }

    /// Lets an address on one of the gateway's ports be reached without it, if none of its hosts is there.
    fn route(&self, name: &str, decision: &HostDecision, address: IpAddr, seconds: u32) {
        if self.rules.read().gated.is_empty() {
            return;
        }
        let rules = self.rules.read().clone();
        let take_back = |address: IpAddr| self.reporter.mark_direct(address, None);
        let has_port = |port: Option<u16>| {
            decision.ports.is_empty()
                || decision.ports.iter().any(|&it| it == ALL_PORTS || Some(it) == port)
        };
        if rules.gated.iter().any(|host| host.matches_name(name)) {
            let _alone = self.direct.lock();
            self.gated.add(address);
            take_back(address);
        } else if rules.gated.iter().any(|host| has_port(host.port))
            // A name below such a domain could have any address.
            && !rules.gated.iter().any(|host| matches!(host.peer, fence_policy::Peer::Below(_)))
        {
            let mut direct = self.direct.lock();
            if (direct.len() < MAX_DIRECT || direct.contains(&address))
                && self.gated.lacks(address, &rules, &self.system, take_back)
            {
                direct.insert(address);
                self.reporter.mark_direct(address, Some(seconds));
            }
        }
    }

    /// Keeps only the records on the chain of aliases from `name`, and finishes a chain that the
    /// upstream left open.
    fn follow(&self, question: &Message, lookup: &Lookup, name: &Name) -> Message {
        let kind = question.queries[0].query_type;
        let failure = reply_to(question, ResponseCode::ServFail);
        let ask = |name: &Name| upstream::ask(&self.system.servers, name, kind);
        let Some(mut found) = ask(name) else { return failure };
        let (mut chain, mut name) = (Vec::new(), name.clone());
        for _ in 0..MAX_ALIAS_HOPS {
            chain.extend(found.answers.extract_if(.., |record| record.name == name));
            let target = chain.iter().find_map(|record| match &record.data {
                RData::CNAME(target) if record.name == name => Some(target.0.clone()),
                _ => None,
            });
            let Some(target) = target.filter(|_| kind != RecordType::CNAME) else {
                let mut reply = reply_to(question, found.metadata.response_code);
                reply
                    .add_answers(chain)
                    .add_authorities(found.authorities.into_iter().filter(is_soa));
                return reply;
            };
            name = target;
            if self.is_denied(&text(&name)) {
                self.reporter.lookup(&text(&name), lookup.asker, libc::EPERM);
                return reply_to(question, ResponseCode::NXDomain);
            }
            self.remember_alias(&name, &lookup.name);
            // A server that recurses has followed it already.
            let is_open = !found.metadata.recursion_available
                && found.metadata.response_code == ResponseCode::NoError
                && !found.authorities.iter().any(is_soa)
                && !found.answers.iter().any(|record| record.name == name);
            if is_open {
                let Some(rest) = ask(&name) else { break };
                found = rest;
            }
        }
        failure
    }

    fn remember_alias(&self, canonical: &Name, allowed: &str) {
        let mut aliases = self.aliases.lock();
        if aliases.len() == MAX_KNOWN_ALIASES {
            aliases.clear();
        }
        aliases.insert(text(canonical), allowed.to_owned());
    }

    pub fn grant_listed_hosts(&self) {
        let _planning = self.renew_rules();
        for (name, address) in self.system.hosts.iter().filter(|(name, _)| self.is_named(name)) {
            self.grant(name, &self.decide(name), *address, FOR_GOOD);
        }
    }

    /// Rules on addresses are not looked at: the hooks let them beat any grant.
    fn grant(&self, name: &str, decision: &HostDecision, address: IpAddr, seconds: u32) {
        let opened = decision.ports.iter().map(|&port| (port, Effect::OPENS));
        let closed = decision.denied_ports.iter().map(|&port| (port, Effect::CLOSES));
        for (port, effect) in [(ALL_PORTS, Effect::NAMES)].into_iter().chain(opened).chain(closed) {
            let (peer, mut share) = (SocketAddr::new(address, port), self.share.lock());
            self.reporter.grant(name, peer, effect, seconds);
            if seconds != FOR_GOOD {
                let now = Instant::now();
                let outgoing = share.add(peer, now, now + Duration::from_secs(seconds.into()));
                outgoing.into_iter().for_each(|peer| self.reporter.forget(peer));
            }
        }
    }
}

fn is_soa(record: &Record) -> bool {
    record.record_type() == RecordType::SOA
}

/// A name as rules see it. A label may hold any byte, and a dot inside one must not pass for the
/// edge of an allowed domain.
fn text(name: &Name) -> String {
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte.to_ascii_lowercase()).to_string(),
        false => format!("\\{byte:03}"),
    };
    let labels: Vec<String> = name.iter().map(|label| label.iter().map(spell).collect()).collect();
    let mut text = if labels.is_empty() { ".".into() } else { labels.join(".") };
    text.split_off(text.len().saturating_sub(MAX_NAME_BYTES))
}

pub fn parse(packet: &[u8]) -> Option<Message> {
    Message::from_vec(packet)
        .ok()
        .filter(|message| message.metadata.message_type == MessageType::Query)
}

pub fn reply_to(question: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(question.metadata.id, question.metadata.op_code, code);
    reply.metadata.recursion_desired = question.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.add_queries(question.queries.first().cloned());
    if question.edns.is_some() {
        reply.edns.insert(Edns::new()).set_max_payload(PAYLOAD_BYTES);
    }
    reply
}

/// With no address, the name does not exist.
fn local_reply(question: &Message, addresses: &[IpAddr]) -> Message {
    let code = if addresses.is_empty() { ResponseCode::NXDomain } else { ResponseCode::NoError };
    let (mut reply, query) = (reply_to(question, code), &question.queries[0]);
    let record =
        |&address: &IpAddr| Record::from_rdata(query.name.clone(), LOCAL_TTL, address.into());
    let records = addresses.iter().map(record);
    reply.add_answers(records.filter(|record: &Record| record.record_type() == query.query_type));
    reply
}

/// A reply that does not fit is marked as cut, and the asker comes back over TCP.
pub fn encode(reply: &Message, room: usize) -> Vec<u8> {
    let whole = reply.to_vec().ok().filter(|packet| packet.len() <= room);
    whole.or_else(|| reply.truncate().to_vec().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests;
