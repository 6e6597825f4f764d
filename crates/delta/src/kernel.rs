//! delta_kernel on our store, kept from reading files that a log has no right to name.
//!
//! The kernel replays a log, and leaves all I/O to an engine. This one goes through [`Store`], so
//! that requests are counted and the simulation can fault them. It only reads.
//!
//! [`Store`]: tarnfs_base::store::Store

use std::io::Cursor;
use std::sync::Arc;

use bytes::Bytes;
use delta_kernel::engine::arrow_conversion::TryFromArrow;
use delta_kernel::engine::arrow_expression::ArrowEvaluationHandler;
use delta_kernel::engine::arrow_utils;
use delta_kernel::schema::{SchemaRef, StructType};
use delta_kernel::{
    DeltaResult, DeltaResultIterator, DeltaResultIteratorStatic, Engine, EngineData,
    EvaluationHandler, FileDataReadResultIterator, FileMeta, FileSize, FileSlice,
    FilteredEngineData, JsonHandler, ParquetFooter, ParquetHandler, PredicateRef, SnapshotRef,
    StorageHandler,
};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use url::Url;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Error, ErrorKind, Result, bail, contain_panic, err};
use tarnfs_base::store::{self, Location, ObjectInfo};

use crate::read::history;

/// Commits that are fetched at once.
const READ_AHEAD: usize = 16;

/// A directory's URL, which ends in a slash so that paths can be joined to it.
pub fn directory_url(directory: &Location) -> Result<Url> {
    let mut url = directory.url()?;
    if !url.path().ends_with('/') {
        url.set_path(&format!("{}/", url.path()));
    }
    Ok(url)
}

/// Where a path in the log, which is a percent-encoded URI, points.
pub fn resolve(root: &Location, uri: &str) -> Result<Location> {
    let path = percent_encoding::percent_decode_str(uri).decode_utf8();
    let path = path.map_err(|_| err!(Corrupt, "the log names {uri}, which is not UTF-8"))?;
    let scheme = uri.split_once(":/").map(|(scheme, _)| scheme);
    if scheme.is_some_and(|scheme| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
        Location::parse(&path)
    } else if uri.starts_with('/') {
        Ok(root.root().join(&path))
    } else {
        Ok(root.join(&path))
    }
}

#[derive(Clone)]
pub struct LogEngine {
    env: Arc<Env>,
    root: Location,
}

impl LogEngine {
    pub fn new(env: &Arc<Env>, root: &Location) -> Self {
        Self { env: env.clone(), root: root.clone() }
    }

    /// The table's protocol and metadata at a version, or at its newest.
    pub fn replay(&self, version: Option<u64>) -> Result<SnapshotRef> {
        let mut builder = delta_kernel::Snapshot::builder_for(directory_url(&self.root)?);
        if let Some(version) = version {
            builder = builder.at_version(version);
        }
        contain_panic(|| builder.build(self).map_err(kernel_error))
    }

    /// Where a file of the log is. A checkpoint names its sidecars by URL, which could be anywhere.
    fn in_log(&self, url: &Url) -> Result<Location> {
        let location = resolve(&self.root, url.as_str())?;
        if location.relative_to(&self.root.join("_delta_log")).is_none() {
            bail!(Unsupported, "a checkpoint names {location}, which is outside _delta_log");
        }
        self.env.check_named(&location, &self.root).map(|()| location)
    }

    fn open_parquet(&self, file: &FileMeta) -> DeltaResult<(Bytes, ArrowReaderMetadata)> {
        let read = || self.env.whole_file(&self.env.store.head(&self.in_log(&file.location)?)?);
        let bytes = read().map_err(for_kernel)?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        Ok((bytes.clone(), ArrowReaderMetadata::load(&bytes, options)?))
    }
}

impl Engine for LogEngine {
    fn evaluation_handler(&self) -> Arc<dyn EvaluationHandler> {
        Arc::new(ArrowEvaluationHandler)
    }

    fn storage_handler(&self) -> Arc<dyn StorageHandler> {
        Arc::new(self.clone())
    }

    fn json_handler(&self) -> Arc<dyn JsonHandler> {
        Arc::new(self.clone())
    }

    fn parquet_handler(&self) -> Arc<dyn ParquetHandler> {
        Arc::new(self.clone())
    }
}

impl StorageHandler for LogEngine {
    fn list_from(&self, url: &Url) -> DeltaResult<DeltaResultIteratorStatic<FileMeta>> {
        let list = || {
            let start = self.in_log(url)?;
            let files = history::rebuildable_files(&self.env, &self.root)?.into_iter();
            files.filter(|file| file.location > start).map(described).collect::<Result<Vec<_>>>()
        };
        Ok(Box::new(list().map_err(for_kernel)?.into_iter().map(Ok)))
    }

    fn read_files(&self, files: Vec<FileSlice>) -> DeltaResult<DeltaResultIteratorStatic<Bytes>> {
        let engine = self.clone();
        let read = move |(url, range): FileSlice| {
            let (store, location) = (&engine.env.store, resolve(&engine.root, url.as_str())?);
            engine.env.check_named(&location, &engine.root)?;
            // The hint saves a listing that is made anyway, and may be stale or half written.
            if location.name() == "_last_checkpoint" {
                bail!(NotFound, "{location} is not used");
            }
            range.map_or_else(|| store.get(&location), |range| store.get_range(&location, range))
        };
        Ok(Box::new(files.into_iter().map(move |file| read(file).map_err(for_kernel))))
    }

    fn head(&self, url: &Url) -> DeltaResult<FileMeta> {
        self.in_log(url).and_then(|file| described(self.env.store.head(&file)?)).map_err(for_kernel)
    }

    fn copy_atomic(&self, _: &Url, to: &Url) -> DeltaResult<()> {
        Err(only_reads(to))
    }

    fn put(&self, url: &Url, _: Bytes, _: bool) -> DeltaResult<()> {
        Err(only_reads(url))
    }

    fn delete(&self, url: &Url) -> DeltaResult<()> {
        Err(only_reads(url))
    }
}

impl JsonHandler for LogEngine {
    fn parse_json(
        &self,
        texts: Box<dyn EngineData>,
        schema: SchemaRef,
    ) -> DeltaResult<Box<dyn EngineData>> {
        arrow_utils::parse_json(texts, schema)
    }

    fn read_json_files(
        &self,
        files: &[FileMeta],
        schema: SchemaRef,
        _: Option<PredicateRef>,
    ) -> DeltaResult<FileDataReadResultIterator> {
        let arrow = Arc::new(arrow_utils::json_arrow_schema(&schema)?);
        let order = Arc::new(arrow_utils::build_json_reorder_indices(&schema)?);
        let engine = self.clone();
        let fetch = move |wave: Vec<FileMeta>| {
            let get = |file: FileMeta| {
                Ok((engine.env.store.get(&engine.in_log(&file.location)?)?, file.location))
            };
            let fetched = engine.env.parallel_io(wave, get).map_err(for_kernel)?;
            Ok(fetched.into_iter().map(Ok))
        };
        let decode = move |fetched: DeltaResult<(Bytes, Url)>| {
            let ((bytes, url), order) = (fetched?, order.clone());
            let reader = arrow::json::ReaderBuilder::new(arrow.clone()).with_coerce_primitive(true);
            Ok(reader.build(Cursor::new(bytes))?.map(move |batch| {
                Ok(Box::new(arrow_utils::fixup_json_read(batch?, &order, url.as_str())?) as _)
            }))
        };
        let waves: Vec<_> = files.chunks(READ_AHEAD).map(<[_]>::to_vec).collect();
        Ok(flatten(flatten(waves.into_iter().map(fetch)).map(decode)))
    }

    fn write_json_file(
        &self,
        url: &Url,
        _: DeltaResultIterator<'_, FilteredEngineData>,
        _: bool,
    ) -> DeltaResult<FileSize> {
        Err(only_reads(url))
    }
}

impl ParquetHandler for LogEngine {
    fn read_parquet_files(
        &self,
        files: &[FileMeta],
        schema: SchemaRef,
        _: Option<PredicateRef>,
    ) -> DeltaResult<FileDataReadResultIterator> {
        let (engine, files) = (self.clone(), files.to_vec());
        Ok(flatten(files.into_iter().map(move |file| {
            let ((bytes, metadata), schema) = (engine.open_parquet(&file)?, schema.clone());
            let (order, columns) = arrow_utils::parquet_read_plan(&schema, &metadata)?;
            let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata);
            if let Some(columns) = columns {
                reader = reader.with_projection(columns);
            }
            Ok(reader.build()?.map(move |batch| {
                let url = Some(file.location.as_str());
                Ok(Box::new(arrow_utils::fixup_parquet_read(
                    batch?,
                    &order,
                    None,
                    url,
                    Some(&schema),
                )?) as _)
            }))
        })))
    }

    fn read_parquet_footer(&self, file: &FileMeta) -> DeltaResult<ParquetFooter> {
        let (_, metadata) = self.open_parquet(file)?;
        Ok(ParquetFooter { schema: Arc::new(StructType::try_from_arrow(&**metadata.schema())?) })
    }

    fn write_parquet_file(
        &self,
        url: Url,
        _: DeltaResultIteratorStatic<Box<dyn EngineData>>,
    ) -> DeltaResult<()> {
        Err(only_reads(&url))
    }
}

/// Joins streams. One that could not be opened gives its error in its turn.
fn flatten<T: Send + 'static, I: Iterator<Item = DeltaResult<T>> + Send + 'static>(
    parts: impl Iterator<Item = DeltaResult<I>> + Send + 'static,
) -> DeltaResultIteratorStatic<T> {
    Box::new(parts.flat_map(|part| -> DeltaResultIteratorStatic<T> {
        match part {
            Ok(items) => Box::new(items),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    }))
}

fn described(file: ObjectInfo) -> Result<FileMeta> {
    Ok(FileMeta {
        location: file.location.url()?,
        last_modified: file.modified_ms,
        size: file.size,
    })
}

fn only_reads(url: &Url) -> delta_kernel::Error {
    for_kernel(err!(Internal, "the kernel was not meant to write {url}"))
}

fn for_kernel(error: Error) -> delta_kernel::Error {
    match error.kind() {
        ErrorKind::NotFound => delta_kernel::Error::FileNotFound(error.to_string()),
        _ => delta_kernel::Error::GenericError { source: Box::new(error) },
    }
}

/// The kernel's error as one of ours.
pub fn kernel_error(error: delta_kernel::Error) -> Error {
    use delta_kernel::Error as Kernel;
    let kind = match error {
        Kernel::Backtraced { source, .. } => return kernel_error(*source),
        Kernel::GenericError { ref source } if let Some(ours) = source.downcast_ref::<Error>() => {
            return ours.clone();
        }
        Kernel::Unsupported(_) | Kernel::MaxCatalogVersion(_) => ErrorKind::Unsupported,
        Kernel::FileNotFound(_) | Kernel::MissingVersion(_) | Kernel::EmptyLog => {
            ErrorKind::NotFound
        }
        _ => ErrorKind::Corrupt,
    };
    Error::new(kind, store::redact(&error.to_string())).caused_by(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_paths_are_decoded_once_and_may_be_absolute() {
        let root = Location::parse("s3://b/t").unwrap();
        for (uri, location) in [
            ("k=a%252Fb/x%20y.parquet", "s3://b/t/k=a%2Fb/x y.parquet"),
            ("k=12:/x.parquet", "s3://b/t/k=12:/x.parquet"),
            ("s3a://other/x%2B.parquet", "s3://other/x+.parquet"),
            ("/u/x.parquet", "s3://b/u/x.parquet"),
            ("file:/etc/x", "/etc/x"),
        ] {
            assert_eq!(resolve(&root, uri).unwrap().as_str(), location);
        }
    }
}
