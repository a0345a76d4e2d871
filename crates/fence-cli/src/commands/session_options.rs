//! The options that shape a new session.

use anyhow::{Context, Result, anyhow, ensure};
use fence_model::{Mode, NewSession};
use fence_policy::{Shipped, host};
use fence_sandbox::confine::mounts::ensure_open_to_root;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Session options")]
pub struct SessionOptions {
    /// A shipped policy or a policy file; several add up [default: default]
    #[arg(long = "policy", short, value_name = "NAME|FILE")]
    pub policies: Vec<String>,
    /// For a program that fills these in itself. It comes before `policies`.
    #[arg(skip)]
    pub policy: Option<String>,
    /// The work folder, where commands start [default: the current one]
    #[arg(long, short, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// The session's HOME, which `~` stands for [default: its user's]
    #[arg(long, value_name = "DIR")]
    pub home: Option<PathBuf>,
    /// What to do about a forbidden act [default: the policy's mode]
    #[arg(long)]
    pub mode: Option<Mode>,
    /// The user whom commands run as [default: you, or who called sudo]
    #[arg(long, short)]
    pub user: Option<String>,
    /// A name to use in place of the session's id
    #[arg(long)]
    pub name: Option<String>,
    /// A label for the session and its events
    #[arg(long = "label", value_name = "KEY=VALUE")]
    pub labels: Vec<String>,
    /// Set a variable, or pass one of yours on even if it looks secret
    #[arg(long, short, value_name = "KEY[=VALUE]")]
    pub env: Vec<String>,
    /// Also allow reading this path
    #[arg(long, value_name = "PATH")]
    pub allow_read: Vec<String>,
    /// Also allow writing this path
    #[arg(long, value_name = "PATH")]
    pub allow_write: Vec<String>,
    /// Also allow connecting to this host, address or unix:PATH
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_connect: Vec<String>,
    /// Also allow listening on this address, for other machines too
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    pub allow_listen: Vec<String>,
    /// Also allow these requests, as in 'GET example.com/docs/**'. Their host then takes no others
    #[arg(long, value_name = "METHOD HOST/PATH")]
    pub allow_http: Vec<String>,
    /// Pass this variable as a placeholder, which becomes the real value only at this host
    #[arg(long = "secret", value_name = "NAME@HOST[:PORT]")]
    pub secrets: Vec<String>,
    /// End the session after this long, such as 30s or 2h
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<String>,
    /// Keep its writes apart, until `apply` or `discard`
    #[arg(long)]
    pub ephemeral: bool,
    /// Make the session's cgroups below this one, so that its limits apply
    #[arg(long, value_name = "DIR")]
    pub cgroup_parent: Option<PathBuf>,
}

impl SessionOptions {
    /// The request for the daemon. Files are opened here, with the caller's rights.
    pub fn request(&self) -> Result<NewSession> {
        let workdir = folder(self.workdir.as_deref().unwrap_or(Path::new(".")))?;
        Ok(NewSession { workdir: Some(workdir), ..self.request_elsewhere()? })
    }

    /// For another machine, where nothing of the caller's own applies.
    pub(crate) fn request_from_afar(&self) -> Result<NewSession> {
        let folders = [&self.workdir, &self.home, &self.cgroup_parent].into_iter().flatten();
        folders.map(PathBuf::as_path).try_for_each(ensure_absolute)?;
        ensure_anchored(self.allow_read.iter().chain(&self.allow_write))?;
        let own = self.request_elsewhere()?;
        let (user, home) = (self.user.clone(), own.home.filter(|_| self.home.is_some()));
        Ok(NewSession {
            user,
            home,
            inherited_env: BTreeMap::new(),
            policy_files: Vec::new(),
            ..own
        })
    }

    /// As [`Self::request`], for processes that may have other files than the caller has.
    pub(crate) fn request_elsewhere(&self) -> Result<NewSession> {
        let user = self.user.clone().or_else(sudo_user);
        let own_home = || std::env::home_dir().filter(|home| user.is_none() && home.is_absolute());
        let paths =
            |entries: &[String]| entries.iter().map(|entry| anchored(entry)).collect::<Result<_>>();
        if let Some(timeout) = &self.timeout {
            duration(timeout)?;
        }
        let secret_names = self.secrets.iter().filter_map(|it| Some(it.split_once('@')?.0));
        let secret_names = secret_names.filter(|name| !name.is_empty() && !name.contains('='));
        let mut request = NewSession {
            name: self.name.clone(),
            workdir: self.workdir.as_deref().map(absolute).transpose()?,
            cgroup_parent: self.cgroup_parent.as_deref().map(absolute).transpose()?,
            home: self.home.clone().or_else(own_home).map(|home| absolute(&home)).transpose()?,
            mode: self.mode,
            labels: self.labels.iter().map(|text| label(text)).collect::<Result<_>>()?,
            env: variables(
                &[Vec::from_iter(secret_names.map(Into::into)), self.env.clone()].concat(),
            )?,
            secrets: self.secrets.clone(),
            allow_http: self.allow_http.clone(),
            inherited_env: inherited_env(user.is_some()),
            user,
            allow_read: paths(&self.allow_read)?,
            allow_write: paths(&self.allow_write)?,
            allow_connect: self
                .allow_connect
                .iter()
                .map(|it| anchored_peer(it))
                .collect::<Result<_>>()?,
            allow_listen: self.allow_listen.clone(),
            timeout: self.timeout.clone(),
            ephemeral: self.ephemeral,
            ..NewSession::default()
        };
        add_policies(
            &mut request,
            &Vec::from_iter(self.policy.iter().chain(&self.policies).cloned()),
        )?;
        Ok(request)
    }
}

fn add_policies(request: &mut NewSession, policies: &[String]) -> Result<()> {
    // Any other plain name may be in the daemon's policy folder.
    let is_name = |policy: &String| {
        (!policy.contains(['/', '.']) && !Path::new(policy).is_file())
            || Shipped::find(policy).is_some()
    };
    if policies.iter().all(is_name) {
        request.policy = (!policies.is_empty()).then(|| policies.join("+"));
        return Ok(());
    }
    let loaded = host::load_policies(policies)?;
    request.policy = Some(loaded.name);
    request.policy_text = Some(loaded.policy.to_toml());
    request.policy_files = loaded.files.iter().map(|file| absolute(file)).collect::<Result<_>>()?;
    Ok(())
}

pub fn sudo_user() -> Option<String> {
    let is_root = rustix::process::geteuid().is_root();
    std::env::var("SUDO_USER").ok().filter(|user| is_root && !matches!(&**user, "" | "root"))
}

/// The caller's variables, less those that describe the caller if the session has another user.
fn inherited_env(switches_user: bool) -> BTreeMap<String, String> {
    let is_personal = |name: &str| {
        name.starts_with("SUDO_") || ["HOME", "USER", "LOGNAME", "MAIL"].contains(&name)
    };
    std::env::vars_os()
        .filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.to_string_lossy().into()))
        })
        .filter(|(name, _)| !(switches_user && is_personal(name)))
        .collect()
}

/// `KEY=VALUE` as given, and `KEY` with the caller's value if it has one.
pub fn variables(given: &[String]) -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for text in given {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value.into())),
            None => (&**text, std::env::var_os(text)),
        };
        ensure!(!name.is_empty(), "--env takes KEY or KEY=VALUE, and this one has no KEY");
        if let Some(value) = value {
            let value = value.into_string().map_err(|_| anyhow!("${name} is not UTF-8"))?;
            variables.insert(name.to_owned(), value);
        }
    }
    Ok(variables)
}

pub fn duration(text: &str) -> Result<std::time::Duration> {
    let duration = humantime::parse_duration(text).map_err(|error| {
        anyhow!("--timeout takes a time such as 30s or 2h, not `{text}`: {error}")
    })?;
    ensure!(!duration.is_zero(), "--timeout must be longer than zero");
    Ok(duration)
}

pub(super) fn label(text: &str) -> Result<(String, String)> {
    let (key, value) =
        text.split_once('=').with_context(|| format!("--label takes KEY=VALUE, not `{text}`"))?;
    Ok((key.to_owned(), value.to_owned()))
}

fn folder(path: &Path) -> Result<String> {
    let real = host::real_folder(path)
        .map_err(|error| ensure_open_to_root(path).err().unwrap_or(error.into()))
        .with_context(|| format!("cannot use {} as the work folder", path.display()))?;
    absolute(&real)
}

pub(super) fn absolute(path: &Path) -> Result<String> {
    let whole =
        std::path::absolute(path).with_context(|| format!("cannot use `{}`", path.display()))?;
    whole.into_os_string().into_string().map_err(|path| anyhow!("the path {path:?} is not UTF-8"))
}

fn ensure_absolute(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(path.is_absolute(), "with --url, `{shown}` must be an absolute path on that machine");
    Ok(())
}

/// For another machine, where the current folder means nothing.
pub(super) fn ensure_anchored<'a>(entries: impl Iterator<Item = &'a String>) -> Result<()> {
    entries
        .filter(|it| !it.starts_with(['~', '$', '*']))
        .map(Path::new)
        .try_for_each(ensure_absolute)
}

pub(super) fn anchored_peer(entry: &str) -> Result<String> {
    match entry.strip_prefix("unix:") {
        Some(path) if path != "*" && !path.starts_with('@') => {
            Ok(format!("unix:{}", anchored(path)?))
        }
        _ => Ok(entry.to_owned()),
    }
}

/// A path on the command line starts from the current folder, which a policy does not know.
pub(super) fn anchored(entry: &str) -> Result<String> {
    if entry.is_empty() || entry.starts_with(['/', '~', '$']) || entry.starts_with("**") {
        return Ok(entry.to_owned());
    }
    let mut base = std::env::current_dir().context("cannot tell the current folder")?;
    let mut rest = Path::new(entry).components().peekable();
    while let Some(step) = rest.next_if(|step| !matches!(step, std::path::Component::Normal(_))) {
        if step == std::path::Component::ParentDir {
            base.pop();
        }
    }
    let base = PathBuf::from(fence_policy::escape(&absolute(&base)?));
    absolute(&rest.fold(base, |path, step| path.join(step)))
}
