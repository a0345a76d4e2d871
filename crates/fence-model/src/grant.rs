//! Changes to a live session's policy.

use super::text::command_line;
use super::words::words;
use super::{Event, Kind, Time};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// Entries of a policy's allow lists, written as there.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(default)]
pub struct Entries {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub connect: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub listen: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub write: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub http: Vec<String>,
}

impl Entries {
    pub fn iter(&self) -> impl Iterator<Item = (Kind, &str)> {
        let lists = [
            (Kind::Connect, &self.connect),
            (Kind::Listen, &self.listen),
            (Kind::Read, &self.read),
            (Kind::Write, &self.write),
            (Kind::Http, &self.http),
        ];
        lists.into_iter().flat_map(|(kind, list)| list.iter().map(move |entry| (kind, &**entry)))
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// False if it has no list of that kind.
    pub fn add(&mut self, kind: Kind, entry: &str) -> bool {
        let list = match kind {
            Kind::Connect => &mut self.connect,
            Kind::Listen => &mut self.listen,
            Kind::Read => &mut self.read,
            Kind::Write => &mut self.write,
            Kind::Http => &mut self.http,
            _ => return false,
        };
        if !list.iter().any(|listed| listed == entry) {
            list.push(entry.to_owned());
        }
        true
    }

    /// As a shell takes them, with `prefix` before each kind: `--` or `--allow-`.
    pub fn options(&self, prefix: &str) -> String {
        let words = self.iter().flat_map(|(kind, it)| [format!("{prefix}{kind}"), it.to_owned()]);
        command_line(&Vec::from_iter(words))
    }

    /// The command that grants them to this session.
    pub fn command(&self, session: &str) -> String {
        format!("{} {}", command_line(&["fencectl", "allow", session]), self.options("--"))
    }
}

/// What to allow, or with `revoke`, what to take away. A single string does for a list of one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewGrant {
    #[serde(deserialize_with = "one_or_more")]
    pub connect: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub listen: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub read: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub write: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub http: Vec<String>,
    /// Take these away, whether a grant or the policy gave them.
    pub revoke: bool,
    /// With `revoke`: every peer but `self`, and listening for other machines.
    pub network: bool,
    /// How long the change lasts, such as `10m`. By default, as long as the session.
    #[serde(rename = "for")]
    pub duration: Option<String>,
}

impl NewGrant {
    pub fn entries(&self) -> Entries {
        let Self { connect, listen, read, write, http, .. } = self.clone();
        Entries { connect, listen, read, write, http }
    }
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of strings")]
    enum Given {
        One(String),
        More(Vec<String>),
    }
    Ok(match Given::deserialize(from)? {
        Given::One(entry) => vec![entry],
        Given::More(entries) => entries,
    })
}

words! {
    /// Which of a session's processes a change holds for.
    #[derive(Default)]
    Reach {
        /// Those that are running too.
        #[default]
        Running = 0 "running",
        /// Its paths hold for later calls alone.
        Later = 1 "later",
    }
}

words! {
    /// Why a change is no longer in force.
    GrantEnd {
        /// Its time ran out.
        Expired = 0 "expired",
        /// It was undone on request.
        Withdrawn = 1 "withdrawn",
        /// A later change covers all of it.
        Replaced = 2 "replaced",
    }
}

/// One change to a session's policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    /// Its number, which counts from 1 in each session.
    pub grant: u32,
    /// It takes its entries away.
    pub revoke: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub network: bool,
    #[serde(flatten)]
    pub entries: Entries,
    /// The name of the user who made it, or `token` for a caller over TCP.
    pub by: String,
    pub made: Time,
    /// Null if it lasts as long as the session.
    #[schema(required)]
    pub until: Option<Time>,
    pub reaches: Reach,
    /// The earlier changes that it has ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<u32>,
    /// Null while it is in force.
    #[schema(required)]
    pub end: Option<GrantEnd>,
    /// What its maker should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Grant {
    /// What it is about, in a few words.
    pub fn subject(&self) -> String {
        let entries = self.entries.iter().map(|(kind, entry)| format!("{kind} {entry}"));
        let all = self.network.then(|| "the network".to_owned()).into_iter().chain(entries);
        Vec::from_iter(all).join(", ")
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct GrantList {
    /// Oldest first.
    pub grants: Vec<Grant>,
}

impl GrantList {
    /// Takes a session's events in order, and passes over those that are no change.
    pub fn add(&mut self, event: &Event) {
        let Some(grant) = &event.details().grant else { return };
        let place = |all: &[Grant], number| all.binary_search_by_key(&number, |it| it.grant);
        for &number in grant.replaces.iter().filter(|_| grant.end.is_none()) {
            if let Ok(at) = place(&self.grants, number) {
                self.grants[at].end = Some(GrantEnd::Replaced);
            }
        }
        match place(&self.grants, grant.grant) {
            Ok(at) => self.grants[at].end = grant.end,
            Err(at) => self.grants.insert(at, grant.clone()),
        }
    }
}
