//! The `symfuse` command, as Cargo installs it.

fn main() -> std::process::ExitCode {
    symfuse_cli::main(std::env::args_os()).into()
}
