//! Renaming and forgetting a table in a metastore. Neither touches its files.
//!
//! A Hudi table may have three records, and the one that the user named is changed last. So a
//! command that failed half way can be run again to finish.

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::memory::waiting_on_store;
use tarnfs_base::store::Location;
use tarnfs_table::TableFormat;

use super::spark_tables::{SUFFIXES, split_suffix};
use super::{MetastoreCatalog, TableLock, TableRecord, format_of, is_stored_name, new_name};

impl MetastoreCatalog {
    pub(super) fn rename_records(&self, from: &[String], to: &[String]) -> Result<()> {
        let (database, name) = new_name(to)?;
        let mut named = self.record(from)?;
        let mut lock = None;
        if format_of(&named) == Some(TableFormat::Iceberg) {
            // The whole record is sent back, which would undo a commit made since it was read.
            let (client, clock) = (self.client.clone(), &self.roots.env.clock);
            let take = || TableLock::take(client, clock, named.database(), named.name());
            lock = Some(waiting_on_store(take)?);
            named = self.record(from)?;
        }
        let mut renames = Vec::new();
        let (_, suffix) = split_suffix(named.name());
        for other in self.other_forms(&named)? {
            let Some(stem) = name.strip_suffix(suffix) else {
                bail!(Invalid, "the new name must end in {suffix} too, as the table has others");
            };
            renames.push((format!("{stem}{}", split_suffix(other.name()).1), other));
        }
        renames.push((name.clone(), named));
        for (name, _) in &renames {
            if self.client.table(database, name)?.is_some() {
                bail!(AlreadyExists, "{database}.{name} already exists");
            }
        }
        self.home_of(database)?;
        for (name, mut record) in renames {
            lock.iter().try_for_each(TableLock::renew)?;
            // The metastore goes by what a table was before the call that renames it.
            if record.is_moved_by_rename() {
                record = record.pinned();
                self.client.alter_table(&record, &[])?;
                lock.iter().try_for_each(TableLock::renew)?;
            }
            self.client.rename_table(&record, database, &name)?;
        }
        Ok(())
    }

    pub(super) fn forget_records(&self, path: &[String]) -> Result<()> {
        let named = self.record(path)?;
        let others = self.other_forms(&named)?;
        others.iter().chain([&named]).try_for_each(|record| self.client.drop_table(record))
    }

    /// The record of an Iceberg, Hudi or Delta table. Hive's other tables are not ours to change.
    fn record(&self, path: &[String]) -> Result<TableRecord> {
        let found = match path {
            [database, name] if is_stored_name(database) && is_stored_name(name) => {
                self.client.table(database, name)?
            }
            _ => None,
        };
        found.filter(|record| format_of(record).is_some()).ok_or_else(|| {
            err!(NotFound, "the metastore has no Iceberg, Hudi or Delta table {}", path.join("."))
        })
    }

    /// The other records of a Hudi table: those with its name, but for the suffix, and its place.
    fn other_forms(&self, named: &TableRecord) -> Result<Vec<TableRecord>> {
        let hudi_place = |record: &TableRecord| {
            let is_hudi = format_of(record) == Some(TableFormat::Hudi);
            Location::parse(&record.location().filter(|_| is_hudi)?).ok()
        };
        let Some(place) = hudi_place(named) else { return Ok(Vec::new()) };
        let (stem, own) = split_suffix(named.name());
        let mut others = Vec::new();
        for suffix in SUFFIXES.into_iter().filter(|suffix| *suffix != own) {
            let found = self.client.table(named.database(), &format!("{stem}{suffix}"))?;
            others.extend(found.filter(|other| hudi_place(other).as_ref() == Some(&place)));
        }
        Ok(others)
    }
}
