//! What `capkv-runtime` has released.

use capkv_api::node::Node;
use capkv_api::workload::Pod;
use capkv_runtime::cache::{Cache as _, Health as _, Watch as _};
use capkv_runtime::client::{
    Client as _, Error as _, Key as _, Kind as _, Result as _, Role as _, finalizers as _,
};
use capkv_runtime::diagnostics::{Access as _, routes as _};
use capkv_runtime::digest::{bytes as _, hex as _};
use capkv_runtime::doubts::Doubts as _;
use capkv_runtime::events::Events as _;
use capkv_runtime::flags::{
    Ignored as _, Listen as _, Parsed as _, duration as _, listen as _, parse as _, switch as _,
};
use capkv_runtime::infra::{
    Grant as _, is_invited as _, may_choose_backends as _, named_secret as _, namespace as _,
    recorded_secret as _, refusal as _, secret as _,
};
use capkv_runtime::kubeconfig::{
    Refusal as _, connect as _, connect_in_cluster as _, connect_inline as _, connect_to_tenant as _,
    describe as _, untrusted as _,
};
use capkv_runtime::leader::{Election as _, LeaseFlags as _};
use capkv_runtime::logging::LogFlags as _;
use capkv_runtime::metrics::{Census as _, Counted as _, Counters as _, Durations as _};
use capkv_runtime::pass::{Derived as _, Expiry as _, Pass as _, Shared as _};
use capkv_runtime::process::{Process as _, run as _};
use capkv_runtime::queue::{Next as _, Queue as _, Trigger as _};
use capkv_runtime::secrets::{Secrets as _, value as _};
use capkv_runtime::server::{Tls as _, TlsVersion as _, few_at_a_time as _, serve as _};
use capkv_runtime::yaml::{TooComplex as _, check_size as _};
use capkv_runtime::{cache, client, doubts, events, install_crypto as _, pass, process, queue};

fn methods() {
    let _ = capkv_runtime::cache::Watch::<Node>::all;
    let _ = capkv_runtime::cache::Watch::<Node>::with_fields;
    let _ = capkv_runtime::cache::Watch::<Node>::trim;
    let _ = capkv_runtime::cache::Watch::<Node>::keep;
    let _ = capkv_runtime::cache::Watch::<Node>::group_by;
    let _ = capkv_runtime::cache::Watch::<Node>::within_budget;
    let _ = capkv_runtime::cache::Watch::<Node>::trigger;
    let _ = capkv_runtime::cache::Cache::<Pod>::namespaced;
    let _ = capkv_runtime::cache::Cache::<Node>::cluster_scoped;
    let _ = capkv_runtime::cache::Cache::<Node>::client;
    let _ = capkv_runtime::cache::Cache::<Node>::health;
    let _ = capkv_runtime::cache::Cache::<Node>::require_whole;
    let _ = capkv_runtime::cache::Cache::<Node>::health_as_whole;
    let _ = capkv_runtime::cache::Cache::<Node>::synced;
    let _ = capkv_runtime::cache::Cache::<Node>::get;
    let _ = capkv_runtime::cache::Cache::<Node>::get_live;
    let _ = capkv_runtime::cache::Cache::<Node>::is_polled;
    let _ = capkv_runtime::cache::Cache::<Node>::read;
    let _ = capkv_runtime::cache::Cache::<Node>::group;
    let _ = capkv_runtime::cache::Cache::<Node>::count;
    let _ = capkv_runtime::cache::Cache::<Node>::all;
    let _ = capkv_runtime::cache::Cache::<Node>::patch;
    let _ = capkv_runtime::cache::Cache::<Node>::patch_status;
    let _ = capkv_runtime::client::Key::new;
    let _ = capkv_runtime::client::Error::is_forbidden;
    let _ = capkv_runtime::client::Error::is_not_found;
    let _ = capkv_runtime::client::Error::is_conflict;
    let _ = capkv_runtime::client::Client::new;
    let _ = capkv_runtime::client::Client::untrusted;
    let _ = capkv_runtime::client::Client::in_role;
    let _ = capkv_runtime::client::Client::may;
    let _ = capkv_runtime::client::Client::default_namespace;
    let _ = capkv_runtime::client::Client::server;
    let _ = capkv_runtime::client::Client::cluster_uid;
    let _ = capkv_runtime::events::Events::new;
    let _ = capkv_runtime::infra::Grant::of;
    let _ = capkv_runtime::leader::LeaseFlags::validate;
    let _ = capkv_runtime::leader::Election::new;
    let _ = capkv_runtime::leader::Election::release;
    let _ = capkv_runtime::metrics::Counters::new;
    let _ = capkv_runtime::metrics::Counters::add;
    let _ = capkv_runtime::metrics::Durations::short;
    let _ = capkv_runtime::metrics::Durations::long;
    let _ = capkv_runtime::metrics::Durations::observe;
    let _ = capkv_runtime::metrics::Census::new;
    let _ = capkv_runtime::metrics::Census::count;
    let _ = capkv_runtime::metrics::Census::declare;
    let _ = capkv_runtime::pass::Pass::unwatched;
    let _ = capkv_runtime::pass::Pass::wake_after;
    let _ = capkv_runtime::pass::Expiry::pass;
    let _ = capkv_runtime::pass::Expiry::has_come;
    let _ = capkv_runtime::pass::Derived::<u8>::get;
    let _ = capkv_runtime::pass::Derived::<u8>::set;
    let _ = capkv_runtime::process::Process::probes;
    let _ = capkv_runtime::process::Process::set_ready;
    let _ = capkv_runtime::queue::Queue::new;
    let _ = capkv_runtime::queue::Queue::trigger;
    let _ = capkv_runtime::secrets::Secrets::watch;
    let _ = capkv_runtime::secrets::Secrets::follow;
    let _ = capkv_runtime::secrets::Secrets::read;
    let _ = capkv_runtime::server::Tls::from_files;
    let _ = capkv_runtime::server::Tls::mutual;
    let _ = capkv_runtime::server::Tls::self_signed;
}

/// Generic methods can only be named by calling them.
async fn generic_methods(
    client: &client::Client,
    cache: &cache::Cache<Pod>,
    doubts: &doubts::Doubts,
    events: &events::Events,
    process: &process::Process,
    queue: queue::Queue,
    pod: &Pod,
) -> client::Result<()> {
    let key = client::Key::of(pod);
    let pass = pass::Pass::new(|| {});
    let _ = client::Error::other("");
    let _ = cache::Watch::<Pod>::labelled("");
    let _: bool = client.serves::<Pod>().await?;
    let _: Option<Pod> = client.get(&key).await?;
    let _: Vec<Pod> = client.list("", "").await?;
    let _: Pod = client.create("", &()).await?;
    let _: Pod = client.patch(pod, serde_json::Value::Null).await?;
    let _: Pod = client.patch_status(pod, serde_json::Value::Null).await?;
    client.delete(pod, Default::default()).await?;
    client.delete_unchanged(pod, Default::default()).await?;
    client.evict(pod).await?;
    let _: bool = cache.any(|_| true);
    let _: Pod = cache.create(&pass, "", &()).await?;
    doubts.raise(pod);
    doubts.attempt(pod, async { Ok(()) }).await?;
    let _: bool = doubts.postpone(&pass, pod);
    events.normal(pod, "", "");
    events.warning(pod, "", "");
    let _ = pass::Shared::default().get_or_start(&pass, 0, || 0);
    let _ = process.lead(None, async { Ok(()) }).await;
    queue.trigger().add(key);
    queue.run(1, async |_, _| Ok(queue::Next::Forget)).await;
    Ok(())
}
