//! Follows the task pages of the manual, by running their commands as they are written.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::clusterctl::{self, RELEASES};
use crate::demo::step;
use crate::plane::Plane;
use crate::process::{command, run};
use crate::sandbox::{self, STATE};
use crate::stand_in::pods::WEB_IMAGE;

/// A user's shell, with a home folder, a kubeconfig and a `clusterctl.yaml` of its own.
pub struct Reader {
    pub home: String,
    environment: BTreeMap<String, String>,
    /// The lab's values for the manual's examples.
    replacements: Vec<(String, String)>,
}

pub fn release() -> String {
    format!(
        "{RELEASES}/infrastructure-kubevirt/v{}",
        env!("CARGO_PKG_VERSION")
    )
}

impl Reader {
    /// An administrator of this cluster.
    pub async fn new(plane: &Plane) -> Result<Self> {
        Self::in_group(plane, None).await
    }

    /// With a group, it has only the rights of that.
    pub async fn in_group(plane: &Plane, group: Option<&str>) -> Result<Self> {
        let home = format!("homes/{}-{}", plane.name, group.unwrap_or("admin"));
        let mut kubeconfig: Value = serde_saphyr::from_str(&std::fs::read_to_string(&plane.kubeconfig)?)?;
        if let Some(group) = group {
            kubeconfig["users"][0]["user"]["as"] = json!("member");
            kubeconfig["users"][0]["user"]["as-groups"] = json!([group]);
        }
        sandbox::write(&format!("{home}/.kube/config"), kubeconfig.to_string())?;
        let repositories = clusterctl::repositories().await?.to_string();
        sandbox::write(
            &format!("{home}/.config/cluster-api/clusterctl.yaml"),
            repositories,
        )?;
        let home = format!("{STATE}/{home}");
        let path = format!(
            "{home}/.local/bin:{}:{}:{}",
            sandbox::built("").display(),
            clusterctl::program("").display(),
            std::env::var("PATH")?
        );
        let mut reader = Self {
            home: home.clone(),
            environment: BTreeMap::new(),
            replacements: Vec::new(),
        };
        reader
            .export("HOME", &home)
            .export("PATH", &path)
            .export("RELEASE", &release());
        reader.replace("--image=nginx", &format!("--image={WEB_IMAGE}"));
        reader.replace("--port=80", "--port=80 --target-port=8080");
        Ok(reader)
    }

    pub fn export(&mut self, variable: &str, value: &str) -> &mut Self {
        self.environment.insert(variable.into(), value.into());
        self
    }

    pub fn replace(&mut self, example: &str, own: &str) -> &mut Self {
        self.replacements.push((example.into(), own.into()));
        self
    }

    /// Runs the commands under a heading of a page in `docs/tasks`, and returns what they print.
    pub async fn follow(&self, page: &str, heading: &str) -> Result<String> {
        let text = std::fs::read_to_string(sandbox::repository().join(format!("docs/tasks/{page}.md")))?;
        let section = text
            .split("\n## ")
            .find(|section| section.lines().next() == Some(heading));
        let blocks = section
            .with_context(|| format!("{page} has no heading {heading}"))?
            .split("```sh\n");
        let mut script: String = blocks
            .skip(1)
            .filter_map(|rest| rest.split("```").next())
            .collect();
        ensure!(!script.is_empty(), "{page} has no commands under {heading}");
        for (example, own) in &self.replacements {
            script = script.replace(example, own);
        }
        step(&format!("{page}.md: {heading} "), async {
            Ok((self.run(&script).await?, String::new()))
        })
        .await
    }

    pub async fn run(&self, script: &str) -> Result<String> {
        let mut bash = command("bash", "-euo pipefail -c");
        // A failure shows only the standard error.
        let script = format!("exec > >(tee /dev/stderr)\n{script}");
        run(bash
            .arg(script)
            .current_dir(&self.home)
            .env_clear()
            .envs(&self.environment))
        .await
    }
}
