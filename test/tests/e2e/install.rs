//! Each way to install, upgrade and uninstall capkv, by the commands of the manual and with the real program.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE, RELEASES};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::management::{Management, PROVIDER_NAMESPACE};
use capkv_lab::process::{command, run};
use capkv_lab::production::{self, lacks_programs};
use capkv_lab::reader::{Reader, release};
use capkv_lab::sandbox;
use capkv_lab::stand_in::full_guest::kubernetes_version;
use capkv_lab::stand_in::pods::RELEASED_IMAGE;
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::wait::within;
use serde_json::{Value, json};

use crate::lifecycle::without_losing_a_request;
use crate::{moving, operator, own_home};

capkv_lab::tests![
    by_clusterctl,
    by_kubectl,
    by_helm,
    by_the_operator,
    from_the_last_release,
    one_setting_redirects_every_image,
    the_command_is_a_download
];

const MANAGER: &str = "capk-controller-manager";

struct Site {
    management: Management,
    reader: Reader,
    _storage: Storage,
}

impl Site {
    async fn start(name: &str) -> Result<Self> {
        let management = own_home(name).await?;
        let mut reader = Reader::new(&management.plane).await?;
        let version = kubernetes_version().await?;
        reader.export("NODE_VM_IMAGE_TEMPLATE", &format!("localhost/lab/node:{version}"));
        reader
            .export("CONTROL_PLANE_REPLICAS", "1")
            .export("WORKER_MACHINE_COUNT", "1");
        if let Some(lack) = lacks_programs() {
            println!("The flavor is lb-kccm, since production {lack}.");
            reader
                .replace("--flavor production", "--flavor lb-kccm")
                .export("KUBERNETES_VERSION", &version);
        }
        Ok(Self {
            _storage: Storage::start(&management.plane).await?,
            management,
            reader,
        })
    }

    fn api(&self, namespace: &str) -> Api {
        self.management.plane.api.within(namespace)
    }

    /// Returns the URL at which the new tenant has answered.
    async fn serve(&self) -> Result<String> {
        self.reader.follow("make-a-cluster", "Create it").await?;
        serve(&self.reader).await
    }

    async fn remove(&self, way: &str) -> Result<()> {
        self.reader.follow("make-a-cluster", "Delete it").await?;
        self.api("demo")
            .until_none(&[VM, SERVICE, DEPLOYMENT], "")
            .await?;
        self.reader.follow("uninstall", way).await?;
        self.api(PROVIDER_NAMESPACE)
            .until_none(&[DEPLOYMENT, POD], "")
            .await
    }
}

/// Waits for the cluster `demo`, and returns the URL at which one of its Pods has answered.
pub async fn serve(reader: &Reader) -> Result<String> {
    reader.follow("make-a-cluster", "Wait for it").await?;
    let answer = reader.follow("make-a-cluster", "Serve a request").await?;
    ensure!(answer.contains("Pod web-"), "{answer}");
    let service = reader
        .run("kubectl --kubeconfig demo.kubeconfig get service web -o json")
        .await?;
    Ok(format!("http://{}/", ingress(&serde_json::from_str(&service)?)))
}

async fn by_clusterctl() -> Result<()> {
    let site = Site::start("by-clusterctl").await?;
    site.reader.follow("install", "With clusterctl").await?;
    site.serve().await?;
    site.remove("With clusterctl").await
}

async fn by_kubectl() -> Result<()> {
    let site = Site::start("by-kubectl").await?;
    site.reader.follow("install", "Cluster API alone").await?;
    site.reader
        .follow("install", "With kubectl, Flux or Argo CD")
        .await?;
    // Flux builds the file with kustomize and applies it on the server. It may also substitute variables.
    let script = r#"cp "$RELEASE/capkv.yaml" . && echo 'resources: [capkv.yaml]' >kustomization.yaml
        kubectl apply -k . --server-side --force-conflicts --validate=strict"#;
    site.reader.run(script).await?;
    ensure!(!std::fs::read_to_string(release() + "/capkv.yaml")?.contains("${"));
    site.serve().await?;
    site.remove("With kubectl").await
}

async fn by_helm() -> Result<()> {
    let site = Site::start("by-helm").await?;
    let (reader, system) = (&site.reader, site.api(PROVIDER_NAMESPACE));
    reader.follow("install", "Cluster API alone").await?;
    reader.run(r#"helm lint --strict -n capk-system "$RELEASE"/capkv-*.tgz --set monitoring=true,liveResize=true"#).await?;
    reader.follow("install", "With Helm").await?;
    let url = site.serve().await?;
    let made = site
        .api("demo")
        .identities(&[KV_CLUSTER, KV_MACHINE, VM, VMI])
        .await?;
    without_losing_a_request(&url, async {
        let values =
            "--set=provider.replicas=2,fleet.replicas=0,provider.extraArgs={--v=2},provider.nodeSelector.a=b";
        reader
            .run(&format!(
                r#"helm upgrade capkv "$RELEASE"/capkv-*.tgz -n capk-system '{values}'"#
            ))
            .await?;
        reader.follow("upgrade-capkv", "With Helm").await?;
        let pod = |deployment: &Value| deployment["spec"]["template"]["spec"].clone();
        let provider = system
            .until(DEPLOYMENT, MANAGER, |own| own["status"]["readyReplicas"] == 2)
            .await?;
        ensure!(pod(&provider)["containers"][0]["args"] == json!(["--leader-elect", "--v=2"]));
        ensure!(pod(&provider)["nodeSelector"] == json!({ "a": "b" }));
        ensure!(system.get(DEPLOYMENT, "capk-fleet").await?["spec"]["replicas"] == 0);

        // An uninstall by mistake costs the clusters nothing.
        reader.follow("uninstall", "With Helm").await?;
        system.until_none(&[DEPLOYMENT, POD], "").await?;
        reader.follow("install", "With Helm").await
    })
    .await?;
    ensure!(
        site.api("demo")
            .identities(&[KV_CLUSTER, KV_MACHINE, VM, VMI])
            .await?
            == made
    );
    site.remove("With Helm").await
}

async fn by_the_operator() -> Result<()> {
    let site = Site::start("by-operator").await?;
    let system = site.api(PROVIDER_NAMESPACE);
    step("Install the Operator, and Cluster API with it ", async {
        Ok((operator::install(&site.management.plane).await?, String::new()))
    })
    .await?;
    site.reader
        .follow("install", "With the Cluster API Operator")
        .await?;
    step("Set every field of spec.manager ", async {
        let election = json!({
            "leaderElect": true, "resourceName": "other", "resourceNamespace": PROVIDER_NAMESPACE, "resourceLock": "leases",
            "leaseDuration": "20s", "renewDeadline": "12s", "retryPeriod": "3s",
        });
        let manager = json!({
            "syncPeriod": "15m", "leaderElection": election, "cacheNamespace": "demo", "gracefulShutDown": "20s",
            "metrics": { "diagnosticsAddress": ":8444", "insecureDiagnostics": true },
            "health": { "healthProbeBindAddress": ":9440", "livenessEndpointName": "healthz", "readinessEndpointName": "readyz" },
            "webhook": { "host": "0.0.0.0", "port": 9443, "certDir": "/tmp/k8s-webhook-server/serving-certs" },
            "controller": { "groupKindConcurrency": { "KubevirtMachine": 7 } }, "maxConcurrentReconciles": 5,
            "profilerAddress": "localhost:6060", "verbosity": 2, "featureGates": { "MachinePool": false },
            "additionalArgs": { "--kube-api-qps": "80" },
        });
        let provider = operator::kind("InfrastructureProvider");
        system.patch(provider, "kubevirt", json!({ "spec": { "manager": manager } })).await?;
        system.until(LEASE, "other", |lease| lease["spec"]["leaseDurationSeconds"] == 20).await?;
        site.reader.run(&format!("kubectl rollout status -n capk-system deployment/{MANAGER} --timeout=2m")).await?;
        let pods = system.list(POD, "app.kubernetes.io/name=capkv-provider").await?;
        let pod = pods.iter().find(|pod| !is_deleting(pod)).context("no Pod")?;
        capkv_lab::network::get(&format!("http://{}:8444/metrics", text(&pod["status"]["podIP"]))).await?;
        Ok(((), pod["spec"]["containers"][0]["args"].to_string()))
    })
    .await?;
    site.serve().await?;
    site.remove("With the Cluster API Operator").await
}

async fn from_the_last_release() -> Result<()> {
    let site = Site::start("released").await?;
    let (plane, reader, system) = (&site.management.plane, &site.reader, site.api(PROVIDER_NAMESPACE));
    run(command("cp", "-r")
        .arg(sandbox::tool("released").join("infrastructure-kubevirt"))
        .arg(RELEASES))
    .await?;
    reader
        .run("CAPKV_FLEET_REPLICAS=1 clusterctl init --infrastructure kubevirt:v0.12.0 --wait-providers")
        .await?;
    let image = async |name| {
        let deployment = system.get(DEPLOYMENT, name).await?;
        anyhow::Ok(deployment["spec"]["template"]["spec"]["containers"][0]["image"].clone())
    };
    ensure!(image(MANAGER).await? == RELEASED_IMAGE);

    // One tenant has a CCM of its own, and the fleet's serves the other.
    let mut tenants = Vec::new();
    for (cluster, flavor) in [("own", "lb-kccm"), ("shared", "lb-fleet")] {
        let api = plane.namespace(cluster).await?;
        let tenant = full::create(plane, &api, cluster, &format!("--flavor {flavor}"), 1, &[]).await?;
        let url = format!("http://{}/", demo::expose(&tenant, &api).await?);
        tenants.push((
            api.identities(&[KV_MACHINE, VM, VMI, SERVICE]).await?,
            api,
            tenant,
            url,
        ));
    }
    let upgrade = async {
        reader.follow("upgrade-capkv", "With clusterctl").await?;
        ensure!(image(MANAGER).await? != RELEASED_IMAGE && image("capk-fleet").await? != RELEASED_IMAGE);
        for (made, api, tenant, _) in &tenants {
            reader
                .run(&format!(
                    "capkv status {0} -n {0} --watch --timeout 3m",
                    tenant.name
                ))
                .await?;
            ensure!(
                api.identities(&[KV_MACHINE, VM, VMI, SERVICE]).await? == *made,
                "something was made anew"
            );
            moving::expose_again(tenant).await?;
        }
        Ok(())
    };
    without_losing_a_request(&tenants[0].3, without_losing_a_request(&tenants[1].3, upgrade)).await?;

    let versions = reader.follow("upgrade-capkv", "Find what is left behind").await?;
    println!("{versions}");
    let behind: Vec<_> = versions
        .lines()
        .filter(|line| line.contains("released"))
        .collect();
    ensure!(behind.len() == 1 && behind[0].contains("own"), "{versions}");
    let status = reader.run("capkv status own -n own").await?;
    ensure!(status.contains("It runs capkv:released"), "{status}");
    for (_, api, tenant, _) in &tenants {
        demo::delete_cluster(plane, api, &tenant.name).await?;
    }
    Ok(())
}

async fn one_setting_redirects_every_image() -> Result<()> {
    const MIRROR: &str = "mirror.test:5000/all";
    // Add-ons are made once a control plane answers. Its Node gets no network plugin, since no mirror exists.
    let mut site = Site::start("closed").await?;
    site.reader.export("CAPKV_IMAGE_REPOSITORY", MIRROR);
    let (plane, reader) = (&site.management.plane, &site.reader);
    reader.follow("install", "With clusterctl").await?;
    let image = format!("localhost/lab/node:{}", kubernetes_version().await?);
    let environment = [
        ("NODE_VM_IMAGE_TEMPLATE", image.as_str()),
        ("CONTROL_PLANE_REPLICAS", "1"),
        ("WORKER_REPLICAS", "0"),
    ];
    let variables = json!({ "autoscalerVersion": "v1.34.3" });
    production::apply(
        plane,
        &plane.namespace("closed").await?,
        "c",
        &environment,
        variables,
    )
    .await?;

    let listed = std::fs::read_to_string(release() + "/images.txt")?;
    let has_no_original = |text: &str| match listed.lines().find(|image| text.contains(image)) {
        Some(image) => Err(anyhow::anyhow!("{image} is not redirected")),
        None => Ok(()),
    };
    within(LONG_PATIENCE, async || {
        let stored = reader
            .run("kubectl get deployments,configmaps -A -o json")
            .await?;
        for image in listed.lines() {
            let redirected = format!("{MIRROR}/{}", image.rsplit('/').next().unwrap_or(image));
            ensure!(stored.contains(&redirected), "nothing runs {redirected}");
        }
        has_no_original(&stored)
    })
    .await?;
    for script in [
        "clusterctl generate cluster c --flavor lb-csi",
        "clusterctl generate cluster c --flavor autoscaler",
        r#"clusterctl generate yaml --from "$RELEASE/infrastructure-components.yaml""#,
        r#"helm template "$RELEASE"/capkv-*.tgz -n capk-system --set imageRepository="$CAPKV_IMAGE_REPOSITORY""#,
    ] {
        let manifest = reader
            .run(&format!(
                "NODE_VM_IMAGE_TEMPLATE=node KUBERNETES_VERSION=v1.34.3 {script}"
            ))
            .await?;
        ensure!(manifest.contains(&format!("{MIRROR}/capkv:dev")), "{script}");
        has_no_original(&manifest).context(script)?;
    }
    Ok(())
}

async fn the_command_is_a_download() -> Result<()> {
    let management = clusterctl::cluster("download", &[]).await?;
    let reader = Reader::new(&management.plane).await?;
    let script = |name: &str| command(sandbox::repository().join("hack").join(name), "");
    run(script("download.sh")
        .arg(sandbox::built("capkv"))
        .env("DIST", RELEASES))
    .await?;
    run(script("checksums.sh").env("DIST", RELEASES)).await?;
    let printed = reader.follow("install", "Install the command").await?;
    ensure!(printed.contains(env!("CARGO_PKG_VERSION")), "{printed}");

    let materials: Value = serde_json::from_slice(&std::fs::read(release() + "/capkv.spdx.json")?)?;
    ensure!(
        items(&materials["packages"])
            .iter()
            .any(|package| package["name"] == "rustls")
    );
    reader.run(r#"echo >>"$RELEASE/images.txt""#).await?;
    ensure!(
        reader.follow("install", "Install the command").await.is_err(),
        "a changed file passed"
    );
    Ok(())
}
