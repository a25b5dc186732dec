//! kube-router's firewall, which enforces a cluster's NetworkPolicies on the lab's bridge.

use std::path::PathBuf;

use anyhow::Result;
use tokio::process::Command;

use crate::management::HOST;
use crate::network::SERVICE_RANGE;
use crate::plane::Plane;
use crate::process::{Daemon, command, run};
use crate::sandbox;

pub struct Firewall(Daemon);

impl Firewall {
    /// Both of the lab's hosts have one address, so one firewall covers the Pods of both.
    pub fn start(plane: &Plane) -> Result<Self> {
        let arguments = format!(
            "--run-router=false --run-service-proxy=false --enable-cni=false --health-port=0 \
             --hostname-override={HOST} --service-cluster-ip-range={SERVICE_RANGE} --kubeconfig={}",
            plane.kubeconfig
        );
        Daemon::start("kube-router", &mut program("kube-router", &arguments)?).map(Self)
    }

    /// Removes its rules too, for the tests that follow.
    pub async fn stop(mut self) -> Result<()> {
        self.0.terminate().await?;
        run(&mut program("bin/iptables", "--flush")?).await.map(drop)
    }
}

fn program(name: &str, arguments: &str) -> Result<Command> {
    let folder = sandbox::repository().join(".tools/kube-router");
    let triple = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let libraries: [PathBuf; 2] = ["root", "root/usr"].map(|prefix| folder.join(prefix).join(&triple));
    let mut program = command(folder.join(name), arguments);
    program
        .env("PATH", folder.join("bin"))
        .env("XTABLES_LIBDIR", folder.join("xtables"))
        .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
    Ok(program)
}
