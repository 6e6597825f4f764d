//! Makes the bytes of Hudi's files. `wire` reads them.

pub mod bloom;
pub mod file_lists;
mod hfile;
pub mod log;
pub mod models;
pub mod rows;

use tarnfs_base::error::{Result, err};
use tarnfs_base::varint;

/// An Avro int or long.
fn put_long(out: &mut Vec<u8>, number: i64) {
    varint::put(out, varint::zigzag(number));
}

/// Avro bytes or text.
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// A length or a count as a Java int.
fn int(number: usize) -> Result<[u8; 4]> {
    i32::try_from(number)
        .map(i32::to_be_bytes)
        .map_err(|_| err!(Limit, "one value of a Hudi file would be over 2 GiB"))
}
