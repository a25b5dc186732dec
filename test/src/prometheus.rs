//! A real Prometheus for `config/monitoring`. The lab has no Prometheus Operator, so this turns the monitors into
//! scrape jobs itself.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::api::{Api, decode, items, text};
use crate::kinds::{POD_MONITOR, SECRET, SERVICE_MONITOR};
use crate::management::PROVIDER_NAMESPACE;
use crate::plane::Plane;
use crate::process::{Daemon, command};
use crate::sandbox::{self, STATE};
use crate::{network, wait};

pub struct Prometheus {
    address: String,
    _process: Daemon,
}

/// The shipped alerts, in the form of a rule file.
pub fn rules() -> Result<Value> {
    let file = std::fs::read_to_string(sandbox::repository().join("config/monitoring/alerts.yaml"))?;
    Ok(serde_saphyr::from_str::<Value>(&file)?["spec"].take())
}

impl Prometheus {
    /// It scrapes and evaluates each second. The monitors must have been applied.
    pub async fn start(plane: &Plane, rules: &Value) -> Result<Self> {
        let api = plane.api.within(PROVIDER_NAMESPACE);
        let mut jobs = Vec::new();
        for (kind, role, source, endpoints) in [
            (SERVICE_MONITOR, "endpoints", "service", "endpoints"),
            (POD_MONITOR, "pod", "pod", "podMetricsEndpoints"),
        ] {
            for monitor in api.list(kind, "").await? {
                let spec = &monitor["spec"];
                let namespaces = (spec["namespaceSelector"]["any"] != true).then_some(PROVIDER_NAMESPACE);
                let discovery = json!({
                    "role": role, "kubeconfig_file": plane.kubeconfig,
                    "namespaces": { "names": Vec::from_iter(namespaces) },
                    "selectors": [{ "role": role, "label": selector(&spec["selector"])? }],
                });
                for endpoint in items(&spec[endpoints]) {
                    let mut job = job(&api, source, endpoint).await?;
                    job["job_name"] = json!(format!("{role}-{}", jobs.len()));
                    job["kubernetes_sd_configs"] = json!([discovery]);
                    job["sample_limit"] = json!(spec["sampleLimit"].as_u64().unwrap_or_default());
                    jobs.push(job);
                }
            }
        }
        let port = network::next_port();
        let (folder, address) = (format!("prometheus-{port}"), format!("127.0.0.1:{port}"));
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [sandbox::write(&format!("{folder}/rules.json"), rules.to_string())?],
            "scrape_configs": jobs,
        });
        let config = sandbox::write(&format!("{folder}/config.json"), config.to_string())?;
        let arguments = format!(
            "--config.file={config} --web.listen-address={address} --storage.tsdb.path={STATE}/{folder}/data"
        );
        let process = Daemon::start(&folder, &mut command("prometheus", &arguments))?;
        let ready = format!("http://{address}/-/ready");
        wait::eventually(|| network::get(&ready))
            .await
            .with_context(|| process.log())?;
        Ok(Self {
            address,
            _process: process,
        })
    }

    /// Each result has its labels in `metric`, and its time and value in `value`.
    pub async fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let escaped: String = expression.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let data = self.ask(&format!("query?query={escaped}")).await?;
        Ok(items(&data["result"]).to_vec())
    }

    /// Those that fire, with their `labels` and `annotations`.
    pub async fn alerts(&self) -> Result<Vec<Value>> {
        let mut alerts = items(&self.ask("alerts").await?["alerts"]).to_vec();
        alerts.retain(|alert| alert["state"] == "firing");
        Ok(alerts)
    }

    async fn ask(&self, target: &str) -> Result<Value> {
        let answer = network::get(&format!("http://{}/api/v1/{target}", self.address)).await?;
        Ok(serde_json::from_str::<Value>(&answer)?["data"].take())
    }
}

fn selector(selector: &Value) -> Result<String> {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let mut terms: Vec<_> = labels
        .map(|(key, value)| format!("{key}={}", text(value)))
        .collect();
    for expression in items(&selector["matchExpressions"]) {
        ensure!(
            expression["operator"] == "Exists",
            "the lab cannot select by {expression}"
        );
        terms.push(text(&expression["key"]).into());
    }
    Ok(terms.join(","))
}

/// A field that this does not know is an error, so that none goes untested.
async fn job(api: &Api, source: &str, endpoint: &Value) -> Result<Value> {
    let (port, job_name) = match source {
        "pod" => ("pod_container", "__meta_kubernetes_pod_name"),
        _ => ("endpoint", "__meta_kubernetes_service_name"),
    };
    let port = format!("__meta_kubernetes_{port}_port_name");
    let mut relabelings = vec![
        json!({ "action": "keep", "source_labels": [port], "regex": endpoint["port"] }),
        json!({ "source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace" }),
        json!({ "source_labels": [job_name], "target_label": "job" }),
    ];
    let mut job = json!({});
    for (field, value) in endpoint.as_object().into_iter().flatten() {
        match field.as_str() {
            "port" => {}
            "scheme" | "followRedirects" | "tlsConfig" => job[snake_case(field)] = with_snake_case(value),
            "relabelings" => relabelings.extend(items(value).iter().map(with_snake_case)),
            "metricRelabelings" => job["metric_relabel_configs"] = with_snake_case(value),
            "authorization" => {
                let (name, key) = (
                    text(&value["credentials"]["name"]),
                    text(&value["credentials"]["key"]),
                );
                let secret = api
                    .until(SECRET, name, |secret| secret["data"][key].is_string())
                    .await?;
                let token = String::from_utf8(decode(&secret["data"][key])?)?;
                job["authorization"] = json!({ "credentials": token });
            }
            other => bail!("the lab does not know a monitor's field {other}"),
        }
    }
    job["relabel_configs"] = json!(relabelings);
    Ok(job)
}

fn with_snake_case(value: &Value) -> Value {
    match value {
        Value::Array(all) => all.iter().map(with_snake_case).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| (snake_case(key), with_snake_case(value)))
            .collect(),
        other => other.clone(),
    }
}

fn snake_case(name: &str) -> String {
    let parts = |letter: char| {
        letter
            .is_ascii_uppercase()
            .then_some('_')
            .into_iter()
            .chain([letter])
    };
    name.chars().flat_map(parts).collect::<String>().to_lowercase()
}
