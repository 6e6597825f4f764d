//! How a file's columns differ from its table's, all at once, so that one refusal can list them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use iceberg::spec::{PrimitiveType as P, Type};

use tarnfs_base::error::{Error, ErrorKind, Result, contain_panic};
use tarnfs_base::pipeline;
use tarnfs_table::{shell_word, type_text};

use crate::bind::Binder;
use crate::block::shown;
use crate::names::{self, Names};
use crate::source::ExpectedColumns;
use crate::source::events::EventOrigin;
use crate::source_type::{SourceType, holding_both};
use crate::{DropMode, Input, TargetTable, limits};

#[derive(Clone, PartialEq)]
pub enum Difference {
    /// The table has no such column. A change stream may declare its type.
    Unknown { column: String, declared: Option<SourceType> },
    /// A change stream declares a type that has values which the column cannot hold.
    Retyped { column: String, from: P, to: P },
    /// The first value of a column that its type cannot hold.
    BadValue(String),
    /// The file lacks a column that every row needs.
    Missing { column: String },
}

impl Difference {
    pub fn is_number_to_text(&self) -> bool {
        matches!(self, Self::Retyped { from: P::Int | P::Long, to: P::String, .. })
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let spell = |of: &P| type_text(&of.clone().into());
        match self {
            Self::Unknown { column, declared: None } => {
                write!(out, "the table has no column {}", shown(column))
            }
            Self::Unknown { column, declared: Some(SourceType { element, dimensions, .. }) } => {
                let of = format!(
                    "{}{}{}",
                    "list<".repeat(*dimensions),
                    spell(&portable(element)),
                    ">".repeat(*dimensions)
                );
                let (name, word) = (shown(column), shell_word(column));
                write!(
                    out,
                    "the table has no column {name}; run `tarnfs alter TABLE add-column {word} {}`",
                    shell_word(&of)
                )
            }
            Self::Retyped { column, from, to } => write!(
                out,
                "column {column} is {} in the table, and needs to be {}; run `tarnfs alter TABLE retype-column {} {}`",
                spell(from),
                spell(to),
                shell_word(column),
                shell_word(&spell(to))
            ),
            Self::BadValue(fault) => out.write_str(fault),
            Self::Missing { column } => {
                write!(out, "the file has no column {}, which every row needs", shown(column))
            }
        }
    }
}

/// The type for a new column, which every format must be able to hold.
pub fn portable(declared: &P) -> P {
    if matches!(declared, P::Uuid | P::Time) { P::String } else { declared.clone() }
}

/// How the columns that some events declare differ from a table's.
pub fn declared_differences(table: &Names, origin: &EventOrigin) -> Vec<Difference> {
    let difference = |(name, declared): &(String, Option<SourceType>)| {
        let Some(field) = table.field(name) else {
            return Some(Difference::Unknown { column: name.clone(), declared: declared.clone() });
        };
        let (Type::Primitive(from), Some(SourceType { element, dimensions: 0, .. })) =
            (&*field.field_type, declared)
        else {
            return None;
        };
        // A connector can be set to send any type but an integer as text.
        let to = match (from, element) {
            (P::Int | P::Long, P::String) => P::String,
            _ => holding_both(from, element).filter(|both| both != from)?,
        };
        Some(Difference::Retyped { column: field.name.clone(), from: from.clone(), to })
    };
    origin.columns.iter().filter_map(difference).collect()
}

/// The wider type that each column needs, by its field id, for the events read so far.
pub fn wider_types(input: &Input, target: &TargetTable) -> BTreeMap<i32, P> {
    let (names, mut wider) = (Names::new(target.schema.as_struct().fields()), BTreeMap::new());
    for difference in input.origins.all().iter().flat_map(|it| declared_differences(&names, it)) {
        if let Difference::Retyped { column, to, .. } = difference
            && let Some(field) = names.field(&column).filter(|_| to != P::String)
        {
            let known = wider.entry(field.id).or_insert(to.clone());
            *known = holding_both(known, &to).unwrap_or(to);
        }
    }
    wider
}

/// Adds to a refusal whatever else keeps the file out of its table.
pub fn with_differences(
    error: Error,
    input: &Input,
    target: &TargetTable,
    mode: DropMode,
    expected: &Arc<ExpectedColumns>,
) -> Error {
    if error.kind() != ErrorKind::Invalid {
        return error;
    }
    let (found, message) = (
        contain_panic(|| survey(input, target, mode, expected)).unwrap_or_default(),
        error.to_string(),
    );
    let lines: Vec<_> = found.iter().take(limits::LISTED_FAULTS).map(ToString::to_string).collect();
    let has_remedy = |it: &Difference| {
        matches!(it, Difference::Retyped { .. } | Difference::Unknown { declared: Some(_), .. })
    };
    if lines.iter().all(|line| message.contains(line))
        || found.len() == 1 && !found.iter().any(has_remedy)
    {
        return error;
    }
    let list = lines.join("\n  ");
    Error::new(
        error.kind(),
        format_args!("{message}\nThe file differs from the table in these ways:\n  {list}"),
    )
}

fn survey(
    input: &Input,
    target: &TargetTable,
    mode: DropMode,
    expected: &Arc<ExpectedColumns>,
) -> Result<Vec<Difference>> {
    let expected =
        &Arc::new(ExpectedColumns { is_surveyed: true, ..ExpectedColumns::clone(expected) });
    let (source, rules) = crate::open(input, expected, target.zone)?;
    let (binder, names) =
        (Binder::new(input, target, mode, expected.clone(), rules)?, &expected.names);
    // Where rows share their columns, the first blocks show nearly all that the rest would.
    let most = if source.ragged { usize::MAX } else { limits::SURVEYED_BLOCKS };
    let mut found: BTreeMap<String, Option<Difference>> = BTreeMap::new();
    for block in pipeline::flatten(source.parts, 1)?.take(most).map_while(Result::ok) {
        for column in block
            .columns
            .iter()
            .filter(|it| !names::is_marker(&it.name) && !names::is_index(&it.name))
        {
            let known = found.entry(names.canonical(&column.name)).or_default();
            *known = known.take().or_else(|| binder.difference(&block, column));
        }
        limits::check_columns(found.len())?;
    }
    let is_given =
        |name: &str| input.levels.iter().any(|(level, _)| names.canonical(level) == name);
    for field in
        expected.key.iter().map(|column| &names.fields[*column]).filter(|it| !is_given(&it.name))
    {
        if !found.is_empty() {
            found
                .entry(field.name.clone())
                .or_insert(Some(Difference::Missing { column: field.name.clone() }));
        }
    }
    for difference in input.origins.all().iter().flat_map(|it| declared_differences(names, it)) {
        if let Difference::Retyped { column, .. } | Difference::Unknown { column, .. } = &difference
        {
            found.insert(names.canonical(column), Some(difference.clone()));
        }
    }
    Ok(found.into_values().flatten().collect())
}
