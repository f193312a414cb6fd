//! The `Date` of a response, written out once a second.

use std::{
    cell::RefCell,
    time::{SystemTime, UNIX_EPOCH},
};

use http::HeaderValue;

pub fn date() -> HeaderValue {
    thread_local! {
        static LAST: RefCell<(u64, HeaderValue)> = const { RefCell::new((u64::MAX, HeaderValue::from_static(""))) };
    }
    let now = SystemTime::now().max(UNIX_EPOCH);
    let second = now.duration_since(UNIX_EPOCH).map_or(0, |age| age.as_secs());
    LAST.with_borrow_mut(|last| {
        if last.0 != second
            && let Ok(text) = httpdate::fmt_http_date(now).try_into()
        {
            *last = (second, text);
        }
        last.1.clone()
    })
}
