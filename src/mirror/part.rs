//! One table's part of a drop: checking it, and making the table if its route says to.

use std::sync::Arc;

use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};
use tarnfs_input::{AUTO_ADD, DropMode, Input, TargetTable};
use tarnfs_table::{DropSource, ORDERING, TableFormat, key_ids};
use tarnfs_write::{DropOutcome, DropRequest};

use super::routes::Route;
use crate::define::{BY_SOURCE_POSITION, Definition};
use crate::warehouse::{OpenTable, Warehouse};

pub struct StreamPart {
    pub path: Vec<String>,
    pub route: Route,
    /// Its events from each file of the drop, in order.
    pub inputs: Vec<Input>,
    /// Whether its events say where they are in their source's log.
    pub has_positions: bool,
}

impl StreamPart {
    pub fn name(&self) -> String {
        self.path.join("/")
    }

    /// Refuses it if its table would. It gives the table to make first, if there is none yet.
    pub fn check(&self, warehouse: &Warehouse) -> Result<Option<Definition>> {
        let check = || match warehouse.table(&self.path)? {
            Some(table) => table.validate(&self.request(&[], false)).map(|()| None),
            None if self.route.create => self.new_table(warehouse).map(Some),
            None => {
                bail!(Invalid, "there is no such table; create it, or give its route create = true")
            }
        };
        check().context(self.name())
    }

    /// What committing it would give, or `None` if its table is yet to be made.
    pub fn rehearse(&self, warehouse: &Warehouse) -> Result<Option<DropOutcome>> {
        if self.check(warehouse)?.is_some() {
            return Ok(None);
        }
        let request = self.request(&[], false);
        let outcome = || tarnfs_write::rehearse(&*self.table(warehouse)?.head()?, &request);
        outcome().map(Some).context(self.name())
    }

    fn new_table(&self, warehouse: &Warehouse) -> Result<Definition> {
        let (env, first) = (
            warehouse.env(),
            self.inputs.first().ok_or_else(|| err!(Internal, "a part has no file"))?,
        );
        let mut properties = warehouse.overrides().of(&self.name());
        properties.insert(AUTO_ADD.to_owned(), "true".to_owned());
        let named = first
            .origins
            .all()
            .into_iter()
            .rev()
            .map(|it| it.key.clone())
            .find(|key| !key.is_empty());
        let Some(key) = named.or(Some(self.route.key.clone())).filter(|key| !key.is_empty()) else {
            bail!(
                Invalid,
                "the events do not name a primary key to make the table with; turn on wal2json's include-pk or \
                 Maxwell's output_primary_key_columns, send Debezium's keys with its values, or give the route key = [\"id\"]"
            );
        };
        let format = self.route.format.unwrap_or(TableFormat::Iceberg);
        let columns =
            crate::define::in_format(&tarnfs_input::infer(env, first, &properties)?, format)?;
        let definition = Definition {
            key,
            ordering: self.has_positions.then(|| BY_SOURCE_POSITION.to_owned()),
            format,
            properties: [(AUTO_ADD.to_owned(), "true".to_owned())].into(),
            ..Definition::new(columns)
        };
        let table = definition.check("")?;
        let (key, ordering) = (key_ids(&table.schema), table.properties.get(ORDERING));
        let ordering = ordering.and_then(|name| table.schema.field_id_by_name(name));
        let target =
            TargetTable { key, ordering, ..TargetTable::new(Arc::new(table.schema), properties) };
        tarnfs_input::read(env, first, &target, DropMode::Upsert)?
            .try_for_each(|rows| rows.map(drop))?;
        Ok(definition)
    }

    pub fn create(&self, warehouse: &Warehouse, definition: &Definition) -> Result<()> {
        let created = definition.create(warehouse.env().clone(), warehouse.catalog(), &self.path);
        warehouse.forget_namespace(&self.path);
        match created {
            // Another process that mirrors the same stream has made it.
            Err(error)
                if error.kind() == ErrorKind::AlreadyExists && self.table(warehouse).is_ok() =>
            {
                Ok(())
            }
            created => created.map(drop).context(self.name()),
        }
    }

    pub fn table(&self, warehouse: &Warehouse) -> Result<Arc<OpenTable>> {
        warehouse.table(&self.path)?.ok_or_else(|| err!(Invalid, "the table is gone"))
    }

    /// Commits it, unless the table's history has the drop already.
    pub fn commit(
        &self,
        warehouse: &Warehouse,
        sources: &[DropSource],
        is_retry: bool,
    ) -> Result<DropOutcome> {
        self.table(warehouse)
            .and_then(|table| table.submit(self.request(sources, is_retry)))
            .context(self.name())
    }

    fn request(&self, sources: &[DropSource], retry: bool) -> DropRequest {
        DropRequest {
            retry,
            ..DropRequest::new(DropMode::Upsert, sources.to_vec(), self.inputs.clone())
        }
    }
}
