//! The format of a file in the cache's directory: the body, its metadata, and a footer.
//!
//! The metadata comes last, so that a body can be written before its length is known, and so that a
//! file which was cut short has no footer. The footer has the lengths and the checksums of the
//! other two parts. A new format needs a new [`MAGIC`], which turns the old files into misses.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytes::{Buf, BufMut};

use super::entry::{Freshness, Key, Metadata, UnixMillis};
use crate::wire::http::{
    Framing,
    encode::{Case, HeadWriter},
    parse,
};

/// The length and the checksum of a body.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct BodySum {
    pub length: u64,
    crc: u32,
}

impl BodySum {
    pub fn add(&mut self, data: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(data);
        self.crc = hasher.finalize();
        self.length += data.len() as u64;
    }
}

/// Writes the metadata and the footer behind the body, in place of any that are there.
pub fn write_metadata(file: &File, metadata: &Metadata, body: BodySum) -> io::Result<()> {
    let Metadata { key, vary, variant, generation, freshness, head } = metadata;
    let mut output = Vec::new();
    output.put_u64(*generation);
    let Freshness { generated, fresh_until, while_revalidating_until, if_error_until, .. } =
        freshness;
    for time in [generated, fresh_until, while_revalidating_until, if_error_until] {
        output.put_u64(time.0);
    }
    output.put_u8(freshness.must_revalidate.into());
    for text in [&key.text, &key.qualifier, vary, variant] {
        output.put_u64(text.len() as u64);
        output.put_slice(text);
    }
    let mut writer = HeadWriter::response(&mut output, Case::Preserved, head);
    let length = head.headers.content_length().ok().flatten();
    writer.fields(head.headers.iter(), length.map(Framing::Length));
    writer.finish();

    let crc = crc32fast::hash(&output);
    output.put_u64(body.length);
    output.put_u32(body.crc);
    output.put_u32(crc);
    output.put_slice(MAGIC);
    file.write_all_at(&output, body.length)?;
    file.set_len(body.length + output.len() as u64)
}

/// Reads the metadata of a file of `size` bytes. Returns `None` if the file is torn or foreign.
pub fn read_metadata(file: &File, size: u64) -> Option<(Metadata, BodySum)> {
    let footer_start = size.checked_sub(FOOTER_SIZE as u64)?;
    let mut footer = [0; FOOTER_SIZE];
    file.read_exact_at(&mut footer, footer_start).ok()?;
    let mut footer = footer.strip_suffix(MAGIC)?;
    let body = BodySum { length: footer.try_get_u64().ok()?, crc: footer.try_get_u32().ok()? };
    let length = footer_start.checked_sub(body.length).filter(|&length| length <= MAX_METADATA)?;
    let mut bytes = vec![0; length.try_into().ok()?];
    file.read_exact_at(&mut bytes, body.length).ok()?;
    if crc32fast::hash(&bytes) != footer.try_get_u32().ok()? {
        return None;
    }
    Some((parse_metadata(&bytes)?, body))
}

pub fn parse_metadata(mut input: &[u8]) -> Option<Metadata> {
    let generation = input.try_get_u64().ok()?;
    let mut time = || input.try_get_u64().ok().map(UnixMillis);
    let freshness = Freshness {
        generated: time()?,
        fresh_until: time()?,
        while_revalidating_until: time()?,
        if_error_until: time()?,
        must_revalidate: input.try_get_u8().ok()? != 0,
    };
    let mut text = || {
        let length = usize::try_from(input.try_get_u64().ok()?).ok()?;
        input.split_off(..length).map(Vec::from)
    };
    let key = Key { text: text()?, qualifier: text()? };
    let vary = text()?;
    let variant = text()?;
    let head = parse::response(input).ok()??;
    Some(Metadata { key, vary, variant, generation, freshness, head })
}

/// Reads the body in pieces, and gives each to `keep`. Returns whether the body is intact.
pub fn read_body(file: &File, expected: BodySum, mut keep: impl FnMut(&[u8])) -> bool {
    let mut sum = BodySum::default();
    let mut buffer = vec![0; expected.length.min(PIECE).try_into().unwrap_or_default()];
    while sum.length < expected.length {
        buffer.truncate((expected.length - sum.length).try_into().unwrap_or(usize::MAX));
        if file.read_exact_at(&mut buffer, sum.length).is_err() {
            return false;
        }
        sum.add(&buffer);
        keep(&buffer);
    }
    sum == expected
}

const MAGIC: &[u8] = b"evenkeel cache 1";
const FOOTER_SIZE: usize = 8 + 4 + 4 + MAGIC.len();

/// More than the largest head of a response, together with a key and a variant of the same size.
const MAX_METADATA: u64 = 64 << 20;

const PIECE: u64 = 256 << 10;
