//! `hoodie.properties`: the table's version, layout and columns of note.

use std::collections::BTreeMap;

use chrono::FixedOffset;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::store::Location;

use crate::zone;

/// Hudi 0.12 to 1.1.
const VERSIONS: std::ops::RangeInclusive<u32> = 5..=9;
/// Hudi 1.0: instants have completion times, and a log file belongs to one commit.
const COMPLETION_TIMES: u32 = 8;

pub const PROPERTIES_FILE: &str = ".hoodie/hoodie.properties";
pub const METADATA_PARTITIONS: &str = "hoodie.table.metadata.partitions";
pub const HIVE_STYLE: &str = "hoodie.datasource.write.hive_style_partitioning";
pub const URL_ENCODED: &str = "hoodie.datasource.write.partitionpath.urlencode";
/// `table` where a key names one row in the whole table, and `partition` where one in each partition.
pub const KEY_SCOPE: &str = "tarnfs.key-scope";

#[derive(Clone, Debug, Default, Hash, PartialEq)]
pub struct Config {
    pub version: u32,
    pub properties: BTreeMap<String, String>,
    /// The offset from UTC of the machine that last saved the file.
    pub saved_in: Option<FixedOffset>,
}

impl Config {
    pub fn read(env: &Env, root: &Location) -> Result<Self> {
        let bytes = match env.store.get(&root.join(PROPERTIES_FILE)) {
            // Hudi replaces the file by deleting it, and keeps a copy meanwhile.
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                env.store.get(&root.join(".hoodie/hoodie.properties.backup")).map_err(|_| missing)
            }
            read => read,
        };
        Self::parse(&String::from_utf8_lossy(&bytes?))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config = Self {
            version: 0,
            properties: java_properties(text),
            saved_in: zone::of_comments(text),
        };
        let version = config.get("hoodie.table.version").unwrap_or("0");
        let Some(version) = version.parse().ok().filter(|version| VERSIONS.contains(version))
        else {
            bail!(Unsupported, "Hudi table version {version} is not supported; 5 to 9 are");
        };
        config.version = version;
        Ok(config)
    }

    /// With the settings that were given to tarnfs over those of the file.
    pub fn with(mut self, settings: &BTreeMap<String, String>) -> Self {
        self.properties.extend(settings.clone());
        self
    }

    /// Refuses a table whose rows are not in Hudi's own Parquet files.
    pub fn check_supported(&self) -> Result<()> {
        for (name, supported) in
            [("hoodie.table.base.file.format", "parquet"), ("hoodie.table.format", "native")]
        {
            if let Some(other) = self.get(name).filter(|is| !is.eq_ignore_ascii_case(supported)) {
                bail!(Unsupported, "{name} is {other}, and only {supported} is supported");
            }
        }
        if let Some(source) = self.get("hoodie.bootstrap.base.path") {
            bail!(
                Unsupported,
                "a bootstrapped Hudi table, whose rows are in {source}, is not supported"
            );
        }
        Ok(())
    }

    /// An empty value counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split(',').map(str::trim);
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub fn has_completion_times(&self) -> bool {
        self.version >= COMPLETION_TIMES
    }

    /// Whether every log file is named for the one commit that wrote it. Older ones, which an
    /// upgrade leaves in place, are named for their base file.
    pub fn names_logs_by_commit(&self) -> bool {
        let initial = self.get("hoodie.table.initial.version").and_then(|text| text.parse().ok());
        self.has_completion_times() && initial.is_some_and(|first: u32| first >= COMPLETION_TIMES)
    }

    pub fn timeline(&self, root: &Location) -> Location {
        let meta = root.join(".hoodie");
        if !self.has_completion_times() {
            return meta;
        }
        meta.join(self.get("hoodie.timeline.path").unwrap_or("timeline"))
    }

    pub fn archive(&self, root: &Location) -> Location {
        if !self.has_completion_times() {
            return self
                .timeline(root)
                .join(self.get("hoodie.archivelog.folder").unwrap_or("archived"));
        }
        self.timeline(root).join(self.get("hoodie.timeline.history.path").unwrap_or("history"))
    }

    pub fn has_metadata_table(&self) -> bool {
        self.list(METADATA_PARTITIONS).iter().any(|name| name == "files")
    }

    pub fn is_merge_on_read(&self) -> bool {
        self.get("hoodie.table.type") == Some("MERGE_ON_READ")
    }

    /// Only a global index keeps a key to one partition, and Hudi does not record a table's index.
    pub fn has_key_per_partition(&self) -> bool {
        self.get(KEY_SCOPE) != Some("table")
    }

    /// The key generator's class or type, in small letters and with no underscore.
    pub fn key_generator(&self) -> String {
        let name = self
            .get("hoodie.table.keygenerator.class")
            .or(self.get("hoodie.table.keygenerator.type"));
        name.unwrap_or("simple")
            .trim_start_matches("org.apache.hudi.keygen.")
            .replace('_', "")
            .to_lowercase()
    }

    /// A setting of the key generator that formats a time into the partition's path.
    pub fn time_path_setting(&self, key: &str) -> Option<&str> {
        let prefixes = ["hoodie", "hoodie.deltastreamer"].into_iter();
        prefixes.filter_map(|prefix| self.get(&format!("{prefix}.keygen.timebased.{key}"))).next()
    }

    pub fn key(&self) -> Vec<String> {
        self.list("hoodie.table.recordkey.fields")
    }

    pub fn ordering(&self) -> Vec<String> {
        let fields = self.list("hoodie.table.ordering.fields");
        if fields.is_empty() { self.list("hoodie.table.precombine.field") } else { fields }
    }

    /// Each partition column, and whether the table says that paths spell its own values.
    pub fn partition_fields(&self) -> Vec<(String, bool)> {
        const PLAIN: [&str; 4] = ["simple", "complex", "globaldelete", "globalavrodelete"];
        let plain = PLAIN.iter().any(|kind| self.key_generator().starts_with(kind));
        let verbatim = !self.splits_dates_at_dashes();
        let field = |field: String| match field.split_once(':') {
            Some((name, kind)) => {
                (name.to_owned(), verbatim && kind.eq_ignore_ascii_case("simple"))
            }
            None => (field, verbatim && plain),
        };
        self.list("hoodie.table.partition.fields").into_iter().map(field).collect()
    }

    /// Whether the dashes of a value are slashes in its path. Nothing tells which those are.
    pub fn splits_dates_at_dashes(&self) -> bool {
        self.flag("hoodie.datasource.write.slash.separated.date.partitioning") == Some(true)
    }

    pub fn drops_partition_columns(&self) -> bool {
        self.flag("hoodie.datasource.write.drop.partition.columns") == Some(true)
    }
}

/// Reads what `java.util.Properties` stores: one `name=value` a line, with backslash escapes.
fn java_properties(text: &str) -> BTreeMap<String, String> {
    let lines = text.lines().map(str::trim_start).filter(|line| !line.starts_with(['#', '!']));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (unescape(name.trim_end()), unescape(value.trim_start()))).collect()
}

/// One line as `java.util.Properties` stores it.
pub fn property_line(name: &str, value: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit).map(char::from) {
        Ok(special @ ('\\' | ':' | '=' | '#' | '!')) => format!("\\{special}"),
        Ok(plain @ ' '..='~') => plain.to_string(),
        _ => format!("\\u{unit:04X}"),
    };
    format!("{name}={}\n", value.encode_utf16().map(escape).collect::<String>())
}

fn unescape(text: &str) -> String {
    let mut units = Vec::with_capacity(text.len());
    let mut characters = text.chars();
    while let Some(mut character) = characters.next() {
        if character == '\\' {
            character = match characters.next() {
                Some('u') => {
                    let digits: String = characters.by_ref().take(4).collect();
                    units.push(u16::from_str_radix(&digits, 16).unwrap_or(0xfffd));
                    continue;
                }
                Some('t') => '\t',
                Some('n') => '\n',
                Some('r') => '\r',
                Some('f') => '\x0c',
                other => other.unwrap_or('\\'),
            };
        }
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16_lossy(&units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_escapes_are_undone() {
        let properties = java_properties("#a=1\nb = x\\:y\\=\\u00e9\\uD83D\\uDE00\\\\\n\n");
        assert_eq!(properties, BTreeMap::from([("b".to_owned(), "x:y=é😀\\".to_owned())]));
        assert_eq!(java_properties(&property_line("b", &properties["b"])), properties);
    }

    #[test]
    fn only_plain_key_generators_put_own_values_in_paths() {
        for (generator, fields, own) in [
            ("", "a", vec![true]),
            ("class=org.apache.hudi.keygen.ComplexAvroKeyGenerator", "a,b", vec![true, true]),
            ("class=org.apache.hudi.keygen.TimestampBasedKeyGenerator", "a", vec![false]),
            ("class=com.example.SimpleKeyGenerator", "a", vec![false]),
            ("type=GLOBAL_DELETE", "a", vec![true]),
            ("type=CUSTOM", "a:SIMPLE,b:TIMESTAMP", vec![true, false]),
        ] {
            let text = format!(
                "hoodie.table.version=8\nhoodie.table.partition.fields={fields}\nhoodie.table.keygenerator.{generator}"
            );
            let found = Config::parse(&text).unwrap().partition_fields();
            assert_eq!(found.iter().map(|field| field.1).collect::<Vec<_>>(), own, "{generator}");
        }
    }
}
