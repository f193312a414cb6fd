//! `GET /tail`, which streams a line of JSON for each request, query, connection and flow.

use std::{
    cell::Cell,
    convert::Infallible,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame};
use tokio::{
    sync::mpsc,
    time::{Instant, Interval, MissedTickBehavior},
};

use crate::{
    config::{ConfigDuration, Network, closest_match},
    server::{
        State,
        snapshot::Snapshot,
        tails::{Attachment, MAX_TAILS},
    },
    session::{
        SessionOutcome, StatusFilter, Tail, TailFilter,
        pairs::{decode_query_value, split_query},
    },
};

#[derive(Debug, thiserror::Error)]
pub enum TailError {
    #[error(
        "expected a query with any of `listener`, `route`, `status`, `client` and `slower_than`, each at most once"
    )]
    BadQuery,
    #[error("invalid `{0}`: {1}")]
    BadValue(&'static str, String),
    #[error("no listener has that name; `evenkeel status` lists them")]
    NoListener,
    #[error("no route has that label or name{}", .0.as_ref().map(|name| format!("; did you mean `{name}`?")).unwrap_or_default())]
    NoRoute(Option<String>),
    #[error("{MAX_TAILS} tails are running already")]
    TooMany,
    #[error("the server is shutting down, or is busy with a reload")]
    NotStarted,
}

/// The body of the response. It ends when the admin token changes.
pub struct TailBody {
    attachment: Attachment,
    lines: mpsc::Receiver<Vec<u8>>,
    /// An empty line is sent at each tick, because only a write shows that the client has left.
    heartbeat: Interval,
    is_authorised: Box<dyn Fn() -> bool>,
    /// When the client last had room for more. The connection's timeout counts from then.
    last_progress: Rc<Cell<Instant>>,
}

impl TailError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadQuery | Self::BadValue(..) => StatusCode::BAD_REQUEST,
            Self::NoListener | Self::NoRoute(_) => StatusCode::NOT_FOUND,
            Self::TooMany | Self::NotStarted => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// Attaches a tail with the filter in `query`, and returns once every worker writes to it.
pub async fn start(
    state: &Arc<State>,
    query: &str,
    is_authorised: Box<dyn Fn() -> bool>,
    last_progress: Rc<Cell<Instant>>,
) -> Result<TailBody, TailError> {
    let filter = parse_filter(query)?;
    check_names(&filter, &state.snapshot.load())?;
    let (tail, lines) = Tail::new(filter);
    let (attachment, started) = state.tails.attach(tail).ok_or(TailError::TooMany)?;
    tokio::time::timeout(START_TIMEOUT, started)
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or(TailError::NotStarted)?;
    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Ok(TailBody { attachment, lines, heartbeat, is_authorised, last_progress })
}

impl Body for TailBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.last_progress.set(Instant::now());
        if !(self.is_authorised)() {
            return Poll::Ready(None);
        }
        let data = if self.heartbeat.poll_tick(cx).is_ready() {
            match self.attachment.tail.take_dropped() {
                0 => b"\n".to_vec(),
                dropped => format!("{{\"dropped\":{dropped}}}\n").into(),
            }
        } else {
            let mut lines = Vec::new();
            ready!(self.lines.poll_recv_many(cx, &mut lines, LINES_PER_FRAME));
            lines.concat()
        };
        Poll::Ready(Some(Ok(Frame::data(data.into()))))
    }
}

/// Rejects unknown and repeated parameters, so that a mistyped filter does not match everything.
pub fn parse_filter(query: &str) -> Result<TailFilter, TailError> {
    let mut filter = TailFilter::default();
    for pair in split_query(query.as_bytes()).filter(|pair| !pair.name().is_empty()) {
        let value = decode_query_value(pair.value().ok_or(TailError::BadQuery)?);
        let items = || value.split(',').map(|item| item.trim().to_owned());
        match pair.name() {
            b"listener" if filter.listener.is_none() => filter.listener = Some(value),
            b"route" if filter.route.is_none() => filter.route = Some(value),
            b"status" if filter.statuses.is_empty() => {
                filter.statuses = items().map(parse_status).collect::<Result<_, _>>()?;
            }
            b"client" if filter.clients.is_none() => {
                let networks: Result<_, _> = items().map(Network::try_from).collect();
                filter.clients = Some(networks.map_err(bad_value("client"))?);
            }
            b"slower_than" if filter.slower_than.is_none() => {
                let time = ConfigDuration::try_from(value).map_err(bad_value("slower_than"))?;
                filter.slower_than = Some(time.0);
            }
            _ => return Err(TailError::BadQuery),
        }
    }
    Ok(filter)
}

fn parse_status(text: String) -> Result<StatusFilter, TailError> {
    if text.starts_with(|first: char| first.is_ascii_alphabetic()) {
        if SessionOutcome::is_label(&text) {
            return Ok(StatusFilter::Outcome(text));
        }
        let expected = "expected a status such as 404 or 5xx, a DNS response code, or an outcome such as `reset`";
        return Err(bad_value("status")(expected));
    }
    text.try_into().map(StatusFilter::Status).map_err(bad_value("status"))
}

fn bad_value<E: ToString>(name: &'static str) -> impl Fn(E) -> TailError {
    move |error| TailError::BadValue(name, error.to_string())
}

/// Fails if the filter names a listener or a route that does not exist.
fn check_names(filter: &TailFilter, snapshot: &Snapshot) -> Result<(), TailError> {
    let listeners = snapshot.listeners.iter().filter(|listener| filter.includes(&listener.name));
    let routes: Vec<_> = listeners.flat_map(|listener| listener.router.contexts.iter()).collect();
    if routes.is_empty() {
        return Err(TailError::NoListener);
    }
    match &filter.route {
        Some(name) if !routes.iter().any(|route| route.has_name(name)) => {
            let names = routes.iter().filter_map(|route| route.name.as_deref());
            Err(TailError::NoRoute(closest_match(name, names).map(str::to_owned)))
        }
        _ => Ok(()),
    }
}

/// This is shorter than the time for which `evenkeel tail` waits, so that it gets the reason.
const START_TIMEOUT: Duration = Duration::from_secs(8);

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

const LINES_PER_FRAME: usize = 64;
