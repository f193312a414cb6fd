//! What a connection's PROXY protocol header has said.

use std::borrow::Cow;

use crate::{
    config::Tlv,
    wire::proxy_protocol::{AddressPair, find_tlv},
};

pub struct ProxyHeader {
    pub addresses: AddressPair,
    /// The type-length-value fields of a version 2 header, if a template reads any.
    pub tlvs: Box<[u8]>,
}

impl ProxyHeader {
    /// Returns the value of `$proxy_protocol_tlv_NAME`.
    pub fn value(&self, tlv: Tlv) -> Option<Cow<'_, [u8]>> {
        let field = |kind| find_tlv(&self.tlvs, kind);
        // The SSL field has a byte of flags, then the result of the verification, and then fields.
        let ssl = || field(Tlv::SSL)?.get(1..)?.split_first_chunk::<4>();
        let number = match tlv {
            Tlv::Field(kind) => return field(kind).map(Cow::from),
            Tlv::SslField(kind) => return find_tlv(ssl()?.1, kind).map(Cow::from),
            Tlv::AwsVpcEndpointId => return field(AWS)?.strip_prefix(ID_SUBTYPE).map(Cow::from),
            Tlv::SslVerify => u32::from_be_bytes(*ssl()?.0).into(),
            Tlv::AzureLinkId => {
                u32::from_le_bytes(field(AZURE)?.strip_prefix(ID_SUBTYPE)?.try_into().ok()?).into()
            }
            Tlv::GcpConnectionId => u64::from_be_bytes(field(GCP)?.try_into().ok()?),
        };
        Some(number.to_string().into_bytes().into())
    }
}

impl From<AddressPair> for ProxyHeader {
    fn from(addresses: AddressPair) -> Self {
        Self { addresses, tlvs: Box::default() }
    }
}

// The types of the fields that the clouds' private endpoints send.
const GCP: u8 = 0xe0;
const AWS: u8 = 0xea;
const AZURE: u8 = 0xee;

/// The byte that precedes the ID in the fields of AWS and Azure.
const ID_SUBTYPE: &[u8] = &[1];
