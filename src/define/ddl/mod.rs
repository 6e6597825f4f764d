//! Tables like those of a PostgreSQL or MySQL schema.

mod statements;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use iceberg::spec::Schema;

use tarnfs_base::error::{Result, bail};
use tarnfs_input::{
    AUTO_ADD, Database, INBOX_PREFIX, SOURCE_TABLES, SourceTable, SourceType, record_source_type,
};
use tarnfs_table::{TableFormat, Writable, type_text};

use super::create::in_format;
use super::types::parse_column;
use super::{Alteration, Definition, alter};

/// The named inbox that takes a table's rows as its database dumps them.
const DUMP_INBOX: &str = "dump";

struct DeclaredTable {
    database: Database,
    /// Its schema, or in MySQL its database, if the file says.
    within: Option<String>,
    name: String,
    columns: Vec<DeclaredColumn>,
    key: Vec<String>,
}

#[derive(PartialEq)]
struct DeclaredColumn {
    name: String,
    of: String,
}

/// Gives the path of the table for a source table, or none to leave it out.
pub type Placement<'a> = &'a dyn Fn(&SourceTable) -> Result<Option<Vec<String>>>;

/// A definition for each `CREATE TABLE`, with the table's path. `mapped` gives the table type to use
/// for some of the database's. A refusal lists every column that has none.
pub fn definitions(
    sql: &str,
    mapped: &[(String, String)],
    format: TableFormat,
    routed: Option<Placement>,
) -> Result<Vec<(Vec<String>, Definition)>> {
    let declared = statements::read(sql)?;
    if declared.is_empty() {
        bail!(Invalid, "it has no CREATE TABLE; give what pg_dump -s or mysqldump -d writes");
    }
    // Tables of the same name in several schemas are told apart by a directory for each schema.
    let names_repeat =
        declared.iter().map(|it| &it.name).collect::<HashSet<_>>().len() < declared.len();
    let (mut paths, mut tables) = (Vec::new(), Vec::new());
    for table in &declared {
        let (schema, name) = (table.within.clone(), table.name.clone());
        let path = match routed {
            Some(place) => place(&SourceTable { database: None, schema, table: name })?,
            None => Some(schema.into_iter().filter(|_| names_repeat).chain([name]).collect()),
        };
        tables.extend(path.is_some().then_some(table));
        paths.extend(path);
    }
    let homeless = tables.iter().flat_map(|table| {
        let columns = table.columns.iter().filter(|column| table.home(column, mapped).is_none());
        columns.map(|column| {
            format!("\n  {}.{} {}", table.name, column.name, column.of.to_lowercase())
        })
    });
    let homeless: String = homeless.collect();
    if !homeless.is_empty() {
        bail!(
            Invalid,
            "no table type holds these columns exactly; choose one with --map-type, as in \
             --map-type 'numeric=decimal(38,9)' or --map-type interval=string:{homeless}"
        );
    }
    let (mut definitions, mut places) = (Vec::new(), HashMap::new());
    for (path, table) in paths.into_iter().zip(tables) {
        let (place, first) = *places.entry(path.clone()).or_insert((definitions.len(), table));
        if (&first.columns, &first.key) != (&table.columns, &table.key) {
            let (one, other, path) = (&first.name, &table.name, path.join("/"));
            bail!(Invalid, "{one} and {other} both go to {path}, and their columns or keys differ");
        } else if place == definitions.len() {
            definitions.push((path, table.definition(mapped, format)?));
        }
    }
    Ok(definitions)
}

/// Lets a mirrored table that exists load dumps of a later schema. Gives whether it changed.
pub fn follow(head: &dyn Writable, declared: &Definition) -> Result<bool> {
    let table = head.last_seen().definition()?;
    let is_of_dump = |key: &String| key.starts_with(&format!("{INBOX_PREFIX}{DUMP_INBOX}."));
    let adds_columns = table.properties.get(AUTO_ADD).is_some_and(|it| it == "true");
    let mut alterations = Vec::new();
    for column in declared.columns.as_struct().fields().iter().filter(|_| adds_columns) {
        if table.schema.field_by_name_case_insensitive(&column.name).is_none() {
            let (name, of) = (column.name.clone(), type_text(&column.field_type));
            alterations.push(Alteration::AddColumn { name, of });
        }
    }
    // A setting that the user has changed stays, but for the list of columns.
    let mut settings = declared.properties.clone();
    settings.retain(|key, value| match table.properties.get(key) {
        Some(old) => is_of_dump(key) && key.ends_with(".columns") && old != value,
        None => is_of_dump(key) && adds_columns,
    });
    alterations.extend((!settings.is_empty()).then_some(Alteration::Set(settings)));
    alterations.iter().try_for_each(|it| alter(head, it, false)).map(|()| !alterations.is_empty())
}

impl DeclaredTable {
    /// A column's type as `--columns` spells it.
    fn home(&self, column: &DeclaredColumn, mapped: &[(String, String)]) -> Option<String> {
        let squeezed = |text: &str| text.to_lowercase().replace(' ', "");
        let (spelled, exact) = (squeezed(&column.of), SourceType::of(self.database, &column.of));
        let element = spelled.split('[').next()?;
        // A name with no size stands only for those of its sizes that have no home.
        let name = element.split('(').next()?.rsplit('.').next().filter(|_| exact.is_none());
        let chosen = mapped
            .iter()
            .rfind(|(from, _)| squeezed(from) == element || Some(&*squeezed(from)) == name);
        let (element, dimensions) = match chosen {
            Some((_, to)) => (to.clone(), spelled.matches('[').count()),
            None => exact.map(|it| (type_text(&it.element.into()), it.dimensions))?,
        };
        Some(format!("{}{element}{}", "list<".repeat(dimensions), ">".repeat(dimensions)))
    }

    /// Only the key is required, since the source may drop a column or a NOT NULL later.
    fn definition(&self, mapped: &[(String, String)], format: TableFormat) -> Result<Definition> {
        let (mut fields, mut last_id) = (Vec::new(), 0);
        for column in &self.columns {
            let field = parse_column(
                &column.name,
                &self.home(column, mapped).unwrap_or_default(),
                last_id,
            )?;
            last_id += super::columns::ids_within(&field).len() as i32;
            fields.push(Arc::new(record_source_type(field, &column.of)));
        }
        let columns = in_format(&Schema::builder().with_fields(fields).build()?, format)?;
        Ok(Definition {
            key: self.key.clone(),
            format,
            properties: self.properties(),
            ..Definition::new(columns)
        })
    }

    fn properties(&self) -> HashMap<String, String> {
        let is_mysql = self.database == Database::Mysql;
        let source = self.within.iter().chain([&self.name]).cloned().collect::<Vec<_>>().join(".");
        let mut properties =
            HashMap::from([(SOURCE_TABLES.to_owned(), source.replace([',', '*'], "?"))]);
        let dumped: Vec<_> = self.columns.iter().map(|it| it.name.as_str()).collect();
        let settings = [
            ("dialect", if is_mysql { "mysql-tab" } else { "pg-text" }),
            ("header", "false"),
            ("columns", &dumped.join(",")),
            ("binary", if is_mysql { "raw" } else { "either" }),
        ];
        // A list of columns cannot hold a name with a comma.
        let settings = settings.iter().filter(|_| dumped.iter().all(|name| !name.contains(',')));
        properties.extend(settings.map(|(key, value)| {
            (format!("{INBOX_PREFIX}{DUMP_INBOX}.{key}"), (*value).to_owned())
        }));
        properties
    }
}
