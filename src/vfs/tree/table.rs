//! A table's directory, and the five beneath it that name snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_base::properties::SettingGroup;
use tarnfs_input::INBOX_PREFIX;
use tarnfs_table::{Selection, Snapshot, Table, TableFormat, snapshot_at};
use tarnfs_view::render::Form;
use tarnfs_view::{Changes, ViewKind};

use super::data::{DataDirectory, ShownRows, Suffix};
use super::exchange::{self, ReceiptDirectory};
use super::node::{Body, InboxArea, Node};
use super::{NodeList, reports, text_node};
use crate::vfs::inbox::StateDirectory;
use crate::warehouse::{Audience, OpenTable, Warehouse};

const README: &str = "README";
/// What a table's directory lists, beside the reports.
const NAMES: &[&str] = &[
    README,
    "as-of",
    "changes",
    "current",
    "diff",
    "inbox",
    "lookup",
    "read-optimized",
    "refs",
    "rejected",
    "snapshots",
];

pub const LIST_FORMS: &str = "tarnfs.list-forms";

/// The one-file forms of `current/` that a table lists, for clients that open only what they see.
pub fn listed_forms(properties: &BTreeMap<String, String>) -> Result<BTreeSet<String>> {
    let form = |suffix: &str| Form::from_suffix(suffix).map(|_| format!("current.{suffix}"));
    let read = SettingGroup::new(properties, vec![String::new()]);
    Ok(read.list(LIST_FORMS, "a list of csv, jsonl, parquet and xlsx", form)?.into_iter().collect())
}

pub struct TableTree<'a> {
    pub warehouse: &'a Warehouse,
    pub state: &'a StateDirectory,
    pub open: &'a Arc<OpenTable>,
    pub kind: ViewKind,
}

impl TableTree<'_> {
    pub fn list(&self, directory: &Body) -> Result<NodeList> {
        match directory {
            Body::Snapshots => {
                let entry = |snapshot: &Snapshot| {
                    Ok((
                        snapshot.name(),
                        self.snapshot("snapshots", &snapshot.name(), snapshot, None)?,
                    ))
                };
                let list = |table: &dyn Table| {
                    table.readable_snapshots()?.into_iter().map(entry).collect()
                };
                let seen = self.open.table()?;
                match list(&*seen) {
                    // Another writer's expiry has deleted what this version reads.
                    Err(_) if self.open.has_moved_from(&seen)? => list(&*self.open.table()?),
                    listed => listed,
                }
            }
            Body::Refs => self.links(),
            Body::AsOf | Body::Changes { .. } => {
                Ok(vec![(README.to_owned(), self.readme(directory))])
            }
            _ => {
                // A table that cannot be read still lists the table.json that says why.
                let table = self.open.table().ok();
                let reports = if table.is_some() { &reports::NAMES[..] } else { &["table.json"] };
                let properties = table.as_ref().map(|it| &it.description().properties);
                let forms = properties.and_then(|it| listed_forms(it).ok()).unwrap_or_default();
                let has_inbox_settings = properties
                    .is_some_and(|it| it.keys().any(|key| key.starts_with(INBOX_PREFIX)))
                    || !self.open.access().inboxes.is_empty();
                let optional = ["outbox"]
                    .into_iter()
                    .filter(|_| table.is_some())
                    .chain(has_inbox_settings.then_some("receipts"));
                let entry = |name: &str| {
                    self.in_table(name).transpose().map(|node| Ok((name.to_owned(), node?)))
                };
                let names = NAMES
                    .iter()
                    .chain(reports)
                    .copied()
                    .chain(optional)
                    .chain(forms.iter().map(String::as_str));
                names.filter_map(entry).collect()
            }
        }
    }

    pub fn lookup(&self, directory: &Body, name: &str) -> Result<Option<Node>> {
        match directory {
            Body::Place(_) => self.in_table(name),
            Body::AsOf | Body::Changes { .. } if name == README => Ok(Some(self.readme(directory))),
            Body::Refs
                if let Some((_, link)) =
                    self.links()?.into_iter().find(|(listed, _)| listed == name) =>
            {
                Ok(Some(link))
            }
            _ => self.named_rows(directory, name),
        }
    }

    fn in_table(&self, name: &str) -> Result<Option<Node>> {
        let body = match name {
            README => {
                return Ok(Some(text_node(Some(self.open), include_str!("readme/table.txt"))));
            }
            "as-of" => Body::AsOf,
            "changes" | "diff" => Body::Changes { is_diff: name == "diff" },
            "inbox" => Body::Area(InboxArea::Inbox),
            "lookup" => Body::Lookup(Default::default()),
            // Nothing can be removed from a read-only mount, so nothing could be acknowledged.
            "outbox"
                if self.open.settings().read_only || exchange::outboxes(self.open)?.is_empty() =>
            {
                return Ok(None);
            }
            "outbox" => Body::Outboxes,
            "receipts" => {
                let receipts = self.state.receipts(self.open.path());
                let audience = Audience::Senders;
                let body = Body::Receipts(ReceiptDirectory { receipts, is_top: true, audience });
                return Ok(Some(Node::new(Some(self.open), name, body).only_for(audience)));
            }
            "refs" => Body::Refs,
            "rejected" => Body::Area(InboxArea::Rejected),
            "snapshots" => Body::Snapshots,
            _ if reports::NAMES.contains(&name) => return reports::node(self.open, name).map(Some),
            _ => return self.latest_rows(name),
        };
        Ok(Some(Node::new(Some(self.open), name, body)))
    }

    fn latest_rows(&self, name: &str) -> Result<Option<Node>> {
        for (stem, suffix) in Suffix::readings(name) {
            let selection = match stem {
                "current" => Selection::Current,
                "read-optimized" if self.open.format() == TableFormat::Hudi => {
                    Selection::ReadOptimized
                }
                _ => continue,
            };
            return DataDirectory::new(
                self.open,
                self.kind,
                stem.to_owned(),
                ShownRows::Of(selection),
                None,
            )
            .node(suffix)
            .map(Some);
        }
        Ok(None)
    }

    /// A snapshot, time or range, with or without a suffix.
    fn named_rows(&self, directory: &Body, name: &str) -> Result<Option<Node>> {
        let (table, env) = (self.open.table()?, self.open.env());
        let mut missing = None;
        for (stem, suffix) in Suffix::readings(name) {
            let found = match directory {
                Body::AsOf => snapshot_at(&*table, stem, env.clock.now_ms())
                    .and_then(|snapshot| self.snapshot("as-of", stem, snapshot, suffix)),
                &Body::Changes { is_diff } => {
                    Changes::parse(env, &table, stem).and_then(|changes| {
                        let (rows, time_ms) = (
                            ShownRows::Changes { range: changes.range(), is_diff },
                            changes.end().time_ms,
                        );
                        DataDirectory::new(
                            self.open,
                            self.kind,
                            format!("{}/{stem}", if is_diff { "diff" } else { "changes" }),
                            rows,
                            Some(time_ms),
                        )
                        .node(suffix)
                    })
                }
                _ => match (table.find(stem), directory) {
                    (Some(snapshot), Body::Snapshots) if snapshot.name() == stem => {
                        return self.snapshot("snapshots", stem, snapshot, suffix).map(Some);
                    }
                    (Some(snapshot), Body::Snapshots) => {
                        self.snapshot("snapshots", stem, snapshot, suffix)
                    }
                    (Some(snapshot), _) if suffix.is_some() => {
                        self.snapshot("refs", stem, snapshot, suffix)
                    }
                    _ => continue,
                },
            };
            match found {
                Err(error) if error.kind() == ErrorKind::NotFound => missing = Some(error),
                other => return other.map(|node| Some(node.passing())),
            }
        }
        // Shells and readers also ask for names such as `.git` and `_SUCCESS`.
        if let Some(error) = missing.filter(|_| name.contains(|it: char| it.is_ascii_digit())) {
            self.warehouse.report(&self.open.name(), &error);
        }
        Ok(None)
    }

    fn snapshot(
        &self,
        directory: &str,
        name: &str,
        snapshot: &Snapshot,
        suffix: Option<Suffix>,
    ) -> Result<Node> {
        let rows = ShownRows::Of(Selection::Snapshot(snapshot.id.clone()));
        DataDirectory::new(
            self.open,
            self.kind,
            format!("{directory}/{name}"),
            rows,
            Some(snapshot.time_ms),
        )
        .node(suffix)
    }

    fn links(&self) -> Result<NodeList> {
        let table = self.open.table()?;
        let link = |(name, id): (String, String)| {
            let target = format!("../snapshots/{}", table.find(&id)?.name());
            // Iceberg allows a slash in a branch's name.
            let name = name.replace('/', "%2F");
            let node =
                Node::new(Some(self.open), ("ref", &name, &target), Body::Link(target.clone()));
            super::is_file_name(&name).then(|| (name, node.passing()))
        };
        Ok(table.refs().into_iter().filter_map(link).collect())
    }

    fn readme(&self, directory: &Body) -> Node {
        let text = match directory {
            Body::AsOf => include_str!("readme/as-of.txt"),
            Body::Changes { is_diff: true } => include_str!("readme/diff.txt"),
            _ => include_str!("readme/changes.txt"),
        };
        text_node(Some(self.open), text)
    }
}
