//! `lookup/COLUMN=VALUE.csv`: the rows of the table now that have some values.

use std::sync::Arc;

use tarnfs_base::error::{ErrorKind, Result};
use tarnfs_table::{Condition, Selection, parse_level};
use tarnfs_view::render::{Form, TextStyle};

use super::node::{Body, Node};
use super::one_file::OneFile;
use super::{NodeList, text_node};
use crate::warehouse::{OpenTable, Warehouse};

const README: &str = "README";

/// `lookup/`, or a directory beneath it, by the columns and values on the way there.
#[derive(Clone, Default, Hash)]
pub struct LookupDirectory(Vec<(String, Option<String>)>);

impl LookupDirectory {
    pub fn list(&self, open: &Arc<OpenTable>) -> NodeList {
        let readme =
            || (README.to_owned(), text_node(Some(open), include_str!("readme/lookup.txt")));
        self.0.is_empty().then(readme).into_iter().collect()
    }

    /// A name that ends in a form's suffix is the file, and any other is a further level.
    pub fn lookup(
        &self,
        warehouse: &Warehouse,
        open: &Arc<OpenTable>,
        name: &str,
    ) -> Result<Option<Node>> {
        let suffixed = name.rsplit_once('.');
        let file = suffixed.and_then(|(stem, suffix)| Some((stem, Form::from_suffix(suffix)?)));
        let Some(level) = parse_level(file.map_or(name, |(stem, _)| stem)) else {
            return Ok(self.list(open).pop().filter(|_| name == README).map(|(_, node)| node));
        };
        let values = [&self.0[..], &[level]].concat();
        let table = open.table()?;
        let (schema, zone) = (&table.description().schema, table.description().time_zone()?);
        match Condition::equal_to(&values, schema, zone) {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                warehouse.report(&open.name(), &error.context(format_args!("lookup of {name}")));
                return Ok(None);
            }
            other => other?,
        };
        let Some((_, form)) = file else {
            let directory = Self(values);
            let node =
                Node::new(Some(open), ("lookup", directory.clone()), Body::Lookup(directory));
            return Ok(Some(node.passing()));
        };
        let contents = table.contents(&Selection::Current)?;
        let modified_ms = table.current().map_or(0, |snapshot| snapshot.time_ms);
        let file = OneFile::new(
            open.env().clone(),
            form,
            TextStyle::of(table.description())?,
            contents.schema.clone(),
            contents.slices.clone(),
            modified_ms,
        )?;
        let (id, searched) = (format!("{values:?} in {zone}"), open.clone());
        let file = file.choosing(&id, move || {
            let condition = Condition::equal_to(&values, &contents.schema, zone)?;
            let columns = contents.schema.as_struct().fields();
            Ok(searched
                .search(&contents.schema, condition, columns)?
                .rows(&contents.levels, &contents.slices))
        });
        let identity = (file.key().to_owned(), modified_ms);
        let node = Node::new(Some(open), identity, Body::File(Arc::new(file)));
        Ok(Some(node.in_snapshot(table.current().map(|it| &*it.id)).passing()))
    }
}
