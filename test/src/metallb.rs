//! The real MetalLB, from its own manifest.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::kinds::Kind;
use crate::plane::Plane;
use crate::process::run;
use crate::wait::eventually;
use crate::{network, sandbox};

const POOL: Kind = Kind {
    api_version: "metallb.io/v1beta1",
    name: "IPAddressPool",
};
const ADVERTISEMENT: Kind = Kind {
    api_version: "metallb.io/v1beta1",
    name: "L2Advertisement",
};

/// A file of `METALLB_BIN`, or of what `hack/full-lab.sh` builds in its place.
pub fn file(name: &str) -> PathBuf {
    sandbox::folder("METALLB_BIN", ".tools/metallb").join(name)
}

/// Installs it with a pool of addresses, which its speakers announce by ARP where there are hosts to run them.
pub async fn install(plane: &Plane) -> Result<()> {
    run(plane.kubectl("create -f").arg(file("metallb-native.yaml"))).await?;
    let api = plane.api.within("metallb-system");
    let pool = json!({ "spec": { "addresses": [network::next_load_balancer_range()] } });
    // Its webhook refuses these until the controller is up.
    eventually(|| api.ensure(POOL, "lab", pool.clone())).await?;
    eventually(|| api.ensure(ADVERTISEMENT, "lab", json!({})))
        .await
        .map(drop)
}
