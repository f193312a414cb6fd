//! The bodies of requests and responses. A body is pulled frame by frame, so it moves at the pace
//! of its receiver.

mod chain;
mod copies;
mod file;
mod range;
mod request;
mod spool;
mod stream;
mod temp_file;

pub use chain::Chain;
pub use file::FileBody;
pub use request::{RequestBody, UploadState};
pub use stream::{Body, BodyStream, FileRange, Frame, PolledFrame};
pub use temp_file::TempFile;
