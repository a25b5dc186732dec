//! What happens inside a Linux guest. One takes minutes to boot, so each proves several things.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::LONG_PATIENCE;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::{HOSTS, LAN, NODE_IMAGE};
use capkv_lab::network;
use capkv_lab::wait::{eventually, within};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::fixtures::*;

capkv_lab::tests![
    a_bridged_guest_reads_its_config_drive_and_passes_the_ssh_check,
    a_masqueraded_guest_reads_nocloud_and_migrates_under_traffic,
    a_guest_behind_passt_has_its_pods_address_and_migrates,
];

const LINUX: [(&str, &str); 2] = [("NODE_VM_IMAGE_TEMPLATE", NODE_IMAGE), ("NODE_MEMORY", "512Mi")];
const NODE_PORT: u16 = 30080;
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);

/// Serves what the guest knows of itself on a NodePort, and then writes Cluster API's sentinel.
const USER_DATA: &str = "\
runcmd:
- mkdir -p /run/www /run/cluster-api
- (echo hostname=$(hostname).; cloud-id; cat /proc/sys/kernel/random/boot_id; ip -4 -o address) >/run/www/index.html
- systemd-run busybox httpd -f -p 30080 -h /run/www
- touch /run/cluster-api/bootstrap-success.complete
";

async fn until_report(address: &str) -> Result<String> {
    let url = format!("http://{address}:{NODE_PORT}/");
    within(LONG_PATIENCE, || network::get(&url)).await
}

fn ensure_contains(report: &str, words: &[&str]) -> Result<()> {
    for words in words {
        ensure!(
            report.contains(words),
            "the guest's report lacks {words:?}: {report}"
        );
    }
    Ok(())
}

/// Adds the lab's secondary network, with an address from a pool.
fn ask_for_static_address(spec: &mut Value) {
    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "pool" });
    spec["staticAddresses"] = json!([{ "network": "lan", "poolRef": pool }]);
    let vmi = instance(spec);
    let network = json!({ "name": "lan", "multus": { "networkName": "default/lan" } });
    vmi["networks"] = json!([vmi["networks"][0], network]);
    let devices = &mut vmi["domain"]["devices"];
    devices["interfaces"] = json!([devices["interfaces"][0], { "name": "lan", "bridge": {} }]);
}

/// Plays the IPAM provider.
async fn grant(api: &Api, machine: &str, address: &str) -> Result<()> {
    let name = format!("{machine}-0");
    let pool = api.until_exists(IP_CLAIM, &name).await?["spec"]["poolRef"].take();
    let spec = json!({ "address": address, "prefix": 24, "claimRef": { "name": name }, "poolRef": pool });
    api.create(IP_ADDRESS, &name, json!({ "spec": spec })).await?;
    api.patch_status(IP_CLAIM, &name, json!({ "addressRef": { "name": name } }))
        .await
        .map(drop)
}

async fn a_bridged_guest_reads_its_config_drive_and_passes_the_ssh_check() -> Result<()> {
    with_cluster(async |cluster| {
        let (machine, lan_address) = ("prod.eu-md-0-aaaaa", format!("{LAN}.10"));
        let mut spec = cluster.worker_of("lb", &LINUX).await?;
        spec["virtualMachineBootstrapCheck"]["checkStrategy"] = json!("ssh");
        // The root volume must boot though no disk names it.
        instance(&mut spec)["domain"]["devices"] = json!({});
        bind(&mut spec, "bridge");
        ask_for_static_address(&mut spec);
        cluster.add_machine(machine, &spec, USER_DATA).await?;
        grant(&cluster.api, machine, &lan_address).await?;

        let booting = cluster
            .until_told(machine, "Bootstrapping", "still booting")
            .await?;
        ensure!(
            booting["status"]["initialization"].is_null(),
            "provisioned before the guest has booted"
        );
        let report = until_report(&lan_address).await?;
        let vmi = cluster.until_ready(machine).await?;
        cluster
            .api
            .until_condition(
                KV_MACHINE,
                machine,
                "BootstrapExecSucceeded",
                "BootstrapExecSucceeded",
            )
            .await?;
        let hostname = text(&vmi["spec"]["hostname"]);
        ensure!(
            hostname.contains("aaaaa"),
            "the hostname {hostname:?} is not this machine's own"
        );
        let pod_address = format!("inet {}/", address(&vmi));
        ensure_contains(
            &report,
            &["configdrive", &format!("hostname={hostname}."), &pod_address],
        )?;

        // A kubelet would name its Node after the guest.
        cluster.tenant.api.create(NODE, hostname, json!({})).await?;
        cluster
            .api
            .until_condition(KV_MACHINE, machine, "NodeProviderIDSet", "ProviderIDSet")
            .await?;
        let shows_lan = |machine: &Value| {
            items(&machine["status"]["addresses"])
                .iter()
                .any(|entry| entry["address"] == lan_address)
        };
        cluster.api.until(KV_MACHINE, machine, shows_lan).await?;
        ensure_deletion_closes_connections(cluster, &vmi).await
    })
    .await
}

/// The stand-in's guests do the same. Otherwise the clients of a member that is replaced would hang for 45 seconds.
async fn ensure_deletion_closes_connections(cluster: &Cluster<'_>, vmi: &Value) -> Result<()> {
    let mut connection = TcpStream::connect((address(vmi), NODE_PORT)).await?;
    let opened = Instant::now();
    cluster.api.delete(VM, name(vmi)).await?;
    // The server would give up an idle connection after a minute, and would say so first.
    let read = tokio::time::timeout(Duration::from_secs(55), connection.read(&mut [0])).await;
    ensure!(
        matches!(read, Ok(Ok(0) | Err(_))),
        "the connection fell silent: {read:?}"
    );
    println!(
        "The guest closed a connection {:.1?} after its VM was deleted.",
        opened.elapsed()
    );
    Ok(())
}

async fn a_masqueraded_guest_reads_nocloud_and_migrates_under_traffic() -> Result<()> {
    with_cluster(async |cluster| {
        let (machine, lan_address) = ("masqueraded", format!("{LAN}.11"));
        let mut spec = cluster.worker_of("lb", &LINUX).await?;
        spec["cloudInit"] = json!({ "type": "NoCloud" });
        bind(&mut spec, "masquerade");
        ask_for_static_address(&mut spec);
        let machines = [machine];
        let (added, ()) = tokio::try_join!(
            cluster.add_on_spare_host(&machines, &spec, USER_DATA),
            grant(&cluster.api, machine, &lan_address)
        )?;
        let report = until_report(address(&added[0])).await?;
        ensure_contains(&report, &["nocloud", "hostname=masqueraded.", "inet 10.0.2.2/"])?;
        ensure!(
            until_report(&lan_address).await? == report,
            "another guest has the static address"
        );

        migrate_under_traffic(cluster, &added[0], &report).await?;
        ensure!(
            until_report(&lan_address).await? == report,
            "the static address did not follow the guest"
        );
        Ok(())
    })
    .await
}

async fn a_guest_behind_passt_has_its_pods_address_and_migrates() -> Result<()> {
    with_cluster(async |cluster| {
        let mut spec = cluster.worker_of("passt-kccm", &LINUX).await?;
        // As the manual advises for hosts that allow few open files.
        instance(&mut spec)["domain"]["devices"]["interfaces"][0]["ports"] = json!([{ "port": NODE_PORT }]);
        let vmi = cluster
            .add_on_spare_host(&["passt"], &spec, USER_DATA)
            .await?
            .remove(0);
        let report = until_report(address(&vmi)).await?;
        ensure_contains(&report, &[&format!("inet {}/", address(&vmi))])?;
        migrate_under_traffic(cluster, &vmi, &report).await
    })
    .await
}

/// Drains the VM's host while calling the guest through a mirror. The report holds the guest's boot ID, so
/// the same report afterwards shows that it was not restarted.
async fn migrate_under_traffic(cluster: &Cluster<'_>, vmi: &Value, report: &str) -> Result<()> {
    let (api, machine) = (&cluster.api, name(vmi));
    cluster.register(machine).await?;
    cluster
        .plane
        .apply_kustomization("config/ccm", &api.namespace)
        .await?;
    let services = cluster.tenant.api.within("default");
    let ports = json!([{ "port": 80, "nodePort": NODE_PORT }]);
    services
        .create(
            SERVICE,
            "web",
            json!({ "spec": { "type": "LoadBalancer", "ports": ports } }),
        )
        .await?;
    let url = format!(
        "http://{}/",
        ingress(
            &services
                .until(SERVICE, "web", |service| !ingress(service).is_empty())
                .await?
        )
    );
    ensure!(
        eventually(|| network::get(&url)).await? == report,
        "the mirror leads elsewhere"
    );
    let ready_before = condition(&api.get(KV_MACHINE, machine).await?, "Ready").clone();

    // For comparison, a Service as the Go CCM would make it.
    let selector = json!({ CLUSTER_NAME: NAME, "cluster.x-k8s.io/role": "worker" });
    let spec = json!({ "type": "LoadBalancer", "selector": selector, "ports": [{ "port": 80, "targetPort": NODE_PORT }] });
    api.create(SERVICE, "selector", json!({ "spec": spec })).await?;
    let selected = api
        .until(SERVICE, "selector", |service| !ingress(service).is_empty())
        .await?;
    let urls = [url, format!("http://{}/", ingress(&selected))];
    eventually(|| network::get(&urls[1])).await?;

    let answers = [(); 2].map(|()| RefCell::new(vec![Instant::now()]));
    let is_other_guest = Cell::new(false);
    let requests = async |index: usize| {
        loop {
            if let Ok(Ok(answer)) =
                tokio::time::timeout(Duration::from_secs(1), network::get(&urls[index])).await
            {
                is_other_guest.set(is_other_guest.get() || answer != report);
                answers[index].borrow_mut().push(Instant::now());
            }
            tokio::time::sleep(REQUEST_INTERVAL).await;
        }
    };
    let migration = async {
        cluster.drain().await?;
        let moved = api
            .until(VMI, machine, |latest| {
                address(latest) != address(vmi) && is_ready(latest)
            })
            .await?;
        ensure!(
            uid(&moved) == uid(vmi) && moved["status"]["nodeName"] == HOSTS[0],
            "it did not migrate"
        );
        for answers in &answers {
            let so_far = answers.borrow().len();
            capkv_lab::wait::until("answers after the migration", || {
                answers.borrow().len() > so_far + 5
            })
            .await?;
        }
        Ok(())
    };
    tokio::select! {
        migrated = migration => migrated?,
        () = requests(0) => {}
        () = requests(1) => {}
    }
    ensure!(!is_other_guest.get(), "the guest was restarted");
    let [mirrored, selected] = answers.map(|answers| {
        let gaps = answers.take().windows(2).map(|pair| pair[1] - pair[0]).max();
        gaps.unwrap_or_default()
    });
    println!(
        "The longest time without an answer was {mirrored:.1?} through the mirror, and {selected:.1?} through a selector."
    );
    api.delete(SERVICE, "selector").await?;

    let settled = api
        .until(KV_MACHINE, machine, |machine| {
            condition(machine, EVACUATED).is_null()
        })
        .await?;
    let ready = condition(&settled, "Ready");
    ensure!(*ready == ready_before, "the machine did not stay Ready: {ready}");
    services.delete(SERVICE, "web").await?;
    services.until_gone(SERVICE, "web").await
}
