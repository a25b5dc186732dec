//! How the command's messages read.

use anyhow::Result;
use capkv_lab::kinds::*;
use capkv_lab::tests;
use serde_json::json;

use crate::support::command::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

tests![advice_is_wrapped_and_names_no_go_program];

const COLUMNS: usize = 72;

fn words(text: &str) -> Vec<&str> {
    text.split([' ', '\n', '│'])
        .filter(|word| !word.is_empty())
        .collect()
}

async fn advice_is_wrapped_and_names_no_go_program() -> Result<()> {
    let layout = Layout::apart().await?;
    let (plane, api) = (management_of(&layout).await?, &layout.api);
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    machine(api, "misspelt", with_vm(json!({ "runStrategy": "Sometimes" }))).await?;
    api.until_reason(KV_MACHINE, "misspelt", "VMCreateFailed").await?;
    // The advice on a missing right differs where the Go provider is installed.
    layout.infra.create(SERVICE_ACCOUNT, "idle", json!({})).await?;
    let idle = layout
        .infra_plane
        .kubeconfig_of(&layout.infra.namespace, "idle")
        .await?;
    api.create_secret("idle", "kubeconfig", idle).await?;

    let mut shown = String::new();
    for (arguments, sample) in [
        ("status c", "Sometimes"),
        ("doctor --infra-secret idle", "capkv apply credentials"),
    ] {
        let whole = run(plane, api, arguments).await?.out;
        let mut narrow = capkv(plane, api, arguments);
        let wrapped = Ran::of(narrow.arg(PATIENT).env("COLUMNS", COLUMNS.to_string()))
            .await?
            .out;
        // An object's own line, a quoted command and a long word are never broken.
        let is_too_long = |line: &&str| {
            let indent = line
                .chars()
                .take_while(|letter| [' ', '│'].contains(letter))
                .count();
            let may_break = line.split('`').step_by(2).any(|outside| words(outside).len() > 1);
            line.chars().count() > COLUMNS && indent > 0 && !line.contains('─') && may_break
        };
        assert!(
            whole.contains(sample) && whole.lines().any(|line| is_too_long(&line)),
            "{whole}"
        );
        assert_eq!(wrapped.lines().find(is_too_long), None, "{wrapped}");
        // The doctor's first finding lists other tests' namespaces, which come and go.
        let [wrapped_rest, whole_rest] = [&wrapped, &whole]
            .map(|text| words(text.split_once("cluster-api").map_or(text, |(_, rest)| rest)));
        assert_eq!(wrapped_rest, whole_rest);
        shown += &whole;
    }
    for command in [
        "",
        "status",
        "doctor",
        "version",
        "create credentials",
        "apply credentials",
        "get kubeconfig",
    ] {
        let help = Ran::of(&mut bare(&format!("{command} --help"))).await?;
        help.assert(0, "Usage");
        shown += &help.out;
    }
    let mut all = shown.split(|letter: char| !letter.is_alphanumeric());
    assert!(
        !all.any(|word| ["Go", "clusterkubevirtadm"].contains(&word)),
        "{shown}"
    );
    Ok(())
}
