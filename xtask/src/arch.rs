//! The processors that fence is built for, by Debian's names.

use crate::setup;
use crate::shell::{Run, root};
use anyhow::Result;
use std::process::Command;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname -m` has it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Rust's name for it, unless it is the host's.
    pub fn cross_target(self) -> Option<String> {
        (self != Self::HOST).then(|| format!("{}-unknown-linux-gnu", self.machine()))
    }

    /// A program of gcc's or binutils', such as `strip`, that handles its code.
    pub fn tool(self, name: &str) -> String {
        if self == Self::HOST {
            name.into()
        } else {
            format!("{}-linux-gnu-{name}", self.machine())
        }
    }

    pub fn install_cross_toolchain(self) -> Result<()> {
        let Some(target) = self.cross_target() else { return Ok(()) };
        let compiler = format!("gcc-{}-linux-gnu", self.machine().replace('_', "-"));
        setup::debian_packages(&[&compiler, &format!("libc6-dev-{}-cross", self.debian_name())])?;
        let add = ["--quiet", "target", "add", &target];
        Command::new("rustup").args(add).current_dir(root()).run()
    }
}
