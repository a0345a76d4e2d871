//! The servers that read an agent's packets. `fence-sandbox` runs them with no privilege, no access
//! to files and a syscall filter.

#![forbid(unsafe_code)]

mod resolver;

pub use resolver::{Reporter, Resolver, System};
