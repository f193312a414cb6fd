//! A path below a root directory, and the ways to resolve it.

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    },
    path::Path,
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt as _};
use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};

use crate::{
    config::{Symlinks, Template},
    session::Session,
};

/// Where a file may be. It has three parts: the base, which the config spells out without
/// variables; the rest of the root directory, if that has variables; and the path below the root.
/// The last two have no `..`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RootedPath {
    bytes: Vec<u8>,
    base_end: usize,
    root_end: usize,
    symlinks: Symlinks,
}

impl RootedPath {
    /// Returns `None` if a variable would climb out of the directory that `root` begins with.
    pub fn new(
        root: &Template,
        session: &Session,
        directory: &Path,
        symlinks: Symlinks,
    ) -> Option<Self> {
        let path = session.text(root);
        let fixed = match root.as_literal() {
            Some(all) => all.len(),
            None => root
                .literal_prefix()
                .rfind('/')
                .map_or(usize::from(path.starts_with(b"/")), |slash| slash + 1),
        };
        let (base, root) = path.split_at_checked(fixed)?;
        // Under `sites/$host`, the host `.` would get every site's files.
        if segments(root).any(|segment| segment == b".") {
            return None;
        }
        let mut bytes = Vec::with_capacity(USUAL_LENGTH);
        if !base.starts_with(b"/") {
            let directory = directory.as_os_str().as_bytes();
            bytes.extend_from_slice(if directory.is_empty() { b"." } else { directory });
            bytes.push(b'/');
        }
        bytes.extend_from_slice(base);
        while bytes.len() > 1 && bytes.ends_with(b"/") {
            bytes.pop();
        }
        let base_end = bytes.len();
        push_segments(root, &mut bytes)?;
        Some(Self { base_end, root_end: bytes.len(), bytes, symlinks })
    }

    pub fn unconfined(path: &Template, session: &Session, directory: &Path) -> Option<Self> {
        Self::new(path, session, directory, Symlinks::Follow)
    }

    /// Appends a path. Returns `None` if that has a `..`.
    pub fn join(&self, path: &[u8]) -> Option<Self> {
        let mut bytes = Vec::with_capacity(self.bytes.len() + path.len() + 1);
        bytes.extend_from_slice(&self.bytes);
        push_segments(path, &mut bytes)?;
        Some(Self { bytes, ..*self })
    }

    /// Returns the path of the file beside this one whose name has `suffix` added. Returns `None`
    /// for the root itself, whose neighbours are outside it.
    pub fn with_suffix(&self, suffix: &str) -> Option<Self> {
        let is_allowed = self.bytes.len() > self.root_end || self.symlinks == Symlinks::Follow;
        is_allowed.then(|| Self { bytes: [&self.bytes, suffix.as_bytes()].concat(), ..*self })
    }

    pub fn as_path(&self) -> &Path {
        as_path(&self.bytes)
    }

    /// Returns what there is at the path. This may wait for the disk.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.open(OFlags::PATH)?.metadata()
    }

    /// Opens the path with these `flags`. This may wait for the disk.
    pub(super) fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags.bits().cast_signed();
        let Some((root, last)) = self.confinement() else {
            return File::options().read(true).custom_flags(flags).open(self.as_path());
        };
        let mut directory = Dir::open_ambient_dir(self.base(), cap_std::ambient_authority())?;
        if let Some(root) = root {
            directory = directory.open_dir(root)?;
        }
        Ok(directory.open_with(last, OpenOptions::new().read(true).custom_flags(flags))?.into_std())
    }

    /// Like [`Self::open`], but fails instead of waiting if the kernel has not cached the path's
    /// directory entries.
    pub(super) fn open_cached(&self, flags: OFlags) -> Result<OwnedFd, Errno> {
        let open = |directory: &dyn AsFd, path: &Path, flags: OFlags, resolve: ResolveFlags| {
            let resolve = resolve | ResolveFlags::CACHED;
            openat2(directory, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
        };
        let Some((root, last)) = self.confinement() else {
            return open(&CWD, self.as_path(), flags, ResolveFlags::empty());
        };
        // A path without any link cannot lead outside, and takes only one call.
        match open(&CWD, self.as_path(), flags, ResolveFlags::NO_SYMLINKS) {
            Err(Errno::LOOP) => {}
            opened => return opened,
        }
        let mut directory = open(&CWD, self.base(), OFlags::PATH, ResolveFlags::empty())?;
        if let Some(root) = root {
            directory = open(&directory, root, OFlags::PATH, ResolveFlags::BENEATH)?;
        }
        open(&directory, last, flags, ResolveFlags::BENEATH)
    }

    fn base(&self) -> &Path {
        as_path(&self.bytes[..self.base_end])
    }

    /// Returns the path relative to the base, if links on it have to stay inside: a directory,
    /// if that confines them further, and the path within it.
    fn confinement(&self) -> Option<(Option<&Path>, &Path)> {
        let relative = |part| <[u8]>::strip_prefix(part, b"/").map(as_path);
        let root = relative(&self.bytes[self.base_end..self.root_end]);
        match relative(&self.bytes[self.root_end..]) {
            _ if self.symlinks == Symlinks::Follow => None,
            Some(rest) => Some((root, rest)),
            None => Some((None, root?)),
        }
    }
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
}

/// Appends each segment of `path` after a slash. Returns `None` if one is `..`.
fn push_segments(path: &[u8], into: &mut Vec<u8>) -> Option<()> {
    for segment in segments(path) {
        if segment == b".." || segment.contains(&0) {
            return None;
        }
        into.push(b'/');
        into.extend_from_slice(segment);
    }
    Some(())
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Room for most roots, so that putting one together allocates only once.
const USUAL_LENGTH: usize = 96;
