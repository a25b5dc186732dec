//! The CSI driver's controller. The tests are its sidecars. Its node part needs root, and is in the end-to-end tests.

mod attachments;
mod tenant;
mod volumes;

use anyhow::Result;
use capkv_lab::csi::Stage;
use capkv_lab::suite::Test;
use tokio::sync::OnceCell;

pub fn tests() -> Vec<Test> {
    [attachments::tests(), tenant::tests(), volumes::tests()]
        .into_iter()
        .flatten()
        .collect()
}

async fn stage() -> Result<&'static Stage> {
    static SHARED: OnceCell<Stage> = OnceCell::const_new();
    SHARED.get_or_try_init(Stage::start).await
}
