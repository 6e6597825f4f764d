//! What a table of `id`, `part`, `ts` and `value` should hold, keyed by `id` and ordered by `ts`.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub part: i64,
    pub ts: i64,
    pub value: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Upsert(Row),
    Delete { id: i64, ts: i64 },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Model {
    /// Each key's ordering value, and its row unless it was deleted.
    keys: BTreeMap<i64, (i64, Option<Row>)>,
}

impl Model {
    pub fn apply(&mut self, edits: &[Edit]) {
        for edit in edits {
            let (id, ts, row) = match *edit {
                Edit::Upsert(row) => (row.id, row.ts, Some(row)),
                Edit::Delete { id, ts } => (id, ts, None),
            };
            if self.keys.get(&id).is_none_or(|(stored, _)| ts >= *stored) {
                self.keys.insert(id, (ts, row));
            }
        }
    }

    pub fn drop_partition(&mut self, part: i64) {
        self.keys.retain(|_, (_, row)| row.is_none_or(|row| row.part != part));
    }

    pub fn rows(&self) -> Vec<Row> {
        self.keys.values().filter_map(|(_, row)| *row).collect()
    }
}

/// The edits as a change stream.
pub fn csv(edits: &[Edit]) -> String {
    let line = |edit: &Edit| match edit {
        Edit::Upsert(Row { id, part, ts, value }) => format!("u,{id},{part},{ts},{value}\n"),
        Edit::Delete { id, ts } => format!("d,{id},,{ts},\n"),
    };
    format!("_op,id,part,ts,value\n{}", edits.iter().map(line).collect::<String>())
}
