//! Making a metastore's table match a shape.
//!
//! A query must never see a table with only some of its partitions. So a new table, or one whose
//! change the metastore forbids, is built under another name and then renamed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::shape::{NULL_MARKER, Name, Shape, partition_values};
use crate::catalog::metastore::{Classes, Client, Column, Record};
use crate::error::{ErrorKind, Result, bail};

/// The parameter that marks a table as ours: the directory in the mount that it shows.
const MARK: &str = "tarnfs.directory";

const PARQUET: Classes = Classes {
    input: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetInputFormat",
    output: "org.apache.hadoop.hive.ql.io.parquet.MapredParquetOutputFormat",
    serde: "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe",
};

pub struct Registration<'a> {
    pub client: &'a Client,
    pub name: Name,
    /// The table's directory in the mount.
    pub directory: PathBuf,
}

impl Registration<'_> {
    pub fn update(&self, shape: &Shape) -> Result<()> {
        let columns: Vec<_> = shape.columns.iter().map(Column::new).collect();
        let keys: Vec<_> = shape.keys.iter().map(Column::new).collect();
        let location = format!("file:{}", shape.directory.display());
        if let Some(found) = self.ours(&self.name.table)?
            && found.partition_keys() == keys
            && found.location().as_ref() == Some(&location)
        {
            let unchanged = found.columns() == columns;
            let table = found.with_files(&location, &columns);
            // CASCADE gives every partition the new columns in the same transaction.
            let alter =
                || self.client.alter_table(&self.name.table, &table, &[("CASCADE", "true")]);
            match if unchanged { Ok(()) } else { alter() } {
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                altered => return altered.and_then(|()| self.match_partitions(&table, shape)),
            }
        }
        let draft_name = format!("{}__tarnfs_draft", self.name.table);
        let draft =
            Record::external(&self.name.database, &draft_name, self.client.user(), &PARQUET)
                .with_parameter(MARK, self.directory.to_str())
                // The metastore would otherwise list and stat every view.
                .with_parameter("DO_NOT_UPDATE_STATS", Some("true"))
                .with_files(&location, &columns)
                .with_partition_keys(&keys);
        self.replace_with(draft, shape)
    }

    pub fn remove(&self) -> Result<()> {
        self.remove_named(&self.name.table)
    }

    fn replace_with(&self, draft: Record, shape: &Shape) -> Result<()> {
        let draft_name = draft.name().to_owned();
        self.client.ensure_database(&self.name.database, None)?;
        self.remove_named(&draft_name)?;
        self.client.create_table(&draft)?;
        self.match_partitions(&draft, shape)?;
        // The metastore has added to the record, such as its time of creation.
        let stored = self.ours(&draft_name)?.unwrap_or(draft);
        self.remove()?;
        self.client.alter_table(&draft_name, &stored.with_name(&self.name.table), &[])
    }

    fn remove_named(&self, table: &str) -> Result<()> {
        self.ours(table)?.map_or(Ok(()), |found| self.client.drop_table(&found))
    }

    /// The table of this name, if any. It is an error if something else registered it.
    fn ours(&self, table: &str) -> Result<Option<Record>> {
        let database = &self.name.database;
        let found = self.client.table(database, table)?;
        if found
            .as_ref()
            .is_some_and(|found| found.parameter(MARK).as_deref() != self.directory.to_str())
        {
            bail!(
                AlreadyExists,
                "the metastore's {database}.{table} was not registered for this directory, so it is left alone"
            );
        }
        Ok(found)
    }

    fn match_partitions(&self, table: &Record, shape: &Shape) -> Result<()> {
        if shape.keys.is_empty() {
            return Ok(());
        }
        let names = self.client.partition_names(table)?;
        let mut surplus: BTreeMap<_, _> =
            names.into_iter().map(|name| (partition_values(&name), name)).collect();
        let mut missing = Vec::new();
        for partition in &shape.partitions {
            let values = partition_values(partition);
            if surplus.remove(&values).is_none() {
                let values =
                    values.into_iter().map(|value| value.unwrap_or_else(|| NULL_MARKER.to_owned()));
                missing.push((
                    values.collect(),
                    format!("file:{}", shape.directory.join(partition).display()),
                ));
            }
        }
        self.client.add_partitions(table, &missing)?;
        self.client.drop_partitions(table, &surplus.into_values().collect::<Vec<_>>())
    }
}
