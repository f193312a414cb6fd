//! Checks for PEM files, and for the certificates that peers present.

use crate::{
    session::x509,
    sys::aws_lc::Purpose,
    tls::{
        constraints,
        pem::{self, Passphrases},
    },
};

/// Reads the input as a PEM file, and also as one certificate in DER.
///
/// Checks that a file means the same with CRLF line endings and indentation, that a certificate
/// survives being written as PEM, and that no value in its subject can pose as another attribute.
pub fn certificates(bytes: &[u8]) {
    certificate(bytes);
    let Ok(text) = str::from_utf8(bytes) else { return };
    let indented = text.replace('\n', "\r\n  ");
    let read = |file: &[u8]| {
        let key = pem::key(file, &Passphrases::default()).is_ok();
        (pem::certificates(file).ok(), key)
    };
    assert_eq!(read(bytes), read(indented.as_bytes()));
    // A revocation list may be in DER, where every byte counts. DER never begins with a dash.
    if text.starts_with('-') {
        let lists = pem::revocation_lists(bytes).ok();
        assert_eq!(lists, pem::revocation_lists(indented.as_bytes()).ok());
    }

    let all = pem::certificates(bytes).unwrap_or_default();
    for purpose in [Purpose::Server, Purpose::Client] {
        let trusted = pem::authorities(bytes, purpose).unwrap_or_default();
        assert!(trusted.iter().all(|authority| all.contains(authority)));
    }
    for der in &all {
        certificate(der);
    }
}

fn certificate(der: &[u8]) {
    let Ok(certificate) = constraints::parse(der) else { return };
    let read = pem::certificates(x509::to_pem(der).as_bytes()).unwrap();
    assert!(read.len() == 1 && der.starts_with(&read[0]));

    let subject = certificate.subject();
    let name = x509::distinguished_name(subject);
    for text in [&name, &x509::legacy_name(subject)] {
        assert!(text.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    }
    let separators = name.replace("\\\\", "").replace("\\,", "").matches(',').count();
    assert_eq!(separators, subject.iter().count().saturating_sub(1));

    // The certificate is checked as its own issuer, so that one input reaches both sides.
    if constraints::check_subject(&certificate, &certificate).is_err() {
        let names = certificate.subject_alternative_name();
        assert!(names.is_err() || !matches!(certificate.name_constraints(), Ok(None)));
    }
    if let Ok(Some(basic)) = certificate.basic_constraints() {
        assert!(basic.value.ca || !constraints::is_authority(&certificate));
    }
    let expiry = certificate.validity().not_after.timestamp();
    if constraints::check_trusted(&certificate, Purpose::Client, expiry).is_ok() {
        assert!(constraints::check_trusted(&certificate, Purpose::Client, expiry + 1).is_err());
    }
}
