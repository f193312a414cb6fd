//! The header `traceparent` of W3C Trace Context.

use std::fmt;

/// What identifies a span to other services.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanContext {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub is_sampled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceId(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanId(pub [u8; 8]);

impl SpanContext {
    /// Parses a `traceparent`. Section 3.2.4 has the rules for versions after `00`.
    pub fn parse(header: &[u8]) -> Option<Self> {
        let mut fields = header.split(|&byte| byte == b'-');
        let [version] = lowercase_hex(fields.next()?)?;
        let trace_id = lowercase_hex(fields.next()?)?;
        let span_id = lowercase_hex(fields.next()?)?;
        let [flags] = lowercase_hex(fields.next()?)?;
        let has_extra_field = version == 0 && fields.next().is_some();
        if version == 0xff || has_extra_field || trace_id == [0; 16] || span_id == [0; 8] {
            return None;
        }
        Some(Self {
            trace_id: TraceId(trace_id),
            span_id: SpanId(span_id),
            is_sampled: flags & 1 == 1,
        })
    }
}

/// Writes a `traceparent`.
impl fmt::Display for SpanContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-0{}", self.trace_id, self.span_id, u8::from(self.is_sampled))
    }
}

impl TraceId {
    pub fn random() -> Self {
        Self(rand::random_range(1..=u128::MAX).to_be_bytes())
    }
}

impl SpanId {
    pub fn random() -> Self {
        Self(rand::random_range(1..=u64::MAX).to_be_bytes())
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Display for SpanId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

fn lowercase_hex<const LENGTH: usize>(text: &[u8]) -> Option<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    hex::decode_to_slice(text, &mut bytes).ok()?;
    if text.iter().any(u8::is_ascii_uppercase) { None } else { Some(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: &str = "0123456789abcdef0123456789abcdef-00000000000000a1";

    fn parsed(header: &str) -> Option<String> {
        SpanContext::parse(header.as_bytes()).map(|context| context.to_string())
    }

    #[test]
    fn unknown_flags_and_the_fields_of_later_versions_are_dropped() {
        assert_eq!(parsed(&format!("00-{IDS}-fe")), Some(format!("00-{IDS}-00")));
        assert_eq!(parsed(&format!("07-{IDS}-01-more")), Some(format!("00-{IDS}-01")));
    }

    #[test]
    fn an_invalid_traceparent_is_no_parent() {
        let zeros = "0".repeat(16);
        for header in [
            String::new(),
            format!("ff-{IDS}-01"),
            format!("00-{IDS}"),
            format!("00-{IDS}-1"),
            format!("00-{IDS}-01-more"),
            format!("00-{}-01", IDS.to_uppercase()),
            format!("00-{zeros}{zeros}-00000000000000a1-01"),
            format!("00-0123456789abcdef0123456789abcdef-{zeros}-01"),
        ] {
            assert_eq!(parsed(&header), None, "{header}");
        }
    }
}
