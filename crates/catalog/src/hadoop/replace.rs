//! Commits metadata that no update can give: that of a copied table, at its new location.

use serde_json::Value;

use tarnfs_base::error::{Result, bail};

use super::PathPointer;
use crate::metadata_name::{catalog_number, hadoop_number};
use crate::version::COMMITTED_VERSION;
use crate::{MetadataPointer, MetadataVersion};

impl PathPointer {
    /// The copy of a catalog's table belongs to no catalog, so it takes the Hadoop layout too.
    pub(super) fn commit_whole(&self, base: &MetadataVersion, mut json: Value) -> Result<()> {
        self.conditional_writes.require(&self.env, &self.directory())?;
        let names = self.env.store.names(&self.directory())?;
        let numbers = names.iter().filter_map(|name| hadoop_number(name).or(catalog_number(name)));
        let number = numbers.max().unwrap_or(0).saturating_add(1);
        if self.load(None)?.location != base.location {
            bail!(Conflict, "the table changed meanwhile; try again");
        }
        // The original's other writers do not write the copy.
        json["properties"][COMMITTED_VERSION] = number.to_string().into();
        let next = MetadataVersion::parse(base.location.clone(), &serde_json::to_vec(&json)?)?;
        self.claim(&self.named(number, next))?;
        self.write_hint(number)
    }
}
