//! What is counted and logged of one request, however it ends.

use std::{rc::Rc, time::Instant};

use http::{
    Request, StatusCode,
    header::{HOST, REFERER, USER_AGENT},
};

use super::{call::Call, client::Client};
use crate::{
    observe::access::{Detail, Head},
    proxy::LiveListener,
};

/// The request is over when this is dropped.
pub struct Tally {
    listener: Rc<LiveListener>,
    pub call: Rc<Call>,
    began: Instant,
    is_answered: bool,
    /// Bytes of the response's body.
    pub sent: u64,
}

impl Tally {
    pub fn begin<B>(client: &Client, call: &Rc<Call>, request: &Request<B>) -> Self {
        let began = Instant::now();
        call.visit.replace(client.listener.get().visit(client.ends.client, began, || {
            let [host, referer, user_agent] =
                [HOST, REFERER, USER_AGENT].map(|name| request.headers().get(name).cloned());
            let (method, target, version) =
                (request.method().clone(), request.uri().clone(), request.version());
            Detail::Request(
                Some(Box::new(Head { method, target, version, host, referer, user_agent })),
                None,
            )
        }));
        Self {
            listener: client.listener.clone(),
            call: call.clone(),
            began,
            is_answered: false,
            sent: 0,
        }
    }

    pub fn answer(&mut self, status: StatusCode) {
        self.is_answered = true;
        self.listener.get().counters.local().responses.count(status);
        if let Some(Detail::Request(_, logged)) =
            self.call.visit.borrow_mut().as_mut().map(|visit| &mut visit.detail)
        {
            *logged = Some(status);
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let listener = self.listener.get();
        if self.is_answered {
            listener.counters.local().durations.observe(self.began.elapsed());
        } else {
            listener.counters.local().abandoned.add(1);
        }
        if let Some(mut visit) = self.call.visit.take() {
            visit.received =
                self.call.upload.borrow().as_ref().map_or(0, |upload| upload.received.get());
            visit.sent = self.sent;
        }
    }
}

/// For a head that was answered without ever becoming a request.
pub fn unparsed(client: &Client, status: StatusCode) {
    let listener = client.listener.get();
    listener.counters.local().responses.count(status);
    drop(
        listener.visit(client.ends.client, Instant::now(), || Detail::Request(None, Some(status))),
    );
}
