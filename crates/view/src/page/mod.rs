//! Removes rows from a Parquet page without decoding its values.
//!
//! A data page is up to three streams: repetition levels, definition levels and values. The rows
//! to keep become ranges of levels, those become ranges of values, and each stream is copied
//! range by range in the encoding it already has. No stream ever grows, which is what lets a view
//! state its size before any page is read.
//!
//! This module uses only `varint` and the standard library, so that the fuzz target builds in seconds.

mod bits;
mod data;
mod dictionary;
mod header;
mod join;
mod rle;
#[cfg(test)]
mod tests;
mod values;

pub use data::DataPage;
pub use dictionary::{Renumbering, Usage};
pub use header::{Encoding, PageHeader, PageKind};
pub use join::{PlainPage, join};

/// Ascending, disjoint ranges of the rows, levels or values to keep.
pub type KeptRows = [std::ops::Range<usize>];

/// How a page breaks the format's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage(pub &'static str);

pub type PageResult<T> = std::result::Result<T, Damage>;

/// What the schema says of a column's pages.
#[derive(Clone, Copy, Debug)]
pub struct ColumnShape {
    pub width: Width,
    pub max_repetition: u16,
    pub max_definition: u16,
}

/// The size of one PLAIN value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Bit,
    Bytes(usize),
    /// Four bytes of length, then that many bytes.
    Prefixed,
}

fn kept(keep: &KeptRows) -> usize {
    keep.iter().map(ExactSizeIterator::len).sum()
}
