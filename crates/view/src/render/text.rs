//! Delimited text, fixed-width text and JSON Lines. A value that a dialect cannot hold is an error.

use std::io::Write;

use arrow::array::RecordBatch;
use iceberg::spec::Schema;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail};
use tarnfs_table::parquet_file::Batches;
use tarnfs_table::{FileFormat, TextDialect};

use super::field::FieldEncoder;
use super::style::TextStyle;
use super::value::{TextEncoder, json_object};

/// Spells a few batches at once on every core, writes them in order, and counts their rows.
pub fn write_rows(
    env: &Env,
    mut batches: Batches,
    spell: impl Fn(&RecordBatch) -> Result<Vec<u8>> + Sync,
    out: &mut dyn Write,
) -> Result<u64> {
    let mut rows = 0;
    loop {
        let some = batches.by_ref().take(env.threads.min(8) * 2).collect::<Result<Vec<_>>>()?;
        if some.is_empty() {
            return Ok(rows);
        }
        rows += some.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
        for text in env.parallel(some, |batch| spell(&batch))? {
            out.write_all(&text)?;
        }
    }
}

/// All that comes before the rows.
pub fn csv_header(schema: &Schema, style: &TextStyle) -> Result<Vec<u8>> {
    let mark = if style.has_byte_order_mark { "\u{feff}" } else { "" };
    let mut out = [mark, &style.line_end().repeat(style.dialect.skip_lines)].concat();
    if style.dialect.has_header {
        let writer = RecordWriter::new(style);
        for (position, field) in schema.as_struct().fields().iter().enumerate() {
            let start = writer.begin(position, &mut out);
            out.push_str(&field.name);
            writer.end(position, start, false, &mut out).context("the header")?;
        }
        out.push_str(style.line_end());
    }
    style.encode(out)
}

pub fn csv_rows(batch: &RecordBatch, style: &TextStyle) -> Result<Vec<u8>> {
    let fields = batch.schema_ref().fields();
    let columns = fields
        .iter()
        .zip(batch.columns())
        .map(|(field, array)| FieldEncoder::new(field, array, style));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let (writer, mut out) = (RecordWriter::new(style), String::new());
    for row in 0..batch.num_rows() {
        for (position, column) in columns.iter().enumerate() {
            let start = writer.begin(position, &mut out);
            let written = match column.is_null(row) {
                true => writer.null(position, &mut out),
                false => column
                    .text(row, &mut out)
                    .and_then(|()| writer.end(position, start, column.is_number, &mut out)),
            };
            written.map_err(|error| {
                error.context(format_args!("column {}", fields[position].name()))
            })?;
        }
        out.push_str(style.line_end());
    }
    style.encode(out)
}

pub fn json_rows(batch: &RecordBatch) -> Result<String> {
    let columns = TextEncoder::named(batch.schema_ref().fields(), batch.columns())?;
    let mut out = String::new();
    for row in 0..batch.num_rows() {
        json_object(&columns, row, &mut out)?;
        out.push('\n');
    }
    Ok(out)
}

/// Separates, quotes, escapes or pads the values that are appended to a text.
struct RecordWriter<'a> {
    style: &'a TextStyle,
    is_fixed: bool,
    /// The bytes that a reader may take for something other than text.
    is_special: [bool; 256],
}

impl<'a> RecordWriter<'a> {
    fn new(style: &'a TextStyle) -> Self {
        let (dialect, mut is_special) = (&style.dialect, [false; 256]);
        let signs = [b'\r', b'\n'].into_iter().chain(dialect.delimiter.bytes().take(1));
        let signs =
            signs.chain(dialect.quote).chain(dialect.escape).chain(dialect.dump().map(|_| 0));
        signs.for_each(|sign| is_special[usize::from(sign)] = true);
        Self { style, is_fixed: dialect.format == Some(FileFormat::Fixed), is_special }
    }

    /// Gives where the value is to start.
    fn begin(&self, position: usize, out: &mut String) -> usize {
        if position > 0 && !self.is_fixed {
            out.push_str(&self.style.dialect.delimiter);
        }
        out.len()
    }

    fn null(&self, position: usize, out: &mut String) -> Result<()> {
        let start = out.len();
        out.push_str(&self.style.dialect.null);
        if self.is_fixed { self.pad(position, start, false, out) } else { Ok(()) }
    }

    /// Makes the value that starts at `start` a field that reads back as that value.
    fn end(&self, position: usize, start: usize, is_number: bool, out: &mut String) -> Result<()> {
        let (dialect, value) = (&self.style.dialect, &out[start..]);
        if self.is_fixed {
            if value.contains(['\r', '\n'])
                || value.ends_with(' ')
                || value.trim_start_matches(' ') == dialect.null
            {
                bail!(
                    Invalid,
                    "{value:.80?} has a line end, ends in a space or would be read as null"
                );
            }
            return self.pad(position, start, is_number, out);
        }
        // Databases write null as a bare `\N`, and many readers trim what is not in quotes.
        let is_unclear =
            dialect.quote.is_some() && (matches!(value, "" | r"\N") || value.trim() != value);
        let is_special = value.bytes().any(|byte| self.is_special[usize::from(byte)]);
        if is_special || is_unclear || value == dialect.null || value.starts_with('\u{feff}') {
            let field = self.protected(value)?;
            out.replace_range(start.., &field);
        }
        Ok(())
    }

    fn protected(&self, value: &str) -> Result<String> {
        let dialect = &self.style.dialect;
        let (quote, escape) = (dialect.quote.map(char::from), dialect.escape.map(char::from));
        let mut field = String::from_iter(quote);
        for (at, character) in value.char_indices() {
            let is_escaped = match (quote, escape) {
                (Some(quote), _) => [Some(quote), escape].contains(&Some(character)),
                (None, Some(escape)) => {
                    let is_first = at == 0
                        && (character == '\u{feff}'
                            || value == dialect.null && dialect.dump().is_none());
                    is_first
                        || [escape, '\r', '\n'].contains(&character)
                        || dialect.delimiter.starts_with(character)
                }
                (None, None) => false,
            };
            match (character, dialect.dump().filter(|_| quote.is_none())) {
                ('\n', Some(_)) => field.push_str(r"\n"),
                ('\r', Some(_)) => field.push_str(r"\r"),
                ('\t', Some(_)) => field.push_str(r"\t"),
                ('\0', Some(TextDialect::PgText)) => field.push_str(r"\000"),
                ('\0', Some(_)) => field.push_str(r"\0"),
                _ => field
                    .extend(escape.or(quote).filter(|_| is_escaped).into_iter().chain([character])),
            }
        }
        field.extend(quote);
        let splits = || {
            value.contains(['\r', '\n'])
                || value.starts_with('\u{feff}')
                || format!("{value}{}", dialect.delimiter).find(&dialect.delimiter)
                    != Some(value.len())
        };
        if quote.is_none() && field == dialect.null {
            bail!(Invalid, "{value:?} would be read as null; set another null, or a quote");
        }
        if quote.or(escape).is_none() && splits() {
            bail!(
                Invalid,
                "{value:.80?} holds the delimiter or a line end; set a quote or an escape"
            );
        }
        Ok(field)
    }

    /// Numbers stand at the right of their fields, and all else at the left.
    fn pad(&self, position: usize, start: usize, is_number: bool, out: &mut String) -> Result<()> {
        let (value, width) =
            (&out[start..], self.style.dialect.widths.get(position).copied().unwrap_or(0));
        let bytes =
            if value.is_ascii() { value.len() } else { self.style.encode(value.to_owned())?.len() };
        let Some(spaces) = width.checked_sub(bytes) else {
            bail!(Invalid, "{value:.80?} has {bytes} bytes, and its field has {width}");
        };
        out.insert_str(if is_number { start } else { out.len() }, &" ".repeat(spaces));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Float64Array, StringArray};

    use chrono_tz::Tz;

    use super::*;

    fn batch() -> RecordBatch {
        let text: ArrayRef =
            Arc::new(StringArray::from(vec![None, Some(""), Some("a,\"b\""), Some("inf")]));
        let number = Arc::new(Float64Array::from(vec![
            Some(0.1),
            Some(f64::NAN),
            Some(f64::NEG_INFINITY),
            None,
        ]));
        RecordBatch::try_from_iter([("t", text), ("n", number)]).unwrap()
    }

    #[test]
    fn csv_tells_null_from_the_empty_string() {
        let style =
            TextStyle { dialect: Default::default(), zone: Tz::UTC, has_byte_order_mark: false };
        let expected = ",0.1\n\"\",NaN\n\"a,\"\"b\"\"\",-Infinity\ninf,\n";
        assert_eq!(csv_rows(&batch(), &style).unwrap(), expected.as_bytes());
    }

    #[test]
    fn json_quotes_what_is_not_a_number() {
        let lines = [
            r#"{"t":null,"n":0.1}"#,
            r#"{"t":"","n":"NaN"}"#,
            r#"{"t":"a,\"b\"","n":"-Infinity"}"#,
            r#"{"t":"inf","n":null}"#,
        ];
        assert_eq!(json_rows(&batch()).unwrap().lines().collect::<Vec<_>>(), lines);
    }
}
