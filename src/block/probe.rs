//! What an image from elsewhere holds. Of the driver's own, the records tell.

use std::fs::File;

use super::Result;
use super::tool::{BLKID, path_of};

/// As blkid names it: a filesystem, a partition table, `crypto_LUKS` and so on.
pub fn signature(image: &File) -> Result<Option<String>> {
    const NOTHING_FOUND: i32 = 2;
    let output = BLKID.output(&["--probe", "--output=export", &path_of(image)])?;
    if !matches!(output.status.code(), Some(0 | NOTHING_FOUND)) {
        return Err(BLKID.failure(output));
    }
    let field =
        |key: &str| output.text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    Ok(field("TYPE").or(field("PTTYPE")).map(Into::into))
}
