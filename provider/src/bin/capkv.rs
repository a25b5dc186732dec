//! The operator's command. It is built here so that installing the provider's package installs it too.

fn main() -> std::process::ExitCode {
    capkv_cli::main()
}
