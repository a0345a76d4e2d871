//! What an ephemeral session changed, and what came of applying it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What `apply` would do.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub changes: Vec<Change>,
    /// Paths that the session's user cannot read, and so cannot apply.
    pub unreadable: Vec<Failure>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub path: String,
    pub change: ChangeKind,
    #[serde(rename = "type")]
    pub kind: EntryKind,
    /// The host has changed this path too, since the session began.
    pub conflict: bool,
    /// It is in a scratch tree, so `apply` leaves it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub scratch: bool,
    /// Why something outside the session may run or obey it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runs_later: Option<String>,
    /// Set if a reader can pass over it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folded: Option<Folded>,
    /// The hunks of a unified diff, or a line on why there are none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    File,
    Folder,
    Link,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Folded {
    /// The path that stands for it: its own, or a folder above.
    pub into: String,
    pub why: Fold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Fold {
    /// It is one of git's own files.
    Git,
    /// Git ignores it.
    Ignored,
    Scratch,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub path: String,
    pub reason: String,
}

/// What to do about paths that both the session and the host have changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnConflict {
    /// Write nothing at all.
    #[default]
    Refuse,
    /// Keep the host's version, and apply the rest.
    Skip,
    /// Take the session's version.
    Overwrite,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Applied {
    /// Nothing is left to apply, and the session's copy is gone.
    pub complete: bool,
    /// How many paths were written or removed.
    pub applied: u64,
    /// How many changes lie outside the paths that were asked for. They are kept.
    #[serde(default)]
    pub left: u64,
    /// Paths that were left as the host has them.
    pub conflicts: Vec<String>,
    pub failures: Vec<Failure>,
    /// A line for each git repository that has only a part of the changes, and for each file that
    /// may run later.
    #[serde(default)]
    pub warnings: Vec<String>,
}
