//! The example for OpenShift on AWS, under imitations of OpenShift's admission rules.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::launcher;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::feed;
use capkv_lab::stand_in::cluster_api;
use capkv_lab::stand_in::kubevirt::steer::{self, Migration};
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::{load_balancer, mirror_of, node_port, readiness, until_endpoints};

capkv_lab::tests![the_example_runs_on_metal_behind_hostnames];

/// The rule on finalizers is Kubernetes' own, and on in every API server of the lab.
async fn restrict_endpoints(plane: &Plane, namespace: &str) -> Result<()> {
    let policy = format!(
        r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{name: {namespace}}}
spec:
  matchConstraints:
    namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}
    resourceRules: [{{apiGroups: [discovery.k8s.io], apiVersions: [v1], resources: [endpointslices], operations: [CREATE, UPDATE]}}]
  validations:
  - message: restricted
    expression: >-
      request.userInfo.username != 'plain' && authorizer.group('discovery.k8s.io').resource('endpointslices')
      .subresource('restricted').namespace(request.namespace).check('create').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{name: {namespace}}}
spec: {{policyName: {namespace}, validationActions: [Deny]}}
"#
    );
    plane.apply(&policy).await?;
    let slice = json!({ "apiVersion": SLICE.api_version, "kind": SLICE.name, "metadata": { "name": "a" }, "addressType": "IPv4" });
    let as_plain_user =
        format!("create -n {namespace} --as=plain --as-group=system:masters --dry-run=server -f -");
    eventually(|| async {
        let outcome = feed(&mut plane.kubectl(&as_plain_user), &slice.to_string()).await;
        ensure!(
            outcome.is_err_and(|error| error.to_string().contains("restricted")),
            "the policy is not in force"
        );
        Ok(())
    })
    .await
}

async fn the_example_runs_on_metal_behind_hostnames() -> Result<()> {
    let (plane, api, tenant) = (
        management().await?,
        namespace().await?,
        Plane::start(&unique("tenant")).await?,
    );
    restrict_endpoints(plane, &api.namespace).await?;
    let taints = json!([{ "key": "dedicated", "value": "metal", "effect": "NoSchedule" }]);
    let add_metal = || {
        add_host(
            plane,
            json!({ "node-role.kubernetes.io/metal": "" }),
            taints.clone(),
        )
    };
    let metal = [add_metal().await?, add_metal().await?];
    let _cluster_api = cluster_api::start(&api, shared_tenant().await?);
    let kubeconfig = tenant.kubeconfig_text(ADMIN_TOKEN, "default", None);
    for (cluster, access_mode) in [("shared", "ReadWriteMany"), ("single", "ReadWriteOnce")] {
        api.create_secret(&format!("{cluster}-kubeconfig"), "value", &kubeconfig)
            .await?;
        let variables = [("CLUSTER_NAME", cluster), ("STORAGE_ACCESS_MODE", access_mode)];
        apply_example(plane, &api, "examples/openshift-aws", &variables).await?;
        let worker = format!("{cluster}-md-0-0");
        tenant
            .api
            .create(NODE, &worker, json!({ "status": readiness("True") }))
            .await?;
        api.until_condition(KV_MACHINE, &worker, "NodeProviderIDSet", "ProviderIDSet")
            .await?;
        let vmi = api.get(VMI, &worker).await?;
        assert!(metal.iter().any(|host| vmi["status"]["nodeName"] == *host));
        assert!(
            text(&api.get(CLUSTER, cluster).await?["spec"]["controlPlaneEndpoint"]["host"])
                .ends_with(".elb.test")
        );

        if access_mode == "ReadWriteOnce" {
            launcher::drain(plane, &vmi).await?;
            until_restarted(&api, &vmi).await?;
            assert_eq!(
                api.list(MIGRATION, "").await?.len(),
                1,
                "only the other VM migrates"
            );
            continue;
        }
        let services = tenant.api.within("default");
        let web = services.create(SERVICE, "web", load_balancer(json!({}))).await?;
        let has_hostname = |service: &Value| {
            text(&service["status"]["loadBalancer"]["ingress"][0]["hostname"]).ends_with(".elb.test")
        };
        assert_eq!(ingress(&services.until(SERVICE, "web", has_hostname).await?), "");
        let address = text(&vmi["status"]["interfaces"][0]["ipAddress"]);
        until_endpoints(&api, &mirror_of(&web), &[address], node_port(&web)).await?;
        steer::migrations(&api, &worker, Migration::Hold).await?;
        launcher::drain(plane, &vmi).await?;
        api.until_condition(KV_MACHINE, &worker, "HostEvacuated", "Migrating")
            .await?;
    }
    for cluster in ["shared", "single"] {
        api.delete(CLUSTER, cluster).await?;
    }
    api.until_none(&[CLUSTER, VM, SERVICE, DEPLOYMENT], "").await
}
