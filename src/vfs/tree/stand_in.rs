//! Stand-ins: what a name shows while its table cannot be read.
//!
//! Hadoop, DuckDB and shell globs take a failed `stat` or listing to mean that nothing is there, and
//! go on to give too few rows. None of them ignores a file that fails to open. So a name that may
//! lead to rows never fails to resolve: it leads to a file that cannot be opened instead.

use std::sync::Arc;

use tarnfs_base::error::{Error, ErrorKind, Result, bail};
use tarnfs_table::Level;
use tarnfs_view::render::Form;

use super::file::{FileContent, TreeFile};
use super::node::{Attributes, Body, Node};
use super::{NodeList, data};
use crate::warehouse::OpenTable;

/// The file that a directory lists in place of the entries that it could not find.
const FILE: &str = "unreadable.parquet";
/// The end of a stand-in directory's name. No real name has two `=`, and so no reader takes it for
/// a partition value that a filter can rule out.
const DIRECTORY_END: &str = "==unreadable";

#[derive(Clone)]
pub struct StandIn {
    table: Arc<OpenTable>,
    /// How many partition levels lie above the names in this directory.
    depth: usize,
    cause: Error,
}

impl StandIn {
    /// The stand-in for a data directory that failed. Other directories have none.
    pub fn for_directory(directory: &Node, cause: &Error) -> Option<Self> {
        let depth = match &directory.body {
            Body::Data(data) => data.depth(),
            Body::StandIn(stand_in) => stand_in.depth,
            _ => return None,
        };
        Some(Self { table: directory.table.clone()?, depth, cause: cause.clone() })
    }

    /// The stand-in for a name whose lookup failed, if the name may lead to rows.
    pub fn for_name(parent: &Node, name: &str, cause: &Error) -> Option<Node> {
        let table = parent.table.clone().filter(|_| cause.kind() != ErrorKind::Invalid)?;
        let top = Self { table, depth: 0, cause: cause.clone() };
        match &parent.body {
            Body::Data(_) => Some(Self::for_directory(parent, cause)?.child(name)),
            // A script that resolves the link to pin a snapshot must not get a name that works later.
            Body::Refs if !names_a_file(name) => {
                let link = Body::Link(format!("../snapshots/{DIRECTORY_END}"));
                Some(Node::new(Some(&top.table), DIRECTORY_END, link).passing())
            }
            Body::Snapshots | Body::AsOf | Body::Changes { .. } => Some(top.node(name)),
            _ => (name != FILE && names_a_file(name)).then(|| top.node(name)),
        }
    }

    /// Fails for a name that only a stand-in has. A reader may come to it after the table has
    /// recovered, or through another mount, and must still not find it missing.
    pub fn refuse_own_name(name: &str) -> Result<()> {
        if name == FILE || name.ends_with(DIRECTORY_END) {
            bail!(Io, "this stands for rows that could not be listed; list them again");
        }
        Ok(())
    }

    pub fn cause(&self) -> &Error {
        &self.cause
    }

    /// The file, and a directory for the next partition level, for globs of a fixed depth.
    pub fn entries(&self) -> NodeList {
        let level =
            self.table.last_seen().and_then(|seen| seen.partitioning.get(self.depth).cloned());
        let directory = level.map(|name| {
            Level { name, column: None }.directory(Some("")).replace('=', DIRECTORY_END)
        });
        let names = directory.into_iter().chain([FILE.to_owned()]);
        names.map(|name| (name.clone(), self.child(&name))).collect()
    }

    pub fn lookup(&self, name: &str) -> Option<Node> {
        (name == FILE || data::is_listable(name)).then(|| self.child(name))
    }

    fn child(&self, name: &str) -> Node {
        Self { depth: self.depth + 1, ..self.clone() }.node(name)
    }

    fn node(&self, name: &str) -> Node {
        let this = Arc::new(self.clone());
        let body = if names_a_file(name) { Body::File(this) } else { Body::StandIn(this) };
        Node::new(Some(&self.table), ("stand-in", name, self.cause.to_string()), body).passing()
    }
}

/// A name such as `source=a.csv` may be a partition, so it counts as a directory.
fn names_a_file(name: &str) -> bool {
    let suffix = name.rsplit_once('.').and_then(|(_, suffix)| Form::from_suffix(suffix));
    suffix.is_some() && !name.contains('=')
}

impl TreeFile for StandIn {
    fn cheap_attributes(&self) -> Result<Option<Attributes>> {
        Ok(None)
    }

    fn attributes(&self) -> Result<Attributes> {
        Err(self.cause.clone())
    }

    fn open(&self) -> Result<Box<dyn FileContent>> {
        Err(self.cause.clone())
    }
}
