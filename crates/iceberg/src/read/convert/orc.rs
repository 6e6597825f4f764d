//! An ORC file as Parquet. Iceberg keeps each column's id and type among the attributes of its type.

use std::fs::File;
use std::io;
use std::io::Read;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use bytes::{Buf, Bytes};
use orc_rust::compression::{Compression, Decompressor};
use orc_rust::proto::r#type::Kind;
use orc_rust::proto::{CompressionKind, Footer, Metadata, PostScript, Type};
use orc_rust::reader::ChunkReader;
use orc_rust::reader::metadata::read_metadata;
use orc_rust::{ArrowReaderBuilder, TimestampPrecision};
use prost::Message;

use tarnfs_base::error::{Error, Result, bail, err};
use tarnfs_table::ForeignFile;

use super::{Annotation, MAX_DEPTH};

/// The header of a compressed block has 23 bits for its length.
const MAX_BLOCK_BYTES: u64 = 1 << 23;
const MAX_FOOTER_BYTES: u64 = 64 << 20;

pub fn convert(file: &ForeignFile, bytes: Bytes, out: &mut File) -> Result<()> {
    let footer = footer(&bytes)?;
    if footer.encryption.is_some() {
        bail!(Unsupported, "is encrypted ORC, which tarnfs cannot read");
    }
    let row = annotation(&footer.types, &mut 0, 0)?;
    let builder = ArrowReaderBuilder::try_new(CheckedBytes(bytes)).map_err(damaged)?;
    // Nanoseconds reach only from 1677 to 2262, so a column is read in them only if it has them.
    let builder = builder.with_timestamp_precision(TimestampPrecision::Microsecond);
    let plain = builder.schema();
    let fields = plain.fields().iter().zip(&row.children).map(|(it, own)| with_nanos(it, own));
    let decoded = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let batches = builder.with_schema(decoded.clone()).build();
    row.write(file, decoded.fields(), batches.map(|batch| Ok(batch?)), out)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    err!(Corrupt, "cannot be read as ORC: {cause}")
}

/// The library does not show a footer's attributes, and trusts its types to form a tree.
fn footer(bytes: &Bytes) -> Result<Footer> {
    let cut = || damaged("it is cut short, or in another format");
    let (&length, rest) =
        bytes.split_last().filter(|_| bytes.starts_with(b"ORC")).ok_or_else(cut)?;
    let end = rest.len().checked_sub(length.into()).ok_or_else(cut)?;
    let postscript = PostScript::decode(&rest[end..]).map_err(|_| cut())?;
    let start = end.checked_sub(postscript.footer_length() as usize).ok_or_else(cut)?;
    if postscript.compression_block_size() > MAX_BLOCK_BYTES {
        return Err(cut());
    }
    let mut plain = Vec::new();
    Decompressor::new(bytes.slice(start..end), codec(postscript)?, Vec::new())
        .take(MAX_FOOTER_BYTES)
        .read_to_end(&mut plain)?;
    Footer::decode(&plain[..]).map_err(damaged)
}

/// The library gives a codec only for a file that it has opened, so it is shown one with no columns.
fn codec(postscript: PostScript) -> Result<Option<Compression>> {
    if postscript.compression() == CompressionKind::None {
        return Ok(None);
    }
    // A block that was left uncompressed has its length above a set bit.
    let block = |plain: Vec<u8>| [&(plain.len() << 1 | 1).to_le_bytes()[..3], &plain].concat();
    let row = Type { kind: Some(Kind::Struct.into()), ..Type::default() };
    let metadata = block(Metadata::default().encode_to_vec());
    let footer = block(Footer { types: vec![row], ..Footer::default() }.encode_to_vec());
    let postscript = PostScript {
        metadata_length: Some(metadata.len() as u64),
        footer_length: Some(footer.len() as u64),
        ..postscript
    };
    let postscript = postscript.encode_to_vec();
    let length = vec![postscript.len() as u8];
    let mut empty = Bytes::from([metadata, footer, postscript, length].concat());
    Ok(read_metadata(&mut empty).map_err(damaged)?.compression())
}

/// The annotation of the next type, of a list that has each type before those inside it.
fn annotation(types: &[Type], next: &mut usize, depth: usize) -> Result<Annotation> {
    let of = types.get(*next).filter(|_| depth <= MAX_DEPTH);
    let of = of.ok_or_else(|| {
        damaged(format_args!("its types are cut short, or nest over {MAX_DEPTH} deep"))
    })?;
    *next += 1;
    let mut children = Vec::new();
    for &subtype in &of.subtypes {
        if subtype as usize != *next {
            return Err(damaged("its types do not form a tree"));
        }
        children.push(annotation(types, next, depth + 1)?);
    }
    let attribute =
        |key: &str| of.attributes.iter().find(|it| it.key() == key).map(|it| it.value());
    let is_nanos = attribute("iceberg.timestamp-unit") == Some("NANOS");
    let meaning =
        match (of.kind(), attribute("iceberg.long-type"), attribute("iceberg.binary-type")) {
            (Kind::Union, ..) => {
                bail!(Unsupported, "has a union column, which Iceberg has no type for")
            }
            (Kind::Long, Some("TIME"), _) => Some(DataType::Time64(TimeUnit::Microsecond)),
            (Kind::Binary, _, Some("UUID")) => Some(DataType::FixedSizeBinary(16)),
            (Kind::Timestamp, ..) if is_nanos => {
                Some(DataType::Timestamp(TimeUnit::Nanosecond, None))
            }
            (Kind::TimestampInstant, ..) if is_nanos => {
                Some(DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into())))
            }
            _ => None,
        };
    Ok(Annotation { id: attribute("iceberg.id").and_then(|id| id.parse().ok()), meaning, children })
}

/// A field as it is to be decoded: with nanoseconds wherever its annotation has them.
fn with_nanos(field: &FieldRef, own: &Annotation) -> FieldRef {
    let inner = |fields: &[FieldRef]| -> Vec<_> {
        fields.iter().zip(&own.children).map(|(field, own)| with_nanos(field, own)).collect()
    };
    let of = match (field.data_type(), own.children.first()) {
        (DataType::Struct(fields), _) => DataType::Struct(inner(fields).into()),
        (DataType::List(element), Some(own)) => DataType::List(with_nanos(element, own)),
        (DataType::Map(entry, sorted), _) => DataType::Map(with_nanos(entry, own), *sorted),
        (stored @ DataType::Timestamp(..), _) => own.meaning.as_ref().unwrap_or(stored).clone(),
        (stored, _) => stored.clone(),
    };
    Arc::new(Field::new(field.name(), of, field.is_nullable()))
}

/// A file's bytes, which unlike the library's own reader allocates nothing by a stored length.
struct CheckedBytes(Bytes);

impl ChunkReader for CheckedBytes {
    type T = bytes::buf::Reader<Bytes>;

    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn get_read(&self, offset: u64) -> io::Result<Self::T> {
        Ok(self.get_bytes(offset, self.len().saturating_sub(offset))?.reader())
    }

    fn get_bytes(&self, offset: u64, length: u64) -> io::Result<Bytes> {
        let end = offset.checked_add(length).filter(|end| *end <= self.len());
        Ok(self.0.slice(offset as usize..end.ok_or(io::ErrorKind::UnexpectedEof)? as usize))
    }
}
