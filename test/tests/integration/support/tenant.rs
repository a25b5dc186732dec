//! A tenant API server, its VMs in the shared management cluster, and a CCM between them.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::process::{Daemon, command};
use capkv_lab::wait::eventually;
use capkv_lab::{sandbox, vm_specs};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::support::fixtures::*;

pub struct Tenant {
    pub plane: Plane,
    /// The tenant's `default` namespace.
    pub api: Api,
    /// Its namespace in the infra cluster.
    pub infra: Api,
    pub infra_kubeconfig: String,
    /// The CCM's for the tenant, with the role of `config/tenant`.
    pub kubeconfig: String,
}

impl Tenant {
    pub async fn start() -> Result<Self> {
        Self::start_in(management().await?).await
    }

    pub async fn start_in(management: &Plane) -> Result<Self> {
        Self::of(Plane::start(&unique("tenant")).await?, management).await
    }

    pub async fn of(plane: Plane, management: &Plane) -> Result<Self> {
        let infra = management.namespace(&unique("test")).await?;
        management
            .apply(
                &std::fs::read_to_string(sandbox::repository().join("config/ccm/rbac.yaml"))?.replace(
                    "\nmetadata:\n",
                    &format!("\nmetadata:\n  namespace: {}\n", infra.namespace),
                ),
            )
            .await?;
        let infra_kubeconfig = sandbox::write(
            &unique("infra"),
            management.kubeconfig_of(&infra.namespace, "ccm").await?,
        )?;
        plane.apply_kustomization("config/tenant", "kube-system").await?;
        Ok(Self {
            kubeconfig: sandbox::write(
                &unique("tenant"),
                plane.kubeconfig_of("kube-system", "capkv-ccm").await?,
            )?,
            api: plane.api.within("default"),
            plane,
            infra,
            infra_kubeconfig,
        })
    }

    /// Starts a CCM with the shipped role. `config` is added to its cloud-config.
    pub fn ccm(&self, config: &str, arguments: &str) -> Result<Daemon> {
        self.ccm_with(config, arguments, &[])
    }

    pub fn ccm_with(&self, config: &str, arguments: &str, environment: &[(&str, &str)]) -> Result<Daemon> {
        let arguments = self.ccm_arguments(config, arguments)?;
        Daemon::start(
            &unique("ccm"),
            command(sandbox::built("capkv-ccm"), &arguments).envs(environment.iter().copied()),
        )
    }

    pub fn ccm_arguments(&self, config: &str, more: &str) -> Result<String> {
        let config = format!("kubeconfig: {}\n{config}", self.infra_kubeconfig);
        Ok(format!(
            "--cluster-name=c --cloud-config={} --kubeconfig={} --secure-port=0 {more}",
            sandbox::write(&unique("config"), config)?,
            self.kubeconfig
        ))
    }

    /// Leaves the role only the rights that the Go project's templates give.
    pub async fn use_go_role(&self) -> Result<Value> {
        let shipped = self.infra.get(ROLE, "ccm").await?["rules"].take();
        let rules = json!([
            { "apiGroups": ["kubevirt.io"], "resources": ["virtualmachines", "virtualmachineinstances"], "verbs": ["get", "list", "watch"] },
            { "apiGroups": [""], "resources": ["services"], "verbs": ["*"] },
        ]);
        self.infra
            .patch(ROLE, "ccm", json!({ "rules": rules }))
            .await
            .map(|_| shipped)
    }

    /// Makes the mirror that the Go CCM would have made for a Service.
    pub async fn go_mirror(&self, service: &Value, patch: Value) -> Result<Value> {
        let finalizers =
            json!({ "metadata": { "finalizers": ["service.kubernetes.io/load-balancer-cleanup"] } });
        self.api.patch(SERVICE, name(service), finalizers).await?;
        let labels = json!({
            CLUSTER_NAME: "c",
            "cluster.x-k8s.io/tenant-service-name": name(service),
            "cluster.x-k8s.io/tenant-service-namespace": "default",
        });
        let ports = json!([{ "name": "http", "port": 80, "targetPort": node_port(service) }]);
        let selector = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
        let mirror = json!({ "metadata": { "labels": labels }, "spec": { "type": "LoadBalancer", "ports": ports, "selector": selector } });
        self.infra
            .create(SERVICE, &mirror_of(service), merged(mirror, patch))
            .await?;
        self.infra
            .until(SERVICE, &mirror_of(service), |service| {
                !ingress(service).is_empty()
            })
            .await
    }

    /// Says that a Service's Pods are at these addresses, on these Nodes, and whether each is ready.
    pub async fn place_pods(&self, service: &str, pods: &[(&str, Option<&str>, bool)]) -> Result<()> {
        let endpoint = |(address, node, ready): &(_, _, _)| json!({ "addresses": [address], "nodeName": node, "conditions": { "ready": ready } });
        let slice = json!({
            "metadata": { "labels": { "kubernetes.io/service-name": service } },
            "addressType": "IPv4",
            "ports": [{ "name": "http", "port": 8080 }],
            "endpoints": pods.iter().map(endpoint).collect::<Vec<_>>(),
        });
        self.api.ensure(SLICE, service, slice.clone()).await?;
        self.api.patch(SLICE, service, slice).await.map(drop)
    }

    /// Runs a worker VM, and returns its address.
    pub async fn vm(&self, name: &str, metadata: Value) -> Result<String> {
        self.vm_with(name, [json!({ "template": { "metadata": metadata } })])
            .await
    }

    /// Like [`Self::vm`], with these patches for the VM's spec.
    pub async fn vm_with(&self, name: &str, patches: impl IntoIterator<Item = Value>) -> Result<String> {
        let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
        let worker = json!({ "template": { "metadata": { "labels": labels } } });
        let spec = vm_specs::with([worker].into_iter().chain(patches));
        self.infra.create(VM, name, json!({ "spec": spec })).await?;
        self.address_of(name, "").await
    }

    /// Waits for the VM to run on another address than `previous`.
    pub async fn address_of(&self, vm: &str, previous: &str) -> Result<String> {
        let address = |vmi: &Value| text(&vmi["status"]["interfaces"][0]["ipAddress"]).to_owned();
        Ok(address(
            &self
                .infra
                .until(VMI, vm, |vmi| is_ready(vmi) && address(vmi) != previous)
                .await?,
        ))
    }

    /// Runs a worker VM with a ready Node, and returns its address.
    pub async fn worker(&self, name: &str) -> Result<String> {
        let address = self.vm(name, json!({})).await?;
        self.plane
            .api
            .create(NODE, name, json!({ "status": readiness("True") }))
            .await?;
        Ok(address)
    }
}

pub fn readiness(status: &str) -> Value {
    json!({ "conditions": [{ "type": "Ready", "status": status }] })
}

pub fn mirror_of(service: &Value) -> String {
    format!("a{:.31}", uid(service).replace('-', ""))
}

pub fn node_port(service: &Value) -> &Value {
    &service["spec"]["ports"][0]["nodePort"]
}

pub fn load_balancer(patch: Value) -> Value {
    merged(
        json!({ "spec": { "type": "LoadBalancer", "ports": [{ "name": "http", "port": 80 }] } }),
        patch,
    )
}

/// Makes a LoadBalancer Service, and returns it with the name that its mirror should have.
pub async fn expose(tenant: &Tenant, name: &str, patch: Value) -> Result<(Value, String)> {
    let service = tenant.api.create(SERVICE, name, load_balancer(patch)).await?;
    let mirror = mirror_of(&service);
    Ok((service, mirror))
}

/// Makes slices that take about a third of a MiB each, and returns their names. Those come first in a list, and so
/// crowd out any Service's own.
pub async fn add_large_slices(api: &Api, count: usize) -> Result<Vec<String>> {
    let endpoint = json!({ "addresses": ["192.0.2.9"], "nodeName": vec!["n".repeat(61); 4].join(".") });
    let slice = json!({ "addressType": "IPv4", "endpoints": vec![endpoint; 1000] });
    let names: Vec<_> = (0..count).map(|index| format!("ballast-{index}")).collect();
    for some in names.chunks(10) {
        try_join_all(some.iter().map(|name| api.create(SLICE, name, slice.clone()))).await?;
    }
    Ok(names)
}

pub async fn until_event(api: &Api, service: &str, words: &str) -> Result<()> {
    eventually(async || {
        let events = api.list(EVENT, "").await?;
        let is_it = |event: &Value| {
            event["involvedObject"]["name"] == service && text(&event["message"]).contains(words)
        };
        ensure!(events.iter().any(is_it), "{service} has no Event with {words:?}");
        Ok(())
    })
    .await
}

/// The one EndpointSlice of a mirror, once it `holds`.
pub async fn until_slice(tenant: &Tenant, mirror: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    eventually(|| async {
        let mut slices = tenant
            .infra
            .list(SLICE, &format!("kubernetes.io/service-name={mirror}"))
            .await?;
        ensure!(
            matches!(&slices[..], [slice] if holds(slice)),
            "the slices are {}",
            json!(slices)
        );
        Ok(slices.remove(0))
    })
    .await
}

pub async fn until_backends(tenant: &Tenant, mirror: &str, addresses: &[&str], port: &Value) -> Result<()> {
    until_endpoints(&tenant.infra, mirror, addresses, port).await
}

pub async fn until_endpoints(infra: &Api, service: &str, addresses: &[&str], port: &Value) -> Result<()> {
    eventually(|| async {
        let slices = infra
            .list(SLICE, &format!("kubernetes.io/service-name={service}"))
            .await?;
        let aimed = slices
            .iter()
            .filter(|slice| items(&slice["ports"]).iter().any(|entry| entry["port"] == *port));
        let mut found: Vec<_> = aimed
            .flat_map(|slice| items(&slice["endpoints"]))
            .filter(|endpoint| endpoint["conditions"]["ready"] != false)
            .map(|endpoint| text(&endpoint["addresses"][0]))
            .collect();
        let mut wanted = addresses.to_vec();
        found.sort_unstable();
        // kube-proxy counts an address once, however many slices list it.
        found.dedup();
        wanted.sort_unstable();
        ensure!(found == wanted, "the backends are {found:?}, not {wanted:?}");
        Ok(())
    })
    .await
}
