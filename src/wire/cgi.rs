//! Encodes the CGI parameters of a request (RFC 3875) for FastCGI, uwsgi or SCGI.

use super::fastcgi;

/// A protocol that carries a request as CGI parameters, with what it needs to know besides them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gateway {
    Fastcgi { keeps_connection: bool },
    Uwsgi { modifiers: [u8; 2] },
    Scgi { body_length: u64 },
}

/// Collects the parameters of one request.
pub struct ParamWriter {
    gateway: Gateway,
    output: Vec<u8>,
    /// Where the FastCGI record, the uwsgi packet or the SCGI netstring that is being filled
    /// begins.
    content_start: usize,
    is_too_large: bool,
}

/// The parameters do not fit into the 64 KiB that the protocol has for them.
#[derive(Debug, thiserror::Error)]
#[error("the request's parameters are too large for the upstream's protocol")]
pub struct ParamsTooLarge;

impl ParamWriter {
    pub fn new(gateway: Gateway) -> Self {
        let mut output = Vec::with_capacity(USUAL_SIZE);
        match gateway {
            Gateway::Fastcgi { keeps_connection } => {
                fastcgi::begin_request(keeps_connection, &mut output);
                output.extend(fastcgi::header(fastcgi::PARAMS, 0));
            }
            Gateway::Uwsgi { modifiers: [first, second] } => output.extend([first, 0, 0, second]),
            Gateway::Scgi { body_length } => {
                // SCGI demands that this parameter comes first, and only once.
                output.extend(format!("CONTENT_LENGTH\0{body_length}\0").bytes());
                return Self { gateway, output, content_start: 0, is_too_large: false };
            }
        }
        Self { gateway, content_start: output.len(), output, is_too_large: false }
    }

    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        match self.gateway {
            Gateway::Fastcgi { .. } => {
                // PHP cannot read a pair that is split between two records.
                let most = 2 * size_of::<u32>() + name.len() + value.len();
                if self.content_length() > 0 && self.content_length() + most > MAX_CONTENT {
                    self.end_record();
                }
                fastcgi::pair(name, value, &mut self.output);
            }
            Gateway::Uwsgi { .. } => {
                for text in [name, value] {
                    let length = self.short_length(text.len());
                    self.output.extend(length.to_le_bytes());
                    self.output.extend_from_slice(text);
                }
            }
            Gateway::Scgi { .. } if name == b"CONTENT_LENGTH" => {}
            Gateway::Scgi { .. } => {
                self.output.extend_from_slice(name);
                self.output.push(0);
                // A NUL byte would end the value, and start a parameter of the client's choice.
                let parts: Vec<_> = value.split(|&byte| byte == 0).collect();
                self.output.extend(parts.join(&b"%00"[..]));
                self.output.push(0);
            }
        }
    }

    /// Returns all that precedes the request's body.
    pub fn finish(mut self) -> Result<Vec<u8>, ParamsTooLarge> {
        match self.gateway {
            // The empty record that is left open ends the parameters.
            Gateway::Fastcgi { .. } if self.content_length() == 0 => {}
            Gateway::Fastcgi { .. } => self.end_record(),
            Gateway::Uwsgi { .. } => {
                let length = self.short_length(self.content_length());
                self.output[1..3].copy_from_slice(&length.to_le_bytes());
            }
            Gateway::Scgi { .. } => {
                self.output.splice(..0, format!("{}:", self.output.len()).into_bytes());
                self.output.push(b',');
            }
        }
        if self.is_too_large { Err(ParamsTooLarge) } else { Ok(self.output) }
    }

    /// Writes the length of the current FastCGI record into its header, and starts another record.
    fn end_record(&mut self) {
        let header = fastcgi::header(fastcgi::PARAMS, self.short_length(self.content_length()));
        self.output[self.content_start - header.len()..self.content_start].copy_from_slice(&header);
        self.output.extend(fastcgi::header(fastcgi::PARAMS, 0));
        self.content_start = self.output.len();
    }

    fn content_length(&self) -> usize {
        self.output.len() - self.content_start
    }

    fn short_length(&mut self, length: usize) -> u16 {
        self.is_too_large |= length > MAX_CONTENT;
        length.try_into().unwrap_or(0)
    }
}

/// FastCGI and uwsgi give lengths in 16 bits.
const MAX_CONTENT: usize = u16::MAX as usize;

/// Enough for the standard parameters and a few headers. The allocator is fastest up to this size.
const USUAL_SIZE: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(gateway: Gateway, params: &[(&str, &[u8])]) -> Result<Vec<u8>, ParamsTooLarge> {
        let mut writer = ParamWriter::new(gateway);
        for (name, value) in params {
            writer.add(name.as_bytes(), value);
        }
        writer.finish()
    }

    #[test]
    fn a_nul_byte_in_a_value_cannot_start_an_scgi_parameter() {
        let encoded = encode(Gateway::Scgi { body_length: 5 }, &[("A", b"1\0B\0")]).unwrap();
        assert_eq!(encoded, b"28:CONTENT_LENGTH\x005\0A\x001%00B%00\0,");
    }

    #[test]
    fn fastcgi_starts_a_new_record_for_a_pair_that_does_not_fit() {
        let gateway = Gateway::Fastcgi { keeps_connection: false };
        let value = vec![b'x'; 40_000];
        let encoded = encode(gateway, &[("A", &value), ("B", &value)]).unwrap();
        let header = fastcgi::header(fastcgi::PARAMS, 40_006);
        assert_eq!(encoded.windows(8).filter(|part| *part == header).count(), 2);
        assert!(encoded.ends_with(&fastcgi::header(fastcgi::PARAMS, 0)));
    }

    #[test]
    fn parameters_that_no_length_field_can_hold_are_refused() {
        let value = vec![b'x'; 40_000];
        let uwsgi = Gateway::Uwsgi { modifiers: [0; 2] };
        assert!(encode(uwsgi, &[("A", &value), ("B", &value)]).is_err());
        let fastcgi = Gateway::Fastcgi { keeps_connection: true };
        assert!(encode(fastcgi, &[("A", &value.repeat(2))]).is_err());
    }
}
