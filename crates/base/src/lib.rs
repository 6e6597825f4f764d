//! What every other crate stands on. Nothing here knows what a table is.
//!
//! One [`env::Env`] holds all that a process shares, and nearly every function is given it. Files
//! are read and written through its [`store`], which hides whether they are on a disk, in an object
//! store or on HDFS. Remote bytes and computed files are kept on the local disk by the [`cache`].
//! Work reserves its [`memory`] before it starts, and decoded values are kept there under typed keys.
//! HDFS and the Hive Metastore are reached as [`hadoop_config`] says, under one [`kerberos`] identity.
//! Time and randomness come from the [`clock`], so that a simulation can replay a run from a seed.
//!
//! Every failure is an [`error::Error`], whose kind tells the caller what it can do about it.

pub mod avro;
pub mod background;
pub mod cache;
pub mod clock;
pub mod compact_thrift;
pub mod env;
pub mod error;
pub mod hadoop_config;
pub mod kerberos;
pub mod memory;
pub mod metrics;
pub mod pipeline;
pub mod properties;
pub mod store;
pub mod varint;
