//! Recognises files that contain a disk and are not one. Copied byte for byte, they would make a
//! useless volume.

/// How much of a file's end is looked at.
pub const FOOTER_SIZE: usize = 512;

#[derive(Clone, Copy)]
enum Remedy {
    /// With qemu-img's name for the format.
    Convert(&'static str),
    Unpack(&'static str),
}

/// A name, where its signature lies, the signature, and how to get at the disk.
const BY_START: [(&str, usize, &[u8], Remedy); 17] = [
    ("qcow2 image", 0, b"QFI\xfb", Remedy::Convert("qcow2")),
    ("QED image", 0, b"QED\0", Remedy::Convert("qed")),
    ("VMDK image", 0, b"KDMV", Remedy::Convert("vmdk")),
    ("VMDK image", 0, b"COWD", Remedy::Convert("vmdk")),
    ("VMDK descriptor", 0, b"# Disk DescriptorFile", Remedy::Convert("vmdk")),
    ("VDI image", 64, b"\x7f\x10\xda\xbe", Remedy::Convert("vdi")),
    ("VHD image", 0, b"conectix", Remedy::Convert("vpc")),
    ("VHDX image", 0, b"vhdxfile", Remedy::Convert("vhdx")),
    ("Parallels image", 0, b"Withou", Remedy::Convert("parallels")),
    ("gzip file", 0, b"\x1f\x8b\x08", Remedy::Unpack("gunzip")),
    ("xz file", 0, b"\xfd7zXZ\0", Remedy::Unpack("unxz")),
    ("zstd file", 0, b"\x28\xb5\x2f\xfd", Remedy::Unpack("unzstd")),
    ("bzip2 file", 4, b"1AY&SY", Remedy::Unpack("bunzip2")),
    ("lz4 file", 0, b"\x04\x22\x4d\x18", Remedy::Unpack("unlz4")),
    ("zip archive", 0, b"PK\x03\x04", Remedy::Unpack("unzip")),
    ("7z archive", 0, b"7z\xbc\xaf\x27\x1c", Remedy::Unpack("7z x")),
    ("tar or OVA archive", 257, b"ustar", Remedy::Unpack("tar -xf")),
];

const BY_FOOTER: [(&str, usize, &[u8], Remedy); 2] = [
    ("VHD image", 0, b"conectix", Remedy::Convert("vpc")),
    ("DMG image", 0, b"koly\0\0\0", Remedy::Convert("dmg")),
];

/// Says what kind of container starts and ends with these bytes, and how to convert it. `footer`
/// may be empty.
pub fn describe(start: &[u8], footer: &[u8]) -> Option<String> {
    let mut candidates = BY_START
        .iter()
        .map(|kind| (start, kind))
        .chain(BY_FOOTER.iter().map(|kind| (footer, kind)));
    let (_, (name, _, _, remedy)) = candidates.find(|(bytes, (_, offset, signature, _))| {
        bytes.get(*offset..).is_some_and(|at| at.starts_with(signature))
    })?;
    let remedy = match remedy {
        Remedy::Convert(format) => {
            format!("convert it with `qemu-img convert -f {format} -O raw FILE disk.raw`")
        }
        Remedy::Unpack(command) => format!("unpack it with `{command} FILE`"),
    };
    Some(format!("it is a {name} and not a raw disk; {remedy}"))
}
