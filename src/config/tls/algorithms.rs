//! The cipher suites and key exchange groups that a config can name.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::TlsVersion;

/// A cipher suite. A config may give its name in the IANA registry, or its name in OpenSSL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[serde(into = "&'static str")]
#[schemars(with = "String", inline)]
pub struct CipherSuite {
    /// The number on the wire.
    pub code: u16,
    pub iana_name: &'static str,
    pub openssl_name: &'static str,
}

impl CipherSuite {
    /// All that rustls has, in OpenSSL's default order.
    #[rustfmt::skip]
    pub const ALL: [Self; 9] = [
        Self::new(0x1302, "TLS_AES_256_GCM_SHA384", "TLS_AES_256_GCM_SHA384"),
        Self::new(0x1303, "TLS_CHACHA20_POLY1305_SHA256", "TLS_CHACHA20_POLY1305_SHA256"),
        Self::new(0x1301, "TLS_AES_128_GCM_SHA256", "TLS_AES_128_GCM_SHA256"),
        Self::new(0xc02c, "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "ECDHE-ECDSA-AES256-GCM-SHA384"),
        Self::new(0xc030, "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", "ECDHE-RSA-AES256-GCM-SHA384"),
        Self::new(0xcca9, "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", "ECDHE-ECDSA-CHACHA20-POLY1305"),
        Self::new(0xcca8, "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", "ECDHE-RSA-CHACHA20-POLY1305"),
        Self::new(0xc02b, "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "ECDHE-ECDSA-AES128-GCM-SHA256"),
        Self::new(0xc02f, "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "ECDHE-RSA-AES128-GCM-SHA256"),
    ];

    const fn new(code: u16, iana_name: &'static str, openssl_name: &'static str) -> Self {
        Self { code, iana_name, openssl_name }
    }

    pub fn from_code(code: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|suite| suite.code == code)
    }

    pub fn version(self) -> TlsVersion {
        if self.code >> 8 == 0x13 { TlsVersion::Tls13 } else { TlsVersion::Tls12 }
    }
}

impl TryFrom<String> for CipherSuite {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_text = |name: &str| name.eq_ignore_ascii_case(text.trim());
        let found = Self::ALL
            .into_iter()
            .find(|suite| is_text(suite.iana_name) || is_text(suite.openssl_name));
        found.ok_or(
            "expected a suite of TLS 1.3 such as \"TLS_AES_128_GCM_SHA256\", or one with ECDHE \
             and AES-GCM or ChaCha20 such as \"ECDHE-RSA-AES128-GCM-SHA256\"",
        )
    }
}

impl<'de> Deserialize<'de> for CipherSuite {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.try_into().map_err(de::Error::custom)
    }
}

impl From<CipherSuite> for &'static str {
    fn from(suite: CipherSuite) -> Self {
        suite.openssl_name
    }
}

/// A group for the key exchange. A config may give any of its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "&'static str")]
#[schemars(with = "String", inline)]
pub struct NamedGroup {
    /// The number on the wire.
    pub code: u16,
    /// The name in OpenSSL, followed by any others.
    names: &'static [&'static str],
}

impl NamedGroup {
    /// All that there are, beginning with the default ones.
    pub const ALL: [Self; 9] = [
        Self { code: 0x11ec, names: &["X25519MLKEM768"] },
        Self { code: 0x001d, names: &["X25519"] },
        Self { code: 0x0017, names: &["prime256v1", "secp256r1", "P-256"] },
        Self { code: 0x0018, names: &["secp384r1", "P-384"] },
        Self { code: 0x0019, names: &["secp521r1", "P-521"] },
        Self { code: 0x11eb, names: &["SecP256r1MLKEM768"] },
        Self { code: 0x11ed, names: &["SecP384r1MLKEM1024"] },
        Self { code: 0x0201, names: &["MLKEM768"] },
        Self { code: 0x0202, names: &["MLKEM1024"] },
    ];

    pub const DEFAULT: &[Self] = Self::ALL.as_slice().split_at(5).0;

    pub fn from_code(code: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|group| group.code == code)
    }

    pub fn openssl_name(self) -> &'static str {
        self.names[0]
    }
}

impl TryFrom<String> for NamedGroup {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_text = |name: &&str| name.eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(|group| group.names.iter().any(is_text)).ok_or(
            "expected X25519, secp256r1, secp384r1, secp521r1, X25519MLKEM768, SecP256r1MLKEM768, \
             SecP384r1MLKEM1024, MLKEM768 or MLKEM1024",
        )
    }
}

impl From<NamedGroup> for &'static str {
    fn from(group: NamedGroup) -> Self {
        group.openssl_name()
    }
}
