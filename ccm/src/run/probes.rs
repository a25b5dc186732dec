//! Serves the health probes and the metrics.

use capkv_runtime::process::Process;
use capkv_runtime::process::diagnostics::{self, Access};
use capkv_runtime::process::server::{self, Tls};

use crate::flags::Flags;

pub fn serve(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    if flags.secure_port == 0 {
        return Ok(());
    }
    let tls = match (&flags.tls_cert_file, &flags.tls_private_key_file) {
        (Some(certificate), Some(key)) => Tls::from_files(certificate, key, flags.tls_min_version)?,
        _ => Tls::self_signed(flags.tls_min_version)?,
    };
    let reviewer = flags
        .authentication_kubeconfig
        .clone()
        .or(flags.kubeconfig.clone().filter(|_| flags.fleet));
    let access = if flags.insecure_diagnostics {
        Access::Open
    } else {
        Access::Reviewed(reviewer)
    };
    let routes = process.probes().merge(diagnostics::routes(access));
    server::serve((flags.bind_address, flags.secure_port).into(), routes, Some(tls))
}
