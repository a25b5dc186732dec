//! Plays the sidecars for one claim after another, and checks each answer of the driver as it comes.

use std::error::Error;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use tonic::{Code, Status};

use super::VMS;
use super::guarantees::{holds, is_ready_in};
use crate::api::{Api, uid};
use crate::csi::{Csi, EXT4, MIB, SMALL, Volume};
use crate::kinds::{DATA_VOLUME, VM, VMI};
use crate::sandbox;
use crate::wait::{eventually, within};

/// For one change, while the faults go on.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Claim {
    /// What the driver has said to exist, and to be attached.
    pub volume: Option<Volume>,
    pub vm: Option<&'static str>,
    index: usize,
    names_used: usize,
    csi: Csi,
    api: Api,
}

impl Claim {
    pub fn new(index: usize, csi: &Csi, api: &Api) -> Self {
        Self {
            volume: None,
            vm: None,
            index,
            names_used: 0,
            csi: csi.impatient(),
            api: api.clone(),
        }
    }

    pub async fn change(&mut self, random: &mut Rng) -> Result<()> {
        let Some(volume) = &self.volume.clone() else {
            let name = self.next_name("pvc");
            self.volume = until_final(|| self.csi.create(&name, SMALL)).await?;
            return Ok(());
        };
        let (csi, mut vms) = (self.csi.clone(), VMS);
        random.shuffle(&mut vms);
        let [chosen, rival, _] = vms;
        let action = random.u8(..10);
        sandbox::log(format!(
            "change {action} to {}, on {:?} or {chosen}",
            volume.id, self.vm
        ));
        match (action, self.vm) {
            (0, _) => {
                let bytes = until_done(|| csi.expand(volume, volume.bytes + MIB)).await?;
                self.volume = Some(Volume {
                    bytes,
                    ..volume.clone()
                });
            }
            (1, _) => {
                let name = self.next_name("snapshot");
                if let Some((id, _)) = until_final(|| csi.snapshot(&name, volume, "")).await? {
                    until_done(|| csi.delete_snapshot(&id)).await?;
                }
            }
            (_, Some(vm)) => {
                self.detach(volume, vm).await?;
                self.vm = None;
            }
            (2..5, None) => {
                let found = eventually(|| self.api.find(DATA_VOLUME, &volume.id)).await?;
                ensure!(
                    found.is_some_and(|found| uid(&found) == volume.context["serial"]),
                    "{} was lost",
                    volume.id
                );
                until_done(|| csi.delete(volume)).await?;
                self.volume = None;
            }
            (5..7, None) => {
                // A second Node asks at the same time, and its Pod is deleted after one try.
                let withdrawn = async {
                    let _ = csi.attach(volume, rival, EXT4).await;
                    self.detach(volume, rival).await
                };
                tokio::try_join!(withdrawn, self.attach(volume, chosen))?;
                self.vm = Some(chosen);
            }
            (_, None) => {
                self.attach(volume, chosen).await?;
                self.vm = Some(chosen);
            }
        }
        Ok(())
    }

    fn next_name(&mut self, prefix: &str) -> String {
        self.names_used += 1;
        format!("{prefix}-{}-{}", self.index, self.names_used)
    }

    async fn attach(&self, volume: &Volume, vm: &str) -> Result<()> {
        until_done(|| self.csi.attach(volume, vm, EXT4)).await?;
        let instance = eventually(|| self.api.get(VMI, vm)).await?;
        ensure!(
            is_ready_in(&instance, &volume.id),
            "{} was reported attached to {vm} too soon",
            volume.id
        );
        Ok(())
    }

    async fn detach(&self, volume: &Volume, vm: &str) -> Result<()> {
        until_done(|| self.csi.detach(volume, vm)).await?;
        for kind in [VM, VMI] {
            let object = eventually(|| self.api.get(kind, vm)).await?;
            ensure!(
                !holds(&object).contains(&*volume.id),
                "{} was reported detached from {vm} too soon",
                volume.id
            );
        }
        Ok(())
    }
}

async fn until_done<T, F: Future<Output = Result<T, Status>>>(call: impl Fn() -> F) -> Result<T> {
    within(PATIENCE, || async { Ok(call().await?) }).await
}

/// After a final refusal a sidecar takes it that nothing was made. If the user then gives up, it calls no more.
async fn until_final<T, F: Future<Output = Result<T, Status>>>(call: impl Fn() -> F) -> Result<Option<T>> {
    let passing = [
        Code::Cancelled,
        Code::DeadlineExceeded,
        Code::Unavailable,
        Code::Aborted,
    ];
    until_done(|| async {
        match call().await {
            // With a source, it is the connection's error and not the driver's answer.
            Err(status) if passing.contains(&status.code()) || status.source().is_some() => Err(status),
            outcome => Ok(outcome
                .inspect_err(|status| sandbox::log(format!("given up: {status}")))
                .ok()),
        }
    })
    .await
}
