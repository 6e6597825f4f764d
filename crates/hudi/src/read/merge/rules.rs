//! How a table merges the records of one key: its merge mode, or the payload class that implies one.

use tarnfs_base::error::{Result, bail};

use crate::config::Config;

const PAYLOADS: &str = "org.apache.hudi.common.model.";
/// The ids of the mergers that Hudi ships.
pub const BY_EVENT_TIME: &str = "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5";
pub const BY_COMMIT_TIME: &str = "ce9acb64-bde0-424c-9b91-f6ebba25356d";
const BY_PAYLOAD: &str = "00000000-0000-0000-0000-000000000000";
const STRATEGIES: [&str; 3] = [BY_EVENT_TIME, BY_COMMIT_TIME, BY_PAYLOAD];

/// Which of a winning record's values give way to the loser's.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub enum FilledValues {
    #[default]
    Nothing,
    Nulls,
    /// Those equal to this text, which Debezium sends for a large value that did not change.
    Marked(String),
}

#[derive(Debug, Default, Hash)]
pub struct MergeRules {
    /// The key's columns, for a table that does not store `_hoodie_record_key`.
    pub virtual_key: Option<Vec<String>>,
    pub ordering: Vec<String>,
    /// Whether a larger ordering value beats a later commit: among log records, and for a base row.
    pub orders_logs: bool,
    pub orders_base: bool,
    /// Before Hudi 1.0, a delete's ordering value counts only against earlier log records.
    pub forgets_delete_ordering: bool,
    pub fill: FilledValues,
    /// A column, and the value of it that makes a record a delete.
    pub delete_marker: Option<(String, String)>,
}

impl MergeRules {
    pub fn new(config: &Config) -> Result<Self> {
        let strategy = config.get("hoodie.record.merge.strategy.id");
        let strategy = strategy.or(config.get("hoodie.compaction.record.merger.strategy"));
        if let Some(custom) = strategy.filter(|id| !STRATEGIES.contains(id)) {
            bail!(
                Unsupported,
                "its logs need the custom record merger {custom}, which is not supported"
            );
        }
        let stores_key = config.flag("hoodie.populate.meta.fields") != Some(false);
        let mut rules = Self {
            virtual_key: (!stores_key).then(|| config.key()),
            ordering: config.ordering(),
            ..Self::default()
        };
        match config.get("hoodie.record.merge.mode") {
            Some(mode @ ("EVENT_TIME_ORDERING" | "COMMIT_TIME_ORDERING")) => {
                rules.follow_payload(config)?;
                rules.orders_logs = mode == "EVENT_TIME_ORDERING";
                rules.orders_base = rules.orders_logs;
            }
            Some("CUSTOM") if config.get("hoodie.compaction.payload.class").is_some() => {
                rules.follow_payload(config)?;
            }
            None => {
                rules.follow_payload(config)?;
                rules.forgets_delete_ordering = !config.has_completion_times();
            }
            Some(other) => {
                bail!(Unsupported, "its logs need the merge mode {other}, which is not supported")
            }
        }
        rules.follow_properties(config)?;
        if !rules.orders_logs {
            rules.ordering.clear();
        }
        Ok(rules)
    }

    /// Whether a log record that wins is read back just as it was written.
    pub fn keeps_records_whole(&self) -> bool {
        self.fill == FilledValues::Nothing && self.delete_marker.is_none()
    }

    /// Every payload keeps the larger ordering value among log records; they differ on base rows.
    fn follow_payload(&mut self, config: &Config) -> Result<()> {
        self.orders_logs = true;
        let Some(class) = config.get("hoodie.compaction.payload.class") else { return Ok(()) };
        match class.strip_prefix(PAYLOADS) {
            Some("OverwriteWithLatestAvroPayload") => {}
            Some("DefaultHoodieRecordPayload" | "EventTimeAvroPayload") => self.orders_base = true,
            Some("PartialUpdateAvroPayload") => {
                (self.orders_base, self.fill) = (true, FilledValues::Nulls)
            }
            Some("AWSDmsAvroPayload") => self.delete_marker = Some(("Op".into(), "D".into())),
            _ => bail!(
                Unsupported,
                "its logs need the payload class {class}, which is not supported"
            ),
        }
        Ok(())
    }

    /// From table version 9, these properties stand in for Hudi's own payload classes.
    fn follow_properties(&mut self, config: &Config) -> Result<()> {
        let property = |name: &str| {
            config.get(&format!("hoodie.record.merge.property.{name}")).map(str::to_owned)
        };
        match config.get("hoodie.table.partial.update.mode") {
            None | Some("NONE") => {}
            Some("IGNORE_DEFAULTS") => self.fill = FilledValues::Nulls,
            Some("FILL_UNAVAILABLE") => {
                let marker = property("hoodie.write.partial.update.unavailable.value");
                self.fill = marker.map_or(FilledValues::Nothing, FilledValues::Marked);
            }
            Some(other) => bail!(
                Unsupported,
                "its logs need the partial update mode {other}, which is not supported"
            ),
        }
        let marker =
            property("hoodie.payload.delete.field").zip(property("hoodie.payload.delete.marker"));
        self.delete_marker = marker.or(self.delete_marker.take());
        Ok(())
    }
}
