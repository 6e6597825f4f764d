//! Rows as one file: the `.csv`, `.jsonl`, `.xlsx` and `.parquet` forms, and what `cat` prints.

mod field;
mod style;
mod text;
mod value;
mod xlsx;

use std::io::Write;

use iceberg::spec::Schema;

use tarnfs_base::env::Env;
use tarnfs_base::error::Result;
use tarnfs_table::parquet_file::{self, Batches};

pub use style::{LINE_END, TextStyle};
pub use text::{csv_header, csv_rows, json_rows};
pub use xlsx::check_fits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Form {
    Csv,
    Jsonl,
    Parquet,
    Xlsx,
}

impl Form {
    pub fn from_suffix(suffix: &str) -> Option<Self> {
        clap::ValueEnum::from_str(suffix, false).ok()
    }

    pub fn write(
        self,
        env: &Env,
        style: &TextStyle,
        schema: &Schema,
        batches: Batches,
        out: &mut (dyn Write + Send),
    ) -> Result<()> {
        match self {
            Self::Csv => {
                out.write_all(&csv_header(schema, style)?)?;
                let rows = text::write_rows(env, batches, |batch| csv_rows(batch, style), out)?;
                let trailer =
                    style.dialect.trailer.as_ref().map(|it| it.spell(rows) + style.line_end());
                Ok(out.write_all(&style.encode(trailer.unwrap_or_default())?)?)
            }
            Self::Jsonl => {
                text::write_rows(env, batches, |batch| Ok(json_rows(batch)?.into_bytes()), out)
                    .map(drop)
            }
            Self::Parquet => parquet_file::write_all(out, schema, batches),
            Self::Xlsx => xlsx::write(env, schema, batches, out),
        }
    }
}
