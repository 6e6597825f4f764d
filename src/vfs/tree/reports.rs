//! The files that describe a table: `table.json`, `history.jsonl` and `files.jsonl`.

use std::sync::Arc;

use serde_json::{Value, json};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result};
use tarnfs_table::{Contents, Selection, Slice, SliceFile, Snapshot, Table, WriterZone};

use super::file::GeneratedText;
use super::node::{Body, Node};
use super::text_node;
use crate::warehouse::{HiddenColumns, OpenTable};

pub const NAMES: [&str; 3] = ["files.jsonl", "history.jsonl", "table.json"];

/// The report with one of [`NAMES`], for the table as it is now.
pub fn node(open: &Arc<OpenTable>, name: &str) -> Result<Node> {
    let (table, version) = match open.numbered() {
        Err(error) if name == "table.json" => return Ok(unreadable(open, &error)),
        other => other?,
    };
    let (env, problem, read_only) = (open.env().clone(), open.problem(), open.read_only(&*table));
    let key = format!("{name} {version} {problem:?}");
    let modified_ms = table.current().map_or(*super::STARTED_MS, |snapshot| snapshot.time_ms);
    let (hidden, snapshot) = (open.hidden(), table.current().map(|it| it.id.clone()));
    let write: Box<dyn Fn() -> Result<String> + Send + Sync> = match name {
        "files.jsonl" => {
            Box::new(move || files(&env, &*table.contents(&Selection::Current)?, &hidden))
        }
        "history.jsonl" => {
            Box::new(move || Ok(lines(table.snapshots().iter().map(Snapshot::history_line))))
        }
        _ => Box::new(move || describe(&*table, read_only.as_deref(), problem.as_ref(), &hidden)),
    };
    let report = GeneratedText { env: open.env().clone(), key: key.clone(), modified_ms, write };
    Ok(Node::new(Some(open), key, Body::File(Arc::new(report)))
        .in_snapshot(snapshot.as_deref())
        .passing())
}

/// `table.json` for a table whose metadata cannot be read.
fn unreadable(open: &Arc<OpenTable>, error: &Error) -> Node {
    let text = json!({
        "format": open.format(),
        "writable": false,
        "read_only_reason": "the table cannot be read; see error",
        "error": open.hidden().redact(&error.to_string()),
    });
    text_node(Some(open), format!("{text:#}\n")).passing()
}

fn describe(
    table: &dyn Table,
    read_only: Option<&str>,
    problem: Option<&Error>,
    hidden: &HiddenColumns,
) -> Result<String> {
    let contents = match table.contents(&Selection::Current) {
        // That may pass, and this text is kept until the next commit.
        Err(error) if error.kind() == ErrorKind::Io => return Err(error),
        other => other,
    };
    let description = table.description();
    let columns = description.schema.as_struct().fields().iter();
    let levels = contents.iter().flat_map(|contents| contents.directory_levels());
    let properties = description.properties.iter().filter(|(name, value)| {
        !may_be_secret(name) && !hidden.are_named_in(name) && !hidden.are_named_in(value)
    });
    let named_zone = description.time_zone().ok().map(WriterZone::Named);
    let text = json!({
        "format": description.format,
        "format_version": description.format_version,
        "location": description.location,
        "snapshot": table.current().map(Snapshot::name),
        "columns": columns.map(|field| json!({"name": field.name, "type": field.field_type, "required": field.required})).collect::<Value>(),
        "key": description.key,
        "key_scope": (!description.key.is_empty()).then(|| if table.row_identity() == description.key { "table" } else { "partition" }),
        "ordering": description.ordering,
        "partitioning": description.partitioning,
        "time_zone": table.writer_zone().ok().flatten().or(named_zone).map(|zone| zone.to_string()),
        "levels": levels.map(|level| level.name.as_str()).collect::<Value>(),
        "properties": properties.collect::<std::collections::BTreeMap<_, _>>(),
        "writable": read_only.is_none(),
        "read_only_reason": read_only,
        "error": contents.as_ref().err().or(problem).map(|it| hidden.redact(&it.to_string())),
    });
    Ok(format!("{text:#}\n"))
}

/// Engines let users keep a store's credentials among a table's properties.
fn may_be_secret(property: &str) -> bool {
    let property = property.to_ascii_lowercase().replace(['_', '.'], "-");
    let words = [
        "secret",
        "password",
        "token",
        "credential",
        "access-key",
        "account-key",
        "sse-key",
        "connection-string",
    ];
    words.iter().any(|word| property.contains(word))
}

fn files(env: &Arc<Env>, contents: &Contents, hidden: &HiddenColumns) -> Result<String> {
    let line = |slice: &Arc<Slice>| {
        let levels = contents.levels.iter().zip(&slice.partition);
        let partition: Vec<_> =
            levels.map(|(level, value)| level.directory(value.as_deref())).collect();
        let (file, bytes) = match &slice.base {
            // A path may hold a hidden column's value, and a size counts its bytes.
            SliceFile::Stored { location, size, .. } if hidden.is_empty() => {
                (Some(location), Some(*size))
            }
            SliceFile::Converted(foreign) if hidden.is_empty() => {
                (Some(&foreign.location), Some(foreign.size))
            }
            _ => (None, None),
        };
        let rows = slice.rows.map_or_else(|| slice.open(env).map(|file| file.rows()), Ok)?;
        let counted = slice.dead.as_ref().and_then(|dead| dead.count());
        let deleted = counted.map_or_else(|| slice.dead_rows(env).map(|dead| dead.len()), Ok)?;
        let line = json!({"file": file, "partition": partition.join("/"), "bytes": bytes, "rows": rows, "deleted_rows": deleted});
        Ok(format!("{line}\n"))
    };
    Ok(env.parallel(contents.slices.iter().collect(), line)?.concat())
}

fn lines(values: impl Iterator<Item = Value>) -> String {
    values.map(|value| format!("{value}\n")).collect()
}
