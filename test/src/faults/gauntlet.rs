//! Kills each program after every write in the life of one machine and one Service.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::inject::{Fault, WRITES};
use super::proxy::Effect;
use super::replicas::Program;
use super::{Runner, convergence};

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

impl Runner<'_> {
    pub(super) async fn run_gauntlet(&self) -> Result<()> {
        let last_writes = RefCell::new(Vec::new());
        let kill = async |program| {
            loop {
                if let Some(call) = self.stage.proxy.trap(program, WRITES, Effect::KillAuthor, PATIENCE).await
                {
                    self.count(Fault::KillBetweenWrites, &call.to_string());
                    last_writes.borrow_mut().push(call.to_string());
                }
            }
        };
        let life = async {
            self.workload.add_machine_and_service().await?;
            convergence::wait(self.stage, PATIENCE).await?;
            tokio::try_join!(self.workload.delete_machine("m-1"), self.workload.delete_service("s-1"))?;
            convergence::wait(self.stage, PATIENCE).await
        };
        tokio::select! {
            biased;
            _ = async { tokio::join!(kill(Program::Provider), kill(Program::Ccm)) } => {}
            outcome = life => outcome?,
        }
        let last_writes = last_writes.take();
        for (method, path) in STEPS {
            let was_last = last_writes.iter().any(|it| it.starts_with(method) && it.contains(path));
            ensure!(was_last, "no process died after {method} {path}, only after {last_writes:#?}");
        }
        println!("Killed after each of {} writes", last_writes.len());
        Ok(())
    }
}
