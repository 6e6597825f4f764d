//! A column chunk of the base file: which of its rows are live, and its pages' bytes.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type as Physical};
use parquet::compression::{CodecOptions, create_codec};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::schema::types::ColumnDescriptor;
use roaring::RoaringTreemap;

use tarnfs_base::error::{Error, Result, bail, contain_panic, err};
use tarnfs_table::parquet_file::StoredFile;

use crate::page::{ColumnShape, Damage, PageHeader, PageKind, Width};
use crate::slot::Slot;
use crate::transcode::Conversion;

/// Writers aim for a megabyte, and pass it only for a value that is larger.
const MAX_PAGE: usize = 256 << 20;
/// pyarrow's limit. A header is long only where it holds long statistics.
const MAX_HEADER: u64 = 16 << 20;
/// Enough for nearly every header.
const HEADER_GUESS: u64 = 256;

impl From<Damage> for Error {
    fn from(Damage(what): Damage) -> Self {
        err!(Corrupt, "{what}")
    }
}

/// A row group of the base file that has live rows.
#[derive(Clone, Copy)]
pub struct LiveRowGroup {
    pub index: usize,
    /// The position in the file of its first row.
    pub first_row: u64,
    pub rows: u64,
    pub live_rows: u64,
}

impl LiveRowGroup {
    pub fn all(base: &ParquetMetaData, dead: &RoaringTreemap) -> Vec<Self> {
        let mut end = 0;
        let groups = base.row_groups().iter().enumerate().map(|(index, group)| {
            let (first_row, rows) = (end, group.num_rows() as u64);
            end += rows;
            Self { index, first_row, rows, live_rows: count_live(dead, first_row..end) }
        });
        groups.filter(|group| group.live_rows > 0).collect()
    }

    pub fn is_touched(&self) -> bool {
        self.live_rows < self.rows
    }
}

#[derive(Clone, Copy)]
pub struct ViewChunk {
    pub group: LiveRowGroup,
    pub column: usize,
    pub changes: PageChanges,
}

/// What a chunk's pages need, besides losing their dead rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PageChanges {
    /// Set where they must be converted, as they always are for the `.hive` form.
    pub conversion: Option<Conversion>,
    /// Whether the column is required in the file and optional in the view. Its pages are converted too.
    pub adds_levels: bool,
    /// Whether the dictionary may hold values that none of the chunk's rows has.
    pub has_unused_entries: bool,
}

impl PageChanges {
    /// The most that some of a chunk's pages take once changed, given their uncompressed bytes.
    pub fn bound(self, chunk: &ColumnChunkMetaData, bytes: u64, levels: u64, pages: u64) -> u64 {
        /// One run of levels with its length, and a byte more for each size in the header.
        const ADDED_LEVELS: u64 = 12;
        let converted = self.conversion.map_or(bytes, |it| it.bound(chunk, bytes, levels));
        converted + if self.adds_levels { pages * ADDED_LEVELS } else { 0 }
    }
}

impl ViewChunk {
    /// The room that it is given where it cannot be copied.
    pub fn slot(&self, base: &StoredFile) -> Slot {
        Slot::of(self.metadata(base), self.changes)
    }

    /// Its row group and column.
    pub fn place(&self) -> (usize, usize) {
        (self.group.index, self.column)
    }

    pub fn metadata<'a>(&self, base: &'a StoredFile) -> &'a ColumnChunkMetaData {
        base.metadata().row_group(self.group.index).column(self.column)
    }

    /// Says which chunk a failure is about.
    pub fn blame(&self, base: &StoredFile, error: Error) -> Error {
        let (column, group) = (self.metadata(base).column_path(), self.group.index);
        error.context(format_args!("{}: column {column} of row group {group}", base.id()))
    }
}

pub fn has_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    chunk.encodings().any(|it| matches!(it, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY))
}

pub fn count_live(dead: &RoaringTreemap, rows: Range<u64>) -> u64 {
    let dead_before = |row: u64| row.checked_sub(1).map_or(0, |last| dead.rank(last));
    rows.end - rows.start - (dead_before(rows.end) - dead_before(rows.start))
}

/// The live rows among `rows`, counted from the row `origin`.
pub fn live_ranges(dead: &RoaringTreemap, rows: Range<u64>, origin: u64) -> Vec<Range<usize>> {
    let mut positions = dead.iter();
    positions.advance_to(rows.start);
    let mut ranges = Vec::new();
    let mut start = rows.start;
    for end in positions.take_while(|&row| row < rows.end).chain([rows.end]) {
        if start < end {
            ranges.push((start - origin) as usize..(end - origin) as usize);
        }
        start = end + 1;
    }
    ranges
}

pub fn shape_of(column: &ColumnDescriptor) -> Result<ColumnShape> {
    let width = match column.physical_type() {
        Physical::BOOLEAN => Width::Bit,
        Physical::INT32 | Physical::FLOAT => Width::Bytes(4),
        Physical::INT64 | Physical::DOUBLE => Width::Bytes(8),
        Physical::INT96 => Width::Bytes(12),
        Physical::BYTE_ARRAY => Width::Prefixed,
        Physical::FIXED_LEN_BYTE_ARRAY if column.type_length() > 0 => {
            Width::Bytes(column.type_length() as usize)
        }
        Physical::FIXED_LEN_BYTE_ARRAY => bail!(Corrupt, "its values have no length"),
    };
    let (max_repetition, max_definition) =
        (column.max_rep_level() as u16, column.max_def_level() as u16);
    Ok(ColumnShape { width, max_repetition, max_definition })
}

/// A page of a stored chunk.
pub struct Page {
    pub header: PageHeader,
    /// Where the header starts and the body ends, in the base file.
    pub stored: Range<u64>,
    /// The rows that have levels in it, as positions in the file. A row may span pages.
    pub rows: Range<u64>,
    /// Its size with its header once decompressed, or the most that it takes once converted.
    pub bound: u64,
}

impl Page {
    /// What it takes to hold the page stored, decompressed and filtered.
    pub fn working_memory(&self) -> usize {
        self.header.stored_size + self.header.size + self.bound as usize
    }
}

/// Reads a chunk's pages through a window, so that small pages share a request.
pub struct PageReader<'a> {
    base: &'a StoredFile,
    codec: Compression,
    pub shape: ColumnShape,
    /// Where reading stops.
    end: u64,
    window_len: u64,
    window: (u64, Bytes),
    zstd: Option<zstd::bulk::Decompressor<'static>>,
    decompressed: Vec<u8>,
}

impl<'a> PageReader<'a> {
    pub fn new(base: &'a StoredFile, chunk: &ViewChunk, end: u64, window_len: u64) -> Result<Self> {
        let metadata = chunk.metadata(base);
        let (codec, shape) = (metadata.compression(), shape_of(metadata.column_descr())?);
        let (window, decompressed) = Default::default();
        Ok(Self { base, codec, shape, end, window_len, window, zstd: None, decompressed })
    }

    fn bytes(&mut self, range: Range<u64>) -> Result<Bytes> {
        let (start, held) = &self.window;
        if range.start < *start || range.end > start + held.len() as u64 {
            let end = range.end.max(self.end.min(range.start + self.window_len));
            self.window = (range.start, self.base.read(range.start..end)?);
        }
        let (start, held) = &self.window;
        if range.end > start + held.len() as u64 {
            bail!(Corrupt, "the file is shorter than its footer says");
        }
        Ok(held.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    /// The checked header at an offset, and the bytes that its page takes.
    pub fn header(&mut self, start: u64) -> Result<(PageHeader, Range<u64>)> {
        let mut guess = HEADER_GUESS;
        let (header, len) = loop {
            let end = self.end.min(start + guess);
            match PageHeader::parse(&self.bytes(start..end)?)? {
                Some(parsed) => break parsed,
                None if end == self.end => bail!(Corrupt, "a page header is cut short"),
                None if guess >= MAX_HEADER => bail!(Limit, "a page header is over 16 MiB"),
                None => guess *= 16,
            }
        };
        let largest = header.size.max(header.stored_size);
        if largest > MAX_PAGE {
            bail!(Limit, "a page claims {largest} bytes, over the limit of 256 MiB");
        }
        let stored = start..start + (len + header.stored_size) as u64;
        if stored.end > self.end {
            bail!(Corrupt, "a page runs past the end of its chunk");
        }
        Ok((header, stored))
    }

    /// Checks the pages that start in a range against their checksums, and gives the offset of the
    /// next one that is worth checking. A header that we cannot read is left to the view's reader.
    pub fn check_copied(&mut self, mut range: Range<u64>) -> Result<u64> {
        while !range.is_empty() {
            match self.header(range.start) {
                Ok((header, stored)) if header.checksum.is_some() => {
                    self.stored_body(&header, stored.end)?;
                    range.start = stored.end;
                }
                Err(error) if error.may_pass() => return Err(error),
                _ => return Ok(self.end),
            }
        }
        Ok(range.start)
    }

    fn stored_body(&mut self, header: &PageHeader, end: u64) -> Result<Bytes> {
        let stored = self.bytes(end - header.stored_size as u64..end)?;
        if header.checksum.is_some_and(|checksum| checksum != crc32fast::hash(&stored)) {
            bail!(Corrupt, "a page does not match its checksum");
        }
        Ok(stored)
    }

    /// A page's body, checked and decompressed.
    pub fn body(&mut self, page: &Page) -> Result<&[u8]> {
        let header = &page.header;
        let stored = self.stored_body(header, page.stored.end)?;
        let plain_len = match header.kind {
            _ if self.codec == Compression::UNCOMPRESSED => stored.len(),
            PageKind::DataV2 { is_compressed: false, .. } => stored.len(),
            PageKind::DataV2 { level_sizes: [repetition, definition], .. } => {
                repetition + definition
            }
            _ => 0,
        };
        let (Some((plain, compressed)), Some(len)) =
            (stored.split_at_checked(plain_len), header.size.checked_sub(plain_len))
        else {
            bail!(Corrupt, "a page is shorter than its levels");
        };
        self.decompressed.clear();
        self.decompressed.reserve(header.size);
        self.decompressed.extend_from_slice(plain);
        if len > 0 && !compressed.is_empty() {
            let result = self.decompress(compressed, len);
            result.map_err(|cause| {
                err!(Corrupt, "a page cannot be decompressed: {cause}").caused_by(cause)
            })?;
        }
        if self.decompressed.len() != header.size {
            bail!(Corrupt, "a page is not of the size that its header says");
        }
        Ok(&self.decompressed)
    }

    /// Appends what should be `len` bytes. The `parquet` crate's codecs serve only where they
    /// stop at that length, and cost no extra copy.
    fn decompress(&mut self, compressed: &[u8], len: usize) -> Result<()> {
        let out = &mut self.decompressed;
        let mut read_all = |decoder: &mut dyn Read| decoder.take(len as u64 + 1).read_to_end(out);
        match self.codec {
            Compression::GZIP(_) => {
                read_all(&mut flate2::bufread::MultiGzDecoder::new(compressed))?;
            }
            Compression::BROTLI(_) => {
                read_all(&mut brotli::Decompressor::new(compressed, compressed.len()))?;
            }
            Compression::ZSTD(_) => {
                let zstd = match &mut self.zstd {
                    Some(zstd) => zstd,
                    none => none.insert(zstd::bulk::Decompressor::new()?),
                };
                let mut rest = std::io::Cursor::new(out);
                rest.set_position(rest.get_ref().len() as u64);
                zstd.decompress_to_buffer(compressed, &mut rest)?;
            }
            other => {
                let start = out.len();
                if let Some(mut codec) = create_codec(other, &CodecOptions::default())? {
                    let written =
                        contain_panic(|| Ok(codec.decompress(compressed, out, Some(len))?))?;
                    out.truncate(start + written);
                }
            }
        }
        Ok(())
    }
}
