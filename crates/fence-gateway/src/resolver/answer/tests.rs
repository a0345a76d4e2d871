use super::*;
use fence_model::Mode;
use fence_policy::{Bound, BoundRule, Peer, PeerPattern};
use hickory_proto::op::Query;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const ASKER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

struct Silent;

impl Reporter for Silent {
    fn lookup(&self, _: &str, _: SocketAddr, _: i32) {}
    fn grant(&self, _: &str, _: SocketAddr, _: Effect, _: u32) {}
    fn forget(&self, _: SocketAddr) {}
}

fn pattern(name: &&str) -> PeerPattern {
    let below = name.strip_prefix("*.").map(|domain| Peer::Below(domain.into()));
    PeerPattern { peer: below.unwrap_or_else(|| Peer::Host((*name).into())), port: None }
}

fn answerer(mode: Mode, allowed: &[&str], denied: &[&str]) -> Answerer {
    let rule = BoundRule {
        connect: denied.iter().map(pattern).collect(),
        always: true,
        ..BoundRule::default()
    };
    let connect = allowed.iter().map(pattern).collect();
    let bound = Bound { mode, connect, denies: vec![rule], ..Bound::default() };
    let system = System {
        suffixes: vec!["corp.test".into()],
        hosts: vec![("listed.test".into(), [192, 0, 2, 1].into())],
        own_name: "box".into(),
        ..System::default()
    };
    Answerer::new(bound.host_rules(), system, Box::new(Silent))
}

fn question(name: Name, kind: RecordType) -> Message {
    let mut question = Message::new(1, MessageType::Query, OpCode::Query);
    question.add_query(Query::query(name, kind));
    question
}

fn plan(answerer: &Answerer, name: &str, kind: RecordType) -> Plan {
    answerer.plan(&question(Name::from_ascii(format!("{name}.")).unwrap(), kind), ASKER)
}

/// The names that would go upstream.
fn sent(answerer: &Answerer, name: &str) -> Vec<String> {
    match plan(answerer, name, RecordType::A) {
        Plan::Forward(lookup) => lookup.tries.iter().map(text).collect(),
        Plan::Reply(_) => Vec::new(),
    }
}

#[test]
fn a_short_name_finds_its_allowed_long_form() {
    let answerer = answerer(Mode::Enforce, &["db.corp.test", "cache"], &[]);
    assert_eq!(sent(&answerer, "DB"), ["db.corp.test"]);
    assert_eq!(sent(&answerer, "cache"), ["cache.corp.test", "cache"]);
    assert!(sent(&answerer, "web").is_empty());
}

#[test]
fn a_wildcard_over_the_search_suffix_does_not_let_every_name_out() {
    let answerer = answerer(Mode::Enforce, &["*.corp.test"], &[]);
    assert_eq!(sent(&answerer, "db"), ["db.corp.test"]);
    assert!(sent(&answerer, "elsewhere.test").is_empty());
}

#[test]
fn audit_mode_forwards_all_but_what_is_always_denied() {
    let answerer = answerer(Mode::Audit, &[], &["secret.corp.test"]);
    assert_eq!(sent(&answerer, "any.test"), ["any.test", "any.test.corp.test"]);
    assert_eq!(sent(&answerer, "secret"), ["secret"]);
    assert!(sent(&answerer, "secret.corp.test").is_empty());
}

#[test]
fn local_names_are_answered_without_the_upstream() {
    let answerer = answerer(Mode::Enforce, &["listed.test"], &[]);
    let addresses = |name, kind| match plan(&answerer, name, kind) {
        Plan::Reply(reply) => {
            Vec::from_iter(reply.answers.iter().map(|record| record.data.to_string()))
        }
        Plan::Forward(_) => panic!("{name} went upstream"),
    };
    assert_eq!(addresses("listed.test", RecordType::A), ["192.0.2.1"]);
    assert_eq!(addresses("app.localhost", RecordType::AAAA), ["::1"]);
    assert_eq!(addresses("box", RecordType::A), ["127.0.0.1"]);
    assert!(addresses("1.2.0.192.in-addr.arpa", RecordType::PTR).is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn only_names_below_an_allowed_domain_go_upstream(
        labels in prop::collection::vec(r"(ok|OK|test|x|\.|\\|\x00){1,3}", 1..5),
    ) {
        let name = Name::from_labels(labels.iter().map(String::as_bytes)).unwrap();
        let is_below = labels.len() > 2 && labels[labels.len() - 2..].join("/").eq_ignore_ascii_case("ok/test");
        let plan = answerer(Mode::Enforce, &["*.ok.test"], &[]).plan(&question(name, RecordType::A), ASKER);
        prop_assert_eq!(matches!(plan, Plan::Forward(_)), is_below);
    }

    #[test]
    fn a_damaged_question_gets_a_whole_reply_or_none(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut packet = question(Name::from_ascii("a.test.").unwrap(), RecordType::A).to_vec().unwrap();
        damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut packet) = byte);
        if let Some(question) = parse(&packet) {
            let Plan::Reply(reply) = answerer(Mode::Enforce, &[], &[]).plan(&question, ASKER) else {
                panic!("it went upstream");
            };
            let reply = Message::from_vec(&encode(&reply, 512)).unwrap();
            prop_assert_eq!(reply.metadata.id, question.metadata.id);
        }
    }
}

#[test]
fn a_dot_inside_a_label_is_not_the_edge_of_a_domain() {
    let name = Name::from_labels([&b"data.ok"[..], b"test"]).unwrap();
    assert_eq!(text(&name), r"data\046ok.test");
}
