//! What a table's properties or an outbox's dialect decide about the text that is written.

use std::hash::{Hash, Hasher};

use chrono_tz::Tz;
use encoding_rs::{Encoding, UTF_8};

use tarnfs_base::error::{Result, bail};
use tarnfs_base::properties::SettingGroup;
use tarnfs_table::{Description, Dialect};

pub const LINE_END: &str = "tarnfs.line-end";

#[derive(Clone, Debug)]
pub struct TextStyle {
    pub dialect: Dialect,
    /// The zone in which a pattern shows instants.
    pub zone: Tz,
    pub has_byte_order_mark: bool,
}

impl Hash for TextStyle {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        format!("{self:?}").hash(hasher);
    }
}

impl TextStyle {
    /// That of `current.csv`, which is always UTF-8.
    pub fn of(table: &Description) -> Result<Self> {
        let read = SettingGroup::new(&table.properties, vec!["tarnfs.".to_owned()]);
        let dialect = Dialect { line_end: Self::line_end_of(&read)?, ..Dialect::default() };
        // The inbox can tell UTF-8 from a single-byte encoding by its bytes. Where the table's
        // drops have a wider encoding, only a mark keeps this file from being read in that one.
        let of_drops = table.properties.get("tarnfs.encoding");
        let of_drops = of_drops.and_then(|label| Encoding::for_label(label.as_bytes()));
        let has_byte_order_mark = of_drops.is_some_and(|it| !it.is_single_byte() && it != UTF_8);
        Ok(Self { dialect, zone: Tz::UTC, has_byte_order_mark })
    }

    pub fn line_end_of(settings: &SettingGroup) -> Result<Option<&'static str>> {
        settings.choice("line-end", &[("lf", "\n"), ("crlf", "\r\n")])
    }

    pub fn line_end(&self) -> &'static str {
        self.dialect.line_end.unwrap_or("\n")
    }

    /// Text in the dialect's encoding, which must give the same text back.
    pub fn encode(&self, text: String) -> Result<Vec<u8>> {
        let is_needed = |it: &&'static Encoding| *it != UTF_8 && !text.is_ascii();
        let Some(encoding) = self.dialect.encoding.filter(is_needed) else {
            return Ok(text.into_bytes());
        };
        let exactly = |text: &str| {
            let bytes = encoding.encode(text).0.into_owned();
            (encoding.decode_without_bom_handling(&bytes).0 == text).then_some(bytes)
        };
        if let Some(bytes) = exactly(&text) {
            return Ok(bytes);
        }
        let lacked = text.chars().find(|it| exactly(it.encode_utf8(&mut [0; 4])).is_none());
        bail!(Invalid, "{} has no character {:?}", encoding.name(), lacked.unwrap_or_default())
    }
}
