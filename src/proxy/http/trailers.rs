//! `response_trailers`. Their values are evaluated only when the body has ended, so that they can
//! tell its size or how long it took.
//!
//! A body has no access to the session. So at its end it pauses, and the task that sends it, which
//! has the session, supplies the values.

use std::{
    cell::Cell,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::StatusCode;

use super::body::{Body, BodyStream, Frame, PolledFrame};
use crate::{
    config::Statuses,
    router::{HeaderPlan, HeaderValue},
    session::Session,
    wire::http::{Headers, ListedNames, OwnedName},
};

pub struct AddedTrailers {
    tables: Arc<[(HeaderPlan, Option<Statuses>)]>,
    status: StatusCode,
    state: Cell<State>,
}

#[derive(Default)]
enum State {
    Streaming,
    /// The body has ended with these trailers of its own.
    Wanted(Box<Headers>),
    Supplied(Box<Headers>),
    #[default]
    Sent,
}

impl AddedTrailers {
    /// Wraps `body`, and returns the handle for its sender. Returns `None` if no table applies.
    pub fn attach(
        tables: &Arc<[(HeaderPlan, Option<Statuses>)]>,
        status: StatusCode,
        body: &mut Body,
    ) -> Option<Rc<Self>> {
        let added =
            Rc::new(Self { tables: tables.clone(), status, state: State::Streaming.into() });
        let _ = added.lines().next()?;
        *body = Body::stream(WithTrailers { source: std::mem::take(body), added: added.clone() });
        Some(added)
    }

    pub fn names(&self) -> ListedNames {
        ListedNames::of(self.lines().map(|(name, _)| name.as_bytes()))
    }

    /// Evaluates the trailers, if the body has ended and waits for them.
    pub fn supply(&self, cx: &Context<'_>, session: &Session) {
        let mut trailers = match self.state.take() {
            State::Wanted(trailers) => trailers,
            other => return self.state.set(other),
        };
        session.record_response_trailers(&trailers);
        for (name, value) in self.lines() {
            if let HeaderValue::Template(template) = value {
                trailers.append_with(name, |into| session.render_header(template, into));
                // The template of a later trailer may read this one.
                session.record_response_trailers(&trailers);
            }
        }
        self.state.set(State::Supplied(trailers));
        cx.waker().wake_by_ref();
    }

    fn lines(&self) -> impl Iterator<Item = &(OwnedName, HeaderValue)> {
        let applies = |(_, statuses): &&(_, Option<Statuses>)| {
            statuses.as_ref().is_none_or(|statuses| statuses.contains(self.status))
        };
        self.tables.iter().filter(applies).flat_map(|(plan, _)| &plan.added)
    }
}

struct WithTrailers {
    source: Body,
    added: Rc<AddedTrailers>,
}

impl BodyStream for WithTrailers {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let own = match self.added.state.take() {
            State::Streaming => {
                self.added.state.set(State::Streaming);
                match ready!(self.source.poll_frame(cx)) {
                    None => Box::default(),
                    Some(Ok(Frame::Trailers(own))) => own,
                    frame => return Poll::Ready(frame),
                }
            }
            State::Wanted(own) => own,
            State::Supplied(all) if all.iter().next().is_some() => {
                return Poll::Ready(Some(Ok(Frame::Trailers(all))));
            }
            State::Supplied(_) | State::Sent => return Poll::Ready(None),
        };
        self.added.state.set(State::Wanted(own));
        Poll::Pending
    }

    fn is_end(&self) -> bool {
        false
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.source.read_ahead(cx);
    }
}
