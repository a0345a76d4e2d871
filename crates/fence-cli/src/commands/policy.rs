//! `fencectl policy`: check, print and list policies.

use super::setting::Setting;
use anyhow::{Context, Result};
use fence_model::text::{counted, printable};
use fence_policy::host;
use fence_policy::{Policy, SHIPPED, Shipped};
use serde_json::json;
use std::io::{Write, stdout};
use std::path::Path;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Check that policies are valid and compile. The status is 2 if one is not
    Check {
        #[arg(required = true, value_name = "NAME|FILE")]
        policies: Vec<String>,
    },
    /// Print a policy merged with all that it extends, as TOML
    Show {
        #[arg(value_name = "NAME|FILE", default_value = "default")]
        policy: String,
    },
    /// List the shipped policies
    List,
}

pub fn run(Args { action, json }: Args, socket: &Path) -> Result<i32> {
    match action {
        Action::Check { policies } => return check(&policies, json, socket),
        Action::Show { policy } => show(&host::load_policy(&policy)?.policy, json)?,
        Action::List => list(json)?,
    }
    Ok(0)
}

fn check(names: &[String], json: bool, socket: &Path) -> Result<i32> {
    let mut status = 0;
    for name in names {
        let checked = Setting::of_policy(name).compile(socket);
        let warnings = checked.as_ref().map(|(policy, _)| policy.warnings()).unwrap_or_default();
        if json {
            let error = checked.as_ref().err().map(|error| format!("{error:#}"));
            let valid = error.is_none();
            let line = json!({"v": 1, "policy": name, "valid": valid, "error": error, "warnings": warnings});
            writeln!(stdout(), "{line}")?;
        }
        let name = printable(name);
        warnings.iter().for_each(|warning| eprintln!("fence: {name}: {}", printable(warning)));
        match checked {
            Err(error) => status = super::fail(&error, fence_model::exit_status::UNUSABLE),
            Ok(_) if json => {}
            Ok((policy, _)) => {
                let rules = counted(policy.denies.len() as u64, "deny rule");
                writeln!(stdout(), "{name}: valid ({} mode, {rules})", policy.mode)?;
            }
        }
    }
    Ok(status)
}

fn show(policy: &Policy, json: bool) -> Result<()> {
    let mut text = policy.to_toml();
    if json {
        let table: toml::Table = text.parse().context("cannot print the policy")?;
        text = serde_json::to_string_pretty(&table)? + "\n";
    }
    Ok(stdout().write_all(text.as_bytes())?)
}

fn list(json: bool) -> Result<()> {
    if json {
        let entry = |one: &Shipped| json!({"name": one.name, "add_on": one.is_add_on, "summary": one.summary()});
        let entries: Vec<_> = SHIPPED.iter().map(entry).collect();
        return Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(&entries)?)?);
    }
    let width = SHIPPED.iter().map(|one| one.name.len()).max().unwrap_or_default();
    let line = |one: &Shipped| writeln!(stdout(), "{:width$}  {}", one.name, one.summary());
    Ok(SHIPPED.iter().try_for_each(line)?)
}
