//! A made-up client and request, for the checks of code that reads a request's variables.

use std::{rc::Rc, sync::Arc, time::Duration};

use crate::{
    config::{self, UsedBy},
    loader::LoadedConfig,
    proxy::{
        Listener, LiveListener, WorkerDrain, WorkerListener,
        http::{Client, RequestBody, Transaction, WorkerState},
    },
    server::compile_offline,
    session::Connection,
    wire::{http::parse, proxy_protocol::AddressPair},
};

/// Returns a client of an HTTP listener. Neither of them has a socket.
pub(super) fn client() -> Rc<Client> {
    thread_local! {
        static LISTENER: Arc<Listener> = listener();
    }
    let listener = LiveListener::new(LISTENER.with(WorkerListener::new));
    let addresses =
        AddressPair { client: ([192, 0, 2, 7], 4000).into(), listener: ([127, 0, 0, 1], 1).into() };
    let worker = WorkerState::new(WorkerDrain::new(Duration::ZERO), Rc::default());
    Rc::new(Client::new(Connection::new(addresses), addresses, None, listener, worker))
}

/// Returns a request with a path, a query and a cookie.
pub(super) fn transaction(client: &Client) -> Transaction {
    const HEAD: &[u8] = b"GET /dir/page.html?q=%3Cb HTTP/1.1\nHost: a.example\nCookie: c=<d>\n\n";
    let head = parse::request(HEAD).unwrap().unwrap();
    Transaction::new(client, head, Ok(RequestBody::default()))
}

fn listener() -> Arc<Listener> {
    let text = "[[listener]]\nprotocol = 'http'\nlisten = '127.0.0.1:1'\nrespond = 204";
    let config = config::toml::parse("check", text, UsedBy::Binary, &|_| None).unwrap();
    compile_offline(LoadedConfig { config, ..LoadedConfig::default() }).remove(0)
}
