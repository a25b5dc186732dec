//! What the manual shows and says, with its examples.

mod gitops;
mod imports;
mod openshift;
mod pages;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        gitops::tests(),
        imports::tests(),
        openshift::tests(),
        pages::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
