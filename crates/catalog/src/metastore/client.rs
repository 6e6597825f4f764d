//! The metastore's methods that tarnfs calls. Each exists, in some form, in Hive 2.1 to 4.
//!
//! Numbers here are field ids from Hive's `hive_metastore.thrift`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use thrift::protocol::TType;

use tarnfs_base::error::{ErrorKind, Result};

use super::connection::{Connections, Exceptions, RESULT};
use super::record::{TableRecord, partition_without_statistics};
use super::value::{ThriftStruct, ThriftValue};

/// Tables or partitions in one call. A metastore handles a call in one database transaction, so
/// a large one runs past the reply's time limit.
const BATCH: usize = 100;

pub struct MetastoreClient {
    pub(super) connections: Connections,
    is_before_2_3: AtomicBool,
}

impl MetastoreClient {
    /// Reads Hive's configuration and logs in to Kerberos now, but connects at the first call.
    pub fn new(uris: &str) -> Result<Self> {
        Ok(Self { connections: Connections::new(uris)?, is_before_2_3: AtomicBool::new(false) })
    }

    pub fn user(&self) -> &str {
        &self.connections.user
    }

    /// Fails if the metastore lacks the tables that its locks are kept in.
    pub fn check_locks(&self) -> Result<()> {
        self.connections.ask("show_locks", &argument(argument("default")), &[]).map(drop)
    }

    pub fn databases(&self) -> Result<Vec<String>> {
        Ok(self.connections.ask("get_all_databases", &ThriftStruct::new(), &[])?.texts(RESULT))
    }

    /// Where a database's tables go by default, if there is such a database.
    pub fn database_location(&self, name: &str) -> Result<Option<String>> {
        let reply =
            self.connections.ask("get_database", &argument(name), &[(1, ErrorKind::NotFound)]);
        let location = |reply: ThriftStruct| reply.child(RESULT)?.text(3).map(str::to_owned);
        Ok(unless(ErrorKind::NotFound, reply)?.map(|reply| location(reply).unwrap_or_default()))
    }

    /// Creates a database unless it exists. Without a location the metastore chooses one.
    pub fn ensure_database(&self, name: &str, location: Option<&str>) -> Result<()> {
        if self.database_location(name)?.is_some() {
            return Ok(());
        }
        let mut database =
            ThriftStruct::new().with(1, name).with(4, &BTreeMap::new()).with(6, self.user());
        if let Some(location) = location {
            database = database.with(3, location);
        }
        let exceptions = [(1, ErrorKind::AlreadyExists), (2, ErrorKind::Invalid)];
        let reply = self.connections.ask("create_database", &argument(database), &exceptions);
        unless(ErrorKind::AlreadyExists, reply).map(drop)
    }

    /// Shows each table of a database to `visit`, holding only a batch at a time.
    pub fn visit_tables(&self, database: &str, mut visit: impl FnMut(TableRecord)) -> Result<()> {
        let names = self.connections.ask("get_all_tables", &argument(database), &[])?.texts(RESULT);
        for batch in names.chunks(BATCH) {
            let request = argument(database).with(2, batch);
            let reply = self.ask_for_tables("get_table_objects_by_name", request, &[])?;
            let tables = reply.children(RESULT);
            tables.cloned().map(TableRecord).for_each(&mut visit);
        }
        Ok(())
    }

    pub fn table(&self, database: &str, name: &str) -> Result<Option<TableRecord>> {
        let request = argument(database).with(2, name);
        let reply = self.ask_for_tables("get_table", request, &[(2, ErrorKind::NotFound)]);
        let table = |reply: ThriftStruct| reply.child(RESULT).cloned().map(TableRecord);
        Ok(unless(ErrorKind::NotFound, reply)?.and_then(table))
    }

    /// Calls `method` in the form that this metastore has. Hive 2.3 added `{method}_req`, which
    /// wraps the same arguments and result in structs, and Hive 4 removed the plain form.
    fn ask_for_tables(
        &self,
        method: &str,
        arguments: ThriftStruct,
        exceptions: Exceptions,
    ) -> Result<ThriftStruct> {
        if !self.is_before_2_3.load(Ordering::Relaxed) {
            let request = argument(arguments.clone().with(3, capabilities()));
            let reply = self.connections.ask(&format!("{method}_req"), &request, exceptions);
            if let Some(reply) = unless(ErrorKind::Unsupported, reply)? {
                return Ok(reply.unwrap_field(RESULT, 1));
            }
        }
        let reply = self.connections.ask(method, &arguments, exceptions);
        // The metastore may be upgraded while a mount runs.
        let is_gone = reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
        self.is_before_2_3.store(!is_gone, Ordering::Relaxed);
        reply
    }

    pub fn create_table(&self, table: &TableRecord) -> Result<()> {
        let exceptions =
            [(1, ErrorKind::AlreadyExists), (2, ErrorKind::Invalid), (4, ErrorKind::NotFound)];
        self.connections.change("create_table", &argument(table.0.clone()), &exceptions).map(drop)
    }

    /// Replaces a table's record. `Invalid` means that the metastore forbids the change.
    pub fn alter_table(&self, table: &TableRecord, options: &[(&str, &str)]) -> Result<()> {
        self.replace_table(table, table.clone(), options)
    }

    /// Moves the table's directory too, if it [says so](TableRecord::is_moved_by_rename).
    pub fn rename_table(&self, table: &TableRecord, database: &str, name: &str) -> Result<()> {
        self.replace_table(table, table.clone().with_name(database, name), &[])
    }

    fn replace_table(
        &self,
        old: &TableRecord,
        new: TableRecord,
        options: &[(&str, &str)],
    ) -> Result<()> {
        let arguments = request_about(old).with(3, new.0).with(4, environment_context(options));
        let method = "alter_table_with_environment_context";
        self.connections.change(method, &arguments, &[(1, ErrorKind::Invalid)]).map(drop)
    }

    /// Forgets a table and leaves its files.
    pub fn drop_table(&self, table: &TableRecord) -> Result<()> {
        let arguments = argument(table.database()).with(2, table.name()).with(3, false);
        let reply = self.connections.change("drop_table", &arguments, &[(1, ErrorKind::NotFound)]);
        unless(ErrorKind::NotFound, reply).map(drop)
    }

    /// Every partition's name: `column=value`, escaped, with a slash between levels.
    pub fn partition_names(&self, table: &TableRecord) -> Result<Vec<String>> {
        let no_limit = -1_i16;
        let arguments = argument(table.database()).with(2, table.name()).with(3, no_limit);
        Ok(self.connections.ask("get_partition_names", &arguments, &[])?.texts(RESULT))
    }

    /// Adds partitions, each given as its values and location, unless they exist.
    pub fn add_partitions(
        &self,
        table: &TableRecord,
        partitions: &[(Vec<String>, String)],
    ) -> Result<()> {
        for batch in partitions.chunks(BATCH) {
            let batch: Vec<_> =
                batch.iter().map(|(values, at)| table.partition(values, at)).collect();
            let (if_absent, wants_result) = (true, false);
            let request =
                request_about(table).with(3, batch).with(4, if_absent).with(5, wants_result);
            self.connections.ask("add_partitions_req", &argument(request), &[])?;
        }
        Ok(())
    }

    /// Removes what `ANALYZE` recorded of these partitions.
    pub fn remove_partition_statistics(&self, table: &TableRecord, names: &[String]) -> Result<()> {
        for batch in names.chunks(BATCH) {
            let request = request_about(table).with(3, batch);
            let found = self.connections.ask("get_partitions_by_names", &request, &[])?;
            let changed: Vec<_> =
                found.children(RESULT).filter_map(partition_without_statistics).collect();
            if !changed.is_empty() {
                let request =
                    request_about(table).with(3, changed).with(4, environment_context(&[]));
                self.connections.ask("alter_partitions_with_environment_context", &request, &[])?;
            }
        }
        Ok(())
    }

    /// Forgets partitions and leaves their files.
    pub fn drop_partitions(&self, table: &TableRecord, names: &[String]) -> Result<()> {
        for batch in names.chunks(BATCH) {
            let (delete_files, if_present, wants_result) = (false, true, false);
            let request = request_about(table).with(3, argument(batch)).with(4, delete_files);
            let request = request.with(5, if_present).with(8, wants_result);
            self.connections.ask("drop_partitions_req", &argument(request), &[])?;
        }
        Ok(())
    }
}

/// A struct whose first field is `value`, as most calls and requests are.
pub(super) fn argument(value: impl Into<ThriftValue>) -> ThriftStruct {
    ThriftStruct::new().with(1, value)
}

/// The options of a change. Without `DO_NOT_UPDATE_STATS` the metastore would list the table's
/// files, to count them.
fn environment_context(options: &[(&str, &str)]) -> ThriftStruct {
    let options = options.iter().chain(&[("DO_NOT_UPDATE_STATS", "true")]);
    let options = options.map(|(key, value)| (key.to_string(), value.to_string()));
    argument(&options.collect::<BTreeMap<_, _>>())
}

fn request_about(table: &TableRecord) -> ThriftStruct {
    argument(table.database()).with(2, table.name())
}

/// Hive 3 fails a whole request that meets an insert-only table, unless the client says it knows
/// of them. We only skip them.
fn capabilities() -> ThriftStruct {
    const INSERT_ONLY_TABLES: i32 = 2;
    argument(ThriftValue::List(TType::I32, vec![INSERT_ONLY_TABLES.into()]))
}

fn unless<T>(harmless: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == harmless => Ok(None),
        other => other.map(Some),
    }
}
