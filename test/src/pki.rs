//! Throw-away certificates.

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// All in PEM.
pub struct Identity {
    pub authority: String,
    pub certificate: String,
    pub key: String,
    pub public_key: String,
}

/// A server certificate for these names and addresses, from an authority of its own.
pub fn issue(names: impl IntoIterator<Item = impl ToString>) -> Result<Identity> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "capkv lab");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    Ok(Identity {
        certificate: CertificateParams::new(names)?.signed_by(&key, &authority)?.pem(),
        authority: authority.pem(),
        key: key.serialize_pem(),
        public_key: key.public_key_pem(),
    })
}
