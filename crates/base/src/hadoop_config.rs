//! The XML files that configure Hadoop's and Hive's clients, read by Hadoop's rules: with
//! `xi:include`, entities, `<final>` and `${variable}`.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use roxmltree::{Document, Node, ParsingOptions};

use crate::error::{Context, Result, bail, err};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_ENTITIES: usize = 64;
/// Ends a file that includes itself.
const MAX_INCLUDE_DEPTH: usize = 16;
/// Ends a setting that names itself.
const MAX_SUBSTITUTIONS: usize = 64;

/// Where one program's files are: the variable that names their directory, then the variable that
/// names its installation and the directory in that, then where distributions put them.
struct SearchPath {
    directory_variable: &'static str,
    home: (&'static str, &'static str),
    usual: &'static str,
}

const HADOOP: SearchPath = SearchPath {
    directory_variable: "HADOOP_CONF_DIR",
    home: ("HADOOP_HOME", "etc/hadoop"),
    usual: "/etc/hadoop/conf",
};
const HIVE: SearchPath = SearchPath {
    directory_variable: "HIVE_CONF_DIR",
    home: ("HIVE_HOME", "conf"),
    usual: "/etc/hive/conf",
};

#[derive(Default)]
pub struct HadoopConfig {
    /// As written, with their variables.
    values: BTreeMap<String, String>,
    /// The settings that a later file may not change.
    finals: BTreeSet<String>,
}

impl HadoopConfig {
    /// `core-site.xml` and `hdfs-site.xml`.
    pub fn for_hdfs() -> Result<Self> {
        let (mut config, directories) = (Self::default(), HADOOP.directories()?);
        config.add_first("core-site.xml", &directories)?;
        config.add_first("hdfs-site.xml", &directories)?;
        Ok(config)
    }

    /// `core-site.xml`, `hive-site.xml` and `metastore-site.xml`. Many sites keep Hive's files
    /// with Hadoop's.
    pub fn for_metastore() -> Result<Self> {
        let (hadoop, hive) = (HADOOP.directories()?, HIVE.directories()?);
        let mut config = Self::default();
        config.add_first("core-site.xml", hadoop.iter().chain(&hive))?;
        let mut directories = [hive, hadoop].concat();
        // A directory that the user named comes before one that merely exists.
        directories.sort_by_key(|directory| directory == Path::new(HIVE.usual));
        config.add_first("hive-site.xml", &directories)?;
        config.add_first("metastore-site.xml", &directories)?;
        Ok(config)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// A setting's value, with its variables replaced. One that is not defined is an error.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        let Some(mut value) = self.values.get(name).cloned() else { return Ok(None) };
        for _ in 0..=MAX_SUBSTITUTIONS {
            // The innermost variable comes first, since it may be part of another's name.
            let innermost = value.match_indices('}').find_map(|(end, _)| {
                let (before, variable) = value[..end].rsplit_once("${")?;
                Some((before, variable, &value[end + 1..]))
            });
            let Some((before, variable, after)) = innermost else {
                return Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()));
            };
            let Some(replacement) = self.variable(variable) else {
                bail!(Invalid, "the setting {name} uses ${{{variable}}}, which is not defined");
            };
            value = format!("{before}{replacement}{after}");
        }
        bail!(Invalid, "the setting {name} has over {MAX_SUBSTITUTIONS} variables, or names itself")
    }

    /// Whether `hadoop.security.authentication` asks for Kerberos.
    pub fn uses_kerberos(&self) -> Result<bool> {
        const NAME: &str = "hadoop.security.authentication";
        match self.get(NAME)?.map(|value| value.to_lowercase()).as_deref() {
            None | Some("simple") => Ok(false),
            Some("kerberos") => Ok(true),
            Some(other) => bail!(Unsupported, "{NAME} is {other}; tarnfs has simple and kerberos"),
        }
    }

    fn variable(&self, name: &str) -> Option<String> {
        let environment = |name: &str| std::env::var(name).ok();
        let Some(name) = name.strip_prefix("env.") else {
            // These two are Java's system properties.
            return match name {
                "user.name" => Some(login_name()),
                "user.home" => environment("HOME"),
                _ => self.values.get(name).cloned(),
            };
        };
        if let Some((name, default)) = name.split_once(":-") {
            environment(name).filter(|value| !value.is_empty()).or(Some(default.to_owned()))
        } else if let Some((name, default)) = name.split_once('-') {
            environment(name).or(Some(default.to_owned()))
        } else {
            environment(name)
        }
    }

    fn add_first<'a>(
        &mut self,
        name: &str,
        directories: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<()> {
        for file in directories.into_iter().map(|directory| directory.join(name)) {
            if file.try_exists().context(file.display())? {
                return self.add_file(&file, 0);
            }
        }
        Ok(())
    }

    fn add_file(&mut self, file: &Path, depth: usize) -> Result<()> {
        // The parser borrows each entity's text, so that is kept here.
        let kept = [const { OnceCell::new() }; MAX_ENTITIES];
        let entity = |_: Option<&str>, reference: &str| -> Result<Option<&str>, String> {
            let text = beside(file, reference).and_then(|entity| read(&entity));
            let text = text.map_err(|error| error.to_string())?;
            let place =
                kept.iter().find(|place| place.get().is_none()).ok_or("too many entities")?;
            Ok(Some(place.get_or_init(|| text).as_str()))
        };
        let text = read(file)?;
        let options = ParsingOptions {
            allow_dtd: true,
            entity_resolver: Some(&entity),
            ..Default::default()
        };
        let document = Document::parse_with_options(&text, options)
            .map_err(|why| err!(Invalid, "{}: {why}", file.display()))?;
        self.add_children(document.root(), file, depth)
    }

    fn add_children(&mut self, parent: Node, file: &Path, depth: usize) -> Result<()> {
        if depth > MAX_INCLUDE_DEPTH {
            bail!(Invalid, "{} includes itself, or is nested too deeply", file.display());
        }
        parent.children().try_for_each(|node| match node.tag_name().name() {
            "configuration" => self.add_children(node, file, depth + 1),
            "property" => self.add_property(node).context(file.display()),
            "include" => self.include(node, file, depth + 1),
            _ => Ok(()),
        })
    }

    fn include(&mut self, include: Node, file: &Path, depth: usize) -> Result<()> {
        let href = include.attribute("href").unwrap_or_default();
        let included = beside(file, href).context(file.display())?;
        match child(include, "fallback") {
            _ if included.is_file() => self.add_file(&included, depth),
            Some(fallback) => self.add_children(fallback, file, depth),
            None => bail!(Invalid, "{}: its xi:include of {href} names no file", file.display()),
        }
    }

    fn add_property(&mut self, property: Node) -> Result<()> {
        let field = |name| {
            let pieces = |node: Node| -> String {
                node.children().filter(Node::is_text).filter_map(|it| it.text()).collect()
            };
            let text = child(property, name).map(pieces);
            text.or(property.attribute(name).map(str::to_owned)).unwrap_or_default()
        };
        let (name, value) = (field("name").trim().to_owned(), field("value"));
        if property.descendants().any(|node| node.tag_name().name() == "include") {
            bail!(Unsupported, "the setting {name} has an xi:include inside it");
        }
        // Hadoop takes an empty value for none, and leaves the one before it.
        if !value.is_empty() && !self.finals.contains(&name) {
            self.values.insert(name.clone(), value);
        }
        if field("final").trim() == "true" {
            self.finals.insert(name);
        }
        Ok(())
    }
}

impl SearchPath {
    fn directories(&self) -> Result<Vec<PathBuf>> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let Some(named) = variable(self.directory_variable) else {
            let installed = variable(self.home.0).map(|home| Path::new(&home).join(self.home.1));
            return Ok(vec![installed.unwrap_or(self.usual.into())]);
        };
        // Hadoop puts the variable on its class path, so it may be a list.
        let directories: Vec<_> = std::env::split_paths(&named).collect();
        if !directories.iter().any(|directory| directory.is_dir()) {
            let (variable, named) = (self.directory_variable, named.display());
            bail!(Invalid, "{variable} is {named}, which is not a directory");
        }
        Ok(directories)
    }
}

/// The name that servers without Kerberos know us by.
pub fn hadoop_user() -> String {
    std::env::var("HADOOP_USER_NAME").unwrap_or_else(|_| login_name())
}

fn login_name() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

fn child<'a, 'text>(parent: Node<'a, 'text>, name: &str) -> Option<Node<'a, 'text>> {
    parent.children().find(|node| node.tag_name().name() == name)
}

/// The file that another refers to, by a path or a `file:` URL.
fn beside(file: &Path, reference: &str) -> Result<PathBuf> {
    let path = reference.strip_prefix("file:");
    if path.is_none() && reference.contains("://") {
        bail!(Unsupported, "it includes {reference}, and tarnfs includes only local files");
    }
    Ok(file.parent().unwrap_or(file).join(path.unwrap_or(reference)))
}

/// Comments are often in an encoding other than the one declared, and must not fail the file.
fn read(file: &Path) -> Result<String> {
    if file.metadata().context(file.display())?.len() > MAX_FILE_BYTES {
        bail!(Limit, "{} is over {} MiB", file.display(), MAX_FILE_BYTES >> 20);
    }
    Ok(String::from_utf8_lossy(&std::fs::read(file).context(file.display())?).into_owned())
}
