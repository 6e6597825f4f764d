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
    rows: BTreeMap<i64, Row>,
    /// The ordering value of each key's last delete.
    deleted: BTreeMap<i64, i64>,
}

impl Model {
    pub fn apply(&mut self, edits: &[Edit]) {
        for edit in edits {
            let (Edit::Upsert(Row { id, ts, .. }) | Edit::Delete { id, ts }) = *edit;
            let stored = self.rows.get(&id).map(|row| row.ts).or(self.deleted.get(&id).copied());
            match *edit {
                _ if Some(ts) < stored => {}
                Edit::Upsert(row) => _ = self.rows.insert(id, row),
                Edit::Delete { .. } => {
                    self.rows.remove(&id);
                    self.deleted.insert(id, ts);
                }
            }
        }
    }

    pub fn drop_partition(&mut self, part: i64) {
        self.rows.retain(|_, row| row.part != part);
    }

    pub fn rows(&self) -> Vec<Row> {
        self.rows.values().copied().collect()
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
