//! The keys of the TOML files that users write.

use super::names::Names;
use super::site::Site;
use crate::support::{Run, finish};
use toml::{Table, Value};

/// Tables whose keys the user makes up.
const FREE_FORM: [&str; 3] = ["labels", "files", "env"];

/// The fixtures that use every key of their language.
pub const FILES: [&str; 4] =
    ["policies/every-key.toml", "policies/rules.toml", "scenarios.toml", "config.toml"];

/// Each key of those files, as `FILE a.b`, that the build refuses when it is misspelt. Only for
/// these does it mean anything that the build accepts the file.
pub fn names(site: &Site) -> Names {
    let mut names = Names::new();
    for file in FILES {
        let path = site.file(file);
        let whole = Value::Table(site.read(&path).parse().unwrap());
        let mut keys = Names::new();
        collect(&whole, "", &mut keys);
        for key in keys {
            let mut changed = whole.clone();
            misspell(&mut changed, &key.split('.').collect::<Vec<_>>());
            let copy = site.write(&format!("{path}.copy"), toml::to_string(&changed).unwrap());
            let run = load(site, file, &copy);
            if run.status != 0 && run.stderr.contains(MISSPELT) {
                names.insert(format!("{file} {key}"));
            }
        }
    }
    names
}

const MISSPELT: &str = "misspelt";

fn load(site: &Site, file: &str, copy: &str) -> Run {
    match file {
        "config.toml" => finish(site.daemon_command().args(["--config", copy])),
        "scenarios.toml" => site.fencectl(&["test", copy]),
        _ => site.fencectl(&["policy", "check", copy]),
    }
}

fn tables(value: &Value) -> Vec<&Table> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(Value::as_table).collect()
}

fn collect(value: &Value, above: &str, keys: &mut Names) {
    for (key, below) in tables(value).into_iter().flatten() {
        keys.insert(format!("{above}{key}"));
        if !FREE_FORM.contains(&&**key) {
            collect(below, &format!("{above}{key}."), keys);
        }
    }
}

fn misspell(value: &mut Value, path: &[&str]) {
    match (value, path) {
        (Value::Array(list), _) => list.iter_mut().for_each(|item| misspell(item, path)),
        (Value::Table(table), [key]) => {
            if let Some(value) = table.remove(*key) {
                table.insert(format!("{key}_{MISSPELT}"), value);
            }
        }
        (Value::Table(table), [key, rest @ ..]) => {
            table.get_mut(*key).into_iter().for_each(|below| misspell(below, rest));
        }
        _ => {}
    }
}
