//! An Iceberg REST catalog. The server owns the metadata files: a commit is a list of updates,
//! with the conditions under which to apply them.

mod table;
#[cfg(test)]
mod tests;
mod vended;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use iceberg::TableCreation;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use tarnfs_base::error::{Context, ErrorKind, Result, bail, err};

use self::table::RestTable;
use crate::connect::{AllowedRoots, is_directory_name};
use crate::session::{Credentials, MAX_PAGES, Session};
use crate::{Catalog, CatalogEntry, MetadataPointer};

/// Servers differ on what a bare `+` or `;` in a path means, so all punctuation is encoded.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const DEFAULT_SEPARATOR: &str = "%1F";

pub struct RestCatalog {
    session: Arc<Session>,
    roots: AllowedRoots,
    /// Up to and including the server's prefix, with no slash at the end.
    base: String,
    /// Joins the levels of a namespace.
    separator: String,
}

#[derive(Deserialize)]
struct CatalogConfig {
    #[serde(default)]
    defaults: HashMap<String, serde_json::Value>,
    #[serde(default)]
    overrides: HashMap<String, serde_json::Value>,
}

/// One page of either listing.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ListingPage {
    namespaces: Option<Vec<Vec<String>>>,
    identifiers: Option<Vec<TableIdentifier>>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
struct TableIdentifier {
    name: String,
}

impl RestCatalog {
    pub(crate) fn connect(
        roots: AllowedRoots,
        uri: &str,
        warehouse: Option<&str>,
        credentials: Credentials,
    ) -> Result<Self> {
        let oauth_url = |version_1: &str| parse(&format!("{version_1}/oauth/tokens"));
        let mut version_1 = api_root(uri)?;
        let mut session = Session::new(roots.env.clone(), credentials, oauth_url(&version_1)?)?;

        let query =
            warehouse.map(|name| format!("?warehouse={}", encode(name))).unwrap_or_default();
        let reply = session.get(&parse(&format!("{version_1}/config{query}"))?, None);
        let configuration: CatalogConfig = reply.and_then(|reply| reply.json()).context(uri)?;
        if let Some(moved) = configuration.overrides.get("uri").and_then(|uri| uri.as_str()) {
            version_1 = api_root(moved).context("the catalog's uri override")?;
            if uri.starts_with("https:") && parse(moved)?.scheme() != "https" {
                bail!(Denied, "the catalog's uri override is {moved}, which is not encrypted");
            }
            session.set_default_oauth_url(oauth_url(&version_1)?);
        }
        let setting =
            |key| configuration.overrides.get(key).or(configuration.defaults.get(key))?.as_str();
        // Both settings come already encoded for a path.
        let prefix = setting("prefix").unwrap_or_default().trim_matches('/');
        let separator = setting("namespace-separator").unwrap_or(DEFAULT_SEPARATOR);
        Ok(Self {
            base: format!("{version_1}/{prefix}").trim_end_matches('/').to_owned(),
            separator: percent_decode_str(separator).decode_utf8_lossy().into_owned(),
            session: Arc::new(session),
            roots,
        })
    }

    fn is_addressable(&self, path: &[String]) -> bool {
        let namespace = path.split_last().map_or(path, |(_, namespace)| namespace);
        path.iter().all(|name| is_directory_name(name))
            && !namespace.iter().any(|level| level.contains(&self.separator))
    }

    /// A table's namespace and name.
    fn identifier<'a>(&self, path: &'a [String]) -> Result<(&'a [String], &'a String)> {
        match path.split_last().filter(|_| self.is_addressable(path)) {
            Some((name, namespace @ [_, ..])) => Ok((namespace, name)),
            _ => bail!(Invalid, "name a catalog's table as NAMESPACE.TABLE"),
        }
    }

    fn namespace_url(&self, namespace: &[String]) -> String {
        format!("{}/namespaces/{}", self.base, encode(&namespace.join(&self.separator)))
    }

    fn table_url(&self, namespace: &[String], name: &str) -> String {
        format!("{}/tables/{}", self.namespace_url(namespace), encode(name))
    }

    fn table(&self, namespace: &[String], name: &str) -> Result<Arc<dyn MetadataPointer>> {
        let url = parse(&self.table_url(namespace, name))?;
        let identifier = json!({"namespace": namespace, "name": name});
        Ok(Arc::new(RestTable::new(self.session.clone(), self.roots.clone(), url, identifier)))
    }

    /// Asks with GET, since not every server takes HEAD.
    fn exists(&self, url: &str) -> Result<bool> {
        match self.session.get(&parse(url)?, None) {
            Err(error) if is_absence(error.kind()) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    fn pages(&self, first: &str, mut visit: impl FnMut(ListingPage)) -> Result<()> {
        let (mut url, mut seen) = (parse(first)?, HashSet::new());
        let joiner = if url.query().is_some() { '&' } else { '?' };
        while seen.len() < MAX_PAGES {
            let mut page: ListingPage = self.session.get(&url, None)?.json()?;
            let next = page.next_page_token.take().filter(|token| !token.is_empty());
            visit(page);
            let Some(next) = next else { return Ok(()) };
            url = parse(&format!("{first}{joiner}pageToken={}", encode(&next)))?;
            if !seen.insert(next) {
                break;
            }
        }
        bail!(Limit, "the catalog's listing repeats a page, or has over {MAX_PAGES} of them")
    }

    fn ensure_namespace(&self, namespace: &[String]) -> Result<()> {
        let Some((_, parent)) = namespace.split_last() else { return Ok(()) };
        match self.exists(&self.namespace_url(namespace)) {
            Ok(false) => {}
            // The right to create a table does not imply the right to look at its namespace.
            Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
            _ => return Ok(()),
        }
        self.ensure_namespace(parent)?;
        let url = parse(&format!("{}/namespaces", self.base))?;
        match self.session.post(&url, &json!({"namespace": namespace, "properties": {}})) {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// The names of the tables in a namespace.
    fn tables(&self, namespace: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if !namespace.is_empty() {
            self.pages(&format!("{}/tables", self.namespace_url(namespace)), |page| {
                names.extend(page.identifiers.into_iter().flatten().map(|table| table.name));
            })?;
        }
        Ok(names)
    }

    /// The names of the namespaces directly inside a namespace.
    fn namespaces(&self, parent: &[String]) -> Result<Vec<String>> {
        let mut url = format!("{}/namespaces", self.base);
        if !parent.is_empty() {
            url = format!("{url}?parent={}", encode(&parent.join(&self.separator)));
        }
        // A server that has no nested namespaces may ignore `parent`, or refuse it.
        let child = |path: Vec<String>| path.strip_prefix(parent)?.first().cloned();
        let mut names = Vec::new();
        let collect = |page: ListingPage| {
            names.extend(page.namespaces.into_iter().flatten().filter_map(child))
        };
        match self.pages(&url, collect) {
            Err(error) if parent.is_empty() || !is_absence(error.kind()) => Err(error),
            _ => Ok(names),
        }
    }

    /// Whether `url` names something. A server may answer 403 whether or not it does, so as to
    /// give nothing away, and then `name` exists if the parent's listing shows it.
    fn exists_or_is_listed(
        &self,
        url: &str,
        name: &String,
        listing: impl FnOnce() -> Result<Vec<String>>,
    ) -> Result<bool> {
        match self.exists(url) {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(listing()?.contains(name)),
            answer => answer,
        }
    }
}

impl Catalog for RestCatalog {
    fn list(&self, namespace: &[String]) -> Result<Vec<String>> {
        // Tables and namespaces are listed under separate rights, and either alone is of use.
        let names = match (self.tables(namespace), self.namespaces(namespace)) {
            (Ok(names), Err(error)) | (Err(error), Ok(names))
                if error.kind() == ErrorKind::Denied && !names.is_empty() =>
            {
                names
            }
            (tables, namespaces) => [tables?, namespaces?].concat(),
        };
        let names: BTreeSet<_> = names.into_iter().filter(|name| is_directory_name(name)).collect();
        Ok(names.into_iter().collect())
    }

    fn find(&self, path: &[String]) -> Result<Option<CatalogEntry>> {
        let Some((name, parent)) = path.split_last() else {
            return Ok(Some(CatalogEntry::Namespace));
        };
        if !self.is_addressable(path) {
            return Ok(None);
        }
        // `snapshots=refs` leaves the history out of a reply that is not read.
        let table_url = format!("{}?snapshots=refs", self.table_url(parent, name));
        let is_table = match parent {
            [] => Ok(false),
            _ => self.exists_or_is_listed(&table_url, name, || self.tables(parent)),
        };
        match is_table {
            Ok(true) => return Ok(Some(CatalogEntry::Iceberg(self.table(parent, name)?))),
            Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
            _ => {}
        }
        let is_namespace = !name.contains(&self.separator)
            && self
                .exists_or_is_listed(&self.namespace_url(path), name, || self.namespaces(parent))?;
        if is_namespace { Ok(Some(CatalogEntry::Namespace)) } else { is_table.map(|_| None) }
    }

    fn create(&self, path: &[String], table: TableCreation) -> Result<Arc<dyn MetadataPointer>> {
        let (namespace, name) = self.identifier(path)?;
        self.ensure_namespace(namespace)?;
        let mut properties = table.properties;
        properties.insert("format-version".to_owned(), (table.format_version as u8).to_string());
        // Binding gives the partition fields their ids, which some servers insist on.
        let spec = table.partition_spec.unwrap_or_default().bind(table.schema.clone())?;
        let mut request = json!({"name": name, "schema": table.schema, "partition-spec": spec, "properties": properties});
        if let Some(order) = table.sort_order {
            request["write-order"] = json!(order);
        }
        if let Some(location) = table.location {
            request["location"] = json!(location);
        }
        match self
            .session
            .post(&parse(&format!("{}/tables", self.namespace_url(namespace)))?, &request)
        {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                bail!(AlreadyExists, "{} already exists", path.join("."))
            }
            reply => reply.and_then(|_| self.table(namespace, name)),
        }
    }

    fn rename(&self, from: &[String], to: &[String]) -> Result<()> {
        let ((namespace, name), (new_namespace, new_name)) =
            (self.identifier(from)?, self.identifier(to)?);
        self.ensure_namespace(new_namespace)?;
        let request = json!({
            "source": {"namespace": namespace, "name": name},
            "destination": {"namespace": new_namespace, "name": new_name},
        });
        match self.session.post(&parse(&format!("{}/tables/rename", self.base))?, &request) {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                bail!(AlreadyExists, "{} already exists", to.join("."))
            }
            reply => reply.map(drop),
        }
    }

    fn forget(&self, path: &[String]) -> Result<()> {
        let (namespace, name) = self.identifier(path)?;
        let url = format!("{}?purgeRequested=false", self.table_url(namespace, name));
        self.session.delete(&parse(&url)?)
    }
}

/// A server answers 400 for a name that it could not hold, such as a nested namespace.
fn is_absence(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::NotFound | ErrorKind::Invalid)
}

/// The URL beneath which a catalog's address has version 1 of the protocol.
fn api_root(uri: &str) -> Result<String> {
    let given = parse(uri)?;
    if !given.username().is_empty() || given.password().is_some() || given.query().is_some() {
        bail!(
            Invalid,
            "a catalog's address must hold no user, password or query; set TARNFS_CATALOG_TOKEN or TARNFS_CATALOG_CREDENTIAL"
        );
    }
    Ok(format!("{}/v1", uri.trim_end_matches('/')))
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

fn parse(url: &str) -> Result<Url> {
    Url::parse(url).map_err(|cause| err!(Invalid, "the catalog's address is not a URL: {cause}"))
}
