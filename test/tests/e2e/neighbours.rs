//! Mirrors whose addresses the real MetalLB or kube-vip gives, under a stream of requests and one connection that lasts.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::{eventually, until};
use capkv_lab::{kube_vip, network};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::home;
use crate::lifecycle::make_highly_available;

capkv_lab::tests![metallb_loses_nothing, kube_vip_loses_nothing needs kube_vip::lacks()];

async fn metallb_loses_nothing() -> Result<()> {
    take_over_restart_and_cordon(Balancer::MetalLb, "metallb").await
}

async fn kube_vip_loses_nothing() -> Result<()> {
    take_over_restart_and_cordon(Balancer::KubeVip, "kube-vip").await
}

#[derive(Clone, Copy, PartialEq)]
enum Balancer {
    MetalLb,
    KubeVip,
}

impl Balancer {
    /// What a tenant's Service says to be served by it.
    fn asked_for(self) -> Value {
        match self {
            Self::MetalLb => json!({}),
            // kube-vip allocates no addresses.
            Self::KubeVip => {
                json!({ "loadBalancerClass": kube_vip::CLASS, "loadBalancerIP": network::next_load_balancer_address() })
            }
        }
    }

    async fn call(self, (address, port): (&String, u16)) -> Result<()> {
        if self == Self::KubeVip {
            kube_vip::ensure_holds(address).await?;
        }
        network::get(&format!("http://{address}:{port}/")).await.map(drop)
    }
}

const MIRROR_OF: &str = "cluster.x-k8s.io/tenant-service-name";
const INTERVAL: Duration = Duration::from_millis(50);

/// Restarts the CCM. With a selector its mirrors are as the Go CCM's.
async fn run_ccm(api: &Api, uses_selector: bool) -> Result<()> {
    let load_balancer =
        json!({ "useSelector": uses_selector, "classes": { kube_vip::CLASS: kube_vip::CLASS } });
    let config = json!({ "instancesV2": { "zoneAndRegionEnabled": false }, "loadBalancer": load_balancer })
        .to_string();
    api.patch(CONFIG_MAP, "c-ccm", json!({ "data": { "cloud-config": config } }))
        .await?;
    for pod in api.list(POD, "app.kubernetes.io/name=capkv-ccm").await? {
        api.delete(POD, name(&pod)).await?;
        api.until_gone(POD, name(&pod)).await?;
    }
    Ok(())
}

/// Waits until the mirror of a Service is served by this manager's one slice, and returns that.
async fn until_slice(
    api: &Api,
    service: &str,
    manager: &str,
    holds: impl Fn(&Value) -> bool,
) -> Result<Value> {
    eventually(async || {
        let mirror = api
            .list(SERVICE, &format!("{MIRROR_OF}={service}"))
            .await?
            .pop()
            .context("no mirror")?;
        let mut slices = api
            .list(SLICE, &format!("kubernetes.io/service-name={}", name(&mirror)))
            .await?;
        let is_it = |slice: &Value| {
            text(&slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"]).starts_with(manager)
        };
        ensure!(
            matches!(&slices[..], [slice] if is_it(slice) && holds(slice)),
            "{}",
            json!(slices)
        );
        Ok(slices.remove(0))
    })
    .await
}

/// Makes a Service for the web Pods, by default a `Local` one, and returns its address.
async fn expose(
    tenant: &Tenant,
    balancer: Balancer,
    service: &str,
    port: u16,
    patch: Value,
) -> Result<String> {
    let api = tenant.api.within("default");
    let ports = json!([{ "port": port, "targetPort": 8080 }]);
    let spec = json!({ "type": "LoadBalancer", "externalTrafficPolicy": "Local", "selector": { "app": "web" }, "ports": ports });
    api.create(
        SERVICE,
        service,
        merged(json!({ "spec": merged(spec, balancer.asked_for()) }), patch),
    )
    .await?;
    Ok(ingress(
        &api.until(SERVICE, service, |service| !ingress(service).is_empty())
            .await?,
    )
    .to_owned())
}

/// Asks again over the same connection, and returns the greeting.
async fn ask(connection: &mut BufReader<TcpStream>) -> Result<String> {
    connection
        .write_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n")
        .await?;
    let mut line = String::new();
    while !line.starts_with("Hello") {
        line.clear();
        let read = tokio::time::timeout(Duration::from_secs(5), connection.read_line(&mut line)).await;
        ensure!(read?? > 0, "the connection was closed");
    }
    Ok(line)
}

async fn take_over_restart_and_cordon(balancer: Balancer, namespace: &str) -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace(namespace).await?;
    let tenant = full::create(plane, &api, "c", "--flavor lb-kccm", 2, &[]).await?;
    let pods = tenant.api.within("default");
    run_ccm(&api, true).await?;
    demo::expose(&tenant, &api).await?;
    let host = text(&api.list(VMI, "").await?[0]["status"]["nodeName"]).to_owned();
    let _kube_vip = match balancer {
        Balancer::KubeVip => Some(kube_vip::start(plane, &host).await?),
        Balancer::MetalLb => None,
    };
    // A selector sends to every worker, so under Local each needs a Pod.
    let spread = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor",
        "labelSelector": { "matchLabels": { "app": "web" } }, "matchLabelKeys": ["pod-template-hash"],
    }]);
    pods.patch(
        DEPLOYMENT,
        "web",
        json!({ "spec": { "template": { "spec": { "topologySpreadConstraints": spread } } } }),
    )
    .await?;
    make_highly_available(&tenant).await?;

    let by_any_node = json!({ "spec": { "externalTrafficPolicy": "Cluster" } });
    let plain = expose(&tenant, balancer, "plain", 80, by_any_node).await?;
    let local = expose(&tenant, balancer, "local", 80, json!({})).await?;
    let mut sharing = json!({ "metadata": { "annotations": { "metallb.io/allow-shared-ip": "key" } } });
    let shared = expose(&tenant, balancer, "first", 81, sharing.clone()).await?;
    sharing["spec"] = json!({ "loadBalancerIP": shared });
    assert_eq!(expose(&tenant, balancer, "second", 82, sharing).await?, shared);
    let targets = [(&plain, 80), (&local, 80), (&shared, 81), (&shared, 82)];
    for (target, service) in targets.into_iter().zip(["plain", "local", "first", "second"]) {
        until_slice(&api, service, "endpointslice-controller", |slice| {
            items(&slice["endpoints"]).len() == 2
        })
        .await?;
        eventually(async || futures::future::try_join_all((0..20).map(|_| balancer.call(target))).await)
            .await?;
    }
    let mut connection = BufReader::new(TcpStream::connect((local.as_str(), 80)).await?);
    let greeting = ask(&mut connection).await?;
    let (lasting, other): (Vec<_>, Vec<_>) = pods
        .list(POD, "app=web")
        .await?
        .into_iter()
        .partition(|pod| greeting.contains(name(pod)));

    let rounds = Cell::new(0);
    // The Services that share an address keep their selectors, which send to a worker while it has no Pod.
    let calls_shared = Cell::new(true);
    let requests = async {
        loop {
            for target in &targets[..if calls_shared.get() { 4 } else { 2 }] {
                balancer.call(*target).await?;
            }
            ask(&mut connection).await.context("the lasting connection")?;
            rounds.update(|count| count + 1);
            tokio::time::sleep(INTERVAL).await;
        }
    };
    let change = async |title: &str, work: &mut (dyn Future<Output = Result<()>> + Unpin)| {
        step(title, async {
            work.await?;
            let goal = rounds.get() + 40;
            Ok((
                until("more answers", || rounds.get() > goal).await?,
                String::new(),
            ))
        })
        .await
    };
    let takeover = async {
        run_ccm(&api, false).await?;
        for service in ["plain", "local"] {
            until_slice(&api, service, "capkv-ccm", |_| true).await?;
        }
        Ok(())
    };
    let restart = async {
        calls_shared.set(false);
        pods.delete(POD, name(&other[0])).await?;
        pods.until_gone(POD, name(&other[0])).await?;
        pods.until_all_ready(POD, 2).await.map(drop)
    };
    let cordon = async {
        tenant
            .kubectl(&format!("cordon {}", text(&lasting[0]["spec"]["nodeName"])))
            .await?;
        let is_terminating = |endpoint: &Value| endpoint["conditions"]["terminating"] == true;
        until_slice(&api, "plain", "capkv-ccm", |slice| {
            items(&slice["endpoints"]).iter().any(is_terminating)
        })
        .await
        .map(drop)
    };
    let changes = async {
        change("Take over from the selectors ", &mut Box::pin(takeover)).await?;
        change("Restart a Pod of a Local Service ", &mut Box::pin(restart)).await?;
        change(
            "Cordon the Node that has the lasting connection ",
            &mut Box::pin(cordon),
        )
        .await
    };
    tokio::select! {
        done = changes => done?,
        lost = requests => return lost,
    }
    println!("    {} rounds of requests, none lost", rounds.get());
    for service in ["first", "second"] {
        assert_eq!(ingress(&pods.get(SERVICE, service).await?), shared);
    }

    // With no Pod at all a load balancer may withdraw the address. It must return with the Pods.
    tenant.kubectl("scale deployment web --replicas=0").await?;
    until_slice(&api, "local", "capkv-ccm", |slice| {
        items(&slice["endpoints"]).is_empty()
    })
    .await?;
    eventually(async || {
        let is_held = balancer == Balancer::KubeVip && kube_vip::ensure_holds(&local).await.is_ok();
        ensure!(!is_held, "kube-vip has not noticed");
        Ok(())
    })
    .await?;
    tenant.kubectl("scale deployment web --replicas=1").await?;
    eventually(|| balancer.call((&local, 80))).await?;
    demo::delete_cluster(plane, &api, "c").await
}
