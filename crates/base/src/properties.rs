//! Parses table properties. A value that does not parse is an error, never a default.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::str::FromStr;
use std::time::Duration;

use chrono_tz::Tz;

use crate::error::{Result, err};

/// A map of property names to their text.
pub trait PropertyMap {
    fn text(&self, key: &str) -> Option<&String>;
}

impl PropertyMap for HashMap<String, String> {
    fn text(&self, key: &str) -> Option<&String> {
        self.get(key)
    }
}

impl PropertyMap for BTreeMap<String, String> {
    fn text(&self, key: &str) -> Option<&String> {
        self.get(key)
    }
}

pub struct Properties<'a>(&'a dyn PropertyMap);

impl<'a> Properties<'a> {
    pub fn new(map: &'a dyn PropertyMap) -> Self {
        Self(map)
    }

    /// `wanted` describes a good value, for the message about a bad one.
    pub fn get<T>(
        &self,
        key: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: &String| {
            parse(text.trim()).ok_or(err!(Invalid, "{key} is {text:?}, not {wanted}"))
        };
        self.0.text(key).map(parse).transpose()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |text| text.to_ascii_lowercase().parse().ok())
    }

    pub fn at_least<T: FromStr + From<u8> + PartialOrd>(
        &self,
        least: u8,
        key: &str,
    ) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().ok().filter(|number| *number >= T::from(least));
        self.get(key, &format!("a whole number from {least} up"), parse)
    }

    pub fn milliseconds(&self, key: &str) -> Result<Option<Duration>> {
        Ok(self.at_least(0, key)?.map(Duration::from_millis))
    }

    pub fn duration(&self, key: &str) -> Result<Option<Duration>> {
        self.get(key, "a time like 1h", |text| humantime::parse_duration(text).ok())
    }

    /// The value of `tarnfs.time-zone`.
    pub fn time_zone(&self) -> Result<Option<Tz>> {
        self.get("tarnfs.time-zone", "a zone like Europe/Oslo", |text| text.parse().ok())
    }
}

/// The settings of one inbox or outbox, by their short keys. Each is the property with the first
/// of some prefixes that has it.
pub struct SettingGroup<'a> {
    properties: &'a dyn PropertyMap,
    prefixes: Vec<String>,
}

impl<'a> SettingGroup<'a> {
    pub fn new(properties: &'a dyn PropertyMap, prefixes: Vec<String>) -> Self {
        Self { properties, prefixes }
    }

    /// The property that gives a setting or, if none does, the one that would.
    pub fn key(&self, name: &str) -> String {
        let mut keys = self.prefixes.iter().map(|prefix| format!("{prefix}{name}"));
        let set = keys.clone().find(|key| self.properties.text(key).is_some());
        set.or_else(|| keys.next()).unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> bool {
        self.properties.text(&self.key(name)).is_some()
    }

    /// Whether a setting is given under the first prefix, and so is not inherited.
    pub fn is_own(&self, name: &str) -> bool {
        let own = self.prefixes.first().map(|prefix| format!("{prefix}{name}"));
        own.is_some_and(|key| self.properties.text(&key).is_some())
    }

    pub fn get<T>(
        &self,
        name: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        Properties(self.properties).get(&self.key(name), wanted, parse)
    }

    /// A setting's items, which commas separate.
    pub fn list<T>(
        &self,
        name: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>> {
        let items = |text: &str| text.split(',').map(|item| parse(item.trim())).collect();
        Ok(self.get(name, wanted, items)?.unwrap_or_default())
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let key = self.key(name);
        let Some(value) = self.properties.text(&key) else { return Ok(None) };
        let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value.trim()));
        chosen.map(|(_, chosen)| Some(*chosen)).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            let nearest = nearest(value, &words).unwrap_or_default();
            err!(
                Invalid,
                "{key} is {value:?}; use one of {}. The nearest is {nearest}",
                words.join(", ")
            )
        })
    }
}

/// The NAME of each property `PREFIX` + `NAME.KEY`, if a directory can have it.
pub fn group_names(properties: &BTreeMap<String, String>, prefix: &str) -> BTreeSet<String> {
    let names = properties.keys().filter_map(|key| key.strip_prefix(prefix)?.split_once('.'));
    names.map(|(name, _)| name.to_owned()).filter(|name| is_group_name(name)).collect()
}

pub fn is_group_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|it| it.is_alphanumeric() || "-_".contains(it))
}

/// The word that a misspelt one is most like.
pub fn nearest<'a>(word: &str, words: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(100).flat_map(char::to_lowercase).collect();
    words.iter().copied().min_by_key(|known| strsim::osa_distance(&word, known))
}
