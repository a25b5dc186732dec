//! The roles of `config/teams`, as Kubernetes aggregates them into `view` and `admin`.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::{Plane, kubectl};
use capkv_lab::process::feed;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::eventually;
use capkv_lab::{manifest, sandbox, tests};
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::deployed::{flavors_ccm, flavors_ccm_objects};
use crate::support::drill::Drill;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

tests![
    an_admin_and_a_viewer_see_their_cluster_and_no_more,
    an_admin_makes_changes_and_deletes_a_cluster
];

/// Someone with one of Kubernetes' own roles in one namespace.
struct Member {
    kubeconfig: String,
    api: Api,
}

impl Member {
    async fn with(role: &str, plane: &Plane, api: &Api) -> Result<Self> {
        api.create(SERVICE_ACCOUNT, role, json!({})).await?;
        let subject = json!({ "kind": "ServiceAccount", "name": role, "namespace": api.namespace });
        let binding = json!({ "roleRef": { "kind": "ClusterRole", "name": role }, "subjects": [subject] });
        api.create(ROLE_BINDING, role, binding).await?;
        let user = Tenant::new(
            &unique(role),
            plane.kubeconfig_of(&api.namespace, role).await?.as_bytes(),
        )?;
        let member = Self {
            api: user.api.within(&api.namespace),
            kubeconfig: user.kubeconfig,
        };
        eventually(|| member.api.list(CLUSTER, "")).await?;
        Ok(member)
    }

    async fn capkv(&self, arguments: &str) -> Result<Ran> {
        Ran::of(&mut bare(&format!(
            "--kubeconfig={} {PATIENT} {arguments}",
            self.kubeconfig
        )))
        .await
    }

    async fn kubectl(&self, arguments: &str, input: &str) -> Result<String> {
        feed(&mut kubectl(&self.kubeconfig, arguments), input).await
    }
}

#[track_caller]
fn assert_forbidden<T: std::fmt::Debug>(outcome: Result<T>) {
    let is_refusal = |error: &anyhow::Error| format!("{error:#}").contains("forbidden");
    assert!(outcome.as_ref().is_err_and(is_refusal), "{outcome:?}");
}

async fn an_admin_and_a_viewer_see_their_cluster_and_no_more() -> Result<()> {
    let layout = Layout::together().await?;
    let (plane, api, drill) = (management().await?, &layout.api, Drill::start(&layout).await?);
    let vmi = drill.machine(json!({})).await?;
    reach(api, "controlPlaneInitialized").await?;
    flavors_ccm(plane, api, 0).await?;
    let (admin, viewer) = tokio::try_join!(
        Member::with("admin", plane, api),
        Member::with("view", plane, api)
    )?;

    for (member, tenant_state) in [(&admin, "Ready"), (&viewer, "Unknown")] {
        let tree = member.capkv("status c -o json").await?.json()?;
        let vm = descend(&tree, &["Machine", "VirtualMachine"]);
        assert_eq!(vm["name"], format!("{}/{}", api.namespace, name(&vmi)));
        assert_eq!(vm["state"], "Ready");
        assert_eq!(descend(&tree, &["CCM"])["reason"], "NoReplicas");
        assert_eq!(descend(&tree, &["Tenant"])["state"], tenant_state, "{tree}");
        let list = member.capkv("status -o json").await?.json()?;
        let row = &list["clusters"][0];
        assert_eq!(
            json!([
                row["machines"]["ready"],
                row["loadBalancers"]["all"],
                row["volumes"]["all"],
                row["ccm"]
            ]),
            json!([1, 0, 0, "down"])
        );
        let version = member.capkv("version").await?;
        version.assert(0, &format!("Cluster {}/c", api.namespace));
        version.assert(0, "cannot read the version of the providers");
        let doctor = member.capkv("doctor -o json").await?.json()?;
        assert_finds(&doctor, "ccm", "Failed", &["no replicas"]);
        assert_finds(&doctor, "provider", "NotChecked", &[]);
        let mut findings = items(&doctor["findings"]).iter();
        assert!(
            findings.all(|found| found["outcome"] != "Failed" || found["check"] == "ccm"),
            "{doctor:#}"
        );

        member.capkv("status -A").await?.assert(1, "forbidden");
        assert_forbidden(member.api.within(PROVIDER_NAMESPACE).list(DEPLOYMENT, "").await);
        assert_forbidden(
            member
                .api
                .patch_status(KV_CLUSTER, "c", json!({ "ready": false }))
                .await,
        );
    }

    for kind in [
        SECRET,
        KUBEADM_TEMPLATE,
        CONTROL_PLANE,
        Kind {
            name: "KubeadmConfig",
            ..KUBEADM_TEMPLATE
        },
    ] {
        assert_forbidden(viewer.api.list(kind, "").await);
    }
    for (kind, name) in [
        (CLUSTER, "c"),
        (KV_CLUSTER, "c"),
        (MACHINE, name(&vmi)),
        (KV_MACHINE, name(&vmi)),
        (VM, name(&vmi)),
    ] {
        assert_forbidden(viewer.api.annotate(kind, name, "a", Some("b")).await);
        assert_forbidden(viewer.api.delete(kind, name).await);
    }
    Ok(())
}

async fn an_admin_makes_changes_and_deletes_a_cluster() -> Result<()> {
    let (plane, api) = (management().await?, namespace().await?);
    let admin = Member::with("admin", plane, &api).await?;
    let template = std::fs::read_to_string(sandbox::repository().join("templates/cluster-template-lb.yaml"))?;
    let objects = manifest::render(&template, |variable| {
        Some(match variable {
            "CLUSTER_NAME" => "c".into(),
            "NAMESPACE" => api.namespace.clone(),
            "KUBERNETES_VERSION" => "v1.34.3".into(),
            "NODE_VM_IMAGE_TEMPLATE" => "localhost/lab/node".into(),
            "CONTROL_PLANE_MACHINE_COUNT" | "WORKER_MACHINE_COUNT" => "1".into(),
            _ => return None,
        })
    })?;
    eventually(|| admin.kubectl("apply -f -", &objects)).await?;
    let pools = api.list(MACHINE_DEPLOYMENT, "").await?;
    let more = json!({ "spec": { "replicas": 3 } });
    admin.api.patch(MACHINE_DEPLOYMENT, name(&pools[0]), more).await?;
    admin
        .api
        .patch(
            KV_CLUSTER,
            "c",
            json!({ "spec": { "addons": { "cloudController": {} } } }),
        )
        .await?;
    admin.kubectl("delete --wait=false -f -", &objects).await?;
    api.until_none(&[CLUSTER, KV_CLUSTER, MACHINE_DEPLOYMENT, CONTROL_PLANE], "")
        .await?;

    // Kubernetes keeps the writing of EndpointSlices from admins, so they cannot give that right to a flavor's CCM.
    assert_forbidden(
        admin
            .kubectl("apply -f -", &flavors_ccm_objects(&api, 0).await?)
            .await,
    );
    assert_forbidden(admin.api.within("default").dry_run(CLUSTER, "c", json!({})).await);

    // The lab lacks the kinds of some flavors, so the rules are read for those.
    let role = plane.api.get(CLUSTER_ROLE, "admin").await?;
    for file in std::fs::read_dir(sandbox::repository().join("templates"))?
        .flatten()
        .filter(|entry| entry.path().is_file())
    {
        let text = std::fs::read_to_string(file.path())?;
        let lines: Vec<_> = text.lines().collect();
        for pair in lines.windows(2) {
            if let Some((version, kind)) = pair[0]
                .strip_prefix("apiVersion: ")
                .zip(pair[1].strip_prefix("kind: "))
            {
                let group = version.split_once('/').map_or("", |(group, _)| group);
                let plural = kind.to_lowercase() + if kind.ends_with('s') { "es" } else { "s" };
                let allows = |rule: &Value| {
                    let has = |field: &str, word: &str| items(&rule[field]).contains(&json!(word));
                    has("apiGroups", group) && has("resources", &plural) && has("verbs", "create")
                };
                ensure!(
                    items(&role["rules"]).iter().any(allows),
                    "an admin cannot create {plural}.{group}"
                );
            }
        }
    }
    Ok(())
}
