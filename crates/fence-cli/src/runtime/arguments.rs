//! Taking fence's own options out of a runtime's command line, and finding its command.

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use fence_model::{DEFAULT_SOCKET, Mode};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Those of runc and crun that come before the command and take a value.
const WITH_VALUES: [&str; 7] =
    ["root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"];

#[derive(Debug, Default, PartialEq)]
pub struct Arguments {
    pub policy: Option<String>,
    pub mode: Option<Mode>,
    pub runtime: Option<PathBuf>,
    pub socket: PathBuf,
    pub command: Option<String>,
    pub bundle: PathBuf,
    /// For the real runtime.
    pub passed: Vec<OsString>,
}

impl Arguments {
    pub fn parse(given: &[OsString]) -> Result<Self> {
        let socket = std::env::var_os("FENCE_SOCKET").unwrap_or(DEFAULT_SOCKET.into()).into();
        let (mut all, mut rest) = (Self { socket, ..Self::default() }, given.iter());
        while let Some(argument) = rest.next() {
            let text = argument.to_string_lossy();
            if let Some(own) = text.strip_prefix("--fence-") {
                let (name, value) = own.split_once('=').map_or((own, None), |(a, b)| (a, Some(b)));
                let value = value.or_else(|| rest.next()?.to_str()).filter(|it| !it.is_empty());
                all.set(name, value.with_context(|| format!("--fence-{name} needs a value"))?)?;
                continue;
            }
            all.passed.push(argument.clone());
            if !text.starts_with('-') {
                all.command = Some(text.into());
                break;
            } else if WITH_VALUES.contains(&text.trim_start_matches('-')) {
                all.passed.extend(rest.next().cloned());
            }
        }
        let after = rest.as_slice();
        let is_own = |it: &&OsString| it.as_bytes().starts_with(b"--fence-");
        if let (Some("create" | "run"), Some(own)) =
            (all.command.as_deref(), after.iter().find(is_own))
        {
            bail!("{} must come before the command", own.display());
        }
        all.bundle =
            value_of(after, &["--bundle", "-bundle", "-b", "--b"]).unwrap_or(".".as_ref()).into();
        if matches!(all.command.as_deref(), Some("create" | "run"))
            && value_of(after, &["--config", "-f"]).is_some()
        {
            bail!("--config is not supported; the config must be the bundle's config.json");
        }
        all.passed.extend_from_slice(after);
        Ok(all)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let bad_mode = |_| anyhow!("--fence-mode takes audit, enforce or kill, not `{value}`");
        match name {
            "policy" => self.policy = Some(value.into()),
            "mode" => {
                self.mode = Some(<Mode as ValueEnum>::from_str(value, false).map_err(bad_mode)?)
            }
            "runtime" => self.runtime = Some(value.into()),
            "socket" => self.socket = value.into(),
            _ => bail!("there is no option --fence-{name}; see `fence-runtime --help`"),
        }
        Ok(())
    }
}

/// The last that is given under any of these names.
pub fn value_of<'a>(arguments: &'a [OsString], names: &[&str]) -> Option<&'a OsStr> {
    let at = |(place, argument): (usize, &'a OsString)| {
        names.iter().find_map(|name| match argument.as_bytes().strip_prefix(name.as_bytes())? {
            b"" => arguments.get(place + 1).map(OsString::as_os_str),
            joined => joined.strip_prefix(b"=").map(OsStr::from_bytes),
        })
    };
    arguments.iter().enumerate().rev().find_map(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Arguments> {
        Arguments::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_command_is_found_behind_the_options_of_each_engine() {
        let docker =
            parse("--fence-policy strict --root create --log-format json create --bundle /b id")
                .unwrap();
        assert_eq!(
            docker.passed.join(" ".as_ref()),
            "--root create --log-format json create --bundle /b id"
        );
        assert_eq!((docker.policy.unwrap(), docker.bundle), ("strict".into(), "/b".into()));
        let podman = parse("--systemd-cgroup --fence-mode=kill --log=/l run -b=/c id").unwrap();
        assert_eq!(
            (podman.command.unwrap(), podman.mode, podman.bundle),
            ("run".into(), Some(Mode::Kill), "/c".into())
        );
        assert_eq!(parse("exec id grep --fence-policy -f x").unwrap().passed.len(), 6);
    }

    #[test]
    fn a_wrong_option_is_named() {
        let wrong = [
            ("--fence-polcy=x create id", "--fence-polcy"),
            ("--fence-mode loud create id", "`loud`"),
            ("--fence-policy", "needs a value"),
            ("create --fence-policy=x id", "before the command"),
            ("create --config other.json id", "--config"),
        ];
        for (line, cause) in wrong {
            assert!(parse(line).unwrap_err().to_string().contains(cause), "{line}");
        }
    }
}
