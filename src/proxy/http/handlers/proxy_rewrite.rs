//! `rewrite_location` and `rewrite_cookies`: replace an upstream's own names and paths by those
//! that clients know. No I/O.

use super::respond::{absolute_url, keep_on_site};
use crate::{
    config::{CookieRules, Replacement, Template},
    proxy::http::context::RequestContext,
    router::ResponsePlan,
    session::{
        Escape, Session,
        pairs::{Pair, split_cookie},
    },
    wire::http::{Header, Headers, Kinds},
};

pub fn apply(context: &RequestContext<'_>, plan: &ResponsePlan, headers: &mut Headers) {
    if !headers.contains_any(Kinds::of(&[Header::Location, Header::Refresh, Header::SetCookie])) {
        return;
    }
    let session = context.session();
    let rewrite = |url: &[u8]| replace(&plan.rewrite_location, url, session, Session::url);
    headers.replace(Header::Location, |url| Some(absolute_url(context, &rewrite(url)?)));
    headers.replace(Header::Refresh, |refresh| {
        let start = refresh.windows(4).position(|word| word.eq_ignore_ascii_case(b"url="))?;
        let (before, url) = refresh.split_at(start + "url=".len());
        Some([before, &rewrite(url)?].concat())
    });
    if let Some(rules) = &plan.rewrite_cookies {
        headers.replace(Header::SetCookie, |cookie| Some(rewrite_cookie(rules, cookie, session)));
    }
}

/// Applies the first rule that matches `value`. `write` evaluates its replacement.
fn replace(
    rules: &[Replacement],
    value: &[u8],
    session: &Session,
    write: fn(&Session, &Template) -> Vec<u8>,
) -> Option<Vec<u8>> {
    rules.iter().find_map(|Replacement { from, regex, to }| {
        let rest = match (from, regex) {
            (Some(from), _) => value.strip_prefix(&session.url(from)[..])?,
            (_, regex) => session.text_matches(regex.as_ref()?, value).then_some(&[][..])?,
        };
        let mut new = [&write(session, to), rest].concat();
        keep_on_site(&mut new, to);
        Some(new)
    })
}

/// A domain is compared whole, in any case, and without a leading dot.
fn replace_domain(rules: &[Replacement], value: &[u8], session: &Session) -> Option<Vec<u8>> {
    let bare = |domain: &[u8]| domain.strip_prefix(b".").unwrap_or(domain).to_ascii_lowercase();
    let fits = |rule: &&Replacement| match (&rule.from, &rule.regex) {
        (Some(from), _) => bare(&session.url(from)) == bare(value),
        (_, regex) => regex
            .as_ref()
            .is_some_and(|regex| session.text_matches(regex, &value.to_ascii_lowercase())),
    };
    rules.iter().find(fits).map(|rule| attribute(session, &rule.to))
}

/// Evaluates the value of an attribute. The template itself may add further attributes, as in
/// `/; Secure`, but a variable cannot.
fn attribute(session: &Session, template: &Template) -> Vec<u8> {
    let mut text = Vec::new();
    session.render(template, Escape::Attribute, &mut text);
    text
}

pub fn rewrite_cookie(rules: &CookieRules, cookie: &[u8], session: &Session) -> Vec<u8> {
    let mut parts = split_cookie(cookie).filter(|part| !part.trimmed().is_empty());
    let pair = parts.next().unwrap_or_default();
    let flags = rules.flags.iter().find(|flags| {
        flags.regex.as_ref().is_none_or(|regex| session.text_matches(regex, pair.name()))
    });
    let (set, remove) = flags.map_or((&[][..], &[][..]), |flags| (&flags.set, &flags.remove));

    let attributes = parts.filter_map(|part| {
        let name = part.name();
        if set
            .iter()
            .chain(remove)
            .any(|flag| Pair(flag.0.as_bytes()).name().eq_ignore_ascii_case(name))
        {
            return None;
        }
        let value = part.value();
        let new = match &name.to_ascii_lowercase()[..] {
            b"domain" => value.and_then(|value| replace_domain(&rules.domain, value, session)),
            b"path" => value.and_then(|value| replace(&rules.path, value, session, attribute)),
            _ => None,
        };
        Some(new.map_or(part.trimmed().to_vec(), |new| [name, &new].join(&b'=')))
    });
    let all: Vec<_> = [pair.trimmed().to_vec()]
        .into_iter()
        .chain(attributes)
        .chain(set.iter().map(|flag| flag.0.clone().into()))
        .collect();
    all.join(&b"; "[..])
}
