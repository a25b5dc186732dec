//! How a test brings about what hardware, a guest or `virtctl` would. `api` is the VM's namespace.
//!
//! The rest needs no steering:
//!
//! | For | Do as in a real cluster |
//! |---|---|
//! | A host drain | [`crate::launcher::evict`] |
//! | A wrong image | Name [`crate::vm_specs::MISSING_IMAGE`] |
//! | A full quota | Make a ResourceQuota for `pods`, and wait for its status |
//! | No host | Select a label that no Node has |
//! | A missing claim | Name one |
//! | A slow or failed import | Make the DataVolume before the VM, and write its status |

use anyhow::Result;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::objects::{MANAGER, annotation};
use super::{LAUNCHER_LABEL, run_strategy};
use crate::api::{Api, name, text, uid};
use crate::kinds::{NODE, POD, VM, VMI};
use crate::wait::eventually;

pub(super) const ENDING: &str = "lab.test/ending";
pub(super) const PROBE_FAILS: &str = "lab.test/probe-fails";
const MIGRATION: &str = "lab.test/migration";
const START_FAILURE: &str = "lab.test/start-failure";
const START_FAILURE_CAUSE: &str = "lab.test/start-failure-cause";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Migration {
    /// As it does unless told otherwise.
    Succeed,
    /// It stays `Running`, with its target Pod and its place among the host's two.
    Hold,
    /// It stays where the VMI has its new host and its old address, and is not Ready: `ReadinessGatesNotReady`.
    HoldAtHandover,
    /// The same with `PodTerminating`, which KubeVirt gives when it sees the source Pod end before the host changes.
    HoldAsSourceEnds,
    /// It fails once it is `Running`.
    Fail,
}

impl Migration {
    pub(super) fn asked_of(vmi: &Value) -> Self {
        let is_asked = |choice: &Self| annotation(vmi, MIGRATION) == Some(&format!("{choice:?}"));
        [
            Self::Hold,
            Self::HoldAtHandover,
            Self::HoldAsSourceEnds,
            Self::Fail,
        ]
        .into_iter()
        .find(is_asked)
        .unwrap_or(Self::Succeed)
    }
}

/// Decides how the VMI's migrations go, from now on and including one that is held. Its successor starts afresh.
pub async fn migrations(api: &Api, vmi: &str, course: Migration) -> Result<()> {
    api.annotate(VMI, vmi, MIGRATION, Some(&format!("{course:?}")))
        .await
        .map(drop)
}

/// How libvirt's refusal of a guest shows. There is always a `SyncFailed` Event on the VMI.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StartFailure {
    /// The VMI stays `Scheduled`, with the cause in `Synchronized`.
    Stuck,
    StuckWithOnlyAnEvent,
    /// The cause is in `Synchronized` for a second. Then the VMI fails, and the VM is in `CrashLoopBackOff`.
    CrashLoop,
}

impl StartFailure {
    /// A patch for a VM's spec that makes each start fail, until [`let_start`].
    pub fn because(self, cause: &str) -> Value {
        let annotations = json!({ START_FAILURE: format!("{self:?}"), START_FAILURE_CAUSE: cause });
        json!({ "template": { "metadata": { "annotations": annotations } } })
    }

    pub(super) fn asked_of(vmi: &Value) -> Option<(Self, &str)> {
        let is_asked = |choice: &Self| annotation(vmi, START_FAILURE) == Some(&format!("{choice:?}"));
        let failure = [Self::Stuck, Self::StuckWithOnlyAnEvent, Self::CrashLoop]
            .into_iter()
            .find(is_asked);
        failure.zip(annotation(vmi, START_FAILURE_CAUSE))
    }
}

pub async fn let_start(api: &Api, vm: &str) -> Result<()> {
    let mended = json!({ "metadata": { "annotations": { START_FAILURE: null } } });
    api.patch(VM, vm, json!({ "spec": { "template": mended } }))
        .await?;
    eventually(|| async {
        match api.find(VMI, vm).await? {
            Some(_) => api.patch(VMI, vm, mended.clone()).await.map(drop),
            None => Ok(()),
        }
    })
    .await
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    PowerOff,
    Crash,
}

pub async fn end_guest(api: &Api, vmi: &str, ending: Ending) -> Result<()> {
    let phase = if ending == Ending::PowerOff {
        "Succeeded"
    } else {
        "Failed"
    };
    api.annotate(VMI, vmi, ENDING, Some(phase)).await.map(drop)
}

/// While its readiness probe fails, a VMI is Running and not Ready.
pub async fn fail_probe(api: &Api, vmi: &str, fails: bool) -> Result<()> {
    api.annotate(VMI, vmi, PROBE_FAILS, fails.then_some(""))
        .await
        .map(drop)
}

/// Writes a VMI's status with KubeVirt's authority, for what the stand-in does not report by itself, such as a
/// guest agent's interfaces. `Ready` is put right again at once.
pub async fn report(api: &Api, vmi: &str, status: Value) -> Result<Value> {
    api.patch(
        VMI,
        &format!("{vmi}?fieldManager={MANAGER}"),
        json!({ "status": status }),
    )
    .await
}

/// While a host is lost, its VMIs are Running and not Ready, and their deletion does not end. Deleting the Node,
/// or tainting it as out of service, ends them. Other tests may share the cluster, so use a host of the test's own.
pub async fn lose_host(api: &Api, host: &str, is_lost: bool) -> Result<()> {
    let (cluster, status) = (api.within(""), if is_lost { "Unknown" } else { "True" });
    cluster
        .patch_status(
            NODE,
            host,
            json!({ "conditions": [{ "type": "Ready", "status": status }] }),
        )
        .await?;
    // Nodes are not watched, but Pods are.
    for pod in cluster
        .list(POD, &format!("{}={}", LAUNCHER_LABEL.0, LAUNCHER_LABEL.1))
        .await?
    {
        if pod["spec"]["nodeName"] == host {
            let api = api.within(text(&pod["metadata"]["namespace"]));
            // The Pod may have gone meanwhile.
            let _ = api
                .annotate(POD, name(&pod), "lab.test/host-ready", Some(status))
                .await;
        }
    }
    Ok(())
}

/// The commands of `virtctl`. The stand-in does not serve the subresources behind them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Start,
    Stop,
    Restart,
    Pause,
    Unpause,
    CancelEvacuation,
}

pub async fn virtctl(api: &Api, name: &str, command: Command) -> Result<()> {
    let (vm, vmi) = (
        api.get(VM, name).await?,
        api.find(VMI, name).await?.unwrap_or_default(),
    );
    let (start, stop) = (
        json!({ "action": "Start" }),
        json!({ "action": "Stop", "uid": uid(&vmi) }),
    );
    let set_strategy = |strategy: &str| {
        api.patch(
            VM,
            name,
            json!({ "spec": { "runStrategy": strategy, "running": null } }),
        )
    };
    let request = |requests: Value| api.patch_status(VM, name, json!({ "stateChangeRequests": requests }));
    match (command, run_strategy::of(&vm)) {
        (Command::Start, "Halted") => set_strategy("Always").await,
        (Command::Start, _) if vmi.is_null() => request(json!([start])).await,
        (Command::Start | Command::Restart, _) => request(json!([stop, start])).await,
        (Command::Stop, "Always" | "Once") => set_strategy("Halted").await,
        (Command::Stop, _) => request(json!([stop])).await,
        (Command::Pause, _) => eventually(|| pause(api, name, true)).await,
        (Command::Unpause, _) => eventually(|| pause(api, name, false)).await,
        (Command::CancelEvacuation, _) => report(api, name, json!({ "evacuationNodeName": null })).await,
    }
    .map(drop)
}

async fn pause(api: &Api, name: &str, is_paused: bool) -> Result<Value> {
    let vmi = api.get(VMI, name).await?;
    let mut conditions = Conditions::of(&vmi);
    if is_paused {
        conditions.set("Paused", true, "PausedByUser", "VMI was paused by user")
    } else {
        conditions.remove("Paused")
    }
    let patch = json!({
        "metadata": { "resourceVersion": vmi["metadata"]["resourceVersion"] },
        "status": { "conditions": conditions.list() },
    });
    api.patch(VMI, &format!("{name}?fieldManager={MANAGER}"), patch)
        .await
}
