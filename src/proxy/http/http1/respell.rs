//! Puts into a head what hyper has no setting for: the letter case of the headers that rules have added,
//! and our own version in the answer to an HTTP/1.0 client (RFC 9110, section 6.2). No length changes.

use std::sync::Arc;

/// `bytes` begin with a head, of which the first byte may have been sent already.
pub fn respell(bytes: &mut [u8], spellings: &[Arc<str>]) {
    let mut is_interim = false;
    for line in bytes.split_inclusive_mut(|&byte| byte == b'\n') {
        match line {
            [b'H', b'T', b'T', b'P', b'/', b'1', b'.', minor, b' ', class, ..]
            | [b'T', b'T', b'P', b'/', b'1', b'.', minor, b' ', class, ..] => {
                (*minor, is_interim) = (b'1', *class == b'1');
            }
            [b'\r', b'\n'] if !is_interim => return,
            _ => {
                let name = line.split_mut(|&byte| byte == b':').next().unwrap_or_default();
                if let Some(spelling) =
                    spellings.iter().find(|spelling| spelling.as_bytes().eq_ignore_ascii_case(name))
                {
                    name.copy_from_slice(spelling.as_bytes());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_in_the_head_change() {
        let mut bytes =
            *b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nX-Ip: x-ip: 1\r\n\r\nX-Ip: 2\r\n";
        respell(&mut bytes, &["X-IP".into()]);
        assert_eq!(
            &bytes,
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nX-IP: x-ip: 1\r\n\r\nX-Ip: 2\r\n"
        );
    }
}
