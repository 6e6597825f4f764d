//! Opens a dropped file in its format, which its extension or else its first bytes decide.
//!
//! Each format's module cuts the file into parts that decode without each other, and each part
//! into blocks of named columns.

mod csv;
mod declared;
pub mod events;
mod header;
mod json;
mod parquet;
mod raw_bytes;
mod text;
mod totals;
mod xlsx;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};
use iceberg::spec::{NestedField, NestedFieldRef};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::pipeline::ResultStream;
use tarnfs_table::FileFormat;

use self::events::{Origins, SourceTableGuard};
use self::raw_bytes::HexadecimalBytes;
use self::text::{Compression, TextReader};
use crate::block::RawBlock;
use crate::names::Names;
use crate::settings::InputSettings;
use crate::value::MarkHint;
use crate::{BAD_ROWS_SUFFIX, Input, limits};

/// What a format needs to know of the table. With no table, `names` is empty.
#[derive(Clone)]
pub struct ExpectedColumns {
    pub names: Names,
    /// The indexes of the key's columns.
    pub key: Vec<usize>,
    pub settings: InputSettings,
    /// The most of a file that its reader may hold in memory at once.
    pub held_bytes: u64,
    /// Whether the table is ordered by its rows' places in their source's log.
    pub has_positions: bool,
    pub origins: Origins,
    /// See [`events::FeedHistory::replaced_up_to`].
    pub replaced_up_to: Option<String>,
    pub guard: Option<SourceTableGuard>,
    /// See [`Input::is_routed`].
    pub is_routed: bool,
    /// Whether the file is read only to learn its columns, so that a type which differs is no fault.
    pub is_surveyed: bool,
}

impl ExpectedColumns {
    /// A dump names no columns. Once a mirrored table has gained one, the list in the inbox's
    /// settings may put a new dump's values under the wrong names.
    pub fn check_dump_is_current(&self) -> Result<()> {
        let listed = &self.settings.dialect.columns;
        let newest = self.names.fields.iter().rposition(|it| it.name != crate::SOURCE_POSITION);
        let is_listed = |column| listed.iter().any(|name| self.names.find(name) == Some(column));
        match newest.filter(|it| self.has_positions && !listed.is_empty() && !is_listed(*it)) {
            Some(column) => bail!(
                Invalid,
                "the inbox's list of columns lacks {}, the table's newest; run `tarnfs create --ddl` \
                 with the source's present schema, or drop the column if the source has",
                self.names.fields[column].name
            ),
            None => Ok(()),
        }
    }
}

pub struct InputSource {
    /// Stretches of the file, in order, that decode without each other.
    pub parts: ResultStream<ResultStream<RawBlock>>,
    pub stored_bytes: u64,
    /// The memory that decoding one part may take, which limits how many are decoded at once.
    pub part_bytes: u64,
    pub mark_hint: MarkHint,
    /// Refuses the file for what only all of its blocks together show.
    pub finish: Box<dyn FnOnce() -> Result<()> + Send>,
    /// Whether a later block may have columns that the first has not.
    pub ragged: bool,
    /// The lines above the rows of delimited or fixed text, with their line ends.
    pub head: Option<String>,
}

impl InputSource {
    fn of(parts: ResultStream<ResultStream<RawBlock>>) -> Self {
        Self {
            parts,
            stored_bytes: 0,
            part_bytes: 2 * limits::BLOCK_BYTES as u64,
            mark_hint: MarkHint::None,
            finish: Box::new(|| Ok(())),
            ragged: false,
            head: None,
        }
    }

    fn empty() -> Self {
        Self::of(Box::new(std::iter::empty()))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum InputFormat {
    Parquet,
    Xlsx,
    Csv,
    Tsv,
    Json,
}

const FORMATS: &str = "Parquet, CSV, TSV, JSON, JSON Lines or xlsx";

/// The blocks have the table's names for their columns, though the formats see the file's.
pub fn open(input: &Input, expected: &Arc<ExpectedColumns>) -> Result<InputSource> {
    let dialect = expected.settings.dialect.clone();
    if dialect.renames.is_empty() {
        return open_as_named(input, expected);
    }
    let in_file = |field: &NestedFieldRef| {
        Arc::new(NestedField {
            name: dialect.file_name(&field.name).to_owned(),
            ..(**field).clone()
        })
    };
    let names = Names::new(&expected.names.fields.iter().map(in_file).collect::<Vec<_>>());
    let source = open_as_named(
        input,
        &Arc::new(ExpectedColumns { names, ..ExpectedColumns::clone(expected) }),
    )?;
    let renamed = move |block: Result<RawBlock>| {
        let mut block = block?;
        block.columns.iter_mut().for_each(|it| it.name = dialect.table_name(&it.name).to_owned());
        Ok(block)
    };
    let parts =
        source.parts.map(move |part| Ok(Box::new(part?.map(renamed.clone())) as ResultStream<_>));
    Ok(InputSource { parts: Box::new(parts), ..source })
}

/// A file's size, and the bytes that may tell its format.
fn size_and_head(input: &Input) -> Result<(u64, Vec<u8>)> {
    let stored_bytes = std::fs::metadata(&input.path)?.len();
    limits::check_expansion(stored_bytes, stored_bytes)?;
    let mut head = Vec::new();
    File::open(&input.path)?.take(8).read_to_end(&mut head)?;
    Ok((stored_bytes, head))
}

/// Opens a file that can only be JSON, whatever its name.
fn open_json(input: &Input) -> Result<TextReader> {
    let (stored_bytes, head) = size_and_head(input)?;
    TextReader::open(
        text::decompressed(&input.path, Compression::by_magic(&head))?,
        stored_bytes,
        None,
    )
}

fn open_as_named(input: &Input, expected: &Arc<ExpectedColumns>) -> Result<InputSource> {
    let (stored_bytes, head) = size_and_head(input)?;
    if input.is_routed {
        return Ok(InputSource { stored_bytes, ..json::open(open_json(input)?, expected) });
    }
    let dialect = &expected.settings.dialect;
    let (named, compression) = match dialect.format {
        None => by_name(&input.name)?,
        // Bad rows of these formats are kept as JSON.
        Some(FileFormat::Parquet | FileFormat::Xlsx) if input.name.ends_with(BAD_ROWS_SUFFIX) => {
            (None, None)
        }
        Some(FileFormat::Parquet) => (Some(InputFormat::Parquet), None),
        Some(FileFormat::Xlsx) => (Some(InputFormat::Xlsx), None),
        Some(FileFormat::Jsonl) => (Some(InputFormat::Json), None),
        Some(FileFormat::Csv | FileFormat::Fixed) => (Some(InputFormat::Csv), None),
    };
    let source = match named.or_else(|| by_magic(&head)) {
        _ if stored_bytes == 0 && dialect.trailer.is_none() => InputSource::empty(),
        Some(InputFormat::Parquet) => {
            parquet::open(&input.path, stored_bytes, expected.held_bytes)?
        }
        Some(InputFormat::Xlsx) => xlsx::open(&input.path, stored_bytes, expected)?,
        format => {
            if by_magic(&head).is_some() {
                let says = if dialect.format.is_some() {
                    "the inbox's format is text"
                } else {
                    "its name says text; rename it"
                };
                bail!(Invalid, "it is Parquet or xlsx, but {says}");
            }
            let compression = compression.or_else(|| Compression::by_magic(&head));
            let may_be_raw = format != Some(InputFormat::Json)
                && !input.name.ends_with(BAD_ROWS_SUFFIX)
                && HexadecimalBytes::is_needed(expected);
            let open = |encoding| {
                let bytes = text::decompressed(&input.path, compression)?;
                let bytes = if may_be_raw {
                    Box::new(HexadecimalBytes::new(bytes, expected))
                } else {
                    bytes
                };
                TextReader::open(bytes, stored_bytes, encoding)
            };
            open_text(open, format, input.name.ends_with(BAD_ROWS_SUFFIX), expected)?
        }
    };
    Ok(InputSource { stored_bytes, ..source })
}

fn open_text(
    open: impl Fn(Option<&'static Encoding>) -> Result<TextReader>,
    format: Option<InputFormat>,
    is_of_bad_rows: bool,
    expected: &Arc<ExpectedColumns>,
) -> Result<InputSource> {
    let (dialect, mut encoding) = (&expected.settings.dialect, expected.settings.encoding);
    let (mut text, is_declared) = (open(encoding)?, dialect.is_declared && dialect.is_text());
    let is_json = format == Some(InputFormat::Json)
        || (format.is_none()
            && (is_of_bad_rows || !is_declared)
            && json::begins(text.fill(limits::PART_BYTES)?));
    if let Some(stated) = encoding.filter(|_| !text.has_mark)
        && open(None)?.reads_as_utf8(stated, is_json)?
    {
        if dialect.encoding.is_some() {
            bail!(
                Invalid,
                "the file looks like UTF-8, and the inbox takes {}; send it so, or as UTF-8 with a byte-order mark",
                stated.name()
            );
        }
        (text, encoding) = (open(None)?, None);
    }
    match (is_json, is_declared) {
        (true, _) => Ok(json::open(text, expected)),
        (_, false) => csv::open(text, format, expected),
        _ if dialect.format == Some(FileFormat::Fixed) && !text.has_mark => {
            declared::open(open(None)?, encoding.unwrap_or(UTF_8), expected)
        }
        _ => declared::open(text, UTF_8, expected),
    }
}

/// An extension that names no format, as in `part-0.1` or `orders.2025`, leaves it to the bytes.
fn by_name(name: &str) -> Result<(Option<InputFormat>, Option<Compression>)> {
    let name = name.to_lowercase();
    let extension = |name: &str| Some(Path::new(name).extension()?.to_str()?.to_owned());
    let compression = match extension(&name).as_deref() {
        Some("gz" | "gzip") => Some(Compression::Gzip),
        Some("zst" | "zstd") => Some(Compression::Zstd),
        _ => None,
    };
    let inner = name.rsplit_once('.').filter(|_| compression.is_some()).map(|(inner, _)| inner);
    let format = match extension(inner.unwrap_or(&name)).as_deref() {
        // `x.parquet.gzip` is how pandas' manual names a Parquet file with that codec inside.
        Some("parquet" | "parq" | "pq") => Some(InputFormat::Parquet),
        Some("xlsx" | "xlsm") => Some(InputFormat::Xlsx),
        Some("csv") => Some(InputFormat::Csv),
        Some("tsv" | "tab") => Some(InputFormat::Tsv),
        Some("json" | "jsonl" | "ndjson") => Some(InputFormat::Json),
        Some(
            other @ ("xls" | "xlsb" | "ods" | "orc" | "avro" | "arrow" | "feather" | "xml" | "pdf"
            | "tar" | "tgz" | "bz2" | "xz" | "7z"),
        ) => bail!(Invalid, "tarnfs does not read .{other} files; drop {FORMATS}"),
        Some("zip") => bail!(Invalid, "tarnfs does not read .zip files here; unpack it"),
        _ => None,
    };
    Ok((format, compression))
}

/// Each magic number includes a byte that text does not have, so a header may begin `PAR1`.
fn by_magic(head: &[u8]) -> Option<InputFormat> {
    match head {
        [b'P', b'A', b'R', b'1' | b'E', next, ..]
            if *next < b' ' && !next.is_ascii_whitespace() =>
        {
            Some(InputFormat::Parquet)
        }
        [b'P', b'K', 3, 4, ..] => Some(InputFormat::Xlsx),
        _ => None,
    }
}
