//! A config that was written for a release means the same.

use crate::shared::answer::keeps;
use crate::shared::release::Release;
use crate::shared::site::Site;
use fence_daemon::config::Config;
use serde_json::json;

#[test]
fn the_daemon_starts_and_does_what_the_config_says() {
    for release in Release::all() {
        let site = Site::new(&release);
        let _cgroup = site.restore_config();
        site.assert_answers_kept(&release, "config");
    }
}

#[test]
fn settings_that_a_daemon_does_not_show_are_read_as_written() {
    for release in Release::all() {
        let config = Config::load(release.path("config.toml")).unwrap();
        let nats = config.nats.unwrap();
        let size = |bytes: u64| format!("{}MiB", bytes as f64 / f64::from(1 << 20));
        let read = json!({
            "socket": config.socket,
            "state_dir": config.state_dir,
            "ring_size": size(config.ring_size.into()),
            "store": {
                "max_size": size(config.store.max_size),
                "max_age": format!("{}d", config.store.max_age.as_secs_f64() / 86_400.0),
            },
            "nats": {
                "url": nats.url,
                "stream": nats.stream,
                "subject": nats.subject,
                "host": nats.host,
                "verdicts": nats.verdicts,
                "allowed_reads": nats.allowed_reads,
                "credentials_file": nats.credentials_file,
                "token_file": nats.token_file,
                "ca_file": nats.ca_file,
                "cert_file": nats.cert_file,
                "key_file": nats.key_file,
            },
        });
        let mut written: toml::Table = release.read("config.toml").parse().unwrap();
        written.retain(|key, _| read.get(key).is_some());
        assert_eq!(keeps(&read, &json!(written)), Ok(()));
    }
}
