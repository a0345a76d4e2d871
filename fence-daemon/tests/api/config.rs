//! The daemon's config file.

use fence_daemon::config::{Config, NatsConfig};

const SHIPPED: &str = include_str!("../../../deploy/fence.toml");

fn load(text: impl AsRef<[u8]>) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("fence.toml");
    std::fs::write(&path, text).unwrap();
    let place = format!("{}/", folder.path().display());
    Config::load(&path).map_err(|error| format!("{error:#}").replace(&place, ""))
}

#[test]
fn the_shipped_file_opens_the_socket_to_a_group_and_tcp_to_loopback_only() {
    let config = load(SHIPPED).unwrap();
    assert_eq!(config.socket_group.as_deref(), Some("fence"));
    assert!(config.listen.unwrap().ip().is_loopback());
    assert!(config.metrics.sessions && config.metrics.listen.is_none());
    let metrics = Default::default();
    assert_eq!(Config { socket_group: None, listen: None, metrics, ..config }, Config::default());
}

#[test]
fn every_setting_that_the_shipped_file_shows_is_valid_and_its_defaults_are_true() {
    let is_setting = |line: &&str| line.starts_with(|c: char| c.is_alphabetic() || c == '[');
    let lines =
        SHIPPED.lines().map(|line| line.strip_prefix('#').filter(is_setting).unwrap_or(line));
    let config = load(lines.collect::<Vec<_>>().join("\n")).unwrap();
    let default = Config::default();
    assert_eq!(config.token_path(), default.token_path());
    assert_eq!((config.socket, config.state_dir), (default.socket, default.state_dir));
    assert_eq!((config.policy_dir, config.ring_size), (default.policy_dir, default.ring_size));
    assert_eq!(config.store, default.store);
    assert_eq!(config.attach.len(), 1);
    let (nats, default) = (config.nats.unwrap(), NatsConfig::new(""));
    assert_eq!((nats.stream, nats.subject), (default.stream, default.subject));
    assert_eq!((nats.verdicts, nats.allowed_reads), (default.verdicts, default.allowed_reads));
}

#[test]
fn an_error_names_its_line_and_cause() {
    let cases = [
        ("\nsockt = 'x'", "2: unknown key `sockt`; the nearest is `socket`"),
        ("[store]\n\nmax_sise = 1", "3: unknown key `max_sise`; the nearest is `max_size`"),
        ("version = 2", "1: this release reads version 1, not 2"),
        ("\r\n\r\nlisten = 'localhost'\r\n", "3: `localhost` is not an address and port"),
        ("\nring_size = '5KiB'", "2: ring_size must be a power of two"),
        ("[store]\nmax_size = '1.5GiB'", "2: `1.5GiB` is not a size"),
        ("[store]\nmax_size = '99999999999TiB'", "2: `99999999999TiB` is not a size that fits"),
        ("[store]\nmax_size = -1", "2: expected a size"),
        ("[store]\nmax_age = 'soon'", "2: `soon` is not a duration"),
        ("\nbpf_lsm = false", "2: invalid type: boolean `false`, expected `auto` or `off`"),
        ("\nbpf_lsm = 'on'", "2: unknown variant `on`, expected `auto` or `off`"),
        ("[[attach]]\ncgroup = 'a'\nmode = true", "3: expected a word in quotes"),
        ("\nstate_dir = ''", "2: a path cannot be empty"),
        ("\n\nsocket = 'unclosed", "3: "),
        ("socket = '/a'\nsocket = '/b'", "2: duplicate key"),
        ("\n[nats]\nstream = 'S'", "2: missing field `url`"),
        ("[nats]\nurl = 'http://user:hunter2@h'", "2: the NATS URL is not like"),
        ("[nats]\nurl = 'nats://h'\nsubject = 'a.>'", "3: `a.>` must be letters"),
        (
            "\n[nats]\nurl = 'nats://h'\ncert_file = '/c'",
            "2: NATS needs `cert_file` and `key_file`",
        ),
        (
            "[[attach]]\ncgroup = 'a'\n[[attach]]\ncgroup = 'b'\nmode = 'x'",
            "5: unknown variant `x`",
        ),
    ];
    for (text, expected) in cases {
        let error = load(text).unwrap_err();
        assert!(error.starts_with(&format!("fence.toml:{expected}")), "{text:?} gave {error}");
        assert!(!error.contains("hunter2"));
    }
    assert_eq!(load(b"\n# \xff").unwrap_err(), "fence.toml:2: the file is not UTF-8");
    assert_eq!(load("#".repeat(2 << 20)).unwrap_err(), "fence.toml: larger than 1 MiB");
    assert!(load(format!("a = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn an_empty_file_and_a_byte_order_mark_are_fine() {
    assert_eq!(load(""), Ok(Config::default()));
    assert_eq!(load("\u{feff}version = 1\r\n"), Ok(Config::default()));
}
