//! The `[[route]]` sections of a configuration file, which say where each source table's events go.

use serde::Deserialize;
use wildmatch::WildMatch;

use tarnfs_base::error::{Result, bail, err};
use tarnfs_input::SourceTable;
use tarnfs_table::TableFormat;

use crate::warehouse::{Warehouse, WarehouseEntry};

const PLACEHOLDERS: [&str; 3] = ["{database}", "{schema}", "{table}"];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    from: String,
    to: Option<String>,
    /// Whether the events are left out.
    #[serde(default)]
    skip: bool,
    /// Whether a table that is missing is made from its events.
    #[serde(default)]
    pub create: bool,
    /// The format of such a table.
    pub format: Option<TableFormat>,
    /// The key of such a table, where its events do not name one.
    #[serde(default)]
    pub key: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Routes(Vec<Route>);

impl Routes {
    pub fn parse(sections: toml::Value) -> Result<Self> {
        let routes: Vec<Route> = sections
            .try_into()
            .map_err(|error: toml::de::Error| err!(Invalid, "[[route]]: {}", error.message()))?;
        routes.iter().try_for_each(|route| {
            route
                .check()
                .map_err(|error| error.context(format_args!("the route from {:?}", route.from)))
        })?;
        Ok(Self(routes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first route that matches a source table.
    pub fn find(&self, source: &SourceTable) -> Result<&Route> {
        self.0.iter().find(|route| source.matches(&route.from)).ok_or_else(|| {
            err!(
                Invalid,
                "no route matches {:?}; add a [[route]] for it, with skip = true to leave it out",
                source.name()
            )
        })
    }

    /// Whether some route may lead to the table at a path.
    pub fn lead_to(&self, path: &[String]) -> bool {
        self.0.iter().any(|route| route.leads_to(path))
    }

    /// Whether a route sends source tables of any name to the table at a path, as shards are merged.
    pub fn merge_into(&self, path: &[String]) -> bool {
        let merges = |route: &&Route| route.to.iter().all(|to| !to.contains("{table}"));
        self.0.iter().filter(merges).any(|route| route.leads_to(path))
    }

    /// The paths in a warehouse that some route may lead to. Not all of them are tables.
    pub fn paths(&self, warehouse: &Warehouse) -> Result<Vec<Vec<String>>> {
        let mut all = Vec::new();
        for patterns in self.0.iter().filter_map(Route::patterns) {
            let mut paths = vec![Vec::new()];
            for pattern in patterns {
                let mut inner = Vec::new();
                for path in paths {
                    let names = match pattern.contains('*') {
                        false => vec![pattern.clone()],
                        true if matches!(
                            warehouse.find(&path)?,
                            Some(WarehouseEntry::Namespace)
                        ) =>
                        {
                            warehouse.list(&path)?
                        }
                        true => Vec::new(),
                    };
                    let names =
                        names.into_iter().filter(|name| WildMatch::new(&pattern).matches(name));
                    inner.extend(names.map(|name| [&path[..], &[name]].concat()));
                }
                paths = inner;
            }
            all.extend(paths);
        }
        all.sort();
        all.dedup();
        Ok(all)
    }
}

impl Route {
    fn check(&self) -> Result<()> {
        match self.patterns() {
            None if self.skip => Ok(()),
            Some(_) if self.skip => bail!(Invalid, "it has both `to` and `skip`"),
            None => bail!(Invalid, "give it `to`, the table's path in the mount"),
            Some(patterns)
                if patterns.iter().any(|it| it.contains(['{', '}']))
                    || self.to.iter().any(|it| it.contains('*')) =>
            {
                bail!(Invalid, "`to` may hold only {} in place of a name", PLACEHOLDERS.join(", "))
            }
            Some(patterns) => check_names(&patterns),
        }
    }

    fn leads_to(&self, path: &[String]) -> bool {
        self.patterns().is_some_and(|patterns| {
            patterns.len() == path.len()
                && patterns.iter().zip(path).all(|(it, name)| WildMatch::new(it).matches(name))
        })
    }

    /// The parts of `to`, with `*` for each placeholder.
    fn patterns(&self) -> Option<Vec<String>> {
        let to = PLACEHOLDERS.iter().fold(self.to.clone()?, |to, it| to.replace(it, "*"));
        Some(to.trim_matches('/').split('/').map(str::to_owned).collect())
    }

    /// The path of the table for a source table's events, unless they are skipped.
    pub fn destination(&self, source: &SourceTable) -> Result<Option<Vec<String>>> {
        let Some(to) = &self.to else { return Ok(None) };
        // MySQL's databases are what PostgreSQL calls schemas, and wal2json names no database.
        let (database, schema) = (source.database.as_ref(), source.schema.as_ref());
        let values = [database.or(schema), schema.or(database), Some(&source.table)];
        // Each piece ends with a placeholder, so a name that looks like one stays a name.
        let fill = |piece: &str| {
            let mut each = PLACEHOLDERS.iter().zip(values);
            let filled = each.find_map(|(it, value)| {
                Some(format!("{}{}", piece.strip_suffix(it)?, value.map_or("", String::as_str)))
            });
            filled.unwrap_or(piece.to_owned())
        };
        let parts = to.trim_matches('/').split('/');
        let path: Vec<String> =
            parts.map(|part| part.split_inclusive('}').map(fill).collect()).collect();
        check_names(&path).map(|()| Some(path))
    }
}

/// Refuses a path in which some name could not be that of one directory.
pub fn check_names(path: &[String]) -> Result<()> {
    let is_unfit = |name: &&String| {
        name.is_empty()
            || name.len() > 255
            || name.starts_with('.')
            || name.contains(|it: char| it == '/' || it.is_control())
    };
    path.iter().find(is_unfit).map_or(Ok(()), |name| {
        bail!(
            Invalid,
            "{name:?} cannot name a directory: use up to 255 bytes, with no slash, and no dot first"
        )
    })
}
