//! The main job, step by step. These steps are the same in every lab.

pub mod full;
pub mod kubevirt;
pub mod light;

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::api::{Api, CLUSTER_NAME, ingress, items, name, text};
use crate::kinds::*;
use crate::plane::Plane;
use crate::process::run as output;
use crate::stand_in::pods::WEB_IMAGE;
use crate::tenant::Tenant;
use crate::wait::eventually;
use crate::{network, sandbox};

/// Prints a step's title, then its time and the detail that it returns.
pub async fn step<T>(title: &str, work: impl Future<Output = Result<(T, String)>>) -> Result<T> {
    print!("{title:.<74}");
    std::io::stdout().flush()?;
    let start = Instant::now();
    let (value, detail) = work.await.with_context(|| title.trim().to_owned())?;
    println!(" {:5.1} s", start.elapsed().as_secs_f32());
    detail.lines().for_each(|line| println!("    {line}"));
    Ok(value)
}

/// Runs a web server, exposes it, calls it, and returns its address. `infra` is where mirrors appear.
pub async fn expose(tenant: &Tenant, infra: &Api) -> Result<String> {
    let default = tenant.api.within("default");
    let address = step(
        "In the tenant: kubectl expose deployment web --type=LoadBalancer ",
        async {
            tenant
                .kubectl(&format!("create deployment web --image={WEB_IMAGE}"))
                .await?;
            tenant
                .kubectl("expose deployment web --type=LoadBalancer --port=80 --target-port=8080")
                .await?;
            let service = default
                .until(SERVICE, "web", |service| !ingress(service).is_empty())
                .await?;
            Ok((
                ingress(&service).to_owned(),
                tenant.kubectl("get service web").await?,
            ))
        },
    )
    .await?;
    let url = format!("http://{address}/");
    step(&format!("GET {url} "), async {
        let answer = eventually(|| network::get(&url)).await?;
        let pods = default.list(POD, "app=web").await?;
        ensure!(
            pods.iter().any(|pod| answer.contains(name(pod))),
            "no Pod of the tenant gave the answer {answer}"
        );
        Ok(((), format!("{}\n{answer}", route(infra, &address).await?)))
    })
    .await?;
    Ok(address)
}

/// Where the infra cluster sends traffic for an address.
async fn route(infra: &Api, address: &str) -> Result<String> {
    let services = infra.list(SERVICE, "").await?;
    let mirror = name(
        services
            .iter()
            .find(|service| ingress(service) == address)
            .context("no mirror has the address")?,
    );
    let mut node_ports = Vec::new();
    for slice in infra
        .list(SLICE, &format!("kubernetes.io/service-name={mirror}"))
        .await?
    {
        let port = &slice["ports"][0]["port"];
        node_ports.extend(
            items(&slice["endpoints"])
                .iter()
                .map(|endpoint| format!("{}:{port}", text(&endpoint["addresses"][0]))),
        );
    }
    Ok(format!(
        "{address}:80 -> management kube-proxy -> {} -> tenant kube-proxy -> Pod",
        node_ports.join(" or ")
    ))
}

async fn finish(
    plane: &Plane,
    api: &Api,
    tenant: &Tenant,
    address: &str,
    start: Instant,
    keep: bool,
) -> Result<()> {
    if keep {
        explain_kept_lab(&api.namespace, tenant, address);
        sandbox::keep().await;
    } else {
        delete_cluster(plane, api, &tenant.name).await?;
        println!("\nDone in {:.1} s.", start.elapsed().as_secs_f32());
    }
    Ok(())
}

/// Deletes the Cluster, and checks that nothing made for it is left in `api`'s namespace.
pub async fn delete_cluster(plane: &Plane, api: &Api, cluster: &str) -> Result<()> {
    step(&format!("kubectl delete cluster {cluster} "), async {
        output(&mut plane.kubectl(&format!(
            "delete -n {} cluster {cluster} --timeout=5m",
            api.namespace
        )))
        .await?;
        Ok(((), String::new()))
    })
    .await?;
    step("Check that nothing is left ", async {
        let ours = [
            KV_CLUSTER,
            KV_MACHINE,
            VM,
            VMI,
            SECRET,
            SERVICE,
            SLICE,
            NETWORK_POLICY,
            DEPLOYMENT,
            POD,
            ROLE,
            ROLE_BINDING,
        ];
        api.until_none(&ours, "").await?;
        eventually(|| async {
            let is_a_classes =
                |object: &Value| object["metadata"]["ownerReferences"][0]["kind"] == "ClusterClass";
            ensure!(
                api.list(KV_MACHINE_TEMPLATE, "").await?.iter().all(is_a_classes),
                "a machine template is left"
            );
            Ok(())
        })
        .await?;
        api.until_none(&[CONFIG_MAP, SERVICE_ACCOUNT], CLUSTER_NAME)
            .await?;
        Ok((
            (),
            "No machine, VM, Secret, Service, mirror, EndpointSlice or CCM object".into(),
        ))
    })
    .await
}

fn explain_kept_lab(namespace: &str, tenant: &Tenant, address: &str) {
    let door = sandbox::DOOR;
    println!("\nThe lab is still up. {door} runs a command inside it:\n");
    println!("  {door} kubectl get -n {namespace} kubevirtmachines,virtualmachines,services");
    println!(
        "  {door} kubectl --kubeconfig {} get nodes,services",
        tenant.kubeconfig
    );
    println!("  {door} curl http://{address}/");
    println!("  {door} ls {}\n\nEnd it with: rm {door}", sandbox::LOGS);
}
