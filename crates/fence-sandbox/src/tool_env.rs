//! Variables without which common tools fail in a session, or are refused for what nobody asked
//! of them. Each is set only if the caller has not.

use crate::spec::Spec;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// `temp` is a folder of the session's own.
pub fn for_tools(temp: &Path, spec: &Spec) -> Vec<(&'static str, OsString)> {
    let mut settings = vec![
        // Headless Chromium cannot start without a profile folder that it can write.
        ("CHROME_CONFIG_HOME", temp.join(".fence-chromium").into()),
        // These would call a registry even for a job that is all local.
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1".into()),
        ("npm_config_update_notifier", "false".into()),
        ("pnpm_config_update_notifier", "false".into()),
        ("npm_config_audit", "false".into()),
    ];
    // A quiet rule would also hide the model's own calls to GitHub and the registries.
    if has_add_on(spec, "claude-code") {
        settings.push(("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1".into()));
    }
    if has_add_on(spec, "aider") {
        settings.push(("AIDER_CHECK_UPDATE", "false".into()));
    }
    settings
        .extend(gemini_defaults(spec).map(|file| ("GEMINI_CLI_SYSTEM_DEFAULTS_PATH", file.into())));
    if spec.account.uid == 0 && !spec.bound.sudo {
        // As uid 0, tar gives files their owners in the archive, which takes a capability.
        settings.push(("TAR_OPTIONS", "--no-same-owner".into()));
    }
    settings
}

fn has_add_on(spec: &Spec, name: &str) -> bool {
    spec.bound.fallbacks.iter().any(|rule| rule.id.strip_suffix("-extras") == Some(name))
}

/// Gemini CLI has no variable for its update check, so it gets these as its lowest settings.
pub const GEMINI_DEFAULTS: &str = r#"{"general": {"enableAutoUpdateNotification": false}}"#;

/// Where those go, unless the machine has its own. It wants a folder that only root can write, and
/// `/dev` is the one such that every session has to itself.
pub fn gemini_defaults(spec: &Spec) -> Option<&'static Path> {
    let is_wanted = has_add_on(spec, "gemini-cli")
        && !Path::new("/etc/gemini-cli/system-defaults.json").exists();
    is_wanted.then_some(Path::new("/dev/.fence-gemini.json"))
}

/// A mask can have its file's size and time of change, but not its inode, owner or `ctime`.
pub fn compare_less_in_git(env: &mut BTreeMap<OsString, OsString>) {
    let count =
        env.get(OsStr::new("GIT_CONFIG_COUNT")).and_then(|it| it.to_str()?.parse::<u16>().ok());
    let settings = [("core.checkStat", "minimal"), ("core.trustCtime", "false")];
    for (number, (key, value)) in (u32::from(count.unwrap_or(0))..).zip(settings) {
        env.insert(format!("GIT_CONFIG_KEY_{number}").into(), key.into());
        env.insert(format!("GIT_CONFIG_VALUE_{number}").into(), value.into());
        env.insert("GIT_CONFIG_COUNT".into(), (number + 1).to_string().into());
    }
}
