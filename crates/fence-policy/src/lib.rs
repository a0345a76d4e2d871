//! The policy language, its compiler and the judge. Only [`host`] does I/O.
//!
//! Text is parsed and merged into a [`Policy`], which is bound to one session's folders as a
//! [`Bound`], which is [`Compiled`] to the table that the kernel and the judge both read.

#![forbid(unsafe_code)]

mod amend;
mod bind;
mod bound;
pub mod builtin;
mod compat;
mod compile;
mod coverage;
mod extend;
pub mod host;
mod hosts;
pub mod judge;
mod language;
mod parse;
mod pattern;
mod print;
pub mod requests;
mod shipped;
mod symlinks;
pub mod syscalls;
mod warnings;

pub use amend::{Amendment, History, Patterns, Step};
pub use bind::{Context, path_variables};
pub use bound::{Bound, BoundRule, Excuse, Redacted};
pub use builtin::DANGEROUS_SYSCALLS;
pub use compile::{Compiled, Facts, matcher, matcher_except};
pub use coverage::{
    Assessment, Attached, FileKind, Ground, IN_SCRATCH, Mask, Spot, Walls, assess, assess_attached,
    assess_names, assess_with_lsm, coverage, has_unheld_files, without_resolver,
};
pub use extend::{Source, Sources, shipped};
pub use hosts::{HostDecision, HostRules};
pub use language::{Action, Allow, Limits, Policy, Rule, Secret, check_syscall, suggestion};
pub use pattern::{
    CommandPattern, Glob, HttpPattern, PathPattern, Peer, PeerPattern, Program, escape, parse_peer,
};
pub use print::quoted;
pub use shipped::{SHIPPED, Shipped};
pub use symlinks::{NoSymlinks, Symlinks, resolve, resolve_in};
