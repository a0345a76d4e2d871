//! Merging a policy with those that it extends.

use super::builtin;
use super::language::{Limits, Policy, Rule, suggestion};
use super::parse::{File, Layer};
use super::shipped::{SHIPPED, Shipped};
use anyhow::{Result, bail, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::OnceLock;
use toml::Spanned;

const MAX_DEPTH: usize = 16;
const MAX_FILES: usize = 256;

/// The text of one policy.
pub struct Source {
    /// The same for every way of reaching this text. Errors show it.
    pub name: String,
    pub text: String,
}

/// Where the files that `extends` names come from.
pub trait Sources {
    /// Reads `entry`, as the source called `from` wrote it.
    fn open(&mut self, entry: &str, from: &str) -> Result<Source>;
}

struct ShippedOnly;

impl Sources for ShippedOnly {
    fn open(&mut self, entry: &str, _: &str) -> Result<Source> {
        bail!("only a shipped policy can be extended here{}", Shipped::suggestion(entry))
    }
}

impl Policy {
    /// Reads a policy that extends shipped ones only. `name` is for errors.
    pub fn from_text(name: &str, text: &str) -> Result<Self> {
        Self::load(Source { name: name.to_owned(), text: text.to_owned() }, &mut ShippedOnly)
    }

    /// Reads a policy and all that it extends.
    pub fn load(source: Source, sources: &mut impl Sources) -> Result<Self> {
        let mut loader = Loader { sources, chain: Vec::new(), files: 0 };
        let mut tree = loader.read(source, false)?;
        // With no program allowed, nothing could run: an add-on then means `default` and itself.
        if tree.any(&|tree| tree.is_add_on) && !tree.any(&|tree| !tree.layer.allow.exec.is_empty())
        {
            tree.parents.insert(0, loader.read(Source::of(Shipped::DEFAULT), false)?);
            tree.layer.extends.insert(0, Spanned::new(0..0, Shipped::DEFAULT.name.to_owned()));
        }
        let mut layer = tree.merge()?;
        // Only now, so that two parents still have the same rule if one has lifted something from it.
        for (id, entries) in layer.except {
            let mut rules = layer.denies.iter_mut().map(Spanned::get_mut);
            if let Some(rule) = rules.find(|rule| rule.id == *id.get_ref()) {
                let new = entries.into_iter().map(Spanned::into_inner);
                let new: Vec<_> = new.filter(|entry| !rule.except.contains(entry)).collect();
                rule.except.extend(new);
            }
        }
        Ok(Self {
            mode: layer.mode.unwrap_or_default(),
            limits: layer.limits,
            temp_limit: layer.temp_limit,
            scratch_limit: layer.scratch_limit,
            quiet_retries: layer.quiet_retries.unwrap_or_default(),
            sudo: layer.sudo.unwrap_or_default(),
            hide_accounts: layer.hide_accounts.unwrap_or_default(),
            allow: layer.allow,
            secrets: layer.secrets,
            denies: layer.denies.into_iter().map(Spanned::into_inner).collect(),
        })
    }
}

/// A shipped policy. An add-on comes with `default` beneath it.
pub fn shipped(name: &str) -> Option<Policy> {
    parsed(name).cloned()
}

pub(super) fn parsed(name: &str) -> Option<&'static Policy> {
    static PARSED: [OnceLock<Policy>; SHIPPED.len()] = [const { OnceLock::new() }; _];
    let index = SHIPPED.iter().position(|shipped| shipped.name == name)?;
    let parse = || {
        Policy::from_text(name, &format!("extends = \"{name}\""))
            .expect("the tests parse every shipped policy")
    };
    Some(PARSED[index].get_or_init(parse))
}

impl Source {
    fn of(shipped: &Shipped) -> Self {
        Self { name: shipped.name.to_owned(), text: shipped.text.to_owned() }
    }
}

struct Loader<'a, S> {
    sources: &'a mut S,
    chain: Vec<String>,
    files: usize,
}

impl<S: Sources> Loader<'_, S> {
    fn read(&mut self, source: Source, is_add_on: bool) -> Result<Tree> {
        let file = File::new(&source.name, &source.text);
        let layer = file.parse()?;
        self.chain.push(source.name.clone());
        let mut parents = Vec::new();
        for entry in &layer.extends {
            let name = entry.get_ref();
            let (parent, is_add_on) = self.open(name, &source.name).map_err(|problem| {
                file.error(entry, format_args!("cannot extend `{name}`: {problem:#}"))
            })?;
            parents.push(self.read(parent, is_add_on)?);
        }
        self.chain.pop();
        Ok(Tree { file, layer, is_add_on, parents })
    }

    fn open(&mut self, entry: &str, from: &str) -> Result<(Source, bool)> {
        self.files += 1;
        ensure!(self.files <= MAX_FILES, "more than {MAX_FILES} policies are extended in all");
        ensure!(self.chain.len() <= MAX_DEPTH, "`extends` is nested more than {MAX_DEPTH} deep");
        if let Some(shipped) = Shipped::find(entry) {
            return Ok((Source::of(shipped), shipped.is_add_on));
        }
        let source = self.sources.open(entry, from)?;
        if self.chain.contains(&source.name) {
            bail!("that makes a cycle: {} -> {}", self.chain.join(" -> "), source.name);
        }
        Ok((source, false))
    }
}

struct Tree {
    file: File,
    layer: Layer,
    is_add_on: bool,
    /// One for each entry of `layer.extends`.
    parents: Vec<Tree>,
}

impl Tree {
    fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.parents.iter().any(|parent| parent.any(test))
    }

    /// The `drop` of the result lists the rules that its add-ons lift from whatever they join.
    fn merge(self) -> Result<Layer> {
        let Self { file, layer: mut own, is_add_on, parents } = self;
        let mut merged = Layer::default();
        for (parent, entry) in parents.into_iter().zip(&own.extends) {
            let mut parent = parent.merge()?;
            let known = by_id(&merged.denies);
            let mut rules = std::mem::take(&mut parent.denies);
            rules.retain(|rule| known.get(&*rule.get_ref().id) != Some(&rule.get_ref()));
            let mut ids = rules.iter().map(|rule| rule.get_ref().id.as_str());
            if let Some(id) = ids.find(|id| known.contains_key(id)) {
                let problem = format!(
                    "two extended policies define the rule `{id}` differently; extend only one of them, or make the other an add-on"
                );
                return Err(file.error(entry, problem));
            }
            merged.denies.extend(rules);
            add(&mut merged, parent);
        }
        if !is_add_on {
            let dropped = std::mem::take(&mut own.drop);
            check_drops(&file, &dropped, &merged.denies)?;
            let ids: FxHashSet<_> =
                dropped.iter().chain(&merged.drop).map(Spanned::get_ref).collect();
            merged.denies.retain(|rule| !ids.contains(&rule.get_ref().id));
            merged.except.retain(|(id, _)| !ids.contains(id.get_ref()));
        }
        if merged.sudo == Some(true) {
            // Another parent has brought back what `machine` takes out of `default`.
            let default = parsed(Shipped::DEFAULT.name).map_or(&[][..], |it| &it.denies);
            merged.denies.retain(|rule| {
                rule.get_ref().id != "privilege-escalation" || !default.contains(rule.get_ref())
            });
            merged.hide_accounts = Some(false);
        }
        check_new_ids(&file, &own.denies, &merged.denies)?;
        check_lifts(&file, &own, &merged.denies)?;
        add(&mut merged, own);
        Ok(merged)
    }
}

fn by_id(rules: &[Spanned<Rule>]) -> FxHashMap<&str, &Rule> {
    rules.iter().map(Spanned::get_ref).map(|rule| (rule.id.as_str(), rule)).collect()
}

fn check_drops(file: &File, dropped: &[Spanned<String>], rules: &[Spanned<Rule>]) -> Result<()> {
    let inherited = by_id(rules);
    let is_unknown = |id: &&Spanned<String>| !inherited.contains_key(id.get_ref().as_str());
    let Some(entry) = dropped.iter().find(is_unknown) else { return Ok(()) };
    let id = entry.get_ref();
    let problem = match builtin::is_reserved(id) {
        true => "it is built in".to_owned(),
        false if inherited.is_empty() => {
            "no rule is inherited. If this is a copy of an add-on, put \
            `extends = \"default\"` above `drop`; only a shipped add-on gets that by itself"
                .to_owned()
        }
        false => format!("no such rule is inherited{}", suggestion(id, inherited.into_keys())),
    };
    Err(file.error(entry, format_args!("cannot drop `{id}`: {problem}")))
}

fn check_lifts(file: &File, own: &Layer, inherited: &[Spanned<Rule>]) -> Result<()> {
    let mut rules = by_id(inherited);
    rules.extend(by_id(&own.denies));
    for (key, entries) in &own.except {
        let id = key.get_ref();
        let Some(rule) = rules.get(id.as_str()) else {
            let problem = match builtin::is_reserved(id) {
                true => "it is built in".to_owned(),
                false => format!("there is no such rule{}", suggestion(id, rules.into_keys())),
            };
            let id = fence_model::text::shortened(id, 120);
            return Err(file.error(key, format_args!("cannot add exceptions to `{id}`: {problem}")));
        };
        for entry in entries {
            let checked = rule.check_exception(entry.get_ref());
            checked.map_err(|problem| file.bad_entry("except", entry, problem))?;
        }
    }
    Ok(())
}

fn check_new_ids(file: &File, rules: &[Spanned<Rule>], inherited: &[Spanned<Rule>]) -> Result<()> {
    let (inherited, mut seen) = (by_id(inherited), FxHashSet::default());
    for rule in rules {
        let id = rule.get_ref().id.as_str();
        if inherited.contains_key(id) {
            let remedy = format!("choose another id, or replace it with `drop = [\"{id}\"]`");
            return Err(file.error(rule, format_args!("the rule `{id}` is inherited: {remedy}")));
        }
        if !seen.insert(id) {
            return Err(file.error(rule, format_args!("two rules have the id `{id}`")));
        }
    }
    Ok(())
}

/// Lists add up; a later setting replaces an earlier one.
fn add(merged: &mut Layer, mut later: Layer) {
    merged.mode = later.mode.or(merged.mode);
    merged.hide_accounts = later.hide_accounts.or(merged.hide_accounts);
    merged.limits = Limits {
        memory: later.limits.memory.or(merged.limits.memory),
        pids: later.limits.pids.or(merged.limits.pids),
        cpus: later.limits.cpus.or(merged.limits.cpus),
    };
    merged.temp_limit = later.temp_limit.or(merged.temp_limit);
    merged.scratch_limit = later.scratch_limit.or(merged.scratch_limit);
    merged.quiet_retries = later.quiet_retries.or(merged.quiet_retries);
    merged.sudo = later.sudo.or(merged.sudo);
    for ((.., list), (.., more)) in merged.allow.lists().into_iter().zip(later.allow.lists()) {
        let mut seen: FxHashSet<String> = list.iter().cloned().collect();
        list.extend(more.drain(..).filter(|entry| seen.insert(entry.clone())));
    }
    merged.denies.extend(later.denies);
    later.secrets.retain(|secret| !merged.secrets.contains(secret));
    merged.secrets.extend(later.secrets);
    merged.drop.extend(later.drop);
    merged.except.extend(later.except);
}
