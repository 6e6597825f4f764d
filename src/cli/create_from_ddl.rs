//! `tarnfs create --ddl`: a table for each one of a database's schema.

use std::io::Read;
use std::path::Path;

use serde_json::json;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_input::SourceTable;

use super::create::CreateArgs;
use super::report::count;
use crate::define::{Definition, ddl};
use crate::warehouse::{Warehouse, WarehouseSettings};

/// Far above any schema, and far below a dump of rows that was given by mistake.
const MAX_BYTES: u64 = 64 << 20;

/// Every table is checked before the first is made. One that exists keeps its rows, so the command
/// can be run again after a failure, or with a later schema.
pub fn run(args: &CreateArgs, file: &Path) -> Result<()> {
    let mirror = args.config.as_ref().map(|it| super::mount::open_mirror(it, &args.target));
    let mirror = mirror.transpose()?.map(|(_, mirror)| mirror);
    let (warehouse, directory) = match &mirror {
        Some(mirror) => (mirror.warehouse().clone(), Vec::new()),
        None => {
            let (env, catalog, directory) = args.target.catalog()?;
            (Warehouse::new(env, catalog, WarehouseSettings::default()), directory)
        }
    };
    let routed = mirror.as_ref().map(|mirror| |source: &SourceTable| mirror.destination(source));
    let routed = routed.as_ref().map(|it| it as ddl::Placement);
    let declared =
        read(file).and_then(|sql| ddl::definitions(&sql, &args.map_type, args.format, routed));
    let mut tables = Vec::new();
    for (path, declared) in declared.context(file.display())? {
        let mut definition = args.apply_to(declared);
        definition.ordering.take_if(|_| definition.key.is_empty());
        let name = path.join("/");
        crate::mirror::check_names(&path)
            .and_then(|()| definition.check(&name))
            .context(format_args!("table {name}"))?;
        tables.push((name, [&directory[..], &path].concat(), definition));
    }
    let (mut created, mut existing, mut text) = (Vec::new(), Vec::new(), String::new());
    for (name, path, definition) in &tables {
        if let Some(table) = warehouse.table(path)? {
            // A table that tarnfs cannot write is no mirror.
            let has_changed =
                table.head().map_or(Ok(false), |head| ddl::follow(&*head, definition));
            text += &match has_changed.context(format_args!("table {name}"))? {
                true => table
                    .update_catalog()
                    .map(|_| format!("\n  {name} exists, and now takes dumps of this schema"))?,
                false => format!("\n  {name} exists, and was left as it is"),
            };
            existing.push(name);
            continue;
        }
        let head = definition
            .create(warehouse.env().clone(), warehouse.catalog(), path)
            .context(format_args!("table {name}"))?;
        let Definition { columns, key, .. } = definition;
        text += &format!("\n  {name}: {}, ", count(columns.as_struct().fields().len(), "column"));
        text += &match key.is_empty() {
            true => "warning: it has no primary key, so it takes only inserts, and a replay repeats them".to_owned(),
            false => format!("key {}", key.join(",")),
        };
        created.push(
            json!({"name": name, "location": head.last_seen().description().location, "key": key}),
        );
    }
    let text = format!("created {} in {}{text}", count(created.len(), "table"), args.target.table);
    args.report.print(&json!({"created": created, "existing": existing}), &text)
}

fn read(file: &Path) -> Result<String> {
    let stream: Box<dyn Read> =
        if file == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(file)?) };
    let mut bytes = Vec::new();
    if stream.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        bail!(
            Limit,
            "it is over the limit of {} MiB; dump only the schema, with pg_dump -s or mysqldump -d",
            MAX_BYTES >> 20
        );
    }
    // MySQL writes the default of a binary column raw, and PowerShell saves output as UTF-16.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
