//! The manual's tables of rights are those of the shipped roles, and the optional ones really are.
//!
//! Every other test runs under the shipped roles. So a new right must be added to a role, and then to a table.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::process::Daemon;
use capkv_lab::sandbox;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![
    the_tables_are_the_shipped_roles_and_need_no_more_than_go,
    the_ccm_works_with_the_least_rights_and_names_each_that_it_lacks,
    the_provider_works_with_the_least_rights_in_one_namespace,
];

/// Each is a resource, as `name.group`, and a verb.
type Rights = BTreeSet<(String, String)>;

#[derive(Default)]
struct Table {
    needed: Rights,
    optional: Rights,
    of_go: Rights,
}

impl Table {
    /// The one under the heading that names this folder of `config`.
    fn of(folder: &str) -> Result<Self> {
        let page = std::fs::read_to_string(sandbox::repository().join("docs/rights.md"))?;
        let is_it = |section: &&str| {
            section
                .lines()
                .next()
                .is_some_and(|title| title.contains(&format!("`config/{folder}`")))
        };
        let section = page
            .split("\n## ")
            .find(is_it)
            .with_context(|| format!("no table for {folder}"))?;
        let mut table = Self::default();
        for row in section.lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let [_, resources, of_go, needed, optional, fallback, _] = cells[..] else {
                anyhow::bail!("{row} lacks a cell")
            };
            ensure!(
                optional.is_empty() == fallback.is_empty(),
                "{row} must say what is done without"
            );
            let words = |cell: &str| {
                Vec::from_iter(
                    cell.split([',', ' ', '`'])
                        .filter(|word| !word.is_empty())
                        .map(String::from),
                )
            };
            for (rights, verbs) in [
                (&mut table.of_go, of_go),
                (&mut table.needed, needed),
                (&mut table.optional, optional),
            ] {
                for resource in words(resources) {
                    rights.extend(words(verbs).into_iter().map(|verb| (resource.clone(), verb)));
                }
            }
        }
        Ok(table)
    }

    /// The needed rights, and `update` where the page says that it stands in for `patch`.
    fn least_rules(&self) -> Vec<Value> {
        let stands_in = |(resource, verb): &&(String, String)| {
            verb == "update"
                && ["leases.coordination.k8s.io", "secrets", "services"].contains(&resource.as_str())
        };
        self.needed
            .iter()
            .chain(self.of_go.iter().filter(stands_in))
            .map(|(resource, verb)| rule(resource, &[verb]))
            .collect()
    }
}

fn rule(resource: &str, verbs: &[&str]) -> Value {
    let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
    json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs })
}

fn shipped(folder: &str) -> Result<Rights> {
    let manifest = std::fs::read_to_string(sandbox::repository().join(format!("config/{folder}/rbac.yaml")))?;
    let mut rights = Rights::new();
    for object in serde_saphyr::from_multiple::<Value>(&manifest)? {
        for rule in items(&object["rules"]) {
            for resource in items(&rule["resources"]) {
                let name = format!("{}.{}", text(resource), text(&rule["apiGroups"][0]));
                rights.extend(
                    items(&rule["verbs"])
                        .iter()
                        .map(|verb| (name.trim_end_matches('.').into(), text(verb).into())),
                );
            }
        }
    }
    Ok(rights)
}

async fn the_tables_are_the_shipped_roles_and_need_no_more_than_go() -> Result<()> {
    for folder in ["provider", "infra", "ccm", "tenant", "csi"] {
        let Table {
            needed,
            optional,
            of_go,
        } = Table::of(folder)?;
        let (listed, shipped) = (&needed | &optional, shipped(folder)?);
        assert_eq!(
            &listed ^ &shipped,
            Rights::new(),
            "config/{folder} and its table differ"
        );
        assert_eq!(
            &needed - &of_go,
            Rights::new(),
            "config/{folder} needs more than Go"
        );
    }
    Ok(())
}

/// Waits for exactly one warning with each of these texts.
async fn until_warned_once(process: &Daemon, texts: &[&str]) -> Result<()> {
    eventually(|| async {
        let log = process.log().replace('\\', "");
        for words in texts {
            let count = log
                .lines()
                .filter(|line| line.contains("WARN") && line.contains(words))
                .count();
            ensure!(count == 1, "{count} warnings have {words:?}: {log}");
        }
        Ok(())
    })
    .await
}

async fn the_ccm_works_with_the_least_rights_and_names_each_that_it_lacks() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant {
        api, infra, plane, ..
    } = &tenant;
    let mut infra_rules = Table::of("ccm")?.least_rules();
    infra.patch(ROLE, "ccm", json!({ "rules": infra_rules })).await?;
    plane
        .api
        .patch(
            CLUSTER_ROLE,
            "capkv-ccm",
            json!({ "rules": Table::of("tenant")?.least_rules() }),
        )
        .await?;
    api.within("kube-system").delete(ROLE, "capkv-ccm").await?;
    let worker = tenant.vm("w", json!({})).await?;
    let taint = json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
    plane
        .api
        .create(
            NODE,
            "w",
            json!({ "spec": { "taints": [taint] }, "status": readiness("True") }),
        )
        .await?;
    plane
        .api
        .create(
            NODE,
            "lost",
            json!({ "spec": { "providerID": "kubevirt://lost" } }),
        )
        .await?;

    let mut ccm = tenant.ccm("", "")?;
    plane
        .api
        .until(NODE, "w", |node| {
            node["spec"]["providerID"] == "kubevirt://w" && node["spec"]["taints"].is_null()
        })
        .await?;
    let (kept, kept_mirror) = expose(&tenant, "kept", json!({})).await?;
    let (_, mirror) = expose(&tenant, "web", json!({})).await?;
    api.until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    let edited = api
        .patch(
            SERVICE,
            "web",
            json!({ "spec": { "ports": [{ "name": "http", "port": 81, "nodePort": 30081 }] } }),
        )
        .await?;
    until_backends(&tenant, &mirror, &[&worker], node_port(&edited)).await?;
    api.delete(SERVICE, "web").await?;
    api.until_gone(SERVICE, "web").await?;
    assert_eq!(infra.find(SERVICE, &mirror).await?, None);
    let lacking = [
        "patch leases",
        "get namespaces",
        "get services",
        "through services/status",
        "patch nodes/status",
        "create events",
        "list, watch events",
        "list, watch, create, patch, delete endpointslices",
        r#"cannot list resource "services""#,
        r#"cannot get resource "virtualmachines""#,
    ];
    until_warned_once(&ccm, &lacking).await?;
    until_logged(&ccm, "may list but not watch").await?;
    plane.api.get(NODE, "lost").await?;
    assert!(ccm.terminate().await?.success());

    // The remaining rights matter only once it writes slices.
    infra_rules.push(rule("endpointslices.discovery.k8s.io", &["*"]));
    infra.patch(ROLE, "ccm", json!({ "rules": infra_rules })).await?;
    let ccm = tenant.ccm("", "")?;
    let (service, mirror) = expose(
        &tenant,
        "local",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    tenant.place_pods("local", &[]).await?;
    until_backends(&tenant, &mirror, &[&worker], node_port(&service)).await?;
    until_backends(&tenant, &kept_mirror, &[&worker], node_port(&kept)).await?;
    until_warned_once(
        &ccm,
        &[
            "get, delete endpoints",
            "list, watch pods",
            r#"cannot list resource "endpointslices""#,
        ],
    )
    .await?;
    assert!(infra.get(SERVICE, &kept_mirror).await?["spec"]["selector"].is_object());
    Ok(())
}

async fn the_provider_works_with_the_least_rights_in_one_namespace() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    api.create(SERVICE_ACCOUNT, "platform", json!({})).await?;
    api.create(
        ROLE,
        "platform",
        json!({ "rules": Table::of("provider")?.least_rules() }),
    )
    .await?;
    let binding = json!({ "roleRef": { "kind": "Role", "name": "platform" }, "subjects": [{ "kind": "ServiceAccount", "name": "platform" }] });
    api.create(ROLE_BINDING, "platform", binding).await?;
    let kubeconfig = sandbox::write(
        &unique("platform"),
        plane.kubeconfig_of(&api.namespace, "platform").await?,
    )?;
    let provider = provider(
        plane,
        &format!(
            "--kubeconfig={kubeconfig} --namespace={} --leader-elect",
            api.namespace
        ),
    )
    .await?;

    ready_cluster(&api, json!({})).await?;
    let machine = ready_machine(&api, "m").await?;
    assert!(text(mark(&machine, "infra-cluster")).starts_with("account:"));
    ready_machine(&api, "n").await?;
    api.delete(VM, "n").await?;
    api.until_reason(KV_MACHINE, "n", "VMNotFound").await?;
    for (kind, name) in [(KV_MACHINE, "m"), (KV_MACHINE, "n"), (KV_CLUSTER, "c")] {
        api.delete(kind, name).await?;
        api.until_gone(kind, name).await?;
    }
    api.until_none(&[VM, SERVICE], "").await?;
    assert_eq!(api.find(SECRET, "m-userdata").await?, None);
    let lacking = [
        "patch leases",
        "get namespaces",
        "create events",
        r#"cannot list resource "kubevirtremediations""#,
        r#"cannot list resource "kubevirtmachinetemplates""#,
        r#"cannot patch resource "machines""#,
    ];
    until_warned_once(&provider, &lacking).await?;
    until_logged(&provider, "may not list and watch").await
}
