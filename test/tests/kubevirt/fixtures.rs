//! A cluster whose Machines the tests make one by one, from the VM templates of the shipped flavors.
//! Its control plane is a plain process, since a guest that runs one needs both cores of a small machine.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::clusterctl;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::{HOSTS, IDLE_IMAGE, REGISTRY};
use capkv_lab::network::{API_SERVICE, GATEWAY};
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::{command, feed, run};
use capkv_lab::sandbox;
use capkv_lab::stand_in::cluster_api::{machine_spec, reference};
use capkv_lab::stand_in::volumes::{VOLUME, VOLUME_CLAIM};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

/// The name that `config/ccm` expects.
pub const NAME: &str = "tenant";
/// Holds no Pod of KubeVirt's or Cluster API's controllers, so tests may drain it and cut it off.
pub const SPARE_HOST: &str = HOSTS[1];
pub const IDLE: [(&str, &str); 2] = [("NODE_VM_IMAGE_TEMPLATE", IDLE_IMAGE), ("NODE_MEMORY", "64Mi")];
pub const EVACUATED: &str = "HostEvacuated";

pub struct Cluster<'a> {
    pub plane: &'static Plane,
    pub api: Api,
    pub tenant: &'a Plane,
}

/// Runs a test on a new cluster. However that ends, it deletes the cluster and checks that nothing is left.
pub async fn with_cluster(test: impl AsyncFnOnce(&Cluster) -> Result<()>) -> Result<()> {
    static TENANT: OnceCell<Plane> = OnceCell::const_new();
    crate::lab().await?;
    let tenant = TENANT.get_or_try_init(async || Plane::start(&unique("tenant")).await);
    with_tenant(tenant.await?, test).await
}

/// As [`with_cluster`], with this control plane.
pub async fn with_tenant(tenant: &Plane, test: impl AsyncFnOnce(&Cluster) -> Result<()>) -> Result<()> {
    let cluster = Cluster::create(tenant).await?;
    let outcome = test(&cluster).await;
    let deleted = cluster.delete().await;
    outcome.and(deleted)
}

impl<'a> Cluster<'a> {
    async fn create(tenant: &'a Plane) -> Result<Self> {
        let plane = &crate::lab().await?.plane;
        let api = plane.namespace(&unique("test")).await?;
        let kubeconfig = json!({
            "metadata": { "labels": { CLUSTER_NAME: NAME } },
            "data": { "value": encode(tenant.kubeconfig_text(ADMIN_TOKEN, "default", None)) },
        });
        api.create(SECRET, &format!("{NAME}-kubeconfig"), kubeconfig)
            .await?;
        api.create(KV_CLUSTER, NAME, json!({ "spec": {} })).await?;
        let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, NAME) });
        api.create(CLUSTER, NAME, json!({ "spec": spec })).await?;
        Ok(Self { plane, api, tenant })
    }

    async fn delete(&self) -> Result<()> {
        run(&mut self.plane.kubectl(&format!("uncordon {}", HOSTS.join(" ")))).await?;
        self.api.delete(CLUSTER, NAME).await?;
        self.api
            .until_none(
                &[
                    CLUSTER,
                    KV_MACHINE,
                    VM,
                    VMI,
                    MIGRATION,
                    DATA_VOLUME,
                    VOLUME_CLAIM,
                    SNAPSHOT,
                ],
                "",
            )
            .await?;
        self.api.until_none(&[POD], "kubevirt.io=virt-launcher").await?;
        self.api.until_none(&[SERVICE], "").await?;
        self.plane.api.until_none(&[VOLUME], "").await?;
        self.plane.api.delete(NAMESPACE, &self.api.namespace).await
    }

    pub async fn objects_of(&self, flavor: &str, variables: &[(&str, &str)]) -> Result<Vec<Value>> {
        let arguments = format!("{NAME} --flavor {flavor}");
        let manifest = clusterctl::generate(self.plane, &self.api, &arguments, variables).await?;
        Ok(serde_saphyr::from_multiple(&manifest)?)
    }

    /// The spec that a flavor gives its workers, with one processor.
    pub async fn worker_of(&self, flavor: &str, variables: &[(&str, &str)]) -> Result<Value> {
        let variables = [variables, &[("NODE_CPU_CORES", "1")]].concat();
        let objects = self.objects_of(flavor, &variables).await?;
        let template = objects
            .iter()
            .find(|object| object["kind"] == KV_MACHINE_TEMPLATE.name && name(object).contains("md-0"));
        Ok(template.context("the flavor has no workers")?["spec"]["template"]["spec"].clone())
    }

    pub async fn add_machine(&self, name: &str, spec: &Value, user_data: &str) -> Result<()> {
        self.add(name, spec, user_data, json!({})).await
    }

    /// Starts a kubelet without kubeadm, after these commands. One rule does what its Pods need of kube-proxy.
    pub fn kubelet_user_data(&self, commands: &[&str]) -> Result<String> {
        let settings = sandbox::repository().join("test/kubevirt/host/etc/kubelet.d/host.conf");
        let files = [
            (
                "/etc/containerd/certs.d/_default/hosts.toml",
                format!("[host.\"http://{REGISTRY}\"]"),
            ),
            (
                "/etc/kubernetes/kubelet.conf",
                self.tenant.kubeconfig_text(ADMIN_TOKEN, "default", None),
            ),
            (
                "/var/lib/kubelet/config.yaml",
                std::fs::read_to_string(settings)? + "cgroupDriver: systemd\n",
            ),
            (
                "/var/lib/kubelet/kubeadm-flags.env",
                "KUBELET_KUBEADM_ARGS=--bootstrap-kubeconfig=".into(),
            ),
        ];
        let files = files.map(|(path, content)| json!({ "path": path, "content": content }));
        let forward = format!(
            "iptables -t nat -A PREROUTING -d {API_SERVICE} -p tcp -j DNAT --to {GATEWAY}:{}",
            self.tenant.port
        );
        let commands = [commands, &["systemctl start kubelet"]].concat();
        Ok(json!({ "write_files": files, "bootcmd": [forward], "runcmd": commands }).to_string())
    }

    pub async fn add_member(&self, name: &str, spec: &Value) -> Result<()> {
        self.add(name, spec, "", json!({ "cluster.x-k8s.io/control-plane": "" }))
            .await
    }

    async fn add(&self, name: &str, spec: &Value, user_data: &str, labels: Value) -> Result<()> {
        self.api
            .create_secret(name, "value", format!("#cloud-config\n{user_data}"))
            .await?;
        self.api.create(KV_MACHINE, name, json!({ "spec": spec })).await?;
        let spec = machine_spec(NAME, name, json!({ "dataSecretName": name }));
        self.api
            .create(
                MACHINE,
                name,
                json!({ "metadata": { "labels": labels }, "spec": spec }),
            )
            .await
            .map(drop)
    }

    /// Adds machines whose VMs start on the spare host, and returns their VMIs once they are ready.
    pub async fn add_on_spare_host(
        &self,
        names: &[&str],
        spec: &Value,
        user_data: &str,
    ) -> Result<Vec<Value>> {
        run(&mut self.plane.kubectl(&format!("cordon {}", HOSTS[0]))).await?;
        for name in names {
            self.add_machine(name, spec, user_data).await?;
        }
        let mut instances = Vec::new();
        for name in names {
            instances.push(self.until_ready(name).await?);
        }
        run(&mut self.plane.kubectl(&format!("uncordon {}", HOSTS[0]))).await?;
        Ok(instances)
    }

    /// Returns the machine's VMI.
    pub async fn until_ready(&self, machine: &str) -> Result<Value> {
        self.api.until_reason(KV_MACHINE, machine, "Ready").await?;
        self.api.until(VMI, machine, is_ready).await
    }

    /// Waits until the machine is not ready, for this reason and with these words in the message.
    pub async fn until_told(&self, machine: &str, reason: &str, words: &str) -> Result<Value> {
        let tells = |machine: &Value| {
            let ready = condition(machine, "Ready");
            ready["reason"] == reason && text(&ready["message"]).contains(words)
        };
        self.api
            .until(KV_MACHINE, machine, tells)
            .await
            .with_context(|| format!("expected {reason}: {words}"))
    }

    /// Registers a ready Node for a machine, as its kubelet would.
    pub async fn register(&self, machine: &str) -> Result<()> {
        let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
        self.tenant
            .api
            .create(NODE, machine, json!({ "status": status }))
            .await?;
        self.api
            .until_condition(KV_MACHINE, machine, "NodeProviderIDSet", "ProviderIDSet")
            .await
            .map(drop)
    }

    pub async fn limit_evacuations(&self, limits: Value) -> Result<()> {
        self.api
            .patch(KV_CLUSTER, NAME, json!({ "spec": { "evacuation": limits } }))
            .await
            .map(drop)
    }

    /// Returns when the spare host is empty.
    pub async fn drain(&self) -> Result<()> {
        let arguments =
            format!("drain {SPARE_HOST} --ignore-daemonsets --delete-emptydir-data --timeout=10m");
        run(&mut self.plane.kubectl(&arguments)).await.map(drop)
    }

    /// What `virtctl` does for `stop`, `start`, `pause` and `unpause`.
    pub async fn virtctl(&self, verb: &str, kind: Kind, name: &str) -> Result<()> {
        let (namespace, plural) = (&self.api.namespace, kind.plural());
        let path = format!("/apis/subresources.kubevirt.io/v1/namespaces/{namespace}/{plural}/{name}/{verb}");
        feed(
            &mut self.plane.kubectl(&format!("replace --raw {path} -f -")),
            "{}",
        )
        .await
        .map(drop)
    }

    /// Runs a shell script beside the VMI's QEMU.
    pub async fn in_launcher(&self, vmi: &Value, script: &str) -> Result<String> {
        let arguments = format!("exec {} --container=compute -- sh -c", self.launcher(vmi).await?);
        run(self.plane.kubectl(&arguments).arg(script)).await
    }

    pub async fn console(&self, vmi: &Value) -> Result<String> {
        let arguments = format!("logs {} --container=guest-console-log", self.launcher(vmi).await?);
        run(&mut self.plane.kubectl(&arguments)).await
    }

    /// kubectl's arguments for the VMI's running Pod.
    async fn launcher(&self, vmi: &Value) -> Result<String> {
        let pods = self
            .api
            .list(POD, &format!("kubevirt.io/created-by={}", uid(vmi)))
            .await?;
        let pod = pods
            .iter()
            .find(|pod| pod["status"]["phase"] == "Running")
            .context("no running Pod")?;
        Ok(format!("--namespace={} {}", self.api.namespace, name(pod)))
    }

    /// What the `capkv` command prints, whether or not it finds a problem.
    pub async fn capkv(&self, arguments: &str) -> Result<String> {
        let arguments = format!(
            "{arguments} --namespace {} --kubeconfig {}",
            self.api.namespace, self.plane.kubeconfig
        );
        let output = command(sandbox::built("capkv"), &arguments).output().await?;
        Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    }

    pub async fn is_marked_for_replacement(&self, machine: &str) -> Result<bool> {
        let annotations = &self.api.get(MACHINE, machine).await?["metadata"]["annotations"];
        Ok(annotations.get("cluster.x-k8s.io/remediate-machine").is_some())
    }
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{}", fastrand::u16(..))
}

/// The VMI's spec in a machine's spec.
pub fn instance(spec: &mut Value) -> &mut Value {
    &mut spec["virtualMachineTemplate"]["spec"]["template"]["spec"]
}

/// Sets the binding of the pod network, and removes any other network.
pub fn bind(spec: &mut Value, binding: &str) {
    instance(spec)["networks"] = json!([{ "name": "default", "pod": {} }]);
    instance(spec)["domain"]["devices"]["interfaces"] = json!([{ "name": "default", binding: {} }]);
}

pub fn address(vmi: &Value) -> &str {
    text(&vmi["status"]["interfaces"][0]["ipAddress"])
}
