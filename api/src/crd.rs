//! The CustomResourceDefinitions of our kinds.

use k8s_openapi::Resource;
use kube::core::schema::{OptionalEnum, OptionalIntOrString, StructuralSchemaRewriter};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::cluster::{KubevirtCluster, KubevirtClusterTemplate};
use crate::machine::{KubevirtMachine, KubevirtMachineTemplate};
use crate::names::label;
use crate::remediation::{KubevirtRemediation, KubevirtRemediationTemplate};

/// The definitions, labelled with the Cluster API contract that they follow.
pub fn crds() -> Vec<Value> {
    let address = r#".status.addresses[?(@.type=="InternalIP")].address"#;
    vec![
        crd::<KubevirtCluster>(
            &[],
            status_columns(column("Endpoint", ".spec.controlPlaneEndpoint.host")),
        ),
        crd::<KubevirtClusterTemplate>(&["kct"], vec![age()]),
        crd::<KubevirtMachine>(&[], status_columns(column("Address", address))),
        crd::<KubevirtMachineTemplate>(&[], vec![age()]),
        crd::<KubevirtRemediation>(&[], status_columns(column("Restarts", ".status.retryCount"))),
        always_moved(crd::<KubevirtRemediationTemplate>(&[], vec![age()])),
    ]
}

/// Has `clusterctl move` take along the objects of a kind that Cluster API refers to and gives no owner.
fn always_moved(mut crd: Value) -> Value {
    crd["metadata"]["labels"][label::MOVE] = json!("");
    crd
}

fn crd<K: Resource + JsonSchema>(short_names: &[&str], columns: Vec<Value>) -> Value {
    let schema = schema::<K>();
    let mut version = json!({ "name": K::VERSION, "served": true, "storage": true });
    if schema["properties"].get("status").is_some() {
        version["subresources"] = json!({ "status": {} });
    }
    version["additionalPrinterColumns"] = columns.into();
    version["schema"] = json!({ "openAPIV3Schema": schema });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{}", K::URL_PATH_SEGMENT, K::GROUP),
            "labels": { "cluster.x-k8s.io/v1beta2": K::VERSION },
        },
        "spec": {
            "group": K::GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": K::KIND,
                "listKind": format!("{}List", K::KIND),
                "plural": K::URL_PATH_SEGMENT,
                "singular": K::KIND.to_lowercase(),
                "shortNames": short_names,
                "categories": ["cluster-api"],
            },
            "versions": [version],
        },
    })
}

fn schema<K: JsonSchema>() -> Value {
    let mut schema = SchemaSettings::openapi3()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(StructuralSchemaRewriter)
        .with_transform(OptionalEnum)
        .with_transform(OptionalIntOrString)
        .into_generator()
        .into_root_schema_for::<K>()
        .to_value();
    // The API server supplies the schema of metadata, and must not invent a spec that was left out.
    schema["properties"]["metadata"] = json!({ "type": "object" });
    schema["properties"]["apiVersion"] = json!({ "type": "string", "description": "API group and version." });
    schema["properties"]["kind"] = json!({ "type": "string", "description": "The kind of this object." });
    if let Some(spec) = schema["properties"]["spec"].as_object_mut() {
        spec.remove("default");
    }
    tidy(&mut schema, false);
    schema
}

/// Unwraps descriptions, which `kubectl explain` wraps itself, and has the API server drop a null
/// field, as it does under the Go provider's definitions. There only free-form metadata, and all in it, may be null.
fn tidy(schema: &mut Value, is_in_metadata: bool) {
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    let is_in_metadata = is_in_metadata
        || (schema.get("x-kubernetes-preserve-unknown-fields").is_some()
            && schema.pointer("/properties/labels").is_some());
    if let Some(fields) = schema.as_object_mut() {
        fields.remove("nullable");
        if is_in_metadata && fields.contains_key("type") {
            fields.insert("nullable".into(), json!(true));
        }
        fields.values_mut().for_each(|field| tidy(field, is_in_metadata));
    }
}

fn status_columns(detail: Value) -> Vec<Value> {
    let of = |kind: &str, field: &str| format!(r#".status.conditions[?(@.type=="{kind}")].{field}"#);
    let mut message = column("Message", &of("Ready", "message"));
    message["priority"] = json!(1);
    vec![
        column("Cluster", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']"),
        column("Ready", &of("Ready", "status")),
        column("Reason", &of("Ready", "reason")),
        column("Paused", &of("Paused", "status")),
        detail,
        age(),
        message,
    ]
}

fn column(name: &str, path: &str) -> Value {
    json!({ "name": name, "type": "string", "jsonPath": path })
}

fn age() -> Value {
    json!({ "name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp" })
}
