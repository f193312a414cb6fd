//! Requests that evenkeel makes itself, on behalf of a client's request.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use futures_util::future::LocalBoxFuture;

use super::{client::Client, response::Response, transaction::Transaction};
use crate::{config::InternalTarget, proxy::WorkerListener};

/// A copy of a request that borrows nothing from it. So it can be used in a body, or in a task that
/// outlives the client's connection.
pub struct Detached {
    pub client: Rc<Client>,
    /// The config generation that the original runs under.
    pub listener: Rc<WorkerListener>,
    pub transaction: Transaction,
    pub has_passed_auth_request: bool,
    pub run_subrequest: RunSubrequest,
}

/// A request to evenkeel's own routes.
pub struct Subrequest {
    pub request: Detached,
    pub target: InternalTarget,
    /// Set for a server-side include, whose response passes the filters that change a body.
    pub inclusion: Option<Inclusion>,
}

/// Resolves to the subrequest's final state, and to its response unless a rule said to close.
pub type SubrequestFuture = LocalBoxFuture<'static, (Transaction, Option<Response>)>;

/// The pipeline passes this to its phases, so that they need not import it.
pub type RunSubrequest = fn(Subrequest) -> SubrequestFuture;

/// The place of a response within a page that has server-side includes.
#[derive(Clone, Default)]
pub struct Inclusion {
    pub page: Rc<PageState>,
    depth: u8,
}

/// What a page shares with all that it includes.
#[derive(Default)]
pub struct PageState {
    pub variables: RefCell<HashMap<Vec<u8>, Vec<u8>>>,
    includes: Cell<u16>,
}

impl Inclusion {
    /// Counts one more include, and fails if the page has too many.
    pub fn count(&self) -> Result<(), &'static str> {
        if self.depth >= MAX_DEPTH || self.page.includes.get() >= MAX_INCLUDES {
            return Err("the includes are too many, or are nested too deeply");
        }
        self.page.includes.update(|count| count + 1);
        Ok(())
    }

    #[must_use]
    pub fn nested(&self) -> Self {
        Self { page: self.page.clone(), depth: self.depth + 1 }
    }
}

// These end a page that includes itself, once or many times over.
const MAX_DEPTH: u8 = 16;
const MAX_INCLUDES: u16 = 1024;
