//! The released paths of the modules that now live in other crates, and of their renamed items.
//! Nothing in the project but its two `main`s and its tests uses them. See docs/compatibility.md.

pub use fence_cli::{client, formats, launch, offline, scenario};
pub use fence_model::{self as model, secrets};

pub mod cli {
    pub use fence_cli::commands::{Cli, session_options as options};
    pub use fence_model::exit_status::{INCONCLUSIVE, NOT_STARTED, UNUSABLE};

    /// Runs `fencectl` and returns its exit status.
    pub fn main() -> i32 {
        fence_cli::commands::main(<crate::daemon::Options as clap::CommandFactory>::command)
    }
}

pub mod host {
    pub use fence_cli::dry_run::{DryRun as Foresight, Start};
    pub use fence_cli::reach;
    pub use fence_policy::host::{HostSymlinks as HostLinks, *};
    pub use fence_sandbox::as_user;
}

pub mod judge {
    pub use fence_policy::judge::{PeerKind as Standing, *};
}

pub mod policy {
    pub use fence_policy::{NoSymlinks as NoLinks, Symlinks as Links, *};
}

pub mod supervisor {
    pub use crate::gateway::main as gateway;
    pub use crate::supervise::{main, sidecar};
    pub use fence_sandbox::{confine, process, protocol, spec, streams};

    pub mod control {
        pub use fence_sandbox::client::{EndWaiter as Watch, SupervisorClient as Control, *};
    }
}

pub mod viewer {
    pub use crate::api::page::routes;
    pub use fence_cli::offline::ShellStrings;
    pub use fence_viewer::{Report, Summary};
}

impl crate::kernel::Kernel {
    pub fn write_cells(
        &self,
        cells: &[u32],
    ) -> anyhow::Result<std::sync::Arc<crate::kernel::Lease>> {
        self.write_dfa_table(cells)
    }
}

impl crate::sessions::Registry {
    pub fn take_back(self: &std::sync::Arc<Self>) {
        self.recover();
    }
}
