//! The TLS implementation.

/// Chooses the TLS implementation. Call it before making a client.
pub fn install_crypto() {
    // This fails only if one is installed already.
    let _ = provider().install_default();
}

pub(crate) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}
