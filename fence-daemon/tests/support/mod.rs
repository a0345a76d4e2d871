//! A black-box harness for live tests: the real daemon and `fencectl`, in a scratch folder and a
//! network namespace that holds only loopback.
//!
//! ```ignore
//! #[path = "../support/mod.rs"]
//! mod support;
//!
//! let fence = Fence::start();
//! let history = fence.write("~/.bash_history", "decoy");
//! let run = fence.sh("cat ~/.bash_history");
//! run.assert_status(1).assert_violations(&[json!({"rule": "shell-history", "target": history})]);
//! assert_eq!(fence.unfenced("cat ~/.bash_history").stdout, "decoy");
//! ```

// Each test binary uses only a part of this.
#![allow(dead_code, unused_imports)]

mod cgroup;
mod daemon;
mod dns;
mod fence;
mod http;
mod leftovers;
pub mod manual;
mod mocks;
mod network;
pub mod processes;
mod run;
pub mod scripted;
mod stopped;
mod tools;
mod wait;

pub use cgroup::{Cgroup, remove_cgroup};
pub use dns::Resolver;
pub use fence::{Fence, NOBODY, User};
pub use http::Response;
pub use leftovers::cgroup_root;
pub use mocks::Mock;
pub use network::{free_port, isolate_network};
pub use run::{Run, finish, finish_with_input, matches, parse_events};
pub use stopped::Stopped;
pub use tools::{
    binary, container_tools, installed, node_modules, node_tool, repository, tools, venv_tool,
};
pub use wait::{patience, wait_for, wait_until};
