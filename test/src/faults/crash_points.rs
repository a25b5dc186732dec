//! Kills each program after every write in the life of one machine and one Service.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::convergence;
use super::stage::Stage;
use super::workload::Workload;
use crate::wait::eventually;

/// Each write costs a lease's duration.
const PATIENCE: Duration = Duration::from_secs(120);
/// By method and a part of the path. A life that lacks one has skipped a step.
const STEPS: [(&str, &str); 14] = [
    ("PATCH", "/kubevirtmachines/m-1 "),
    ("POST", "/secrets "),
    ("POST", "/virtualmachines "),
    ("PATCH", "/kubevirtmachines/m-1/status "),
    ("PATCH", "/nodes/m-1/status "),
    ("PATCH", "/services/s-1 "),
    ("POST", "/services "),
    ("POST", "/endpointslices "),
    ("PATCH", "/services/s-1/status "),
    ("PATCH", "/endpointslices/"),
    ("DELETE", "/services/"),
    ("DELETE", "/virtualmachines/m-1 "),
    ("DELETE", "/secrets/m-1-userdata "),
    ("DELETE", "/nodes/m-1 "),
];

pub async fn run(stage: &Stage, workload: &Workload<'_>) -> Result<()> {
    *stage.proxy.last_writes.lock() = Some(Vec::new());
    workload.add_machine_and_service().await?;
    convergence::wait(stage, PATIENCE).await?;
    tokio::try_join!(workload.delete_machine("m-1"), workload.delete_service("s-1"))?;
    convergence::wait(stage, PATIENCE).await?;
    eventually(async || {
        let last_writes = stage.proxy.last_writes.lock().clone().unwrap_or_default();
        for (method, path) in STEPS {
            let was_last = last_writes
                .iter()
                .any(|write| write.starts_with(method) && write.contains(path));
            ensure!(
                was_last,
                "no process died after {method} {path}, only after {last_writes:#?}"
            );
        }
        Ok(())
    })
    .await?;
    println!(
        "Killed after each of {} writes",
        stage.proxy.last_writes.lock().take().map_or(0, |all| all.len())
    );
    Ok(())
}
