//! `fencectl manual`: man pages and shell completions, made from the argument parsers.

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use fence_policy::host::open_to_write;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// The `share` folder to fill
    share: PathBuf,
}

/// Each program comes with its section of the manual.
pub fn run(args: Args, programs: [(Command, &str); 2]) -> Result<i32> {
    for (command, section) in programs {
        write_completions(&args.share, command.clone())?;
        let mut command = command.disable_help_subcommand(true);
        command.build();
        write_pages(&args.share.join(format!("man/man{section}")), section, &command)?;
    }
    Ok(0)
}

fn write_completions(share: &Path, mut command: Command) -> Result<()> {
    let name = command.get_name().to_owned();
    for (shell, file) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        write(&share.join(file), &script)?;
    }
    Ok(())
}

/// One page for the command, and one for each below it.
fn write_pages(folder: &Path, section: &str, command: &Command) -> Result<()> {
    let source = concat!("fence ", env!("CARGO_PKG_VERSION"));
    let page = clap_mangen::Man::new(command.clone()).section(section).source(source);
    let mut text = Vec::new();
    page.render(&mut text)?;
    write(&folder.join(page.get_filename()), &text)?;
    let mut shown = command.get_subcommands().filter(|below| !below.is_hide_set());
    shown.try_for_each(|below| write_pages(folder, section, below))
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    let written = open_to_write(path, true).and_then(|mut opened| opened.file.write_all(content));
    written.with_context(|| format!("cannot write {}", path.display()))
}
