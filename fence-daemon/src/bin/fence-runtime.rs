fn main() {
    std::process::exit(fence_cli::runtime::main());
}
