//! The files that the kernel's replay of the log finds, as the actions that added them.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::datatypes::{ArrowPrimitiveType, Int32Type, Int64Type};
use delta_kernel::SnapshotRef;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;

use tarnfs_base::error::{Result, contain_panic, err};

use crate::actions::{FileAction, VectorDescriptor};
use crate::kernel::{LogEngine, kernel_error};

pub fn each_file(
    engine: &LogEngine,
    snapshot: SnapshotRef,
    mut visit: impl FnMut(FileAction) -> Result<()>,
) -> Result<()> {
    contain_panic(|| {
        let scan =
            snapshot.scan_builder().without_row_transforms().build().map_err(kernel_error)?;
        for files in scan.scan_metadata(engine).map_err(kernel_error)? {
            let files = files.map_err(kernel_error)?.scan_files.apply_selection_vector();
            let files = StructArray::from(files.try_into_record_batch().map_err(kernel_error)?);
            for row in 0..files.len() {
                ScanRow { fields: &files, row }.action()?.map(&mut visit).transpose()?;
            }
        }
        Ok(())
    })
}

/// One file among the kernel's scan rows. Its own visitor hides the deletion vector's identity.
struct ScanRow<'a> {
    fields: &'a StructArray,
    row: usize,
}

impl<'a> ScanRow<'a> {
    fn action(&self) -> Result<Option<FileAction>> {
        let Some(path) = self.text("path") else { return Ok(None) };
        let incomplete = || err!(Corrupt, "{path}: its deletion vector is not fully described");
        let vector = self.inner("deletionVector").map(|row| row.vector().ok_or_else(incomplete));
        let constants = self.inner("fileConstantValues");
        Ok(Some(FileAction {
            partition_values: constants.as_ref().and_then(|row| row.map("partitionValues")),
            size: self.number::<Int64Type>("size").and_then(|size| size.try_into().ok()),
            modification_time: self.number::<Int64Type>("modificationTime"),
            stats: self.text("stats"),
            tags: constants.and_then(|row| row.map("tags")),
            deletion_vector: vector.transpose()?,
            path,
        }))
    }

    fn vector(&self) -> Option<VectorDescriptor> {
        Some(VectorDescriptor {
            storage_type: self.text("storageType")?,
            path_or_inline_dv: self.text("pathOrInlineDv")?,
            offset: self.number::<Int32Type>("offset"),
            size_in_bytes: self.number::<Int32Type>("sizeInBytes")?,
            cardinality: self.number::<Int64Type>("cardinality")?,
        })
    }

    fn get(&self, name: &str) -> Option<&'a ArrayRef> {
        self.fields.column_by_name(name).filter(|array| array.is_valid(self.row))
    }

    fn inner(&self, name: &str) -> Option<Self> {
        Some(Self { fields: self.get(name)?.as_struct_opt()?, row: self.row })
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.as_string_opt::<i32>()?.value(self.row).to_owned())
    }

    fn number<T: ArrowPrimitiveType>(&self, name: &str) -> Option<T::Native> {
        Some(self.get(name)?.as_primitive_opt::<T>()?.value(self.row))
    }

    fn map(&self, name: &str) -> Option<BTreeMap<String, Option<String>>> {
        let entries = self.get(name)?.as_map_opt()?.value(self.row);
        let [keys, values] = [0, 1].map(|at| entries.column(at).as_string_opt::<i32>());
        let entry = |(key, value): (Option<&str>, Option<&str>)| {
            Some((key?.to_owned(), value.map(str::to_owned)))
        };
        keys?.iter().zip(values?).map(entry).collect()
    }
}
