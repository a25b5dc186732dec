//! Configuration that is loaded again when its files change.

use std::path::{Path, PathBuf};
use std::time::Duration;

/// A kubelet replaces a mounted file by swapping links, which only reading it again shows reliably.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Each with its contents, if it could be read.
#[derive(Default)]
pub struct Files(Vec<(PathBuf, Option<Vec<u8>>)>);

impl Files {
    /// A pipe can be read only once, so it is left to its reader.
    pub fn note<'a>(&mut self, paths: impl IntoIterator<Item = &'a Path>) {
        let files = paths.into_iter().filter(|path| path.is_file() || !path.exists());
        self.0
            .extend(files.map(|path| (path.to_owned(), std::fs::read(path).ok())));
    }

    fn have_changed(&self) -> bool {
        self.0
            .iter()
            .any(|(path, contents)| std::fs::read(path).ok() != *contents)
    }

    /// Runs `work`, and starts it over whenever the files change and `load` accepts them.
    pub async fn follow<T>(
        mut self,
        mut loaded: T,
        load: impl Fn(&mut Self) -> anyhow::Result<T>,
        work: impl AsyncFn(&T) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        loop {
            loaded = tokio::select! {
                outcome = work(&loaded) => return outcome,
                reloaded = self.reload(&load) => reloaded,
            };
            tracing::info!("the configuration or credentials changed; starting over");
        }
    }

    async fn reload<T>(&mut self, load: impl Fn(&mut Self) -> anyhow::Result<T>) -> T {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if self.have_changed() {
                self.0.clear();
                match load(self) {
                    Ok(loaded) => return loaded,
                    Err(error) => {
                        tracing::warn!(error = format!("{error:#}"), "keeping the previous configuration")
                    }
                }
            }
        }
    }
}
