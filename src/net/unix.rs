//! Listening on a Unix socket, and looking after its file.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::Path,
};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::config::UnixPath;

/// Removes the socket's file when it is dropped, unless a successor has put its own there.
pub struct SocketFile {
    path: UnixPath,
    identity: Option<Identity>,
}

/// Who may connect, if the directory lets them.
#[derive(Clone, Copy)]
pub enum Access {
    /// As open as a port on loopback.
    Everyone = 0o666,
    Owner = 0o600,
}

/// An inode's number alone may be given out again at once.
type Identity = (u64, i64, i64);

/// Takes the place of a socket that nobody listens on any more, and of no other file.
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
    let file = SocketFile { path: path.clone(), identity: identity(path.as_path()) };
    // Nobody can connect before `listen`, so there is no moment with a looser mode.
    fs::set_permissions(path.as_path(), Permissions::from_mode(access as u32))?;
    socket.listen(i32::from(u16::MAX))?;
    Ok((socket, file))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(self.path.as_path()) == self.identity {
            // One that stays behind is replaced at the next start.
            let _ = fs::remove_file(self.path.as_path());
        }
    }
}

fn identity(path: &Path) -> Option<Identity> {
    fs::symlink_metadata(path).ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
}
