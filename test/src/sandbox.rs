//! Runs this program again as process 1 of new network, mount and PID namespaces.
//!
//! There is no route out, all state is on a private tmpfs, and the kernel ends every process when
//! process 1 ends. That happens as soon as its standard input closes, which is when the outer
//! process dies, however it dies.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

pub const STATE: &str = "/run/lab";
pub const LOGS: &str = "/run/lab/logs";
/// Enters a lab that was kept. The lab ends when this file is removed.
pub const DOOR: &str = ".tools/lab";
const INSIDE: &str = "CAPKV_LAB_INSIDE";
const KEPT: &str = "\u{0}kept";

static IS_KEPT: AtomicBool = AtomicBool::new(false);
static CLEAN_UP: Mutex<Vec<fn()>> = Mutex::new(Vec::new());

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("the crate is in the repository")
}

/// The folder that an environment variable names, or else a default. Both may be relative to the repository.
pub fn folder(variable: &str, default: &str) -> PathBuf {
    repository().join(
        env::var_os(variable)
            .filter(|path| !path.is_empty())
            .unwrap_or(default.into()),
    )
}

/// A folder that `hack/e2e-tools.sh` fills.
pub fn tool(name: &str) -> PathBuf {
    repository().join(".tools").join(name)
}

/// A binary of this workspace, from the same build as the running program.
pub fn built(name: &str) -> PathBuf {
    let program = env::current_exe().expect("the program knows its path");
    let folder = program
        .ancestors()
        .skip(1)
        .find(|folder| !folder.ends_with("deps"));
    folder.expect("the program is in a folder").join(name)
}

/// Runs `work` in the sandbox, and exits with its outcome.
pub fn run(may_keep: bool, work: impl Future<Output = Result<()>>) -> ! {
    let runtime = enter(may_keep);
    let outcome = runtime.block_on(work);
    if let Err(error) = &outcome {
        eprintln!("\nFailed: {error:#}");
    }
    exit(outcome.is_ok())
}

/// Returns only inside the sandbox.
pub fn enter(may_keep: bool) -> tokio::runtime::Runtime {
    let inside = env::var_os(INSIDE).is_some() && std::process::id() == 1;
    let entered = if inside {
        prepare()
    } else {
        supervise(may_keep).map(|code| std::process::exit(code))
    };
    entered.unwrap_or_else(|error| {
        eprintln!("Cannot start the lab: {error:#}");
        std::process::exit(1)
    })
}

pub fn exit(success: bool) -> ! {
    let saved = built("lab-logs");
    if !success
        && Command::new("cp")
            .args(["-rT", LOGS])
            .arg(&saved)
            .status()
            .is_ok()
    {
        eprintln!("The lab's logs are in {}", saved.display());
    }
    end(i32::from(!success))
}

/// Registers the removal of something that does not end with the namespaces. They run in this order.
pub fn on_exit(clean_up: fn()) {
    CLEAN_UP.lock().push(clean_up);
}

/// The number of the lab's PID namespace, which no other running lab has.
pub fn id() -> Option<String> {
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(
        namespace
            .to_string_lossy()
            .replace(|letter: char| !letter.is_ascii_digit(), ""),
    )
}

/// Lets the outer process return, and returns when the lab is told to end.
pub async fn keep() {
    let door = repository().join(DOOR);
    IS_KEPT.store(true, Ordering::SeqCst);
    let ours = fs::read(&door).ok();
    println!("{KEPT}");
    while ours.is_some() && fs::read(&door).ok() == ours {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn end(code: i32) -> ! {
    let clean_ups = CLEAN_UP.lock();
    clean_ups.iter().for_each(|clean_up| clean_up());
    std::process::exit(code)
}

fn supervise(may_keep: bool) -> Result<i32> {
    let mut path = OsString::from(repository().join(".tools/bin"));
    path.extend([
        ":".into(),
        env::var_os("PATH").unwrap_or_default(),
        OsString::from(":/usr/sbin:/sbin"),
    ]);
    let is_root = rustix::process::geteuid().is_root();
    let unshare = || {
        let mut unshare = Command::new("unshare");
        unshare
            .args(if is_root {
                &[][..]
            } else {
                &["--user", "--map-root-user"]
            })
            .env("PATH", &path);
        unshare.args([
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--mount-proc",
            "--kill-child",
        ]);
        unshare
    };
    let trial = unshare()
        .arg("true")
        .output()
        .context("cannot run unshare; install util-linux")?;
    ensure!(
        trial.status.success(),
        "{}This system does not let you make namespaces. Allow unprivileged user namespaces, or run as root.",
        String::from_utf8_lossy(&trial.stderr)
    );

    let mut command = unshare();
    command
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(INSIDE, "1")
        .stdin(Stdio::piped())
        .process_group(0);
    // Nothing in the lab may pick up the user's own clusters or proxies.
    for name in [
        "KUBECONFIG",
        "KUBERNETES_SERVICE_HOST",
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "ALL_PROXY",
    ] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    // A kept lab must not hold on to our output, or a pipeline that reads it would never end.
    let (output, writer) = std::io::pipe()?;
    if may_keep {
        command.stdout(writer.try_clone()?).stderr(writer.try_clone()?);
    }
    let mut child = command.spawn()?;
    drop((command, writer));
    let _lifeline = child.stdin.take();
    if may_keep {
        write_door(child.id(), is_root)?;
        for line in BufReader::new(output).lines() {
            match line?.as_str() {
                KEPT => return Ok(0),
                line => println!("{line}"),
            }
        }
        fs::remove_file(repository().join(DOOR))?;
    }
    Ok(child.wait()?.code().unwrap_or(1))
}

fn write_door(pid: u32, is_root: bool) -> Result<()> {
    let door = repository().join(DOOR);
    let user = if is_root {
        ""
    } else {
        "--user --preserve-credentials"
    };
    let script = format!(
        "#!/bin/sh\n\
         grep -qs {INSIDE} /proc/{pid}/environ || {{ echo 'This lab has ended.' >&2; exit 1; }}\n\
         export KUBECONFIG={STATE}/management.kubeconfig PATH=\"$(cd \"$(dirname \"$0\")\" && pwd)/bin:$PATH\" no_proxy='*'\n\
         exec nsenter --target {pid} {user} --net --mount --pid=/proc/{pid}/ns/pid_for_children --wd=\"$PWD\" \"$@\"\n"
    );
    fs::create_dir_all(repository().join(".tools"))?;
    fs::write(&door, script)?;
    Ok(fs::set_permissions(door, fs::Permissions::from_mode(0o755))?)
}

fn prepare() -> Result<tokio::runtime::Runtime> {
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        if !IS_KEPT.load(Ordering::SeqCst) {
            end(130);
        }
    });
    let mounted = Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=90%,mode=755", "lab", "/run"])
        .status()?;
    ensure!(mounted.success(), "cannot mount a tmpfs");
    fs::create_dir_all(LOGS)?;
    capkv_runtime::install_crypto();
    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(crate::network::start())?;
    Ok(runtime)
}

/// The lab's own log, for what goes wrong in the background.
pub fn log(line: impl std::fmt::Display) {
    if let Ok(mut file) = fs::File::options()
        .create(true)
        .append(true)
        .open(format!("{LOGS}/lab.log"))
    {
        let _ = file.write_all(format!("{} {line}\n", jiff::Timestamp::now()).as_bytes());
    }
}

/// Writes a file under the lab's state folder, and returns its path.
pub fn write(name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
    let path = format!("{STATE}/{name}");
    fs::create_dir_all(Path::new(&path).parent().context("no folder")?)?;
    fs::write(&path, contents).with_context(|| format!("cannot write {path}"))?;
    Ok(path)
}
