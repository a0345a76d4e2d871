//! Editing a bundle's `config.json`. What fence does not know of in it stays as it is.

use super::seccomp::{self, Profile};
use anyhow::{Context, Result, ensure};
use fence_model::Mode;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

pub struct Config {
    bundle: PathBuf,
    json: Value,
}

impl Config {
    pub fn read(bundle: &Path) -> Result<Self> {
        let read = || {
            let json: Value = serde_json::from_slice(&std::fs::read(bundle.join("config.json"))?)?;
            ensure!(
                json["linux"].is_object() && json["process"].is_object(),
                "it has no `linux` or no `process`"
            );
            Ok(Self { bundle: bundle.canonicalize()?, json })
        };
        read().with_context(|| format!("cannot read the config.json in {}", bundle.display()))
    }

    pub fn write(&self) -> Result<()> {
        let write = || {
            let (path, draft) =
                (self.bundle.join("config.json"), tempfile::NamedTempFile::new_in(&self.bundle)?);
            draft.as_file().set_permissions(path.metadata()?.permissions())?;
            std::fs::write(&draft, self.json.to_string())?;
            draft.persist(path).map(drop).map_err(anyhow::Error::from)
        };
        write()
            .with_context(|| format!("cannot write the config.json in {}", self.bundle.display()))
    }

    pub fn rootfs(&self) -> Result<String> {
        let root =
            self.bundle.join(self.json["root"]["path"].as_str().context("the config has no root")?);
        root.into_os_string().into_string().ok().context("the bundle's path is not UTF-8")
    }

    pub fn workdir(&self) -> Option<String> {
        self.json["process"]["cwd"].as_str().filter(|&cwd| cwd != "/").map(Into::into)
    }

    /// As the runtime will set it.
    pub fn home(&self) -> Option<String> {
        let process = &self.json["process"];
        let mut variables = process["env"].as_array().into_iter().flatten().rev();
        let given = variables.find_map(|it| Some(it.as_str()?.strip_prefix("HOME=")?.to_owned()));
        let listed = || home_in(&self.rootfs().ok()?, process["user"]["uid"].as_u64().unwrap_or(0));
        given.filter(|it| !it.is_empty()).or_else(listed).filter(|it| it.starts_with('/'))
    }

    pub fn restrict(&mut self, refused_syscalls: &[String], mode: Mode) -> Result<()> {
        let own = &mut self.json["linux"]["seccomp"];
        let profile: Option<Profile> = serde_json::from_value(own.take())
            .context("cannot read the container's seccomp profile")?;
        *own = serde_json::to_value(seccomp::restrict(profile, refused_syscalls, mode)?)?;
        Ok(())
    }

    /// It replaces the one from an earlier run of this bundle, which has the same first argument.
    pub fn set_hook(&mut self, program: &Path, arguments: &[&str]) -> Result<()> {
        let hooks = &mut self.json["hooks"];
        ensure!(hooks.is_null() || hooks.is_object(), "the config's `hooks` is not an object");
        let mut list = hooks["createRuntime"].as_array().cloned().unwrap_or_default();
        list.retain(|hook| hook["args"][1] != arguments[0]);
        let program = program.to_str().context("fence-runtime's path is not UTF-8")?;
        list.push(json!({"path": program, "args": ([&["fence-runtime"], arguments].concat())}));
        hooks["createRuntime"] = list.into();
        Ok(())
    }
}

fn home_in(rootfs: &str, uid: u64) -> Option<String> {
    use rustix::fs::{Mode, OFlags, ResolveFlags};
    use std::io::Read;
    let root = std::fs::File::open(rootfs).ok()?;
    let open = |flags| {
        rustix::fs::openat2(&root, "/etc/passwd", flags, Mode::empty(), ResolveFlags::IN_ROOT)
            .ok()
            .map(std::fs::File::from)
    };
    // To open a device or a pipe of the image's could do harm.
    open(OFlags::PATH)?.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let mut text = String::new();
    open(OFlags::RDONLY)?.take(1 << 20).read_to_string(&mut text).ok()?;
    let mut accounts = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
    let account = accounts.find(|fields| fields.get(2).is_some_and(|it| it.parse() == Ok(uid)))?;
    account.get(5).map(|&home| home.to_owned())
}
