//! A version's data files as slices, with deletion vectors as their dead rows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::datatypes::{ArrowPrimitiveType, Int32Type, Int64Type};
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::scan::state::Stats;
use delta_kernel::{Engine, SnapshotRef};
use iceberg::spec::Literal;
use roaring::RoaringTreemap;

use super::kernel::{self, LogEngine};
use super::schema::{Columns, PartitionColumn};
use crate::env::Env;
use crate::error::{Context, Result, bail, contain_panic, err};
use crate::store::Location;
use crate::table::{Base, Contents, DeadRows, Level, Slice, level_value};

/// A slice's partition directories and constants.
type Place = (Vec<Option<String>>, Vec<(i32, Option<Literal>)>);

pub fn contents(
    env: &Arc<Env>,
    root: &Location,
    engine: &LogEngine,
    snapshot: SnapshotRef,
) -> Result<Contents> {
    let columns = Columns::new(&snapshot)?;
    let mut lister = Lister { env, root, columns: &columns, places: HashMap::new() };
    let mut slices = Vec::new();
    let scan = snapshot.scan_builder().without_row_transforms().build()?;
    for files in scan.scan_metadata(engine)? {
        let files =
            StructArray::from(files?.scan_files.apply_selection_vector().try_into_record_batch()?);
        for row in 0..files.len() {
            slices.extend(lister.slice(&Row { fields: &files, row })?.map(Arc::new));
        }
    }
    // The order of replay depends on which checkpoints exist.
    slices.sort_by_cached_key(|slice| slice.base.id());
    let level = |column: &PartitionColumn| Level {
        name: column.field.name.clone(),
        column: Some(column.field.id),
    };
    Ok(Contents {
        levels: columns.partitions.iter().map(level).collect(),
        schema: columns.schema,
        slices,
    })
}

/// One file among the kernel's scan rows. Its own visitor hides the deletion vector's identity.
struct Row<'a> {
    fields: &'a StructArray,
    row: usize,
}

impl<'a> Row<'a> {
    fn get(&self, name: &str) -> Option<&'a ArrayRef> {
        self.fields.column_by_name(name).filter(|array| array.is_valid(self.row))
    }

    fn inner(&self, name: &str) -> Option<Self> {
        Some(Self { fields: self.get(name)?.as_struct_opt()?, row: self.row })
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        Some(self.get(name)?.as_string_opt::<i32>()?.value(self.row))
    }

    fn number<T: ArrowPrimitiveType>(&self, name: &str) -> Option<T::Native> {
        Some(self.get(name)?.as_primitive_opt::<T>()?.value(self.row))
    }

    fn partition_value(&self, name: &str) -> Option<&'a str> {
        let values = self.inner("fileConstantValues")?.get("partitionValues")?.as_map_opt()?;
        let (keys, texts) =
            (values.keys().as_string_opt::<i32>()?, values.values().as_string_opt::<i32>()?);
        let bounds = values.value_offsets().get(self.row..self.row + 2)?;
        let entry = (bounds[0] as usize..bounds[1] as usize)
            .find(|at| keys.value(*at).eq_ignore_ascii_case(name))?;
        texts.is_valid(entry).then(|| texts.value(entry))
    }
}

struct Lister<'a> {
    env: &'a Arc<Env>,
    root: &'a Location,
    columns: &'a Columns,
    /// By partition values as the log spells them, which many files share.
    places: HashMap<Vec<String>, Place>,
}

impl Lister<'_> {
    fn slice(&mut self, file: &Row) -> Result<Option<Slice>> {
        let Some(path) = file.text("path") else { return Ok(None) };
        let location = kernel::resolve(self.root, path)?;
        self.env.check_named(&location, self.root)?;
        let vector =
            file.inner("deletionVector").map(|vector| self.vector(&vector).context(&location));
        let (partition, constants) = self.place(file).context(&location)?;
        let stats = file.text("stats").and_then(|json| serde_json::from_str::<Stats>(json).ok());
        let size = file.number::<Int64Type>("size").and_then(|size| size.try_into().ok());
        Ok(Some(Slice {
            base: Base::Stored { location, size: size.unwrap_or(0) },
            rows: stats.map(|stats| stats.num_records),
            dead: vector.transpose()?,
            partition,
            constants,
            mapping: self.columns.mapping.clone(),
            changed_by: 0,
        }))
    }

    fn place(&mut self, file: &Row) -> Result<Place> {
        let columns = &self.columns.partitions;
        // The protocol reads an empty value as null, whatever the type.
        let texts = columns.iter().map(|column| file.partition_value(&column.physical_name));
        let texts: Vec<_> = texts.map(|text| text.unwrap_or_default().to_owned()).collect();
        if let Some(place) = self.places.get(&texts) {
            return Ok(place.clone());
        }
        let mut place = Place::default();
        for (column, text) in columns.iter().zip(&texts) {
            let value = column.value(text)?;
            place.0.push(level_value(&column.field.field_type, value.as_ref())?);
            place.1.push((column.field.id, value));
        }
        self.places.insert(texts, place.clone());
        Ok(place)
    }

    fn vector(&self, row: &Row) -> Result<Arc<dyn DeadRows>> {
        let incomplete = || err!(Corrupt, "its deletion vector is not fully described");
        let mut descriptor = DeletionVectorDescriptor::try_new(
            row.text("storageType").ok_or_else(incomplete)?.parse()?,
            row.text("pathOrInlineDv").ok_or_else(incomplete)?,
            row.number::<Int32Type>("offset"),
            row.number::<Int32Type>("sizeInBytes").ok_or_else(incomplete)?,
            row.number::<Int64Type>("cardinality").ok_or_else(incomplete)?,
        )?;
        let id = descriptor.unique_id();
        let mut file = self.root.clone();
        if let Some(url) = descriptor.absolute_path(&kernel::directory_url(self.root)?)? {
            file = kernel::resolve(self.root, url.as_str())?;
            self.env.check_named(&file, self.root)?;
            // The kernel must open exactly the file that was checked.
            descriptor.storage_type = "p".parse()?;
            descriptor.path_or_inline_dv = file.url()?.into();
        }
        Ok(Arc::new(Vector { env: self.env.clone(), id, file, descriptor }))
    }
}

struct Vector {
    env: Arc<Env>,
    id: String,
    /// The table's directory, for a vector that is inline in the log.
    file: Location,
    descriptor: DeletionVectorDescriptor,
}

impl DeadRows for Vector {
    fn id(&self) -> String {
        self.id.clone()
    }

    fn count(&self) -> Option<u64> {
        self.descriptor.cardinality.try_into().ok()
    }

    fn read(&self) -> Result<RoaringTreemap> {
        let storage = kernel::engine(&self.env, &self.file)?.storage_handler();
        let read = || Ok(self.descriptor.read(storage, &self.file.url()?)?);
        let positions = contain_panic(read).context(&self.file)?;
        if Some(positions.len()) != self.count() {
            bail!(
                Corrupt,
                "{}: a deletion vector does not hold the rows that the log says",
                self.file
            );
        }
        Ok(positions)
    }
}
