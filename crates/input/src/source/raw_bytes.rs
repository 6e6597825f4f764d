//! Spells the binary columns of a MySQL dump in hexadecimal, so that the dump is text throughout.
//!
//! MySQL writes such a column's bytes as they are, with a backslash before a tab or a line end.
//! People also select them as `CONCAT('0x', HEX(c))`. Each column of a file must be all one or all
//! the other, unless the inbox says that they are raw. A `BIT` has no backslashes, so only its width
//! tells where it ends.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::Arc;

use iceberg::spec::{PrimitiveType, Type};

use tarnfs_base::error::{Result, bail};
use tarnfs_table::TextDialect;

use super::ExpectedColumns;
use super::csv::dump;
use crate::{SourceType, limits};

pub struct HexadecimalBytes {
    dump: BufReader<Box<dyn Read + Send>>,
    expected: Arc<ExpectedColumns>,
    /// How many records have been read.
    records: usize,
    columns: Vec<DumpColumn>,
    /// What is left of the last record.
    spelled: Cursor<Vec<u8>>,
}

struct DumpColumn {
    name: String,
    is_binary: bool,
    /// How many bytes it has, if it is a raw `BIT`.
    width: Option<usize>,
    /// Whether its values so far were hexadecimal digits.
    has_digits: Option<bool>,
}

impl HexadecimalBytes {
    /// Whether a file for this table may be a dump with raw bytes in it.
    pub fn is_needed(expected: &ExpectedColumns) -> bool {
        let dialect = &expected.settings.dialect;
        dialect.dump().is_some_and(TextDialect::is_mysql)
            && (&*dialect.delimiter, dialect.quote, dialect.escape) == ("\t", None, Some(b'\\'))
            && expected.names.fields.iter().any(|field| is_binary(&field.field_type))
    }

    pub fn new(dump: Box<dyn Read + Send>, expected: &Arc<ExpectedColumns>) -> Self {
        let columns = columns(expected, expected.settings.dialect.columns.iter().cloned());
        let (dump, expected) = (BufReader::new(dump), expected.clone());
        Self { dump, expected, records: 0, columns, spelled: Cursor::default() }
    }

    /// The next record, with the bytes of each `BIT` escaped as those of other columns are.
    fn read_record(&mut self) -> Result<Vec<u8>> {
        let mut record = Vec::new();
        // A record that is longer than the limit is refused once it has been passed on.
        let mut dump = self.dump.by_ref().take(limits::RECORD_BYTES as u64 + 1);
        let with_bits =
            self.columns.iter().rposition(|it| it.width.is_some()).map_or(0, |at| at + 1);
        for column in &self.columns[..with_bits] {
            column.width.map_or(Ok(()), |width| read_bits(&mut dump, width, &mut record))?;
            if read_field(&mut dump, &mut record)? != Some(b'\t') {
                return Ok(record);
            }
        }
        while dump.read_until(b'\n', &mut record)? > 0 && is_escaped(&record, record.len() - 1) {}
        Ok(record)
    }

    fn next_record(&mut self) -> Result<Vec<u8>> {
        let record = self.read_record()?;
        let dialect = self.expected.settings.dialect.clone();
        let (is_header, is_row) = (
            self.records == dialect.skip_lines,
            self.records >= dialect.skip_lines + usize::from(dialect.has_header),
        );
        self.records += 1;
        if !is_row {
            if is_header && self.columns.is_empty() {
                let header = String::from_utf8_lossy(&record);
                self.columns = columns(
                    &self.expected,
                    header.trim_start_matches('\u{feff}').split('\t').map(str::to_owned),
                );
            }
            return Ok(record);
        }
        let line_end = dialect.line_end.unwrap_or("\n").as_bytes();
        let end = record
            .strip_suffix(line_end)
            .or(record.strip_suffix(b"\n"))
            .map_or(record.len(), <[u8]>::len);
        let ends =
            memchr::memchr_iter(b'\t', &record).filter(|at| !is_escaped(&record, *at)).chain([end]);
        let (mut spelled, mut copied, mut start) = (Vec::with_capacity(record.len()), 0, 0);
        for (column, end) in self.columns.iter_mut().zip(ends) {
            let field = &record[start..end];
            if column.is_binary
                && !field.is_empty()
                && field != dialect.null.as_bytes()
                && let Some(bytes) =
                    column.raw_bytes(field, self.expected.settings.has_raw_bytes)?
            {
                spelled.extend(
                    [&record[copied..start], b"0x", hex::encode(bytes).as_bytes()].concat(),
                );
                copied = end;
            }
            start = end + 1;
        }
        spelled.extend(&record[copied..]);
        Ok(spelled)
    }
}

impl DumpColumn {
    /// A field's bytes, unless it is digits already.
    fn raw_bytes(&mut self, field: &[u8], is_known_raw: bool) -> Result<Option<Vec<u8>>> {
        let digits = field.trim_ascii_end().strip_prefix(b"0x").filter(|_| !is_known_raw);
        let has_digits = digits.is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
        if self.has_digits.replace(has_digits) == Some(!has_digits) {
            bail!(
                Invalid,
                "column {}: some values are 0x and hexadecimal digits, and others are raw bytes; if all are raw, set the inbox's binary=raw",
                self.name.trim()
            );
        }
        Ok(dump::unescape_bytes(field, TextDialect::MysqlTab).filter(|_| !has_digits))
    }
}

/// Reads to the end of a field, and gives the tab or the line end that ends it.
fn read_field(dump: &mut impl BufRead, record: &mut Vec<u8>) -> io::Result<Option<u8>> {
    for byte in dump.bytes() {
        let byte = byte?;
        record.push(byte);
        if matches!(byte, b'\t' | b'\n') && !is_escaped(record, record.len() - 1) {
            return Ok(Some(byte));
        }
    }
    Ok(None)
}

/// Reads the bytes of a `BIT`, or the `\N` of a null.
fn read_bits(dump: &mut impl BufRead, width: usize, record: &mut Vec<u8>) -> io::Result<()> {
    let mut bytes = Vec::with_capacity(width + 1);
    while let Some(&next) = dump.fill_buf()?.first() {
        if bytes == b"\\N" && matches!(next, b'\t' | b'\n') {
            record.extend(bytes);
            return Ok(());
        } else if bytes.len() >= width && (&bytes[..], next) != (b"\\", b'N') {
            break;
        }
        bytes.push(next);
        dump.consume(1);
    }
    for byte in bytes {
        record.extend(matches!(byte, b'\t' | b'\n' | b'\\').then_some(b'\\'));
        record.push(byte);
    }
    Ok(())
}

fn columns(expected: &ExpectedColumns, names: impl Iterator<Item = String>) -> Vec<DumpColumn> {
    let settings = &expected.settings;
    let column = |name: String| {
        let field = expected.names.field(&name).filter(|it| is_binary(&it.field_type));
        let bits = field.and_then(|it| SourceType::of_bit_column(it)?.bits);
        let width = bits.filter(|_| settings.has_raw_bytes && !settings.dialect.has_header);
        let (is_binary, width) = (field.is_some(), width.map(|bits| bits.div_ceil(8) as usize));
        DumpColumn { name, is_binary, width, has_digits: None }
    };
    names.map(column).collect()
}

fn is_binary(of: &Type) -> bool {
    matches!(of, Type::Primitive(PrimitiveType::Binary | PrimitiveType::Fixed(_)))
}

fn is_escaped(text: &[u8], at: usize) -> bool {
    text[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1
}

impl Read for HexadecimalBytes {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.spelled.fill_buf()?.is_empty() {
            self.spelled = Cursor::new(self.next_record()?);
        }
        self.spelled.read(out)
    }
}
