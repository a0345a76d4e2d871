fn main() {
    // Before anything else, since a supervisor forks and must have no second thread.
    std::process::exit(match std::env::args_os().nth(1) {
        Some(first) if first == "supervise" => fence_daemon::supervisor::main(),
        Some(first) if first == "sidecar" => fence_daemon::supervisor::sidecar(),
        Some(first) if first == "gateway" => fence_daemon::supervisor::gateway(),
        _ => fence_daemon::daemon::main(),
    });
}
