//! Keeping a session's variables true of the session.

use fence_model::NewSession;
use fence_policy::{Compiled, Facts};
use std::collections::BTreeMap;

type Variables = BTreeMap<String, String>;

/// Programs then use the session's own `/tmp`. One that the caller has set outright stays.
pub fn drop_unwritable_temp(env: &mut Variables, request: &NewSession, policy: &Compiled) {
    env.retain(|name, folder| {
        let is_temp = ["TMPDIR", "TMP", "TEMP"].contains(&&**name) && folder.starts_with('/');
        let is_writable = || Facts::from(policy.match_path(folder.as_bytes())).is_writable();
        !is_temp || request.env.contains_key(name) || is_writable()
    });
}

/// git dies if one of its numbered settings lacks its key or value, so the rest close ranks.
pub fn renumber_git_settings(env: &mut Variables) {
    const COUNT: &str = "GIT_CONFIG_COUNT";
    let Some(count) = env.get(COUNT).and_then(|count| count.parse::<usize>().ok()) else { return };
    let names = |number| ["KEY", "VALUE"].map(|part| format!("GIT_CONFIG_{part}_{number}"));
    let pairs = (0..count.min(env.len())).filter_map(|number| {
        let [key, value] = names(number).map(|name| env.remove(&name));
        Some([key?, value?])
    });
    let pairs: Vec<_> = pairs.collect();
    env.insert(COUNT.into(), pairs.len().to_string());
    env.extend(
        pairs
            .into_iter()
            .enumerate()
            .flat_map(|(number, pair)| names(number).into_iter().zip(pair)),
    );
}
