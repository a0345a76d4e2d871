//! The names that users' programs rely on, as one fact a line.

use super::site::Site;
use super::{help, openapi};
use std::collections::BTreeSet;

pub type Names = BTreeSet<String>;

/// Commands, operands and flags, with their variables and allowed values.
pub fn commands(site: &Site) -> Names {
    let mut names = help::names("fence-daemon", &|| site.daemon_command());
    names.extend(help::names("fencectl", &|| site.ctl(&[])));
    names
}

/// Routes, parameters, fields and enum values.
pub fn api(site: &Site) -> Names {
    openapi::names(&site.get("/openapi.json").ok())
}

/// Each metric's type, its label names, and the values of the labels that come from a fixed set.
pub fn metrics(site: &Site) -> Names {
    let mut names = Names::new();
    for line in site.get("/metrics").body.lines() {
        if let Some((metric, kind)) = line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' '))
        {
            names.insert(format!("{metric} is a {kind}"));
        } else if let Some((metric, rest)) = line.split_once('{').filter(|_| !line.starts_with('#'))
        {
            let labels = rest.rsplit_once('}').unwrap().0.split(',');
            for (label, value) in labels.filter_map(|pair| pair.split_once('=')) {
                names.insert(match label {
                    "policy" | "rule" | "version" => format!("{metric} has {label}"),
                    _ => format!("{metric} has {label}={value}"),
                });
            }
        }
    }
    names
}

/// Shipped policies and their rules, which users' files name in `extends` and `drop`.
pub fn shipped_policies(site: &Site) -> Names {
    let json = |arguments: &[&str]| site.fencectl(arguments).assert_status(0).json();
    let mut names = Names::new();
    for policy in json(&["policy", "list", "--json"]).as_array().unwrap() {
        let name = policy["name"].as_str().unwrap();
        names.insert(name.to_owned());
        let shown = json(&["policy", "show", name, "--json"]);
        let rules = shown["deny"].as_array().into_iter().flatten();
        names.extend(rules.map(|rule| format!("{name} has the rule {}", rule["id"])));
    }
    names
}
