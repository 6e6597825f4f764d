//! Tables like those of a PostgreSQL or MySQL schema.

mod statements;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use iceberg::spec::Schema;

use tarnfs_base::error::{Result, bail};
use tarnfs_input::{Database, INBOX_PREFIX, SOURCE_TABLES, SourceType, record_source_type};
use tarnfs_table::{TableFormat, type_text};

use super::Definition;
use super::create::in_format;
use super::types::parse_column;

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

struct DeclaredColumn {
    name: String,
    of: String,
    is_dumped: bool,
}

/// A definition for each `CREATE TABLE`, with the table's path. `mapped` gives the table type to use
/// for some of the database's. A refusal lists every column that has none.
pub fn definitions(
    sql: &str,
    mapped: &[(String, String)],
    format: TableFormat,
) -> Result<Vec<(Vec<String>, Definition)>> {
    let tables = statements::read(sql)?;
    if tables.is_empty() {
        bail!(Invalid, "it has no CREATE TABLE; give what pg_dump -s or mysqldump -d writes");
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
    // Tables of the same name in several schemas are told apart by a directory for each schema.
    let names_repeat =
        tables.iter().map(|it| &it.name).collect::<HashSet<_>>().len() < tables.len();
    let define = |table: &DeclaredTable| {
        let path =
            table.within.iter().filter(|_| names_repeat).chain([&table.name]).cloned().collect();
        Ok((path, table.definition(mapped, format)?))
    };
    tables.iter().map(define).collect()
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
        let dumped: Vec<_> =
            self.columns.iter().filter(|it| it.is_dumped).map(|it| it.name.as_str()).collect();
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
