//! Matches a block's columns to a table's, converts them, and checks what a row must have.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, UInt32Array, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{DataType, Float32Type, Float64Type, Schema, SchemaRef};
use chrono_tz::Tz;

use tarnfs_base::error::{Context, Error, ErrorKind, Result, bail, err};
use tarnfs_table::{RowCheck, parquet_file};

use crate::block::{RawBlock, RawColumn, RawValues, shown};
use crate::changes::RowActions;
use crate::differences::Difference;
use crate::source::ExpectedColumns;
use crate::value::{self, ParsingRules, Refusal, SizeAllowance, TargetType, calendar};
use crate::{
    DropMode, Input, InputRows, Presence, TargetTable, changes, database_text, guess, names,
};

pub struct Binder {
    expected: Arc<ExpectedColumns>,
    rules: ParsingRules,
    mode: DropMode,
    ordering: Option<usize>,
    key_scope: Vec<i32>,
    checks: Vec<RowCheck>,
    schema: SchemaRef,
    /// What one row takes in the table's arrays, even if all its values are null.
    row_bytes: usize,
    /// The columns that the path gives, each with its one value.
    levels: Vec<(usize, ArrayRef)>,
}

pub enum BindFault {
    /// Some row is at fault, and the others may be good.
    Row(Error),
    File(Error),
}

impl BindFault {
    /// A value that passes a limit is the file's fault, once its block cannot be halved further.
    fn of_row(error: Error) -> Self {
        if error.kind() == ErrorKind::Invalid { Self::Row(error) } else { Self::File(error) }
    }

    pub fn into_error(self) -> Error {
        let (Self::Row(error) | Self::File(error)) = self;
        error
    }
}

impl<E: Into<Error>> From<E> for BindFault {
    fn from(error: E) -> Self {
        Self::File(error.into())
    }
}

impl Binder {
    pub fn new(
        input: &Input,
        target: &TargetTable,
        mode: DropMode,
        expected: Arc<ExpectedColumns>,
        rules: ParsingRules,
    ) -> Result<Self> {
        if expected.key.is_empty() && matches!(mode, DropMode::Update | DropMode::Delete) {
            bail!(Invalid, "the table has no key, so its rows cannot be updated or deleted");
        }
        let stored = parquet_file::arrow_schema(&target.schema)?;
        let fields = stored.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let ordering = expected.names.fields.iter().position(|f| Some(f.id) == target.ordering);
        let row_bytes = schema.fields().iter().map(|f| value::slot_bytes(f.data_type())).sum();
        let (levels, key_scope) = (Vec::new(), target.key_scope.clone());
        let checks = target.checks.clone();
        let mut binder =
            Self { expected, rules, mode, ordering, key_scope, checks, schema, row_bytes, levels };
        for (name, text) in &input.levels {
            if !target.is_transform_level(name) {
                binder.add_level(name, text.as_deref())?;
            }
        }
        Ok(binder)
    }

    fn add_level(&mut self, name: &str, text: Option<&str>) -> Result<()> {
        let Some(index) = self.expected.names.find(name) else {
            return self.unknown(name, text.is_some(), "the path");
        };
        // Our own levels are in UTC, and other writers' in a zone of their choosing.
        let is_instant =
            matches!(self.schema.field(index).data_type(), DataType::Timestamp(_, Some(_)));
        let is_local = |text: &&str| {
            calendar::parse(text).is_ok_and(|at| at.time.is_none_or(|time| time.offset.is_none()))
        };
        if let Some(text) =
            text.filter(|text| is_instant && self.rules.zone != Tz::UTC && is_local(text))
        {
            let (text, zone) = (shown(text), self.rules.zone);
            bail!(
                Invalid,
                "the path, column {name}: {text} may be in UTC or in {zone}; add its offset, or \
                 drop files that hold the column, such as those of current.flat"
            );
        }
        let value = self.convert(&RawValues::of_level(text), index, &SizeAllowance::for_rows(1));
        self.levels.push((index, value.map_err(|refusal| refusal.at("the path", name))?));
        Ok(())
    }

    /// With auto-add, a column is left out until it has a value to show its type.
    fn unknown(&self, name: &str, has_value: bool, place: &str) -> Result<()> {
        if self.expected.settings.auto_add && (!has_value || self.mode == DropMode::Delete) {
            return Ok(());
        }
        bail!(
            Invalid,
            "{place}: the table has no column {}; it has {}. Rename or remove it, add it with \
             tarnfs alter, or set the table property tarnfs.schema.auto-add=true",
            shown(name),
            self.expected.names.listed()
        )
    }

    fn convert(
        &self,
        values: &RawValues,
        index: usize,
        allowance: &SizeAllowance,
    ) -> Result<ArrayRef, Refusal> {
        let (field, arrow) =
            (&self.expected.names.fields[index], self.schema.field(index).data_type());
        let wanted =
            TargetType { table: &field.field_type, arrow, is_guessed: guess::is_guessed(field) };
        let rewritten = match values {
            RawValues::Text(cells) if self.expected.settings.dialect.dump().is_some() => {
                database_text::rewritten(cells, wanted.table)?.map(RawValues::Text)
            }
            _ => None,
        };
        value::convert(rewritten.as_ref().unwrap_or(values), wanted, &self.rules, allowance)
    }

    /// What keeps one column of a block out of the table, if anything does.
    pub fn difference(
        &self,
        block: &RawBlock,
        RawColumn { name, values }: &RawColumn,
    ) -> Option<Difference> {
        let Some(index) = self.expected.names.find(name) else {
            let unknown = self.unknown(name, values.first_value().is_some(), "").err();
            return unknown.map(|_| Difference::Unknown { column: name.clone(), declared: None });
        };
        let is_read = self.mode != DropMode::Delete || self.identifies(index);
        let refusal =
            is_read.then(|| self.convert(values, index, &SizeAllowance::for_rows(1)))?.err()?;
        Some(Difference::BadValue(refusal.in_file(&block.lines, name).to_string()))
    }

    /// A row that has no place in its source's log, as in a dump, gets the place before all others.
    /// A delete that has none stays without, and so always applies.
    fn fill_positions(&self, rows: &mut InputRows) -> Result<()> {
        let has_positions = self.expected.has_positions && self.mode != DropMode::Update;
        let Some(index) = self.ordering.filter(|_| has_positions) else { return Ok(()) };
        let mut columns = rows.batch.columns().to_vec();
        let Some(given) = columns[index].as_string_opt::<i32>().filter(|it| it.null_count() > 0)
        else {
            return Ok(());
        };
        let is_delete = |row| rows.deletes.as_ref().is_some_and(|deletes| deletes.value(row));
        let filled =
            given.iter().enumerate().map(|(row, at)| at.or((!is_delete(row)).then_some("")));
        columns[index] = Arc::new(filled.collect::<StringArray>());
        (rows.batch, rows.present[index]) =
            (RecordBatch::try_new(self.schema.clone(), columns)?, Presence::All);
        Ok(())
    }

    /// Whether a delete has any use for the column.
    fn identifies(&self, index: usize) -> bool {
        self.expected.key.contains(&index) || self.ordering == Some(index)
    }

    /// The block as rows of the table, unless it has none.
    pub fn bind(&self, block: &RawBlock) -> Result<Option<InputRows>, BindFault> {
        if block.rows == 0 {
            // A file with no rows empties the table, so it must at least be a file of this table.
            if self.mode == DropMode::Replace {
                self.columns(block)?;
            }
            return Ok(None);
        }
        let mut columns = self.columns(block)?;
        for (index, value) in &self.levels {
            let level = self.level(block, *index, value, &columns[*index]);
            columns[*index] = Some((level.map_err(BindFault::of_row)?, Presence::All));
        }
        let columns = columns.into_iter().zip(self.schema.fields()).map(|(column, field)| {
            column
                .unwrap_or_else(|| (new_null_array(field.data_type(), block.rows), Presence::None))
        });
        let (arrays, present) = columns.unzip();
        let batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        let RowActions { deletes, kept, wins_ties } =
            self.actions(block).map_err(BindFault::of_row)?;
        if self.mode == DropMode::Replace && kept.is_some() {
            let why = "a file of changes is not the whole table, so it cannot replace it";
            return Err(err!(Invalid, "{}: {why}", block.lines.name(0)).into());
        }
        let change_ids = changes::change_ids(block);
        let mut rows = InputRows {
            batch,
            present,
            deletes,
            wins_ties,
            change_ids,
            lines: block.lines.clone(),
        };
        self.fill_positions(&mut rows)?;
        if let Some(kept) = kept.filter(|kept| kept.count_set_bits() < block.rows) {
            rows = filter(&rows, &kept)?;
        }
        rows.deletes = rows.deletes.filter(|deletes| deletes.count_set_bits() > 0);
        self.check(&rows, block.written.is_some() || block.array_bytes()? > 0)?;
        self.check_values(&rows).map_err(BindFault::of_row)?;
        Ok((rows.batch.num_rows() > 0).then_some(rows))
    }

    fn columns(&self, block: &RawBlock) -> Result<Vec<Option<(ArrayRef, Presence)>>, BindFault> {
        let allowance = SizeAllowance::for_rows(block.rows);
        SizeAllowance::for_rows(block.rows)
            .take(block.array_bytes()?)
            .context(block.lines.name(0))?;
        allowance.take(block.rows * self.row_bytes).context(block.lines.name(0))?;
        let mut columns = vec![None; self.schema.fields().len()];
        for RawColumn { name, values } in &block.columns {
            let Some(index) = self.expected.names.find(name) else {
                if !names::is_index(name) && !names::is_marker(name) {
                    let first = values.first_value();
                    self.unknown(name, first.is_some(), &block.lines.name(first.unwrap_or(0)))?;
                }
                continue;
            };
            if columns[index].is_some() {
                return Err(err!(Invalid, "column {} is given twice; keep one", shown(name)).into());
            }
            if self.mode != DropMode::Delete || self.identifies(index) {
                let array = self
                    .convert(values, index, &allowance)
                    .map_err(|refusal| BindFault::of_row(refusal.in_file(&block.lines, name)))?;
                columns[index] = Some((array, values.presence()));
            }
        }
        Ok(columns)
    }

    /// A column that is in the file as well as in its path must say the same in both.
    fn level(
        &self,
        block: &RawBlock,
        index: usize,
        value: &ArrayRef,
        in_file: &Option<(ArrayRef, Presence)>,
    ) -> Result<ArrayRef> {
        let constant = arrow::compute::take(value, &UInt32Array::from_value(0, block.rows), None)?;
        if let Some((array, present)) = in_file
            && let Some(row) =
                distinct(array, &constant)?.values().set_indices().find(|row| present.has(*row))
        {
            let value = arrow::util::display::array_value_to_string(array, row)?;
            let why =
                format_args!("{} is not what the path says; move or correct it", shown(&value));
            return Err(
                Refusal::new(row, why).in_file(&block.lines, self.schema.field(index).name())
            );
        }
        Ok(constant)
    }

    /// In a table with a column of a marker's name, the column is data. Hudi's flag is the
    /// exception: tables keep it, and it still marks deletes.
    fn actions(&self, block: &RawBlock) -> Result<RowActions> {
        if self.mode == DropMode::Delete {
            return Ok(RowActions {
                deletes: Some(BooleanBuffer::new_set(block.rows)),
                ..RowActions::default()
            });
        }
        let mut actions = RowActions::default();
        for RawColumn { name, values } in &block.columns {
            let is_data = self.expected.names.find(name).is_some();
            let deletes = match names::fold(name).as_str() {
                names::OPERATION if !is_data => {
                    changes::operations(values, &self.rules).map(|found| {
                        (actions.kept, actions.wins_ties) = (found.kept, found.wins_ties);
                        found.deletes.unwrap_or_else(|| BooleanBuffer::new_unset(block.rows))
                    })
                }
                names::DELETED if !is_data || !self.expected.key.is_empty() => {
                    changes::flagged(values, &self.rules)
                }
                _ => continue,
            };
            let deletes = deletes.map_err(|refusal| refusal.in_file(&block.lines, name))?;
            actions.deletes =
                Some(actions.deletes.map_or(deletes.clone(), |known| &known | &deletes));
        }
        Ok(actions)
    }

    /// Where rows `share_columns`, as all but JSON's do, one that is missing is the file's fault.
    fn check(&self, rows: &InputRows, share_columns: bool) -> Result<(), BindFault> {
        let is_delete = |row| rows.deletes.as_ref().is_some_and(|deletes| deletes.value(row));
        if let Some(row) = rows.deletes.iter().flat_map(BooleanBuffer::set_indices).next()
            && self.expected.key.is_empty()
        {
            let line = rows.lines.name(row);
            return Err(
                err!(Invalid, "{line}: the table has no key, so nothing can be deleted").into()
            );
        }
        for (index, field) in self.expected.names.fields.iter().enumerate() {
            let (array, present) = (rows.batch.column(index), &rows.present[index]);
            let (is_key, is_ordering) =
                (self.expected.key.contains(&index), self.ordering == Some(index));
            if array.null_count() == 0 || !(is_key || is_ordering || field.required) {
                continue;
            }
            let must_be_present = is_ordering && self.mode != DropMode::Update;
            let is_scope = self.key_scope.contains(&field.id);
            let needed = |row: usize| match is_key {
                true => !is_scope || field.required || !present.has(row),
                false => !is_delete(row) && (must_be_present || present.has(row)),
            };
            if let Some(row) = (0..array.len()).find(|row| array.is_null(*row) && needed(*row)) {
                let state = if present.has(row) { "null" } else { "missing" };
                let role = match (is_key, is_ordering) {
                    _ if is_scope => "this table's key is unique only within a partition, and that",
                    (true, _) => "the key",
                    (_, true) => "the ordering value",
                    _ => "a required value",
                };
                let (line, name) = (rows.lines.name(row), &field.name);
                let error =
                    err!(Invalid, "{line}, column {name}: {role} is {state}; give every row one");
                let is_of_file = share_columns && !present.has(row);
                return Err(if is_of_file {
                    BindFault::File(error)
                } else {
                    BindFault::Row(error)
                });
            }
        }
        Ok(())
    }

    /// Applies the table's own rules to the rows that have every column that a rule reads. A refusal
    /// names the first row, which is the right one once its block has been halved to one.
    fn check_values(&self, rows: &InputRows) -> Result<()> {
        let line = rows.lines.name(0);
        for (index, field) in self.expected.names.fields.iter().enumerate() {
            // NaN equals no key, and sorts above every number, so that no later row could replace it.
            if self.identifies(index) && has_nan(rows.batch.column(index)) {
                match self.expected.key.contains(&index) {
                    true => bail!(Invalid, "{line}: the key column {} is NaN", field.name),
                    false => {
                        bail!(Invalid, "{line}, column {}: the ordering value is NaN", field.name)
                    }
                }
            }
        }
        for RowCheck { columns, check } in &self.checks {
            let places = columns.iter().map(|name| rows.batch.schema_ref().index_of(name));
            let places = places.collect::<Result<Vec<_>, _>>()?;
            let batch = rows.batch.project(&places)?;
            if check(&batch).is_err() {
                let is_whole = |row| {
                    !rows.deletes.as_ref().is_some_and(|deletes| deletes.value(row))
                        && places.iter().all(|place| rows.present[*place].has(row))
                };
                let whole =
                    BooleanArray::from_iter((0..batch.num_rows()).map(|row| Some(is_whole(row))));
                check(&arrow::compute::filter_record_batch(&batch, &whole)?).context(&line)?;
            }
        }
        Ok(())
    }
}

pub fn has_nan(column: &ArrayRef) -> bool {
    let floats = column.as_primitive_opt::<Float32Type>().into_iter().flatten().flatten();
    let doubles = column.as_primitive_opt::<Float64Type>().into_iter().flatten().flatten();
    floats.map(f64::from).chain(doubles).any(f64::is_nan)
}

fn filter(rows: &InputRows, kept: &BooleanBuffer) -> Result<InputRows> {
    let bits = |bits: &BooleanBuffer| kept.set_indices().map(|row| bits.value(row)).collect();
    let present = rows.present.iter().map(|present| match present {
        Presence::Some(some) => Presence::Some(bits(some)),
        other => other.clone(),
    });
    Ok(InputRows {
        batch: arrow::compute::filter_record_batch(
            &rows.batch,
            &BooleanArray::new(kept.clone(), None),
        )?,
        present: present.collect(),
        deletes: rows.deletes.as_ref().map(bits),
        wins_ties: rows.wins_ties.as_ref().map(bits),
        change_ids: rows.change_ids.as_ref().map(|ids| {
            ids.iter().zip(kept).filter_map(|(id, is_kept)| is_kept.then_some(id)).collect()
        }),
        lines: rows.lines.select(kept.set_indices()),
    })
}
