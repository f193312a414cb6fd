//! `buffer_body`: holds a whole request body, in memory or else in a temporary file.

use std::{future::poll_fn, io, path::Path, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use tempfile::TempPath;

use super::{
    stream::{Body, Frame},
    temp_file::TempFile,
};
use crate::{
    config::BufferBody,
    observe::warn_throttled,
    proxy::http::error::{Failure, TransferError},
};

pub enum Spool {
    Memory(Bytes),
    File(Box<TempFile>),
}

impl Spool {
    /// Reads all of `body`. Trailers are dropped, since it is sent on with a length. `base` is the
    /// directory in which relative paths start. Also returns the path of the file, if `settings` ask
    /// for one.
    pub async fn fill(
        mut body: Body,
        settings: &BufferBody,
        base: &Path,
        timeout: Duration,
    ) -> Result<(Self, Option<TempPath>), Failure> {
        let mut file = Box::new(TempFile::new(settings.directory.as_ref(), base));
        let path = match settings.file {
            Some(_) => Some(file.create_named().await.map_err(|error| failure(&file, &error))?),
            None => None,
        };
        let mut held = Vec::new();
        loop {
            match tokio::time::timeout(timeout, poll_fn(|cx| body.poll_frame(cx))).await {
                Ok(None | Some(Ok(Frame::Trailers(_)))) => break,
                Ok(Some(Ok(Frame::Data(data)))) if held.is_empty() => held = data.into(),
                Ok(Some(Ok(Frame::Data(data)))) => held.extend_from_slice(&data),
                Ok(Some(Err(TransferError::TooLarge))) => return Err(Failure::TooLarge),
                Ok(Some(Err(_))) => return Err(Failure::BAD_REQUEST),
                Err(_) => return Err(Failure::Status(StatusCode::REQUEST_TIMEOUT)),
            }
            // Once there is a file, an upload that pauses holds next to no memory.
            let max_held = if file.len() == 0 { settings.memory() } else { MIN_WRITE };
            if held.len() > max_held {
                write(&mut file, std::mem::take(&mut held)).await?;
            }
        }
        if file.len() == 0 && path.is_none() {
            return Ok((Self::Memory(held.into()), None));
        }
        write(&mut file, held).await?;
        Ok((Self::File(file), path))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(file) => file.len(),
        }
    }

    pub fn read(&self) -> Body {
        match self {
            Self::Memory(bytes) => Body::Bytes(bytes.clone()),
            Self::File(file) => file.read_from(0).map(Body::stream).unwrap_or_default(),
        }
    }
}

async fn write(file: &mut TempFile, data: Vec<u8>) -> Result<(), Failure> {
    file.append(data.into());
    poll_fn(|cx| file.poll_written(cx)).await.map_err(|(error, _)| failure(file, &error))
}

/// Logs that `file` cannot be written, and returns what the client gets.
fn failure(file: &TempFile, error: &io::Error) -> Failure {
    warn_throttled!(directory = %file.directory().display(), "cannot buffer a request's body: {error}");
    Failure::Status(StatusCode::INTERNAL_SERVER_ERROR)
}

/// Each write runs on another thread, so smaller pieces are collected first.
const MIN_WRITE: usize = 4 << 10;
