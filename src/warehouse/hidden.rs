//! `hide-columns`: a table as a mount shows it, and messages that say nothing of what it hides.
//!
//! Everything that a mount serves of a table's rows is made from a [`Table`]'s schemas and slices, so
//! [`PartialTable`] hides a column from all of it at once. Commits and upkeep use the stored table,
//! which is why they keep the hidden values.

use std::collections::BTreeSet;
use std::sync::Arc;

use iceberg::spec::{NestedField, Schema, SchemaRef};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_table::{
    Contents, Description, DropSource, FormerContents, Level, Selection, Slice, Snapshot, Table,
    ViewOrigin, WriteBase, WriterZone,
};

use super::access::TableAccess;

// The address of the stored table's contents, and what is left out of them. The value holds those
// contents first, so that no others can take their address.
memo_key!(PartKey(usize, &'a HiddenColumns, bool) => (Arc<Contents>, Arc<Contents>));

/// What a copy of a slice takes in memory.
const BYTES_A_SLICE: usize = 320;
pub const WITHHELD: &str = "(hidden)";

#[derive(Clone, Debug, Default, Hash)]
pub struct HiddenColumns {
    /// Every name that one of them is known to have had, in lower case.
    names: Vec<String>,
    ids: BTreeSet<i32>,
}

impl HiddenColumns {
    pub fn named<'a>(names: impl IntoIterator<Item = &'a String>) -> Self {
        Self {
            names: names.into_iter().map(|it| it.to_lowercase()).collect(),
            ids: BTreeSet::new(),
        }
    }

    /// Follows each column through its renamings, so that altering a table reveals nothing.
    pub fn of(access: &TableAccess, table: &dyn Table) -> Result<Self> {
        let mut hidden = Self::named(&access.hidden_columns);
        let mut schemas = table.former_schemas()?;
        schemas.push(table.description().schema.clone());
        let columns = || schemas.iter().flat_map(|schema| schema.as_struct().fields());
        // A renamed column keeps its id, and in Iceberg a retyped one keeps only its name.
        while let Some(field) = columns().find(|it| hidden.hides(it) && !hidden.knows(it)) {
            hidden.ids.insert(field.id);
            hidden.names.push(field.name.to_lowercase());
        }
        let is_column =
            |name: &str| columns().any(|it| it.name.to_lowercase() == name.to_lowercase());
        let is_nested = |name: &str| {
            schemas.iter().any(|schema| schema.field_by_name_case_insensitive(name).is_some())
        };
        // A misspelt name must not leave its column in plain sight.
        if access.expected_columns.iter().any(|name| !is_column(name))
            || access.hidden_columns.iter().any(|name| !is_column(name) && is_nested(name))
        {
            bail!(
                Unsupported,
                "hide-columns names something that is not a top-level column of this table, so none \
                 of it is shown; correct the mount's configuration file"
            );
        }

        hidden.names.sort();
        hidden.names.dedup();
        Ok(hidden)
    }

    fn hides(&self, field: &NestedField) -> bool {
        self.includes(&field.name, field.id)
    }

    fn knows(&self, field: &NestedField) -> bool {
        self.ids.contains(&field.id) && self.names.contains(&field.name.to_lowercase())
    }

    pub fn includes(&self, name: &str, id: i32) -> bool {
        self.ids.contains(&id) || self.names.contains(&name.to_lowercase())
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn are_named_in(&self, text: &str) -> bool {
        self.first_mention(text).is_some()
    }

    /// Where a text first has one of the names, other than inside a longer word.
    fn first_mention(&self, text: &str) -> Option<std::ops::Range<usize>> {
        if self.is_empty() {
            return None;
        }
        let is_in_word =
            |neighbour: Option<char>| neighbour.is_some_and(|it| it.is_ascii_alphanumeric());
        text.char_indices().find_map(|(start, _)| {
            let (before, rest) = text.split_at_checked(start)?;
            let length = |name: &String| {
                let (word, after) = rest.split_at_checked(name.len())?;
                (!is_in_word(after.chars().next()) && word.to_lowercase() == *name)
                    .then_some(name.len())
            };
            let starts_word = !is_in_word(before.chars().next_back());
            let longest = self.names.iter().filter(|_| starts_word).filter_map(length).max()?;
            Some(start..start + longest)
        })
    }

    /// A message without these columns. Lists of columns lose them, and any other line that names
    /// one is cut before the name, since the rest may quote a value.
    pub fn redact(&self, message: &str) -> String {
        let redact_line = |line: &str| {
            let mut line = line.to_owned();
            while let Some(name) = self.first_mention(&line) {
                let before = line.get(..name.start).unwrap_or_default();
                let after = line.get(name.end..).unwrap_or_default();
                let ends_item = after.is_empty() || after.starts_with([',', '.', ';', ')']);
                line = match before.strip_suffix(", ").filter(|_| ends_item) {
                    Some(earlier_items) => format!("{earlier_items}{after}"),
                    None if before.ends_with("column ") => return format!("{before}{WITHHELD}"),
                    None => return WITHHELD.to_owned(),
                };
            }
            line
        };
        message.split('\n').map(redact_line).collect::<Vec<_>>().join("\n")
    }

    pub fn redact_error(&self, error: &Error) -> Error {
        Error::new(error.kind(), self.redact(&error.to_string()))
    }

    fn cut(&self, schema: &Schema) -> Result<SchemaRef> {
        let shown = schema.as_struct().fields().iter().filter(|field| !self.hides(field));
        let shown =
            Schema::builder().with_schema_id(schema.schema_id()).with_fields(shown.cloned());
        let shown = shown.build()?;
        if shown.as_struct().fields().is_empty() {
            bail!(Unsupported, "hide-columns leaves this table no column to show");
        }
        Ok(Arc::new(shown))
    }
}

/// Takes the `column=value` directories out of some drops' names. All of them go, since one may be
/// named for a transform of a hidden column.
pub fn withhold_levels(sources: &mut [DropSource]) {
    for DropSource { name, .. } in sources {
        let parts = name.split('/').map(|part| if part.contains('=') { WITHHELD } else { part });
        *name = parts.collect::<Vec<_>>().join("/");
    }
}

/// A version of a table without its hidden columns, or anything that is derived from them.
pub struct PartialTable {
    env: Arc<Env>,
    stored: Arc<dyn WriteBase>,
    hidden: HiddenColumns,
    description: Description,
    /// The stored table's, with no word of what became of a hidden column.
    snapshots: Vec<Snapshot>,
    /// Whether a level such as `ts_day` may come from a hidden column. A level does not say which.
    hides_transforms: bool,
}

impl PartialTable {
    pub fn new(stored: Arc<dyn WriteBase>, access: &TableAccess) -> Result<Self> {
        let (hidden, whole) = (HiddenColumns::of(access, &*stored)?, stored.description());
        let specs = stored.definition().map(|it| it.partition_specs).unwrap_or_default();
        let mut sources = specs.iter().flat_map(|spec| spec.fields()).map(|it| it.source_id);
        let is_within_hidden =
            |id| whole.schema.name_by_field_id(id).is_some_and(|it| hidden.are_named_in(it));
        let hides_transforms = sources.any(|id| hidden.ids.contains(&id) || is_within_hidden(id))
            || whole.partitioning.iter().any(|field| hidden.are_named_in(field));
        let schema = hidden.cut(&whole.schema)?;
        let is_shown = |name: &String| schema.field_by_name_case_insensitive(name).is_some();
        let partitioning = whole.partitioning.iter().filter(|it| !hides_transforms || is_shown(it));
        let description = Description {
            // A part of a key is no key.
            key: if whole.key.iter().all(is_shown) { whole.key.clone() } else { Vec::new() },
            ordering: whole.ordering.clone().filter(is_shown),
            partitioning: partitioning.cloned().collect(),
            read_only: whole.read_only.as_deref().map(|reason| hidden.redact(reason)),
            schema: schema.clone(),
            ..whole.clone()
        };
        let mut snapshots = stored.snapshots().to_vec();
        for Snapshot { column_changes, sources, .. } in &mut snapshots {
            withhold_levels(sources);
            column_changes.retain(|it| !it.names().iter().any(|name| hidden.are_named_in(name)));
        }
        let env = stored.env().clone();
        Ok(Self { env, stored, hidden, description, snapshots, hides_transforms })
    }

    pub fn is_of(&self, stored: &Arc<dyn WriteBase>) -> bool {
        Arc::ptr_eq(&self.stored, stored)
    }

    fn part_of(&self, whole: Arc<Contents>) -> Result<Arc<Contents>> {
        let key = PartKey(Arc::as_ptr(&whole).addr(), &self.hidden, self.hides_transforms);
        let both = self.env.memory.memo(&key, || {
            let part = self.cut(&whole)?;
            // The contents that it keeps alive count too.
            let weight = (1 + 2 * part.slices.len()) * BYTES_A_SLICE;
            Ok(((whole.clone(), Arc::new(part)), weight))
        })?;
        Ok(both.1.clone())
    }

    fn cut(&self, whole: &Contents) -> Result<Contents> {
        let schema = self.hidden.cut(&whole.schema)?;
        let is_shown = |id: i32| schema.field_by_id(id).is_some();
        // A Parquet file with no columns has no rows either, so some column must stay out of paths.
        let is_level = |id| whole.levels.iter().any(|level| level.column == Some(id));
        let has_levels = !schema.as_struct().fields().iter().all(|field| is_level(field.id));
        let keeps =
            |level: &Level| has_levels && level.column.map_or(!self.hides_transforms, is_shown);
        let slice = |whole_slice: &Arc<Slice>| {
            let mut slice = Slice::clone(whole_slice);
            let mut levels = whole.levels.iter();
            slice.partition.retain(|_| levels.next().is_some_and(keeps));
            slice.constants.retain(|(id, _)| is_shown(*id));
            Arc::new(slice)
        };
        Ok(Contents {
            levels: whole.levels.iter().filter(|level| keeps(level)).cloned().collect(),
            slices: whole.slices.iter().map(slice).collect(),
            schema: schema.clone(),
        })
    }
}

impl Table for PartialTable {
    fn description(&self) -> &Description {
        &self.description
    }

    fn hidden_columns(&self) -> &[String] {
        &self.hidden.names
    }

    fn row_identity(&self) -> Vec<String> {
        let (identity, schema) = (self.stored.row_identity(), &self.description.schema);
        let is_shown = identity.iter().all(|name| schema.field_by_name(name).is_some());
        if is_shown { identity } else { Vec::new() }
    }

    fn contents(&self, selection: &Selection) -> Result<Arc<Contents>> {
        self.part_of(self.stored.contents(selection)?)
    }

    fn former(&self, since_ms: i64, origin: Option<ViewOrigin>) -> FormerContents<'_> {
        Box::new(self.stored.former(since_ms, origin).map(|whole| self.part_of(whole?)))
    }

    fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots
    }

    fn current(&self) -> Option<&Snapshot> {
        self.stored.current()
    }

    fn refs(&self) -> Vec<(String, String)> {
        self.stored.refs()
    }

    fn as_of(&self, time_ms: i64) -> Option<&Snapshot> {
        self.stored.as_of(time_ms)
    }

    fn writer_zone(&self) -> Result<Option<WriterZone>> {
        self.stored.writer_zone()
    }

    fn instant_ms(&self, text: &str) -> Option<i64> {
        self.stored.instant_ms(text)
    }

    fn changed_ms(&self) -> Option<i64> {
        self.stored.changed_ms()
    }

    fn readable_snapshots(&self) -> Result<Vec<&Snapshot>> {
        self.stored.readable_snapshots()
    }

    fn keeps_rows(&self, snapshot: &Snapshot) -> bool {
        self.stored.keeps_rows(snapshot)
    }

    fn has_open_snapshots(&self) -> bool {
        self.stored.has_open_snapshots()
    }

    fn awaits(&self, snapshot: &Snapshot) -> Option<&str> {
        self.stored.awaits(snapshot)
    }

    fn find(&self, name: &str) -> Option<&Snapshot> {
        self.stored.find(name)
    }
}
