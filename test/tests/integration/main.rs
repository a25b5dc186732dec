//! The real binaries against real API servers, under the roles that we ship.

#[macro_use]
mod support;

mod ccm;
mod cli;
mod csi;
mod lab;
mod manual;
mod provider;
mod runtime;

fn main() {
    let groups = [
        provider::tests(),
        ccm::tests(),
        csi::tests(),
        runtime::tests(),
        cli::tests(),
        manual::tests(),
        lab::tests(),
    ];
    capkv_lab::suite::run(None, groups)
}
