//! What the manual shows is true of the programs.

use anyhow::{Result, bail, ensure};
use capkv_lab::kinds::KV_MACHINE;
use capkv_lab::process::{command, feed, run};
use capkv_lab::{manual, sandbox};
use serde_json::{Value, json};

use crate::support::fixtures::*;

capkv_lab::tests![
    every_command_is_understood,
    every_manifest_is_accepted,
    every_link_leads_somewhere
];

async fn every_command_is_understood() -> Result<()> {
    assert!(manual::check_every_command(None).await? > 20);
    for wrong in [
        "kubectl get --wrong",
        "kubectl apply -k config/wrong",
        "capkv wrong",
        "make wrong",
        "wrong",
        "capkv '",
    ] {
        ensure!(
            manual::check_commands(wrong, None).await.is_err(),
            "{wrong} passed"
        );
    }
    Ok(())
}

async fn every_manifest_is_accepted() -> Result<()> {
    let blocks = manual::blocks()?;
    assert!(
        blocks
            .iter()
            .all(|(language, _)| ["sh", "rust", "console", "text", "yaml"].contains(&language.as_str()))
    );
    for (_, text) in blocks.iter().filter(|(language, _)| language == "yaml") {
        let object = match serde_saphyr::from_str::<Value>(text)? {
            whole if whole.get("kind").is_some() => whole,
            config if config["failureDomains"][0].get("kubeconfig").is_some() => {
                let arguments = format!("--cloud-config={}", sandbox::write(&unique("config"), text)?);
                let Err(refusal) = run(&mut command(sandbox::built("capkv-ccm"), &arguments)).await else {
                    bail!("it ran")
                };
                // It gets as far as looking for credentials, with no warning of an unknown key.
                assert!(
                    refusal.to_string().contains("names no kubeconfig")
                        && !refusal.to_string().contains("WARN"),
                    "{refusal}"
                );
                continue;
            }
            spec => {
                json!({ "apiVersion": KV_MACHINE.api_version, "kind": KV_MACHINE.name, "metadata": { "name": "a" }, "spec": spec })
            }
        };
        feed(
            &mut management()
                .await?
                .kubectl("create --validate=strict --dry-run=server -f -"),
            &object.to_string(),
        )
        .await?;
    }
    Ok(())
}

async fn every_link_leads_somewhere() -> Result<()> {
    let anchor_of = |heading: &str| {
        let words = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    let pages = manual::pages()?;
    for (path, page) in &pages {
        for link in page
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|target| !target.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = std::fs::read_to_string(if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            });
            let has_it = |text: String| {
                anchor.is_empty()
                    || text
                        .lines()
                        .any(|line| line.starts_with('#') && anchor_of(line) == anchor)
            };
            assert!(target.is_ok_and(has_it), "{}: {link}", path.display());
        }
        let (readme, name) = (
            &pages[pages.len() - 1].1,
            path.strip_prefix(sandbox::repository())?.display().to_string(),
        );
        assert!(
            name == "README.md" || readme.contains(&name),
            "the README does not list {name}"
        );
    }
    Ok(())
}
