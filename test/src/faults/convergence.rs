//! Whether the three clusters hold what the workload wants, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::invariants::{MACHINE_LABEL, SERVICE_LABEL};
use super::stage::{self, Side, Stage};
use super::workload::{EDITED, Wishes, port};
use crate::api::{CLUSTER_NAME, condition, ingress, is_ready, items, name, text};
use crate::kinds::{KV_CLUSTER, KV_MACHINE, Kind, NODE, SECRET, SERVICE, SLICE, VM, VMI};
use crate::sandbox;
use crate::wait::within;

pub async fn wait(stage: &Stage, patience: Duration) -> Result<()> {
    let outcome = within(patience, || check(stage)).await.context("no convergence");
    if outcome.is_err() {
        let kinds: [&[Kind]; 3] = [&[KV_MACHINE], &[VM, VMI, SERVICE, SLICE], &[NODE, SERVICE]];
        for (side, kinds) in Side::ALL.into_iter().zip(kinds) {
            for kind in kinds {
                let objects = stage
                    .api(side)
                    .within("")
                    .list(*kind, "")
                    .await
                    .unwrap_or_default();
                objects
                    .iter()
                    .for_each(|object| sandbox::log(format!("left in {side:?}: {} {object}", kind.name)));
            }
        }
    }
    outcome
}

pub async fn check(stage: &Stage) -> Result<()> {
    let wishes = stage.wishes.lock().clone();
    let backends = check_machines(stage, &wishes).await?;
    check_services(stage, &wishes, &backends).await
}

/// Returns the addresses that should take traffic.
async fn check_machines(stage: &Stage, wishes: &Wishes) -> Result<BTreeSet<String>> {
    let [management, infra, tenant] = Side::ALL.map(|side| stage.api(side));
    let infra = infra.within("");
    let ours = format!("{CLUSTER_NAME}={}", stage::CLUSTER_NAME);
    let machines = management.list(KV_MACHINE, &ours).await?;
    let machines = one_each("KubevirtMachines", &machines, name, &wishes.machines)?;
    one_each(
        "VMs",
        &infra.list(VM, &ours).await?,
        |vm| label(vm, MACHINE_LABEL),
        &wishes.machines,
    )?;
    let secrets = infra.list(SECRET, &ours).await?;
    let secrets = one_each(
        "user data",
        &secrets,
        |secret| name(secret).trim_end_matches("-userdata"),
        &wishes.machines,
    )?;
    let (vmis, nodes) = (
        infra.list(VMI, "").await?,
        tenant.within("").list(NODE, &format!("!{CLUSTER_NAME}")).await?,
    );
    for node in nodes
        .iter()
        .filter(|node| !wishes.machines.contains_key(name(node)))
    {
        // The CCM leaves to Cluster API a Node that it did not get to tie to a VM.
        let is_tied = node["spec"]["providerID"].is_string()
            && node["metadata"]["annotations"]["capk.cluster.x-k8s.io/vm-addresses"].is_string();
        ensure!(!is_tied, "Node {} has outlived its VM", name(node));
    }
    let mut backends = BTreeSet::new();
    for (machine, wish) in &wishes.machines {
        let (object, vmi) = (
            machines[machine.as_str()],
            vmis.iter().find(|vmi| name(vmi) == machine),
        );
        ensure!(
            secrets[machine.as_str()]["data"]["userdata"] == wish.user_data(),
            "{machine} has old user data"
        );
        ensure!(
            is_ready(object) != wish.is_stopped,
            "{machine} is {}",
            condition(object, "Ready")
        );
        if wish.is_stopped {
            continue;
        }
        let address =
            &vmi.with_context(|| format!("{machine} has no VMI"))?["status"]["interfaces"][0]["ipAddress"];
        let node = nodes
            .iter()
            .find(|node| name(node) == machine)
            .with_context(|| format!("{machine} has no Node"))?;
        for described in [object, node] {
            let has_address = items(&described["status"]["addresses"])
                .iter()
                .any(|entry| entry["address"] == *address);
            let has_id = described["spec"]["providerID"] == format!("kubevirt://{machine}");
            ensure!(
                has_address && has_id,
                "{machine} lacks its ID or {address}: {} {}",
                described["spec"],
                described["status"]
            );
        }
        if !wish.is_sick {
            ensure!(
                items(&node["spec"]["taints"]).is_empty(),
                "Node {machine} is tainted: {}",
                node["spec"]
            );
            backends.insert(text(address).to_owned());
        }
    }
    ensure!(
        management.list(KV_CLUSTER, &ours).await?.iter().all(is_ready),
        "the KubevirtCluster is not ready"
    );
    Ok(backends)
}

async fn check_services(stage: &Stage, wishes: &Wishes, backends: &BTreeSet<String>) -> Result<()> {
    let infra = stage.api(Side::Infra);
    let (mirrors, slices) = (
        infra.list(SERVICE, SERVICE_LABEL).await?,
        infra.list(SLICE, "").await?,
    );
    let mirrors = one_each(
        "mirrors",
        &mirrors,
        |mirror| label(mirror, SERVICE_LABEL),
        &wishes.services,
    )?;
    for service in &stage.api(Side::Tenant).list(SERVICE, "").await? {
        let service_name = name(service);
        let Some(&edition) = wishes.services.get(service_name) else {
            let is_released =
                items(&service["metadata"]["finalizers"]).is_empty() && ingress(service).is_empty();
            ensure!(is_released, "{service_name} still has its finalizer or address");
            continue;
        };
        let (mirror, node_port) = (mirrors[service_name], &service["spec"]["ports"][0]["nodePort"]);
        ensure!(
            !ingress(mirror).is_empty() && ingress(service) == ingress(mirror),
            "{service_name} lacks its address"
        );
        let is_current = mirror["spec"]["ports"][0]["port"] == port(edition)
            && mirror["spec"]["ports"][0]["targetPort"] == *node_port
            && mirror["metadata"]["annotations"][EDITED] == service["metadata"]["annotations"][EDITED];
        ensure!(is_current, "the mirror of {service_name} lacks its last edit");
        let mut found = BTreeSet::new();
        for slice in slices
            .iter()
            .filter(|slice| label(slice, "kubernetes.io/service-name") == name(mirror))
        {
            ensure!(
                slice["ports"][0]["port"] == *node_port,
                "a slice of {service_name} aims at an old port"
            );
            found.extend(
                items(&slice["endpoints"])
                    .iter()
                    .filter(|endpoint| endpoint["conditions"]["ready"] == true)
                    .map(|endpoint| text(&endpoint["addresses"][0]).to_owned()),
            );
        }
        ensure!(
            found == *backends,
            "the backends of {service_name} are {found:?}, not {backends:?}"
        );
    }
    Ok(())
}

/// The objects by what they are for, provided that each wish has exactly one and none is left over.
fn one_each<'a, T>(
    what: &str,
    objects: &'a [Value],
    owner: fn(&Value) -> &str,
    wishes: &BTreeMap<String, T>,
) -> Result<BTreeMap<&'a str, &'a Value>> {
    let mut owners: Vec<_> = objects.iter().map(owner).collect();
    owners.sort_unstable();
    let wanted: Vec<_> = wishes.keys().collect();
    ensure!(
        owners == wanted,
        "there are {what} for {owners:?}, and should be for {wanted:?}"
    );
    Ok(objects.iter().map(|object| (owner(object), object)).collect())
}

fn label<'a>(object: &'a Value, key: &str) -> &'a str {
    text(&object["metadata"]["labels"][key])
}
