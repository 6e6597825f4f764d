//! Data directories: `current/`, a snapshot, a range of changes, and the partitions beneath them.

use std::sync::Arc;

use tarnfs_base::error::{ErrorKind, Result, bail};
use tarnfs_base::memory::memo_key;
use tarnfs_table::{Contents, DerivedFile, Selection, Table, ViewOrigin};
use tarnfs_view::render::{Form, TextStyle};
use tarnfs_view::{Changes, View, ViewForm, ViewKind};

use super::layout::DirectoryLayout;
use super::node::{Body, Node};
use super::one_file::OneFile;
use super::{LEVEL_MAX, NodeList};
use crate::warehouse::OpenTable;

// A table's serial number, and the id of its changes.
memo_key!(ChangesKey(u64, &'a str) => Contents);

/// The rows that a data directory shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ShownRows {
    Of(Selection),
    /// A range by snapshot ids.
    Changes {
        range: String,
        is_diff: bool,
    },
}

#[derive(Clone)]
pub struct DataDirectory {
    table: Arc<OpenTable>,
    kind: ViewKind,
    /// The path it was reached by. The kernel allows a directory only one.
    reached_by: String,
    rows: ShownRows,
    /// The snapshot's time, if the rows are of one snapshot for good.
    time_ms: Option<i64>,
    /// The partition directories that lead here.
    path: Vec<String>,
    flat: bool,
    form: ViewForm,
}

/// What a suffix on a data directory's name asks for.
#[derive(Clone, Copy)]
pub enum Suffix {
    Views { flat: bool, form: ViewForm },
    OneFile(Form),
}

impl Suffix {
    /// The readings of a name: as it is, then as a stem with a suffix.
    pub fn readings(name: &str) -> impl Iterator<Item = (&str, Option<Self>)> {
        let views = |stem, flat, form| Some((stem, Some(Self::Views { flat, form })));
        let suffixed = name.rsplit_once('.').and_then(|(stem, suffix)| match suffix {
            "flat" => views(stem, true, ViewForm::Plain),
            "hive" => views(stem, false, ViewForm::Hive),
            other => Some((stem, Some(Self::OneFile(Form::from_suffix(other)?)))),
        });
        let both = name.strip_suffix(".flat.hive").and_then(|it| views(it, true, ViewForm::Hive));
        std::iter::once((name, None)).chain(suffixed).chain(both)
    }
}

/// Whether a name has the form of a view's or of a partition's.
pub fn is_listable(name: &str) -> bool {
    tarnfs_view::origin(name).is_some() || name.contains('=')
}

impl DataDirectory {
    pub fn new(
        table: &Arc<OpenTable>,
        kind: ViewKind,
        reached_by: String,
        rows: ShownRows,
        time_ms: Option<i64>,
    ) -> Self {
        Self {
            table: table.clone(),
            kind,
            reached_by,
            rows,
            time_ms,
            path: Vec::new(),
            flat: false,
            form: ViewForm::Plain,
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.time_ms.is_some()
    }

    /// How many partition directories lead here.
    pub fn depth(&self) -> usize {
        self.path.len()
    }

    pub fn time_ms(&self) -> Option<i64> {
        self.time_ms
    }

    /// This directory, or the other form of it that a suffix asks for.
    pub fn node(self, suffix: Option<Suffix>) -> Result<Node> {
        let table = self.table.clone();
        let directory = match suffix {
            None => self,
            Some(Suffix::Views { flat, form }) => Self {
                // `current.hive/dt=1` and `current/dt=1.hive` are two paths to the same views.
                reached_by: format!("{}/{}.{form:?}", self.reached_by, self.path.len()),
                flat,
                // Everything beneath a `.hive` directory has that form.
                form: if self.form == ViewForm::Hive { self.form } else { form },
                ..self
            },
            Some(Suffix::OneFile(form)) => return self.one_file(form),
        };
        let identity = (
            directory.reached_by.clone(),
            directory.rows.clone(),
            directory.path.clone(),
            directory.flat,
            directory.time_ms,
        );
        Ok(Node::new(Some(&table), identity, Body::Data(Arc::new(directory))))
    }

    pub fn list(&self) -> Result<NodeList> {
        let table = self.table.table()?;
        let (layout, snapshot) = (self.layout_of(&table, None)?, self.snapshot(&*table));
        // A superseded partition stays, empty, so that the paths through it keep opening.
        let Some(directory) = layout.directory(self.levels()) else { return Ok(Vec::new()) };
        if let Some(name) = directory.children.keys().find(|name| name.len() > LEVEL_MAX) {
            bail!(
                Unsupported,
                "the partition {name:.40}... has a name of {} bytes, and a directory's may have \
                 {LEVEL_MAX}; read the .flat form instead",
                name.len()
            );
        }
        let partitions =
            directory.children.keys().map(|name| Ok((name.clone(), self.child(name).node(None)?)));
        let views = layout.views(directory).iter().map(|(name, view)| {
            Ok((name.clone(), self.view(name, view.clone()).in_snapshot(snapshot)))
        });
        partitions.chain(views).collect()
    }

    pub fn lookup(&self, name: &str) -> Result<Option<Node>> {
        if !is_listable(name) {
            return Ok(None);
        }
        let table = self.table.table()?;
        for (stem, suffix) in Suffix::readings(name) {
            if let Some(node) = self.find(&*self.layout_of(&table, Some(stem))?, stem, suffix)? {
                return Ok(Some(node.in_snapshot(self.snapshot(&*table))));
            }
        }
        if self.is_fixed() && !(table.has_open_snapshots() && matches!(self.rows, ShownRows::Of(_)))
        {
            return Ok(None);
        }
        // The table may have had no snapshot at all when this was listed.
        let empty = self.layout_of(&table, Some(name))?.empty_view();
        if self.levels().is_empty() && empty.name() == name {
            return Ok(Some(self.view(name, Arc::new(empty))));
        }
        self.find_superseded(&*table, name, tarnfs_view::origin(name))
    }

    fn find(
        &self,
        layout: &DirectoryLayout,
        name: &str,
        suffix: Option<Suffix>,
    ) -> Result<Option<Node>> {
        let Some(directory) = layout.directory(self.levels()) else { return Ok(None) };
        if directory.children.contains_key(name) {
            return self.child(name).node(suffix).map(Some);
        }
        let view = layout.views(directory).get(name).filter(|_| suffix.is_none());
        Ok(view.map(|view| self.view(name, view.clone())))
    }

    /// Looks for a name in what this directory has shown within the table's grace period.
    fn find_superseded(
        &self,
        table: &dyn Table,
        name: &str,
        origin: Option<ViewOrigin>,
    ) -> Result<Option<Node>> {
        let since_ms = self.table.env().clock.ago_ms(table.description().grace()?);
        for contents in table.former(since_ms, origin) {
            let contents = match contents {
                // Another engine has expired that snapshot.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other?,
            };
            let layout = self.layout(contents)?;
            for (stem, suffix) in Suffix::readings(name) {
                // One file is never listed, and has no paths through it.
                if !matches!(suffix, Some(Suffix::OneFile(_)))
                    && let Some(node) = self.find(&layout, stem, suffix)?
                {
                    return Ok(Some(node));
                }
            }
        }
        Ok(None)
    }

    fn one_file(&self, form: Form) -> Result<Node> {
        let table = self.table.table()?;
        let layout = self.layout_of(&table, None)?;
        let slices = layout
            .directory(&self.path)
            .map(|directory| directory.all_slices())
            .unwrap_or_default();
        let modified_ms =
            self.time_ms.or(table.current().map(|snapshot| snapshot.time_ms)).unwrap_or(0);
        let file = OneFile::new(
            self.table.env().clone(),
            form,
            TextStyle::of(table.description())?,
            layout.contents.schema.clone(),
            slices,
            modified_ms,
        )?;
        let node = Node::new(
            Some(&self.table),
            (file.key().to_owned(), modified_ms),
            Body::File(Arc::new(file)),
        )
        .in_snapshot(self.snapshot(&*table));
        // Even a snapshot's CSV changes with the table's properties.
        Ok(if self.is_fixed() && form != Form::Csv { node } else { node.passing() })
    }

    /// The id of the snapshot whose rows it shows, or at which its changes end.
    fn snapshot<'a>(&'a self, table: &'a dyn Table) -> Option<&'a str> {
        match &self.rows {
            ShownRows::Of(Selection::Snapshot(id)) => Some(id),
            ShownRows::Of(_) => table.current().map(|snapshot| &*snapshot.id),
            ShownRows::Changes { range, .. } => range.rsplit("..").next(),
        }
    }

    /// A layout that has all of this directory, or at least its entry `name`.
    fn layout_of(
        &self,
        table: &Arc<dyn Table>,
        name: Option<&str>,
    ) -> Result<Arc<DirectoryLayout>> {
        let child = name.filter(|name| !self.flat && name.contains('='));
        self.layout(self.contents(table, self.path.first().map(String::as_str).or(child))?)
    }

    /// The slices that it shows, or at least those beneath a top-level partition directory.
    fn contents(&self, table: &Arc<dyn Table>, beneath: Option<&str>) -> Result<Arc<Contents>> {
        let env = self.table.env();
        match &self.rows {
            ShownRows::Of(selection) => match beneath {
                Some(directory) => table.contents_beneath(selection, directory),
                None => table.contents(selection),
            },
            ShownRows::Changes { range, is_diff } => {
                let changes = Changes::parse(env, table, range)?.as_diff(*is_diff);
                env.memory.memo(&ChangesKey(self.table.serial(), &changes.id()), || {
                    let contents = changes.contents()?;
                    // Unread changes keep a version of the table's metadata alive.
                    let weight = (contents.slices.len() + table.snapshots().len()) * 1024;
                    Ok((contents, weight))
                })
            }
        }
    }

    fn layout(&self, contents: Arc<Contents>) -> Result<Arc<DirectoryLayout>> {
        DirectoryLayout::of(
            self.table.env(),
            self.kind,
            self.form,
            contents,
            self.flat.then_some(&self.path),
        )
    }

    /// Where this directory is within its layout.
    fn levels(&self) -> &[String] {
        if self.flat { &[] } else { &self.path }
    }

    fn child(&self, name: &str) -> Self {
        Self { path: [&self.path[..], &[name.to_owned()]].concat(), ..self.clone() }
    }

    /// A view's name fixes its bytes, so every directory that has it shares one inode.
    fn view(&self, name: &str, view: Arc<View>) -> Node {
        Node::new(Some(&self.table), ("view", name), Body::File(view))
    }
}
