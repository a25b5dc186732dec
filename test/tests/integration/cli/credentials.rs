//! `capkv create credentials`, `apply credentials` and `get kubeconfig`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use capkv_lab::api::{decode, encode};
use capkv_lab::kinds::*;
use capkv_lab::plane::{ADMIN_TOKEN, kubectl};
use capkv_lab::{sandbox, tests};
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

tests![
    new_credentials_are_enough_for_a_cluster_and_no_more,
    those_of_clusterkubevirtadm_are_brought_up_to_date,
    who_wants_a_tenants_kubeconfig_is_sent_to_clusterctl
];

async fn new_credentials_are_enough_for_a_cluster_and_no_more() -> Result<()> {
    let layout = Layout::apart().await?;
    let (plane, vms) = (layout.infra_plane, layout.infra.within(&unique("made")));
    run(plane, &vms, "get kubeconfig")
        .await?
        .assert(1, "capkv apply credentials");
    run(plane, &vms, "create credentials")
        .await?
        .assert(0, "Created Namespace");
    run(plane, &vms, "create creds")
        .await?
        .assert(1, "already exists");
    let shipped = layout.infra.get(ROLE, "capkv-infra").await?;
    assert_eq!(vms.get(ROLE, "capk-user-role").await?["rules"], shipped["rules"]);

    // The operator's own kubeconfig has its authority in a file beside it.
    let mut own: Value = serde_json::from_str(&plane.kubeconfig_text(ADMIN_TOKEN, &vms.namespace, None))?;
    let (server, authority) = (&mut own["clusters"][0]["cluster"], unique("authority"));
    sandbox::write(&authority, decode(&server["certificate-authority-data"].take())?)?;
    server["certificate-authority"] = json!(authority);
    let own = sandbox::write(&unique("kubeconfig"), own.to_string())?;
    let file = sandbox::write(&unique("kubeconfig"), "older and longer ".repeat(1000))?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
    let arguments = format!("get kubeconfig -n {} --kubeconfig {own} -o {file}", vms.namespace);
    let ran = Ran::of(&mut bare(&arguments)).await?;
    assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (Some(0), "", ""));
    assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o600);
    let text = fs::read_to_string(&file)?;
    assert_eq!(run(plane, &vms, "get kubeconfig").await?.out, text);
    let made: Value = serde_saphyr::from_str(&text)?;
    assert_eq!(made["current-context"], vms.namespace);
    assert_eq!(made["users"][0]["name"], format!("{}-token-user", vms.namespace));
    assert!(!text.contains(ADMIN_TOKEN));

    layout
        .api
        .patch(
            SECRET,
            "infra",
            json!({ "data": { "kubeconfig": encode(&text) } }),
        )
        .await?;
    layout.ready_cluster(json!({})).await?;
    ready_machine(&layout.api, "m").await?;
    vms.get(VM, "m").await?;
    Ran::of(&mut kubectl(&file, "get services -n default"))
        .await?
        .assert(1, "forbidden");
    Ok(())
}

async fn those_of_clusterkubevirtadm_are_brought_up_to_date() -> Result<()> {
    let layout = Layout::apart().await?;
    let (plane, vms, management) = (layout.infra_plane, &layout.infra, management_of(&layout).await?);
    let rules = json!([
        { "apiGroups": ["kubevirt.io"], "resources": ["virtualmachines", "virtualmachineinstances"], "verbs": ["*"] },
        { "apiGroups": [""], "resources": ["secrets", "services"], "verbs": ["*"] },
    ]);
    let binding = |role| {
        let subject =
            json!({ "kind": "ServiceAccount", "name": "capk-service-account", "namespace": vms.namespace });
        json!({ "roleRef": { "kind": "Role", "name": role }, "subjects": [subject] })
    };
    vms.create(SERVICE_ACCOUNT, "capk-service-account", json!({}))
        .await?;
    vms.create(ROLE, "capk-user-role", json!({ "rules": rules }))
        .await?;
    vms.create(ROLE_BINDING, "capk-user-role-binding", binding("capk-user-role"))
        .await?;

    layout
        .api
        .create_secret("old", "kubeconfig", run(plane, vms, "get kubeconfig").await?.out)
        .await?;
    assert_eq!(vms.get(ROLE, "capk-user-role").await?["rules"], rules);
    let doctor = async || {
        run(management, &layout.api, "doctor --infra-secret old -o json")
            .await?
            .json()
    };
    assert_finds(
        &doctor().await?,
        "credentials",
        "Warning",
        &["endpointslices", "capkv apply credentials"],
    );

    run(plane, vms, "apply cred").await?.assert(0, "Updated Role");
    assert_eq!(
        vms.get(ROLE, "capk-user-role").await?["rules"],
        vms.get(ROLE, "capkv-infra").await?["rules"]
    );
    let again = run(plane, vms, "apply credentials").await?;
    assert_eq!((again.code, again.err.lines().count()), (Some(0), 1), "{again:?}");
    assert_finds(&doctor().await?, "credentials", "Passed", &[]);

    vms.delete(ROLE_BINDING, "capk-user-role-binding").await?;
    vms.create(ROLE_BINDING, "capk-user-role-binding", binding("another"))
        .await?;
    run(plane, vms, "apply credentials")
        .await?
        .assert(1, "binds another role");
    assert_finds(
        &doctor().await?,
        "credentials",
        "Failed",
        &["create, delete, patch virtualmachines"],
    );
    Ok(())
}

async fn who_wants_a_tenants_kubeconfig_is_sent_to_clusterctl() -> Result<()> {
    let (plane, api) = (management().await?, namespace().await?);
    cluster(&api, json!({})).await?;
    let advice = format!("`clusterctl get kubeconfig c -n {}`", api.namespace);
    for (arguments, code) in [("get kubeconfig", 1), ("get kubeconfig c", 2)] {
        let ran = run(plane, &api, arguments).await?;
        ran.assert(code, &advice);
        assert!(
            ran.out.is_empty() && !ran.err.contains("apply credentials"),
            "{ran:?}"
        );
    }
    Ran::of(&mut bare("get kubeconfig"))
        .await?
        .assert(2, "`clusterctl get kubeconfig CLUSTER`");
    assert!(api.find(SECRET, "capk-service-account-token").await?.is_none());
    Ok(())
}
