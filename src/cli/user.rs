//! Drops root privileges, as the config's `user` setting asks.
//!
//! The whole process changes user. The control thread, and the threads that it starts later, keep
//! two capabilities, so that a reload can still bind a privileged port and read a key that only
//! root may read. Worker threads drop those capabilities too. If a pool has
//! `transparent`, all threads keep `CAP_NET_RAW`. With `fast_path`, the control thread keeps `CAP_BPF`
//! and `CAP_NET_ADMIN`, so that it and the new process of an upgrade can attach the program.

use std::{ffi::CString, io};

use nix::unistd::{self, Gid, Group, Uid, User};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
};

use crate::{
    config::{Config, KeyPath, Report},
    loader::ConfigSource,
};

/// Switches to the config's user, and returns a warning to log if there is one. A thread that needs
/// the kept capabilities, such as one that reopens a log, must be started after this call.
pub fn switch(source: &ConfigSource, config: &Config) -> Result<Option<&'static str>, Report> {
    let is_root = Uid::effective().is_root();
    let Some(name) = &config.user else {
        // nginx would run its workers as an unprivileged user by default.
        if is_root && source.translation().is_some() {
            return Ok(Some(
                "the config has no `user` directive, so workers run as root and can serve any file under a `root` \
                 directory; add `user` to drop privileges",
            ));
        }
        return Ok(None);
    };
    if !is_root {
        return Ok(Some("`user` has no effect, because the process was not started as root"));
    }
    let mut wanted = CapabilitySet::NET_BIND_SERVICE | CapabilitySet::DAC_OVERRIDE;
    wanted.set(CapabilitySet::NET_RAW, config.transparent_pool().is_some());
    let has_fast_path = !config.fast_path.interfaces.is_empty();
    wanted.set(CapabilitySet::BPF | CapabilitySet::NET_ADMIN, has_fast_path);
    change_to(name.as_str(), wanted).map_err(|error| report(source, &error))?;
    Ok(None)
}

/// Fails if [`switch`] would fail because the user or the group does not exist.
pub fn check(source: &ConfigSource, config: &Config) -> Result<(), Report> {
    if let Some(name) = &config.user
        && Uid::effective().is_root()
    {
        look_up(name.as_str()).map_err(|error| report(source, &error))?;
    }
    Ok(())
}

fn report(source: &ConfigSource, error: &io::Error) -> Report {
    source.report(vec![KeyPath::of("user").problem(format!("cannot switch to this user: {error}"))])
}

/// Resolves `user` or `user:group`, where each is a name or a number. Returns the user's name as it
/// was given, and the two ids.
fn look_up(setting: &str) -> io::Result<(CString, Uid, Gid)> {
    let (name, group) = match setting.split_once(':') {
        Some((name, group)) => (name, Some(group)),
        None => (setting, None),
    };
    let missing = |what| {
        io::Error::other(format!(
            "there is no such {what} on this host; give a numeric id, or remove the setting"
        ))
    };
    let user = unless_missing(User::from_name(name))?;
    let uid = match &user {
        Some(user) => user.uid,
        None => Uid::from_raw(name.parse().map_err(|_| missing("user"))?),
    };
    let gid = match group {
        Some(group) => match unless_missing(Group::from_name(group))? {
            Some(group) => group.gid,
            None => Gid::from_raw(group.parse().map_err(|_| missing("group"))?),
        },
        None => user.as_ref().map_or(Gid::from_raw(uid.as_raw()), |user| user.gid),
    };
    Ok((CString::new(name)?, uid, gid))
}

/// A lookup fails with `ENOENT` in an image that has no /etc/passwd or /etc/group, where numeric ids
/// still work.
fn unless_missing<T>(lookup: nix::Result<Option<T>>) -> nix::Result<Option<T>> {
    match lookup {
        Err(nix::Error::ENOENT) => Ok(None),
        other => other,
    }
}

/// Becomes the user `name`, and keeps those of the `wanted` capabilities that the process has.
fn change_to(name: &str, wanted: CapabilitySet) -> io::Result<()> {
    let (name, uid, gid) = look_up(name)?;
    if uid.is_root() && gid == Gid::effective() {
        return Ok(());
    }
    let kept = capabilities(None)?.permitted & wanted;
    set_keep_capabilities(true)?;
    unistd::initgroups(&name, gid)?;
    unistd::setgid(gid)?;
    unistd::setuid(uid)?;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}
