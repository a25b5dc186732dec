//! Reading one program's metrics.

use anyhow::{Context, Result, ensure};
use capkv_lab::network::{self, next_port};
use capkv_lab::wait::eventually;

pub struct Metrics {
    port: u16,
    scheme: &'static str,
}

impl Metrics {
    pub fn of_provider() -> Self {
        Self {
            port: next_port(),
            scheme: "http",
        }
    }

    pub fn of_ccm() -> Self {
        Self {
            port: next_port(),
            scheme: "https",
        }
    }

    /// Those that have the program serve them.
    pub fn flags(&self) -> String {
        let option = if self.scheme == "http" {
            "--diagnostics-address=:"
        } else {
            "--secure-port="
        };
        format!("{option}{} --insecure-diagnostics", self.port)
    }

    /// Of the series that begin with this text. There must be one.
    pub async fn sum(&self, series: &str) -> Result<u64> {
        let text = network::get(&format!("{}://127.0.0.1:{}/metrics", self.scheme, self.port)).await?;
        let lines = text.lines().filter(|line| line.starts_with(series));
        let values = lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok());
        values
            .reduce(|sum, value| sum + value)
            .with_context(|| format!("no {series} in {text}"))
    }

    pub async fn until(&self, series: &str, holds: impl Fn(u64) -> bool) -> Result<()> {
        eventually(async || {
            let sum = self.sum(series).await?;
            ensure!(holds(sum), "{series} is {sum}");
            Ok(())
        })
        .await
    }
}
