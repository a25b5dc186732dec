//! Whether a cluster's cloud controller manager (CCM) works, for `status` and `doctor`.

use capkv_api::capi::is_paused;
use capkv_api::meta::Meta;
use capkv_api::program::{Container, Deployment};
use capkv_runtime::client::Key;
use k8s_openapi::jiff::SignedDuration;

use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::programs::{Programs, image_name, uses_fleet};
use crate::read::rights::{self, Right};
use crate::read::survey::Survey;

/// A working CCM renews its lease every few seconds. The rest allows for a clock that is off.
const LEASE_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

#[derive(Debug, Default)]
pub struct Ccm {
    /// `None` if it runs where this cannot see it.
    pub deployment: Option<Key>,
    pub fault: Option<Trouble>,
    pub warnings: Vec<Trouble>,
    /// Its lease could not be read, so a Pod that runs may still do nothing.
    pub is_unseen: bool,
}

#[derive(Debug)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
    pub remedy: String,
}

/// The tenant's lease, which any CCM holds while it works.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lease {
    Unseen,
    Absent,
    RenewedAgo(SignedDuration),
}

pub fn of_surveyed(survey: &Survey, cluster: &Cluster) -> Option<Ccm> {
    let lease = match survey.tenant(cluster).map(|tenant| &tenant.ccm_lease_age) {
        Ok(Ok(Some(age))) => Lease::RenewedAgo(*age),
        Ok(Ok(None)) => Lease::Absent,
        Ok(Err(_)) | Err(_) => Lease::Unseen,
    };
    let lacking = survey
        .lacking_by_ccm
        .get(&Key::of(cluster))
        .and_then(|lacking| lacking.as_deref().ok());
    judge(
        cluster,
        survey.inventory.infrastructure(cluster)?,
        &survey.programs,
        lease,
        lacking.unwrap_or_default(),
    )
}

/// `None` if the cluster has no CCM, or none can run: before the tenant has started, and while it is deleted.
pub fn judge(
    cluster: &Cluster,
    object: &KubevirtCluster,
    programs: &Programs,
    lease: Lease,
    lacking: &[Right],
) -> Option<Ccm> {
    let has_started = cluster
        .status
        .iter()
        .any(|status| status.initialization.control_plane_initialized);
    let deployment = programs.ccm_of(cluster);
    let is_addon = object
        .spec
        .addons
        .iter()
        .any(|addons| addons.cloud_controller.is_some());
    let is_expected =
        deployment.is_some() || is_addon || uses_fleet(cluster) || matches!(lease, Lease::RenewedAgo(_));
    if !has_started || cluster.is_deleting() || !is_expected {
        return None;
    }
    let (essential, optional): (Vec<Right>, _) = lacking.iter().cloned().partition(is_essential);
    let missing = (is_addon && deployment.is_none() && programs.ccms.is_ok()).then(|| Trouble {
        reason: "NotFound",
        message: "Its Deployment does not exist".into(),
        remedy: "Read the KubevirtCluster's condition AddonsInstalled".into(),
    });
    // The fleet's CCM leaves a paused cluster alone.
    let rests = cluster.spec.paused || is_paused(cluster, None);
    let fault = missing
        .or(deployment.and_then(stopped))
        .or(without_rights(&essential, "so it cannot work"))
        .or(deployment.and_then(unavailable))
        .or(idle(deployment, lease).filter(|_| !rests));
    let warnings = [
        deployment.and_then(|deployment| skew(deployment, programs)),
        without_rights(&optional, "so it does less"),
    ];
    Some(Ccm {
        deployment: deployment.map(Key::of),
        fault,
        warnings: warnings.into_iter().flatten().collect(),
        is_unseen: lease == Lease::Unseen,
    })
}

fn stopped(deployment: &Deployment) -> Option<Trouble> {
    (deployment.spec.replicas == Some(0)).then(|| Trouble {
        reason: "NoReplicas",
        message: format!("Deployment {} has no replicas", Key::of(deployment)),
        remedy: format!(
            "Run `kubectl scale -n {} deployment/{} --replicas=1`",
            deployment.ns(),
            deployment.name()
        ),
    })
}

fn unavailable(deployment: &Deployment) -> Option<Trouble> {
    (!deployment.is_available()).then(|| Trouble {
        reason: "Unavailable",
        message: format!("Deployment {} has no available Pod", Key::of(deployment)),
        remedy: read_log(deployment),
    })
}

fn read_log(deployment: &Deployment) -> String {
    format!(
        "Run `kubectl logs -n {} deployment/{}`",
        deployment.ns(),
        deployment.name()
    )
}

fn without_rights(lacking: &[Right], consequence: &str) -> Option<Trouble> {
    (!lacking.is_empty()).then(|| Trouble {
        reason: "MissingRights",
        message: format!(
            "It may not {} beside the VMs, {consequence}",
            rights::describe(lacking)
        ),
        remedy: "Give its account the rules of config/ccm/rbac.yaml, and restart it".into(),
    })
}

fn is_essential(right: &Right) -> bool {
    matches!(
        (right.resource.as_str(), right.verb.as_str()),
        ("virtualmachineinstances", "get" | "list") | ("services", "get" | "create" | "delete")
    )
}

fn idle(deployment: Option<&Deployment>, lease: Lease) -> Option<Trouble> {
    let is_unusual = |word: &String| {
        word.starts_with("--leader-elect=f") || word.starts_with("--leader-elect-resource-name")
    };
    let has_other_lease =
        |container: &Container| container.command.iter().chain(&container.args).any(is_unusual);
    let message = match lease {
        _ if deployment.and_then(Deployment::ccm).is_some_and(has_other_lease) => return None,
        Lease::Absent => "No CCM has taken its lease in the tenant".into(),
        Lease::RenewedAgo(age) if age > LEASE_PATIENCE => {
            format!(
                "No CCM has renewed its lease in the tenant for {} minutes",
                age.as_mins()
            )
        }
        Lease::RenewedAgo(_) | Lease::Unseen => return None,
    };
    let elsewhere = || {
        "Start the CCM. If the cluster is to have none, delete the tenant's Lease kube-system/cloud-controller-manager".into()
    };
    Some(Trouble {
        reason: "NotWorking",
        message,
        remedy: deployment.map_or_else(elsewhere, read_log),
    })
}

fn skew(deployment: &Deployment, programs: &Programs) -> Option<Trouble> {
    let (container, current) = deployment.ccm().zip(programs.provider_image())?;
    (image_name(&container.image) != image_name(current)).then(|| Trouble {
        reason: "VersionSkew",
        message: format!(
            "It runs {}, and the provider {}",
            image_name(&container.image),
            image_name(current)
        ),
        remedy: format!(
            "Run `kubectl set image -n {} deployment/{} {}={current}`",
            deployment.ns(),
            deployment.name(),
            container.name
        ),
    })
}

#[cfg(test)]
mod tests {
    use capkv_api::names::label;
    use capkv_api::program::{FLEET, PROVIDER};
    use serde_json::{Value, json};

    use super::*;
    use crate::read::kinds::object;

    fn deployment(key: &str, command: &[&str], image: &str, [replicas, available]: [u32; 2]) -> Deployment {
        let pod = json!({ "spec": { "containers": [{ "name": "a", "command": command, "image": image }] } });
        let (spec, status) = (
            json!({ "replicas": replicas, "template": pod }),
            json!({ "availableReplicas": available }),
        );
        object(
            key,
            json!({ "metadata": { "labels": { label::CLUSTER_NAME: "c" } }, "spec": spec, "status": status }),
        )
    }

    #[test]
    fn each_way_for_a_ccm_to_fail_is_named() {
        let own = |counts| {
            Some(deployment(
                "n/c-ccm",
                &["/bin/capkv-ccm"],
                "mirror/capkv:2",
                counts,
            ))
        };
        let old = Some(deployment(
            "n/c-ccm",
            &["/bin/kubevirt-cloud-controller-manager"],
            "capkv:1",
            [1, 1],
        ));
        let unelected = Some(deployment(
            "n/c-ccm",
            &["/bin/capkv-ccm", "--leader-elect=false"],
            "capkv:2",
            [1, 1],
        ));
        let [fresh, stale] = [5, 500].map(|seconds| Lease::RenewedAgo(SignedDuration::from_secs(seconds)));
        let (plain, in_fleet) = (
            json!({}),
            json!({ "labels": { label::CLOUD_CONTROLLER: "fleet" } }),
        );
        for (metadata, addons, ccm, lease, lacks, expected) in [
            (&plain, Value::Null, None, Lease::Absent, "", "none"),
            (&plain, Value::Null, None, fresh, "", ""),
            (&plain, Value::Null, None, stale, "", "NotWorking"),
            (&plain, Value::Null, own([1, 1]), fresh, "", ""),
            (&plain, Value::Null, own([1, 1]), Lease::Unseen, "", ""),
            (&plain, Value::Null, own([1, 1]), Lease::Absent, "", "NotWorking"),
            (&plain, Value::Null, unelected, Lease::Absent, "", ""),
            (&plain, Value::Null, own([0, 1]), fresh, "", "NoReplicas"),
            (&plain, Value::Null, own([1, 0]), fresh, "", "Unavailable"),
            (
                &plain,
                Value::Null,
                own([1, 0]),
                fresh,
                "services",
                "MissingRights",
            ),
            (
                &plain,
                Value::Null,
                own([1, 1]),
                fresh,
                "endpoints",
                ", MissingRights",
            ),
            (&plain, Value::Null, old, fresh, "", ", VersionSkew"),
            (
                &plain,
                json!({ "cloudController": {} }),
                None,
                fresh,
                "",
                "NotFound",
            ),
            (&in_fleet, Value::Null, None, fresh, "", "NoReplicas"),
        ] {
            let status = json!({ "initialization": { "controlPlaneInitialized": true } });
            let cluster = object("n/c", json!({ "metadata": metadata, "status": status }));
            let programs = Programs {
                installed: Ok(vec![
                    deployment(
                        &format!("system/{PROVIDER}"),
                        &["/bin/capkv-provider"],
                        "capkv:2",
                        [1, 1],
                    ),
                    deployment(&format!("system/{FLEET}"), &["/bin/capkv-ccm"], "capkv:2", [0, 0]),
                ]),
                ccms: Ok(Vec::from_iter(ccm)),
            };
            let mut lacking = rights::spell_out(&rights::ccm_rules().unwrap());
            lacking.retain(|right| right.resource == lacks && right.verb == "delete");
            let object = object("n/c", json!({ "spec": { "addons": addons } }));
            let found = judge(&cluster, &object, &programs, lease, &lacking).map_or("none".into(), |ccm| {
                let warnings = ccm.warnings.iter().map(|warning| format!(", {}", warning.reason));
                ccm.fault.map_or("", |fault| fault.reason).to_owned() + &warnings.collect::<String>()
            });
            assert_eq!(found, expected, "{lease:?} {lacks}");
        }
    }
}
