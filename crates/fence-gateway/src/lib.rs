//! The servers that read an agent's packets. `fence-sandbox` runs them with no privilege, no access
//! to files and a syscall filter.

#![forbid(unsafe_code)]

mod proxy;
mod resolver;

pub use proxy::{Gateway, Hidden, Origin, Policy, Session, placeholder_for};
pub use resolver::{Reporter, Resolver, System};
