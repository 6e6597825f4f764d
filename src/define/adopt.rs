//! Checks the arguments of `adopt` against a table's columns.

use tarnfs_base::error::{Result, bail};
use tarnfs_table::{Adoption, Description, ORDERING};

use super::{columns, properties};

/// The same request, with its columns spelled as the table spells them.
pub fn checked_adoption(table: &Description, request: Adoption) -> Result<Adoption> {
    let name = |id: i32| table.schema.name_by_field_id(id).unwrap_or_default().to_owned();
    let key = request.key.map(|names| columns::key_ids(&table.schema, &names)).transpose()?;
    let key: Option<Vec<_>> = key.map(|ids| ids.into_iter().map(name).collect());
    if request.properties.contains_key(ORDERING) {
        bail!(Invalid, "name the ordering column with --ordering");
    }
    let ordering = request.ordering.map(|name| (ORDERING.to_owned(), name));
    let values = request.properties.into_iter().chain(ordering).collect();
    let has_key = !key.as_ref().unwrap_or(&table.key).is_empty();
    let mut values = properties::checked(&table.schema, has_key, table.properties.clone(), values)?;
    let ordering = values.remove(ORDERING);
    Ok(Adoption { key, ordering, properties: values.into_iter().collect(), ..request })
}
