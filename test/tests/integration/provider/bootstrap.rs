//! User data, network data and the ssh check.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::network::Host;
use capkv_lab::process::{command, run};
use capkv_lab::sandbox::STATE;
use capkv_lab::stand_in::cluster_api::is_provisioned;
use capkv_lab::stand_in::ssh_guest::SshGuest;
use capkv_lab::wait::until;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_guest_that_did_not_boot_from_the_user_data_is_not_believed,
    a_silent_guest_meets_a_deadline,
    a_login_that_hangs_holds_no_worker,
    a_guest_that_is_slow_to_log_in_passes,
    a_users_key_is_used_and_a_bad_one_named,
    user_data_that_takes_no_account_is_named_or_passed_on,
    a_misshapen_machine_is_explained_and_can_be_deleted,
];
in_both_layouts![
    no_cloud_carries_a_copy_of_the_network_data,
    user_data_follows_its_source_and_outlives_it,
    the_ssh_check_waits_for_the_sentinel_and_is_remembered,
];

const CHECK: &str = "BootstrapExecSucceeded";

fn with_ssh() -> Value {
    json!({ "spec": { "virtualMachineBootstrapCheck": null } })
}

async fn until_user_data(infra: &Api, holds: impl Fn(&str) -> bool) -> Result<()> {
    let text_of = |secret: &Value| String::from_utf8(decode(&secret["data"]["userdata"]).unwrap()).unwrap();
    infra
        .until(SECRET, "m-userdata", |secret| holds(&text_of(secret)))
        .await
        .map(drop)
}

async fn until_waiting(api: &Api, words: &str) -> Result<()> {
    let machine = api
        .until(KV_MACHINE, "m", |machine| {
            text(&condition(machine, "Ready")["message"]).contains(words)
        })
        .await?;
    assert!(!is_provisioned(&machine) && machine["spec"]["providerID"].is_null());
    Ok(())
}

async fn no_cloud_carries_a_copy_of_the_network_data(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let cloud_init = json!({ "type": "NoCloud", "networkDataSecretRef": { "name": "net" } });
    machine(api, "m", json!({ "spec": { "cloudInit": cloud_init } })).await?;
    api.until_reason(KV_MACHINE, "m", "WaitingForNetworkData").await?;
    api.create_secret("net", "other", "x").await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "InvalidNetworkData").await?,
        "key networkdata",
    );
    assert_eq!(infra.find(VM, "m").await?, None);
    api.patch(
        SECRET,
        "net",
        json!({ "stringData": { "networkdata": "version: 2" } }),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;

    let source =
        json!({ "secretRef": { "name": "m-userdata" }, "networkDataSecretRef": { "name": "m-networkdata" } });
    let volumes = infra.get(VMI, "m").await?["spec"]["volumes"].take();
    assert_eq!(
        volumes,
        json!([{ "name": "cloudinitvolume", "cloudInitNoCloud": source }])
    );
    assert_eq!(
        decode(&infra.get(SECRET, "m-networkdata").await?["data"]["networkdata"])?,
        b"version: 2"
    );
    assert_eq!(api.find(SECRET, "c-ssh-keys").await?, None);
    api.delete(KV_MACHINE, "m").await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.find(SECRET, "m-networkdata").await?, None);
    api.get(SECRET, "net").await.map(drop)
}

async fn user_data_follows_its_source_and_outlives_it(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    let vmi = infra.get(VMI, "m").await?;
    api.patch(SECRET, "m", json!({ "stringData": { "value": "renewed" } }))
        .await?;
    until_user_data(infra, |data| data == "renewed").await?;
    assert_eq!(uid(&infra.get(VMI, "m").await?), uid(&vmi));

    infra.delete(SECRET, "m-userdata").await?;
    infra.delete(VMI, "m").await?;
    until_restarted(infra, &vmi).await?;
    api.delete(SECRET, "m").await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert!(is_ready(&poke(api, "m").await?));
    until_user_data(infra, |data| data == "renewed").await
}

async fn the_ssh_check_waits_for_the_sentinel_and_is_remembered(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    api.create_secret("m", "value", format!("## template: jinja\n{USER_DATA}"))
        .await?;
    machine_with(api, "m", json!({ "dataSecretName": "m" }), with_ssh()).await?;
    until_user_data(infra, |data| {
        data.starts_with("## template: jinja\n#cloud-config\n") && data.contains("\n- default\n")
    })
    .await?;
    let guest = SshGuest::boot(infra, "m").await?;
    until_waiting(api, "bootstrap-success.complete").await?;
    guest.finish_bootstrap()?;
    api.until_condition(KV_MACHINE, "m", CHECK, CHECK).await?;
    let done = api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert_eq!(
        api.get(SECRET, "c-ssh-keys").await?["metadata"]["ownerReferences"][0]["kind"],
        KV_CLUSTER.name
    );

    // A move drops the status, and a reboot the sentinel.
    drop(guest);
    api.patch(KV_MACHINE, "m/status", json!({ "status": null }))
        .await?;
    api.until_condition(KV_MACHINE, "m", CHECK, CHECK).await?;
    assert!(is_provisioned(&done) && is_ready(&api.get(KV_MACHINE, "m").await?));
    Ok(())
}

async fn a_guest_that_did_not_boot_from_the_user_data_is_not_believed() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", with_ssh()).await?;
    let guest = SshGuest::boot_with(&api, "m", |data| data.replace("\"gecos\"", "\"unread\"")).await?;
    guest.finish_bootstrap()?;
    until_waiting(&api, "did not boot from this machine's user data").await
}

async fn a_silent_guest_meets_a_deadline() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let _provider = provider(plane, &format!("--namespace={} --concurrency=1", api.namespace)).await?;
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", with_ssh()).await?;
    let address = api.until(VMI, "m", is_ready).await?["status"]["interfaces"][0]["ipAddress"].take();
    let host = Host::attach(text(&address).parse()?).await?;
    let mut deaf = host.command(
        "nft",
        "add table ip lab ; add chain ip lab deaf { type filter hook input priority 0 ; policy drop ; }",
    );
    run(&mut deaf).await?;
    until_waiting(&api, "no answer within").await?;
    ready_machine(&api, "other").await.map(drop)
}

/// Changes user data so that the guest runs this script before it answers.
fn before_each_login(script: &str) -> impl Fn(String) -> String {
    move |user_data| {
        let mut config: Value = serde_saphyr::from_str(&user_data).unwrap();
        let account = config["users"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .find(|user| user["name"] == "capk");
        let key = &mut account.unwrap()["ssh_authorized_keys"][0];
        *key = json!(format!(
            r#"command="{script}; eval $SSH_ORIGINAL_COMMAND" {}"#,
            text(key)
        ));
        config.to_string()
    }
}

async fn a_login_that_hangs_holds_no_worker() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let _provider = provider(plane, &format!("--namespace={} --concurrency=1", api.namespace)).await?;
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", with_ssh()).await?;
    let hang = "until test -e /run/cluster-api/bootstrap-success.complete; do sleep 0.1; done";
    let guest = SshGuest::boot_with(&api, "m", before_each_login(hang)).await?;
    until("a login", || guest.logins() == 1).await?;
    ready_machine(&api, "other").await?;
    guest.finish_bootstrap()?;
    api.until_condition(KV_MACHINE, "m", CHECK, CHECK).await?;
    assert_eq!(
        guest.logins(),
        1,
        "the other machine was served only once the first login had been given up"
    );
    Ok(())
}

async fn a_guest_that_is_slow_to_log_in_passes() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", with_ssh()).await?;
    let guest = SshGuest::boot_with(&api, "m", before_each_login("sleep 11")).await?;
    guest.finish_bootstrap()?;
    api.until_condition(KV_MACHINE, "m", CHECK, CHECK).await.map(drop)
}

async fn a_users_key_is_used_and_a_bad_one_named() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(
        &api,
        json!({ "spec": { "sshKeys": { "dataSecretName": "mine" } } }),
    )
    .await?;
    machine(&api, "m", with_ssh()).await?;
    until_waiting(&api, "mine does not exist").await?;
    api.create_secret("mine", "key", "hush").await?;
    until_waiting(&api, "no unencrypted ECDSA or Ed25519").await?;

    // The first is as the Go provider writes its own.
    for (vm, kind) in [("m", "-t ecdsa -b 384 -m PEM"), ("n", "-t ed25519")] {
        let file = format!("{STATE}/{}", unique("key"));
        run(command("ssh-keygen", &format!("-q {kind} -f {file}")).args(["-N", ""])).await?;
        api.patch(
            SECRET,
            "mine",
            json!({ "data": { "key": encode(std::fs::read(file)?) } }),
        )
        .await?;
        if vm != "m" {
            machine(&api, vm, with_ssh()).await?;
        }
        let guest = SshGuest::boot(&api, vm).await?;
        guest.finish_bootstrap()?;
        api.until_condition(KV_MACHINE, vm, CHECK, CHECK).await?;
        api.until_reason(KV_MACHINE, vm, "Ready").await?;
    }
    assert_eq!(api.find(SECRET, "c-ssh-keys").await?, None);
    Ok(())
}

async fn user_data_that_takes_no_account_is_named_or_passed_on() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    api.create_secret("m", "value", b"#cloud-config\nhush: \xff")
        .await?;
    machine_with(&api, "m", json!({ "dataSecretName": "m" }), with_ssh()).await?;
    until_waiting(&api, "not UTF-8").await?;
    let nearly_full = format!("#cloud-config\nhush: {}", "x".repeat(1024 * 1024 - 100));
    api.patch(SECRET, "m", json!({ "stringData": { "value": nearly_full } }))
        .await?;
    until_waiting(&api, "exceeds 1 MiB").await?;
    assert_eq!(api.find(VM, "m").await?, None);

    let ignition = r#"{"ignition":{"version":"3.3.0"}}"#;
    api.patch(SECRET, "m", json!({ "stringData": { "value": ignition } }))
        .await?;
    assert!(
        !api.until_reason(KV_MACHINE, "m", "Ready")
            .await?
            .to_string()
            .contains("hush")
    );
    api.until_condition(KV_MACHINE, "m", CHECK, "BootstrapCheckSkipped")
        .await?;
    until_user_data(&api, |data| data == ignition).await
}

async fn a_misshapen_machine_is_explained_and_can_be_deleted() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    let rule =
        |rule: Value| json!({ "spec": { "addressRules": [merged(rule, json!({ "type": "InternalIP" }))] } });
    let own_volume = with_vm(
        json!({ "template": { "spec": { "volumes": [{ "name": "a", "cloudInitConfigDrive": {} }] } } }),
    );
    for (name, bootstrap_secret, patch, cause) in [
        (
            "empty",
            "boot",
            with_vm(json!({ "template": null })),
            "template.spec is missing",
        ),
        (&"n".repeat(64), "boot", json!({}), "63 characters"),
        ("long", &"s".repeat(253), json!({}), "253"),
        ("range", "boot", rule(json!({ "cidr": "10/8" })), "not a CIDR"),
        (
            "network",
            "boot",
            rule(json!({ "network": "lan" })),
            "no network \"lan\"",
        ),
        (
            "kind",
            "boot",
            merged(
                own_volume,
                json!({ "spec": { "cloudInit": { "type": "NoCloud" } } }),
            ),
            "contradicts",
        ),
    ] {
        api.ensure(
            SECRET,
            bootstrap_secret,
            json!({ "stringData": { "value": USER_DATA } }),
        )
        .await?;
        machine_with(&api, name, json!({ "dataSecretName": bootstrap_secret }), patch).await?;
        api.until(KV_MACHINE, name, |machine| {
            text(&condition(machine, "Ready")["message"]).contains(cause)
        })
        .await?;
        api.delete(KV_MACHINE, name).await?;
        api.until_gone(KV_MACHINE, name).await?;
    }
    Ok(())
}
