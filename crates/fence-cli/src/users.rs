//! Finding the user whom a session would run as.

use anyhow::{Context, Result};

/// By name or uid.
pub fn find(name: &str) -> Result<uzers::User> {
    let by_number = || uzers::get_user_by_uid(name.parse().ok()?);
    let user = uzers::get_user_by_name(name).or_else(by_number);
    user.with_context(|| format!("there is no user `{name}`"))
}
