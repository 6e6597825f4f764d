//! What is kept in memory of one manifest entry.

use iceberg::spec::{DataContentType, DataFileFormat, Datum, Struct};

use tarnfs_base::store::Location;

use super::paths::RecordedPath;

/// A live data or delete file. Of its statistics only the key's bounds are kept.
#[derive(Debug)]
pub struct FileEntry {
    /// As the manifest spells it, which is how delete files must spell it too.
    pub path: String,
    pub location: Location,
    pub table_id: u128,
    pub content: DataContentType,
    pub format: DataFileFormat,
    pub spec_id: i32,
    /// In the newest type of each source column.
    pub partition: Struct,
    /// The data sequence number, which decides the deletes that apply.
    pub sequence_number: i64,
    /// The sequence number of the commit that added the file.
    pub file_sequence_number: i64,
    pub rows: u64,
    pub size: u64,
    /// Version 3: the row id of the first row that does not store its own.
    pub first_row_id: Option<i64>,
    pub sort_order_id: Option<i32>,
    pub(crate) key_bounds: Vec<(i32, Datum, Datum)>,
    pub(crate) reach: Option<Box<DeleteScope>>,
}

/// Which rows a delete file can name.
#[derive(Debug)]
pub(crate) struct DeleteScope {
    /// The one data file that it names, where that is known.
    pub data_file: Option<String>,
    /// Bounds of the paths that it names, perhaps truncated.
    pub path_bounds: Option<(String, String)>,
    pub equality_ids: Vec<i32>,
    /// The offset and length of a deletion vector in its Puffin file.
    pub blob: Option<(u64, u64)>,
    /// A hash of its location and offset.
    pub digest: u128,
}

impl FileEntry {
    /// The lower and upper bound of a key column. Those of text may be truncated.
    pub fn bounds(&self, field_id: i32) -> Option<(&Datum, &Datum)> {
        let found = self.key_bounds.iter().find(|(id, ..)| *id == field_id);
        found.map(|(_, lower, upper)| (lower, upper))
    }

    /// Tells entries apart: deletion vectors may share a file.
    pub fn identity(&self) -> (&str, Option<u64>) {
        (&self.path, self.blob().map(|(offset, _)| offset))
    }

    /// For a position delete file or deletion vector, the only data file that it names.
    pub fn data_file(&self) -> Option<&str> {
        self.reach.as_ref()?.data_file.as_deref()
    }

    pub(crate) fn blob(&self) -> Option<(u64, u64)> {
        self.reach.as_ref()?.blob
    }

    pub(crate) fn equality_ids(&self) -> &[i32] {
        self.reach.as_ref().map_or(&[], |reach| &reach.equality_ids)
    }

    /// Whether this delete file may kill rows of a data file in a partition that it covers.
    pub(crate) fn may_delete_from(&self, data: &Self) -> bool {
        let Some(reach) = &self.reach else { return false };
        if self.content == DataContentType::EqualityDeletes {
            let apart = |id: &i32| {
                let bounds = self.bounds(*id).zip(data.bounds(*id));
                bounds.is_some_and(|(ours, theirs)| ours.1 < theirs.0 || theirs.1 < ours.0)
            };
            return data.sequence_number < self.sequence_number
                && !reach.equality_ids.iter().any(apart);
        }
        let path = RecordedPath::new(&data.path);
        data.sequence_number <= self.sequence_number
            && match (&reach.data_file, &reach.path_bounds) {
                (Some(named), _) => path.is(RecordedPath::new(named)),
                (None, Some((lower, upper))) => path.may_lie_between(lower, upper),
                (None, None) => true,
            }
    }
}
