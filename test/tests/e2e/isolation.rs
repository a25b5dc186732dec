//! Two isolated tenants under a real enforcer. Each closed path is also shown to be open without the policy.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::kube_router::Firewall;
use capkv_lab::network::{self, GATEWAY, Host, can_connect};
use capkv_lab::plane::Plane;
use capkv_lab::process::{Daemon, command, run};
use capkv_lab::sandbox;
use capkv_lab::stand_in::pods::WEB_IMAGE;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::home;

capkv_lab::tests![two_tenants_serve_and_reach_nothing_else];

/// From a range that is set aside for documentation. The lab has it on a host of its own.
const OUTSIDE: &str = "203.0.113.1";
const KUBELET_PORT: u16 = 10250;

/// What it is, and its address and port.
type Target = (&'static str, String);

struct Cluster {
    api: Api,
    member: Ipv4Addr,
    worker: Ipv4Addr,
    endpoint: String,
    load_balancer: String,
}

impl Cluster {
    async fn create(plane: &Plane, namespace: &str) -> Result<Self> {
        let api = plane.namespace(namespace).await?;
        let flavor =
            std::fs::read_to_string(sandbox::repository().join("templates/cluster-template-lb-kccm.yaml"))?;
        let field = "\n  controlPlaneServiceTemplate:";
        let template = sandbox::write(
            "isolated.yaml",
            flavor.replace(field, &format!("\n  isolation: {{}}{field}")),
        )?;
        let tenant = full::create(plane, &api, "c", &format!("--from {template}"), 1, &[]).await?;
        let load_balancer = format!("{}:80", demo::expose(&tenant, &api).await?);
        let object = api.get(KV_CLUSTER, "c").await?;
        ensure!(condition(&object, "Isolated")["status"] == "True");
        let address_of = async |role: &str| {
            let pods = api.list(POD, &format!("cluster.x-k8s.io/role={role}")).await?;
            pod_address(pods.first().context("no launcher Pod")?)
        };
        Ok(Self {
            member: address_of("control-plane").await?,
            worker: address_of("worker").await?,
            endpoint: format!("{}:6443", text(&object["spec"]["controlPlaneEndpoint"]["host"])),
            load_balancer,
            api,
        })
    }

    fn kubelet(&self) -> String {
        format!("{}:{KUBELET_PORT}", self.worker)
    }

    async fn set_isolation(&self, isolation: Value) -> Result<()> {
        let patch = json!({ "spec": { "isolation": isolation } });
        self.api.patch(KV_CLUSTER, "c", patch).await.map(drop)
    }
}

fn pod_address(pod: &Value) -> Result<Ipv4Addr> {
    Ok(text(&pod["status"]["podIP"]).parse()?)
}

/// It listens on 8080 and on 53.
async fn server_pod(api: &Api, labels: Value) -> Result<Ipv4Addr> {
    let spec = json!({ "containers": [{ "name": "web", "image": WEB_IMAGE, "args": ["53"] }] });
    eventually(|| {
        api.ensure(
            POD,
            "server",
            json!({ "metadata": { "labels": labels }, "spec": spec }),
        )
    })
    .await?;
    pod_address(&api.until(POD, "server", is_ready).await?)
}

async fn until_paths(from: Ipv4Addr, are_open: bool, targets: &[Target]) -> Result<()> {
    for (what, address) in targets {
        eventually(async || {
            let is_open = can_connect(from, address).await?;
            ensure!(
                is_open == are_open,
                "from {from} to {what} at {address}: open is {is_open}"
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn check(title: &str, from: Ipv4Addr, are_open: bool, targets: &[Target]) -> Result<()> {
    let names: Vec<_> = targets.iter().map(|(what, _)| *what).collect();
    step(title, async {
        Ok((until_paths(from, are_open, targets).await?, names.join(", ")))
    })
    .await
}

async fn two_tenants_serve_and_reach_nothing_else() -> Result<()> {
    let plane = home().await?;
    let firewall = Firewall::start(plane)?;
    let world = Host::attach(network::next_address()).await?;
    run(&mut world.command("ip", &format!("addr add {OUTSIDE}/32 dev eth0"))).await?;
    run(&mut command(
        "ip",
        &format!("route add {OUTSIDE} via {}", world.address),
    ))
    .await?;
    let mut serve = world.command(sandbox::built("capkv-lab"), "serve 80");
    let _world = Daemon::start("world", serve.env("HOSTNAME", "world"))?;
    let platform = plane.namespace("platform").await?;
    let pod = server_pod(&platform, json!({ "app": "server" })).await?;
    let dns = server_pod(&plane.api.within("kube-system"), json!({ "k8s-app": "kube-dns" })).await?;
    let spec = json!({ "selector": { "app": "server" }, "ports": [{ "port": 80, "targetPort": 8080 }] });
    let service = platform
        .create(SERVICE, "server", json!({ "spec": spec }))
        .await?;

    let (a, b) = (
        Cluster::create(plane, "tenant-a").await?,
        Cluster::create(plane, "tenant-b").await?,
    );
    let outside = ("the outside", format!("{OUTSIDE}:80"));
    let infra = [
        ("an infra Pod", format!("{pod}:8080")),
        (
            "its Service",
            format!("{}:80", text(&service["spec"]["clusterIP"])),
        ),
        ("a DNS Pod's other port", format!("{dns}:8080")),
        ("the infra API on a host", format!("{GATEWAY}:{}", plane.port)),
    ];
    for (own, other) in [(&a, &b), (&b, &a)] {
        let needed = [
            ("its own VM", format!("{}:{KUBELET_PORT}", own.member)),
            ("its API", own.endpoint.clone()),
            ("its load balancer", own.load_balancer.clone()),
            ("DNS", format!("{dns}:53")),
            outside.clone(),
        ];
        check(
            &format!("A VM of {} reaches ", own.api.namespace),
            own.worker,
            true,
            &needed,
        )
        .await?;
        let theirs = [
            ("the other's kubelet", other.kubelet()),
            ("its API server", format!("{}:6443", other.member)),
            ("its load balancer", other.load_balancer.clone()),
        ];
        check(
            "It does not reach ",
            own.worker,
            false,
            &[&infra[..], &theirs].concat(),
        )
        .await?;
    }
    // Nothing is ever sent to this range.
    let policy = a.api.get(NETWORK_POLICY, "c-isolation").await?;
    let rules = items(&policy["spec"]["egress"]).iter();
    let mut blocks = rules
        .flat_map(|rule| items(&rule["to"]))
        .map(|peer| &peer["ipBlock"]);
    let everywhere = blocks
        .find(|block| block["cidr"] == "0.0.0.0/0")
        .context("no rule for the outside")?;
    assert!(items(&everywhere["except"]).contains(&json!("169.254.0.0/16")));

    b.set_isolation(Value::Null).await?;
    let published = [
        ("the other's API server", format!("{}:6443", a.member)),
        ("its load balancer", a.load_balancer.clone()),
    ];
    check(
        "Without isolation, a VM of tenant-b reaches ",
        b.worker,
        true,
        &[&infra[..], &published].concat(),
    )
    .await?;
    let protected = [
        ("tenant-a's kubelet", a.kubelet()),
        ("its etcd", format!("{}:2379", a.member)),
    ];
    check("It still does not reach ", b.worker, false, &protected).await?;
    check("Nor does an infra Pod ", pod, false, &protected).await?;

    let opening = json!([{ "namespaceName": "platform", "matchLabels": { "app": "server" } }]);
    a.set_isolation(json!({ "allowOutside": false, "egress": opening, "ingress": opening }))
        .await?;
    check(
        "With other settings, a VM of tenant-a reaches ",
        a.worker,
        true,
        &infra[..2],
    )
    .await?;
    check("That Pod reaches ", pod, true, &protected).await?;
    check("The VM no longer reaches ", a.worker, false, &[outside]).await?;

    for cluster in [&a, &b] {
        demo::delete_cluster(plane, &cluster.api, "c").await?;
    }
    firewall.stop().await
}
