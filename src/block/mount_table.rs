//! Reads `mountinfo`. Its cost grows with the node, so ordinary calls ask about one path instead.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::LoopNumber;
use crate::os::{Context, OsError};

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub id: u64,
    /// The part of the filesystem that is mounted: `/` for all of it.
    pub root: PathBuf,
    pub point: PathBuf,
    /// Whether the mount itself allows writing. Its filesystem may not.
    pub is_writable: bool,
    pub filesystem: String,
    pub source: PathBuf,
    /// Those of the filesystem, separated by commas.
    pub options: String,
}

impl Entry {
    /// Whether this is a device node bound onto a file, as raw block volumes are.
    pub fn is_device_node(&self) -> bool {
        self.filesystem == "devtmpfs"
    }

    pub fn loop_device(&self) -> Option<LoopNumber> {
        let name = if self.is_device_node() {
            self.root.to_str()?
        } else {
            self.source.to_str()?.strip_prefix("/dev")?
        };
        LoopNumber::beneath(name.strip_prefix('/')?.trim_end_matches("//deleted"))
    }
}

/// The mounts that the calling thread sees, oldest first.
pub fn own() -> Result<Vec<Entry>, OsError> {
    read(Path::new("/proc/thread-self"))
}

pub(super) fn read(process: &Path) -> Result<Vec<Entry>, OsError> {
    let table = std::fs::read(process.join("mountinfo")).doing("read the mount table")?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let [id, _, _, root, point, flags, rest @ ..] = fields.as_slice() else { return None };
    let [filesystem, source, options, ..] = rest.split(|field| *field == b"-").nth(1)? else {
        return None;
    };
    Some(Entry {
        id: str::from_utf8(id).ok()?.parse().ok()?,
        root: unescape(root),
        point: unescape(point),
        is_writable: flags.starts_with(b"rw"),
        filesystem: String::from_utf8_lossy(filesystem).into_owned(),
        source: unescape(source),
        options: String::from_utf8_lossy(options).into_owned(),
    })
}

/// The kernel writes space, tab, newline and backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.extend(
            str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()),
        );
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_unescaped_and_devices_found() {
        let entry =
            parse(br"7 1 7:9 / /a\040b\134c ro,noatime shared:1 master:2 - xfs /dev/loop9 rw")
                .unwrap();
        assert_eq!(entry.point.to_str(), Some(r"/a b\c"));
        assert_eq!(entry.loop_device(), Some(LoopNumber(9)));
        let node = parse(b"8 1 0:5 /loop12//deleted /raw rw - devtmpfs udev rw").unwrap();
        assert_eq!(node.loop_device(), Some(LoopNumber(12)));
    }
}
