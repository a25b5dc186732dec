//! What is deleted for a cluster that is going, and in which order. No I/O.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubevirt::DataVolume;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::workload::Deployment;
use capkv_runtime::client::{Error, Key, Kind};
use k8s_openapi::api::core::v1::Service;

use super::mirrors;
use super::volumes::{self, Users};
use crate::connections::placement::is_abandoned;
use crate::controllers::cluster::action::{Action, ExtraResource, VolumeSnapshot};
use crate::controllers::cluster::lifecycle::{Stage, cluster_name};
use crate::status::{Reason, Verdict};

/// Where to clean up.
pub struct Extent<'a> {
    pub cluster: &'a str,
    /// Without it, nothing in the infra cluster is touched.
    pub infra_namespace: Option<&'a str>,
}

/// What a cluster may have left, read live. Each part is `None` until [`decide`] has asked for it.
#[derive(Debug, Default)]
pub struct Leftovers {
    pub deployments: Option<Vec<Deployment>>,
    /// Those that are not being deleted.
    pub extra_resources: Option<Vec<ExtraResource>>,
    pub machines: Option<Vec<Arc<KubevirtMachine>>>,
    /// Those with the cluster's name. The error is that the credentials may not list them.
    pub mirrors: Option<Result<Vec<Service>, Error>>,
    /// Those that the cluster's labels select.
    pub volumes: Option<Result<Vec<DataVolume>, Error>>,
    pub snapshots: Option<Result<Vec<VolumeSnapshot>, Error>>,
    pub volume_users: Option<Users>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Deployments,
    ExtraResources,
    Machines,
    Mirrors,
    Volumes,
    Snapshots,
    VolumeUsers,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// It takes this part to go on.
    Unread(Part),
    /// The end of this will wake the pass.
    Waiting(Verdict),
    Failed(Verdict),
    /// Nothing is left once the actions have succeeded.
    Finished,
}

pub struct Cleanup<'a> {
    /// In order.
    pub actions: Vec<Action<'a>>,
    pub notices: Vec<Verdict>,
    pub progress: Progress,
}

/// `None` if there is nothing to clean up in this stage.
pub fn extent<'a>(object: &'a KubevirtCluster, stage: &Stage<'a>) -> Option<Extent<'a>> {
    let placement = match *stage {
        // Where we may no longer create, only the Service shows that the cluster's things are there.
        Stage::DeletingService(placement, _) if placement.refusal.is_some() => Some(placement),
        Stage::Releasing(placement) => placement,
        _ => return None,
    };
    let infra_namespace = placement.map(|placement| placement.namespace.as_str());
    Some(Extent {
        cluster: cluster_name(object)?,
        infra_namespace,
    })
}

pub fn decide<'a>(object: &KubevirtCluster, extent: &Extent, leftovers: &'a Leftovers) -> Cleanup<'a> {
    let mut cleanup = Cleanup {
        actions: Vec::new(),
        notices: Vec::new(),
        progress: Progress::Finished,
    };
    if let Err(progress) = walk(object, extent, leftovers, &mut cleanup) {
        cleanup.progress = progress;
    }
    cleanup
}

/// Takes the parts in order, up to the first that is unread or has to be waited for.
fn walk<'a>(
    object: &KubevirtCluster,
    extent: &Extent,
    leftovers: &'a Leftovers,
    cleanup: &mut Cleanup<'a>,
) -> Result<(), Progress> {
    delete_extra_resources(leftovers, cleanup)?;
    let Some(namespace) = extent.infra_namespace else {
        if is_abandoned(object) {
            cleanup.notices.push(Verdict::problem(
                Reason::Abandoned,
                "Left whatever was made in the infra cluster",
            ));
        }
        return Ok(());
    };
    // A CCM that runs on them could bring its mirrors back.
    if need(&leftovers.machines, Part::Machines)?
        .iter()
        .any(|machine| machine.is_deleting())
    {
        return Err(waiting("Waiting for the machines to go"));
    }
    delete_mirrors(object, leftovers, cleanup)?;
    settle_volumes(object, &Key::new(namespace, extent.cluster), leftovers, cleanup)
}

fn delete_extra_resources<'a>(leftovers: &'a Leftovers, cleanup: &mut Cleanup<'a>) -> Result<(), Progress> {
    let deployments = need(&leftovers.deployments, Part::Deployments)?;
    if !deployments.is_empty() {
        let living = deployments.iter().filter(|deployment| !deployment.is_deleting());
        cleanup.actions.extend(living.map(Action::DeleteDeployment));
        return Err(waiting("Waiting for the cluster's extra Deployments to go"));
    }
    let others = need(&leftovers.extra_resources, Part::ExtraResources)?;
    cleanup
        .actions
        .extend(others.iter().map(Action::DeleteExtraResource));
    Ok(())
}

/// Cluster names repeat, so a mirror with the name alone is left, with a warning.
fn delete_mirrors<'a>(
    object: &KubevirtCluster,
    leftovers: &'a Leftovers,
    cleanup: &mut Cleanup<'a>,
) -> Result<(), Progress> {
    let listed = match need(&leftovers.mirrors, Part::Mirrors)? {
        Ok(listed) => listed,
        Err(error) => {
            cleanup.notices.push(Verdict::problem(
                Reason::MirrorsLeft,
                format!("Cannot look for mirrors: {error}"),
            ));
            return Ok(());
        }
    };
    let (ours, doubtful): (Vec<_>, Vec<_>) =
        listed.iter().partition(|mirror| mirrors::is_ours(mirror, object));
    if let Some(last) = ours.last() {
        let message = format!("Waiting for the mirror {} to go", Key::of(*last));
        cleanup.actions.extend(
            ours.into_iter()
                .filter(|mirror| !mirror.is_deleting())
                .map(Action::DeleteMirror),
        );
        return Err(waiting(message));
    }
    if !doubtful.is_empty() {
        let keys: Vec<_> = doubtful
            .into_iter()
            .map(|mirror| Key::of(mirror).to_string())
            .collect();
        let message = format!(
            "These mirrors may be another cluster's, and are left: {}",
            keys.join(", ")
        );
        cleanup
            .notices
            .push(Verdict::problem(Reason::MirrorsLeft, message));
    }
    Ok(())
}

/// `place` is the infra namespace and the cluster's name.
fn settle_volumes<'a>(
    object: &KubevirtCluster,
    place: &Key,
    leftovers: &'a Leftovers,
    cleanup: &mut Cleanup<'a>,
) -> Result<(), Progress> {
    let are_deleted = volumes::are_deleted(object);
    if are_deleted && !need(&leftovers.machines, Part::Machines)?.is_empty() {
        return Err(waiting("Waiting for the machines to go, before their volumes do"));
    }
    let candidates = match need(&leftovers.volumes, Part::Volumes)? {
        Ok(listed) => volumes::candidates(object, listed),
        Err(error) if are_deleted => return Err(Progress::Failed(failed(error))),
        // Keeping them needs no rights, so a failure to name them holds nothing up.
        Err(_) => Vec::new(),
    };
    let snapshots = match need(&leftovers.snapshots, Part::Snapshots)? {
        Ok(listed) => volumes::candidates(object, listed),
        // A role that was written before snapshots were deleted must not hold the deletion up.
        Err(error) if are_deleted && error.is_forbidden() => {
            let message = format!("Cannot look for VolumeSnapshots: {error}");
            cleanup
                .notices
                .push(Verdict::problem(Reason::VolumesKept, message));
            Vec::new()
        }
        Err(error) if are_deleted => return Err(Progress::Failed(failed(error))),
        Err(_) => Vec::new(),
    };
    // Some storage systems delete no volume that has a snapshot.
    let snapshots = sort_out(object, place, snapshots, leftovers, &mut cleanup.notices)?;
    let volumes = sort_out(object, place, candidates, leftovers, &mut cleanup.notices)?;
    cleanup
        .actions
        .extend((!snapshots.is_empty()).then_some(Action::DeleteSnapshots(snapshots)));
    cleanup
        .actions
        .extend((!volumes.is_empty()).then_some(Action::DeleteVolumes(volumes)));
    Ok(())
}

/// Returns the volumes or snapshots that are to be deleted, and names the rest in a notice.
fn sort_out<'a, K: Kind>(
    object: &KubevirtCluster,
    place: &Key,
    candidates: Vec<&'a K>,
    leftovers: &Leftovers,
    notices: &mut Vec<Verdict>,
) -> Result<Vec<&'a K>, Progress> {
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    if !volumes::are_deleted(object) {
        let message = format!(
            "Kept these {}s in namespace {}: {}",
            K::kind(&()),
            place.namespace,
            volumes::names(&candidates)
        );
        notices.push(Verdict::good(Reason::VolumesKept, message));
        return Ok(Vec::new());
    }
    let users = need(&leftovers.volume_users, Part::VolumeUsers)?;
    let (ours, doubtful): (Vec<_>, Vec<_>) = candidates
        .into_iter()
        .partition(|volume| volumes::is_ours(*volume, object, &place.name, users));
    if !doubtful.is_empty() {
        let message = format!(
            "These are older than this cluster, or may be other VMs': {}",
            volumes::names(&doubtful)
        );
        notices.push(Verdict::problem(Reason::VolumesKept, message));
    }
    Ok(ours)
}

fn need<T>(fact: &Option<T>, part: Part) -> Result<&T, Progress> {
    fact.as_ref().ok_or(Progress::Unread(part))
}

fn waiting(message: impl Into<String>) -> Progress {
    Progress::Waiting(Verdict::waiting(Reason::Deleting, message))
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem(
        Reason::DeletionFailed,
        format!("Cannot delete the CCM, its mirrors or the volumes: {error}"),
    )
}
