//! The contract tests, against the stand-in for KubeVirt.

use anyhow::Result;
use capkv_lab::api::{Api, name};
use capkv_lab::contract::{self, Command, Ending, Subject};
use capkv_lab::management;
use capkv_lab::plane::Plane;
use capkv_lab::stand_in::kubevirt::{self, steer};
use capkv_lab::suite::Test;
use serde_json::Value;

use crate::support::fixtures::unattended;

pub fn tests() -> Vec<Test> {
    contract::tests::<StandIn>()
}

struct StandIn;

impl Subject for StandIn {
    const HOST: &str = management::HOST;

    async fn plane() -> Result<&'static Plane> {
        let plane = unattended().await?;
        kubevirt::until_serving(&plane.api).await.map(|()| plane)
    }

    /// It runs no guest here, so a ready VMI is all there is to wait for.
    async fn until_booted(_: &Api, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn end_guest(api: &Api, vmi: &Value, ending: Ending) -> Result<()> {
        steer::end_guest(api, name(vmi), ending).await
    }

    async fn virtctl(api: &Api, vm: &str, command: Command) -> Result<()> {
        steer::virtctl(api, vm, command).await
    }
}
