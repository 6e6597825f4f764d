//! `tarnfs create --ddl`: a table for each one of a database's schema.

use std::io::Read;
use std::path::Path;

use serde_json::json;

use tarnfs_base::error::{Context, Result, bail};
use tarnfs_catalog::CatalogEntry;

use super::create::CreateArgs;
use super::report::count;
use crate::define::{Definition, ddl};

/// Far above any schema, and far below a dump of rows that was given by mistake.
const MAX_BYTES: u64 = 64 << 20;

/// Every table is checked before the first is made. One that exists is left as it is, so the command
/// can be run again after a failure, or for the tables that a later schema adds.
pub fn run(args: &CreateArgs, file: &Path) -> Result<()> {
    let (env, catalog, directory) = args.target.catalog()?;
    let declared = read(file).and_then(|sql| ddl::definitions(&sql, &args.map_type, args.format));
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
        if !matches!(catalog.find(path)?, None | Some(CatalogEntry::Namespace)) {
            text += &format!("\n  {name} exists, and was left as it is");
            existing.push(name);
            continue;
        }
        let head = definition
            .create(env.clone(), &*catalog, path)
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
