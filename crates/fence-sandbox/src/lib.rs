//! The processes that confine one session and run its commands. They run as root and face the agent.
//!
//! `fork_server` forks the supervisor (`launcher`, then `serve`), PID 1 of the session's namespaces, which sets up
//! `confine`. It forks a `monitor` for each command, and a resolver at the first lookup. Each of
//! them sheds what it does not need (`privileges`). All stay in the supervisor's cgroup; only a
//! monitor's child, the `agent`, is born in the session's. That runs a program, stands for a line
//! of a lasting `shell`, or carries out a `transfer` of files.

mod accounts;
mod agent;
mod amending;
mod as_user;
mod calls;
pub mod capture;
pub mod client;
mod compat;
pub mod confine;
pub mod excerpt;
pub mod fork_server;
pub mod gatehouse;
pub mod grant_log;
mod host_handles;
mod job;
mod launcher;
pub mod log_file;
mod messages;
mod monitor;
mod name_server;
pub mod origins;
mod privileges;
pub mod proc;
pub mod process;
pub mod protocol;
mod publisher;
mod report;
pub mod rescue;
mod seccomp;
mod serve;
mod shell;
pub mod sidecar;
mod spawner;
pub mod spec;
pub mod spool;
mod standby;
pub mod status;
pub mod streams;
mod tool_env;
pub mod transfer;
mod trust;

pub use as_user::as_user;
pub use launcher::main;
pub use messages::Messenger;
pub use name_server::{NameServer, OpenNameServer};
pub use seccomp::OPAQUE_CALLS;
