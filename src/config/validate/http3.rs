//! Checks that a listener can serve HTTP/3.

use super::Validator;
use crate::config::{KeyPath, Listener, Protocol, TlsBlock, TlsVersion};

impl Validator<'_> {
    pub(super) fn http3(&mut self, path: &KeyPath, listener: &Listener) {
        if listener.protocol != Protocol::Http || listener.http3().is_none() {
            return;
        }
        let blocks = listener.tls_blocks(path);
        let lacks_tls13 =
            |block: &TlsBlock<'_>| block.settings.max_version == Some(TlsVersion::Tls12);
        let message = match &listener.tls {
            _ if !cfg!(feature = "http3") => {
                "this build lacks the Cargo feature `http3`; remove the setting, and clients will use TCP"
            }
            None => "`http3` needs `tls`, because QUIC is always encrypted",
            Some(_) if blocks.iter().all(lacks_tls13) => {
                "`http3` needs TLS 1.3, which this listener's `tls` excludes; allow that version"
            }
            _ if listener.listen.has_unix_socket() => {
                "`http3` needs UDP, which a Unix socket does not carry; give that socket a listener of its own"
            }
            _ => return,
        };
        self.reject(path.key("http3"), message);
    }
}
