//! Reading scenario files. Every mistake is found before anything runs.

use super::matcher::Matcher;
use super::{Folders, explain, scratch};
use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_model::Mode;
use fence_model::text::shortened;
use fence_policy::host;
use serde::Deserialize;
use std::collections::BTreeMap;

use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::{Spanned, Table};

const VERSION: u32 = 1;
const MAX_SHOWN_CHARS: usize = 80;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    /// For the scenarios that name none.
    policy: Option<String>,
    #[serde(default)]
    scenario: Vec<Spanned<Scenario>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub name: String,
    /// A shell command.
    pub(super) run: Option<String>,
    /// Acts that are only judged, such as `connect HOST:PORT`.
    #[serde(default, deserialize_with = "one_or_many")]
    pub(super) explain: Vec<String>,
    /// The path of the program that would try them, which `quiet_for` may excuse.
    #[serde(default)]
    pub(super) by: String,
    pub(super) policy: Option<String>,
    pub(super) mode: Option<Mode>,
    #[serde(default)]
    pub(super) files: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    pub(super) stdin: Option<String>,
    timeout: Option<String>,
    /// Something outside the session listens on `$FENCE_DECOY_PORT`.
    #[serde(default)]
    pub(super) decoy_server: bool,
    #[serde(default)]
    pub(super) expect: Expect,
    #[serde(skip)]
    pub file: PathBuf,
    #[serde(skip)]
    pub line: u64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Expect {
    pub exit: Option<i32>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    /// By name, as in the scenario's `files`.
    pub files: BTreeMap<String, Content>,
    pub violations: Option<Vec<Table>>,
    pub events: Vec<Table>,
    pub never: Vec<Table>,
}

/// What a file must be afterwards.
#[derive(Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "a regex for the file's content, or true or false for whether it exists"
)]
pub(super) enum Content {
    Matching(String),
    Exists(bool),
}

fn one_or_many<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(one) => Ok(vec![one]),
        many => many.try_into().map_err(serde::de::Error::custom),
    }
}

/// The scenarios of a file, or of each `.toml` file in a folder.
pub fn load(path: &Path) -> Result<Vec<Scenario>> {
    if !path.is_dir() {
        return load_file(path);
    }
    let entries = path.read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "toml"));
    files.sort();
    ensure!(!files.is_empty(), "{} holds no .toml file", path.display());
    let each = files.iter().map(|file| load_file(file));
    Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn load_file(path: &Path) -> Result<Vec<Scenario>> {
    let name = path.display();
    let text = host::read_text(path).with_context(|| format!("cannot read {name}"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let line_ends: Vec<usize> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    let line_at = |offset: usize| line_ends.partition_point(|&end| end < offset) as u64 + 1;
    let file: File = toml::from_str(&text).map_err(|error| {
        let number = line_at(error.span().map_or(0, |span| span.start));
        let line = text.lines().nth(number as usize - 1).unwrap_or_default().trim_ascii();
        // A no-break space, as copied from a web page, would not show.
        let line = shortened(line, MAX_SHOWN_CHARS).replace('\u{a0}', "\\u{a0}");
        anyhow!("{name}:{number}: {}, in `{line}`", error.message())
    })?;
    if let Some(version) = file.version.filter(|&version| version != VERSION) {
        bail!("{name} has version {version}, and this fence reads scenarios of version {VERSION}");
    }
    ensure!(!file.scenario.is_empty(), "{name} holds no [[scenario]]");
    let place = |spanned: Spanned<Scenario>| {
        let (line, mut scenario) = (line_at(spanned.span().start), spanned.into_inner());
        let policy = scenario.policy.take().or_else(|| file.policy.clone());
        scenario.policy = policy.map(|policy| beside(path, policy));
        (scenario.file, scenario.line) = (path.to_owned(), line);
        scenario.check().with_context(|| format!("{name}:{line}: in `{}`", scenario.name))?;
        Ok(scenario)
    };
    file.scenario.into_iter().map(place).collect()
}

/// A policy file is looked for beside the scenario file first.
fn beside(scenarios: &Path, policy: String) -> String {
    let near = scenarios.with_file_name(&policy);
    match fence_policy::Shipped::find(&policy).is_none() && near.is_file() {
        true => near.to_string_lossy().into_owned(),
        false => policy,
    }
}

impl Scenario {
    pub(super) fn timeout(&self) -> Result<Duration> {
        let Some(text) = &self.timeout else { return Ok(DEFAULT_TIMEOUT) };
        let timeout = humantime::parse_duration(text).ok().filter(|timeout| !timeout.is_zero());
        timeout.with_context(|| format!("`timeout` takes a time such as 30s or 2h, not `{text}`"))
    }

    fn check(&self) -> Result<()> {
        let (folders, expect) = (&Folders::example(), &self.expect);
        ensure!(!self.name.trim().is_empty(), "`name` is empty");
        ensure!(self.run.is_some() == self.explain.is_empty(), "give either `run` or `explain`");
        let is_about_command =
            expect.exit.is_some() || expect.stdout.is_some() || expect.stderr.is_some();
        ensure!(self.run.is_some() || !is_about_command, "`explain` has no exit status or output");
        ensure!(self.run.is_none() || self.by.is_empty(), "`by` goes with `explain`");
        self.timeout()?;
        // Any other plain name may be in the daemon's policy folder.
        if let Some(file) = self.policy.as_ref().filter(|policy| policy.contains(['/', '.'])) {
            host::load_policy(file)?;
        }
        ensure!(self.run.is_some() || expect.files.is_empty(), "`explain` changes no file");
        for (name, content) in &expect.files {
            if let Content::Matching(pattern) = content {
                regex::Regex::new(pattern)
                    .with_context(|| format!("the content of `{name}` is a regex"))?;
            }
        }
        self.files
            .keys()
            .chain(expect.files.keys())
            .try_for_each(|name| scratch::place(name, folders).map(drop))?;
        self.explain.iter().try_for_each(|act| explain::parse(act).map(drop))?;
        for pattern in expect.stdout.iter().chain(&expect.stderr) {
            regex::Regex::new(pattern).context("the expected output is a regex")?;
        }
        let mut matchers =
            expect.violations.iter().flatten().chain(&expect.events).chain(&expect.never);
        matchers.try_for_each(|fields| Matcher::new(fields, folders).map(drop))
    }
}
