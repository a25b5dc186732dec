//! Child processes.

use std::ffi::OsStr;
use std::fs::File;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
pub use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use crate::sandbox::LOGS;
use crate::wait::PATIENCE;

/// A program with arguments given as one string, split at white space.
pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(arguments.split_whitespace())
        .kill_on_drop(true)
        .stdin(Stdio::null());
    command
}

/// Runs to the end, and returns the standard output.
pub async fn run(command: &mut Command) -> Result<String> {
    feed(command, "").await
}

pub async fn feed(command: &mut Command, input: &str) -> Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let piped = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped.spawn().with_context(|| format!("cannot run {program}"))?;
    let mut stdin = child.stdin.take().context("no standard input")?;
    // A program that fails before reading says why itself.
    let (_, output) = tokio::join!(
        async move { stdin.write_all(input.as_bytes()).await },
        child.wait_with_output()
    );
    let output = output?;
    ensure!(
        output.status.success(),
        "{program}: {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A background process with a log file. It is killed when dropped.
pub struct Daemon {
    child: Child,
    log: String,
}

impl Daemon {
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let log = format!("{LOGS}/{name}.log");
        let file = File::options().create(true).append(true).open(&log)?;
        let spawned = command.stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self {
            child: spawned.with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?,
            log,
        })
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The most memory that it has had resident, in MiB, and the processor time that it has used, in seconds.
    pub fn usage(&self) -> Result<(f64, f64)> {
        let read = |file: &str| {
            anyhow::Ok(std::fs::read_to_string(format!(
                "/proc/{}/{file}",
                self.child.id().context("it has ended")?
            ))?)
        };
        let (status, stat) = (read("status")?, read("stat")?);
        let peak = status
            .split_whitespace()
            .skip_while(|word| *word != "VmHWM:")
            .nth(1)
            .context("no VmHWM")?;
        let times = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .skip(11)
            .take(2);
        let ticks: f64 = times.map(str::parse::<f64>).sum::<Result<_, _>>()?;
        Ok((peak.parse::<f64>()? / 1024.0, ticks / 100.0))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(rustix::process::kill_process(self.pid()?, signal)?)
    }

    pub fn pid(&self) -> Result<Pid> {
        self.child
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
            .context("the process has ended")
    }

    pub async fn ended(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait().await?)
    }

    /// Like [`Self::ended`], but fails rather than wait for ever.
    pub async fn ended_soon(&mut self) -> Result<ExitStatus> {
        tokio::time::timeout(PATIENCE, self.ended())
            .await
            .context("the process is still running")?
    }

    pub async fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.ended_soon().await
    }
}
