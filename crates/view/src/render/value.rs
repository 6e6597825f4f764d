//! One value as text or JSON, exactly, in the spellings that the inbox reads back.

use std::fmt::Write;
use std::ops::Range;

use arrow::array::{Array, AsArray, FixedSizeBinaryArray, StringArray};
use arrow::datatypes::{DataType, Field};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use tarnfs_base::error::{Result, err};
use tarnfs_table::parquet_file::is_uuid;

const OPTIONS: FormatOptions = FormatOptions::new().with_display_error(false);

/// An array, ready to spell its values.
pub struct TextEncoder<'a> {
    array: &'a dyn Array,
    shape: ValueSpelling<'a>,
}

enum ValueSpelling<'a> {
    Text(&'a StringArray),
    /// Numbers and booleans, which JSON takes without quotes.
    Bare(ArrayFormatter<'a>),
    /// Dates, times and hexadecimal bytes, which need no escaping.
    Quoted(ArrayFormatter<'a>),
    Uuid(&'a FixedSizeBinaryArray),
    Struct(Vec<(&'a str, TextEncoder<'a>)>),
    List(&'a [i32], Box<TextEncoder<'a>>),
    Map(&'a [i32], Box<[TextEncoder<'a>; 2]>),
}

impl<'a> TextEncoder<'a> {
    pub fn new(field: &Field, array: &'a dyn Array) -> Result<Self> {
        let shape = match array.data_type() {
            DataType::Utf8 => ValueSpelling::Text(array.as_string()),
            DataType::FixedSizeBinary(16) if is_uuid(field) => {
                ValueSpelling::Uuid(array.as_fixed_size_binary())
            }
            DataType::Struct(fields) => {
                ValueSpelling::Struct(Self::named(fields, array.as_struct().columns())?)
            }
            DataType::List(element) => {
                let list = array.as_list::<i32>();
                ValueSpelling::List(
                    list.value_offsets(),
                    Box::new(Self::new(element, list.values())?),
                )
            }
            DataType::Map(..) => {
                let map = array.as_map();
                let (key, value) = map.entries_fields();
                ValueSpelling::Map(
                    map.value_offsets(),
                    Box::new([Self::new(key, map.keys())?, Self::new(value, map.values())?]),
                )
            }
            of if of.is_numeric() || *of == DataType::Boolean => {
                ValueSpelling::Bare(ArrayFormatter::try_new(array, &OPTIONS)?)
            }
            _ => ValueSpelling::Quoted(ArrayFormatter::try_new(array, &OPTIONS)?),
        };
        Ok(Self { array, shape })
    }

    /// The columns of a batch or a struct, with their names.
    pub fn named(
        fields: &'a arrow::datatypes::Fields,
        arrays: &'a [arrow::array::ArrayRef],
    ) -> Result<Vec<(&'a str, Self)>> {
        fields
            .iter()
            .zip(arrays)
            .map(|(field, array)| Ok((field.name().as_str(), Self::new(field, array)?)))
            .collect()
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.array.is_null(row)
    }

    /// Appends a value that is not null. A nested one is JSON.
    pub fn text(&self, row: usize, out: &mut String) -> Result<()> {
        match &self.shape {
            ValueSpelling::Text(strings) => out.push_str(strings.value(row)),
            ValueSpelling::Bare(formatter) | ValueSpelling::Quoted(formatter) => {
                formatter.value(row).write(out)?;
                if self.array.data_type().is_floating() && out.ends_with("inf") {
                    out.replace_range(out.len() - "inf".len().., "Infinity");
                }
            }
            ValueSpelling::Uuid(bytes) => {
                let id = uuid::Uuid::from_slice(bytes.value(row))
                    .map_err(|cause| err!(Corrupt, "{cause}").caused_by(cause))?;
                let _ = write!(out, "{id}");
            }
            ValueSpelling::Struct(_) | ValueSpelling::List(..) | ValueSpelling::Map(..) => {
                self.json(row, out)?
            }
        }
        Ok(())
    }

    pub fn json(&self, row: usize, out: &mut String) -> Result<()> {
        match &self.shape {
            _ if self.is_null(row) => out.push_str("null"),
            ValueSpelling::Text(strings) => {
                out.push_str(&serde_json::to_string(strings.value(row))?)
            }
            ValueSpelling::Bare(_) | ValueSpelling::Quoted(_) | ValueSpelling::Uuid(_) => {
                let start = out.len();
                self.text(row, out)?;
                // JSON has no numbers for NaN and the infinities.
                if !matches!(self.shape, ValueSpelling::Bare(_)) || out.ends_with(['N', 'y']) {
                    out.insert(start, '"');
                    out.push('"');
                }
            }
            ValueSpelling::Struct(fields) => json_object(fields, row, out)?,
            ValueSpelling::List(offsets, elements) => {
                enclose(out, ['[', ']'], span(offsets, row), |at, out| elements.json(at, out))?
            }
            ValueSpelling::Map(offsets, entries) => {
                enclose(out, ['{', '}'], span(offsets, row), |at, out| {
                    let mut key = String::new();
                    entries[0].text(at, &mut key)?;
                    member(&key, &entries[1], at, out)
                })?
            }
        }
        Ok(())
    }
}

pub fn json_object(fields: &[(&str, TextEncoder)], row: usize, out: &mut String) -> Result<()> {
    enclose(out, ['{', '}'], fields, |(name, column), out| member(name, column, row, out))
}

fn member(name: &str, column: &TextEncoder, row: usize, out: &mut String) -> Result<()> {
    out.push_str(&serde_json::to_string(name)?);
    out.push(':');
    column.json(row, out)
}

fn span(offsets: &[i32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

fn enclose<T>(
    out: &mut String,
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    write: impl Fn(T, &mut String) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(item, out)?;
    }
    out.push(close);
    Ok(())
}
