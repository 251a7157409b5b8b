//! `bowline export`

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::ProgressBar;
use tempfile::NamedTempFile;

use super::listings::read_folder;
use super::{EndpointFlag, Outcome, output};
use crate::block::copy::{Buffer, chunks, go_direct};
use crate::block::extents::{data_ranges, is_zero};
use crate::controller::admin::proto::{Piece, Subject};
use crate::node::Scope;
use crate::os::Context;
use crate::pool::{self, Reader, Record};

#[derive(Args)]
pub struct ExportFlags {
    /// A snapshot or a detached volume, by id or name, or a volume's claim as NAMESPACE/NAME
    image: String,

    /// A new file, or - for standard output
    target: PathBuf,

    /// Read this pool's folder, and ask no server
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

enum Target {
    /// It gets its name once it is whole.
    File(NamedTempFile, PathBuf, Buffer),
    /// With how much has been written.
    Output(File, u64),
}

impl Target {
    fn open(path: &Path) -> Outcome<Self> {
        if path.as_os_str() == "-" && io::stdout().is_terminal() {
            return Err(
                "standard output is a terminal; redirect it, and give `kubectl exec` no -t".into(),
            );
        }
        if path.as_os_str() == "-" {
            return Ok(Self::Output(io::stdout().as_fd().try_clone_to_owned()?.into(), 0));
        }
        if path.symlink_metadata().is_ok() {
            return Err(format!("{path:?} exists; name a new file").into());
        }
        let path = std::path::absolute(path)?;
        let draft = NamedTempFile::with_suffix_in(".partial", path.with_file_name(""))
            .doing(format_args!("write {path:?}"))?;
        go_direct(draft.as_file());
        Ok(Self::File(draft, path, Buffer::default()))
    }

    /// Offsets ascend.
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        match self {
            Self::File(draft, _, aligned) => {
                aligned.resize(data.len()).copy_from_slice(data);
                aligned.write(draft.as_file(), offset)
            }
            Self::Output(out, written) => {
                let mut zeros =
                    io::BufReader::with_capacity(1 << 16, io::repeat(0).take(offset - *written));
                *written = offset + data.len() as u64;
                io::copy(&mut zeros, out).and_then(|_| out.write_all(data))
            }
        }
    }

    fn finish(mut self, size: u64) -> io::Result<()> {
        self.write(size, &[])?;
        let Self::File(draft, path, _) = self else { return Ok(()) };
        draft.as_file().set_len(size).and_then(|()| draft.as_file().sync_all())?;
        draft.persist_noclobber(&path)?;
        File::open(path.with_file_name(""))?.sync_all()
    }
}

pub async fn run(ExportFlags { image, target, folder, endpoint }: ExportFlags) -> Outcome {
    let mut target = Target::open(&target)?;
    let bar = output::bar(&image, 0)?;
    let mut write = |offset, data: &[u8]| {
        bar.set_position(offset);
        Ok(target.write(offset, data).doing("write the image")?)
    };
    let record = match folder {
        Some(folder) => from_folder(&folder, &image, &bar, &mut write)?,
        None => from_server(&endpoint, image, &bar, &mut write).await?,
    };
    target.finish(record.size).doing("write the image")?;
    drop(bar);
    let size = record.size;
    let sector_size = record.layout.sector_size;
    let kind = record
        .filesystem()
        .map_or("--block".into(), |filesystem| format!("--filesystem {filesystem}"));
    let layout = if record.header.is_some() {
        "encrypted=true".into()
    } else {
        format!("sectorSize={sector_size}")
    };
    eprintln!(
        "exported {}; `bowline import` takes it with --size {size} {kind} -p {layout}",
        record.id
    );
    Ok(())
}

type Sink<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Outcome;

async fn from_server(
    endpoint: &EndpointFlag,
    given: String,
    bar: &ProgressBar,
    write: Sink<'_>,
) -> Outcome<Record> {
    let mut pieces = endpoint.answer(endpoint.admin()?.export(Subject { given }).await)?;
    let mut next = async || -> Outcome<Piece> {
        Ok(pieces
            .message()
            .await
            .map_err(|status| status.message().to_owned())?
            .ok_or("the image was cut off")?)
    };
    let record = Record::from_peer(&next().await?.record)?;
    bar.set_length(record.size);
    loop {
        match next().await? {
            last if last.data.is_empty() && last.offset == record.size => return Ok(record),
            last if last.data.is_empty() => {
                return Err("the volume grew meanwhile; try again".into());
            }
            Piece { offset, data, .. } => write(offset, &data)?,
        }
    }
}

fn from_folder(folder: &Path, given: &str, bar: &ProgressBar, write: Sink) -> Outcome<Record> {
    let mut meant = Vec::new();
    for scope in [Scope::Volumes, Scope::Deleted, Scope::Snapshots] {
        if meant.is_empty() {
            meant.extend(
                read_folder(folder, scope)?
                    .iter()
                    .filter(|image| image.is_called(given))
                    .map(|image| image.id),
            );
        }
    }
    let [id] = meant[..] else {
        return Err(format!(
            "{} images there are called {given:?}; name one by its id",
            meant.len()
        )
        .into());
    };
    let reader = Reader::open(folder)?;
    let at_first = reader.generation(id)?;
    let (record, image) = reader.image(id)?;
    bar.set_length(record.size);
    go_direct(&image);
    let mut buffer = Buffer::default();
    for chunk in chunks(data_ranges(&image, 0..record.size), record.size) {
        let chunk = chunk
            .and_then(|chunk| buffer.read(&image, &chunk).map(|()| chunk))
            .doing("read the image")?;
        if !is_zero(&buffer) {
            write(chunk.start, &buffer)?;
        }
    }
    if reader.generation(id)? == at_first {
        Ok(record)
    } else {
        Err(pool::Error::Locked(id).into())
    }
}
