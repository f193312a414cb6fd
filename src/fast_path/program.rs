//! Loads the BPF program, and attaches it to interfaces. This is the only file that uses aya.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, RingBuf},
    programs::{LinkOrder, SchedClassifier, TcAttachType, tc::TcAttachOptions},
};

use super::layout::Event;
use crate::config::InterfaceName;

/// The loaded program. It is detached when this is dropped, or when the process ends in any way.
pub struct Program(Ebpf);

/// The ring in which the program reports packets.
pub struct EventRing(RingBuf<MapData>);

impl Program {
    pub fn load() -> io::Result<Self> {
        let object = aya::include_bytes_aligned!("bpf/fast_path.o");
        // The program uses none of the kernel's own types.
        let ebpf = EbpfLoader::new().btf(None).load(object).map_err(io::Error::other)?;
        let mut program = Self(ebpf);
        program.classifier()?.load().map_err(io::Error::other)?;
        Ok(program)
    }

    /// Attaches the program by tcx, behind the programs that the interface has already.
    pub fn attach(&mut self, interface: &InterfaceName) -> io::Result<()> {
        let options = TcAttachOptions::TcxOrder(LinkOrder::last());
        self.classifier()?
            .attach_with_options(interface.as_str(), TcAttachType::Ingress, options)
            .map_err(io::Error::other)?;
        Ok(())
    }

    pub fn take_map(&mut self, name: &str) -> io::Result<OwnedFd> {
        match self.0.take_map(name) {
            Some(Map::Array(map) | Map::HashMap(map) | Map::LpmTrie(map)) => {
                map.fd().as_fd().try_clone_to_owned()
            }
            _ => Err(missing(name)),
        }
    }

    /// Returns the ring, and a descriptor that is readable while the ring has events.
    pub fn take_ring(&mut self) -> io::Result<(EventRing, OwnedFd)> {
        let map = self.0.take_map("events").ok_or_else(|| missing("events"))?;
        let ring = RingBuf::try_from(map).map_err(io::Error::other)?;
        let fd = ring.as_fd().try_clone_to_owned()?;
        Ok((EventRing(ring), fd))
    }

    fn classifier(&mut self) -> io::Result<&mut SchedClassifier> {
        let program = self.0.program_mut("evenkeel").ok_or_else(|| missing("evenkeel"))?;
        program.try_into().map_err(io::Error::other)
    }
}

impl EventRing {
    pub fn pop(&mut self) -> Option<Event> {
        bytemuck::try_pod_read_unaligned(&self.0.next()?).ok()
    }
}

fn missing(name: &str) -> io::Error {
    io::Error::other(format!("the BPF object has no `{name}`"))
}
