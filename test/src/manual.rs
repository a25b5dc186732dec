//! Reads the README and `docs/`, to check what they show.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::{command, run};
use crate::sandbox;

/// Each page's path and text.
pub fn pages() -> Result<Vec<(PathBuf, String)>> {
    let root = sandbox::repository();
    let paths = std::fs::read_dir(root.join("docs"))?
        .chain(std::fs::read_dir(root.join("docs/tasks"))?)
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .chain([root.join("README.md")]);
    paths
        .map(|path| Ok((path.clone(), std::fs::read_to_string(path)?)))
        .collect()
}

/// The fenced blocks of every page, each with its language.
pub fn blocks() -> Result<Vec<(String, String)>> {
    let mut blocks = Vec::new();
    for (_, page) in pages()? {
        let fenced = page
            .split("```")
            .skip(1)
            .step_by(2)
            .filter_map(|block| block.split_once('\n'));
        blocks.extend(fenced.map(|(language, text)| (language.to_owned(), text.to_owned())));
    }
    Ok(blocks)
}

/// Returns how many blocks of commands there are.
pub async fn check_every_command(clusterctl: Option<&Path>) -> Result<usize> {
    let mut count = 0;
    for (language, text) in blocks()? {
        let script = match language.as_str() {
            "sh" => text,
            "console" => text
                .lines()
                .filter_map(|line| line.strip_prefix("$ "))
                .flat_map(|command| [command, "\n"])
                .collect(),
            _ => continue,
        };
        check_commands(&script, clusterctl)
            .await
            .with_context(|| script.clone())?;
        count += 1;
    }
    Ok(count)
}

pub async fn check_commands(script: &str, clusterctl: Option<&Path>) -> Result<()> {
    // Links to the repository's contents, so that a redirection leaves no file there.
    let folder = Path::new(sandbox::STATE).join("manual");
    if std::fs::create_dir(&folder).is_ok() {
        for entry in std::fs::read_dir(sandbox::repository())?.flatten() {
            std::os::unix::fs::symlink(entry.path(), folder.join(entry.file_name()))?;
        }
    }
    let mut bash = command("bash", "-c");
    bash.arg(format!("source test/scripts/manual.sh\n{script}"))
        .current_dir(folder);
    bash.env(
        "PATH",
        format!("{}:{}", sandbox::built("").display(), std::env::var("PATH")?),
    );
    bash.env("CLUSTERCTL", clusterctl.unwrap_or(Path::new("")))
        .env("CLUSTERCTL_DISABLE_VERSIONCHECK", "true");
    bash.env("RELEASE", "release")
        .env("HOST", "host")
        .env("WAITING", "machine");
    run(bash.env("IMAGE", "localhost/capkv:dev").env_remove("MAKEFLAGS"))
        .await
        .map(drop)
}
