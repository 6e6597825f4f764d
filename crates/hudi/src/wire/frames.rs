//! Splits a log file into blocks.
//!
//! A block is a marker, its length, a format version, a kind, a header, its content, a footer
//! and its length again. A writer that dies leaves a block whose two lengths disagree, and the
//! next writer may append after it, so reading resumes at the next marker.

use super::{AvroCursor, DecodeError, Decoded};

pub const MARKER: &[u8] = b"#HUDI#";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogBlockKind {
    /// Undoes the earlier blocks of [`LogBlock::target`]. It is Hudi's only command.
    Rollback,
    Delete,
    Avro,
    HFile,
    Parquet,
    /// Change data for incremental queries, which holds none of the table's rows.
    Changes,
    Unknown(u32),
    /// Cut short or damaged. It has as much of its header as could be read.
    #[default]
    Torn,
}

#[derive(Debug, Default)]
pub struct LogBlock<'a> {
    pub offset: usize,
    pub kind: LogBlockKind,
    pub instant: Option<&'a str>,
    pub target: Option<&'a str>,
    pub schema: Option<&'a str>,
    /// Its records hold only the columns that they change.
    pub partial: bool,
    /// Written by log compaction: it repeats blocks that are still in the log.
    pub repeats: bool,
    pub content: &'a [u8],
}

pub fn blocks(file: &[u8]) -> impl Iterator<Item = LogBlock<'_>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let rest = file.get(offset..).filter(|rest| !rest.is_empty())?;
        let mut block = LogBlock { offset, ..LogBlock::default() };
        let whole = whole_length(rest);
        let length = whole.unwrap_or_else(|| next_marker(rest));
        let kind = read_block(&mut AvroCursor(&rest[..length]), &mut block);
        if let (Some(_), Ok(kind)) = (whole, kind) {
            block.kind = kind;
        }
        offset += length;
        Some(block)
    })
}

/// The records of an Avro block, each still encoded.
pub fn records(content: &[u8]) -> Decoded<impl Iterator<Item = Decoded<&[u8]>>> {
    let mut cursor = AvroCursor(content);
    let version = cursor.u32()?;
    if !(1..=3).contains(&version) {
        return Err(DecodeError::Unsupported(format!("an Avro block of version {version}")));
    }
    let mut left = Some(cursor.u32()?);
    Ok(std::iter::from_fn(move || {
        let count = left.take()?;
        if count == 0 {
            return cursor.finish().err().map(Err);
        }
        Some(cursor.sized().inspect(|_| left = Some(count - 1)))
    }))
}

/// The length of the block at the start of `bytes`, if all of it is there.
fn whole_length(bytes: &[u8]) -> Option<usize> {
    let mut cursor = AvroCursor(bytes.strip_prefix(MARKER)?);
    let length = cursor.u64().ok()?;
    let body = cursor.take(length).ok()?;
    // The closing length counts the marker, and the opening one does not.
    let closing = u64::from_be_bytes(*body.last_chunk()?);
    (closing == length + MARKER.len() as u64).then_some(bytes.len() - cursor.0.len())
}

fn next_marker(bytes: &[u8]) -> usize {
    let found = bytes.windows(MARKER.len()).skip(1).position(|window| window == MARKER);
    found.map_or(bytes.len(), |position| position + 1)
}

fn read_block<'a>(cursor: &mut AvroCursor<'a>, block: &mut LogBlock<'a>) -> Decoded<LogBlockKind> {
    cursor.take(MARKER.len() + size_of::<u64>())?;
    if cursor.u32()? != 1 {
        return Err(DecodeError::Malformed("the log format's version is not 1"));
    }
    let kind = match cursor.u32()? {
        0 => LogBlockKind::Rollback,
        1 => LogBlockKind::Delete,
        3 => LogBlockKind::Avro,
        4 => LogBlockKind::HFile,
        5 => LogBlockKind::Parquet,
        6 => LogBlockKind::Changes,
        other => LogBlockKind::Unknown(other),
    };
    for _ in 0..cursor.u32()? {
        let (key, value) = (cursor.u32()?, str::from_utf8(cursor.sized()?).ok());
        // The keys are positions in Hudi's `HeaderMetadataType`.
        match key {
            0 => block.instant = value,
            1 => block.target = value,
            2 => block.schema = value,
            4 => block.repeats = true,
            7 => block.partial = value.is_some_and(|text| text.eq_ignore_ascii_case("true")),
            _ => {}
        }
    }
    let length = cursor.u64()?;
    block.content = cursor.take(length)?;
    block.instant.map(|_| kind).ok_or(DecodeError::Malformed("a block names no instant"))
}
