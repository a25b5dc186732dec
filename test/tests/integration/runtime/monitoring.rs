//! `config/monitoring` with a real Prometheus, which scrapes the programs as they are deployed.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::prometheus::{self, Prometheus};
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::wait::eventually;
use capkv_lab::{sandbox, vm_specs};
use serde_json::{Value, json};

use crate::ccm::fleet::{opt_in, until_served};
use crate::support::deployed::{flavors_ccm, install_monitoring};
use crate::support::drill::{Drill, RWO};
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{load_balancer, readiness};

capkv_lab::tests![alerts_name_their_cluster_and_every_panel_has_data];

/// With `up` and the other series that Prometheus makes for each target.
const MOST_SERIES_OF_A_CLUSTER: usize = 20;

async fn alerts_name_their_cluster_and_every_panel_has_data() -> Result<()> {
    let plane = management().await?;
    install_monitoring().await?;
    let monitor = plane
        .api
        .within(PROVIDER_NAMESPACE)
        .get(POD_MONITOR, "capkv-ccm")
        .await?;
    assert!(monitor["spec"]["podMetricsEndpoints"][0]["authorization"].is_null());
    // The test with promtool covers how long each alert waits.
    let mut rules = prometheus::rules()?;
    for group in rules["groups"].as_array_mut().context("no groups")? {
        for rule in group["rules"].as_array_mut().context("no rules")? {
            rule["for"] = json!("0s");
        }
    }
    let (prometheus, (own, own_tenant), (in_fleet, fleet_tenant)) = tokio::try_join!(
        Prometheus::start(plane, &rules),
        healthy(json!({ "cloudController": {} })),
        healthy(Value::Null),
    )?;
    let until_series = async |api: &Api, series: &str| {
        let query = series.replace('@', &format!("cluster_namespace={:?}", api.namespace));
        eventually(async || prometheus.query(&query).await?.pop().context(query.clone())).await
    };
    until_series(
        &own,
        r#"capkv_leases{@,cluster_name="c",job="capk-ccm",state="held"} == 1"#,
    )
    .await?;
    for api in [&own, &in_fleet] {
        until_series(api, "capkv_cluster_ccm_available{@} == 1").await?;
        until_series(api, r#"capkv_cluster_machines{@,state="ready"} == 1"#).await?;
        until_firing(&prometheus, api, &[]).await?;
    }

    let manual = json!({ "metadata": { "annotations": { MANUAL: "" } } });
    for tenant in [&own_tenant, &fleet_tenant] {
        let api = tenant.api.within("default");
        api.create(SERVICE, "pending", load_balancer(manual.clone()))
            .await?;
    }
    let (stuck, unbalanced, without_ccm, cut_off) = tokio::try_join!(
        with_stuck_machines(),
        without_load_balancer(manual),
        with_stopped_ccm(plane),
        with_silent_tenant(plane),
    )?;
    let of_machines = [
        "CapkvHostDrainBlocked",
        "CapkvMachineNotReady",
        "CapkvNodeNotJoined",
        "CapkvQuorumOnOneHost",
    ];
    let expected: [(&Api, &[&str]); 6] = [
        (&own, &["CapkvMirrorsPending"]),
        (&in_fleet, &["CapkvMirrorsPending"]),
        (&stuck, &of_machines),
        (&unbalanced, &["CapkvClusterNotReady"]),
        (&without_ccm, &["CapkvCCMDown"]),
        (&cut_off, &["CapkvClusterUnreachable"]),
    ];
    for (api, _) in expected {
        backdate(api).await?;
    }
    for (api, alerts) in expected {
        until_firing(&prometheus, api, alerts).await?;
        let query = format!(
            r#"{{cluster_namespace={:?},__name__!~"ALERTS.*"}}"#,
            api.namespace
        );
        let series = prometheus.query(&query).await?;
        assert!(series.len() <= MOST_SERIES_OF_A_CLUSTER, "{series:#?}");
    }
    every_panel_has_data(&prometheus).await?;

    // No series outlives its cause or its cluster.
    fleet_tenant
        .api
        .within("default")
        .delete(SERVICE, "pending")
        .await?;
    without_ccm.delete(CLUSTER, "c").await?;
    until_firing(&prometheus, &in_fleet, &[]).await?;
    until_series(&without_ccm, "absent(capkv_cluster_machines{@})").await?;
    until_firing(&prometheus, &without_ccm, &[]).await?;
    opt_in(&in_fleet, None).await?;
    own.patch(KV_CLUSTER, "c", json!({ "spec": { "addons": null } }))
        .await
        .map(drop)
}

/// Waits until just these alerts name the cluster `c` of this namespace.
async fn until_firing(prometheus: &Prometheus, api: &Api, expected: &[&str]) -> Result<()> {
    let cluster = format!("cluster {}/c ", api.namespace);
    eventually(async || {
        let mut alerts = prometheus.alerts().await?;
        alerts.retain(|alert| alert["labels"]["cluster_namespace"] == api.namespace);
        let names = BTreeSet::from_iter(alerts.iter().map(|alert| text(&alert["labels"]["alertname"])));
        let names_it = |alert: &Value| {
            alert["labels"]["cluster_name"] == "c"
                && text(&alert["annotations"]["summary"]).contains(&cluster)
        };
        ensure!(
            names.iter().eq(expected) && alerts.iter().all(names_it),
            "expected {expected:?}: {alerts:#?}"
        );
        Ok(())
    })
    .await
}

async fn every_panel_has_data(prometheus: &Prometheus) -> Result<()> {
    let file = std::fs::read(sandbox::repository().join("config/monitoring/dashboard.json"))?;
    let dashboard: Value = serde_json::from_slice(&file)?;
    let panels = items(&dashboard["panels"]).iter();
    let panels: Vec<_> = panels.filter(|panel| panel["type"] != "row").collect();
    assert!(!panels.is_empty());
    for panel in panels {
        let (title, expression) = (&panel["title"], text(&panel["targets"][0]["expr"]));
        // A count falls back to 0, which would hide a wrong query.
        let is_data = |result: &Value| {
            result["value"][1] != "NaN" && (panel["type"] != "stat" || result["value"][1] != "0")
        };
        eventually(async || {
            let results = prometheus.query(expression).await?;
            ensure!(results.iter().any(is_data), "{title} shows {results:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Makes each condition as old as if it had not changed for years. The provider keeps such times.
async fn backdate(api: &Api) -> Result<()> {
    for kind in [KV_CLUSTER, KV_MACHINE] {
        for listed in api.list(kind, "").await? {
            eventually(async || {
                let mut object = api.get(kind, name(&listed)).await?;
                for condition in object["status"]["conditions"]
                    .as_array_mut()
                    .context("no conditions")?
                {
                    condition["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
                }
                let metadata = json!({ "resourceVersion": object["metadata"]["resourceVersion"] });
                let patch = json!({ "metadata": metadata, "status": object["status"] });
                api.patch(kind, &format!("{}/status", name(&listed)), patch).await
            })
            .await?;
        }
    }
    Ok(())
}

/// With a machine, a load balancer and a tenant of its own. Without add-ons, the fleet's CCM serves it.
async fn healthy(addons: Value) -> Result<(Api, Plane)> {
    let (api, tenant) = (namespace().await?, Plane::start(&unique("tenant")).await?);
    api.create_secret("c-kubeconfig", "value", std::fs::read(&tenant.kubeconfig)?)
        .await?;
    ready_cluster(&api, json!({ "spec": { "addons": addons } })).await?;
    reach(&api, "controlPlaneInitialized").await?;
    ready_machine(&api, "m").await?;
    tenant
        .api
        .create(NODE, "m", json!({ "status": readiness("True") }))
        .await?;
    if addons.is_null() {
        opt_in(&api, Some("fleet")).await?;
    }
    until_served(&tenant, "web").await?;
    Ok((api, tenant))
}

async fn with_stuck_machines() -> Result<Api> {
    let layout = Layout::together().await?;
    let (api, drill) = (&layout.api, Drill::start(&layout).await?);
    drill.members::<2>(with_disk(RWO)).await?;
    api.until_condition(KV_CLUSTER, "c", "ControlPlaneSpread", "QuorumOnOneHost")
        .await?;

    let manual_restart = with_vm(json!({ "runStrategy": "RerunOnFailure" }));
    let vmi = drill.machine(merged(with_disk(RWO), manual_restart)).await?;
    drill.evict(&vmi).await?;
    drill.until(&vmi, "EvacuationBlocked").await?;

    let unjoined = unique("m");
    machine(api, &unjoined, json!({})).await?;
    api.until_condition(KV_MACHINE, &unjoined, "NodeProviderIDSet", "WaitingForNode")
        .await?;

    // As CDI leaves a disk whose StorageClass does not exist.
    let labels = json!({ "kubevirt.io/created-by": "1" });
    let volume = json!({ "metadata": { "labels": labels }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
    api.create(DATA_VOLUME, "diskless-root", volume).await?;
    api.patch_status(DATA_VOLUME, "diskless-root", json!({ "phase": "Pending" }))
        .await?;
    machine(api, "diskless", with_disk(RWO)).await?;
    api.until_reason(KV_MACHINE, "diskless", "DVPending").await?;
    Ok(api.clone())
}

async fn without_load_balancer(manual: Value) -> Result<Api> {
    let api = namespace().await?;
    let service = merged(manual, json!({ "spec": { "type": "LoadBalancer" } }));
    cluster(
        &api,
        json!({ "spec": { "controlPlaneServiceTemplate": service } }),
    )
    .await?;
    api.until_reason(KV_CLUSTER, "c", "WaitingForLoadBalancer")
        .await?;
    Ok(api)
}

async fn with_stopped_ccm(plane: &Plane) -> Result<Api> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    flavors_ccm(plane, &api, 0).await?;
    reach(&api, "controlPlaneInitialized").await?;
    Ok(api)
}

async fn with_silent_tenant(plane: &Plane) -> Result<Api> {
    let api = namespace().await?;
    let kubeconfig = plane.kubeconfig_text(ADMIN_TOKEN, "default", Some("127.0.0.1:1"));
    api.create_secret("c-kubeconfig", "value", kubeconfig).await?;
    ready_cluster(&api, json!({})).await?;
    reach(&api, "controlPlaneInitialized").await?;
    ready_machine(&api, "m").await?;
    api.until_condition(KV_MACHINE, "m", "NodeProviderIDSet", "TenantUnreachable")
        .await?;
    Ok(api)
}
