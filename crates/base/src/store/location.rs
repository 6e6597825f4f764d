//! Where a file or directory is: an absolute path, or a URL whose path is not percent-encoded.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use url::Url;

use crate::error::{Result, bail, err};

/// Has one spelling: no `file:`, no trailing or doubled slash, and `s3` for `s3a` and `s3n`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct Location(Arc<str>);

impl Location {
    /// Reads a path or URL without touching the disk. `..` is resolved as text.
    pub fn parse(text: &str) -> Result<Self> {
        let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let Some((scheme, rest)) = text.split_once(":/").filter(|(scheme, _)| is_scheme(scheme))
        else {
            return Self::from_path(Path::new(text));
        };
        let (authority, path) = match rest.strip_prefix('/') {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest),
        };
        // A secret key may hold a slash, which ends the authority early.
        let is_cut = |(_, port): (&str, &str)| path.contains('@') && port.parse::<u16>().is_err();
        if authority.split_once('@').is_some_and(|(user, _)| user.contains(':'))
            || authority.rsplit_once(':').is_some_and(is_cut)
        {
            bail!(
                Invalid,
                "a {scheme}:// location must not hold a password; set it in the environment"
            );
        }
        let root = match scheme.to_ascii_lowercase().as_str() {
            "file" => return Self::from_path(&Path::new("/").join(path)),
            "s3a" | "s3n" => format!("s3://{authority}"),
            scheme => format!("{scheme}://{authority}"),
        };
        Ok(Self(root.into()).join(path))
    }

    /// Reads what a user typed. Links are followed, so that a table has one location however
    /// it is reached.
    pub fn given(text: &str) -> Result<Self> {
        let location = Self::parse(text)?;
        let Some(parsed) = location.local() else { return Ok(location) };
        let typed =
            if text.starts_with("file:") { parsed.to_owned() } else { std::path::absolute(text)? };
        let real = typed.ancestors().find_map(|known| {
            Some(known.canonicalize().ok()?.join(typed.strip_prefix(known).ok()?))
        });
        Self::from_path(&real.unwrap_or(typed))
    }

    pub fn from_path(path: &Path) -> Result<Self> {
        let mut clean = PathBuf::new();
        for component in std::path::absolute(path)?.components() {
            match component {
                Component::ParentDir => _ = clean.pop(),
                other => clean.push(other),
            }
        }
        let text =
            clean.to_str().ok_or_else(|| err!(Invalid, "{} is not UTF-8", path.display()))?;
        Ok(Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn local(&self) -> Option<&Path> {
        self.0.starts_with('/').then(|| Path::new(&*self.0))
    }

    /// The store (`s3://bucket`, or nothing for the local disk) and the path within it.
    pub fn split(&self) -> (&str, &str) {
        let scheme = if self.local().is_some() { None } else { self.0.find("://") };
        let start = scheme.map_or(0, |at| at + 3);
        let (store, path) =
            self.0.split_at(self.0[start..].find('/').map_or(self.0.len(), |at| start + at));
        (store, path.trim_start_matches('/'))
    }

    /// `file` for the local disk.
    pub fn scheme(&self) -> &str {
        self.split().0.split_once("://").map_or("file", |(scheme, _)| scheme)
    }

    pub fn is_in_azure(&self) -> bool {
        ["az", "abfs", "abfss", "wasb", "wasbs"].contains(&self.scheme())
    }

    /// Whether its store has directories of its own, which can be moved. An object store has not.
    pub fn has_directories(&self) -> bool {
        ["file", "hdfs", "viewfs"].contains(&self.scheme())
    }

    /// The same for every URL of one store. Azure has five schemes and two hosts for a container.
    pub fn store_name(&self) -> String {
        match self.split().0.split_once("://") {
            Some((_, authority)) if self.is_in_azure() => {
                format!("az://{}", authority.replacen(".dfs.", ".blob.", 1))
            }
            _ => self.split().0.to_owned(),
        }
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        self.split().1 == other.split().1 && self.store_name() == other.store_name()
    }

    /// Appends one or more levels. `..` goes up, as far as the store's root.
    pub fn join(&self, relative: &str) -> Self {
        let (store, path) = self.split();
        let mut text = String::with_capacity(self.0.len() + relative.len() + 1);
        text.push_str(store);
        for level in [path].into_iter().chain(relative.split('/')) {
            match level {
                "" | "." => {}
                ".." => text.truncate(text.rfind('/').unwrap_or(0).max(store.len())),
                level => text.extend(["/", level]),
            }
        }
        Self(if text.is_empty() { "/".into() } else { text.into() })
    }

    /// The top of the store: the bucket, or `/`.
    pub fn root(&self) -> Self {
        Self(match self.split().0 {
            "" => "/".into(),
            store => store.into(),
        })
    }

    /// A store's root is its own parent.
    pub fn parent(&self) -> Self {
        self.join("..")
    }

    /// This location, and then each directory above it as far as the store's root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        let above = |level: &Self| Some(level.parent()).filter(|parent| parent != level);
        std::iter::successors(Some(self.clone()), above)
    }

    pub fn name(&self) -> &str {
        self.split().1.rsplit('/').next().unwrap_or_default()
    }

    /// The path beneath `root`, empty for `root` itself.
    pub fn relative_to(&self, root: &Self) -> Option<&str> {
        let rest = self.0.strip_prefix(root.0.strip_suffix('/').unwrap_or(&root.0))?;
        rest.strip_prefix('/').or(rest.is_empty().then_some(rest))
    }

    /// The same place as a percent-encoded URL.
    pub fn url(&self) -> Result<Url> {
        let (store, path) = self.split();
        let invalid = || err!(Invalid, "{self} is not a valid location");
        let root = if store.is_empty() { "file:///" } else { store };
        let mut url = Url::parse(root).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(path.split('/'));
        Ok(url)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Location {
        Location::parse(text).unwrap()
    }

    #[test]
    fn each_place_has_one_spelling() {
        for (text, spelling) in [
            ("file:/a/b/", "/a/b"),
            ("file:///a//b/../c", "/a/c"),
            ("/a/x:/b", "/a/x:/b"),
            ("s3a://bucket/a%20b/", "s3://bucket/a%20b"),
            ("s3://bucket/../..", "s3://bucket"),
            ("hdfs:///a", "hdfs:///a"),
            ("hdfs://host:8020/a", "hdfs://host:8020/a"),
        ] {
            assert_eq!(parse(text).as_str(), spelling);
        }
    }

    #[test]
    fn a_sibling_with_a_longer_name_is_not_beneath() {
        assert_eq!(parse("/wh/t2/a").relative_to(&parse("/wh/t")), None);
        assert_eq!(parse("/wh/t/a").relative_to(&parse("/wh/t")), Some("a"));
        assert_eq!(parse("/wh").relative_to(&parse("/")), Some("wh"));
        assert_eq!(parse("/wh").parent(), parse("/"));
    }

    #[test]
    fn a_url_encodes_what_the_path_spells() {
        assert_eq!(parse("s3://b/a%2Fb/c d#").url().unwrap().as_str(), "s3://b/a%252Fb/c%20d%23");
        assert_eq!(parse("/a b").url().unwrap().as_str(), "file:///a%20b");
    }

    #[test]
    fn a_password_is_refused_and_not_repeated() {
        let error = Location::parse("s3://key:hunter2@bucket/a").unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
