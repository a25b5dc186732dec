//! The `capkv` command.

mod arguments;
mod credentials;
mod doctor;
mod status;
mod storage;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        arguments::tests(),
        credentials::tests(),
        doctor::tests(),
        status::tests(),
        storage::tests(),
        status::in_both_layouts(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
