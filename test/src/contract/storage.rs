//! A DataVolume from a VM's template.

use anyhow::Result;
use serde_json::json;

use super::Subject;
use super::case::{Case, assert_says, phase, verdict};
use crate::api::uid;
use crate::kinds::{DATA_VOLUME, VM};
use crate::kubevirt::IDLE_IMAGE;
use crate::vm_specs;

pub async fn a_disk_is_made_keeps_its_vm_on_its_host_and_goes_with_it(
    case: &Case<impl Subject>,
) -> Result<()> {
    let volumes = json!([
        { "name": "root", "containerDisk": { "image": IDLE_IMAGE } },
        { "name": "data", "dataVolume": { "name": "data" } },
    ]);
    let template = json!({ "metadata": { "name": "data" }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
    let disk = json!({ "dataVolumeTemplates": [template], "template": { "spec": { "volumes": volumes } } });
    let vmi = case.boot("a", [vm_specs::masquerade(), disk]).await?;
    assert_eq!(
        verdict(&vmi, "LiveMigratable"),
        ("False", "DisksNotLiveMigratable")
    );
    assert_says(&vmi, "LiveMigratable", "PVC data is not shared");

    let (vm, volume) = (
        case.api.get(VM, "a").await?,
        case.api.get(DATA_VOLUME, "data").await?,
    );
    assert_eq!(phase(&volume), "Succeeded");
    assert_eq!(volume["metadata"]["labels"]["kubevirt.io/created-by"], uid(&vm));
    case.api.delete(VM, "a").await?;
    case.api.until_gone(DATA_VOLUME, "data").await
}
