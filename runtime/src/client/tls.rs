//! TLS settings for an API server. They accept what kubectl does, where rustls alone is stricter.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::client::ConfigExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, RootCertStore,
    SignatureScheme,
};
use secrecy::ExposeSecret;
use tower::BoxError;

use super::crypto;

pub fn settings(config: &kube::Config) -> Result<ClientConfig, BoxError> {
    let mut anonymous = config.clone();
    let user = &mut anonymous.auth_info;
    let key_data = user.client_key_data.take();
    let key = read(
        key_data.as_ref().map(ExposeSecret::expose_secret),
        user.client_key.take(),
    )?;
    let certificate = read(
        user.client_certificate_data.take().as_deref(),
        user.client_certificate.take(),
    )?;

    let mut settings = anonymous.rustls_client_config()?;
    // A credential plugin's certificate comes first.
    if !settings.client_auth_cert_resolver.has_certs()
        && let Some(certificate) = certificate
    {
        let key = key.ok_or("it has a client certificate and no key")?;
        settings.client_auth_cert_resolver = Arc::new(identity(&certificate, &key)?);
    }
    // kube's own verifier follows a Pod's CA file as it is renewed.
    if let (Some(roots), None, false) = (
        &config.root_cert,
        &config.root_cert_file,
        config.accept_invalid_certs,
    ) && !roots.is_empty()
    {
        settings
            .dangerous()
            .set_certificate_verifier(Arc::new(Verifier::new(roots)?));
    }
    Ok(settings)
}

fn read(base64: Option<&str>, path: Option<String>) -> Result<Option<Vec<u8>>, BoxError> {
    Ok(match (base64, path) {
        // The decoder's message would quote a part of the key.
        (Some(text), _) => Some(
            BASE64_STANDARD
                .decode(text)
                .map_err(|_| "its client certificate or key is not base64")?,
        ),
        (None, Some(path)) => Some(std::fs::read(&path).map_err(|error| format!("{path}: {error}"))?),
        (None, None) => None,
    })
}

/// rustls cannot parse a version 1 certificate, and has no need to: it is for the server to judge.
fn identity(certificate: &[u8], key: &[u8]) -> Result<SingleCertAndKey, BoxError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
    let chain = chain
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or("its client certificate is not in PEM")?;
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| "its client key is not an unencrypted key in PEM")?;
    let pair = CertifiedKey::new(chain, crypto::provider().key_provider.load_private_key(key)?);
    if pair.keys_match() == Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) {
        return Err("its client key does not belong to its certificate".into());
    }
    Ok(pair.into())
}

/// Also accepts a served certificate that is itself among the trusted ones, if its name and dates are right.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<Vec<u8>>,
}

impl Verifier {
    fn new(trusted: &[Vec<u8>]) -> Result<Self, BoxError> {
        let mut roots = RootCertStore::empty();
        for certificate in trusted {
            roots.add(certificate.as_slice().into())?;
        }
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), crypto::provider().into()).build()?;
        Ok(Self {
            usual,
            trusted: trusted.to_vec(),
        })
    }
}

/// webpki checks a certificate's dates before it gives either of these.
fn is_about_its_issuer(error: &CertificateError) -> bool {
    match error {
        CertificateError::UnknownIssuer => true,
        CertificateError::Other(other) => other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity),
        _ => false,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        served: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self
            .usual
            .verify_server_cert(served, intermediates, name, ocsp, now)
        {
            Err(Error::InvalidCertificate(error))
                if is_about_its_issuer(&error)
                    && self.trusted.iter().any(|trusted| trusted == served.as_ref()) =>
            {
                verify_server_name(&ParsedCertificate::try_from(served)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn authority(last_year: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["api.test".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(last_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    #[test]
    fn a_served_authority_passes_only_if_trusted_current_and_of_that_name() {
        let (current, expired, stranger) = (authority(4000), authority(2000), authority(4000));
        let verifier = Verifier::new(&[current.to_vec(), expired.to_vec()]).unwrap();
        for (served, name, passes) in [
            (&current, "api.test", true),
            (&current, "other.test", false),
            (&expired, "api.test", false),
            (&stranger, "api.test", false),
        ] {
            let verdict =
                verifier.verify_server_cert(served, &[], &name.try_into().unwrap(), &[], UnixTime::now());
            assert_eq!(verdict.is_ok(), passes, "{name}: {verdict:?}");
        }
    }

    #[test]
    fn a_key_of_another_certificate_is_named() {
        let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([]).unwrap());
        let pair = |key: &KeyPair| identity(ours.cert.pem().as_bytes(), key.serialize_pem().as_bytes());
        assert!(pair(&ours.signing_key).is_ok());
        assert!(
            pair(&other.signing_key)
                .unwrap_err()
                .to_string()
                .contains("does not belong")
        );
    }
}
