//! Kafka Connect repeats a table's schema in every record, where it is most of the bytes. Comparing
//! them with a schema that has been parsed is far quicker than parsing them again.

use serde_json::value::RawValue;

use crate::object::JsonObject;

const OPENING: &str = r#"{"schema":"#;
/// Each record is compared with all of them in turn.
const MAX_SCHEMAS: usize = 64;

#[derive(Default)]
pub struct SeenSchemas<'a>(Vec<&'a RawValue>);

impl<'a> SeenSchemas<'a> {
    /// The members of a record that has a known schema, and is spelled as Connect spells it.
    pub fn recognize(&self, json: &'a str) -> Option<JsonObject<'a>> {
        let members = json.strip_prefix(OPENING)?.strip_suffix('}')?;
        let (schema, rest) =
            self.0.iter().find_map(|it| Some((*it, members.strip_prefix(it.get())?)))?;
        let payload = serde_json::from_str(rest.strip_prefix(r#","payload":"#)?).ok()?;
        Some(JsonObject(vec![("schema".into(), schema), ("payload".into(), payload)]))
    }

    /// Learns the schema of a record that was not recognized.
    pub fn add(&mut self, json: &str, record: &JsonObject<'a>) {
        if json.starts_with(OPENING) && self.0.len() < MAX_SCHEMAS {
            self.0.extend(record.get("schema").filter(|it| it.get().starts_with('{')));
        }
    }
}
