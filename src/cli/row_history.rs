//! `tarnfs history --key`: each retained version of one row, with the commit that made it.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::SchemaRef;
use nix::unistd::{Uid, User};
use serde_json::{json, value::RawValue};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_table::{
    Condition, Contents, Description, Selection, Snapshot, all_optional, parse_level,
};
use tarnfs_view::render::json_rows;
use tarnfs_write::RowSearch;

use super::{print, print_json};
use crate::warehouse::OpenTable;

/// Columns by their present names, each with its value.
type Values = Vec<(String, Option<String>)>;

/// Finds the row among slices that are read under one schema.
struct RowFinder {
    /// The schema of the snapshots that it serves.
    schema: SchemaRef,
    /// `None` if the schema is older than the key's columns.
    search: Option<Arc<RowSearch>>,
    /// The rows found in each slice, as JSON. Most slices outlast many snapshots.
    found: HashMap<String, Vec<String>>,
}

/// `key` has levels such as `id=42`, or several of them with slashes between.
pub fn run(open: &OpenTable, key: &[String], as_json: bool) -> Result<()> {
    let table = open.table()?;
    let values = parse_key(table.description(), key)?;
    let snapshots = table.readable_snapshots()?;
    let by_id: HashMap<_, _> = snapshots.iter().map(|it| (&it.id, *it)).collect();
    let contents_of = |it: &Snapshot| table.contents(&Selection::Snapshot(it.id.clone()));
    let (mut kept_finder, mut previous) = (None::<RowFinder>, None);
    for snapshot in snapshots.iter().copied() {
        let parent = snapshot.parent.as_ref().and_then(|id| by_id.get(id)).copied();
        // Where commits in between have expired, nobody can say which of them made a change.
        let is_attributable = parent.is_some() || snapshot.parent.is_none();
        let earlier = parent.or(previous.replace(snapshot).filter(|_| !is_attributable));
        if parent.is_some() && (table.keeps_rows(snapshot) || snapshot.only_retypes()) {
            continue;
        }
        let contents = contents_of(snapshot)?;
        let finder = match kept_finder.take().filter(|it| it.schema == contents.schema) {
            Some(finder) => finder,
            None => RowFinder::new(open, table.description(), &contents.schema, &values)?,
        };
        let finder = kept_finder.insert(finder);
        let before = earlier.map(|it| finder.rows(&*contents_of(it)?)).transpose()?;
        let (before, after) = (before.unwrap_or_default(), finder.rows(&contents)?);
        let came: Vec<_> = after.iter().filter(|row| !before.contains(row)).collect();
        let went: Vec<_> = before.iter().filter(|row| !after.contains(row)).collect();
        for (place, row) in came.iter().enumerate() {
            let change = match (is_attributable, place < went.len()) {
                (false, _) => "present",
                (true, true) => "update",
                (true, false) => "insert",
            };
            print_version(snapshot, is_attributable, change, row, as_json)?;
        }
        for row in went.iter().skip(came.len()) {
            let change = if is_attributable { "delete" } else { "absent" };
            print_version(snapshot, is_attributable, change, row, as_json)?;
        }
    }
    Ok(())
}

fn parse_key(table: &Description, key: &[String]) -> Result<Values> {
    if table.key.is_empty() {
        bail!(Invalid, "the table has no key to follow a row by; try `cat --changes A..B --where`");
    }
    let level = |text: &str| {
        let (name, value) = parse_level(text).ok_or_else(|| {
            err!(Invalid, "{text:?} is not COLUMN=VALUE; write a slash in a value as %2F")
        })?;
        // This checks the value, and spells the name as the schema does.
        let one = Condition::equal_to(&[(name, value.clone())], &table.schema, table.time_zone()?)?;
        Ok((one.columns.concat(), value))
    };
    let values = key.iter().flat_map(|text| text.split('/')).map(level);
    let values = values.collect::<Result<Values>>()?;
    if !table.key.iter().all(|column| values.iter().any(|(name, _)| name == column)) {
        bail!(Invalid, "--key must give each column of the key: {}", table.key.join(", "));
    }
    Ok(values)
}

impl RowFinder {
    fn new(
        open: &OpenTable,
        table: &Description,
        schema: &SchemaRef,
        values: &Values,
    ) -> Result<Self> {
        // A parent's rows are read under this schema too, and may be older than a required column.
        let read = all_optional(schema.as_struct().fields())?;
        let named_then = |(name, value): &(String, Option<String>)| {
            let name = read.name_by_field_id(table.schema.field_id_by_name(name)?)?;
            Some((name.to_owned(), value.clone()))
        };
        let search = |values: Values| {
            let condition = Condition::equal_to(&values, &read, table.time_zone()?)?;
            open.search(&read, condition, read.as_struct().fields())
        };
        let search =
            values.iter().map(named_then).collect::<Option<_>>().map(search).transpose()?;
        Ok(Self { schema: schema.clone(), search, found: HashMap::new() })
    }

    fn rows(&mut self, contents: &Contents) -> Result<Vec<String>> {
        let Some(search) = &self.search else { return Ok(Vec::new()) };
        let mut all = Vec::new();
        for slice in &contents.slices {
            let id = format!("{} {:?}", slice.id(), slice.constants);
            if !self.found.contains_key(&id) {
                let batches = search.rows(&contents.levels, std::slice::from_ref(slice));
                let text = batches.map(|rows| json_rows(&rows?)).collect::<Result<String>>()?;
                self.found.insert(id.clone(), text.lines().map(str::to_owned).collect());
            }
            all.extend(self.found.get(&id).into_iter().flatten().cloned());
        }
        Ok(all)
    }
}

fn print_version(
    snapshot: &Snapshot,
    is_attributable: bool,
    change: &str,
    row: &str,
    as_json: bool,
) -> Result<()> {
    let sources = if is_attributable { &snapshot.sources[..] } else { &[] };
    let user = |uid| User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
    if !as_json {
        let drops = sources.iter().map(|source| {
            let who = user(source.uid).unwrap_or_else(|| format!("uid {}", source.uid));
            format!("{} by {who}", source.name.replace(char::is_control, " "))
        });
        let drops = drops.collect::<Vec<_>>().join(", ");
        let cause = if drops.is_empty() && is_attributable { &snapshot.operation } else { &drops };
        return print(format_args!("{:40}  {change:7}  {cause}  {row}", snapshot.name()));
    }
    /// The row stays text, since a parsed number would lose digits.
    #[derive(serde::Serialize)]
    struct Version<'a> {
        #[serde(flatten)]
        commit: serde_json::Value,
        change: &'a str,
        row: &'a RawValue,
    }
    let line = snapshot.history_line();
    let sources = sources.iter().map(|source| {
        let mut facts = json!(source);
        facts["user"] = json!(user(source.uid));
        facts
    });
    let commit = json!({
        "snapshot": line["snapshot"],
        "id": line["id"],
        "time": line["time"],
        "operation": line["operation"],
        "sources": sources.collect::<Vec<_>>(),
    });
    print_json(&Version { commit, change, row: serde_json::from_str(row)? })
}
