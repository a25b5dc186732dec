//! Real requests, through a real kube-proxy on each side.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::Management;
use capkv_lab::network::{self, GATEWAY, Host};
use capkv_lab::process::{Daemon, command, feed, run};
use capkv_lab::sandbox;
use capkv_lab::vm_specs;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![
    adding_draining_and_migrating_lose_no_request,
    a_takeover_loses_no_request,
    a_local_service_sees_its_clients_address,
    a_request_that_comes_too_early_is_not_remembered,
];

/// So that addresses stay as the guests were given them.
const SERVICES_ONLY: &str = "--controllers=service";

async fn routed_tenant() -> Result<Tenant> {
    static SHARED: OnceCell<Management> = OnceCell::const_new();
    let start = async || {
        let mut infra =
            Management::run_pods(Management::plane("routed", &[&KUBEVIRT, &CERT_MANAGER]).await?)?;
        infra.run_vms(None);
        infra.route().await.map(|()| infra)
    };
    Tenant::start_in(&SHARED.get_or_try_init(start).await?.plane).await
}

fn web_server(host: &Host) -> Result<Daemon> {
    Daemon::start(
        &unique("web"),
        host.command(sandbox::built("capkv-lab"), "serve 8080")
            .env("HOSTNAME", "web"),
    )
}

/// Runs a Node's kube-proxy, and has the Node turn Ready once that works.
async fn boot(tenant: &Tenant, node: &str, host: &Host) -> Result<Daemon> {
    let addresses = json!([{ "type": "InternalIP", "address": host.address }]);
    tenant
        .plane
        .api
        .create(NODE, node, json!({ "status": { "addresses": addresses } }))
        .await?;
    let proxy = network::kube_proxy(Some(host), node, &tenant.plane.kubeconfig)?;
    network::until_proxying(host).await?;
    tenant
        .plane
        .api
        .patch_status(NODE, node, readiness("True"))
        .await
        .map(|_| proxy)
}

/// A guest behind a launcher, as with KubeVirt's masquerade binding.
struct Worker {
    launcher: Host,
    guest: Host,
    _proxy: Daemon,
}

impl Worker {
    async fn add(tenant: &Tenant, name: &str) -> Result<Self> {
        let guest = Host::attach(network::next_address()).await?;
        let launcher = Self::launch(&tenant.vm_with(name, [vm_specs::masquerade()]).await?, &guest).await?;
        Ok(Self {
            _proxy: boot(tenant, name, &guest).await?,
            launcher,
            guest,
        })
    }

    async fn launch(address: &str, guest: &Host) -> Result<Host> {
        let launcher = Host::attach(address.parse()?).await?;
        let rules = format!(
            "table ip launcher {{\nchain in {{ type nat hook prerouting priority -100; dnat to {}; }}\n\
             chain out {{ type nat hook postrouting priority 100; masquerade; }}\n}}\n",
            guest.address
        );
        feed(&mut launcher.command("nft", "-f -"), &rules)
            .await
            .map(|_| launcher)
    }
}

/// Calls one address without pause.
struct Caller {
    url: String,
    answered: Cell<u32>,
}

impl Caller {
    async fn of(mirror: &Value) -> Result<Self> {
        let url = format!("http://{}/", ingress(mirror));
        eventually(|| network::get(&url)).await.map(|_| Self {
            url: url.clone(),
            answered: Cell::new(0),
        })
    }

    async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<()> {
        let requests = async {
            loop {
                network::get(&self.url).await?;
                self.answered.set(self.answered.get() + 1);
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            done = async { let _running = work.await?; self.some_more().await } => done,
            lost = requests => lost,
        }
    }

    /// Enough for each backend to have had some.
    async fn some_more(&self) -> Result<()> {
        let goal = self.answered.get() + 30;
        eventually(|| async {
            ensure!(self.answered.get() >= goal, "requests are not being answered");
            Ok(())
        })
        .await
    }

    /// Waits until the infra cluster's kube-proxy does or does not send traffic to a launcher.
    async fn until_routed(&self, launcher: &Host, expected: bool) -> Result<()> {
        eventually(|| async {
            let rules = run(&mut command("nft", "list table ip kube-proxy")).await?;
            // A former backend's emptied chain keeps its name until some later change, so look for the rule.
            ensure!(
                rules.contains(&format!("dnat to {}:", launcher.address)) == expected,
                "kube-proxy has not caught up"
            );
            Ok(())
        })
        .await?;
        self.some_more().await
    }
}

/// A Service whose one Pod stays where it is.
async fn serve(tenant: &Tenant) -> Result<(Value, String, (Daemon, Host))> {
    let pod = Host::attach(network::next_address()).await?;
    let (service, mirror) = expose(tenant, "web", json!({})).await?;
    tenant
        .place_pods("web", &[(&pod.address.to_string(), None, true)])
        .await?;
    Ok((service, mirror, (web_server(&pod)?, pod)))
}

async fn adding_draining_and_migrating_lose_no_request() -> Result<()> {
    let tenant = routed_tenant().await?;
    let (_ccm, (_, mirror, _pod)) = (tenant.ccm("", SERVICES_ONLY)?, serve(&tenant).await?);
    let first = Worker::add(&tenant, "first").await?;
    let caller = Caller::of(
        &tenant
            .infra
            .until(SERVICE, &mirror, |service| !ingress(service).is_empty())
            .await?,
    )
    .await?;
    let changes = async {
        let mut second = Worker::add(&tenant, "second").await?;
        caller.until_routed(&second.launcher, true).await?;

        tenant
            .plane
            .api
            .patch(NODE, "first", json!({ "spec": { "unschedulable": true } }))
            .await?;
        caller.until_routed(&first.launcher, false).await?;
        drop(first);

        let pod = hold_migration(&tenant.infra, "second").await?;
        let target = Worker::launch(text(&pod["status"]["podIP"]), &second.guest).await?;
        finish_migration(&tenant.infra, "second").await?;
        caller.until_routed(&second.launcher, false).await?;
        second.launcher = target;
        Ok(second)
    };
    caller.during(changes).await
}

async fn a_takeover_loses_no_request() -> Result<()> {
    let tenant = routed_tenant().await?;
    let (service, mirror, _pod) = serve(&tenant).await?;
    let worker = Worker::add(&tenant, "w").await?;
    let before = tenant.go_mirror(&service, json!({})).await?;
    let (caller, infra) = (Caller::of(&before).await?, &tenant.infra);
    let until_managed_by = async |manager: &str| {
        eventually(|| async {
            let slices = infra.list(SLICE, "").await?;
            let managers: Vec<_> = slices
                .iter()
                .map(|slice| &slice["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"])
                .collect();
            ensure!(managers == [manager], "the slices are managed by {managers:?}");
            Ok(())
        })
        .await?;
        caller.some_more().await
    };
    let slices = infra.identities(&[SLICE]).await?;
    let changes = async {
        let shipped = tenant.use_go_role().await?;
        let mut ccm = tenant.ccm(
            "",
            &format!("{SERVICES_ONLY} --cluster-name=\"c\" --authentication-skip-lookup=true"),
        )?;
        tenant
            .api
            .until(SERVICE, "web", |service| ingress(service) == ingress(&before))
            .await?;
        assert_eq!(infra.get(SERVICE, &mirror).await?["spec"], before["spec"]);
        infra.patch(ROLE, "ccm", json!({ "rules": shipped })).await?;
        ccm.terminate().await?;

        let mut ccm = tenant.ccm("", SERVICES_ONLY)?;
        until_managed_by("capkv-ccm").await?;
        infra.until_gone(ENDPOINTS, &mirror).await?;
        ccm.terminate().await?;

        let _ccm = tenant.ccm("loadBalancer: {useSelector: true}", SERVICES_ONLY)?;
        until_managed_by("endpointslice-controller.k8s.io").await?;
        caller.until_routed(&worker.launcher, true).await
    };
    caller.during(changes).await?;
    assert_eq!(infra.identities(&[SLICE]).await?, slices, "a slice was deleted");
    let after = infra.get(SERVICE, &mirror).await?;
    assert!(mark(&after, "slice-deleted").is_null());
    assert_eq!(
        (uid(&after), &after["spec"], &after["status"]),
        (uid(&before), &before["spec"], &before["status"])
    );
    Ok(())
}

async fn a_local_service_sees_its_clients_address() -> Result<()> {
    const CLIENT: &str = "203.0.113.7";
    let tenant = routed_tenant().await?;
    let _ccm = tenant.ccm("", SERVICES_ONLY)?;
    let address = tenant.vm("w", json!({})).await?;
    let guest = Host::attach(address.parse()?).await?;
    let _running = (web_server(&guest)?, boot(&tenant, "w", &guest).await?);
    expose(
        &tenant,
        "web",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    tenant.place_pods("web", &[(&address, Some("w"), true)]).await?;
    let service = tenant
        .api
        .until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;

    // From another subnet, so that answers return through the infra cluster's host.
    let client = Host::attach(network::next_address()).await?;
    let routes = format!("addr add {CLIENT}/32 dev eth0\nroute replace default via {GATEWAY} src {CLIENT}\n");
    feed(&mut client.command("ip", "-batch -"), &routes).await?;
    run(&mut command(
        "ip",
        &format!("route add {CLIENT} via {}", client.address),
    ))
    .await?;
    for interface in ["all", "lab0"] {
        std::fs::write(format!("/proc/sys/net/ipv4/conf/{interface}/send_redirects"), "0")?;
    }
    let request = format!(
        "exec 3<>/dev/tcp/{}/80 && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3",
        ingress(&service)
    );
    let until_seen = async |expected: bool| {
        eventually(|| async {
            let answer = run(client.command("timeout", "3 bash -c").arg(&request)).await?;
            ensure!(
                answer.contains("Hello") && answer.contains(CLIENT) == expected,
                "{answer}"
            );
            Ok(())
        })
        .await
    };
    until_seen(true).await?;
    tenant
        .api
        .patch(
            SERVICE,
            "web",
            json!({ "spec": { "externalTrafficPolicy": "Cluster" } }),
        )
        .await?;
    until_seen(false).await
}

/// The tests above call an address until it answers, and then allow no failure.
async fn a_request_that_comes_too_early_is_not_remembered() -> Result<()> {
    routed_tenant().await?;
    let connections = || std::fs::read_to_string("/proc/net/nf_conntrack");
    eventually(|| async {
        ensure!(!connections()?.is_empty(), "conntrack is not running yet");
        Ok(())
    })
    .await?;
    let address = network::next_load_balancer_address();
    ensure!(network::get(&format!("http://{address}/")).await.is_err());
    ensure!(!connections()?.contains(&format!("dst={address} ")));
    Ok(())
}
