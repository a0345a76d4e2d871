//! Checking what a caller asks for, and filling in what they left out.

use crate::service::{Caller, Refusal};
use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_model::secrets;
use fence_model::{Entries, Kind, Labels, NewSession};
use fence_policy::host;
use fence_policy::{Bound, Patterns, Policy, Shipped, Symlinks};
use fence_sandbox::as_user;
use fence_sandbox::spec::Account;
use rustix::fs::{Access, AtFlags, CWD};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use uzers::os::unix::UserExt;

const MAX_NAME_BYTES: usize = 128;
pub const MAX_LABELS: usize = 64;
const MAX_LABEL_VALUE_BYTES: usize = 1024;
const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(!name.is_empty(), "{what} is empty");
    ensure!(name.len() <= MAX_NAME_BYTES, "{what} is longer than {MAX_NAME_BYTES} bytes");
    ensure!(!name.chars().any(char::is_control), "{what} holds a control character");
    Ok(())
}

pub fn check_labels(labels: &Labels) -> Result<()> {
    ensure!(labels.len() <= MAX_LABELS, "a session may have {MAX_LABELS} labels at most");
    labels.iter().try_for_each(|(key, value)| check_label(key, value))
}

pub fn check_label(key: &str, value: &str) -> Result<()> {
    check_name("a label's key", key)?;
    ensure!(!key.contains('='), "the label's key `{key}` holds `=`");
    let fits = value.len() <= MAX_LABEL_VALUE_BYTES;
    ensure!(fits, "the label `{key}` is longer than {MAX_LABEL_VALUE_BYTES} bytes");
    Ok(())
}

pub fn check_variables(variables: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in variables {
        ensure!(
            is_variable(name, value),
            "`{name}` cannot be set: it is empty, or holds `=` or a zero byte"
        );
    }
    Ok(())
}

fn is_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}

pub fn timeout(text: Option<&str>) -> Result<Option<Duration>> {
    duration("the timeout", text)
}

pub fn duration(what: &str, text: Option<&str>) -> Result<Option<Duration>> {
    let parse = |text| {
        let time = humantime::parse_duration(text)
            .ok()
            .filter(|time| !time.is_zero() && *time <= MAX_TIMEOUT);
        time.with_context(|| {
            format!("{what} `{text}` is not a time such as 30s or 2h, up to ten years")
        })
    };
    text.map(parse).transpose()
}

/// A policy, and where it came from.
pub struct Named {
    pub name: String,
    pub policy: Policy,
    pub files: Vec<String>,
}

impl Named {
    /// It does not depend on the session's folders, or on how the policy's files are laid out.
    pub fn digest(&self) -> String {
        let hash = Sha256::digest(self.policy.to_toml());
        hash.iter().fold("sha256:".to_owned(), |text, byte| text + &format!("{byte:02x}"))
    }
}

/// The daemon opens a file outside its policy folder only for root.
pub fn policy(request: &NewSession, caller: Caller, folder: &Path) -> Result<Named> {
    let name = request.policy.as_deref().unwrap_or(match request.policy_text {
        Some(_) => "custom",
        None if request.container.is_some() || request.created.is_some() => "container",
        None => Shipped::DEFAULT.name,
    });
    let is_plain = !name.contains('/') && !name.starts_with('.');
    let in_folder = folder.join(format!("{name}.toml"));
    let mut named = if let Some(text) = &request.policy_text {
        Named { name: name.into(), policy: Policy::from_text(name, text)?, files: Vec::new() }
    } else if let Some(policy) = fence_policy::shipped(name) {
        Named { name: name.into(), policy, files: Vec::new() }
    } else if is_plain && in_folder.is_file() {
        load(&[in_folder.to_string_lossy().into()])?
    } else if is_plain && name.contains('+') {
        let place = |part: &str| match Shipped::find(part) {
            Some(_) => part.to_owned(),
            None => folder.join(format!("{part}.toml")).to_string_lossy().into(),
        };
        load(&Vec::from_iter(name.split('+').map(place)))?
    } else if is_plain {
        let folder = folder.display();
        bail!("no policy is called `{name}`, shipped or in {folder}{}", Shipped::suggestion(name))
    } else {
        ensure!(
            caller.is_root(),
            "only root may name a policy file; send its text as `policy_text`"
        );
        ensure!(name.starts_with('/'), "the policy file `{name}` is not an absolute path");
        ensure!(Path::new(name).is_file(), "there is no policy file {name}");
        load(&[name.into()])?
    };
    check_name("the policy's name", &named.name)?;
    for file in &request.policy_files {
        ensure!(file.starts_with('/'), "the policy file `{file}` is not an absolute path");
        named.files.push(file.clone());
    }
    let extra = [
        (Kind::Read, &request.allow_read),
        (Kind::Write, &request.allow_write),
        (Kind::Connect, &request.allow_connect),
        (Kind::Listen, &request.allow_listen),
        (Kind::Http, &request.allow_http),
    ];
    for (kind, entries) in extra {
        entries.iter().try_for_each(|entry| named.policy.allow(kind, entry))?;
    }
    request.secrets.iter().try_for_each(|secret| named.policy.add_secret(secret))?;
    Ok(named)
}

/// Refuses an `allow_*` entry that a deny rule would make useless.
pub fn check_options(
    request: &NewSession,
    bound: &Bound,
    context: &fence_policy::Context,
    links: &impl Symlinks,
) -> Result<()> {
    let entries = Entries {
        connect: request.allow_connect.clone(),
        listen: request.allow_listen.clone(),
        read: request.allow_read.clone(),
        write: request.allow_write.clone(),
        http: request.allow_http.clone(),
    };
    if entries.is_empty() {
        return Ok(());
    }
    Patterns::bind(&entries, context, links)?.check_against(bound)
}

fn load(files: &[String]) -> Result<Named> {
    let loaded = host::load_policies(files)?;
    let files = loaded.files.iter().map(|file| file.to_string_lossy().into()).collect();
    Ok(Named { name: loaded.name, policy: loaded.policy, files })
}

pub struct User {
    pub account: Account,
    pub home: PathBuf,
    shell: PathBuf,
}

impl User {
    pub fn find(named: Option<&str>, caller: Caller) -> Result<Self, Refusal> {
        let uid = named.map_or(Some(caller.uid), |name| name.parse().ok());
        let found =
            named.and_then(uzers::get_user_by_name).or_else(|| uzers::get_user_by_uid(uid?));
        let user = match found {
            Some(user) => {
                let (uid, gid) = (user.uid(), user.primary_group_id());
                let name = user.name().to_string_lossy().into_owned();
                let account = Account { groups: groups_of(&name, gid), name, uid, gid };
                Self { account, home: user.home_dir().into(), shell: user.shell().into() }
            }
            None if uid == Some(caller.uid) => {
                let Caller { uid, gid } = caller;
                let account = Account { name: uid.to_string(), uid, gid, groups: vec![gid] };
                Self { account, home: "/nonexistent".into(), shell: "/bin/sh".into() }
            }
            None => {
                return Err(Refusal::Invalid(format!(
                    "there is no user `{}`",
                    named.unwrap_or_default()
                )));
            }
        };
        match caller.is_root() || user.account.uid == caller.uid {
            true => Ok(user),
            false => Err(Refusal::Forbidden("only root may run a session as another user".into())),
        }
    }

    pub fn acts<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let Account { uid, gid, groups, .. } = &self.account;
        as_user(*uid, *gid, groups, work)
    }

    pub fn check_workdir(&self, folder: &str) -> Result<()> {
        ensure!(folder.starts_with('/'), "the work folder `{folder}` is not an absolute path");
        let name = &self.account.name;
        let check = || {
            fence_sandbox::confine::mounts::ensure_open_to_root(folder.as_ref())?;
            let is_folder = std::fs::metadata(folder).map_err(|error| match error.kind() {
                std::io::ErrorKind::PermissionDenied => anyhow!("{name} cannot reach it"),
                _ => error.into(),
            })?;
            ensure!(is_folder.is_dir(), "it is not a folder");
            rustix::fs::accessat(CWD, folder, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)
                .map_err(|error| {
                    anyhow!("{name} cannot write it ({error}); choose another, or another user")
                })
        };
        self.acts(check)?.with_context(|| format!("cannot use {folder} as the work folder"))
    }

    /// The session's variables, and the names of the caller's that are withheld.
    pub fn environment(
        &self,
        request: &NewSession,
        policy: &Policy,
        home: &str,
    ) -> (BTreeMap<String, String>, Vec<String>) {
        let inherited =
            request.inherited_env.iter().filter(|(name, value)| is_variable(name, value));
        let (withheld, passed): (Vec<_>, Vec<_>) = inherited.partition(|(name, value)| {
            secrets::is_secret_variable(name, value)
                && !policy.passes_env(name)
                && !request.env.contains_key(*name)
                && !request.secrets.iter().any(|it| it.split('@').next() == Some(name))
        });
        let name = &*self.account.name;
        let shell = self.shell.to_str().filter(|shell| shell.ends_with("sh")).unwrap_or("/bin/sh");
        let defaults =
            [("PATH", DEFAULT_PATH), ("SHELL", shell), ("USER", name), ("LOGNAME", name)];
        let passed = passed.into_iter().map(|(name, value)| (&**name, &**value));
        let given = request.env.iter().map(|(name, value)| (&**name, &**value));
        let all = defaults.into_iter().chain(passed).chain([("HOME", home)]).chain(given);
        let mut variables = all.map(|(name, value)| (name.into(), value.into())).collect();
        if withheld.iter().any(|(name, _)| name.starts_with("GIT_CONFIG_")) {
            super::environment::renumber_git_settings(&mut variables);
        }
        (variables, withheld.into_iter().map(|(name, _)| name.clone()).collect())
    }
}

/// By number only: uzers would also look each group up by name.
fn groups_of(user: &str, gid: u32) -> Vec<u32> {
    /// The most that the kernel takes.
    const MAX_GROUPS: usize = 65536;
    let Ok(user) = std::ffi::CString::new(user) else { return vec![gid] };
    let (mut groups, mut count) = (vec![0; MAX_GROUPS], MAX_GROUPS as i32);
    // SAFETY: `count` says how much room `groups` has.
    unsafe { libc::getgrouplist(user.as_ptr(), gid, groups.as_mut_ptr(), &mut count) };
    groups[..(count.max(0) as usize).min(MAX_GROUPS)].to_vec()
}
