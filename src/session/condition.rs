//! Evaluates conditions and regexes, and stores the groups that a regex captures.

use std::{net::IpAddr, ops::Range};

use super::{EvaluationError, MarkedBytes, Request, Session};
use crate::{
    config::{Condition, Pattern, Predicate, UnixClient},
    wire::ip,
};

impl Session {
    /// Returns whether `condition` is true. A test for a file counts as true here, because it needs
    /// the disk: the caller has to make that test itself.
    pub fn holds(&self, condition: &Condition) -> bool {
        match condition {
            Condition::Value(value, Predicate::Equals(others)) => {
                let value = self.text(value);
                others.iter().any(|other| self.text(other) == value)
            }
            Condition::Value(value, Predicate::IsTruthy) => {
                !matches!(*self.text(value), [] | [b'0'])
            }
            Condition::Value(value, Predicate::Matches(regex)) => {
                self.matches(regex, &self.evaluate(value))
            }
            Condition::Value(value, Predicate::In(networks)) => {
                as_ip(&self.text(value)).is_some_and(|ip| networks.contains(ip))
            }
            Condition::Exists(..) => true,
            Condition::Referer(valid) => self.has_referer(valid),
            Condition::SecureLink(link) => self.has_secure_link(link),
            Condition::All(parts) => parts.iter().all(|part| self.holds(part)),
            Condition::Any(parts) => parts.iter().any(|part| self.holds(part)),
            Condition::Not(opposite) => !self.holds(opposite),
        }
    }

    /// Returns whether `regex` matches `subject`. On a match, its groups become `$1` to `$9`, and
    /// its named groups become variables. A regex without groups leaves `$1` to `$9` as they were.
    ///
    /// If the regex reaches its backtracking limit, this records an evaluation error and returns
    /// `false`.
    pub fn matches(&self, regex: &Pattern, subject: &MarkedBytes) -> bool {
        self.find(regex, &subject.bytes, |range| subject.slice(range))
    }

    /// Like [`Self::matches`], on the request's decoded path. Returns `false` if there is no
    /// request.
    #[inline]
    pub fn path_matches(&self, regex: &Pattern) -> bool {
        let Some(path) = self.request.as_deref().map(Request::path) else { return false };
        regex.may_match(path) && self.find(regex, path, |range| MarkedBytes::decoded(&path[range]))
    }

    /// Like [`Self::matches`], on text without marks.
    pub fn text_matches(&self, regex: &Pattern, text: &[u8]) -> bool {
        self.find(regex, text, |range| MarkedBytes::unmarked(&text[range]))
    }

    /// Runs `regex` on `subject`. `copy` makes the value of a group, so a miss copies nothing.
    #[inline]
    fn find(
        &self,
        regex: &Pattern,
        subject: &[u8],
        copy: impl Fn(Range<usize>) -> MarkedBytes,
    ) -> bool {
        let Ok(found) = regex.find(subject) else {
            self.fail_evaluation(|| EvaluationError::RegexLimit {
                regex: regex.clone(),
                input_length: subject.len(),
            });
            return false;
        };
        let Some(found) = found else { return false };
        let group = |number| found.get(number).map(|group| copy(group.range())).unwrap_or_default();
        if regex.has_groups() {
            let numbers = (1..found.len()).take(MAX_CAPTURES);
            self.captures.replace(numbers.map(group).collect());
        }
        for (number, name) in regex.named_groups() {
            self.set_variable(name, group(*number));
        }
        true
    }
}

/// Parses the value of a variable as an IP address. `unix:` stands for a client on a Unix socket.
pub(super) fn as_ip(text: &[u8]) -> Option<IpAddr> {
    if text == b"unix:" {
        return Some(UnixClient::IP);
    }
    ip::parse(str::from_utf8(text).ok()?).map(|ip| ip.to_canonical())
}

/// Templates can refer to `$1` to `$9` only.
const MAX_CAPTURES: usize = 9;
