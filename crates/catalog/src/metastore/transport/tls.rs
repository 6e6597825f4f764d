//! TLS to a metastore, trusting the certificates of Hive's truststore or else the system's.

use std::sync::Arc;

use bytes::Buf;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use tarnfs_base::error::{Context, Result, bail, err};

use super::{Stream, misunderstood};

const TRUSTSTORE: &str = "hive.metastore.truststore.path";
/// The magic number and the version that begin a Java keystore.
const JKS: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const TRUSTED_CERTIFICATE: u32 = 2;

pub fn client_config(truststore: Option<String>) -> Result<Arc<ClientConfig>> {
    let certificates = match &truststore {
        Some(path) => read_truststore(path).context(format_args!("{TRUSTSTORE}, {path}"))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    #[expect(deprecated, reason = "the provider that rustls prefers is built with cmake")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|why| err!(Internal, "TLS cannot be set up: {why}"))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

pub fn secure(
    mut stream: Box<dyn Stream>,
    config: Arc<ClientConfig>,
    host: &str,
) -> Result<Box<dyn Stream>> {
    let name = ServerName::try_from(host.to_owned()).map_err(|why| err!(Invalid, "{why}"))?;
    let mut session = ClientConnection::new(config, name).map_err(|why| err!(Io, "{why}"))?;
    session.complete_io(&mut stream).map_err(|cause| {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) => err!(
                Denied,
                "its TLS certificate is not trusted ({why}); it must name this host, and its issuer must be in {TRUSTSTORE}"
            ),
            _ => misunderstood("TLS", cause),
        }
    })?;
    Ok(Box::new(StreamOwned::new(session, stream)))
}

fn read_truststore(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let bytes = std::fs::read(path).map_err(|cause| err!(Invalid, "{cause}"))?;
    let certificates = match bytes.strip_prefix(JKS) {
        Some(entries) => trusted_in_jks(entries).unwrap_or_default(),
        None => CertificateDer::pem_slice_iter(&bytes).map_while(Result::ok).collect(),
    };
    if certificates.is_empty() {
        bail!(
            Unsupported,
            "it has no certificate in JKS or PEM form. For PKCS #12, name the output of `keytool -list -rfc -keystore FILE` in its place"
        );
    }
    Ok(certificates)
}

/// A keystore's password only guards its private keys, and a checksum at its end.
fn trusted_in_jks(mut rest: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    /// Takes bytes that follow their length, which is `width` bytes long.
    fn counted<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
        let length = rest.try_get_uint(width).ok()?;
        rest.split_off(..usize::try_from(length).ok()?)
    }
    let mut certificates = Vec::new();
    for _ in 0..rest.try_get_u32().ok()? {
        let kind = rest.try_get_u32().ok()?;
        let (_alias, _date) = (counted(&mut rest, 2)?, rest.try_get_u64().ok()?);
        let mut chain_length = 1;
        if kind != TRUSTED_CERTIFICATE {
            let _private_key = counted(&mut rest, 4)?;
            chain_length = rest.try_get_u32().ok()?;
        }
        for position in 0..chain_length {
            let (_form, certificate) = (counted(&mut rest, 2)?, counted(&mut rest, 4)?);
            // Of a private key's chain, Java trusts only the key's own certificate.
            certificates.extend((position == 0).then(|| certificate.to_vec().into()));
        }
    }
    Some(certificates)
}
