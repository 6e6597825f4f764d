//! Seeded sequences of drops, compactions, rollbacks and restarts, against a map of rows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use iceberg::spec::{
    FormatVersion, NullOrder, SortDirection, SortField, SortOrder, Transform, UnboundPartitionSpec,
};
use serde_json::{Value, json};

use tarnfs_base::error::ErrorKind;
use tarnfs_input::DropMode;
use tarnfs_table::{Change, CompactionPace, Counts, RewriteInput, TableFile, Writable};

use super::{WriteFixture, creation, schema};
use crate::rewrite::rewrite;
use crate::{commit, duplicate_keys};

type ModelKey = (i64, String);

#[derive(Clone, Default)]
struct UpsertModel {
    is_ordered: bool,
    is_partitioned: bool,
    /// Each with a number that it keeps for as long as it is only updated.
    rows: BTreeMap<ModelKey, (Value, u64)>,
    /// The least ordering value that brings each deleted key back. A streamed delete beats a tie.
    deleted: HashMap<ModelKey, i64>,
}

fn key_of(row: &Value) -> ModelKey {
    (row["a"].as_i64().unwrap(), row["b"].as_str().unwrap().to_owned())
}

impl UpsertModel {
    /// `None` if the drop must be refused, which leaves the model half changed.
    fn apply(&mut self, mode: DropMode, rows: &[Value], random: &mut Rng) -> Option<Counts> {
        let (mut counts, mut seen) = (Counts::default(), HashSet::new());
        for row in rows {
            let key = key_of(row);
            let afresh = mode == DropMode::Overwrite && seen.insert(key.clone());
            let time = row["ts"].as_i64().filter(|_| self.is_ordered);
            let live = self.rows.get(&key).map(|(stored, _)| stored["ts"].as_i64());
            let loses_to = |other: Option<i64>| !afresh && time.is_some() && time < other;
            if mode == DropMode::Delete || row["_op"] == "delete" {
                if loses_to(live.flatten()) {
                    counts.stale += 1;
                    continue;
                }
                *(if self.rows.remove(&key).is_some() {
                    &mut counts.deleted
                } else {
                    &mut counts.unmatched
                }) += 1;
                if let Some(time) = time.map(|time| time + i64::from(mode == DropMode::Upsert)) {
                    self.deleted
                        .entry(key)
                        .and_modify(|known| *known = time.max(*known))
                        .or_insert(time);
                }
            } else if mode == DropMode::Update && live.is_none() {
                counts.unmatched += 1;
            } else if mode != DropMode::Update
                && loses_to(live.unwrap_or(self.deleted.get(&key).copied()))
            {
                counts.stale += 1;
            } else {
                *(if live.is_some() { &mut counts.updated } else { &mut counts.inserted }) += 1;
                if live.is_none() || afresh {
                    row.get("y")?;
                    self.rows.insert(
                        key.clone(),
                        (json!({"ts": null, "p": null, "x": null}), random.u64(..)),
                    );
                }
                let stored = self.rows.get_mut(&key)?.0.as_object_mut()?;
                stored
                    .extend(row.as_object()?.clone().into_iter().filter(|(name, _)| name != "_op"));
            }
        }
        if mode == DropMode::Overwrite {
            let before = self.rows.len();
            let is_replaced = |stored: &Value| {
                !self.is_partitioned || rows.iter().any(|row| row["p"] == stored["p"])
            };
            self.rows.retain(|key, (stored, _)| seen.contains(key) || !is_replaced(stored));
            counts.deleted += (before - self.rows.len()) as u64;
        }
        Some(counts)
    }
}

fn random_drop(random: &mut Rng) -> (DropMode, Vec<Value>) {
    let mode = match random.u8(..12) {
        0 => DropMode::Overwrite,
        1 | 2 => DropMode::Update,
        3 => DropMode::Delete,
        _ => DropMode::Upsert,
    };
    let (keys, is_partial, may_lack_required) =
        (random.i64(1..25), random.bool(), random.u8(..4) == 0);
    let mut rows = Vec::new();
    for _ in 0..random.usize(1..60) {
        let mut row = json!({"a": random.i64(-2..keys), "b": (["", "k"][random.usize(..2)])});
        let is_delete = mode == DropMode::Delete || mode == DropMode::Upsert && random.u8(..6) == 0;
        if mode == DropMode::Upsert {
            row["_op"] = json!(if is_delete { "delete" } else { "update" });
        }
        if !(is_delete || mode == DropMode::Update) || random.bool() {
            row["ts"] = json!(random.i64(0..12));
        }
        let values = [
            (
                "p",
                json!((random.u8(..5) > 0).then(|| random.i64(0..3))),
                mode != DropMode::Overwrite,
            ),
            ("x", json!(random.bool().then(|| random.u16(..).to_string())), true),
            ("y", json!(random.i64(..)), may_lack_required || mode == DropMode::Update),
        ];
        for (name, value, may_lack) in values {
            if !(is_delete || is_partial && may_lack && random.u8(..3) == 0) {
                row[name] = value;
            }
        }
        rows.push(row);
    }
    // A drop in order of key streams. One that is so only at first is read again and sorted.
    let in_order = [0, rows.len(), rows.len() * 3 / 4][random.usize(..3)];
    rows[..in_order].sort_by_key(key_of);
    (mode, rows)
}

fn random_table(random: &mut Rng) -> (WriteFixture, UpsertModel) {
    let model = UpsertModel {
        is_ordered: random.u8(..4) > 0,
        is_partitioned: random.bool(),
        ..UpsertModel::default()
    };
    let mut properties =
        vec![("write.target-file-size-bytes", ["600", "1000000"][random.usize(..2)])];
    properties.extend(model.is_ordered.then_some(("tarnfs.ordering", "ts")));
    properties.push(("tarnfs.write-mode", ["merge-on-read", "copy-on-write"][random.usize(..2)]));
    let mut table = creation(schema(), &properties);
    table.format_version = if random.bool() { FormatVersion::V3 } else { FormatVersion::V2 };
    let by_p = UnboundPartitionSpec::builder().add_partition_field(4, "p", Transform::Identity);
    table.partition_spec = model.is_partitioned.then(|| by_p.unwrap().build());
    let (direction, null_order) = (SortDirection::Descending, NullOrder::Last);
    let by_x = SortField { source_id: 5, transform: Transform::Identity, direction, null_order };
    table.sort_order = (random.u8(..3) == 0).then(|| SortOrder { order_id: 1, fields: vec![by_x] });
    (WriteFixture::new(table), model)
}

fn drop_some(fixture: &WriteFixture, model: &mut UpsertModel, random: &mut Rng) {
    let drops: Vec<_> = (0..[1, 1, 3][random.usize(..3)]).map(|_| random_drop(random)).collect();
    let requests =
        drops.iter().map(|(mode, rows)| fixture.request(*mode, rows.chunks(random.usize(4..30))));
    let outcomes = commit(&*fixture.head, &requests.collect::<Vec<_>>());
    for ((mode, rows), outcome) in drops.iter().zip(outcomes) {
        let mut after = model.clone();
        if let Some(counts) = after.apply(*mode, rows, random) {
            assert_eq!(outcome.unwrap().counts, counts, "{mode:?} {rows:?}");
            *model = after;
        } else {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        }
    }
}

fn compact(fixture: &WriteFixture, random: &mut Rng) {
    let compaction = (&*fixture.head as &dyn Writable).commit(|base| {
        let groups = base.live_files()?.into_iter().filter(|_| random.u8(..4) > 0);
        let input = |group: Arc<dyn TableFile>| RewriteInput {
            left_out: group.slice().dead_rows(base.env()).unwrap(),
            file: group,
        };
        let inputs: Vec<_> = groups.map(input).collect();
        let rewritten = rewrite(base, &base.rules()?.schema, &inputs, &CompactionPace::FULL)?;
        Ok(Some(Change {
            added: rewritten.files,
            removed: inputs.iter().map(|input| input.file.location().clone()).collect(),
            compacts: Some(base.sequence_number()),
            uncommitted: vec![rewritten.uncommitted],
            ..Change::default()
        }))
    });
    compaction.unwrap();
}

fn roll_back(fixture: &WriteFixture, snapshot: i64) {
    fixture.head.commit(|table| Ok((table.stage_rollback(snapshot)?, ()))).unwrap();
}

/// Also checks that a row keeps its id through updates and compaction, and shares it with no other.
fn check(fixture: &WriteFixture, model: &UpsertModel, row_ids: &mut HashMap<u64, Value>) {
    let mut rows = fixture.rows();
    let mut ids = Vec::new();
    for row in &mut rows {
        let row = row.as_object_mut().unwrap();
        row.remove("_last_updated_sequence_number");
        ids.extend(row.remove("_row_id"));
    }
    assert_eq!(rows, model.rows.values().map(|(row, _)| row.clone()).collect::<Vec<_>>());
    for (id, (_, number)) in ids.into_iter().zip(model.rows.values()) {
        assert!(id.is_i64());
        assert_eq!(*row_ids.entry(*number).or_insert(id.clone()), id);
    }
    assert_eq!(row_ids.values().collect::<HashSet<_>>().len(), row_ids.len());
}

#[test]
fn commits_have_the_effect_of_their_rows_applied_one_after_another() {
    let seeds = std::env::var("TARNFS_UPSERT_SEEDS").map_or(16, |seeds| seeds.parse().unwrap());
    let mut spills = 0.0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let random = &mut Rng::with_seed(seed);
        let (mut fixture, mut model) = random_table(random);
        let (mut history, mut row_ids) = (Vec::<(i64, UpsertModel)>::new(), HashMap::new());
        for step in 0..14 {
            match random.u8(..10) {
                // With so little memory every file of a drop spills, and windows hold a few rows.
                choice if choice == 0 || step == 0 => {
                    spills += fixture.head.table().env().metrics.get("write_spills_total");
                    fixture.reopen(
                        [8 << 10, 64 << 10, 1 << 30][random.usize(..3)],
                        random.usize(1..3),
                    );
                }
                1 if !history.is_empty() => compact(&fixture, random),
                2 if !history.is_empty() => {
                    let snapshot;
                    (snapshot, model) = random.choice(&history).unwrap().clone();
                    roll_back(&fixture, snapshot);
                }
                _ => drop_some(&fixture, &mut model, random),
            }
            check(&fixture, &model, &mut row_ids);
            let current = fixture.head.table().metadata().current_snapshot_id();
            history.extend(current.map(|snapshot| (snapshot, model.clone())));
        }
        assert_eq!(duplicate_keys(&*fixture.head.table()).unwrap().count, 0);
    }
    assert!(spills > 0.0);
}
