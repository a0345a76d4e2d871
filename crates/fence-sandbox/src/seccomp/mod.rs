//! The syscall filters of the agent, and of fence's own processes in a session.

mod agent;
pub mod helpers;
mod program;

pub use agent::{AgentFilters, OPAQUE_CALLS};
pub(crate) use program::install;
