//! The system calls that no library wraps, each behind a safe function.

use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd};

use linux_raw_sys::btrfs::{
    BTRFS_EXTENT_DATA_KEY, btrfs_ioctl_dev_info_args, btrfs_ioctl_fs_info_args,
    btrfs_ioctl_search_args, btrfs_ioctl_vol_args,
};
use linux_raw_sys::general::{file_dedupe_range_info, fsxattr, mount_attr};
use linux_raw_sys::loop_device::{self as lo, loop_config, loop_info64};
use nix::errno::Errno;
use nix::libc;
use rustix::mount::MountAttrFlags;

use super::Mapping;

/// `struct xfs_fsop_geom_v1`, the oldest form, which every kernel answers.
#[repr(C)]
#[derive(Default)]
pub struct XfsGeometry {
    pub block_size: u32,
    _unused: [u32; 6],
    pub max_inode_percent: u32,
    pub data_blocks: u64,
    _rest: [u64; 9],
}

/// `struct xfs_growfs_data`.
#[repr(C)]
pub struct XfsGrowth {
    pub blocks: u64,
    pub max_inode_percent: u32,
}

/// `struct xfs_fsop_resblks`.
#[repr(C)]
#[derive(Default)]
pub struct XfsReserve {
    pub blocks: u64,
    pub available_blocks: u64,
}

/// `struct file_dedupe_range`, with one destination.
#[repr(C)]
pub struct Deduplication {
    offset: u64,
    length: u64,
    destinations: u16,
    _reserved: [u16; 3],
    destination: file_dedupe_range_info,
}

mod raw {
    use linux_raw_sys::ioctl;

    use super::*;

    nix::ioctl_write_int_bad!(loop_add, lo::LOOP_CTL_ADD);
    nix::ioctl_write_int_bad!(loop_remove, lo::LOOP_CTL_REMOVE);
    nix::ioctl_write_ptr_bad!(loop_configure, lo::LOOP_CONFIGURE, loop_config);
    nix::ioctl_read_bad!(loop_status, lo::LOOP_GET_STATUS64, loop_info64);
    nix::ioctl_write_ptr_bad!(loop_set_status, lo::LOOP_SET_STATUS64, loop_info64);
    nix::ioctl_none_bad!(loop_clear, lo::LOOP_CLR_FD);
    nix::ioctl_none_bad!(loop_set_capacity, lo::LOOP_SET_CAPACITY);
    nix::ioctl_write_int_bad!(loop_set_direct_io, lo::LOOP_SET_DIRECT_IO);
    nix::ioctl_read_bad!(file_attributes, ioctl::FS_IOC_FSGETXATTR, fsxattr);
    nix::ioctl_write_ptr_bad!(set_file_attributes, ioctl::FS_IOC_FSSETXATTR, fsxattr);
    nix::ioctl_readwrite_bad!(deduplicate, ioctl::FIDEDUPERANGE, Deduplication);
    nix::ioctl_readwrite!(xfs_set_reserve, b'X', 114, XfsReserve);
    nix::ioctl_read!(xfs_reserve, b'X', 115, XfsReserve);
    nix::ioctl_readwrite_bad!(btrfs_search, ioctl::BTRFS_IOC_TREE_SEARCH, btrfs_ioctl_search_args);
    nix::ioctl_read_bad!(btrfs_start_commit, ioctl::BTRFS_IOC_START_SYNC, u64);
    nix::ioctl_write_ptr_bad!(btrfs_await_commit, ioctl::BTRFS_IOC_WAIT_SYNC, u64);
    nix::ioctl_write_ptr_bad!(set_read_only, ioctl::BLKROSET, libc::c_int);
    nix::ioctl_none_bad!(drop_cache, ioctl::BLKFLSBUF);
    nix::ioctl_none_bad!(freeze, ioctl::FIFREEZE);
    nix::ioctl_none_bad!(thaw, ioctl::FITHAW);
    nix::ioctl_read!(shut_down, b'X', 125, u32);
    nix::ioctl_read!(xfs_geometry, b'X', 100, XfsGeometry);
    nix::ioctl_write_ptr!(xfs_grow, b'X', 110, XfsGrowth);
    nix::ioctl_read_bad!(btrfs_info, ioctl::BTRFS_IOC_FS_INFO, btrfs_ioctl_fs_info_args);
    nix::ioctl_readwrite_bad!(btrfs_device, ioctl::BTRFS_IOC_DEV_INFO, btrfs_ioctl_dev_info_args);
    nix::ioctl_write_ptr_bad!(btrfs_resize, ioctl::BTRFS_IOC_RESIZE, btrfs_ioctl_vol_args);
}

fn raw_fd(file: &impl AsFd) -> libc::c_int {
    file.as_fd().as_raw_fd()
}

pub fn loop_add(control: &impl AsFd, number: u32) -> nix::Result<()> {
    // SAFETY: the argument is a plain number.
    unsafe { raw::loop_add(raw_fd(control), number.cast_signed()) }.map(drop)
}

pub fn loop_remove(control: &impl AsFd, number: u32) -> nix::Result<()> {
    // SAFETY: the argument is a plain number.
    unsafe { raw::loop_remove(raw_fd(control), number.cast_signed()) }.map(drop)
}

pub fn loop_configure(
    device: &impl AsFd,
    backing: &impl AsFd,
    mapping: Mapping,
    flags: u32,
) -> nix::Result<()> {
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut config: loop_config = unsafe { zeroed() };
    config.fd = raw_fd(backing).cast_unsigned();
    config.block_size = mapping.sector_size;
    // Before 5.19 the limit in sysfs does not stop discards, but up to 5.15 a key does, even with
    // no cipher to use it. Later kernels ignore it.
    config.info.lo_encrypt_key_size = (!mapping.discard).into();
    config.info.lo_flags = flags;
    config.info.lo_sizelimit = mapping.owner.map_or(0, |owner| owner.0);
    // SAFETY: `config` is the type this ioctl reads, and outlives the call.
    unsafe { raw::loop_configure(raw_fd(device), &config) }.map(drop)
}

pub fn loop_status(device: &impl AsFd) -> nix::Result<loop_info64> {
    // SAFETY: the struct holds only integers, and is the type this ioctl fills.
    unsafe {
        let mut status = zeroed();
        raw::loop_status(raw_fd(device), &mut status).map(|_| status)
    }
}

pub fn loop_set_status(device: &impl AsFd, status: &loop_info64) -> nix::Result<()> {
    // SAFETY: `status` is the type this ioctl reads.
    unsafe { raw::loop_set_status(raw_fd(device), status) }.map(drop)
}

/// Needs no earlier status, which a file server that has dropped the backing file would not give.
pub fn loop_limit_size(device: &impl AsFd, bytes: u64) -> nix::Result<()> {
    // SAFETY: the struct holds only integers, for which zero is valid.
    loop_set_status(device, &loop_info64 { lo_sizelimit: bytes, ..unsafe { zeroed() } })
}

pub fn loop_clear(device: &impl AsFd) -> nix::Result<()> {
    // SAFETY: no argument is passed.
    unsafe { raw::loop_clear(raw_fd(device)) }.map(drop)
}

pub fn loop_set_capacity(device: &impl AsFd) -> nix::Result<()> {
    // SAFETY: no argument is passed.
    unsafe { raw::loop_set_capacity(raw_fd(device)) }.map(drop)
}

pub fn loop_use_direct_io(device: &impl AsFd) -> nix::Result<()> {
    // SAFETY: the argument is a plain number.
    unsafe { raw::loop_set_direct_io(raw_fd(device), 1) }.map(drop)
}

pub fn file_attributes(file: &impl AsFd) -> nix::Result<fsxattr> {
    // SAFETY: the struct holds only integers, and is the type this ioctl fills.
    unsafe {
        let mut attributes = zeroed();
        raw::file_attributes(raw_fd(file), &mut attributes).map(|_| attributes)
    }
}

pub fn set_file_attributes(file: &impl AsFd, attributes: &fsxattr) -> nix::Result<()> {
    // SAFETY: `attributes` is the type this ioctl reads.
    unsafe { raw::set_file_attributes(raw_fd(file), attributes) }.map(drop)
}

/// Gives `target` the blocks that `source` has at the same offset, if both hold the same bytes
/// there. Returns whether they did.
pub fn deduplicate(
    source: &impl AsFd,
    target: &impl AsFd,
    offset: u64,
    length: u64,
) -> nix::Result<bool> {
    let destination = file_dedupe_range_info {
        dest_fd: raw_fd(target).into(),
        dest_offset: offset,
        bytes_deduped: 0,
        status: 0,
        reserved: 0,
    };
    let mut request =
        Deduplication { offset, length, destinations: 1, _reserved: [0; 3], destination };
    // SAFETY: `request` has the layout that this ioctl reads and fills, with the one destination
    // that it declares.
    unsafe { raw::deduplicate(raw_fd(source), &mut request) }?;
    match request.destination.status {
        errno @ ..0 => Err(Errno::from_raw(-errno)),
        status => Ok(status == 0),
    }
}

pub fn xfs_reserve(file: &impl AsFd) -> nix::Result<XfsReserve> {
    let mut reserve = XfsReserve::default();
    // SAFETY: the request number encodes the size of `reserve`, so the kernel writes no more than
    // that.
    unsafe { raw::xfs_reserve(raw_fd(file), &mut reserve) }.map(|_| reserve)
}

pub fn xfs_set_reserve(file: &impl AsFd, blocks: u64) -> nix::Result<()> {
    let mut reserve = XfsReserve { blocks, available_blocks: 0 };
    // SAFETY: the request number encodes the size of `reserve`, so the kernel touches no more than
    // that.
    unsafe { raw::xfs_set_reserve(raw_fd(file), &mut reserve) }.map(drop)
}

/// The next few extent items of an inode from `offset` on: how many, and their bytes, each after
/// its header.
pub fn btrfs_extent_items(
    file: &impl AsFd,
    inode: u64,
    offset: u64,
) -> nix::Result<(u32, Vec<u8>)> {
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut search: btrfs_ioctl_search_args = unsafe { zeroed() };
    search.key.min_objectid = inode;
    search.key.max_objectid = inode;
    search.key.min_type = BTRFS_EXTENT_DATA_KEY;
    search.key.max_type = BTRFS_EXTENT_DATA_KEY;
    search.key.min_offset = offset;
    search.key.max_offset = u64::MAX;
    search.key.max_transid = u64::MAX;
    search.key.nr_items = u32::MAX;
    // SAFETY: `search` is the type this ioctl reads and fills.
    unsafe { raw::btrfs_search(raw_fd(file), &mut search) }?;
    Ok((search.key.nr_items, search.buf.iter().map(|byte| byte.to_ne_bytes()[0]).collect()))
}

pub fn set_read_only(device: &impl AsFd, read_only: bool) -> nix::Result<()> {
    // SAFETY: the ioctl reads one int, which outlives the call.
    unsafe { raw::set_read_only(raw_fd(device), &read_only.into()) }.map(drop)
}

pub fn drop_cache(device: &impl AsFd) -> nix::Result<()> {
    // SAFETY: no argument is passed.
    unsafe { raw::drop_cache(raw_fd(device)) }.map(drop)
}

pub fn freeze(root: &impl AsFd) -> nix::Result<()> {
    // SAFETY: the kernel ignores this ioctl's argument.
    unsafe { raw::freeze(raw_fd(root)) }.map(drop)
}

pub fn thaw(root: &impl AsFd) -> nix::Result<()> {
    // SAFETY: the kernel ignores this ioctl's argument.
    unsafe { raw::thaw(raw_fd(root)) }.map(drop)
}

pub fn shut_down(root: &impl AsFd) -> nix::Result<()> {
    let mut without_flushing_the_log = 2;
    // SAFETY: the request number encodes the size of the argument, which outlives the call.
    unsafe { raw::shut_down(raw_fd(root), &mut without_flushing_the_log) }.map(drop)
}

pub fn xfs_geometry(root: &impl AsFd) -> nix::Result<XfsGeometry> {
    let mut geometry = XfsGeometry::default();
    // SAFETY: the request number encodes the size of `geometry`, so the kernel writes no more than
    // that.
    unsafe { raw::xfs_geometry(raw_fd(root), &mut geometry) }.map(|_| geometry)
}

pub fn xfs_grow(root: &impl AsFd, growth: &XfsGrowth) -> nix::Result<()> {
    // SAFETY: the request number encodes the size of `growth`, which is only read.
    unsafe { raw::xfs_grow(raw_fd(root), growth) }.map(drop)
}

pub fn btrfs_id(root: &impl AsFd) -> nix::Result<uuid::Uuid> {
    // SAFETY: the struct holds only integers, and is the type this ioctl fills.
    unsafe {
        let mut info: btrfs_ioctl_fs_info_args = zeroed();
        raw::btrfs_info(raw_fd(root), &mut info).map(|_| uuid::Uuid::from_bytes(info.fsid))
    }
}

pub fn btrfs_commit(file: &impl AsFd) -> nix::Result<()> {
    let mut transaction = 0;
    // SAFETY: the first ioctl fills one number and the second reads it, and it outlives both.
    unsafe {
        raw::btrfs_start_commit(raw_fd(file), &mut transaction)?;
        raw::btrfs_await_commit(raw_fd(file), &transaction).map(drop)
    }
}

/// How much of its first device a btrfs spans.
pub fn btrfs_size(root: &impl AsFd) -> nix::Result<u64> {
    // SAFETY: the struct holds only integers, and is the type this ioctl reads and fills.
    unsafe {
        let mut device = btrfs_ioctl_dev_info_args { devid: 1, ..zeroed() };
        raw::btrfs_device(raw_fd(root), &mut device).map(|_| device.total_bytes)
    }
}

/// Returns false if another exclusive operation, such as a balance, is in the way. The kernel
/// reports that as a positive number, and not as an error.
pub fn btrfs_grow(root: &impl AsFd) -> nix::Result<bool> {
    let mut request = btrfs_ioctl_vol_args { fd: 0, name: [0; _] };
    for (slot, byte) in request.name.iter_mut().zip(*b"max") {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    // SAFETY: `request` is the type this ioctl reads, and its name ends in NUL.
    unsafe { raw::btrfs_resize(raw_fd(root), &request) }.map(|obstacle| obstacle == 0)
}

pub fn mount_setattr(
    mount: &impl AsFd,
    set: MountAttrFlags,
    clear: MountAttrFlags,
) -> nix::Result<()> {
    let change = mount_attr {
        attr_set: set.bits().into(),
        attr_clr: clear.bits().into(),
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: both pointers outlive the call, which only reads them, and the size is that of
    // `change`.
    let result = unsafe {
        let size = size_of_val(&change);
        libc::syscall(
            libc::SYS_mount_setattr,
            raw_fd(mount),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const change,
            size,
        )
    };
    Errno::result(result).map(drop)
}
