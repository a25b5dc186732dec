//! The externalgrpc service, as its example deploys it. The test is the autoscaler, with messages of its own.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::grpc::{self, Fields};
use capkv_lab::kinds::*;
use capkv_lab::pki::{self, Identity};
use capkv_lab::stand_in::cluster_api::{machine_spec, reference};
use capkv_lab::wait::eventually;
use serde_json::{Value, json};
use tonic::transport::{self, Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Status};

use crate::provider::capacity::machine_template;
use crate::support::fixtures::*;

capkv_lab::tests![
    a_group_grows_from_zero_and_loses_exactly_the_named_machines,
    a_caller_reaches_only_its_own_cluster
];

pub struct Scaler {
    pub api: Api,
    pub address: String,
    pub identity: Identity,
}

impl Scaler {
    async fn start() -> Result<Self> {
        let (api, identity) = (namespace().await?, pki::issue(["scaler"])?);
        ready_cluster(&api, json!({})).await?;
        let files =
            json!({ "tls.crt": identity.certificate, "tls.key": identity.key, "ca.crt": identity.authority });
        api.create(SECRET, "c-scaler-tls", json!({ "stringData": files }))
            .await?;
        let variables = [("CLUSTER_NAME", "c"), ("PLACEMENT_TIMEOUT", "1s")];
        apply_example(management().await?, &api, "examples/autoscaler", &variables).await?;
        let pod = api.until_all_ready(POD, 1).await?.pop().context("no Pod")?;
        Ok(Self {
            address: format!("https://{}:8086", text(&pod["status"]["podIP"])),
            api,
            identity,
        })
    }

    async fn call(&self, method: &str, request: Fields) -> Result<Fields, Status> {
        self.call_as(Some(&self.identity), method, request).await
    }

    async fn call_as(
        &self,
        caller: Option<&Identity>,
        method: &str,
        request: Fields,
    ) -> Result<Fields, Status> {
        let mut tls = ClientTlsConfig::new()
            .domain_name("scaler")
            .ca_certificate(Certificate::from_pem(&self.identity.authority));
        if let Some(caller) = caller {
            tls = tls.identity(transport::Identity::from_pem(&caller.certificate, &caller.key));
        }
        let channel = Channel::from_shared(self.address.clone())
            .unwrap()
            .tls_config(tls)
            .unwrap()
            .connect_lazy();
        let path = format!("/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/{method}");
        grpc::call(channel, &path, tonic::Request::new(request)).await
    }

    pub async fn refusal(&self, method: &str, request: Fields) -> Code {
        self.call(method, request).await.unwrap_err().code()
    }

    async fn pool(&self, cluster: &str, pool: &str, replicas: u32, annotations: Value) -> Result<()> {
        let sizes = json!({
            "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size": "0",
            "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "3",
        });
        let machine = merged(
            machine_spec(cluster, "", json!({ "dataSecretName": "a" })),
            json!({ "infrastructureRef": reference(KV_MACHINE_TEMPLATE, "t") }),
        );
        let labels = json!({ "node-role.kubernetes.io/batch": "", "private": "yes" });
        let spec = json!({ "clusterName": cluster, "replicas": replicas, "selector": {}, "template": { "metadata": { "labels": labels }, "spec": machine } });
        let object = json!({ "metadata": { "annotations": merged(sizes, annotations) }, "spec": spec });
        self.api.create(MACHINE_DEPLOYMENT, pool, object).await.map(drop)
    }

    /// Its Machine lingers when deleted, as during a drain.
    async fn member(&self, cluster: &str, pool: &str, name: &str, patch: Value) -> Result<()> {
        machine(&self.api, name, patch).await?;
        let labels = json!({ CLUSTER_NAME: cluster, "cluster.x-k8s.io/deployment-name": pool });
        let edit = json!({ "metadata": { "labels": labels, "finalizers": [HOLD] }, "spec": { "clusterName": cluster } });
        self.api.patch(MACHINE, name, edit).await.map(drop)
    }

    /// Each instance's ID, state and class of error.
    async fn until_instances(&self, pool: &str, expected: &[(&str, u64, u64)]) -> Result<()> {
        eventually(|| async {
            let instances = self.call("NodeGroupNodes", id(pool)).await?.all(1);
            let found: Vec<_> = instances
                .iter()
                .map(|instance| {
                    (
                        instance.text(&[1]),
                        instance.at(&[2]).number(1),
                        instance.at(&[2, 2]).number(3),
                    )
                })
                .collect();
            let expected: Vec<_> = expected
                .iter()
                .map(|(vm, state, class)| (format!("kubevirt://{vm}"), *state, *class))
                .collect();
            ensure!(found == expected, "the instances are {found:?}");
            Ok(())
        })
        .await
    }
}

fn id(pool: &str) -> Fields {
    Fields::default().with(1, pool)
}

fn resize(pool: &str, delta: i64) -> Fields {
    Fields::default().with_number(1, delta).with(2, pool)
}

fn node(vm: &str) -> Fields {
    Fields::default().with(1, Fields::default().with(1, format!("kubevirt://{vm}")).0)
}

async fn a_group_grows_from_zero_and_loses_exactly_the_named_machines() -> Result<()> {
    const RUNNING: u64 = 1;
    const CREATING: u64 = 2;
    const DELETING: u64 = 3;
    let scaler = Scaler::start().await?;
    let api = &scaler.api;
    let domain = json!({ "cpu": { "cores": 4 }, "memory": { "guest": "8Gi" } });
    api.create(
        KV_MACHINE_TEMPLATE,
        "t",
        machine_template(json!({ "template": { "spec": { "domain": domain } } })),
    )
    .await?;
    let described = json!({
        "capacity.cluster-autoscaler.kubernetes.io/labels": "team=a",
        "capacity.cluster-autoscaler.kubernetes.io/taints": "batch=yes:NoSchedule",
    });
    scaler.pool("c", "p", 0, described).await?;
    let answer =
        eventually(|| async { Ok(scaler.call("NodeGroupTemplateNodeInfo", id("p")).await?) }).await?;
    let template = answer.at(&[2]);
    assert_eq!(
        answer.at(&[1]).0,
        template.0,
        "old and new autoscalers get the same Node"
    );
    assert_eq!(
        json!(template.at(&[3]).map(2, &[2, 1])),
        json!({ "cpu": "4", "memory": "8Gi", "pods": "110" })
    );
    let labels = json!(template.at(&[1]).map(11, &[2]));
    assert_eq!(
        json!([
            labels["team"],
            labels["node-role.kubernetes.io/batch"],
            labels["private"]
        ]),
        json!(["a", "", null])
    );
    assert_eq!(
        [1, 2, 3].map(|part| template.text(&[2, 5, part])),
        ["batch", "yes", "NoSchedule"]
    );
    for method in ["Refresh", "GPULabel", "GetAvailableGPUTypes", "Cleanup"] {
        scaler.call(method, Fields::default()).await?;
    }
    assert_eq!(
        scaler.refusal("NodeGroupGetOptions", id("p")).await,
        Code::Unimplemented
    );

    let size = async || anyhow::Ok(scaler.call("NodeGroupTargetSize", id("p")).await?.number(1));
    assert_eq!(
        scaler.refusal("NodeGroupIncreaseSize", resize("p", 4)).await,
        Code::OutOfRange
    );
    scaler.call("NodeGroupIncreaseSize", resize("p", 3)).await?;
    assert_eq!(size().await?, 3);
    for name in ["a", "b"] {
        scaler.member("c", "p", name, json!({})).await?;
        api.patch_status(MACHINE, name, json!({ "nodeRef": { "name": name } }))
            .await?;
    }
    scaler
        .member(
            "c",
            "p",
            "homeless",
            with_vm(json!({ "template": { "spec": { "nodeSelector": { "no": "host" } } } })),
        )
        .await?;
    scaler
        .until_instances(
            "p",
            &[("a", RUNNING, 0), ("b", RUNNING, 0), ("homeless", CREATING, 1)],
        )
        .await?;
    // A failure is not reported where the autoscaler could not remove it.
    for (least, class) in [("3", 0), ("0", 1)] {
        api.annotate(
            MACHINE_DEPLOYMENT,
            "p",
            "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size",
            Some(least),
        )
        .await?;
        scaler
            .until_instances(
                "p",
                &[
                    ("a", RUNNING, 0),
                    ("b", RUNNING, 0),
                    ("homeless", CREATING, class),
                ],
            )
            .await?;
    }
    assert_eq!(
        scaler
            .call("NodeGroupForNode", node("homeless"))
            .await?
            .text(&[1, 1]),
        "p"
    );
    assert_eq!(
        scaler
            .refusal("NodeGroupDecreaseTargetSize", resize("p", -2))
            .await,
        Code::FailedPrecondition
    );
    scaler
        .call("NodeGroupDecreaseTargetSize", resize("p", -1))
        .await?;

    let remove = async || scaler.call("NodeGroupDeleteNodes", node("a").with(2, "p")).await;
    tokio::try_join!(remove(), remove())?;
    scaler
        .until_instances(
            "p",
            &[("a", DELETING, 0), ("b", RUNNING, 0), ("homeless", DELETING, 0)],
        )
        .await?;
    hold(api, MACHINE, "a", false).await?;
    api.until_gone(MACHINE, "a").await?;
    remove().await?;
    assert_eq!(size().await?, 1);
    assert!(is_deleting(&api.get(MACHINE, "homeless").await?) && !is_deleting(&api.get(MACHINE, "b").await?));

    api.patch(CLUSTER, "c", json!({ "spec": { "paused": true } }))
        .await?;
    assert_eq!(
        scaler.refusal("NodeGroupIncreaseSize", resize("p", 1)).await,
        Code::Unavailable
    );
    Ok(())
}

async fn a_caller_reaches_only_its_own_cluster() -> Result<()> {
    let scaler = Scaler::start().await?;
    scaler.pool("neighbour", "theirs", 1, json!({})).await?;
    scaler.member("neighbour", "theirs", "n", json!({})).await?;
    scaler
        .pool(
            "c",
            "fixed",
            1,
            json!({ "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": null }),
        )
        .await?;
    scaler.pool("c", "ours", 1, json!({})).await?;
    scaler.until_instances("ours", &[]).await?;
    let groups = scaler.call("NodeGroups", Fields::default()).await?.all(1);
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| (group.text(&[1]), group.number(3)))),
        [("ours".into(), 3)]
    );
    assert_eq!(
        scaler.call("NodeGroupForNode", node("n")).await?.text(&[1, 1]),
        ""
    );
    for (method, request) in [
        ("NodeGroupIncreaseSize", resize("theirs", 1)),
        ("NodeGroupIncreaseSize", resize("fixed", 1)),
        ("NodeGroupNodes", id("../other/ours")),
        ("NodeGroupDeleteNodes", node("n").with(2, "theirs")),
        ("NodeGroupDeleteNodes", node("n").with(2, "ours")),
    ] {
        assert_eq!(scaler.refusal(method, request).await, Code::NotFound, "{method}");
    }
    for caller in [None, Some(&pki::issue(["scaler"])?)] {
        scaler
            .call_as(caller, "NodeGroupIncreaseSize", resize("ours", 1))
            .await
            .unwrap_err();
    }
    for pool in scaler.api.list(MACHINE_DEPLOYMENT, "").await? {
        assert_eq!(pool["spec"]["replicas"], 1);
    }
    assert!(!is_deleting(&scaler.api.get(MACHINE, "n").await?));
    Ok(())
}
