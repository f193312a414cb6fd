//! Generates certificates at test time, and provides blocking TLS clients and servers.

use std::{
    fs,
    io::{self, BufReader, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    sync::Arc,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    SupportedProtocolVersion,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{Launch, Message, TcpUpstream, connect};

pub type ClientStream = StreamOwned<ClientConnection, TcpStream>;
pub type ServerStream = StreamOwned<ServerConnection, TcpStream>;

/// A root or intermediate certificate authority.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The intermediate certificates, as PEM, that lead from a certificate of this authority to the
    /// root.
    chain: String,
}

/// A certificate chain and its key, as PEM.
#[derive(Clone)]
pub struct Pair {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Self {
        let issuer =
            CertifiedIssuer::self_signed(Self::params(), KeyPair::generate().unwrap()).unwrap();
        Self { issuer, chain: String::new() }
    }

    pub fn intermediate(&self) -> Self {
        let issuer =
            CertifiedIssuer::signed_by(Self::params(), KeyPair::generate().unwrap(), &self.issuer)
                .unwrap();
        Self { chain: issuer.pem() + &self.chain, issuer }
    }

    fn params() -> CertificateParams {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("test authority {}", fastrand::u64(..)));
        params
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// Issues a certificate for `names`, which are separated by spaces and may be IP addresses.
    pub fn issue(&self, names: &str) -> Pair {
        self.issue_until(names, 2100)
    }

    pub fn issue_until(&self, names: &str, year: i32) -> Pair {
        let mut params =
            CertificateParams::new(names.split(' ').map(str::to_owned).collect::<Vec<_>>())
                .unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        // P-256 is the usual curve. With P-384 the benchmark would mostly measure OpenSSL 3.0's
        // slow code for it.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Pair {
            cert: params.signed_by(&key, &self.issuer).unwrap().pem() + &self.chain,
            key: key.serialize_pem(),
        }
    }

    /// Returns a certificate in PEM for a key whose private half is elsewhere.
    pub fn sign(&self, params: &CertificateParams, key: &impl rcgen::PublicKeyData) -> String {
        params.signed_by(key, &self.issuer).unwrap().pem()
    }

    /// Returns a launch that has `ca.crt` beside its config, and `tls.crt` and `tls.key` for
    /// `localhost`.
    pub fn launch(&self) -> Launch {
        let launch = Launch::new();
        fs::write(launch.directory.path().join("ca.crt"), self.pem()).unwrap();
        self.issue("localhost 127.0.0.1").write(launch.directory.path(), "tls");
        launch
    }

    /// Returns a client that trusts only this authority.
    pub fn client(&self) -> Client {
        self.client_with(rustls::ALL_VERSIONS, None)
    }

    pub fn client_with(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        identity: Option<&Pair>,
    ) -> Client {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(versions)
            .unwrap()
            .with_root_certificates(self.roots());
        Client(match identity {
            Some(pair) => builder.with_client_auth_cert(pair.chain(), pair.private_key()).unwrap(),
            None => builder.with_no_client_auth(),
        })
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        Arc::new(roots)
    }
}

/// The keys that make a listener use the certificate from [`Authority::launch`].
pub const KEYS: &str = "tls.cert = 'tls.crt'\ntls.key = 'tls.key'\n";

impl Pair {
    /// Writes the files `STEM.crt` and `STEM.key`.
    pub fn write(&self, directory: &Path, stem: &str) {
        fs::write(directory.join(stem).with_extension("crt"), &self.cert).unwrap();
        fs::write(directory.join(stem).with_extension("key"), &self.key).unwrap();
    }

    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_slice_iter(self.cert.as_bytes()).map(Result::unwrap).collect()
    }

    fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap()
    }

    /// Returns a server config. If `clients` is given, clients need a certificate from that
    /// authority.
    pub fn server(&self, clients: Option<&Authority>) -> Arc<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            WebPkiClientVerifier::builder_with_provider(authority.roots(), provider())
                .build()
                .unwrap()
        });
        // `with_single_cert` would refuse a certificate that webpki cannot parse.
        let key = provider().key_provider.load_private_key(self.private_key()).unwrap();
        let resolver = SingleCertAndKey::from(CertifiedKey::new(self.chain(), key));
        let mut config =
            builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::new(resolver));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Arc::new(config)
    }
}

/// A TLS client. Its clones and connections share one session cache.
#[derive(Clone)]
pub struct Client(pub ClientConfig);

impl Client {
    /// Returns a client that trusts only the root certificate in `pem`.
    pub fn trusting(pem: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        Self(builder.unwrap().with_root_certificates(roots).with_no_client_auth())
    }

    pub fn offering(mut self, alpn: &[&str]) -> Self {
        self.0.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
        self
    }

    /// Turns off session resumption.
    pub fn forgetful(mut self) -> Self {
        self.0.resumption = rustls::client::Resumption::disabled();
        self
    }

    pub fn begin(&self, name: &str) -> ClientConnection {
        ClientConnection::new(Arc::new(self.0.clone()), name.to_owned().try_into().unwrap())
            .unwrap()
    }

    pub fn connect(&self, address: SocketAddr, name: &str) -> io::Result<ClientStream> {
        self.over(connect(address), name)
    }

    pub fn over(&self, socket: TcpStream, name: &str) -> io::Result<ClientStream> {
        let mut stream = StreamOwned::new(self.begin(name), socket);
        stream.conn.complete_io(&mut stream.sock).map(|_| stream)
    }
}

pub fn get(stream: &mut ClientStream, target: &str) -> io::Result<Message> {
    stream.write_all(format!("GET {target} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())?;
    Message::read(&mut BufReader::new(stream))
}

/// Starts a TLS upstream that runs `script` after each successful handshake, and then sends
/// `close_notify`.
pub fn upstream(
    config: Arc<ServerConfig>,
    script: impl Fn(&mut ServerStream) -> io::Result<()> + Send + Sync + 'static,
) -> TcpUpstream {
    TcpUpstream::scripted(move |socket| {
        let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
        stream.conn.complete_io(&mut stream.sock)?;
        script(&mut stream)?;
        stream.conn.send_close_notify();
        stream.flush()
    })
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
