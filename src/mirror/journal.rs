//! What a mirror keeps in the store: how far it has got, the drop under way, and its sync points.
//!
//! ```text
//! progress/REVISION.json   the newest counts; each is created only if it is absent
//! drops/ID.zst             a copy of each file of the drop under way
//! synced/NAME.json         every routed table's snapshot, as one whole drop left it
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use chrono::DateTime;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, if_found};
use tarnfs_base::store::Location;
use tarnfs_input::{Input, LogPosition, StreamReach};
use tarnfs_table::{DropSource, series};

/// Where a warehouse keeps its mirror's journal. No mount lists a name that begins with a dot.
pub const JOURNAL: &str = ".tarnfs-mirror";
/// The directory in a journal that has the copies of drops.
pub const COPIES: &str = "drops";
/// How long a sync point stays once a later one has been made.
const LIFETIME: Duration = Duration::from_hours(24);
/// Old sync points are looked for once in so many drops.
const SWEEP_DROPS: u64 = 256;
const BLOCK_BYTES: u64 = 8 << 20;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub revision: u64,
    /// The drop that has been checked, and that some of its tables may not have yet.
    pub unfinished: Option<UnfinishedDrop>,
    /// The name of the newest sync point.
    pub synced: Option<String>,
    /// The source's transaction of which the tables have only a part, if there is one.
    pub open_transaction: Option<OpenTransaction>,
    /// The SHA-256 of each file of the drop that made the sync point, and a hash of its routes.
    pub synced_files: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UnfinishedDrop {
    pub sources: Vec<DropSource>,
    /// Each file's own name, and that of its copy.
    files: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct OpenTransaction {
    /// The furthest place so far. No earlier transaction commits beyond it.
    at: Option<LogPosition>,
    /// Whether the stream has gone back since, so that the commits in it are earlier ones.
    is_ahead_of_stream: bool,
}

impl OpenTransaction {
    /// The transaction that is open after a drop, given the one that was open before it.
    pub fn after(before: Option<Self>, drop: StreamReach) -> Option<Self> {
        let is_ahead =
            |open: &Self| drop.highest.map_or(open.is_ahead_of_stream, |it| Some(it) < open.at);
        if let Some(open) = before.filter(is_ahead) {
            return Some(Self { is_ahead_of_stream: true, ..open });
        }
        let at = drop.highest.or(before.and_then(|open| open.at));
        drop.is_in_transaction
            .unwrap_or(before.is_some())
            .then_some(Self { at, is_ahead_of_stream: false })
    }
}

/// The name of each table's snapshot, by the table's path. A table with no rows yet has none.
pub type SyncPoint = BTreeMap<String, Option<String>>;

pub struct Journal {
    pub env: Arc<Env>,
    pub directory: Location,
}

impl Journal {
    pub fn progress(&self) -> Result<Progress> {
        series::newest(&self.env, &self.directory.join("progress"))
    }

    /// Makes `next` follow the progress that it was made from. It gives it, unless another came first.
    pub fn advance(&self, mut next: Progress) -> Result<Option<Progress>> {
        let directory = self.directory.join("progress");
        next.revision += 1;
        let now: Progress = series::append(&self.env, &directory, next.revision, &next)?;
        series::delete_where(&self.env, &directory, |_, revision| revision < now.revision);
        if next.revision.is_multiple_of(2 * SWEEP_DROPS) {
            // The next sweep tries again.
            self.sweep(&now).ok();
        }
        Ok((now == next).then_some(now))
    }

    /// Stores a drop's files, so that whoever comes next can finish it.
    pub fn keep(&self, sources: &[DropSource], inputs: &[Input]) -> Result<UnfinishedDrop> {
        let copy = |input: &Input| {
            let stored_as = format!("{}.zst", self.env.clock.uuid());
            let mut upload = self.env.store.create(&self.copy(&stored_as))?;
            zstd::stream::copy_encode(File::open(&input.path)?, &mut upload, -1)?;
            upload.finish().map(|_| (input.name.clone(), stored_as))
        };
        let files = inputs.iter().map(copy).collect::<Result<_>>().context(&self.directory)?;
        Ok(UnfinishedDrop { sources: sources.to_vec(), files })
    }

    /// The files of a drop that was kept, unless they have been deleted.
    pub fn fetch(&self, drop: &UnfinishedDrop) -> Result<Option<Vec<Input>>> {
        let fetch = |(name, stored_as): &(String, String)| {
            let (store, copy) = (&self.env.store, self.copy(stored_as));
            let (size, file) =
                (store.head(&copy)?.size, NamedTempFile::new_in(self.env.cache.scratch_dir())?);
            let mut decoder = zstd::stream::write::Decoder::new(file.as_file())?;
            for start in (0..size).step_by(BLOCK_BYTES as usize) {
                std::io::Write::write_all(
                    &mut decoder,
                    &store.get_range(&copy, start..size.min(start + BLOCK_BYTES))?,
                )?;
            }
            std::io::Write::flush(&mut decoder)?;
            std::mem::drop(decoder);
            let file = Arc::new(file.into_temp_path());
            Ok(Input {
                temporary: Some(file.clone()),
                ..Input::new(file.to_path_buf(), name.clone())
            })
        };
        if_found(drop.files.iter().map(fetch).collect())
    }

    /// What cannot be deleted now is left for a sweep.
    pub fn discard(&self, drop: &UnfinishedDrop) {
        drop.files
            .iter()
            .for_each(|(_, stored_as)| _ = self.env.store.delete(&self.copy(stored_as)));
    }

    /// Where the first file of a drop is kept.
    pub fn place_of(&self, drop: &UnfinishedDrop) -> Location {
        self.copy(drop.files.first().map_or("", |(_, stored_as)| stored_as))
    }

    fn copy(&self, stored_as: &str) -> Location {
        self.directory.join(COPIES).join(stored_as)
    }

    /// Stores a sync point, and gives its name.
    pub fn add_sync_point(&self, point: &SyncPoint) -> Result<String> {
        let time = DateTime::from_timestamp_millis(self.env.clock.now_ms()).unwrap_or_default();
        let name =
            format!("{}-{:08x}", time.format("%Y%m%dT%H%M%SZ"), self.env.clock.random() as u32);
        self.env
            .store
            .put_new(&self.sync_file(&name), serde_json::to_vec(point)?.into())
            .map(|()| name)
    }

    pub fn sync_point(&self, name: &str) -> Result<Option<SyncPoint>> {
        let file = self.sync_file(name);
        let bytes = if_found(self.env.store.get(&file))?;
        bytes.map(|bytes| serde_json::from_slice(&bytes).context(&file)).transpose()
    }

    fn sync_file(&self, name: &str) -> Location {
        self.directory.join("synced").join(&format!("{name}.json"))
    }

    fn sweep(&self, now: &Progress) -> Result<()> {
        let (store, oldest_ms) = (&self.env.store, self.env.clock.ago_ms(LIFETIME));
        let mut points = store.list(&self.directory.join("synced"))?.files;
        points.sort_by_key(|file| file.modified_ms);
        // A sync point was in use until the next was made.
        let spent =
            points.windows(2).filter(|pair| pair[1].modified_ms < oldest_ms).map(|pair| &pair[0]);
        let copies = store.list(&self.directory.join(COPIES))?.files;
        let orphans =
            copies.iter().filter(|file| file.modified_ms < oldest_ms && now.unfinished.is_none());
        let current = now.synced.as_ref().map(|name| self.sync_file(name));
        let files = spent.chain(orphans).filter(|file| Some(&file.location) != current.as_ref());
        self.env.parallel_io(files.collect(), |file| store.delete(&file.location)).map(drop)
    }
}
