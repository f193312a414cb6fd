//! Reads and writes BPF maps that have been created already.
//!
//! aya creates them. Its own handles need `&mut` to write, so workers could share them only under a
//! lock, and they cannot map an array into memory.

use std::{
    ffi::c_void,
    io,
    marker::PhantomData,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
    sync::atomic::AtomicU64,
};

use bytemuck::Pod;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// An array, a hash table or a trie, with keys of type `K` and values of type `V`.
pub struct BpfMap<K, V> {
    fd: OwnedFd,
    types: PhantomData<(K, V)>,
}

/// The values of a BPF array, as memory that is shared with the program.
pub struct SharedMemory {
    address: *mut c_void,
    length: usize,
}

/// The arguments of `bpf` for the commands on one element.
#[repr(C)]
struct ElementArguments {
    fd: u64,
    key: u64,
    value: u64,
    flags: u64,
}

/// The arguments of `bpf` for [`GET_INFO`].
#[repr(C)]
struct InfoArguments {
    fd: u32,
    length: u32,
    info: u64,
}

/// The start of the kernel's `bpf_map_info`.
#[derive(Default)]
#[repr(C)]
struct MapInfo {
    kind: u32,
    id: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
}

impl<K: Pod, V: Pod> BpfMap<K, V> {
    /// Fails unless the keys and the values of the map have the sizes of `K` and `V`.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let info = info(&fd)?;
        let has_sizes =
            info.key_size as usize == size_of::<K>() && info.value_size as usize == size_of::<V>();
        if !has_sizes || ![HASH, ARRAY, LPM_TRIE].contains(&info.kind) {
            return Err(io::Error::other("a BPF map does not have the expected layout"));
        }
        Ok(Self { fd, types: PhantomData })
    }

    pub fn max_entries(&self) -> io::Result<u32> {
        Ok(info(&self.fd)?.max_entries)
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        // SAFETY: the kernel writes one value, and any bytes are a valid `V`.
        unsafe { self.call(LOOKUP, key, &raw mut value, 0) }.ok()?;
        Some(value)
    }

    /// Adds an entry, or replaces the one with the same key.
    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the kernel reads one value.
        unsafe { self.call(UPDATE, key, value, 0) }
    }

    /// Adds an entry, and fails if the key has one already.
    pub fn insert_new(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the kernel reads one value.
        unsafe { self.call(UPDATE, key, value, MUST_NOT_EXIST) }
    }

    /// Returns whether it was this call that removed the entry.
    pub fn remove(&self, key: &K) -> bool {
        // SAFETY: this command has no value.
        unsafe { self.call(DELETE, key, ptr::null(), 0) }.is_ok()
    }

    /// Maps all values of an array into memory. The array must have the flag `BPF_F_MMAPABLE`.
    pub fn into_shared_memory(self) -> io::Result<SharedMemory> {
        let length = size_of::<V>() * self.max_entries()? as usize;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces no other.
        let address =
            unsafe { mmap(ptr::null_mut(), length, protection, MapFlags::SHARED, &self.fd, 0) }?;
        Ok(SharedMemory { address, length })
    }

    /// # Safety
    /// `value` must be valid for what `command` does with it.
    unsafe fn call(&self, command: u32, key: &K, value: *const V, flags: u64) -> io::Result<()> {
        let mut arguments = ElementArguments {
            fd: self.fd.as_raw_fd().cast_unsigned().into(),
            key: ptr::from_ref(key).expose_provenance() as u64,
            value: value.expose_provenance() as u64,
            flags,
        };
        // SAFETY: `new` has checked that the kernel's keys and values have the sizes of ours.
        unsafe { bpf(command, &mut arguments) }
    }
}

impl SharedMemory {
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, and lasts as long as `self`. This process
        // accesses it only through these atomics.
        unsafe { std::slice::from_raw_parts(self.address.cast(), self.length / size_of::<u64>()) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.address, self.length) };
    }
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for SharedMemory {}

// SAFETY: it is accessed only through atomics.
unsafe impl Sync for SharedMemory {}

#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
fn info(map: &OwnedFd) -> io::Result<MapInfo> {
    let mut info = MapInfo::default();
    let mut arguments = InfoArguments {
        fd: map.as_raw_fd().cast_unsigned(),
        length: size_of::<MapInfo>() as u32,
        info: (&raw mut info).expose_provenance() as u64,
    };
    // SAFETY: the kernel writes at most `length` bytes to `info`, which has only integers.
    unsafe { bpf(GET_INFO, &mut arguments) }?;
    Ok(info)
}

/// # Safety
/// The addresses in `arguments` must be valid for what `command` does with them.
unsafe fn bpf<T>(command: u32, arguments: &mut T) -> io::Result<()> {
    // SAFETY: the size is that of `arguments`, and the caller vouches for its contents.
    match unsafe { libc::syscall(libc::SYS_bpf, command, ptr::from_mut(arguments), size_of::<T>()) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

// The commands, a flag and the types of maps, from `linux/bpf.h`.
const LOOKUP: u32 = 1;
const UPDATE: u32 = 2;
const DELETE: u32 = 3;
const GET_INFO: u32 = 15;
const MUST_NOT_EXIST: u64 = 1;
const HASH: u32 = 1;
const ARRAY: u32 = 2;
const LPM_TRIE: u32 = 11;
