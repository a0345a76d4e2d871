//! fence's own tasks. Each installs what it needs first.

mod arch;
mod bench;
mod cargo;
mod demo;
mod deps;
mod machine_test;
mod package;
mod released;
mod setup;
mod shell;
mod test;
mod vm;

use clap::Parser;
use std::process::ExitCode;

/// Set up, try, test and package fence.
#[derive(Parser)]
#[command(bin_name = "cargo xtask", max_term_width = 100)]
enum Task {
    /// Install what `cargo build` needs
    Setup(setup::Args),
    /// Watch fence stop a scripted agent that wanders, in a scratch home
    Demo(demo::Args),
    /// Install the test tools and run the tests as root
    Test(test::Args),
    /// Run the service's crash, load and API tests at their full size
    Soak,
    /// Run the enforcement tests as the root of a throwaway machine
    MachineTest,
    /// Make the fixtures of a release, by running a build of its commit
    Fixtures(released::Args),
    /// Measure what fence costs, beside a bare run, strace and bubblewrap
    Bench(bench::Args),
    /// The loads that `bench` runs in its sessions
    #[command(subcommand, hide = true)]
    BenchLoad(bench::Generator),
    /// Check what each crate depends on, and the licences of all dependencies
    Deps,
    /// Build a .deb and a tarball in target/package, or target/TRIPLE/package
    Package(package::Args),
    /// Install the .deb in QEMU guests with systemd, and test it there
    VmTest(vm::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup(args) => setup::run(args),
        Task::Demo(args) => demo::run(args),
        Task::Test(args) => test::run(args),
        Task::Soak => test::soak(),
        Task::MachineTest => machine_test::run(),
        Task::Fixtures(args) => released::make_fixtures(args),
        Task::Bench(args) => bench::run(args),
        Task::BenchLoad(generator) => generator.run(),
        Task::Deps => deps::run(),
        Task::Package(args) => package::run(args),
        Task::VmTest(args) => vm::run(args),
    };
    if let Err(error) = result {
        eprintln!("xtask: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
