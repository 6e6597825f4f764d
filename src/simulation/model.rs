//! What a table of `id`, `part`, `ts` and `value` should hold, keyed by `id` and ordered by `ts`.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::spec::{Datum, Transform};
use iceberg::transform::create_transform_function;
use serde_json::json;

use tarnfs_input::DropMode;

/// Stands for null in a row. No drop has it as a value.
pub const NULL: i64 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelRow {
    pub id: i64,
    pub part: i64,
    pub ts: i64,
    pub value: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    /// A column that is [`NULL`] here is absent from the dropped row.
    Upsert(ModelRow),
    Delete {
        id: i64,
        ts: i64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableModel {
    rows: BTreeMap<i64, ModelRow>,
    /// The largest ordering value among each key's deletes, and whether a change stream had it,
    /// so that it beats a tie.
    deleted: BTreeMap<i64, (i64, bool)>,
    /// Whether the table is partitioned by `bucket(2,id)` as well as by `part`.
    pub is_bucketed: bool,
}

impl TableModel {
    pub fn apply(&mut self, mode: DropMode, edits: &[Edit]) {
        let (mut seen, mut replaced) = (BTreeSet::new(), Vec::new());
        for edit in edits {
            let (Edit::Upsert(ModelRow { id, ts, .. }) | Edit::Delete { id, ts }) = *edit;
            // The first row for a key then loses to nothing, and an overwrite's takes nothing either.
            let is_afresh = mode.removes_others() && seen.insert(id);
            let live =
                self.rows.get(&id).copied().filter(|_| !is_afresh || mode == DropMode::Replace);
            let to_beat = live.map(|row| (row.ts, false)).or(self.deleted.get(&id).copied());
            let mark = (ts, mode == DropMode::Upsert && matches!(edit, Edit::Delete { .. }));
            let is_stale = !is_afresh && Some(mark) < to_beat;
            match *edit {
                Edit::Upsert(row) => {
                    replaced.push(self.partition(&row));
                    if if mode == DropMode::Update { live.is_some() } else { !is_stale } {
                        self.rows.insert(id, live.map_or(row, |live| row.laid_over(live)));
                    }
                }
                Edit::Delete { .. } if is_stale => {}
                Edit::Delete { .. } => {
                    self.rows.remove(&id);
                    self.deleted
                        .entry(id)
                        .and_modify(|known| *known = mark.max(*known))
                        .or_insert(mark);
                }
            }
        }
        self.rows.retain(|id, _| mode != DropMode::Replace || seen.contains(id));
        if mode == DropMode::Overwrite {
            let stays =
                |row: &ModelRow| seen.contains(&row.id) || !replaced.contains(&self.partition(row));
            self.rows = self.rows().into_iter().filter(stays).map(|row| (row.id, row)).collect();
        }
    }

    fn partition(&self, row: &ModelRow) -> (i64, Option<Datum>) {
        let bucket = create_transform_function(&Transform::Bucket(2)).unwrap();
        let bucket = bucket.transform_literal(&Datum::long(row.id)).unwrap();
        (row.part, bucket.filter(|_| self.is_bucketed))
    }

    pub fn drop_partition(&mut self, part: i64) {
        self.rows.retain(|_, row| row.part != part);
    }

    pub fn rows(&self) -> Vec<ModelRow> {
        self.rows.values().copied().collect()
    }
}

impl ModelRow {
    fn laid_over(self, stored: Self) -> Self {
        let or = |dropped, stored| if dropped == NULL { stored } else { dropped };
        let (part, ts) = (or(self.part, stored.part), or(self.ts, stored.ts));
        Self { part, ts, value: or(self.value, stored.value), ..self }
    }
}

/// The edits as JSON Lines. In an upsert they are a change stream.
pub fn json_lines(mode: DropMode, edits: &[Edit]) -> String {
    let line = |edit: &Edit| {
        let (operation, mut line) = match edit {
            Edit::Upsert(ModelRow { id, part, ts, value }) => {
                ("u", json!({"id": id, "part": part, "ts": ts, "value": value}))
            }
            Edit::Delete { id, ts } => ("d", json!({"id": id, "ts": ts})),
        };
        line.as_object_mut().unwrap().retain(|_, value| *value != NULL);
        if mode == DropMode::Upsert {
            line["_op"] = operation.into();
        }
        format!("{line}\n")
    };
    edits.iter().map(line).collect()
}
