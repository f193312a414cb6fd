//! Checks for the files in ACME's state directory, and for the responses of an ACME server.
//!
//! instant-acme parses the responses, and panics at some URLs and times. So whatever our own code
//! lets through is given to it, with a client that sends nothing.

use std::{
    path::{Component, Path},
    pin::Pin,
    sync::LazyLock,
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, header::RETRY_AFTER};
use instant_acme::{Account, AccountCredentials, BodyWrapper, BytesResponse, Error, HttpClient};
use serde_json::{Value, json};

use crate::{
    acme::{self, DAY, FailureKind, Failures, HttpChallenges, StoredAccount},
    session::x509,
    tls::{Identity, constraints},
};

/// Reads the input as each kind of file, as the body of a response, and as its `Retry-After`.
pub(super) fn acme(bytes: &[u8]) {
    account(bytes);
    failures(bytes);
    certificate(bytes);
    token(bytes);
    retry_after(bytes);
    directory(bytes);
}

/// Checks that an account survives being stored again, and that instant-acme can use its URLs.
fn account(file: &[u8]) {
    let Ok(account) = serde_json::from_slice::<StoredAccount>(file) else { return };
    let stored = serde_json::to_value(&account).unwrap();
    let read: StoredAccount = serde_json::from_str(&stored.to_string()).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), stored);
    let directory = json!({ "newNonce": URL, "newAccount": URL, "newOrder": URL });
    send_request(stored["credentials"].clone(), directory.to_string().into());
}

/// Checks that a record which is used survives being stored again, and that it holds back the next
/// order for little more than a week.
fn failures(file: &[u8]) {
    const NOW: i64 = 1_767_225_600;
    let Ok(mut failures) = serde_json::from_slice::<Failures>(file) else { return };
    if !failures.is_plausible(NOW) {
        return;
    }
    assert!(failures.next_order() <= NOW + 8 * DAY);
    failures.shorten_after_restart(NOW);
    failures.add(FailureKind::Refused, NOW);
    let read: Failures = serde_json::from_slice(&serde_json::to_vec(&failures).unwrap()).unwrap();
    assert!(read.is_plausible(NOW) && read.next_order() > NOW);
    assert_eq!((read.count(), read.next_order()), (failures.count(), failures.next_order()));
}

/// The input is a certificate in DER. A file is built around it, because no fuzzer could guess a key.
///
/// Checks that the file is used only with the certificate's own key and only if it is whole, and
/// that the certificate is renewed while it is valid.
fn certificate(der: &[u8]) {
    let Ok(leaf) = constraints::parse(der) else { return };
    let key = BASE64_STANDARD.encode([PKCS8_ED25519_PREFIX, &[0; 32]].concat());
    let chain = x509::to_pem(der);
    let file = format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----\n{chain}");
    let load = |file: &str| Identity::from_pem(file.as_bytes(), file.as_bytes());
    let Ok(identity) = load(&file) else { return };
    let public_key = identity.certified.key.public_key().unwrap();
    assert!(public_key.ends_with(&leaf.public_key().subject_public_key.data));
    assert!(load(&file[..file.len() - chain.len() / 2]).is_err());

    let validity = identity.begins..identity.expires;
    if validity.is_empty() {
        return;
    }
    for jitter in [0.0, 1.0] {
        assert!(validity.contains(&acme::renewal_time(&validity, None, jitter)));
    }
}

/// Checks that a token can name only a file in the directory of challenges. The content of that
/// file is sent as it is.
fn token(bytes: &[u8]) {
    let path = [b"/.well-known/acme-challenge/", bytes].concat();
    let Some(token) = HttpChallenges::token_in(&path) else { return };
    let name = token.as_str();
    assert_eq!(name.as_bytes(), bytes);
    assert!(Path::new(name).components().eq([Component::Normal(name.as_ref())]));
    assert!(name.len() <= MAX_FILE_NAME && !name.contains('\0'));
}

/// Checks that instant-acme is never asked to wait for more than a week.
fn retry_after(bytes: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(bytes) else { return };
    let (parts, ()) = Response::builder().header(RETRY_AFTER, value).body(()).unwrap().into_parts();
    let response = acme::check_response(parts, Bytes::new()).unwrap();
    let seconds: i64 = response.parts.headers[RETRY_AFTER].to_str().unwrap().parse().unwrap();
    assert!((0..=7 * DAY).contains(&seconds));
}

/// Checks that instant-acme can use the URLs of any directory that it is shown.
fn directory(body: &[u8]) {
    // Loading the account's key takes long, and any other body is not a directory.
    if matches!(body.trim_ascii_start(), [b'{' | b'[', ..]) {
        send_request(json!({ "id": URL, "directory": URL }), Bytes::copy_from_slice(body));
    }
}

/// Has instant-acme load an account and send a request for it. Every response has this `body`.
fn send_request(mut credentials: Value, body: Bytes) {
    static KEY: LazyLock<String> = LazyLock::new(|| {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        BASE64_URL_SAFE_NO_PAD.encode(key.serialize_der())
    });
    credentials["key_pkcs8"] = KEY.as_str().into();
    let credentials: AccountCredentials = serde_json::from_value(credentials).unwrap();
    let builder = Account::builder_with_http(Box::new(FixedResponse(body)));
    let loaded = pollster::block_on(builder.from_credentials(credentials));
    // With a key that is rejected, this would check nothing.
    assert!(!matches!(loaded, Err(Error::KeyRejected)));
    let Ok(account) = loaded else { return };
    // No response has a nonce, so the request fails before it is signed.
    assert!(pollster::block_on(account.update_contacts(&[])).is_err());
}

/// A client that gets the same response to every request.
struct FixedResponse(Bytes);

impl HttpClient for FixedResponse {
    fn request(
        &self,
        _: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let (parts, body) = Response::new(self.0.clone()).into_parts();
        Box::pin(async move { acme::check_response(parts, body).map_err(Error::Other) })
    }
}

const URL: &str = "https://ca.test/";

/// Linux allows no longer name for a file.
const MAX_FILE_NAME: usize = 255;

/// What precedes the seed of an Ed25519 key in PKCS #8 (RFC 8410, section 7).
const PKCS8_ED25519_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
