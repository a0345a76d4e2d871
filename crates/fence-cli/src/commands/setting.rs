//! The session that `explain` and `reach` imagine: its policy, folders and user.

use super::session_options::absolute;
use anyhow::{Context, Result};
use fence_model::Mode;
use fence_policy::host::{self, HostSymlinks};
use fence_policy::{Compiled, Policy};
use std::path::{Path, PathBuf};
use uzers::os::unix::UserExt;

#[derive(Default, clap::Args)]
pub struct Setting {
    /// A shipped policy or a policy file; several add up
    #[arg(long, short, global = true, value_name = "NAME|FILE", default_value = "default")]
    pub policy: Vec<String>,
    /// The work folder [default: the current one]
    #[arg(long, short, global = true, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// What `~` stands for [default: the user's home]
    #[arg(long, global = true, value_name = "DIR")]
    home: Option<PathBuf>,
    /// The session's user [default: you, or who called sudo]
    #[arg(long, short, global = true)]
    user: Option<String>,
    /// The session's mode [default: the policy's]
    #[arg(long, global = true)]
    mode: Option<Mode>,
}

impl Setting {
    pub fn of_policy(policy: &str) -> Self {
        Self { policy: vec![policy.to_owned()], ..Self::default() }
    }

    /// The session's user, if that is not the caller.
    pub fn other_user(&self) -> Result<Option<uzers::User>> {
        let name = self.user.clone().or_else(super::session_options::sudo_user);
        name.map(|name| crate::users::find(&name)).transpose()
    }

    /// The policy as written, and as a session behind `socket` would have it.
    pub fn compile(&self, socket: &Path) -> Result<(Policy, Compiled)> {
        let loaded = host::load_policies(&self.policy)?;
        let home = match (&self.home, self.other_user()?) {
            (Some(home), _) => home.clone(),
            (None, Some(user)) => user.home_dir().to_owned(),
            (None, None) => std::env::home_dir().context("cannot tell the home; give --home")?,
        };
        let workdir = absolute(self.workdir.as_deref().unwrap_or(Path::new(".")))?;
        let context = fence_policy::Context {
            hidden: vec![absolute(&host::state_folder())?, absolute(socket)?],
            read_only: loaded.files.iter().map(|file| absolute(file)).collect::<Result<_>>()?,
            variables: host::own_variables(),
            ..loaded.policy.context(&workdir, &absolute(&home)?, self.mode)
        };
        let compiled = loaded.policy.bind(&context, &HostSymlinks).and_then(Compiled::new);
        let compiled = compiled.with_context(|| self.policy.join(" and "))?;
        Ok((loaded.policy, compiled))
    }
}
