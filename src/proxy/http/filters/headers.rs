//! The filters that change only the head: `Alt-Svc`, `charset`, `expires` and `response_headers`.
//! No I/O.

use std::time::{Duration, SystemTime};

use crate::{
    config::{Charset, Expires, Expiry, Http3},
    router::{HeaderPlan, HeaderValue},
    session::{Connection, Session, local_time_of_day},
    wire::http::{Header, Headers, MAX_DATE, Name, ResponseHead},
};

pub fn edit(plan: &HeaderPlan, session: &Session, headers: &mut Headers) {
    headers.remove_all(&plan.dropped);
    for (name, value) in &plan.added {
        if let HeaderValue::Template(template) = value {
            headers.append_with(name, |into| session.render_header(template, into));
        }
    }
}

/// Replaces an upstream's `Alt-Svc`, which is about its own ports.
pub fn announce_http3(http3: &Http3, connection: &Connection, headers: &mut Headers) {
    if let Some(value) = http3.alt_svc(connection.local.port()) {
        headers.set(Name::new(b"Alt-Svc"), value);
    }
}

pub fn add_charset(charset: &Charset, headers: &mut Headers) {
    headers.replace(Header::ContentType, |media_type| {
        let essence = media_type.split(|&byte| byte == b';').next().unwrap_or_default();
        let is_wanted =
            charset.applies_to(media_type) && (charset.replace || essence == media_type);
        is_wanted.then(|| [essence, b"; charset=", charset.name.0.as_bytes()].concat())
    });
}

pub fn add_expiry(expires: &Expires, session: &Session, head: &mut ResponseHead) {
    if !matches!(head.status.as_u16(), 200 | 201 | 204 | 206 | 301..=304 | 307 | 308) {
        return;
    }
    let expiry = match expires {
        Expires::Fixed(expiry) => Some(*expiry),
        Expires::Dynamic(value) => {
            str::from_utf8(&session.evaluate(value).bytes).ok().and_then(Expiry::parse)
        }
    };
    let now = unix_time(SystemTime::now());
    let modified = || {
        let text = str::from_utf8(head.headers.get(Header::LastModified)?).ok()?;
        httpdate::parse_http_date(text).ok().map(unix_time)
    };
    let until = match expiry.unwrap_or(Expiry::Off) {
        Expiry::Off => return,
        Expiry::Epoch => 1,
        Expiry::Max => END_OF_2037,
        Expiry::After(time) => now + time,
        Expiry::AfterModified(time) => modified().unwrap_or(now) + time,
        Expiry::Daily(time) => now + (time - local_time_of_day()).rem_euclid(86_400),
    };
    let max_age = if matches!(expiry, Some(Expiry::Max)) { TEN_YEARS } else { until - now };
    let date =
        SystemTime::UNIX_EPOCH + Duration::from_secs(until.max(0).cast_unsigned().min(MAX_DATE));
    head.headers.set(Header::Expires, httpdate::fmt_http_date(date));
    let control = if max_age < 0 { "no-cache".to_owned() } else { format!("max-age={max_age}") };
    head.headers.set(Header::CacheControl, control);
}

fn unix_time(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |age| age.as_secs().cast_signed())
}

/// The date and the age that nginx sends for `expires max`. The date still fits into 32 bits.
const END_OF_2037: i64 = 2_145_916_555;
const TEN_YEARS: i64 = 315_360_000;
