//! What the fast path needs of the host: two capabilities, Ethernet interfaces, and a sysctl.

use std::{fmt, fs, io, net::IpAddr, os::fd::AsFd};

use rustix::{
    net::netdevice::name_to_index,
    thread::{CapabilitySet, capabilities},
};
use socket2::{Domain, Socket, Type};

use crate::{config::InterfaceName, sys};

/// Why the program could not be started. Each message gives the cure.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the process lacks the capability {0}; start it with CAP_BPF and CAP_NET_ADMIN")]
    Capability(&'static str),
    #[error("cannot find the interface {0}: {1}; `ip link` lists the names")]
    NoInterface(InterfaceName, io::Error),
    #[error("the interface {0} does not carry Ethernet; remove it from `fast_path.interfaces`")]
    NotEthernet(InterfaceName),
    #[error(
        "cannot load the BPF program: {}; it needs Linux 6.6 or later, capabilities outside any user namespace, and the system call bpf",
        Causes(.0)
    )]
    Load(#[from] io::Error),
    #[error("cannot attach the BPF program to {0}: {causes}; it needs Linux 6.6 or later", causes = Causes(.1))]
    Attach(InterfaceName, io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    V4,
    V6,
}

pub fn check_capabilities() -> Result<(), StartError> {
    let effective = capabilities(None).map_err(io::Error::from)?.effective;
    if !effective.intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN) {
        return Err(StartError::Capability("CAP_BPF"));
    }
    if !effective.contains(CapabilitySet::NET_ADMIN) {
        return Err(StartError::Capability("CAP_NET_ADMIN"));
    }
    Ok(())
}

/// Returns the index of an interface that the program can be attached to.
pub fn interface_index(name: &InterfaceName) -> Result<u32, StartError> {
    let not_found = |error| StartError::NoInterface(name.clone(), error);
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).map_err(not_found)?;
    let index = name_to_index(&socket, name.as_str()).map_err(|error| not_found(error.into()))?;
    if !sys::is_ethernet(socket.as_fd(), name.as_str()).map_err(not_found)? {
        return Err(StartError::NotEthernet(name.clone()));
    }
    Ok(index)
}

/// Makes sure that the program can look up routes, and returns whether it can.
///
/// The kernel does that only for an interface with `forwarding`. The program names the loopback
/// interface, where that setting does not make the host a router.
pub fn enable_route_lookups(version: IpVersion) -> bool {
    let sysctl = version.sysctl();
    let path = format!("/proc/sys/{}", sysctl.replace('.', "/"));
    if fs::read_to_string(&path).is_ok_and(|value| value.trim() != "0") {
        return true;
    }
    // Setting it for IPv6, on any interface, deletes the routes from router advertisements.
    if version == IpVersion::V6 && may_have_advertised_routes() {
        return false;
    }
    let is_set = fs::write(&path, "1").is_ok();
    if is_set {
        tracing::info!("set the sysctl {sysctl} to 1, so that the fast path can look up routes");
    }
    is_set
}

fn may_have_advertised_routes() -> bool {
    let Ok(routes) = fs::read_to_string("/proc/net/ipv6_route") else { return true };
    let mut flags = routes.lines().filter_map(|route| route.split_whitespace().nth(8));
    flags.any(|flags| u32::from_str_radix(flags, 16).is_ok_and(|flags| flags & ADVERTISED != 0))
}

/// Returns whether the program may forward packets from or to `ip`. The other addresses are valid
/// only on this host, or only together with an interface.
pub fn is_routable(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_unspecified() && !ip.is_multicast(),
        IpAddr::V6(ip) => (1..0xfe).contains(&ip.octets()[0]),
    }
}

impl IpVersion {
    pub fn of(ip: IpAddr) -> Self {
        if ip.to_canonical().is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn sysctl(self) -> &'static str {
        match self {
            Self::V4 => "net.ipv4.conf.lo.forwarding",
            Self::V6 => "net.ipv6.conf.lo.forwarding",
        }
    }
}

/// Displays an error and its innermost cause. Of a long message, such as the verifier's log, it
/// shows only the first line.
struct Causes<'a>(&'a io::Error);

impl fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first: &dyn std::error::Error = self.0;
        f.write_str(first.to_string().lines().next().unwrap_or_default())?;
        match std::iter::successors(first.source(), |error| error.source()).last() {
            Some(cause) => write!(f, ": {cause}"),
            None => Ok(()),
        }
    }
}

/// The route flags `RTF_DEFAULT` and `RTF_ADDRCONF`.
const ADVERTISED: u32 = 0x5_0000;
