//! The entries that would hand over more than they seem to.

use crate::{Bound, PathPattern, Peer, PeerPattern};
use std::path::Path;

pub const RUNS_OUTSIDE: &str =
    "this hands over the machine, since that service runs commands outside the session";
const RUNS_LATER: &str =
    "this can hand over the machine, since what is written there runs later, outside the session";
const SIGNS_IN: &str = "this hands over your keys, since the agent could then sign in with them";
const ANYWHERE: &str = "this opens the whole network, and this machine's own services";
pub const SECRET: &str = "this hands over a secret, which the agent could use as you can";

/// Below the home.
const RUN_BY_USER: &str = ".bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc \
    .zprofile .zshenv .zlogin .config/fish .ssh .config/systemd .config/autostart .config/environment.d \
    .gitconfig .config/git .local/bin bin .cargo/bin .cargo/config.toml .vimrc .vim .config/nvim \
    .tmux.conf .claude/settings.json .codex/config.toml";
const RUN_BY_SYSTEM: &str =
    "/etc /usr /bin /sbin /lib /boot /var/spool/cron /var/lib/dpkg /run/systemd";
const RUN_ANYWHERE: [&str; 4] = ["/.git/hooks/", "/.git/config/", "/bin/", "/.ssh/"];
/// Parts of the names of sockets.
const SHELLS: &str = "docker containerd podman crio buildkit lxd incus libvirt snapd tmux /screen/ zellij \
    kitty wezterm systemd/private /bus dbus .X11-unix wayland vscode nvim emacs";
const KEY_AGENTS: &str = "/ssh- ssh-agent /agent. /.ssh/ gpg-agent keyring";
/// Docker's, a kubelet's and a browser's debugger.
const SHELL_PORTS: [u16; 4] = [2375, 2376, 10250, 9222];

pub fn of_write(bound: &Bound, entry: &PathPattern) -> Option<&'static str> {
    let home = bound.home.trim_end_matches('/');
    let own = RUN_BY_USER.split(' ').map(|name| format!("{home}/{name}"));
    let is_systems = !Path::new(entry.prefix()).starts_with(home) || home.is_empty();
    let system = RUN_BY_SYSTEM.split(' ').filter(|_| is_systems).map(Into::into);
    let meets = |place: String| {
        entry.matches(place.as_bytes()) || Path::new(entry.prefix()).starts_with(place)
    };
    let spelt = format!("{}/", entry.to_string().trim_end_matches('*'));
    let runs = own.chain(system).any(meets)
        || spelt.ends_with("/.git/")
        || RUN_ANYWHERE.iter().any(|part| spelt.contains(part));
    runs.then_some(RUNS_LATER)
}

pub fn of_socket(name: &[u8]) -> Option<&'static str> {
    let has = |parts: &str| {
        parts.split(' ').any(|it| memchr::memmem::find(name, it.as_bytes()).is_some())
    };
    has(SHELLS).then_some(RUNS_OUTSIDE).or(has(KEY_AGENTS).then_some(SIGNS_IN))
}

pub fn of_peer(entry: &PeerPattern) -> Option<&'static str> {
    match (&entry.peer, entry.port) {
        (_, Some(port)) => SHELL_PORTS.contains(&port).then_some(RUNS_OUTSIDE),
        (peer, None) => (*peer == Peer::Any).then_some(ANYWHERE),
    }
}

/// For the shipped rules.
pub(super) fn of_rule(id: &str) -> Option<&'static str> {
    match id {
        "cloud-metadata" => Some("this hands over the machine's credentials in its cloud"),
        "destructive-commands" => Some("this command wipes whatever the session can write there"),
        crate::builtin::GIT_HOOKS => Some(RUNS_LATER),
        _ => None,
    }
}
