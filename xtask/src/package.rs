//! Builds the .deb and the tarball from one tree.

use crate::arch::Arch;
use crate::cargo::{self, Build, Profile};
use crate::setup;
use crate::shell::{self, Run, copy, fresh_folder, root};
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const BINARIES: [&str; 3] = ["fence-daemon", "fencectl", "fence-runtime"];
/// From the checkout to below the prefix.
const FILES: &[(&str, &str)] = &[
    ("deploy/fence.service", "lib/systemd/system/fence.service"),
    ("deploy/sysusers.conf", "lib/sysusers.d/fence.conf"),
    ("deploy/fence.toml", "share/fence/fence.toml"),
    ("deploy/cloud-init.yaml", "share/fence/cloud-init.yaml"),
    ("deploy/grafana", "share/fence/grafana"),
    ("deploy/prometheus", "share/fence/prometheus"),
    ("README.md", "share/doc/fence/README.md"),
    ("LICENSE", "share/doc/fence/copyright"),
    ("docs", "share/doc/fence/docs"),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: Build,
}

pub fn run(args: Args) -> Result<()> {
    let top = cargo::target()?.join(args.build.arch.cross_target().unwrap_or_default());
    let tree = Tree::new(args.build, top.join("package"))?;
    println!("{}", tree.tarball()?.display());
    if shell::find("dpkg-deb").is_some() {
        println!("{}", tree.deb(VERSION)?.display());
    } else {
        eprintln!("xtask: no .deb was made, since dpkg-deb is missing");
    }
    Ok(())
}

/// What gets installed, laid out below a prefix.
pub struct Tree {
    out: PathBuf,
    prefix: PathBuf,
    build: Build,
}

impl Tree {
    pub fn new(build: Build, out: PathBuf) -> Result<Self> {
        let built = setup::binaries(build)?;
        let out = fresh_folder(out)?;
        let prefix = out.join("tree");
        for binary in BINARIES {
            let installed = prefix.join("bin").join(binary);
            copy(&built.join(binary), &installed)?;
            Command::new(build.arch.tool("strip")).arg(installed).run()?;
        }
        for (from, to) in FILES {
            copy_tree(&root().join(from), &prefix.join(to))?;
        }
        // The manual pages come from a fencectl that this machine can run.
        let runnable = match build.arch {
            Arch::HOST => built,
            _ => setup::binaries(Build::native(Profile::Dev))?,
        };
        Command::new(runnable.join("fencectl")).arg("manual").arg(prefix.join("share")).run()?;
        Command::new("gzip").arg("-9nr").arg(prefix.join("share/man")).run()?;
        Ok(Self { out, prefix, build })
    }

    /// For unpacking into /usr/local.
    pub fn tarball(&self) -> Result<PathBuf> {
        let name = format!("fence-{VERSION}-{}-linux", self.build.arch.machine());
        let tarball = self.out.join(format!("{name}.tar.gz"));
        let compress = if self.build.profile == Profile::Dev { "gzip -1n" } else { "gzip -9n" };
        Command::new("tar")
            .args(["--create", "--sort=name", "--owner=root:0", "--group=root:0"])
            .args(["--mode=u+rw,go=rX", &format!("--transform=s,^\\.,{name},"), "-I", compress])
            .arg("--file")
            .arg(&tarball)
            .arg(".")
            .current_dir(&self.prefix)
            .run()?;
        Ok(tarball)
    }

    pub fn deb(&self, version: &str) -> Result<PathBuf> {
        let top = fresh_folder(self.out.join("deb"))?;
        copy_tree(&self.prefix, &top.join("usr"))?;
        fs::create_dir_all(top.join("etc/fence/policies"))?;
        fs::rename(top.join("usr/share/fence/fence.toml"), top.join("etc/fence/fence.toml"))?;
        // Debian's zsh looks here, and one in /usr/local looks in site-functions.
        let zsh = top.join("usr/share/zsh");
        fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;

        let files = ["etc", "usr"];
        let size = Command::new("du")
            .args(["-skc", "--apparent-size"])
            .args(files)
            .current_dir(&top)
            .read()?;
        let size = size.split_whitespace().nth_back(1).context("du printed no total")?;
        let mut sums = Command::new("find");
        sums.args(["usr", "-type", "f", "-exec", "md5sum", "{}", "+"]).current_dir(&top);
        let architecture = self.build.arch.debian_name();

        copy_tree(&root().join("deploy/debian"), &top.join("DEBIAN"))?;
        let control = shell::read(&top.join("DEBIAN/control"))?
            .replace("@VERSION@", version)
            .replace("@ARCHITECTURE@", architecture)
            .replace("@SIZE@", size)
            .replace("@GLIBC@", &self.oldest_glibc()?);
        shell::write(&top.join("DEBIAN/control"), control)?;
        shell::write(&top.join("DEBIAN/md5sums"), sums.read()? + "\n")?;
        Command::new("chmod").args(["-R", "u+rw,go=rX"]).arg(&top).run()?;

        let deb = self.out.join(format!("fence_{version}_{architecture}.deb"));
        let compress = if self.build.profile == Profile::Dev { "-Znone" } else { "-Zxz" };
        let build = ["--root-owner-group", compress, "--build"];
        Command::new("dpkg-deb").args(build).arg(&top).arg(&deb).read()?;
        fs::remove_dir_all(top)?;
        Ok(deb)
    }

    /// The oldest glibc that has every symbol version that the binaries ask for.
    fn oldest_glibc(&self) -> Result<String> {
        let binaries = BINARIES.map(|binary| self.prefix.join("bin").join(binary));
        let needs = Command::new("readelf").arg("--version-info").args(binaries).read()?;
        let minors = needs.split("GLIBC_2.").skip(1).filter_map(|rest| {
            rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok()
        });
        Ok(format!("2.{}", minors.max().context("the binaries name no glibc version")?))
    }
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return copy(from, to);
    }
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))?;
    }
    Ok(())
}
