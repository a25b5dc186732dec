//! One bridge, to which every Pod and VM is attached, and the few HTTP calls that the lab makes.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;

use crate::process::{Daemon, command, feed, run};
use crate::sandbox;
use crate::wait::eventually;

/// From 198.18.0.0/15, which is set aside for tests.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const SERVICE_RANGE: &str = "198.19.128.0/17";
/// The address of the Service `kubernetes`.
pub const API_SERVICE: Ipv4Addr = Ipv4Addr::new(198, 19, 128, 1);
const LOAD_BALANCERS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const REQUEST_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) async fn start() -> Result<()> {
    // A fixed MAC address, or the bridge would take a new one whenever a port comes or goes.
    let setup = format!(
        "link set lo up\nlink add lab0 address 02:00:00:00:00:01 type bridge\naddr add {GATEWAY}/16 dev lab0\n\
         link set lab0 up\nroute add 198.19.0.0/16 dev lab0\n"
    );
    feed(&mut command("ip", "-batch -"), &setup).await?;
    Ok(std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
}

pub fn next_address() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    (GATEWAY.to_bits() + TAKEN.fetch_add(1, Ordering::Relaxed)).into()
}

pub fn next_load_balancer_address() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    (LOAD_BALANCERS.to_bits() + TAKEN.fetch_add(1, Ordering::Relaxed)).into()
}

/// A range for one cluster's load balancers.
pub fn next_load_balancer_range() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    format!(
        "198.19.{}.1-198.19.{0}.254",
        TAKEN.fetch_add(1, Ordering::Relaxed)
    )
}

/// The sandbox has its ports to itself, so counting is enough.
pub fn next_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(7000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A network namespace on the bridge.
pub struct Host {
    pub address: Ipv4Addr,
    namespace: String,
}

impl Host {
    pub async fn attach(address: Ipv4Addr) -> Result<Self> {
        let host = Self {
            address,
            namespace: sandbox::write(&format!("netns/{address}"), "")?,
        };
        let (namespace, port) = (&host.namespace, bridge_port(address));
        run(&mut command("unshare", &format!("--net={namespace} true"))).await?;
        // Hairpin mode lets a host reach a load balancer that leads back to it.
        let outside = format!(
            "link add {port} type veth peer name eth0 netns {namespace}\nlink set {port} master lab0 up\n\
             link set {port} type bridge_slave hairpin on\n"
        );
        feed(&mut command("ip", "-batch -"), &outside).await?;
        let inside = format!(
            "link set lo up\naddr add {address}/16 dev eth0\nlink set eth0 up\nroute add default via {GATEWAY}\n"
        );
        feed(&mut host.command("ip", "-batch -"), &inside).await?;
        feed(&mut host.command("tee", "/proc/sys/net/ipv4/ip_forward"), "1").await?;
        Ok(host)
    }

    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = command("nsenter", &format!("--net={}", self.namespace));
        command.arg(program).args(arguments.split_whitespace());
        command
    }

    /// Takes it off the bridge for good.
    pub fn unplug(&self) {
        let _ = std::process::Command::new("ip")
            .args(["link", "delete", &bridge_port(self.address)])
            .output();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Other Pods' mounts may keep the namespace alive, but it must fall silent.
        self.unplug();
        let _ = std::process::Command::new("umount")
            .args(["--lazy", &self.namespace])
            .output();
    }
}

/// Whether the host with this address can open a TCP connection to `target`, an address and a port.
pub async fn can_connect(from: Ipv4Addr, target: &str) -> Result<bool> {
    let script = format!(
        "if timeout 2 bash -c ': </dev/tcp/{}'; then echo open; fi",
        target.replace(':', "/")
    );
    let mut inside = command(
        "nsenter",
        &format!("--net={}/netns/{from} bash -c", sandbox::STATE),
    );
    Ok(run(inside.arg(script)).await?.contains("open"))
}

/// Pulls the cable of the host with this address.
pub async fn disconnect(address: Ipv4Addr) -> Result<()> {
    run(&mut command(
        "ip",
        &format!("link set {} down", bridge_port(address)),
    ))
    .await
    .map(drop)
}

pub async fn reconnect(address: Ipv4Addr) -> Result<()> {
    run(&mut command(
        "ip",
        &format!("link set {} up", bridge_port(address)),
    ))
    .await
    .map(drop)
}

fn bridge_port(address: Ipv4Addr) -> String {
    format!("v{:x}", address.to_bits())
}

/// Starts the real kube-proxy for a Node, on `host` or else in the sandbox's own namespace.
pub fn kube_proxy(host: Option<&Host>, node: &str, kubeconfig: &str) -> Result<Daemon> {
    // Without the conntrack setting it would try to resize a table that the whole machine shares.
    let arguments = format!(
        "--proxy-mode=nftables --kubeconfig={kubeconfig} --hostname-override={node} --conntrack-max-per-core=0 \
         --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0"
    );
    let mut command = host.map_or_else(
        || command("kube-proxy", &arguments),
        |host| host.command("kube-proxy", &arguments),
    );
    Daemon::start(&format!("kube-proxy-{node}"), &mut command)
}

/// Refuses the lab's own connections to a Service for which kube-proxy has no rule yet.
///
/// Otherwise conntrack would remember such an attempt for two minutes. A later connection that got the same
/// source port would then pass by kube-proxy's rule too, and count as a lost request.
pub async fn refuse_unproxied() -> Result<()> {
    let rules = "table ip lab {\nchain unproxied {\ntype filter hook output priority 10\n\
                 ip daddr 198.19.0.0/16 meta l4proto tcp reject with tcp reset\n}\n}\n";
    feed(&mut command("nft", "-f -"), rules).await.map(drop)
}

/// kube-proxy calls itself healthy before it has written its first rules.
pub async fn until_proxying(host: &Host) -> Result<()> {
    eventually(async || run(&mut host.command("nft", "list table ip kube-proxy")).await)
        .await
        .map(drop)
}

/// The body of a successful GET, over a new connection. Certificates are not checked, as in a probe.
pub async fn get(url: &str) -> Result<String> {
    get_as(None, url).await
}

pub async fn get_as(token: Option<&str>, url: &str) -> Result<String> {
    let url: http::Uri = url.parse()?;
    let target = url.path_and_query().map_or("/", |target| target.as_str());
    let mut request = http::Request::get(target).body(Vec::new())?;
    if let Some(token) = token {
        request
            .headers_mut()
            .insert(http::header::AUTHORIZATION, format!("Bearer {token}").parse()?);
    }
    let mut config = kube::Config::new(
        http::Uri::builder()
            .scheme(url.scheme_str().context("no scheme")?)
            .authority(url.authority().context("no host")?.clone())
            .path_and_query("/")
            .build()?,
    );
    (
        config.accept_invalid_certs,
        config.default_retry,
        config.root_cert,
    ) = (true, false, Some(Vec::new()));
    let client = kube::Client::try_from(config)?;
    let answer = tokio::time::timeout(REQUEST_DEADLINE, client.request_text(request)).await;
    answer
        .with_context(|| format!("no answer from {url}"))?
        .with_context(|| format!("GET {url}"))
}
