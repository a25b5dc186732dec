//! The real kube-vip, from the folder `KUBE_VIP_BIN`, as the load balancer of one class.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::plane::Plane;
use crate::process::{Daemon, command, run};

pub const CLASS: &str = "kube-vip.io/kube-vip-class";
/// It puts its addresses on this link, which leads nowhere. Requests pass through the lab's kube-proxy.
const LINK: &str = "kube-vip";

fn program() -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os("KUBE_VIP_BIN")?).join("kube-vip"))
}

/// For `needs` in a list of tests.
pub fn lacks() -> Option<&'static str> {
    program().is_none().then_some("needs KUBE_VIP_BIN")
}

/// Runs it for one host, with an election for each Service, which is how it follows their endpoints.
pub async fn start(plane: &Plane, host: &str) -> Result<Daemon> {
    run(&mut command("ip", &format!("link add {LINK} up type bridge"))).await?;
    let arguments = format!(
        "manager --services --servicesElection --arp --lbClassOnly --interface={LINK} --allowInterfaceNotUp \
         --vipSubnet=32 --nodeName={host} --k8sConfigPath={} --prometheusHTTPServer=",
        plane.kubeconfig
    );
    Daemon::start(
        "kube-vip",
        &mut command(program().unwrap_or_default(), &arguments),
    )
}

/// It leaves an address in the Service's status even after it has given that up.
pub async fn ensure_holds(address: &str) -> Result<()> {
    let held = run(&mut command("ip", &format!("-oneline address show dev {LINK}"))).await?;
    ensure!(
        held.contains(&format!(" {address}/")),
        "kube-vip does not hold {address}"
    );
    Ok(())
}
