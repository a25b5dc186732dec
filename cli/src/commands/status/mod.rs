//! `status`: one tree for a cluster, across the management, infra and tenant clusters, or one line for each of many.

mod host;
mod line;
mod list;
mod load_balancers;
mod machines;
mod reported;
mod tree;
mod volumes;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Key};
use tokio::time::{sleep, timeout};

use self::tree::Report;
use crate::flags::Status;
use crate::output::{self, Format};
use crate::read::inventory::{Inventory, find};
use crate::read::kinds::Cluster;
use crate::read::overview::Overview;
use crate::read::reader::{Reader, Seen};
use crate::read::session::Session;
use crate::read::survey::Survey;

const NO_CLUSTER_API: &str = "this is not a management cluster with Cluster API 1.11 or later";
const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

pub async fn run(session: &Session, options: &Status) -> Result<()> {
    let (reader, key) = (
        &session.reader,
        Key::new(&session.namespace, options.cluster.as_deref().unwrap_or_default()),
    );
    let shown = async {
        let seen = observe(reader, &key).await;
        let Some(report) = seen.with_context(|| format!("cannot read {}", reader.client.server()))? else {
            bail!(
                "Cluster {key} does not exist; {}",
                alternatives(reader, &key).await?
            );
        };
        if options.watch {
            watch(reader, &key, report, options.output).await
        } else {
            Ok(output::print(&render(&report, options.output)?)?)
        }
    };
    match options.timeout {
        Some(limit) => timeout(limit, shown)
            .await
            .map_err(|_| anyhow!("Cluster {key} is not ready after {limit:?}"))?,
        None => shown.await,
    }
}

pub async fn run_for_host(
    session: &Session,
    namespace: Option<&str>,
    host: &str,
    format: Option<Format>,
) -> Result<()> {
    let reader = &session.reader;
    let inventory = Inventory::read(reader, namespace.unwrap_or_default()).await;
    let inventory = inventory.with_context(|| format!("cannot read {}", reader.client.server()))?;
    let report = host::report(&Survey::take(reader, inventory, Vec::new()).await.0, host);
    output::report(&report, format, host::Report::draw)
}

/// An empty namespace means all of them.
pub async fn run_for_all(session: &Session, namespace: &str, format: Option<Format>) -> Result<()> {
    let reader = &session.reader;
    let overview = Overview::read(reader, namespace).await;
    if overview.as_ref().is_err_and(Error::is_not_found) && reader.serves::<Cluster>().await == Ok(false) {
        bail!(NO_CLUSTER_API);
    }
    let overview = overview.with_context(|| format!("cannot read {}", reader.client.server()))?;
    if overview.clusters.is_empty() && !namespace.is_empty() {
        output::note(&format!(
            "Namespace {namespace} has no cluster on KubeVirt; -A lists those of all namespaces"
        ));
    }
    output::report(&list::report(&overview), format, list::Report::draw)
}

/// `None` if there is no such Cluster.
async fn observe(reader: &Reader, key: &Key) -> Seen<Option<Report>> {
    let all = Inventory::read(reader, &key.namespace).await?;
    let Some(cluster) = find(&all.clusters, &key.namespace, &key.name) else {
        return Ok(None);
    };
    let (survey, _) = Survey::take(reader, all.of_cluster(cluster), Vec::new()).await;
    Ok(Some(tree::report(&survey, cluster)))
}

async fn alternatives(reader: &Reader, key: &Key) -> Seen<String> {
    if !reader.serves::<Cluster>().await? {
        return Ok(NO_CLUSTER_API.into());
    }
    let clusters = reader.list::<Cluster>(&key.namespace, "").await?;
    Ok(
        match clusters.iter().map(Meta::name).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => "the namespace has none, so name another with -n".into(),
            names => format!("the namespace has {names}"),
        },
    )
}

/// It polls, because which clusters there are to watch, and with what rights, changes as it goes.
async fn watch(reader: &Reader, key: &Key, mut report: Report, format: Option<Format>) -> Result<()> {
    let redraws = format.is_none()
        && io::stdout().is_terminal()
        && std::env::var("TERM").is_ok_and(|terminal| terminal != "dumb");
    let (mut shown, mut last_error) = (String::new(), None);
    loop {
        let text = render(&report, format)?;
        if text != shown {
            match format {
                _ if redraws => io::stdout().write_all(CLEAR_SCREEN)?,
                _ if shown.is_empty() => {}
                Some(Format::Yaml) => output::print("---\n")?,
                _ => output::print("\n")?,
            }
            output::print(&text)?;
            shown = text;
        }
        if report.ready {
            return Ok(());
        }
        sleep(INTERVAL).await;
        let seen = observe(reader, key).await;
        let previous_error = std::mem::replace(&mut last_error, seen.as_ref().err().cloned());
        match seen {
            Ok(next) => report = next.with_context(|| format!("Cluster {key} was deleted"))?,
            Err(_) if previous_error == last_error => {}
            Err(error) => output::note(&format!(
                "warning: cannot read the management cluster; trying again: {error}"
            )),
        }
    }
}

fn render(report: &Report, format: Option<Format>) -> Result<String> {
    format.map_or_else(|| Ok(report.cluster.draw()), |format| format.render(report))
}
