//! What the manual shows and says, with its examples.

mod gitops;
mod imports;
mod openshift;
mod pages;
mod rights;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        gitops::tests(),
        imports::tests(),
        openshift::tests(),
        pages::tests(),
        rights::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
