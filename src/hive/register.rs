//! Makes a metastore's table have the columns and partitions of a [`HiveTableShape`], keeping its comments.
//!
//! A query must never see a table with only some of its partitions. So a new table, or one whose
//! change the metastore forbids, is built under another name and then renamed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_catalog::metastore::{HiveColumn, MetastoreClient, PARQUET, TableRecord, is_latin1};

use super::shape::{HiveName, HiveTableShape, NULL_MARKER, partition_values};

/// The parameter that marks a table as ours: the directory in the mount that it shows.
const MARK: &str = "tarnfs.directory";

/// The parameter that holds a table's own comment.
const COMMENT: &str = "comment";

/// The value of each level of one partition.
pub type PartitionValues = Vec<Option<String>>;

/// The metastore's table for one table of the mount.
pub struct Registration<'a> {
    pub client: &'a MetastoreClient,
    pub name: HiveName,
    /// The table's directory in the mount.
    pub directory: PathBuf,
}

impl Registration<'_> {
    pub fn update(&self, shape: &HiveTableShape) -> Result<()> {
        let mut columns: Vec<_> = shape.columns.iter().map(HiveColumn::new).collect();
        let mut keys: Vec<_> = shape.keys.iter().map(HiveColumn::new).collect();
        let location = format!("file:{}", shape.directory.display());
        let found = self.ours(&self.name.table)?;
        if let Some(found) = &found {
            let before = [found.columns(), found.partition_keys()].concat();
            HiveColumn::keep_comments(&mut columns, &before);
            HiveColumn::keep_comments(&mut keys, &found.partition_keys());
        }
        let comment = found.as_ref().and_then(|found| found.parameter(COMMENT));
        if let Some(found) = found
            && found.partition_keys() == keys
            && found.location().as_ref() == Some(&location)
        {
            let unchanged = found.columns() == columns;
            let table = found.with_files(&location, &columns);
            // CASCADE gives every partition the new columns in the same transaction.
            let alter = || self.client.alter_table(&table, &[("CASCADE", "true")]);
            match if unchanged { Ok(()) } else { alter() } {
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                altered => return altered.and_then(|()| self.match_partitions(&table, shape)),
            }
        }
        let draft_name = format!("{}__tarnfs_draft", self.name.table);
        let draft =
            TableRecord::external(&self.name.database, &draft_name, self.client.user(), &PARQUET)
                .with_parameter(MARK, self.directory.to_str())
                .with_parameter(COMMENT, comment.as_deref())
                // The metastore would otherwise list and stat every view.
                .with_parameter("DO_NOT_UPDATE_STATS", Some("true"))
                .with_files(&location, &columns)
                .with_partition_keys(&keys);
        self.replace_with(draft, shape)
    }

    /// Removes what `ANALYZE` recorded of the table, and of the partitions whose rows have changed.
    pub fn remove_statistics(&self, has_changed: impl Fn(&PartitionValues) -> bool) -> Result<()> {
        let Some(table) = self.ours(&self.name.table)? else { return Ok(()) };
        if let Some(table) = table.without_statistics() {
            self.client.alter_table(&table, &[])?;
        }
        let changed =
            self.partitions(&table)?.into_iter().filter(|(values, _)| has_changed(values));
        let names: Vec<_> = changed.map(|(_, name)| name).collect();
        self.client.remove_partition_statistics(&table, &names)
    }

    pub fn remove(&self) -> Result<()> {
        self.remove_named(&self.name.table)
    }

    fn replace_with(&self, draft: TableRecord, shape: &HiveTableShape) -> Result<()> {
        let draft_name = draft.name().to_owned();
        self.client.ensure_database(&self.name.database, None)?;
        self.remove_named(&draft_name)?;
        self.client.create_table(&draft)?;
        self.match_partitions(&draft, shape).inspect_err(|_| _ = self.remove_named(&draft_name))?;
        // The metastore has added to the record, such as its time of creation.
        let stored = self.ours(&draft_name)?.unwrap_or(draft);
        self.remove()?;
        self.client.rename_table(&stored, &self.name.database, &self.name.table)
    }

    fn remove_named(&self, table: &str) -> Result<()> {
        self.ours(table)?.map_or(Ok(()), |found| self.client.drop_table(&found))
    }

    /// The table of this name, if any. It is an error if something else registered it.
    fn ours(&self, table: &str) -> Result<Option<TableRecord>> {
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

    /// The metastore's name for each partition that it holds.
    fn partitions(&self, table: &TableRecord) -> Result<BTreeMap<PartitionValues, String>> {
        if table.partition_keys().is_empty() {
            return Ok(BTreeMap::new());
        }
        let names = self.client.partition_names(table)?;
        Ok(names.into_iter().map(|name| (partition_values(&name), name)).collect())
    }

    fn match_partitions(&self, table: &TableRecord, shape: &HiveTableShape) -> Result<()> {
        let mut surplus = self.partitions(table)?;
        let mut missing = Vec::new();
        for partition in shape.partitions.iter().filter(|_| !shape.keys.is_empty()) {
            let values = partition_values(partition);
            if surplus.remove(&values).is_none() {
                let values =
                    values.into_iter().map(|value| value.unwrap_or_else(|| NULL_MARKER.to_owned()));
                missing.push((
                    values.collect::<Vec<_>>(),
                    format!("file:{}", shape.directory.join(partition).display()),
                ));
            }
        }
        self.client.add_partitions(table, &missing)?;
        // Outside its strict mode, MySQL stores `?` for each character that it cannot hold.
        if missing.iter().flat_map(|(values, _)| values).any(|value| is_at_risk(value)) {
            let stored = self.partitions(table)?;
            let is_lost = |name: &&String| !stored.contains_key(&partition_values(name));
            if let Some(partition) = shape.partitions.iter().find(is_lost) {
                bail!(Invalid, "the metastore did not store the partition {partition} as given");
            }
        }
        self.client.drop_partitions(table, &surplus.into_values().collect::<Vec<_>>())
    }
}

/// Whether a metastore on MySQL may refuse or change a partition value. Its collation also ignores
/// spaces at the end, and so takes `a ` for a repeat of `a`.
pub fn is_at_risk(value: &str) -> bool {
    !is_latin1(value) || value.ends_with(' ')
}
