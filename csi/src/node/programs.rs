//! Runs the programs that the node's image has beside the driver.

use std::ffi::OsStr;
use std::process::{Command, Output};

use tonic::Status;

pub fn output(program: &str, arguments: &[&dyn AsRef<OsStr>]) -> Result<Output, Status> {
    let output = Command::new(program).args(arguments).env("LC_ALL", "C").output();
    output.map_err(|error| Status::internal(format!("Cannot run {program}: {error}")))
}

pub fn run(program: &str, arguments: &[&dyn AsRef<OsStr>]) -> Result<(), Status> {
    let output = output(program, arguments)?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| failure(program, &output))
}

pub fn failure(program: &str, output: &Output) -> Status {
    let words = String::from_utf8_lossy(&output.stderr);
    let words: Vec<_> = words.split_whitespace().collect();
    Status::internal(format!(
        "{program} failed, with {}: {}",
        output.status,
        words.join(" ")
    ))
}

/// For the failure of a system call about a path.
pub fn at<E: Into<std::io::Error>>(path: &std::path::Path) -> impl Fn(E) -> Status {
    move |error| Status::internal(format!("{}: {}", path.display(), error.into()))
}
