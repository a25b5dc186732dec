//! In place of the Go provider, v0.11: writes the objects that it leaves for a running cluster `c`.

use anyhow::Result;
use serde_json::{Value, json};

use super::cluster_api::{machine_spec, part_of, reference};
use super::volumes::VOLUME_CLAIM;
use crate::api::{Api, CLUSTER_NAME, encode, is_ready};
use crate::kinds::*;
use crate::vm_specs;

pub const BOOTSTRAP_DATA: &str = "## template: jinja\n#cloud-config\nruncmd: [kubeadm join]\n";
const INJECTED_USER: &str =
    "users:\n    - name: capk\n      ssh_authorized_keys:\n        - ecdsa-sha2-nistp384 AAAA\n";
const SECRET_TYPE: &str = "cluster.x-k8s.io/secret";

/// `api` is the management namespace, and `infra` the one with the VMs.
pub struct GoProvider<'a> {
    pub api: &'a Api,
    pub infra: &'a Api,
    /// The value of `infraClusterSecretRef`, or null.
    pub secret: Value,
}

impl GoProvider<'_> {
    pub async fn leave_cluster(&self) -> Result<()> {
        let selector = json!({ "cluster.x-k8s.io/role": "control-plane", CLUSTER_NAME: "c" });
        let service = json!({
            "metadata": { "labels": { CLUSTER_NAME: "c" } },
            "spec": { "ports": [{ "port": 6443, "targetPort": 6443 }], "selector": selector },
        });
        let service = self.infra.create(SERVICE, "c-lb", service).await?;
        let cluster = json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, "c") } });
        let mut metadata = part_of(&self.api.create(CLUSTER, "c", cluster).await?);
        metadata["finalizers"] = json!(["kubevirtcluster.infrastructure.cluster.x-k8s.io"]);
        let spec = json!({
            "controlPlaneEndpoint": { "host": service["spec"]["clusterIP"], "port": 6443 },
            "infraClusterSecretRef": self.secret,
            "sshKeys": { "dataSecretName": "c-ssh-keys" },
        });
        self.api
            .create(KV_CLUSTER, "c", json!({ "metadata": metadata, "spec": spec }))
            .await?;
        self.api
            .patch_status(KV_CLUSTER, "c", json!({ "ready": true }))
            .await
            .map(drop)
    }

    /// A provisioned worker, whose VMI is ready.
    pub async fn leave_machine(&self, name: &str) -> Result<()> {
        let claim = json!({ "spec": vm_specs::claim_spec("ReadWriteOnce") });
        self.infra.ensure(VOLUME_CLAIM, "root", claim).await?;
        // The controller that would drop this finalizer does not run in the lab.
        self.infra
            .patch(
                VOLUME_CLAIM,
                "root",
                json!({ "metadata": { "finalizers": null } }),
            )
            .await?;
        self.leave(name, "worker", vm_specs::claim("root")).await
    }

    /// The same for a member of the control plane, on a container disk and with the deprecated `running`.
    pub async fn leave_member(&self, name: &str) -> Result<()> {
        let mut patch = vm_specs::container_disk(vm_specs::NODE_IMAGE);
        (patch["runStrategy"], patch["running"]) = (Value::Null, json!(true));
        self.leave(name, "control-plane", patch).await?;
        self.api
            .patch(
                MACHINE,
                name,
                json!({ "metadata": { "labels": { "cluster.x-k8s.io/control-plane": "" } } }),
            )
            .await
            .map(drop)
    }

    async fn leave(&self, name: &str, role: &str, patch: Value) -> Result<()> {
        let user_data = json!({
            "metadata": { "labels": { CLUSTER_NAME: "c" } },
            "type": SECRET_TYPE,
            "data": { "userdata": encode(format!("{BOOTSTRAP_DATA}{INJECTED_USER}")) },
        });
        self.infra
            .create(SECRET, &format!("{name}-userdata"), user_data)
            .await?;
        let labels = json!({
            "kubevirt.io/vm": name,
            "name": name,
            "cluster.x-k8s.io/role": role,
            CLUSTER_NAME: "c",
            "capk.cluster.x-k8s.io/kubevirt-machine-name": name,
            "capk.cluster.x-k8s.io/kubevirt-machine-namespace": self.api.namespace,
        });
        let strategy = vm_specs::instance(json!({ "evictionStrategy": "External" }));
        let template = vm_specs::with([patch, strategy]);
        let mut vm = json!({ "metadata": { "labels": labels }, "spec": template });
        let vmi = &mut vm["spec"]["template"];
        let source = json!({ "secretRef": { "name": format!("{name}-userdata") } });
        let volumes =
            json!([vmi["spec"]["volumes"][0], { "name": "cloudinitvolume", "cloudInitConfigDrive": source }]);
        (vmi["metadata"]["labels"], vmi["spec"]["volumes"]) = (labels, volumes);
        self.infra.create(VM, name, vm).await?;
        self.infra.until(VMI, name, is_ready).await?;

        self.api.create_secret(name, "value", BOOTSTRAP_DATA).await?;
        let machine = json!({ "spec": machine_spec("c", name, json!({ "dataSecretName": name })) });
        let mut metadata = part_of(&self.api.create(MACHINE, name, machine).await?);
        metadata["labels"][CLUSTER_NAME] = json!("c");
        metadata["finalizers"] = json!(["kubevirtmachine.infrastructure.cluster.x-k8s.io"]);
        let spec = json!({
            "providerID": format!("kubevirt://{name}"),
            "infraClusterSecretRef": self.secret,
            "virtualMachineTemplate": { "spec": template },
        });
        self.api
            .create(KV_MACHINE, name, json!({ "metadata": metadata, "spec": spec }))
            .await?;
        self.api
            .patch_status(KV_MACHINE, name, json!({ "ready": true, "nodeupdated": true }))
            .await
            .map(drop)
    }
}
