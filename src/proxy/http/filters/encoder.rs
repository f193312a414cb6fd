//! One interface to the encoders of gzip, Brotli and Zstandard. No I/O.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};

use crate::config::Coding;

pub enum Encoder {
    Gzip(Box<GzEncoder<Vec<u8>>>),
    #[cfg(feature = "brotli")]
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    #[cfg(feature = "zstd")]
    Zstd(Box<zstd::Encoder<'static, Vec<u8>>>),
}

/// What ended a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchEnd {
    Full,
    SourcePaused,
    SourceEnded,
}

/// The encoder, unless the body has ended, and the compressed bytes.
pub type Output = io::Result<(Option<Encoder>, Vec<u8>)>;

impl Encoder {
    pub fn new(coding: Coding, level: u32) -> io::Result<Self> {
        Ok(match coding {
            Coding::Gzip => Self::Gzip(GzEncoder::new(Vec::new(), Compression::new(level)).into()),
            #[cfg(feature = "brotli")]
            Coding::Brotli => {
                // The buffer size 0 selects the crate's default.
                Self::Brotli(
                    brotli::CompressorWriter::new(Vec::new(), 0, level, WINDOW_BITS).into(),
                )
            }
            #[cfg(feature = "zstd")]
            Coding::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), level.cast_signed())?;
                encoder.window_log(WINDOW_BITS)?;
                Self::Zstd(encoder.into())
            }
            #[cfg(not(all(feature = "brotli", feature = "zstd")))]
            _ => return Err(io::ErrorKind::Unsupported.into()),
        })
    }

    pub fn encode(mut self, batch: &[u8], end: BatchEnd) -> Output {
        self.input().write_all(batch)?;
        match end {
            BatchEnd::Full => {}
            BatchEnd::SourcePaused => self.input().flush()?,
            BatchEnd::SourceEnded => return Ok((None, self.finish()?)),
        }
        let output = std::mem::take(self.output());
        Ok((Some(self), output))
    }

    fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::Gzip(encoder) => encoder,
            #[cfg(feature = "brotli")]
            Self::Brotli(encoder) => encoder,
            #[cfg(feature = "zstd")]
            Self::Zstd(encoder) => encoder,
        }
    }

    fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Gzip(encoder) => encoder.get_mut(),
            #[cfg(feature = "brotli")]
            Self::Brotli(encoder) => encoder.get_mut(),
            #[cfg(feature = "zstd")]
            Self::Zstd(encoder) => encoder.get_mut(),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(encoder) => encoder.finish(),
            #[cfg(feature = "brotli")]
            Self::Brotli(encoder) => Ok(encoder.into_inner()),
            #[cfg(feature = "zstd")]
            Self::Zstd(encoder) => encoder.finish(),
        }
    }
}

/// A window of 256 KiB covers most pages. Both sides need several times that much memory for each
/// response.
#[cfg(any(feature = "brotli", feature = "zstd"))]
const WINDOW_BITS: u32 = 18;
