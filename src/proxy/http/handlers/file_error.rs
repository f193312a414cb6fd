//! Logs why a file or a directory cannot be served, with the path that was tried, and chooses the
//! status for that.

use std::io::{
    self,
    ErrorKind::{InvalidFilename, NotADirectory, NotFound, PermissionDenied, ResourceBusy},
};

use http::StatusCode;

use crate::{
    net::descriptors,
    observe::Severity,
    proxy::http::{context::RequestContext, disk::RootedPath},
    session::{ErrorEntry, ErrorKind, Escaped, NginxErrno},
};

/// What was to be done with a path.
#[derive(Clone, Copy)]
pub enum Operation {
    Open,
    List,
}

#[cold]
pub fn report(
    context: &RequestContext<'_>,
    path: &RootedPath,
    operation: Operation,
    error: &io::Error,
) -> StatusCode {
    descriptors::report_if_exhausted(error);
    let (kind, status) = match error.kind() {
        NotFound | NotADirectory | InvalidFilename => {
            (ErrorKind::MissingFile, StatusCode::NOT_FOUND)
        }
        PermissionDenied => (ErrorKind::UnreadableFile, StatusCode::FORBIDDEN),
        ResourceBusy => (ErrorKind::UnreadableFile, StatusCode::SERVICE_UNAVAILABLE),
        _ if error.raw_os_error() == Some(libc::ELOOP) => {
            (ErrorKind::UnreadableFile, StatusCode::FORBIDDEN)
        }
        _ => (ErrorKind::UnreadableFile, StatusCode::INTERNAL_SERVER_ERROR),
    };
    let (action, call) = match operation {
        Operation::Open => ("open the file", "open()"),
        Operation::List => ("list the directory", "opendir()"),
    };
    let path = path.as_path();
    let message = format_args!("cannot {action}: {error}");
    let nginx = format_args!("{call} \"{}\" failed ({})", Escaped::path(path), NginxErrno(error));
    context.log_error(ErrorEntry::new(kind, &message).nginx(&nginx).path(path));
    status
}

/// Like [`report`], for a path at which there is nothing, or not the right kind of file.
pub fn report_missing(context: &RequestContext<'_>, path: &RootedPath) -> StatusCode {
    report(context, path, Operation::Open, &io::Error::from_raw_os_error(libc::ENOENT))
}

/// Like [`report`], for a directory that has no index file and must not be listed.
#[cold]
pub fn report_no_index(context: &RequestContext<'_>, directory: &RootedPath) -> StatusCode {
    let path = directory.as_path();
    let message = "the directory has no index file, and `listing` is off";
    let nginx = format_args!("directory index of \"{}/\" is forbidden", Escaped::path(path));
    context
        .log_error(ErrorEntry::new(ErrorKind::UnreadableFile, &message).nginx(&nginx).path(path));
    StatusCode::FORBIDDEN
}

/// Logs that no candidate of `try` exists. `first` is the first of them. nginx has no such line.
#[cold]
pub fn report_no_candidate(context: &RequestContext<'_>, first: &RootedPath) {
    let entry = ErrorEntry::new(ErrorKind::MissingFile, &"none of the files in `try` exists");
    context.log_error(entry.severity(Severity::MINOR_FAILURE).path(first.as_path()));
}
