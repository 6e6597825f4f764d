//! Data files, read back by the parquet crate.
