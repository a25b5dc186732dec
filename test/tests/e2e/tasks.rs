//! A team's cluster through the task pages of the manual, with no more rights than the team is given.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE, until_machines};
use capkv_lab::demo::step;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::process::run;
use capkv_lab::production::{self, lacks_programs};
use capkv_lab::reader::Reader;
use capkv_lab::stand_in::full_guest::{kubernetes_version, older_version};
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::wait::within;
use serde_json::json;

use crate::lifecycle::{make_highly_available, without_losing_a_request};
use crate::{install, moving, own_home};

capkv_lab::tests![
    a_team_runs_a_cluster_by_the_manual needs lacks_programs(),
    a_roll_stops_at_an_image_without_the_version needs lacks_programs(),
];

const TEAM: &str = "team-a";

async fn a_team_runs_a_cluster_by_the_manual() -> Result<()> {
    let management = own_home("tasks").await?;
    let (plane, api) = (&management.plane, management.plane.api.within(TEAM));
    let (_storage, operator) = (Storage::start(plane).await?, Reader::new(plane).await?);
    operator.follow("install", "With clusterctl").await?;
    operator.follow("onboard-a-team", "Give them a namespace").await?;

    let (old, new) = (older_version().await?, kubernetes_version().await?);
    let mut member = Reader::in_group(plane, Some(TEAM)).await?;
    member.export("NODE_VM_IMAGE_TEMPLATE", &format!("localhost/lab/node:{old}"));
    member.export("CONTROL_PLANE_REPLICAS", "1");
    member
        .replace("registry.example", "localhost/lab")
        .replace("v1.35.0", &new);
    ensure!(
        member.run("kubectl get nodes").await.is_err(),
        "the member has an administrator's rights"
    );
    member.follow("onboard-a-team", "Let them make a cluster").await?;
    let url = install::serve(&member).await?;
    let tenant = clusterctl::tenant(plane, &api, "demo").await?;
    make_highly_available(&tenant).await?;

    let ensure_version = async |version: &str| {
        let versions = tenant
            .kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}")
            .await?;
        ensure!(versions.split(' ').all(|own| own == version), "{versions}");
        ensure!(tenant.api.client.apiserver_version().await?.git_version == version);
        Ok(())
    };
    ensure_version(&old).await?;
    let before = api.list(MACHINE, "").await?;
    without_losing_a_request(&url, async {
        member
            .follow("upgrade-a-cluster", "Change the version and the image")
            .await?;
        ensure!(
            member
                .follow("upgrade-a-cluster", "Follow it")
                .await?
                .contains("UP-TO-DATE")
        );
        until_machines(&api, "demo", 3, &before).await
    })
    .await?;
    ensure_version(&new).await?;

    member.follow("resize", "Change the number of workers").await?;
    member.follow("resize", "Add a pool").await?;
    member.follow("add-a-gpu", "Add a pool with GPUs").await?;
    until_machines(&api, "demo", 6, &[]).await?;
    let large = tenant
        .api
        .list(NODE, "size=large")
        .await?
        .pop()
        .context("no large Node")?;
    ensure!(api.get(VMI, name(&large)).await?["spec"]["domain"]["memory"]["guest"] == "16Gi");
    let machine = api
        .list(MACHINE, "topology.cluster.x-k8s.io/deployment-name=gpu")
        .await?
        .pop()
        .context("no Machine")?;
    let devices = api.get(VMI, name(&machine)).await?["spec"]["domain"]["devices"].take();
    ensure!(
        devices["gpus"][0]["deviceName"] == "nvidia.com/GA102GL_A10",
        "{devices}"
    );
    ensure!(tenant.api.get(NODE, name(&machine)).await?["spec"]["taints"][0]["key"] == "gpu");

    operator
        .run(&format!(
            "kubectl config set-context --current --namespace={TEAM}"
        ))
        .await?;
    ensure!(
        operator
            .follow("watch-a-fleet", "Find the clusters that need you")
            .await?
            .contains("demo")
    );
    ensure!(
        operator
            .follow("watch-a-fleet", "Find what an upgrade left behind")
            .await?
            .contains("provider")
    );
    without_losing_a_request(&url, restore(plane, &api, &operator)).await
}

async fn a_roll_stops_at_an_image_without_the_version() -> Result<()> {
    let management = own_home("wrong-image").await?;
    let (plane, api) = (&management.plane, management.plane.api.within("default"));
    let (_storage, mut reader) = (Storage::start(plane).await?, Reader::new(plane).await?);
    reader.follow("install", "With clusterctl").await?;
    let (old, new) = (older_version().await?, kubernetes_version().await?);
    let before = step("Make a cluster with three members ", async {
        let image = format!("localhost/lab/node:{old}");
        let environment = [
            ("NODE_VM_IMAGE_TEMPLATE", image.as_str()),
            ("WORKER_REPLICAS", "1"),
        ];
        production::apply(plane, &api, "demo", &environment, json!({})).await?;
        Ok((until_machines(&api, "demo", 4, &[]).await?, String::new()))
    })
    .await?;

    let waiting = step("Change only the version ", async {
        api.patch(
            CLUSTER,
            "demo",
            json!({ "spec": { "topology": { "version": new } } }),
        )
        .await?;
        let with = async |kind: &str| {
            let mut machines = api.list(KV_MACHINE, "").await?;
            machines.retain(|machine| condition(machine, kind)["reason"] == "VersionMismatch");
            ensure!(
                machines.len() == 1,
                "{} machines tell of a mismatch in {kind}",
                machines.len()
            );
            Ok(machines.remove(0))
        };
        let first = within(LONG_PATIENCE, || with("VersionMatches")).await?;
        let waiting = within(LONG_PATIENCE, || with("VMProvisioned")).await?;
        ensure!(
            api.find(VM, name(&waiting)).await?.is_none(),
            "the next machine got a VM"
        );
        let mut kept = api.list(VM, "").await?;
        kept.retain(|vm| !is_deleting(vm) && before.iter().any(|machine| name(machine) == name(vm)));
        ensure!(kept.len() == 3, "{} of the 4 old VMs are left", kept.len());
        Ok((
            waiting,
            text(&condition(&first, "VersionMatches")["message"]).to_owned(),
        ))
    })
    .await?;

    let mismatched = api.list(MACHINE, "").await?;
    reader
        .replace("registry.example", "localhost/lab")
        .replace("v1.35.0", &new)
        .export("WAITING", name(&waiting));
    reader
        .follow("upgrade-a-cluster", "Change the version and the image")
        .await?;
    reader
        .follow("upgrade-a-cluster", "If the image lacks the version")
        .await?;
    step("Wait for the roll to end ", async {
        until_machines(&api, "demo", 4, &mismatched).await?;
        let tenant = clusterctl::tenant(plane, &api, "demo").await?;
        let versions = tenant
            .kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}")
            .await?;
        ensure!(versions.split(' ').all(|own| own == new), "{versions}");
        Ok(((), versions))
    })
    .await
}

/// The VMs run in the old management cluster, which the new one is then given as its infra cluster.
async fn restore(plane: &Plane, api: &Api, operator: &Reader) -> Result<()> {
    let made = api.identities(&[VM, VMI, SERVICE]).await?;
    operator
        .follow("back-up-and-restore", "Back up the cluster's objects")
        .await?;
    api.patch(CLUSTER, "demo", json!({ "spec": { "paused": true } }))
        .await?;

    let target = moving::management("restored").await?;
    let (successor, restored) = (Reader::new(&target.plane).await?, target.plane.api.within(TEAM));
    successor
        .run(&format!("cp -r {}/backup .", operator.home))
        .await?;
    successor.follow("back-up-and-restore", "Restore them").await?;
    step("Name the infra cluster, and find every VM again ", async {
        let kubeconfig = moving::kubeconfig_for(plane, api).await?;
        restored.create_secret("infra", "kubeconfig", kubeconfig).await?;
        production::set_variables(&restored, "demo", json!({ "infraSecretName": "infra" })).await?;
        until_machines(&restored, "demo", 6, &[]).await?;
        ensure!(
            api.identities(&[VM, VMI, SERVICE]).await? == made,
            "something was made anew"
        );
        Ok(((), run(&mut target.plane.kubectl("get machines -A")).await?))
    })
    .await
}
