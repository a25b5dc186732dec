//! The TLS implementation.

/// Chooses the TLS implementation. Call it before making a client.
pub fn install_crypto() {
    // This fails only if one is installed already.
    let _ = provider().install_default();
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is far smaller than aws-lc"
)]
pub(crate) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
