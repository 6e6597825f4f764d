//! A file's name in the state directory, which records all that a restart must know about it.
//!
//! The record is in the name because a rename is atomic, and seldom needs room on a full disk.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::names::{NAME_MAX, shorten};

/// The character after the id, with what it stands for.
const MARKS: [(char, Wholeness, Awaited); 9] = [
    ('-', Wholeness::Whole, Awaited::Nothing),
    ('+', Wholeness::Whole, Awaited::Job),
    ('~', Wholeness::Whole, Awaited::Signal),
    ('?', Wholeness::Unfinished, Awaited::Nothing),
    ('&', Wholeness::Unfinished, Awaited::Job),
    ('^', Wholeness::Unfinished, Awaited::Signal),
    ('!', Wholeness::LacksBytes, Awaited::Nothing),
    ('#', Wholeness::LacksBytes, Awaited::Job),
    ('%', Wholeness::LacksBytes, Awaited::Signal),
];

/// What keeps a file with a plain name from committing when its upload ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Nothing,
    /// A Hadoop job that writes straight into an entrance moved it there, and has yet to succeed.
    Job,
    /// Its entrance waits for a rename or a marker.
    Signal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskName {
    /// The id that the drop's commit records.
    pub id: Uuid,
    pub condition: Wholeness,
    pub awaits: Awaited,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wholeness {
    Whole,
    /// It is being written, or its writer failed.
    Unfinished,
    /// Some of its bytes certainly never arrived.
    LacksBytes,
    /// It was acknowledged to the user `uid`, and has this place in the queue.
    Queued {
        position: u64,
        uid: u32,
    },
}

impl DiskName {
    pub fn new(id: Uuid, condition: Wholeness, name: &str) -> Self {
        Self { id, condition, awaits: Awaited::Nothing, name: name.to_owned() }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (id, rest) = text.split_at_checked(uuid::fmt::Simple::LENGTH)?;
        let (condition, awaits, name) = match rest.strip_prefix('=') {
            Some(rest) => {
                let (position, rest) = rest.split_once('.')?;
                let (uid, name) = rest.split_once('=')?;
                let (position, uid) = (position.parse().ok()?, uid.parse().ok()?);
                (Wholeness::Queued { position, uid }, Awaited::Nothing, name)
            }
            None => MARKS.iter().find_map(|(mark, condition, awaits)| {
                Some((*condition, *awaits, rest.strip_prefix(*mark)?))
            })?,
        };
        let name = Some(name.to_owned()).filter(|name| !name.is_empty())?;
        Some(Self { id: id.parse().ok()?, condition, awaits, name })
    }

    pub fn within(&self, directory: &Path) -> PathBuf {
        let mut text = self.id.simple().to_string();
        if let Wholeness::Queued { position, uid } = self.condition {
            text += &format!("={position}.{uid}=");
        }
        let mark = MARKS.iter().find(|mark| (mark.1, mark.2) == (self.condition, self.awaits));
        text.extend(mark.map(|mark| mark.0));
        text += &shorten(&self.name, NAME_MAX - text.len());
        directory.join(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_condition_reads_back_and_the_longest_name_keeps_its_ends() {
        let queued = (Wholeness::Queued { position: u64::MAX, uid: u32::MAX }, Awaited::Nothing);
        for (condition, awaits) in MARKS.map(|mark| (mark.1, mark.2)).into_iter().chain([queued]) {
            let name = format!("=1.2={}.csv.gz", "é".repeat(121));
            let before = DiskName { id: Uuid::from_u128(7), condition, awaits, name };
            let on_disk = before.within(Path::new("")).into_os_string().into_string().unwrap();
            assert!(on_disk.len() <= NAME_MAX);
            let after = DiskName::parse(&on_disk).unwrap();
            assert!(after.name.starts_with("=1.2=é") && after.name.ends_with("é.csv.gz"));
            assert_eq!(after.within(Path::new("")), Path::new(&on_disk));
            assert_eq!(DiskName { name: before.name.clone(), ..after }, before);
        }
    }
}
