//! Throw-away certificates.

use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ECDSA_P521_SHA512,
    SigningKey,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::api::encode;

/// All in PEM.
pub struct Identity {
    pub authority: String,
    pub certificate: String,
    pub key: String,
    pub public_key: String,
}

impl Identity {
    /// Serves as an API server does, by HTTP/2 or HTTP/1.1.
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let crypto = rustls::crypto::CryptoProvider::get_default()
            .context("no cryptography")?
            .clone();
        let mut tls = rustls::ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?],
                PrivateKeyDer::from_pem_slice(self.key.as_bytes())?,
            )?;
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(TlsAcceptor::from(Arc::new(tls)))
    }
}

/// A server certificate for these names and addresses, from an authority of its own.
pub fn issue(names: impl IntoIterator<Item = impl ToString>) -> Result<Identity> {
    let authority = CertifiedIssuer::self_signed(authority([])?, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let names: Vec<String> = names.into_iter().map(|name| name.to_string()).collect();
    Ok(Identity {
        certificate: CertificateParams::new(names)?.signed_by(&key, &authority)?.pem(),
        authority: authority.pem(),
        key: key.serialize_pem(),
        public_key: key.public_key_pem(),
    })
}

/// A server certificate that is itself an authority, as `openssl req -x509` makes it.
pub fn own_authority_p521(name: &str) -> Result<Identity> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P521_SHA512)?;
    let certificate = authority([name.to_owned()])?.self_signed(&key)?.pem();
    Ok(Identity {
        authority: certificate.clone(),
        certificate,
        key: key.serialize_pem(),
        public_key: key.public_key_pem(),
    })
}

/// A client certificate with no extensions and no version field, as `openssl x509 -req` of OpenSSL 3.0 makes it.
pub fn version_1_administrator() -> Result<Identity> {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    const SEQUENCE: u8 = 0x30;
    const BIT_STRING: u8 = 3;
    let authority = CertifiedIssuer::self_signed(authority([])?, KeyPair::generate()?)?;
    let key = KeyPair::generate_for(&PKCS_ECDSA_P521_SHA512)?;
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "system:masters");
    let modern = params.signed_by(&key, &authority)?;

    let (fields, rest) = split_der(split_der(modern.der()).0);
    let signed = der(SEQUENCE, fields.strip_prefix(&VERSION_3).context("no version")?);
    let algorithm = der(SEQUENCE, split_der(rest).0);
    let signature = der(BIT_STRING, &[&[0], &authority.key().sign(&signed)?[..]].concat());
    let certificate = encode(der(SEQUENCE, &[signed, algorithm, signature].concat()));
    Ok(Identity {
        certificate: format!("-----BEGIN CERTIFICATE-----\n{certificate}\n-----END CERTIFICATE-----\n"),
        authority: authority.pem(),
        key: key.serialize_pem(),
        public_key: key.public_key_pem(),
    })
}

fn authority(names: impl Into<Vec<String>>) -> Result<CertificateParams> {
    let mut authority = CertificateParams::new(names)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "capkv lab");
    Ok(authority)
}

/// The contents of the first DER value, and what follows it.
fn split_der(bytes: &[u8]) -> (&[u8], &[u8]) {
    match *bytes {
        [_, 0x82, high, low, ref rest @ ..] => rest.split_at(u16::from_be_bytes([high, low]).into()),
        [_, 0x81, length, ref rest @ ..] | [_, length, ref rest @ ..] => rest.split_at(length.into()),
        _ => (&[], &[]),
    }
}

fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    let header = match (contents.len() as u16).to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, contents].concat()
}
