//! The types that describe a directive: where it is allowed, its syntax, and how far evenkeel
//! supports it.

use std::ops::RangeInclusive;

use Context::{
    Events, Http, If, LimitExcept, Location, Main, Server, ServerIf, Stream, StreamServer,
    StreamUpstream, Upstream,
};

/// One row of the table. A directive has several rows if it differs between contexts.
pub struct Spec {
    /// The names of the directives that the row describes, separated by spaces.
    names: &'static str,
    pub contexts: &'static [Context],
    pub syntax: Syntax,
    pub support: Support,
}

/// A kind of block, which nginx's documentation calls a context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Main,
    Events,
    Http,
    Server,
    Location,
    /// An `if` in a location.
    If,
    /// An `if` directly in a server, which may hold only directives of the rewrite module.
    ServerIf,
    LimitExcept,
    Upstream,
    Stream,
    StreamServer,
    StreamUpstream,
}

/// The form that a directive takes. Each range is the number of arguments that it allows.
pub enum Syntax {
    /// Arguments, ended by `;`.
    Simple(RangeInclusive<usize>),
    /// `on` or `off`.
    Flag,
    /// Exactly one of these keywords.
    Keyword(&'static [&'static str]),
    /// Arguments, and a block of directives.
    Block(RangeInclusive<usize>),
    /// Arguments, and a block of entries that are not directives, as in `map`.
    Entries(RangeInclusive<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Supported,
    /// Ignored, and no client, upstream or operator could notice. `check` lists the directive with
    /// this text.
    Harmless(&'static str),
    /// Ignored, with a warning that states this consequence.
    Ignored(&'static str),
    /// Like `Ignored`, but there is no warning for the listed values, which ask for what evenkeel
    /// does anyway.
    IgnoredUnless(&'static [&'static str], &'static str),
    /// An error, with this advice on what to do instead.
    Unsupported(&'static str),
    /// Like `Unsupported`, but the listed values are accepted, since they ask for what evenkeel
    /// does anyway.
    UnsupportedUnless(&'static [&'static str], &'static str),
}

pub const fn spec(
    names: &'static str,
    contexts: &'static [Context],
    syntax: Syntax,
    support: Support,
) -> Spec {
    Spec { names, contexts, syntax, support }
}

impl Spec {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.split_whitespace()
    }
}

impl Context {
    /// Returns the context inside a block called `name` that appears in this context.
    pub fn enter(self, name: &str) -> Option<Self> {
        Some(match (self, name) {
            (_, "events") => Events,
            (_, "http") => Http,
            (_, "stream") => Stream,
            (Stream, "server") => StreamServer,
            (Stream, "upstream") => StreamUpstream,
            (_, "server") => Server,
            (_, "upstream") => Upstream,
            (_, "location") => Location,
            (Server, "if") => ServerIf,
            (_, "if") => If,
            (_, "limit_except") => LimitExcept,
            _ => return None,
        })
    }

    pub fn is_stream(self) -> bool {
        matches!(self, Stream | StreamServer | StreamUpstream)
    }

    /// Names the context for a message.
    pub fn description(self) -> &'static str {
        match self {
            Main => "the main context",
            Events => "`events`",
            Http => "`http`",
            Server => "an http `server`",
            Location => "`location`",
            If => "a location's `if`",
            ServerIf => "a server's `if`",
            LimitExcept => "`limit_except`",
            Upstream => "an http `upstream`",
            Stream => "`stream`",
            StreamServer => "a stream `server`",
            StreamUpstream => "a stream `upstream`",
        }
    }
}

/// Expands to the names of these directives in the modules for FastCGI, uwsgi and SCGI.
macro_rules! cgi_names {
    ($($suffix:ident)+) => {
        concat!($(" fastcgi_", stringify!($suffix), " uwsgi_", stringify!($suffix), " scgi_", stringify!($suffix)),+)
    };
}

/// Like [`cgi_names`], but also with their names in the module `proxy`.
macro_rules! upstream_names {
    ($($suffix:ident)+) => {
        concat!(cgi_names!($($suffix)+), $(" proxy_", stringify!($suffix)),+)
    };
}

pub(super) use {cgi_names, upstream_names};

// Shorthands for the rows of the table. `BOTH` means both `http` and `stream`.
pub const HTTP_SERVERS: &[Context] = &[Http, Server];
pub const HTTP: &[Context] = &[Http, Server, Location];
pub const HTTP_IF: &[Context] = &[Http, Server, Location, If];
pub const HTTP_ANY_IF: &[Context] = &[Http, Server, Location, If, ServerIf];
pub const HTTP_LIMIT_EXCEPT: &[Context] = &[Http, Server, Location, LimitExcept];
pub const REWRITE: &[Context] = &[Server, Location, If, ServerIf];
pub const STREAM: &[Context] = &[Stream, StreamServer];
pub const BOTH: &[Context] = &[Http, Server, Location, Stream, StreamServer];
pub const BOTH_SERVERS: &[Context] = &[Http, Server, Stream, StreamServer];
pub const BOTH_TOPS: &[Context] = &[Http, Stream];
pub const UPSTREAMS: &[Context] = &[Upstream, StreamUpstream];
#[rustfmt::skip]
pub const ANYWHERE: &[Context] = &[
    Main, Events, Http, Server, Location, If, ServerIf, LimitExcept, Upstream, Stream, StreamServer, StreamUpstream,
];

pub const ONE: Syntax = Syntax::Simple(1..=1);
pub const ONE_OR_MORE: Syntax = Syntax::Simple(1..=usize::MAX);
pub const ANY_ARGS: Syntax = Syntax::Simple(0..=usize::MAX);

pub const TUNING: Support = Support::Harmless("is tuning, and has no effect");
pub const UNUSED: Support = Support::Harmless(
    "belongs to a feature that evenkeel does not have, and has no effect by itself",
);
