//! The file in `$request_body_file`.

use std::{path::Path, rc::Rc};

use tempfile::TempPath;

use super::Session;
use crate::runtime::drop_in_background;

/// Deletes the file once the request and its subrequests have ended, unless the path says to keep it.
pub(super) struct BodyFileGuard(Option<TempPath>);

impl Session {
    pub fn body_file(&self) -> Option<&Path> {
        self.details.get()?.body_file.get()?.0.as_deref()
    }

    pub fn set_body_file(&self, path: TempPath) {
        self.details().body_file.get_or_init(|| Rc::new(BodyFileGuard(Some(path))));
    }
}

impl Drop for BodyFileGuard {
    fn drop(&mut self) {
        drop_in_background(self.0.take());
    }
}
