//! The `capkv` command.

mod arguments;
mod ccm;
mod credentials;
mod doctor;
mod list;
mod status;
mod storage;
mod teams;
mod wording;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        arguments::tests(),
        ccm::tests(),
        credentials::tests(),
        doctor::tests(),
        list::tests(),
        status::tests(),
        storage::tests(),
        teams::tests(),
        wording::tests(),
        list::in_both_layouts(),
        status::in_both_layouts(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
