//! One HTTP request of any version, and the outcomes that are allowed for it.

use std::{
    fmt::Debug,
    mem,
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use fastrand::Rng;
use http::response::Parts;

use super::Client;
use crate::{disruptions::Snapshot, kit::Message, transfer::Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Http1,
    Http2,
    FastCgi,
    /// Both the request's body and the response are buffered.
    Buffered,
    MemoryCache,
    DiskCache,
    Sticky,
}

pub struct Call<'a> {
    pub route: Route,
    pub transfer: Transfer,
    pub method: &'static str,
    /// The client disconnects midway. If that left data on the upstream connection, its next
    /// request would fail.
    pub is_abandoned: bool,
    /// How long the client waits before it reads the response's body.
    pub stall: Duration,
    since: Snapshot<'a>,
}

/// The part of a response that has arrived.
#[derive(Default)]
pub struct PartialResponse {
    pub status: Option<u16>,
    /// The headers, and the start of the body.
    pub message: Message,
}

/// Tells whether the old process of an upgrade may have closed a connection as idle.
pub struct IdleTimer<'a> {
    pub opened: Snapshot<'a>,
    previous_request: Instant,
    request: Instant,
}

impl Route {
    /// The routes that need no session.
    pub const ALL: &[Self] = &[
        Self::Http1,
        Self::Http2,
        Self::FastCgi,
        Self::Buffered,
        Self::MemoryCache,
        Self::DiskCache,
    ];

    fn prefix(self) -> &'static str {
        match self {
            Self::Http1 => "/http1",
            Self::Http2 => "/http2",
            Self::FastCgi => "/fastcgi",
            Self::Buffered => "/buffered",
            Self::MemoryCache => "/cache/memory",
            Self::DiskCache => "/cache/disk",
            Self::Sticky => "/sticky",
        }
    }

    fn is_cached(self) -> bool {
        matches!(self, Self::MemoryCache | Self::DiskCache)
    }
}

impl<'a> Call<'a> {
    pub fn new(
        client: &Client<'a>,
        method: &'static str,
        route: Route,
        transfer: Transfer,
    ) -> Self {
        let up = if method == "GET" { 0 } else { transfer.up };
        Self {
            route,
            transfer: Transfer { up, ..transfer },
            method,
            is_abandoned: false,
            stall: Duration::ZERO,
            since: client.snapshot(),
        }
    }

    pub fn random(client: &mut Client<'a>) -> Self {
        let random = &mut client.random;
        let route = *random.choice(client.shared.routes).unwrap();
        let (method, transfer) = if route.is_cached() {
            // All clients ask for the same few responses, so that they meet at the cache lock.
            ("GET", Transfer::random(&mut Rng::with_seed(random.u64(..CACHED_RESPONSES))))
        } else {
            (["GET", "PUT", "POST"][random.usize(..3)], Transfer::random(random))
        };
        let is_abandoned = random.u8(..25) == 0;
        // A large response fills the window of an HTTP/2 stream, and is then buffered.
        let stall = Duration::from_millis(if transfer.down > 100_000 { 50 } else { 0 });
        Self { is_abandoned, stall, ..Self::new(client, method, route, transfer) }
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.route.prefix(), self.transfer)
    }

    /// Returns whether the request succeeded, and panics if it failed in a way that is not allowed.
    #[track_caller]
    pub fn check_outcome(
        &self,
        client: &Client<'_>,
        seen: &PartialResponse,
        end: &Result<(), impl Debug>,
    ) -> bool {
        let Self { transfer, method, route, since, .. } = self;
        let what = format!("{method} {}: {:?}, {end:?}", self.path(), seen.status);
        let is_in_memory = transfer.up <= BODY_IN_MEMORY;
        let is_repeatable = *method != "POST" && (is_in_memory || *route == Route::Buffered);
        // FastCGI buffers a body whose length is not known in advance.
        let may_need_file = !is_in_memory && matches!(route, Route::Buffered | Route::FastCgi);
        match seen.status {
            Some(200) => {
                self.check_receipt(client, seen);
                let is_whole = transfer.is_answered_by(&seen.message.body);
                assert!(is_whole || end.is_err(), "a truncated response looks complete: {what}");
                if end.is_ok() {
                    client.count_success(transfer.up + transfer.down);
                    return true;
                }
            }
            Some(500) if may_need_file && since.has_disk_been_full() => {
                client.shared.refused_uploads.fetch_add(1, SeqCst);
                return false;
            }
            Some(status) => assert!(status == 502 && !is_repeatable, "{what}"),
            // If the response broke off, the reset may have arrived before the client read the
            // head.
            None => assert!(!is_repeatable || transfer.down > 0, "{what}"),
        }
        client.count_loss(since, seen.upstream(), what);
        false
    }

    #[track_caller]
    fn check_receipt(&self, client: &Client<'_>, seen: &PartialResponse) {
        let (transfer, ip) = seen.message.header("x-receipt").unwrap().split_once(' ').unwrap();
        assert_eq!(transfer, self.transfer.to_string(), "the response is for another request");
        if !self.route.is_cached() {
            assert_eq!(ip, client.ip.to_string(), "the response is for another client");
        }
    }
}

impl PartialResponse {
    pub fn set_head(&mut self, head: &Parts) {
        self.status = Some(head.status.as_u16());
        for (name, value) in &head.headers {
            self.message.headers.push((name.to_string(), value.to_str().unwrap().to_owned()));
        }
    }

    pub fn upstream(&self) -> Option<usize> {
        self.message.header("x-upstream").map(|name| name.parse().unwrap())
    }
}

impl<'a> IdleTimer<'a> {
    /// Call this before the connection is opened.
    pub fn start(client: &Client<'a>) -> Self {
        let now = Instant::now();
        Self { opened: client.snapshot(), previous_request: now, request: now }
    }

    pub fn begin_request(&mut self) {
        self.previous_request = mem::replace(&mut self.request, Instant::now());
    }

    /// The client cannot tell when the balancer finished the previous response, so this counts
    /// from the start of that request.
    pub fn may_have_expired(&self) -> bool {
        self.opened.has_upgraded() && self.previous_request.elapsed() >= IDLE_WHILE_DRAINING
    }
}

/// The number of responses that random requests ask each cache for.
const CACHED_RESPONSES: u64 = 100;

/// How much of a request's body the balancer keeps in memory, for a retry or as a buffer.
const BODY_IN_MEMORY: usize = 64 << 10;

/// How long a process that is shutting down keeps an idle HTTP connection.
const IDLE_WHILE_DRAINING: Duration = Duration::from_secs(1);
