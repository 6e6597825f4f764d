//! Avro container files as Iceberg uses them: records whose fields are known by id.
//!
//! Iceberg resolves fields by the `field-id` in the writer's schema, and writers differ in their
//! names. General Avro libraries resolve by name, and allocate that name again for every value,
//! which a table of 100,000 files cannot afford. Values here borrow from the block they came from.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Read, Write};

use bytes::Bytes;
use serde_json::Value as Json;

use tarnfs_base::avro::{AvroCursor, MAGIC};
use tarnfs_base::error::{Error, Result, bail, contain_panic, err};
use tarnfs_base::varint;

/// Writers close a block at about 64 kB; some put a whole manifest in one.
const MAX_BLOCK_BYTES: u64 = 256 << 20;
/// A byte of input can become a value of 40. A record takes about 20 values for each column.
const MAX_RECORD_VALUES: usize = 1 << 20;
const WRITTEN_BLOCK_BYTES: usize = 256 << 10;
/// The header entry that tarnfs adds, since deflated Avro has no checksum and no end mark. It is
/// the file's sync marker in hex, then a CRC-32 of the schema and of all that follows the header.
/// A tool that rewrites the file and copies its header picks a new marker, which voids the entry.
const CHECKSUM: &str = "tarnfs.checksum";

pub fn is_written_by_tarnfs(file: &[u8]) -> bool {
    AvroCursor(file).container_header().is_ok_and(|header| header.get(CHECKSUM).is_some())
}

#[derive(Clone, Debug, PartialEq)]
pub enum AvroValue<'a> {
    Null,
    Boolean(bool),
    Long(i64),
    Float(f32),
    Double(f64),
    /// Also strings and fixed-length values.
    Bytes(Cow<'a, [u8]>),
    List(Vec<AvroValue<'a>>),
    Record(Vec<(i32, AvroValue<'a>)>),
}

impl<'a> AvroValue<'a> {
    pub fn borrowed(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::Bytes(Cow::Borrowed(bytes.as_ref()))
    }

    /// Null for `None`, and for a number that does not fit.
    pub fn number(number: Option<impl TryInto<i64>>) -> Self {
        number.and_then(|number| number.try_into().ok()).map_or(Self::Null, Self::Long)
    }

    pub fn fields(&self) -> &[(i32, Self)] {
        if let Self::Record(fields) = self { fields } else { &[] }
    }

    /// A record's field; null if it has none with this id.
    pub fn get(&self, id: i32) -> &Self {
        let found = self.fields().iter().find(|(field, _)| *field == id);
        found.map_or(&AvroValue::Null, |(_, value)| value)
    }

    pub fn set(&mut self, id: i32, value: Self) {
        if let Self::Record(fields) = self {
            fields.retain(|(field, _)| *field != id);
            fields.push((id, value));
        }
    }

    pub fn take(&mut self, id: i32) -> Self {
        let Self::Record(fields) = self else { return Self::Null };
        let index = fields.iter().position(|(field, _)| *field == id);
        index.map_or(Self::Null, |index| fields.swap_remove(index).1)
    }

    /// The number, if this is one and `T` can hold it.
    pub fn long<T: TryFrom<i64>>(&self) -> Option<T> {
        if let Self::Long(number) = self { T::try_from(*number).ok() } else { None }
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        str::from_utf8(self.bytes()?).ok()
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }
}

/// Spares the decoding of records that will not be used: once the field with this id fails the
/// test, the record's later lists are passed over, and read as null.
pub type Skim<'s> = (i32, &'s dyn Fn(&AvroValue) -> bool);

/// The state of reading one record.
struct RecordReading<'s> {
    /// How many more values the record may have.
    budget: usize,
    skim: Option<Skim<'s>>,
    is_unwanted: bool,
}

impl RecordReading<'_> {
    #[inline]
    fn count_value(&mut self) -> Result<()> {
        let too_many = || err!(Limit, "has a record of over {MAX_RECORD_VALUES} values");
        self.budget = self.budget.checked_sub(1).ok_or_else(too_many)?;
        Ok(())
    }
}

/// As much of a schema as decides the encoding.
enum AvroShape {
    Null,
    Boolean,
    Long,
    Float,
    Double,
    Bytes,
    Fixed(usize),
    Union(Vec<AvroShape>),
    List(Box<AvroShape>),
    Record(Vec<(i32, AvroShape)>),
}

impl AvroShape {
    fn parse<'j>(json: &'j Json, fixed: &mut HashMap<&'j str, usize>) -> Result<Self> {
        if let Json::Array(branches) = json {
            let branches = branches.iter().map(|branch| Self::parse(branch, fixed));
            return Ok(Self::Union(branches.collect::<Result<_>>()?));
        }
        Ok(match json.as_str().or(json["type"].as_str()).unwrap_or_default() {
            "null" => Self::Null,
            "boolean" => Self::Boolean,
            "int" | "long" => Self::Long,
            "float" => Self::Float,
            "double" => Self::Double,
            "bytes" | "string" => Self::Bytes,
            "array" => Self::List(Box::new(Self::parse(&json["items"], fixed)?)),
            "fixed" => {
                let size = json["size"].as_u64().ok_or_else(damaged)? as usize;
                fixed.insert(json["name"].as_str().unwrap_or_default(), size);
                Self::Fixed(size)
            }
            "record" => {
                let fields = json["fields"].as_array().ok_or_else(damaged)?.iter().map(|field| {
                    let id = field["field-id"].as_i64().and_then(|id| id.try_into().ok());
                    Ok((id.unwrap_or(-1), Self::parse(&field["type"], fixed)?))
                });
                Self::Record(fields.collect::<Result<_>>()?)
            }
            name => match fixed.get(name) {
                Some(size) => Self::Fixed(*size),
                None => bail!(Unsupported, "a manifest cannot have the Avro type {name:?}"),
            },
        })
    }

    fn decode<'a>(
        &self,
        input: &mut AvroCursor<'a>,
        reading: &mut RecordReading,
    ) -> Result<AvroValue<'a>> {
        reading.count_value()?;
        Ok(match self {
            Self::Null => AvroValue::Null,
            Self::Boolean => AvroValue::Boolean(input.array()? != [0]),
            Self::Long => AvroValue::Long(input.long()?),
            Self::Float => AvroValue::Float(f32::from_le_bytes(input.array()?)),
            Self::Double => AvroValue::Double(f64::from_le_bytes(input.array()?)),
            Self::Bytes => AvroValue::borrowed(input.bytes()?),
            Self::Fixed(size) => AvroValue::borrowed(input.take(*size)?),
            Self::Union(branches) => input.choose(branches)?.decode(input, reading)?,
            Self::List(_) if reading.is_unwanted => {
                self.skip(input, reading)?;
                AvroValue::Null
            }
            Self::List(item) => {
                let mut items = Vec::new();
                input.items(|input| item.decode(input, reading).map(|item| items.push(item)))?;
                AvroValue::List(items)
            }
            Self::Record(fields) => {
                let mut values = Vec::with_capacity(fields.len());
                for (id, shape) in fields {
                    let value = shape.decode(input, reading)?;
                    if let Some((_, is_wanted)) = reading.skim.filter(|(tested, _)| tested == id) {
                        reading.is_unwanted = !is_wanted(&value);
                    }
                    values.push((*id, value));
                }
                AvroValue::Record(values)
            }
        })
    }

    fn skip(&self, input: &mut AvroCursor, reading: &mut RecordReading) -> Result<()> {
        match self {
            Self::Long => _ = input.varint()?,
            Self::Bytes => _ = input.bytes()?,
            Self::List(item) => input.items(|input| {
                reading.count_value()?;
                item.skip(input, reading)
            })?,
            Self::Record(fields) => {
                fields.iter().try_for_each(|(_, shape)| shape.skip(input, reading))?;
            }
            _ => _ = self.decode(input, reading)?,
        }
        Ok(())
    }

    fn encode(&self, value: &AvroValue, out: &mut Vec<u8>) -> Result<()> {
        match (self, value) {
            (Self::Null, AvroValue::Null) => {}
            (Self::Boolean, AvroValue::Boolean(flag)) => out.push(u8::from(*flag)),
            (Self::Long, AvroValue::Long(number)) => put_long(*number, out),
            (Self::Float, AvroValue::Float(number)) => out.extend(number.to_le_bytes()),
            (Self::Double, AvroValue::Double(number)) => out.extend(number.to_le_bytes()),
            (Self::Bytes, AvroValue::Bytes(bytes)) => put_sized(bytes, out),
            (Self::Fixed(size), AvroValue::Bytes(bytes)) if bytes.len() == *size => {
                out.extend_from_slice(bytes);
            }
            // Every union that Iceberg writes is null, then one other type.
            (Self::Union(_), AvroValue::Null) => put_long(0, out),
            (Self::Union(branches), _) => {
                put_long(1, out);
                branches.get(1).ok_or_else(damaged)?.encode(value, out)?;
            }
            (Self::List(shape), AvroValue::List(items)) => {
                if !items.is_empty() {
                    put_long(items.len() as i64, out);
                    items.iter().try_for_each(|item| shape.encode(item, out))?;
                }
                put_long(0, out);
            }
            (Self::Record(fields), AvroValue::Record(_)) => {
                fields.iter().try_for_each(|(id, shape)| shape.encode(value.get(*id), out))?;
            }
            _ => bail!(Corrupt, "{value:?} does not fit its field in a manifest"),
        }
        Ok(())
    }
}

fn damaged() -> Error {
    err!(Corrupt, "is not a whole Avro file")
}

fn put_long(number: i64, out: &mut Vec<u8>) {
    varint::put(out, varint::zigzag(number));
}

fn put_sized(bytes: &[u8], out: &mut Vec<u8>) {
    put_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

/// Calls `each` with every record of a file.
pub fn read(
    file: &[u8],
    skim: Option<Skim>,
    mut each: impl FnMut(AvroValue) -> Result<()>,
) -> Result<()> {
    let mut input = AvroCursor(file);
    let header = input.container_header().map_err(|_| damaged())?;
    let (schema, marker) = (header.schema(), header.sync_marker);
    let shape = AvroShape::parse(&serde_json::from_slice(schema)?, &mut HashMap::new())?;
    if let Some(recorded) = header.get(CHECKSUM)
        && recorded.starts_with(hex::encode(marker).as_bytes())
        && recorded != checksum(marker, schema, input.0).as_bytes()
    {
        bail!(Corrupt, "is cut short or damaged: it fails its checksum");
    }
    while !input.0.is_empty() {
        let count = input.long()?;
        let block = decompress(header.codec(), input.bytes()?)?;
        let mut records = AvroCursor(&block);
        // Every record takes a byte at least, so a false count cannot make this loop long.
        if usize::try_from(count).is_ok_and(|count| count > block.len()) {
            return Err(damaged());
        }
        for _ in 0..count {
            let mut reading = RecordReading { budget: MAX_RECORD_VALUES, skim, is_unwanted: false };
            each(shape.decode(&mut records, &mut reading)?)?;
        }
        if input.array()? != marker || !records.0.is_empty() {
            return Err(damaged());
        }
    }
    Ok(())
}

fn checksum(marker: [u8; 16], schema: &[u8], blocks: &[u8]) -> String {
    let mut crc = crc32fast::Hasher::new();
    crc.update(schema);
    crc.update(blocks);
    format!("{}:{:08x}", hex::encode(marker), crc.finalize())
}

fn decompress<'a>(codec: &[u8], block: &'a [u8]) -> Result<Cow<'a, [u8]>> {
    let too_large = || err!(Limit, "has an Avro block of over {} MiB", MAX_BLOCK_BYTES >> 20);
    let decoder: Box<dyn Read> = match codec {
        b"null" => return Ok(Cow::Borrowed(block)),
        b"deflate" => Box::new(flate2::bufread::DeflateDecoder::new(block)),
        b"zstandard" => Box::new(zstd::Decoder::with_buffer(block)?),
        // Its length comes first, seven bits a byte, so a fifth byte means 256 MiB or more.
        b"snappy" if block.iter().take(4).all(|byte| *byte >= 0x80) => return Err(too_large()),
        b"snappy" => {
            let mut bytes = block.to_vec();
            contain_panic(|| Ok(apache_avro::Codec::Snappy.decompress(&mut bytes)?))?;
            return Ok(Cow::Owned(bytes));
        }
        _ => bail!(Unsupported, "is compressed with {}", String::from_utf8_lossy(codec)),
    };
    let mut bytes = Vec::new();
    decoder.take(MAX_BLOCK_BYTES).read_to_end(&mut bytes).map_err(|_| damaged())?;
    if bytes.len() as u64 == MAX_BLOCK_BYTES {
        return Err(too_large());
    }
    Ok(Cow::Owned(bytes))
}

/// Builds a file in memory.
pub struct AvroFileWriter {
    shape: AvroShape,
    schema: String,
    header: Vec<(&'static str, String)>,
    marker: [u8; 16],
    closed_blocks: Vec<u8>,
    block: Vec<u8>,
    records: i64,
}

impl AvroFileWriter {
    pub fn new(schema: &Json, header: &[(&'static str, String)], marker: [u8; 16]) -> Result<Self> {
        Ok(Self {
            shape: AvroShape::parse(schema, &mut HashMap::new())?,
            schema: schema.to_string(),
            header: header.to_vec(),
            marker,
            closed_blocks: Vec::new(),
            block: Vec::new(),
            records: 0,
        })
    }

    /// Fields that the schema lacks are left out.
    pub fn append(&mut self, record: &AvroValue) -> Result<()> {
        self.shape.encode(record, &mut self.block)?;
        self.records += 1;
        if self.block.len() >= WRITTEN_BLOCK_BYTES { self.close_block() } else { Ok(()) }
    }

    fn close_block(&mut self) -> Result<()> {
        let mut encoder =
            flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&self.block)?;
        put_long(std::mem::take(&mut self.records), &mut self.closed_blocks);
        put_sized(&encoder.finish()?, &mut self.closed_blocks);
        self.closed_blocks.extend(self.marker);
        self.block.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Bytes> {
        if self.records > 0 {
            self.close_block()?;
        }
        let checksum = checksum(self.marker, self.schema.as_bytes(), &self.closed_blocks);
        let own = [
            ("avro.schema", self.schema),
            ("avro.codec", "deflate".to_owned()),
            (CHECKSUM, checksum),
        ];
        let mut file = MAGIC.to_vec();
        put_long((own.len() + self.header.len()) as i64, &mut file);
        for (key, value) in own.iter().chain(&self.header) {
            put_sized(key.as_bytes(), &mut file);
            put_sized(value.as_bytes(), &mut file);
        }
        put_long(0, &mut file);
        Ok([&file[..], &self.marker, &self.closed_blocks].concat().into())
    }
}

pub fn required(id: i32, name: &str, of: impl Into<Json>) -> Json {
    serde_json::json!({"name": name, "type": of.into(), "field-id": id})
}

pub fn optional(id: i32, name: &str, of: impl Into<Json>) -> Json {
    serde_json::json!({"name": name, "type": ["null", of.into()], "default": null, "field-id": id})
}

pub fn record(name: &str, fields: Vec<Json>) -> Json {
    serde_json::json!({"type": "record", "name": name, "fields": fields})
}

pub fn list(element_id: i32, of: impl Into<Json>) -> Json {
    serde_json::json!({"type": "array", "items": of.into(), "element-id": element_id})
}
