//! Where two images that no longer change differ. A range may be reported needlessly, but never
//! missed.

use std::fs::File;
use std::io;
use std::iter::Peekable;
use std::ops::Range;

use super::copy::{Buffer, chunks, go_direct};
use super::extents::{Extent, data_ranges, extents};

const BLOCK: usize = 4096;

/// A run of a file with data in it, and what must be equal for two runs to be known to hold the
/// same.
type Run = (Range<u64>, Option<u64>);

/// Without reading any data: blocks that both files share on disk are the same.
pub fn by_extents<'a>(
    base: &'a File,
    target: &'a File,
    within: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let runs = |file| {
        let run = |extent: Extent| {
            (extent.range.clone(), extent.shared_at.map(|at| at.wrapping_sub(extent.range.start)))
        };
        extents(file)
            .filter(|extent| !extent.as_ref().is_ok_and(|extent| extent.is_unwritten))
            .map(move |extent| extent.map(run))
    };
    unless_known_equal(runs(base), runs(target), within)
}

/// By reading whatever is data in either file.
pub fn by_content<'a>(
    base: &'a File,
    target: &'a File,
    within: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    [base, target].into_iter().for_each(go_direct);
    let runs =
        |file| data_ranges(file, within.clone()).map(|range| range.map(|range| (range, None)));
    let mut old = Buffer::default();
    let mut new = Buffer::default();
    let mut compare = move |chunk: Range<u64>| {
        new.read(target, &chunk)?;
        // The base may end sooner, and reads as zeros from there on.
        old.read(base, &(chunk.start..base.metadata()?.len().clamp(chunk.start, chunk.end)))?;
        let present = old.len();
        old.resize(new.len())[present..].fill(0);
        let blocks = (chunk.start..).step_by(BLOCK).zip(old.chunks(BLOCK).zip(new.chunks(BLOCK)));
        Ok(blocks
            .filter(|(_, (old, new))| old != new)
            .map(|(at, (_, new))| Ok(at..at + new.len() as u64))
            .collect())
    };
    let suspects = chunks(unless_known_equal(runs(base), runs(target), within.clone()), within.end);
    suspects.flat_map(move |chunk| {
        chunk.and_then(&mut compare).unwrap_or_else(|error| vec![Err(error)])
    })
}

/// The parts of `within` where either side has data, less those where both have the same mark.
fn unless_known_equal(
    base: impl Iterator<Item = io::Result<Run>>,
    target: impl Iterator<Item = io::Result<Run>>,
    within: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut base = base.peekable();
    let mut target = target.peekable();
    let mut position = within.start;
    std::iter::from_fn(move || {
        while position < within.end {
            let start = std::mem::replace(&mut position, within.end);
            let sides =
                state_at(&mut base, start).and_then(|old| Ok((old, state_at(&mut target, start)?)));
            let ((old, old_until), (new, new_until)) = match sides {
                Ok(sides) => sides,
                Err(error) => return Some(Err(error)),
            };
            position = position.min(old_until).min(new_until);
            if old != new || old == State::Data(None) {
                return Some(Ok(start..position));
            }
        }
        None
    })
}

#[derive(PartialEq)]
enum State {
    Zeros,
    Data(Option<u64>),
}

/// What a file has at `position`, and up to where.
fn state_at(
    runs: &mut Peekable<impl Iterator<Item = io::Result<Run>>>,
    position: u64,
) -> io::Result<(State, u64)> {
    while runs
        .next_if(|run| !run.as_ref().is_ok_and(|(range, _)| range.end > position))
        .transpose()?
        .is_some()
    {}
    Ok(match runs.peek() {
        Some(Ok((range, mark))) if range.start <= position => (State::Data(*mark), range.end),
        Some(Ok((range, _))) => (State::Zeros, range.start),
        Some(Err(_)) | None => (State::Zeros, u64::MAX),
    })
}

/// Joins ranges that touch.
pub fn coalesce(
    ranges: impl Iterator<Item = io::Result<Range<u64>>>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut ranges = ranges.peekable();
    std::iter::from_fn(move || {
        Some(ranges.next()?.map(|mut range| {
            while let Some(Ok(next)) =
                ranges.next_if(|next| next.as_ref().is_ok_and(|next| next.start == range.end))
            {
                range.end = next.end;
            }
            range
        }))
    })
}
