//! The product on the real KubeVirt. Needs root and `KUBEVIRT_BIN`.

mod causes;
mod contract;
mod fixtures;
mod guest_storage;
mod guests;
mod lifecycle;
mod members;
mod production;
mod resize;
mod storage;

use anyhow::Result;
use capkv_lab::kubevirt::Lab;
use capkv_lab::suite;
use tokio::sync::OnceCell;

fn main() {
    suite::run(
        Some(1),
        [
            contract::tests(),
            lifecycle::tests(),
            members::tests(),
            storage::tests(),
            guests::tests(),
            guest_storage::tests(),
            production::tests(),
            causes::tests(),
            // Last, since it leaves alpha features of Cluster API on.
            resize::tests(),
        ],
    )
}

/// All tests share one lab. If it does not start, each fails with the cause.
async fn lab() -> Result<&'static Lab> {
    static SHARED: OnceCell<Result<Lab>> = OnceCell::const_new();
    SHARED
        .get_or_init(Lab::start)
        .await
        .as_ref()
        .map_err(|error| anyhow::anyhow!("{error:#}"))
}
