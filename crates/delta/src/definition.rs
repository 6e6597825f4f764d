//! A table's protocol and metadata at one version, with the columns that follow from them.

use delta_kernel::table_configuration::TableConfiguration;

use tarnfs_base::error::Result;
use tarnfs_base::properties::Properties;
use tarnfs_base::store::Location;

use crate::actions::{Metadata, Protocol};
use crate::kernel::{self, kernel_error};
use crate::schema::DeltaColumns;

/// The features that each writer version before 7 brought.
const LEGACY_FEATURES: [(u32, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, "columnMapping"),
    (6, "identityColumns"),
];

pub struct DeltaDefinition {
    pub protocol: Protocol,
    pub metadata: Metadata,
    pub columns: DeltaColumns,
}

impl DeltaDefinition {
    pub fn of(table: &TableConfiguration) -> Result<Self> {
        Ok(Self {
            protocol: serde_json::from_value(serde_json::to_value(table.protocol())?)?,
            metadata: serde_json::from_value(serde_json::to_value(table.metadata())?)?,
            columns: DeltaColumns::new(table)?,
        })
    }

    pub fn properties(&self) -> Properties<'_> {
        Properties::new(&self.metadata.configuration)
    }

    /// Whether the protocol supports a feature, and the flag of this name turns it on.
    pub fn enables(&self, feature: &str, flag: &str) -> Result<bool> {
        let is_supported = self.protocol.features().iter().any(|name| name == feature);
        Ok(is_supported && self.properties().flag(flag)? == Some(true))
    }
}

impl Protocol {
    /// The features that a writer must honour, whether they are named or follow from its version.
    pub fn features(&self) -> Vec<String> {
        let legacy = LEGACY_FEATURES.iter().filter(|(since, _)| *since <= self.min_writer_version);
        self.writer_features.clone().unwrap_or_else(|| legacy.map(|it| it.1.to_owned()).collect())
    }
}

/// Has the kernel check a protocol and metadata.
pub fn configuration(
    root: &Location,
    protocol: &Protocol,
    metadata: &Metadata,
    version: u64,
) -> Result<TableConfiguration> {
    let protocol = serde_json::from_value(serde_json::to_value(protocol)?)?;
    let metadata = serde_json::from_value(serde_json::to_value(metadata)?)?;
    TableConfiguration::try_new(metadata, protocol, kernel::directory_url(root)?, version)
        .map_err(kernel_error)
}
