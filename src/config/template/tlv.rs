//! The names in `$proxy_protocol_tlv_NAME`, which reads a field of a version 2 PROXY header. They are
//! those of nginx and NGINX Plus.

/// A type-length-value field, or a part of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tlv {
    /// The value of the field with this type.
    Field(u8),
    /// The value of the field with this type, inside the SSL field.
    SslField(u8),
    /// The result of verifying the client's certificate, in which 0 means success.
    SslVerify,
    AwsVpcEndpointId,
    AzureLinkId,
    GcpConnectionId,
}

impl Tlv {
    /// The type of the SSL field.
    pub const SSL: u8 = 0x20;

    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "alpn" => Self::Field(0x01),
            "authority" => Self::Field(0x02),
            "unique_id" => Self::Field(0x05),
            "ssl" => Self::Field(Self::SSL),
            "netns" => Self::Field(0x30),
            "ssl_version" => Self::SslField(0x21),
            "ssl_cn" => Self::SslField(0x22),
            "ssl_cipher" => Self::SslField(0x23),
            "ssl_sig_alg" => Self::SslField(0x24),
            "ssl_key_alg" => Self::SslField(0x25),
            "ssl_verify" => Self::SslVerify,
            "aws_vpce_id" => Self::AwsVpcEndpointId,
            "azure_pel_id" => Self::AzureLinkId,
            "gcp_conn_id" => Self::GcpConnectionId,
            _ if let Some(number) = name.strip_prefix("ssl_") => {
                Self::SslField(parse_type(number)?)
            }
            _ => Self::Field(parse_type(name)?),
        })
    }
}

/// Parses a type such as `0xe0`.
fn parse_type(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}
