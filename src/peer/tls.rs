//! Mutual TLS for the peer API. A certificate's DNS name is its role, whatever address it comes
//! from.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tower::BoxError;

pub const AUTHORITY_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Controller,
    Node,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Controller => "controller.bowline.csi",
            Self::Node => "node.bowline.csi",
        }
    }

    fn server_name(self) -> ServerName<'static> {
        self.name().try_into().expect("both are DNS names")
    }

    /// Whether a certificate, already verified, names this role.
    pub(super) fn is_named_by(self, certificate: &CertificateDer) -> bool {
        let parsed = ParsedCertificate::try_from(certificate);
        parsed.is_ok_and(|parsed| {
            rustls::client::verify_server_name(&parsed, &self.server_name()).is_ok()
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the certificates in {folder:?}: {cause}; `bowline certs` makes them")]
pub struct TlsError {
    folder: PathBuf,
    cause: BoxError,
}

pub struct Tls {
    folder: PathBuf,
    role: Role,
    last_good: Mutex<Configs>,
}

#[derive(Clone)]
struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    expiry: Option<SystemTime>,
}

impl Tls {
    pub fn load(folder: &Path, role: Role) -> Result<Arc<Self>, TlsError> {
        Ok(Arc::new(Self {
            folder: folder.into(),
            role,
            last_good: Mutex::new(read(folder, role)?),
        }))
    }

    /// When the first of this role's certificates and its authority's runs out.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.current().expiry
    }

    /// Connections are few and last long, so the files are simply read again for each. While they
    /// are half replaced, the last good set serves.
    fn current(&self) -> Configs {
        let mut last_good = self.last_good.lock();
        match read(&self.folder, self.role) {
            Ok(configs) => *last_good = configs,
            Err(error) => tracing::warn!(%error, "keeping the previous certificates"),
        }
        last_good.clone()
    }

    pub(super) async fn connect(&self, address: &str) -> io::Result<client::TlsStream<TcpStream>> {
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            TlsConnector::from(self.current().client)
                .connect(Role::Node.server_name(), stream)
                .await
        };
        tokio::time::timeout(HANDSHAKE_LIMIT, connect).await?
    }

    pub(super) async fn accept(
        &self,
        stream: TcpStream,
    ) -> io::Result<server::TlsStream<TcpStream>> {
        stream.set_nodelay(true)?;
        tokio::time::timeout(
            HANDSHAKE_LIMIT,
            TlsAcceptor::from(self.current().server).accept(stream),
        )
        .await?
    }
}

fn read(folder: &Path, role: Role) -> Result<Configs, TlsError> {
    let certificates = |name| {
        let found = CertificateDer::pem_file_iter(folder.join(name))
            .and_then(Iterator::collect::<Result<Vec<_>, _>>);
        found.map_err(|error| format!("{name}: {error}"))
    };
    let build = || -> Result<Configs, BoxError> {
        let mut roots = RootCertStore::empty();
        certificates(AUTHORITY_FILE)?.into_iter().try_for_each(|authority| roots.add(authority))?;
        let roots = Arc::new(roots);
        let chain = certificates(CERTIFICATE_FILE)?;
        if !chain.first().is_some_and(|own| role.is_named_by(own)) {
            return Err(format!("{CERTIFICATE_FILE} is not for {}", role.name()).into());
        }
        let key = PrivateKeyDer::from_pem_file(folder.join(KEY_FILE))
            .map_err(|error| format!("{KEY_FILE}: {error}"))?;

        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds anywhere with just cc"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(&provider))
                .build()?;
        let expiry = chain.iter().filter_map(|certificate| end_of(certificate, &*verifier)).min();
        let authority_expiry =
            certificates(AUTHORITY_FILE)?.iter().filter_map(|own| end_of(own, &*verifier)).max();
        let expiry = expiry.into_iter().chain(authority_expiry).min();
        let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?;
        let mut client = client
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.clone(), key.clone_key())?;
        let server =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let mut server = server.with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
        client.alpn_protocols = vec![b"h2".into()];
        server.alpn_protocols = vec![b"h2".into()];
        Ok(Configs { client: Arc::new(client), server: Arc::new(server), expiry })
    };
    build().map_err(|cause| TlsError { folder: folder.into(), cause })
}

/// rustls tells a certificate's last day only when it refuses one for having passed it.
fn end_of(certificate: &CertificateDer, verifier: &dyn ClientCertVerifier) -> Option<SystemTime> {
    match verifier.verify_client_cert(certificate, &[], UnixTime::since_unix_epoch(Duration::MAX)) {
        Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
            not_after,
            ..
        })) => Some(SystemTime::UNIX_EPOCH + Duration::from_secs(not_after.as_secs())),
        _ => None,
    }
}
