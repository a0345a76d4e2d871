//! The user whom a session would run as, and the one behind `sudo`.

use anyhow::{Context, Result};

/// By name or uid.
pub fn find(name: &str) -> Result<uzers::User> {
    let by_number = || uzers::get_user_by_uid(name.parse().ok()?);
    let user = uzers::get_user_by_name(name).or_else(by_number);
    user.with_context(|| format!("there is no user `{name}`"))
}

/// The uid and gid of whoever ran `sudo`, as far as its variables give them.
pub fn sudo_caller() -> [Option<u32>; 2] {
    ["SUDO_UID", "SUDO_GID"].map(|name| std::env::var(name).ok()?.parse().ok())
}
