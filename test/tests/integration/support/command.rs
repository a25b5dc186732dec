//! Running the operator's command, and reading what it prints.

use anyhow::{Context, Result};
use capkv_lab::api::{Api, items};
use capkv_lab::plane::Plane;
use capkv_lab::process::command;
use capkv_lab::sandbox;
use serde_json::Value;
use tokio::process::Command;

use crate::support::layout::{Layout, planes_apart};

/// A busy machine must not make a cluster look dead.
pub const PATIENT: &str = "--request-timeout=15s";

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub async fn of(command: &mut Command) -> Result<Self> {
        let output = command.output().await?;
        let (out, err) = (
            String::from_utf8(output.stdout)?,
            String::from_utf8(output.stderr)?,
        );
        Ok(Self {
            code: output.status.code(),
            out,
            err,
        })
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.out).with_context(|| format!("{self:?}"))
    }

    #[track_caller]
    pub fn assert(&self, code: i32, words: &str) {
        let says = self.out.contains(words) || self.err.contains(words);
        assert!(
            self.code == Some(code) && says,
            "expected {code} and {words:?}: {self:#?}"
        );
    }
}

/// With none of the user's own kubeconfigs or colour settings.
pub fn bare(arguments: &str) -> Command {
    let mut capkv = command(sandbox::built("capkv"), arguments);
    capkv.env_clear().env("HOME", sandbox::STATE);
    capkv
}

/// As the administrator of `plane`, in the namespace of `api`.
pub fn capkv(plane: &Plane, api: &Api, arguments: &str) -> Command {
    bare(&format!(
        "--kubeconfig={} -n {} {arguments}",
        plane.kubeconfig, api.namespace
    ))
}

pub async fn run(plane: &Plane, api: &Api, arguments: &str) -> Result<Ran> {
    Ran::of(capkv(plane, api, arguments).arg(PATIENT)).await
}

pub async fn management_of(layout: &Layout) -> Result<&'static Plane> {
    Ok(if layout.secret.is_null() {
        layout.infra_plane
    } else {
        planes_apart().await?.0
    })
}

/// Follows the first child of each of these kinds down a status tree. Null if there is none.
pub fn descend<'a>(report: &'a Value, kinds: &[&str]) -> &'a Value {
    kinds.iter().fold(&report["cluster"], |line, kind| {
        items(&line["children"])
            .iter()
            .find(|child| child["kind"] == *kind)
            .unwrap_or(&Value::Null)
    })
}

#[track_caller]
pub fn assert_finds(report: &Value, check: &str, outcome: &str, words: &[&str]) {
    let found: Vec<_> = items(&report["findings"])
        .iter()
        .filter(|finding| finding["check"] == check)
        .collect();
    let fits = |finding: &&Value| {
        finding["outcome"] == outcome && words.iter().all(|word| finding.to_string().contains(word))
    };
    assert!(
        found.iter().any(fits),
        "expected {check} to be {outcome} with {words:?}: {found:#?}"
    );
}
