//! What an image from elsewhere holds. Of the driver's own, the records tell.

use std::fs::File;

use super::Result;
use super::tool::{BLKID, path_of};

pub struct Signature {
    /// As blkid names it: a filesystem, a partition table, `crypto_LUKS` and so on.
    pub kind: String,
    /// The largest sector that it can be used on.
    pub largest_sector: u32,
}

pub fn signature(image: &File) -> Result<Option<Signature>> {
    const NOTHING_FOUND: i32 = 2;
    let output = BLKID.output(&["--probe", "--output=export", &path_of(image)])?;
    if !matches!(output.status.code(), Some(0 | NOTHING_FOUND)) {
        return Err(BLKID.failure(output));
    }
    let field = |key: &str| output.text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    let largest_sector = field("BLOCK_SIZE").and_then(|size| size.parse().ok()).unwrap_or(512);
    Ok(field("TYPE").or(field("PTTYPE")).map(|kind| Signature { kind: kind.into(), largest_sector }))
}
