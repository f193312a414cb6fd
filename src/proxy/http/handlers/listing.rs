//! `files.listing`: lists a directory, in the formats of nginx's `autoindex`.

use std::{
    fs,
    io::{self, Write},
    os::unix::ffi::OsStringExt,
    time::SystemTime,
};

use http::StatusCode;
use jiff::{Timestamp, tz::TimeZone};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::file_error::{self, Operation};
use crate::{
    config::{Listing, ListingFormat},
    observe::local_time,
    proxy::http::{
        context::{Outcome, RequestContext},
        disk::RootedPath,
        response::Response,
    },
    runtime::BlockingPool,
    session::{
        Escape,
        pairs::{Matching, query_value},
    },
    wire::http::MAX_DATE,
};

struct DirectoryEntry {
    name: Vec<u8>,
    kind: Kind,
    size: u64,
    modified: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Directory,
    File,
    Other,
}

pub async fn run(
    context: &RequestContext<'_>,
    listing: &Listing,
    directory: RootedPath,
) -> Outcome {
    let callback = match listing.format {
        ListingFormat::Jsonp => callback(context.request().query())?,
        _ => None,
    };
    let content_type = match listing.format {
        ListingFormat::Html => "text/html",
        ListingFormat::Xml => "text/xml; charset=utf-8",
        ListingFormat::Jsonp if callback.is_some() => "application/javascript",
        ListingFormat::Json | ListingFormat::Jsonp => "application/json",
    };
    let (listing, path) = (listing.clone(), context.request().path().to_vec());
    let listed = directory.clone();
    let render = move || {
        let entries = read(&directory)?;
        let mut page = Vec::new();
        match listing.format {
            ListingFormat::Html => write_html(&entries, &listing, &path, &mut page)?,
            ListingFormat::Xml => write_xml(&entries, &mut page)?,
            _ => write_json(&entries, callback.as_deref(), &mut page)?,
        }
        io::Result::Ok(page)
    };
    let page = BlockingPool::Disk.run(render).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let page =
        page.map_err(|error| file_error::report(context, &listed, Operation::List, &error))?;
    Ok(Response::local(StatusCode::OK, Some(content_type.as_bytes()), page))
}

/// Returns the name of the function that a JSONP request asks for.
fn callback(query: &[u8]) -> Result<Option<String>, StatusCode> {
    let name = query_value(query, "callback", Matching::IgnoreCase).unwrap_or_default();
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    if name.len() > MAX_CALLBACK || !name.iter().all(is_in_name) {
        return Err(StatusCode::BAD_REQUEST);
    }
    Ok((!name.is_empty()).then(|| String::from_utf8_lossy(name).into()))
}

/// Returns the entries that are not hidden, sorted with directories first.
fn read(directory: &RootedPath) -> io::Result<Vec<DirectoryEntry>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory.as_path())? {
        let entry = entry?;
        let name = entry.file_name().into_vec();
        if name.starts_with(b".") {
            continue;
        }
        if entries.len() == MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")));
        }
        // A link that is broken, or that may not be followed, is described as the link that it is.
        let target = directory.join(&name).and_then(|path| path.metadata().ok());
        let Some(status) = target.or_else(|| entry.metadata().ok()) else { continue };
        let kind = match status.file_type() {
            kind if kind.is_dir() => Kind::Directory,
            kind if kind.is_file() => Kind::File,
            _ => Kind::Other,
        };
        let age = status.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let modified = Timestamp::from_second(age.as_secs().min(MAX_DATE).cast_signed());
        let modified = modified.unwrap_or(Timestamp::UNIX_EPOCH);
        entries.push(DirectoryEntry { name, kind, size: status.len(), modified });
    }
    let is_file = |entry: &DirectoryEntry| entry.kind != Kind::Directory;
    entries.sort_by(|one, other| (is_file(one), &one.name).cmp(&(is_file(other), &other.name)));
    Ok(entries)
}

fn write_html(
    entries: &[DirectoryEntry],
    listing: &Listing,
    path: &[u8],
    page: &mut Vec<u8>,
) -> io::Result<()> {
    const IN_LINK: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let path = escaped(Escape::NamedHtml, path);
    write!(page, "<html>\r\n<head><title>Index of {path}</title></head>\r\n<body>\r\n")?;
    write!(page, "<h1>Index of {path}</h1><hr><pre><a href=\"../\">../</a>\r\n")?;
    for DirectoryEntry { name, kind, size, modified } in entries {
        let slash = if *kind == Kind::Directory { "/" } else { "" };
        let mut shown = String::from_utf8_lossy(name).into_owned() + slash;
        if shown.chars().count() > NAME_WIDTH {
            shown = shown.chars().take(NAME_WIDTH - "..>".len()).chain("..>".chars()).collect();
        }
        let padding = NAME_WIDTH - shown.chars().count();
        let (link, shown) =
            (percent_encode(name, IN_LINK), escaped(Escape::NamedHtml, shown.as_bytes()));
        let time = if listing.local_time {
            local_time(*modified)
        } else {
            modified.to_zoned_datetime(TimeZone::UTC)
        };
        let time = time.strftime("%d-%b-%Y %H:%M");
        let (size, width) = match (kind, listing.round_sizes) {
            (Kind::Directory, true) => ("-".to_owned(), ROUNDED_SIZE_WIDTH),
            (Kind::Directory, false) => ("-".to_owned(), SIZE_WIDTH),
            (_, true) => (rounded(*size), ROUNDED_SIZE_WIDTH),
            (_, false) => (size.to_string(), SIZE_WIDTH),
        };
        write!(
            page,
            "<a href=\"{link}{slash}\">{shown}</a>{:padding$} {time} {size:>width$}\r\n",
            ""
        )?;
    }
    write!(page, "</pre><hr></body>\r\n</html>\r\n")
}

fn rounded(size: u64) -> String {
    let (unit, letter) = match size {
        ..10_000 => return size.to_string(),
        10_000..0x10_0000 => (1 << 10, 'K'),
        0x10_0000..0x4000_0000 => (1 << 20, 'M'),
        _ => (1 << 30, 'G'),
    };
    format!("{}{letter}", size.saturating_add(unit / 2) / unit)
}

fn write_json(
    entries: &[DirectoryEntry],
    callback: Option<&str>,
    page: &mut Vec<u8>,
) -> io::Result<()> {
    if let Some(callback) = callback {
        // The comment keeps a client from choosing the first bytes of the response.
        write!(page, "/* callback */\r\n{callback}(")?;
    }
    write!(page, "[")?;
    for (index, DirectoryEntry { name, kind, size, modified }) in entries.iter().enumerate() {
        let comma = if index > 0 { "," } else { "" };
        let name = escaped(Escape::Json, name);
        let time = modified.strftime("%a, %d %b %Y %H:%M:%S GMT");
        write!(page, "{comma}\r\n{{ \"name\":\"{name}\", \"type\":\"{}\", ", kind.name())?;
        write!(page, "\"mtime\":\"{time}\"")?;
        if *kind == Kind::File {
            write!(page, ", \"size\":{size}")?;
        }
        write!(page, " }}")?;
    }
    write!(page, "\r\n]{}", if callback.is_some() { ");" } else { "" })
}

fn write_xml(entries: &[DirectoryEntry], page: &mut Vec<u8>) -> io::Result<()> {
    write!(page, "<?xml version=\"1.0\"?>\r\n<list>\r\n")?;
    for DirectoryEntry { name, kind, size, modified } in entries {
        write!(page, "<{} mtime=\"{modified}\"", kind.name())?;
        if *kind == Kind::File {
            write!(page, " size=\"{size}\"")?;
        }
        write!(page, ">{}</{}>\r\n", escaped(Escape::NamedHtml, name), kind.name())?;
    }
    write!(page, "</list>\r\n")
}

fn escaped(escape: Escape, text: &[u8]) -> String {
    let mut output = Vec::new();
    escape.write(text, &mut output);
    String::from_utf8_lossy(&output).into()
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Directory => "directory",
            Self::File => "file",
            Self::Other => "other",
        }
    }
}

// The columns of the HTML are as wide as in nginx, since scripts parse them.
const NAME_WIDTH: usize = 50;
const SIZE_WIDTH: usize = 19;
const ROUNDED_SIZE_WIDTH: usize = 7;

/// The page is built in memory, and takes about 150 bytes for each entry.
const MAX_ENTRIES: usize = 100_000;

const MAX_CALLBACK: usize = 128;
