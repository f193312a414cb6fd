//! Listens on a Unix socket, and creates and removes its file.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::Path,
};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::config::UnixPath;

/// Removes the socket file when it is dropped, unless another socket has replaced the file since.
pub struct SocketFile {
    path: UnixPath,
    identity: Option<Identity>,
    /// Whether the other process of an upgrade listens on the socket too. The file then stays.
    pub is_shared: bool,
}

/// The mode of the socket file. A client also needs access to its directory.
#[derive(Clone, Copy)]
pub enum Access {
    /// Any local user may connect, as to a port on loopback.
    Everyone = 0o666,
    Owner = 0o600,
}

/// A file's inode number and modification time. The inode number alone is not enough, because a new
/// file can reuse it at once.
type Identity = (u64, i64, i64);

/// Listens on `path`. A stale socket file that no process listens on is replaced, but no other file
/// is.
pub fn listen(path: &UnixPath, access: Access) -> io::Result<(Socket, SocketFile)> {
    let open = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    let address = SockAddr::unix(path.as_path())?;
    if fs::symlink_metadata(path.as_path()).is_ok_and(|file| file.file_type().is_socket())
        && open()?
            .connect(&address)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path.as_path())?;
    }
    let socket = open()?;
    socket.bind(&address)?;
    let file =
        SocketFile { path: path.clone(), identity: identity(path.as_path()), is_shared: false };
    // Clients cannot connect before `listen`, so the default mode is never exposed.
    fs::set_permissions(path.as_path(), Permissions::from_mode(access as u32))?;
    socket.listen(BACKLOG)?;
    Ok((socket, file))
}

impl SocketFile {
    /// Returns the file of a socket that another process has bound, and still listens on.
    pub fn shared(path: &UnixPath) -> Self {
        Self { path: path.clone(), identity: identity(path.as_path()), is_shared: true }
    }

    pub fn path(&self) -> &Path {
        self.path.as_path()
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if !self.is_shared && identity(self.path.as_path()) == self.identity {
            // If this fails, the next start replaces the stale file.
            let _ = fs::remove_file(self.path.as_path());
        }
    }
}

fn identity(path: &Path) -> Option<Identity> {
    fs::symlink_metadata(path).ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
}

/// The length of the accept queue to ask for. The kernel lowers it to `net.core.somaxconn`, so
/// asking for a large one leaves the choice to that sysctl.
pub(super) const BACKLOG: i32 = 65_535;
