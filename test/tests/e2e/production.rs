//! The `production` flavor, from its one command to its deletion.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, until_machines};
use capkv_lab::csi::Workload;
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::kube_router::Firewall;
use capkv_lab::network::can_connect;
use capkv_lab::plane::Plane;
use capkv_lab::process::run;
use capkv_lab::production::{self, lacks_programs};
use capkv_lab::stand_in::full_guest::kubernetes_version;
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::wait::eventually;
use serde_json::json;

use crate::lifecycle::{make_highly_available, without_losing_a_request};
use crate::{home, moving};

capkv_lab::tests![one_command_makes_a_finished_cluster needs lacks_programs()];

const WORKERS: &str = "!cluster.x-k8s.io/control-plane";
/// Three members and two workers.
const MACHINES: usize = 5;

async fn one_command_makes_a_finished_cluster() -> Result<()> {
    let (plane, version) = (home().await?, kubernetes_version().await?);
    let (_storage, api) = (Storage::start(plane).await?, plane.namespace("production").await?);
    let tenant = step(
        "clusterctl generate cluster c --flavor production | kubectl apply ",
        async {
            let image = format!("localhost/lab/node:{version}");
            production::apply(plane, &api, "c", &[("NODE_VM_IMAGE_TEMPLATE", &image)], json!({})).await?;
            until_machines(&api, "c", MACHINES, &[]).await?;
            let tenant = clusterctl::tenant(plane, &api, "c").await?;
            let nodes = tenant.until_nodes(MACHINES as u64).await?;
            Ok((tenant, nodes + &production::until_one_import(&api).await?))
        },
    )
    .await?;
    let workers = api.list(MACHINE, WORKERS).await?;
    step("Call a Pod on another Node, by address and by name ", async {
        Ok((
            (),
            production::check_network(&tenant, [name(&workers[0]), name(&workers[1])]).await?,
        ))
    })
    .await?;
    let url = format!("http://{}/", demo::expose(&tenant, &api).await?);
    make_highly_available(&tenant).await?;
    let pods = Workload::new(&tenant);
    let written = step("Write to a claim ", async {
        pods.claim("data", None, 64).await?;
        Ok((
            pods.read_on("data", name(&workers[0])).await?,
            tenant.kubectl("get pvc").await?,
        ))
    })
    .await?;
    step("Ask for an address, which the policy refuses ", async {
        tenant.kubectl("expose deployment web --name=fixed --type=LoadBalancer --port=80 --load-balancer-ip=198.19.0.200").await?;
        let refusal = pods.api.until_event("fixed", "SyncLoadBalancerFailed").await?;
        Ok((tenant.kubectl("delete service fixed").await.map(drop)?, refusal))
    })
    .await?;
    check_neighbour(plane, &api).await?;

    let (next, old) = (
        format!("localhost/lab/next:{version}"),
        api.list(MACHINE, "").await?,
    );
    let roll = step("Roll to a new image ", async {
        production::set_variables(&api, "c", json!({ "image": next })).await?;
        until_machines(&api, "c", MACHINES, &old).await?;
        let imported = production::until_one_import(&api).await?;
        ensure!(imported.ends_with(&next), "the cache holds {imported}");
        Ok(((), imported))
    });
    without_losing_a_request(&url, roll).await?;

    let added = step("Add a pool with its own size, labels and taints ", async {
        let taint = json!({ "key": "team", "value": "data", "effect": "PreferNoSchedule" });
        let variables = json!({ "memory": "8Gi", "diskSize": "100Gi", "nodeLabels": { "team": "data" }, "nodeTaints": [taint] });
        production::add_pool(&api, "c", "large", 1, variables).await?;
        until_machines(&api, "c", MACHINES + 1, &[]).await?;
        let node = tenant.api.list(NODE, "team=data").await?.pop().context("no Node has the label")?;
        ensure!(items(&node["spec"]["taints"]).contains(&taint), "{}", node["spec"]);
        ensure!(api.get(VMI, name(&node)).await?["spec"]["domain"]["memory"]["guest"] == "8Gi");
        Ok((name(&node).to_owned(), production::until_one_import(&api).await?))
    })
    .await?;

    let (target, made) = (
        moving::management("next-home").await?,
        api.identities(&[VM, VMI, SERVICE]).await?,
    );
    let moved = moving::move_namespace(plane, &target.plane, &api.namespace).await?;
    step(
        "Name the infra cluster, and use storage and a load balancer again ",
        async {
            api.until_none(&[DEPLOYMENT], "").await?;
            moved
                .create_secret("infra", "kubeconfig", moving::infra_kubeconfig(&api).await?)
                .await?;
            production::set_variables(
                &moved,
                "c",
                json!({ "infraSecretName": "infra", "volumeDeletionPolicy": "Delete" }),
            )
            .await?;
            until_machines(&moved, "c", MACHINES + 1, &[]).await?;
            ensure!(
                api.identities(&[VM, VMI, SERVICE]).await? == made,
                "something was made anew"
            );
            moving::expose_again(&tenant).await?;
            ensure!(
                pods.read_on("data", &added).await? == written,
                "the data has changed"
            );
            Ok(((), String::new()))
        },
    )
    .await?;

    run(&mut target
        .plane
        .kubectl("delete -n production cluster c --timeout=5m"))
    .await?;
    step("Delete it, and check that nothing is left ", async {
        moved
            .until_none(&[KV_CLUSTER, KV_MACHINE, DEPLOYMENT, POD, RESOURCE_SET], "")
            .await?;
        api.until_none(
            &[
                VM,
                VMI,
                POD,
                SERVICE,
                SLICE,
                NETWORK_POLICY,
                DATA_VOLUME,
                RESOURCE_SET,
            ],
            "",
        )
        .await?;
        for api in [&api, &moved] {
            api.until_none(&[SECRET, CONFIG_MAP, SERVICE_ACCOUNT, ROLE_BINDING], CLUSTER_NAME)
                .await?;
        }
        Ok(((), String::new()))
    })
    .await
}

/// Neither reaches the other's kubelet, though the neighbour has no policy.
async fn check_neighbour(plane: &Plane, api: &Api) -> Result<()> {
    let beside = plane.namespace("production-neighbour").await?;
    full::create(plane, &beside, "n", "--flavor lb", 0, &[]).await?;
    let address = async |api: &Api| {
        let pod = api
            .list(POD, "kubevirt.io=virt-launcher")
            .await?
            .pop()
            .context("no VM")?;
        anyhow::Ok(text(&pod["status"]["podIP"]).parse::<Ipv4Addr>()?)
    };
    let (own, other) = (address(api).await?, address(&beside).await?);
    let until_paths = async |are_open: bool| {
        for (from, to) in [(own, other), (other, own)] {
            let is_open = can_connect(from, &format!("{to}:10250")).await?;
            ensure!(is_open == are_open, "from {from} to {to}: open is {is_open}");
        }
        Ok(())
    };
    step(
        "Under an enforcer, it and a neighbour do not reach each other ",
        async {
            until_paths(true).await?;
            let firewall = Firewall::start(plane)?;
            eventually(|| until_paths(false)).await?;
            Ok((firewall.stop().await?, String::new()))
        },
    )
    .await?;
    demo::delete_cluster(plane, &beside, "n").await
}
