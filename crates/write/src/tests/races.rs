//! Commits that share a snapshot, lose a race, fail, or are tried again.

use std::sync::Arc;

use iceberg::TableUpdate;
use iceberg::spec::Schema;
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use serde_json::{Value, json};

use tarnfs_base::error::{Error, ErrorKind, Result, contain_panic};
use tarnfs_base::store::Location;
use tarnfs_catalog::{MetadataPointer, MetadataVersion};
use tarnfs_iceberg::{IcebergTable, TableHead};
use tarnfs_input::DropMode;
use tarnfs_table::{CompactionPace, RewriteInput, Table, Writable};

use super::{WriteFixture, creation, schema};
use crate::rewrite::rewrite;
use crate::{DropRequest, commit, stored_rows};

type Hook = Box<dyn FnMut() -> Result<()> + Send>;

/// A catalog's pointer that a test can interfere with.
struct Hooked {
    inner: Arc<dyn MetadataPointer>,
    /// The swap fails if this does.
    before_swap: Mutex<Hook>,
    after_swap: fn(),
    synced: Result<()>,
}

impl Hooked {
    fn new(inner: Arc<dyn MetadataPointer>) -> Self {
        Self {
            inner,
            before_swap: Mutex::new(Box::new(|| Ok(()))),
            after_swap: || (),
            synced: Ok(()),
        }
    }
}

impl MetadataPointer for Hooked {
    fn root(&self, version: &MetadataVersion) -> Result<Location> {
        self.inner.root(version)
    }

    fn load(&self, known: Option<&MetadataVersion>) -> Result<MetadataVersion> {
        self.inner.load(known)
    }

    fn swap(&self, base: &MetadataVersion, updates: Vec<TableUpdate>) -> Result<MetadataVersion> {
        (self.before_swap.lock())()?;
        self.inner.swap(base, updates).inspect(|_| (self.after_swap)())
    }

    fn sync(&self) -> Result<()> {
        self.synced.clone()
    }

    fn read_only(&self, version: &MetadataVersion) -> Option<String> {
        self.inner.read_only(version)
    }
}

fn hooked(
    fixture: &WriteFixture,
    hook: impl FnMut() -> Result<()> + Send + 'static,
) -> Arc<TableHead> {
    let (env, pointer) = fixture.pointer(1 << 30, 2);
    let pointer = Hooked { before_swap: Mutex::new(Box::new(hook)), ..Hooked::new(pointer) };
    TableHead::new(IcebergTable::open(env, Arc::new(pointer)).unwrap())
}

/// A writer whose first commit loses its race to another's drop.
fn beaten_by(fixture: &WriteFixture, request: DropRequest) -> Arc<TableHead> {
    let (rival, mut request) = (fixture.head.clone(), Some(request));
    hooked(fixture, move || {
        commit(&*rival, request.take().as_slice())
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop))
    })
}

fn ordered_table() -> WriteFixture {
    WriteFixture::new(creation(schema(), &[("tarnfs.ordering", "ts")]))
}

fn row(a: i64, ts: i64) -> Value {
    json!({"a": a, "b": "", "ts": ts, "y": 0})
}

fn delete(a: i64) -> Value {
    json!({"a": a, "b": "", "_op": "delete"})
}

fn keys_and_times(fixture: &WriteFixture) -> Vec<(i64, i64)> {
    fixture
        .rows()
        .iter()
        .map(|row| (row["a"].as_i64().unwrap(), row["ts"].as_i64().unwrap()))
        .collect()
}

#[test]
fn drops_share_a_snapshot_and_a_bad_one_fails_alone() {
    let fixture = ordered_table();
    fixture.upsert(&[row(1, 0)]).unwrap();
    let drops = [
        json!({"a": 1, "b": "", "ts": 1, "x": "first"}),
        json!({"a": 1, "b": "", "ts": "soon"}),
        json!({"a": 1, "b": "", "ts": 1, "p": 2}),
    ];
    let requests = drops.map(|row| fixture.request(DropMode::Upsert, [&[row][..]]));
    let outcomes = commit(&*fixture.head, &requests);
    assert_eq!(outcomes[1].as_ref().unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(outcomes[0].as_ref().unwrap().snapshot, outcomes[2].as_ref().unwrap().snapshot);
    assert_eq!(fixture.rows(), [json!({"a": 1, "b": "", "ts": 1, "p": 2, "x": "first", "y": 0})]);
    assert_eq!(fixture.head.table().current().unwrap().sources.len(), 2);
}

#[test]
fn a_refused_drop_adds_no_column() {
    let fixture = WriteFixture::new(creation(schema(), &[("tarnfs.schema.auto-add", "true")]));
    let drops = [
        json!({"a": "x", "b": "", "y": 0, "bad": "v"}),
        json!({"a": 1, "b": "", "y": 0, "good": "v"}),
    ];
    let outcomes =
        commit(&*fixture.head, &drops.map(|row| fixture.request(DropMode::Upsert, [&[row][..]])));
    assert!(outcomes[0].is_err() && outcomes[1].is_ok());
    assert_eq!(
        fixture.rows(),
        [json!({"a": 1, "b": "", "ts": null, "p": null, "x": null, "y": 0, "good": "v"})]
    );
}

#[test]
fn a_new_row_without_a_required_column_is_named_and_leaves_no_file() {
    let mut fixture = ordered_table();
    fixture.reopen(8 << 10, 1);
    let mut rows: Vec<_> = (0..40).map(|a| row(a, 0)).collect();
    rows.push(json!({"a": 99, "b": "", "ts": 0}));
    let error = commit(&*fixture.head, &[fixture.request(DropMode::Upsert, rows.chunks(6))])
        .remove(0)
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "rows.jsonl: line 5: the row is new, and lacks the required column y"
    );
    assert_eq!(fixture.unnamed_files(), 0);
}

#[test]
fn a_lost_race_reuses_its_files_only_if_the_winner_changed_none_of_its_keys() {
    // Ours updates key 1, is stale for key 2, deletes the absent key 7 and inserts key 8.
    let ours = [row(1, 6), row(2, 4), delete(7), row(8, 1)];
    for (theirs, reused, expected) in [
        (row(3, 9), true, vec![(1, 6), (2, 5), (3, 9), (4, 5), (8, 1)]),
        (row(1, 9), false, vec![(1, 9), (2, 5), (3, 5), (4, 5), (8, 1)]),
        (delete(2), false, vec![(1, 6), (2, 4), (3, 5), (4, 5), (8, 1)]),
        (row(7, 9), false, vec![(1, 6), (2, 5), (3, 5), (4, 5), (8, 1)]),
        (row(8, 0), false, vec![(1, 6), (2, 5), (3, 5), (4, 5), (8, 1)]),
    ] {
        let fixture = ordered_table();
        fixture.upsert(&[1, 2, 3, 4].map(|a| row(a, 5))).unwrap();
        let head = beaten_by(&fixture, fixture.request(DropMode::Upsert, [&[theirs][..]]));
        commit(&*head, &[fixture.request(DropMode::Upsert, [&ours[..]])]).remove(0).unwrap();
        assert_eq!(keys_and_times(&fixture), expected);
        let text = head.table().env().metrics.render();
        assert_eq!(text.contains("reused=\"true\""), reused, "{expected:?}");
        assert_eq!(fixture.unnamed_files(), 0);
    }
}

#[test]
fn files_are_removed_after_a_failure_but_not_when_the_outcome_is_unknown() {
    for (kind, left) in [(ErrorKind::Denied, 0), (ErrorKind::OutcomeUnknown, 2)] {
        let fixture = ordered_table();
        let head = hooked(&fixture, move || Err(Error::new(kind, "no")));
        let rows = [row(1, 0), json!({"a": 2, "b": "", "ts": 3, "_op": "delete"})];
        let outcome = commit(&*head, &[fixture.request(DropMode::Upsert, [&rows[..]])]).remove(0);
        assert_eq!((outcome.unwrap_err().kind(), fixture.unnamed_files()), (kind, left));
    }
}

#[test]
fn a_panic_after_the_swap_leaves_the_new_snapshot_whole() {
    let fixture = ordered_table();
    let (env, pointer) = fixture.pointer(1 << 30, 2);
    let hooked = Hooked { after_swap: || panic!("a bug"), ..Hooked::new(pointer) };
    let head = TableHead::new(IcebergTable::open(env, Arc::new(hooked)).unwrap());
    let request = fixture.request(DropMode::Upsert, [&[row(1, 0)][..]]);
    assert!(contain_panic(|| Ok(commit(&*head, &[request]))).is_err());
    assert_eq!(keys_and_times(&fixture), [(1, 0)]);
}

#[test]
fn copy_on_write_plans_again_if_the_winner_changed_a_file_that_it_replaces() {
    for (theirs, reused) in [(row(2, 9), false), (row(7, 9), true)] {
        let properties = [("tarnfs.write-mode", "copy-on-write")];
        let fixture = WriteFixture::new(creation(schema(), &properties));
        fixture.upsert(&[row(1, 0), row(2, 0)]).unwrap();
        let key = theirs["a"].as_i64().unwrap();
        let head = beaten_by(&fixture, fixture.request(DropMode::Upsert, [&[theirs][..]]));
        let ours: Vec<_> = [1, 10, 11, 12, 13].map(|a| row(a, 5)).into();
        commit(&*head, &[fixture.request(DropMode::Upsert, [&ours[..]])]).remove(0).unwrap();
        let rows = keys_and_times(&fixture);
        assert!(rows.contains(&(1, 5)) && rows.contains(&(key, 9)));
        assert_eq!(rows.len(), if reused { 7 } else { 6 });
        assert_eq!(head.table().env().metrics.render().contains("reused=\"true\""), reused);
        assert_eq!(fixture.unnamed_files(), 0);
    }
}

#[test]
fn a_drop_that_is_tried_again_is_applied_once() {
    let keyless = Schema::builder().with_fields(schema().as_struct().fields().to_vec());
    let fixture = WriteFixture::new(creation(keyless.build().unwrap(), &[]));
    let mut request = fixture.request(DropMode::Upsert, [&[row(1, 0), row(1, 0)][..]]);
    // It comes twice at once, while an earlier try of it wins the race.
    let head = beaten_by(&fixture, request.clone());
    let mut outcomes = commit(&*head, &[request.clone(), request.clone()]);
    request.retry = true;
    outcomes.extend(commit(&*head, &[request]));
    let snapshot = fixture.head.table().current().unwrap().id.clone();
    for outcome in outcomes.into_iter().map(Result::unwrap) {
        assert_eq!((outcome.snapshot.as_ref(), outcome.counts.inserted), (Some(&snapshot), 2));
    }
    assert_eq!((fixture.rows().len(), fixture.unnamed_files()), (2, 0));
}

#[test]
fn a_directory_is_applied_once_however_it_is_retried_until_a_file_of_it_changes() {
    let keyless = Schema::builder().with_fields(schema().as_struct().fields().to_vec());
    let fixture = WriteFixture::new(creation(keyless.build().unwrap(), &[]));
    let [a, b, edited] = [1, 2, 3].map(|id| fixture.request(DropMode::Upsert, [&[row(id, 0)][..]]));
    let rows_after = |files: &[&DropRequest]| {
        let sources = files.iter().flat_map(|file| file.sources.clone()).collect();
        let inputs = files.iter().flat_map(|file| file.inputs.clone()).collect();
        let request =
            DropRequest { sources, inputs, mode: DropMode::Upsert, retry: true, stated_rows: None };
        commit(&*fixture.head, &[request]).remove(0).unwrap();
        fixture.rows().len()
    };
    let tries: [&[&DropRequest]; 5] = [&[&a, &b], &[&a, &b], &[&a], &[&b], &[&a, &edited]];
    assert_eq!(tries.map(rows_after), [2, 2, 2, 2, 4]);
}

#[test]
fn a_retry_that_finds_its_commit_is_in_doubt_while_that_cannot_be_synced() {
    let fixture = ordered_table();
    let mut request = fixture.request(DropMode::Upsert, [&[row(1, 0)][..]]);
    commit(&*fixture.head, &[request.clone()]).remove(0).unwrap();
    request.retry = true;
    let (env, pointer) = fixture.pointer(1 << 30, 2);
    let unsynced = Err(Error::new(ErrorKind::Io, "not synced"));
    let pointer = Hooked { synced: unsynced, ..Hooked::new(pointer) };
    let head = TableHead::new(IcebergTable::open(env, Arc::new(pointer)).unwrap());
    let error = commit(&*head, &[request]).remove(0).unwrap_err();
    assert_eq!((error.kind(), head.table().snapshots().len()), (ErrorKind::OutcomeUnknown, 1));
}

#[test]
fn a_rewrite_tells_where_its_rows_landed() {
    let fixture = WriteFixture::new(creation(schema(), &[("write.target-file-size-bytes", "300")]));
    for remainder in 0..2 {
        fixture.upsert(&(0..60).map(|a| row(2 * a + remainder, 0)).collect::<Vec<_>>()).unwrap();
    }
    fixture.upsert(&[delete(0), delete(51)]).unwrap();
    let table = fixture.head.table();
    let inputs = table.files(None).unwrap().data.clone();
    let whole = inputs.iter().map(|file| RewriteInput {
        file: file.clone(),
        left_out: file.slice.dead_rows(table.env()).unwrap(),
    });
    let (base, schema) = (fixture.head.last_seen(), table.metadata().current_schema());
    let mut rewritten =
        rewrite(&base, schema, &whole.collect::<Vec<_>>(), &CompactionPace::FULL).unwrap();
    let second_rows = vec![RoaringTreemap::from_iter([1]); inputs.len()];
    let mut expected = Vec::new();
    for (file, rows) in inputs.iter().zip(&second_rows) {
        let rows = rows & stored_rows::live_positions(table.env(), &**file).unwrap();
        let batches =
            stored_rows::read(table.env(), &**file, table.metadata().current_schema(), rows)
                .unwrap();
        expected.extend(
            batches.map(|batch| super::json_row(&batch.unwrap(), 0)["a"].as_i64().unwrap()),
        );
    }
    expected.sort_unstable();
    // The new files hold the live keys in order.
    let mut keys = (1..120).filter(|key| *key != 51);
    let mut found = Vec::new();
    let landed = rewritten.landed(second_rows).unwrap();
    for (new, landed) in rewritten.files.iter().zip(landed) {
        let own = (0..new.rows).zip(keys.by_ref());
        found.extend(own.filter(|(position, _)| landed.contains(*position)).map(|(_, key)| key));
    }
    assert!(rewritten.files.len() > 1 && expected.len() > 2);
    assert_eq!(found, expected);
    drop(rewritten);
    assert_eq!(fixture.unnamed_files(), 0);
}
