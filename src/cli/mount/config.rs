//! The configuration file. Each setting becomes the flag of the same name, placed before those
//! that were typed, so both are parsed and checked by the same code and the typed ones win.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use clap::{Args as _, Command, FromArgMatches};
use toml::{Table, Value};

use tarnfs_base::error::{Context, Result, bail, err};

use super::{MountArgs, access};
use crate::define::check_overrides;
use crate::mirror::Routes;

use crate::warehouse::{TableAccess, TableOverrides};

/// Adds the settings of the file that `--config` names, if any.
pub fn complete(args: MountArgs) -> Result<MountArgs> {
    let Some(path) = args.config.clone() else { return Ok(args) };
    let mut typed: Vec<_> = std::env::args_os().skip(1).collect();
    // A global flag may come before the command's name.
    if let Some(command) = typed.iter().position(|word| word == "mount" || word == "doctor") {
        typed.remove(command);
    }
    merge(&path, typed.into_iter()).context(path.display())
}

/// The settings of a file alone.
pub fn read(path: &Path) -> Result<MountArgs> {
    merge(path, ["--config".into(), path.into()].into_iter()).context(path.display())
}

fn merge(path: &Path, typed: impl Iterator<Item = OsString>) -> Result<MountArgs> {
    let text = std::fs::read_to_string(path)?;
    // The library's own message quotes the line, which may hold a secret.
    let mut settings: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        err!(Invalid, "line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let overrides = settings.remove("table").map(table_overrides).transpose()?;
    let routes = settings.remove("route").map(Routes::parse).transpose()?;
    let mut positional = |name| settings.remove(name).map(|value| scalar(name, &value)).transpose();
    let (warehouse, mountpoint) = (positional("warehouse")?, positional("mountpoint")?);

    let command = MountArgs::augment_args(Command::new("mount"))
        .no_binary_name(true)
        .args_override_self(true);
    let mut flags = Vec::new();
    for (name, value) in &settings {
        if name == "config" || !command.get_arguments().any(|flag| flag.get_long() == Some(name)) {
            bail!(
                Invalid,
                "there is no setting {name:?}; the names are those of `tarnfs mount --help`, without the leading dashes"
            );
        }
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            match value {
                Value::Boolean(on) => flags.extend(on.then(|| format!("--{name}"))),
                value => flags.push(format!("--{name}={}", scalar(name, value)?)),
            }
        }
    }
    let parsed = command.try_get_matches_from(flags.into_iter().map(OsString::from).chain(typed));
    let mut args =
        parsed.and_then(|matches| MountArgs::from_arg_matches(&matches)).map_err(|error| {
            let message = error.to_string();
            err!(
                Invalid,
                "{}",
                message.lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;

    args.routes = routes.unwrap_or_default();
    let (overrides, table_access) = overrides.unwrap_or_default();
    (args.overrides, args.table_access) = (Arc::new(overrides), table_access);
    args.warehouse = args.warehouse.or(warehouse);
    args.mountpoint = args.mountpoint.or(mountpoint.map(Into::into));
    Ok(args)
}

/// Reads the sections `[table."PATTERN"]`.
fn table_overrides(sections: Value) -> Result<(TableOverrides, BTreeMap<String, TableAccess>)> {
    let (mut overrides, mut table_access) = (TableOverrides::default(), BTreeMap::new());
    let malformed = || err!(Invalid, r#"a table's settings go under [table."PATTERN"]"#);
    for (pattern, settings) in sections.as_table().ok_or_else(malformed)? {
        let mut properties = BTreeMap::new();
        for (key, value) in settings.as_table().ok_or_else(malformed)? {
            flatten(key, value, &mut properties)?;
        }
        let (section, before) = (format!("[table.{pattern:?}]"), properties.len());
        let access = access::take_from(&mut properties).context(&section)?;
        if properties.len() < before {
            table_access.insert(pattern.clone(), access);
        }
        check_overrides(&properties).context(&section)?;
        overrides.0.insert(pattern.clone(), properties);
    }
    Ok((overrides, table_access))
}

/// TOML reads a dotted key that has no quotes as tables within tables.
fn flatten(key: &str, value: &Value, properties: &mut BTreeMap<String, String>) -> Result<()> {
    let text = match value {
        Value::Table(inner) => {
            return inner.iter().try_for_each(|(name, value)| {
                flatten(&format!("{key}.{name}"), value, properties)
            });
        }
        Value::Boolean(flag) => flag.to_string(),
        // Joined with the others, it would be taken for two columns and hide neither.
        Value::Array(items)
            if key == "hide-columns"
                && items.iter().any(|it| it.as_str().is_some_and(|it| it.contains(','))) =>
        {
            bail!(Invalid, "hide-columns cannot hide a column with a comma in its name")
        }
        Value::Array(items) => {
            items.iter().map(|item| scalar(key, item)).collect::<Result<Vec<_>>>()?.join(",")
        }
        other => scalar(key, other)?,
    };
    // A property's value is read without the space around it.
    let is_sign = key.ends_with(".delimiter") && text.trim().is_empty();
    let spelled = text.bytes().map(|byte| format!("\\x{byte:02x}")).collect();
    properties.insert(key.to_owned(), if is_sign { spelled } else { text });
    Ok(())
}

fn scalar(name: &str, value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        _ => bail!(Invalid, "{name} must be a string or a number"),
    }
}
