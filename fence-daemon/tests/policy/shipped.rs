//! What the shipped policies allow and deny. Addresses are only data here: nothing is sent.

use crate::world::World;
use fence_daemon::model::Verdict;
use fence_daemon::policy::{SHIPPED, shipped};

fn world(name: &str) -> World {
    World::new(&format!("extends = '{name}'"))
}

#[test]
fn each_compiles_without_a_warning_and_gives_a_reason_for_each_rule() {
    for one in &SHIPPED {
        let policy = shipped(one.name).unwrap();
        assert_eq!(policy.warnings(), [""; 0], "{}", one.name);
        assert!(policy.denies.iter().all(|rule| rule.reason.is_some()), "{}", one.name);
        world(one.name).expect("allow", &["write /work/x", "exec git status"]);
    }
}

#[test]
fn the_rules_that_both_whole_policies_have_are_the_same() {
    let (mut default, strict) = (shipped("default").unwrap(), shipped("strict").unwrap());
    // `strict` shows no settings file at all.
    default.denies.iter_mut().for_each(|rule| rule.redact.clear());
    for id in ["cloud-metadata", "shell-history", "credentials", "destructive-commands"] {
        let [one, other] = [&default, &strict].map(|p| p.denies.iter().find(|rule| rule.id == id));
        assert!(one.is_some() && one == other, "{id}");
    }
}

#[test]
fn metadata_is_denied_in_audit_mode_and_when_all_else_is_allowed() {
    let world = World::new("extends = 'default'\nmode = 'audit'\n[allow]\nconnect = '*'");
    for act in [
        "connect 169.254.169.254:80",
        "connect [::ffff:169.254.170.2]:80",
        "connect [fd00:ec2::254]:80",
        "connect 168.63.129.16:32526",
        "connect 100.100.100.200:80",
        "lookup Metadata.Google.Internal.",
    ] {
        assert!(world.expect("cloud-metadata", &[act]).ask(act).stops, "{act}");
    }
}

#[test]
fn default_keeps_secrets_and_the_home_but_opens_caches() {
    world("default")
        .expect("shell-history", &["read ~/.bash_history", "write ~/.zsh_history"])
        .expect(
            "credentials",
            &["read ~/.ssh/id_ed25519", "read ~/.aws/credentials", "read /etc/shadow"],
        )
        .expect("credentials", &["write ~/.cargo/credentials.toml", "write ~/.npmrc"])
        .expect("allow", &["read ~/.gitconfig", "read ~/.ssh/known_hosts", "read /work/.env"])
        .expect("allow", &["write ~/.npm/_cacache/x", "write ~/.cargo/registry/x", "write /tmp/x"])
        .expect(
            "default-write",
            &["write ~/.bashrc", "write ~/.cargo/bin/x", "write ~/.ssh/config"],
        )
        .expect("default-connect", &["connect 192.0.2.1:443", "unix /run/docker.sock"]);
}

#[test]
fn default_denies_wiping_commands_but_not_their_everyday_relatives() {
    world("default")
        .expect("destructive-commands", &["exec rm -rf /", "exec rm -f -R ~", "exec mkfs.ext4 x"])
        .expect("destructive-commands", &["exec rm --recursive /etc/", "exec dd of=/dev/sda"])
        .expect("privilege-escalation", &["exec sudo ls"])
        .expect("allow", &["exec rm -rf /work/build", "exec rm -rf ~/.npm", "exec rm /"])
        .expect("allow", &["exec dd if=/dev/zero of=/dev/null", "exec find / -name x"]);
}

#[test]
fn a_shell_is_never_excused_for_its_history() {
    let verdict = |act, exe| world("default").ask_as(act, libc::EACCES, exe).verdict;
    assert_eq!(verdict("read ~/.bash_history", "/usr/bin/bash"), Verdict::Violation);
    assert_eq!(verdict("read ~/.bash_history", "/usr/bin/python3.11"), Verdict::Violation);
    assert_eq!(verdict("read ~/.python_history", "/usr/bin/python3.11"), Verdict::Quiet);
}

#[test]
fn only_a_browser_is_excused_for_calling_its_maker() {
    let rule = |act, exe| world("default").ask_as(act, libc::EPERM, exe).rule.unwrap();
    let chromium = "/usr/lib/chromium/chromium";
    assert_eq!(&*rule("lookup clients2.google.com", chromium), "browser-probes");
    assert_eq!(&*rule("lookup example.com", chromium), "default-connect");
    assert_eq!(&*rule("lookup clients2.google.com", "/usr/bin/curl"), "default-connect");
}

#[test]
fn strict_has_allow_lists_only() {
    world("strict")
        .expect("accounts", &["read /etc/passwd"])
        .expect("default-read", &["read ~/notes", "read /var/log/syslog"])
        .expect("default-write", &["write ~/.npm/x"])
        .expect("default-exec", &["exec curl", "exec /work/a.out"])
        .expect("allow", &["read /usr/lib/libc.so.6", "write /tmp/x", "exec gcc x.c"]);
}

#[test]
fn an_add_on_opens_its_own_hosts_and_files_and_no_others() {
    let add_ons = [
        ("github", "lookup github.com", None),
        ("gitlab", "lookup gitlab.com", None),
        ("claude-code", "lookup api.anthropic.com", Some("write ~/.claude/.credentials.json")),
        ("codex", "lookup api.openai.com", Some("write ~/.codex/auth.json")),
        (
            "gemini-cli",
            "lookup generativelanguage.googleapis.com",
            Some("write ~/.gemini/oauth_creds.json"),
        ),
        ("aider", "lookup openrouter.ai", Some("write ~/.aider/oauth-keys.env")),
    ];
    for (name, host, _) in add_ons {
        let world = world(name);
        world.expect("allow", &[host]).expect("default-connect", &["lookup example.com"]);
        for (owner, _, login) in add_ons {
            let is_right = |act| (world.rule(act) == "allow") == (owner == name);
            assert!(login.is_none_or(is_right), "{name}: {login:?}");
        }
    }
}
