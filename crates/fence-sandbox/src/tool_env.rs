//! Variables without which common tools fail in a session, or are refused for what nobody asked
//! of them. Each is set only if the caller has not.

use crate::spec::Spec;
use std::ffi::OsString;
use std::path::Path;

/// `temp` is a folder of the session's own.
pub fn for_tools(temp: &Path, spec: &Spec) -> Vec<(&'static str, OsString)> {
    let mut settings = vec![
        // Headless Chromium cannot start without a profile folder that it can write.
        ("CHROME_CONFIG_HOME", temp.join(".fence-chromium").into()),
        // These would call a registry even for a job that is all local.
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1".into()),
        ("npm_config_update_notifier", "false".into()),
        ("npm_config_audit", "false".into()),
    ];
    if spec.account.uid == 0 && !spec.bound.sudo {
        // As uid 0, tar gives files their owners in the archive, which takes a capability.
        settings.push(("TAR_OPTIONS", "--no-same-owner".into()));
    }
    settings
}
