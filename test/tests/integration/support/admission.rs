//! An API server that accepts a write and undoes a part of it, as a tenant's own admission rules may.

use anyhow::{Result, ensure};
use capkv_lab::kinds::{Kind, NODE};
use capkv_lab::network::SERVICE_RANGE;
use capkv_lab::plane::Plane;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::fixtures::unique;

const WITH_POLICIES: &str =
    "--feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true";

/// Removes the field at `path`, such as `/spec/providerID`, from each update of a core kind. `sample` and `value` are
/// a valid object and a valid value of the field, with which it waits until the rule is in force.
pub async fn plane_that_drops(kind: Kind, sample: Value, path: &str, value: Value) -> Result<Plane> {
    let plane = Plane::start_with(&unique("tenant"), SERVICE_RANGE, WITH_POLICIES).await?;
    let resource = format!("{}s", kind.name.to_lowercase());
    let field = path.replace('/', ".");
    let policy = format!(
        r#"
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {{name: drop}}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules: [{{apiGroups: [""], apiVersions: [v1], resources: [{resource}], operations: [UPDATE]}}]
  matchConditions: [{{name: stated, expression: has(object{field})}}]
  mutations:
  - patchType: JSONPatch
    jsonPatch: {{expression: '[JSONPatch{{op: "remove", path: "{path}"}}]'}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {{name: drop}}
spec: {{policyName: drop}}
"#
    );
    plane.apply(&policy).await?;

    let api = plane
        .api
        .within(if kind.name == NODE.name { "" } else { "default" });
    let patch = path
        .rsplit('/')
        .filter(|key| !key.is_empty())
        .fold(value, |inner, key| json!({ key: inner }));
    eventually(|| async {
        let name = unique("probe");
        api.create(kind, &name, sample.clone()).await?;
        let patched = api.patch(kind, &name, patch.clone()).await?;
        ensure!(patched.pointer(path).is_none(), "the policy is not in force");
        Ok(())
    })
    .await?;
    Ok(plane)
}
