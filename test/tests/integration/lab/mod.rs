//! The lab itself: its stand-ins and its demo.

mod contract;
mod demo;
mod steering;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [contract::tests(), demo::tests(), steering::tests()]
        .into_iter()
        .flatten()
        .collect()
}
