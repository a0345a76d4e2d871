//! Addresses, ranges, host names and unix sockets. They are only data here: nothing is sent.

use crate::world::World;
use fence_daemon::judge::{Act, Standing};
use fence_daemon::policy::parse_peer;

fn allowing(entries: &str) -> World {
    World::new(&format!("[allow]\nconnect = [{entries}]"))
}

#[test]
fn an_address_without_a_port_means_every_port() {
    allowing("'192.0.2.1', '192.0.2.2:443', '[::1]:6379', '2001:db8::1'")
        .expect("allow", &["connect 192.0.2.1:1", "connect 192.0.2.2:443", "connect [::1]:6379"])
        .expect("allow", &["connect [2001:db8::1]:80"])
        .expect("default-connect", &["connect 192.0.2.2:444", "connect [::1]:80"]);
}

#[test]
fn a_range_ends_exactly_at_its_length() {
    allowing("'10.0.0.0/8:5432', '172.16.0.0/12', '[fd00::]/7:80', '[2001:db8::/33]'")
        .expect("allow", &["connect 10.255.0.1:5432", "connect 172.31.255.255:1"])
        .expect("allow", &["connect [fc00::1]:80", "connect [2001:db8:7fff::]:1"])
        .expect("default-connect", &["connect 11.0.0.0:5432", "connect 10.0.0.1:5433"])
        .expect("default-connect", &["connect 172.32.0.0:1", "connect [2001:db8:8000::]:1"]);
}

#[test]
fn a_mapped_address_is_the_ipv4_one() {
    World::denying("connect = ['192.0.2.1', '[::ffff:192.0.2.2]']")
        .expect("no", &["connect [::ffff:192.0.2.1]:80", "connect 192.0.2.2:80"]);
}

#[test]
fn a_star_is_any_address_but_no_unix_socket() {
    allowing("'*:443'")
        .expect("allow", &["connect 192.0.2.1:443", "connect [::1]:443", "lookup a.example"])
        .expect("default-connect", &["connect 192.0.2.1:80", "unix /run/x"]);
    allowing("'unix:*'")
        .expect("allow", &["unix /run/x", "unix @x"])
        .expect("default-connect", &["connect 192.0.2.1:443"]);
}

#[test]
fn unix_sockets_are_named_by_path_or_abstract_name() {
    allowing("'unix:~/agent.sock', 'unix:/run/ssh-*/agent', 'unix:@bus-*'")
        .expect("allow", &["unix ~/agent.sock", "unix /run/ssh-1/agent", "unix @bus-a/b"])
        .expect("default-connect", &["unix ~/agent.sock2", "unix @other", "unix /bus-a"]);
}

#[test]
fn host_names_ignore_case_and_a_last_dot_and_a_star_needs_a_label() {
    allowing("'API.example.com:443', '*.example.org:443'")
        .expect("allow", &["lookup api.EXAMPLE.com.", "lookup a.b.example.org"])
        .expect("allow", &["connect api.example.com -> 192.0.2.1:443"])
        .expect("default-connect", &["connect api.example.com -> 192.0.2.1:80"])
        .expect("default-connect", &["lookup example.org", "lookup badexample.org"])
        .expect("default-connect", &["lookup x.api.example.com", "lookup api.example.com.evil"]);
}

#[test]
fn a_denied_address_beats_an_allowed_name() {
    World::new("[allow]\nconnect = 'a.example'\n[[deny]]\nid = 'no'\nconnect = '192.0.2.0/24'")
        .expect("no", &["connect a.example -> 192.0.2.1:443"]);
}

#[test]
fn the_resolver_is_told_which_names_to_forward_and_which_ports_to_open() {
    let text = "[allow]\nconnect = ['*.example.org:443', '*.example.org:22', 'all.example']\n\
                [[deny]]\nid = 'no'\nconnect = ['bad.example.org', '*.example.org:22']";
    let rules = World::new(text).0.bound().host_rules();
    let decide = |name| (rules.decide(name).forward, rules.decide(name).ports);
    assert_eq!(decide("a.example.org"), (true, vec![443]));
    assert_eq!(decide("all.example"), (true, vec![0]));
    assert_eq!(decide("bad.example.org"), (false, vec![]));
    assert_eq!(decide("other.example"), (false, vec![]));
}

#[test]
fn self_is_only_what_the_session_listens_on_and_a_closed_port_is_no_violation() {
    let rule = |world: &World, standing, sent| {
        let peer = "127.0.0.1:8080".parse().unwrap();
        world.judge(Act::Connect { peer, host: None, standing, sent }).rule.map(|id| id.to_string())
    };
    let own = allowing("'self'");
    assert_eq!(rule(&own, Standing::Own, true), None);
    assert_eq!(rule(&own, Standing::Nobody, true), None);
    assert_eq!(rule(&own, Standing::Stranger, false), None);
    assert_eq!(rule(&own, Standing::Stranger, true).unwrap(), "default-connect");
    assert_eq!(rule(&allowing(""), Standing::Own, true).unwrap(), "default-connect");
    let denied = World::denying("connect = '127.0.0.1:8080'");
    for (standing, sent) in
        [(Standing::Own, true), (Standing::Nobody, true), (Standing::Stranger, false)]
    {
        assert_eq!(rule(&denied, standing, sent).unwrap(), "no");
    }
}

#[test]
fn listening_has_its_own_list() {
    World::new("[allow]\nlisten = ['127.0.0.1', '[::1]:80']\nconnect = '*'")
        .expect(
            "allow",
            &["listen 127.0.0.1:0", "listen [::1]:80", "listen 0.0.0.0:80", "listen [::]:80"],
        )
        .expect("default-listen", &["listen 192.0.2.1:80", "listen [::1]:81"]);
    World::new("[allow]\nlisten = ['192.0.2.1', '[::1]:80']")
        .expect("default-listen", &["listen 0.0.0.0:80", "listen [::]:81"]);
}

#[test]
fn an_address_is_read_in_each_spelling_that_programs_take() {
    for text in [
        "192.0.2.1:80",
        "3221225985:80",
        "0xc0.0.0x201:80",
        "0300.0.2.1:80",
        "[::ffff:c000:201]:80",
    ] {
        assert_eq!(parse_peer(text).unwrap().to_string(), "192.0.2.1:80", "{text}");
    }
    assert_eq!(parse_peer("[fe80::1%eth0]:80").unwrap().to_string(), "[fe80::1]:80");
    assert!(parse_peer("256.0.0.1").is_err() && parse_peer("1.2.3.256").is_err());
}
