//! The KubeVirt lab: the real KubeVirt and CDI, installed by their operators on two hosts with real kubelets.
//! `hack/kubevirt-lab.sh` makes its images, from the files in `test/kubevirt`.

mod hosts;
mod operators;
mod registry;

use std::path::PathBuf;

use anyhow::Result;

use self::hosts::Hosts;
pub use self::hosts::{HOSTS, LAN};
pub use self::registry::{REGISTRY, digest_of};
use crate::demo::{full, step};
use crate::kinds::CERT_MANAGER;
use crate::plane::Plane;
use crate::process::{Daemon, run};
use crate::stand_in::{Task, certificates, volumes};
use crate::{metallb, pki, sandbox, wait};

/// Debian with systemd, cloud-init and Kubernetes.
pub const NODE_IMAGE: &str = "localhost/lab/node:1";
/// A boot sector, which starts at once and costs nothing.
pub const IDLE_IMAGE: &str = "localhost/lab/idle:1";
/// How much longer than in the other labs a wait may take.
const SLOWNESS: u32 = 5;

pub struct Lab {
    /// The management cluster, which is also the infra cluster.
    pub plane: Plane,
    _hosts: Hosts,
    _scheduler: Daemon,
    _tasks: [Task; 4],
}

/// Whether the user asked for hardware virtualisation.
pub fn uses_kvm() -> bool {
    std::env::var_os("KVM").is_some_and(|value| value == "1")
}

fn file(name: &str) -> PathBuf {
    sandbox::folder("KUBEVIRT_BIN", "").join(name)
}

impl Lab {
    /// Returns once capkv runs there, installed by `clusterctl init`.
    pub async fn start() -> Result<Self> {
        wait::allow_for_slowness(SLOWNESS);
        let lab = step("Start a cluster with two hosts ", async {
            Ok((Self::start_cluster().await?, String::new()))
        })
        .await?;
        let plane = &lab.plane;
        // The controllers all go to the first host, so that tests can drain the second and cut it off.
        run(&mut plane.kubectl(&format!("cordon {}", HOSTS[1]))).await?;
        step("Install KubeVirt, CDI and MetalLB ", async {
            let (kubevirt, cdi, ()) = tokio::try_join!(
                operators::install_kubevirt(plane),
                operators::install_cdi(plane),
                metallb::install(plane)
            )?;
            let acceleration = if uses_kvm() {
                "with KVM"
            } else {
                "under software emulation"
            };
            Ok(((), format!("KubeVirt {kubevirt} {acceleration}, CDI {cdi}")))
        })
        .await?;
        full::init(plane).await?;
        run(&mut plane.kubectl(&format!("uncordon {}", HOSTS[1]))).await?;
        Ok(lab)
    }

    async fn start_cluster() -> Result<Self> {
        let registry = registry::start().await?;
        let mut plane = Plane::start_with(
            "management",
            crate::network::SERVICE_RANGE,
            &api_server_arguments()?,
        )
        .await?;
        plane.install(&CERT_MANAGER).await?;
        plane.start_these_controllers("*")?;
        let scheduler = plane.start_scheduler()?;
        let hosts = Hosts::start(&plane).await?;
        let [volumes, snapshots] = volumes::start(&plane, hosts::disk).await?;
        let tasks = [registry, certificates::start(&plane.api), volumes, snapshots];
        Ok(Self {
            plane,
            _hosts: hosts,
            _scheduler: scheduler,
            _tasks: tasks,
        })
    }
}

/// Pods must find the API server by its Service, and it must reach kubelets and the aggregated APIs.
fn api_server_arguments() -> Result<String> {
    let proxy = pki::issue(["front-proxy"])?;
    let authority = sandbox::write("front-proxy/ca.crt", proxy.authority)?;
    let certificate = sandbox::write("front-proxy/tls.crt", proxy.certificate)?;
    let key = sandbox::write("front-proxy/tls.key", proxy.key)?;
    Ok(format!(
        "--endpoint-reconciler-type=lease --kubelet-preferred-address-types=InternalIP \
         --requestheader-client-ca-file={authority} --requestheader-username-headers=X-Remote-User \
         --requestheader-group-headers=X-Remote-Group --requestheader-extra-headers-prefix=X-Remote-Extra- \
         --proxy-client-cert-file={certificate} --proxy-client-key-file={key}"
    ))
}
