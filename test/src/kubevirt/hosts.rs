//! The two hosts, and the networks between them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use crate::kinds::{Kind, NODE};
use crate::network::{self, Host};
use crate::node::{Image, Machine};
use crate::plane::Plane;
use crate::process::{Daemon, command, feed, run};
use crate::sandbox;

pub const HOSTS: [&str; 2] = ["host-a", "host-b"];
/// The first three bytes of the secondary network, `default/lan`. The lab itself has the first address there.
pub const LAN: &str = "198.19.96";
const ATTACHMENT: Kind = Kind {
    api_version: "k8s.cni.cncf.io/v1",
    name: "NetworkAttachmentDefinition",
};

pub struct Hosts {
    _running: Vec<(Daemon, Daemon, Host)>,
}

impl Hosts {
    pub async fn start(plane: &Plane) -> Result<Self> {
        let image = Image::prepare("host", &["kubelet"]).await?;
        let files = sandbox::repository().join("test/kubevirt/host");
        run(command("cp", "-rT").arg(files).arg(&image.folder)).await?;
        // A lab that was killed leaves its disks, and the kernel gives its id to a later one.
        remove_disks();
        sandbox::on_exit(remove_disks);
        let lan =
            format!("link add lan0 address 02:00:00:00:00:02 up type bridge\naddr add {LAN}.1/24 dev lan0\n");
        feed(&mut command("ip", "-batch -"), &lan).await?;
        plane.install(&[ATTACHMENT]).await?;
        plane
            .api
            .within("default")
            .create(ATTACHMENT, "lan", json!({}))
            .await?;

        let mut running = Vec::new();
        for (index, name) in HOSTS.into_iter().enumerate() {
            let pod_range = format!("198.19.{}.0/24", 64 + index);
            let host = connect(name, &pod_range).await?;
            let machine = boot(plane, &image, &host, name, &pod_range).await?;
            running.push((
                machine,
                network::kube_proxy(Some(&host), name, &plane.kubeconfig)?,
                host,
            ));
        }
        plane.api.until_all_ready(NODE, HOSTS.len() as u64).await?;
        Ok(Self { _running: running })
    }
}

/// The lab routes between the hosts' Pods, with no NAT. Each host's bridge `lan` is on the secondary network.
async fn connect(name: &str, pod_range: &str) -> Result<Host> {
    let host = Host::attach(network::next_address()).await?;
    let inside = format!(
        "link add lan up type bridge\nlink add eth1 master lan up type veth peer name {name} netns 1\n"
    );
    feed(&mut host.command("ip", "-batch -"), &inside).await?;
    let outside = format!(
        "link set {name} master lan0 up\nroute add {pod_range} via {}\n",
        host.address
    );
    feed(&mut command("ip", "-batch -"), &outside).await?;
    Ok(host)
}

async fn boot(plane: &Plane, image: &Image, host: &Host, name: &str, pod_range: &str) -> Result<Daemon> {
    // KubeVirt puts its own Pods on control-plane Nodes.
    let labels = json!({ "node-role.kubernetes.io/control-plane": "" });
    plane
        .api
        .create(NODE, name, json!({ "metadata": { "labels": labels } }))
        .await?;
    let (kubeconfig, address) = (std::fs::read(&plane.kubeconfig)?, host.address.to_string());
    let mut files = vec![
        ("etc/hostname", name.as_bytes()),
        ("etc/address", address.as_bytes()),
        ("etc/kubeconfig", &kubeconfig),
    ];
    if super::uses_kvm() {
        files.push(("etc/use-kvm", b""));
    }
    image.power_on(
        host,
        Machine {
            name,
            files: &files,
            pod_range,
            disk: Some(&disk(name)?),
        },
    )
}

/// The folder that is a host's root. Its images take gigabytes, so it is not in memory.
pub fn disk(host: &str) -> Result<PathBuf> {
    Ok(disks()?.join(host))
}

fn disks() -> Result<PathBuf> {
    Ok(sandbox::repository().join(format!(
        ".tools/hosts-{}",
        sandbox::id().context("cannot read /proc")?
    )))
}

fn remove_disks() {
    if let Ok(folder) = disks() {
        let _ = std::fs::remove_dir_all(folder);
    }
}
