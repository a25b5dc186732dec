//! Does for the light lab what clusterctl and Cluster API's conversion webhooks do for a real cluster.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::text;
use crate::process::{command, run};
use crate::sandbox;

/// Fills in `${NAME}`, `${NAME/old/new}` and `${NAME:=default}`, where a default may hold variables too. A name with neither a value
/// nor a default is an error.
pub fn render(template: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut rendered = template.to_owned();
    // From the last, so that a default is whole when its turn comes.
    for (start, _) in template.rmatch_indices("${") {
        let end = start
            + rendered[start..]
                .find('}')
                .context("a variable lacks its closing brace")?;
        let variable = &rendered[start + 2..end];
        let (name, default) = variable
            .split_once(":=")
            .map_or((variable, None), |(name, default)| (name, Some(default)));
        let value = match name.split('/').collect::<Vec<_>>()[..] {
            [name, old, new] => value_of(name).map(|value| value.replacen(old, new, 1)),
            _ => value_of(name.trim()).or(default.map(Into::into)),
        };
        let value = value.with_context(|| format!("set the variable {name} in the environment"))?;
        rendered.replace_range(start..=end, &value);
    }
    Ok(rendered)
}

/// The manifest as a List, with its Cluster API objects converted from v1beta1 where they need it.
pub fn at_v1beta2(manifest: &str) -> Result<Value> {
    let mut objects: Vec<Value> =
        serde_saphyr::from_multiple(manifest).context("the manifest is not valid YAML")?;
    for object in &mut objects {
        if let Some(group) = text(&object["apiVersion"]).strip_suffix("cluster.x-k8s.io/v1beta1") {
            object["apiVersion"] = json!(format!("{group}cluster.x-k8s.io/v1beta2"));
            if let Some(template) = object.pointer_mut("/spec/machineTemplate") {
                *template = json!({ "spec": template });
            }
            convert(&mut object["spec"]);
        }
    }
    Ok(json!({ "apiVersion": "v1", "kind": "List", "items": objects }))
}

fn convert(value: &mut Value) {
    let Some(fields) = value.as_object_mut() else {
        return;
    };
    for (name, field) in fields.iter_mut() {
        match (name.as_str(), &*field) {
            ("infrastructureRef" | "controlPlaneRef" | "configRef", _) => {
                let group = text(&field["apiVersion"]).split('/').next();
                *field = json!({ "apiGroup": group, "kind": field["kind"], "name": field["name"] });
            }
            ("kubeletExtraArgs" | "extraArgs", Value::Object(arguments)) => {
                *field = arguments
                    .iter()
                    .map(|(name, value)| json!({ "name": name, "value": value }))
                    .collect();
            }
            _ => convert(field),
        }
    }
    // At v1beta2 kubeadm's networking comes from the Cluster, and an empty section is not allowed.
    fields.remove("networking");
    fields.retain(|name, field| !field.is_null() && (name == "selector" || *field != json!({})));
}

/// Builds a kustomization of the repository, and fills in its variables.
pub async fn example(path: &str, variables: &[(&str, &str)]) -> Result<String> {
    let template = run(command("kubectl", "kustomize").arg(sandbox::repository().join(path))).await?;
    render(&template, |wanted| {
        variables
            .iter()
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.to_string())
    })
}
