//! `tarnfs doctor`: tries each thing that a mount with the same flags would need, and says what to
//! do about those that fail. It can run beside that mount, and changes no table.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use humantime::format_duration;
use nix::unistd::{AccessFlags, access};

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Error, ErrorKind, Result, bail, err};
use tarnfs_base::hadoop_config::{HadoopConfig, hadoop_user};
use tarnfs_base::kerberos::Identity;
use tarnfs_base::store::{ConditionalWrites, Location};
use tarnfs_catalog::metastore::{self, MetastoreClient};

use super::{MountArgs, check_apart, config};
use crate::cli::{EnvArgs, print};
use crate::fuse::{self, mountpoint};

/// Leases and grace periods are minutes long, and Kerberos allows five.
const MAX_SKEW: Duration = Duration::from_mins(1);
/// How Kerberos and S3 say that they refuse a request for its time.
const SKEW_REFUSALS: [&str; 2] = ["found clock skew", "RequestTimeTooSkewed"];

enum Finding {
    Fine(String),
    /// Why the check does not apply, or could not be made.
    Skipped(&'static str),
    /// What went wrong, and the remedy.
    Fault(Error, &'static str),
}

impl Finding {
    fn of(outcome: Result<String>, remedy: &'static str) -> Self {
        outcome.map_or_else(|error| Self::Fault(error, remedy), Self::Fine)
    }
}

/// Prints each finding as it is made, since a check may wait for a server.
#[derive(Default)]
struct Report {
    faults: Vec<Error>,
}

impl Report {
    fn add(&mut self, check: &str, finding: Finding) -> Result<()> {
        match finding {
            Finding::Fine(found) => print(format_args!("ok    {check:<12} {found}")),
            Finding::Skipped(reason) => print(format_args!("skip  {check:<12} {reason}")),
            Finding::Fault(error, remedy) => {
                print(format_args!("FAIL  {check:<12} {}", error.to_string().replace('\n', " ")))?;
                self.faults.push(error);
                print(format_args!("      {:<12} {remedy}", "remedy:"))
            }
        }
    }
}

pub fn run(args: MountArgs) -> Result<()> {
    let args = config::complete(args)?;
    args.log.start()?;
    let Some(given) = &args.warehouse else {
        bail!(Invalid, "name a warehouse, on the command line or in the configuration file");
    };
    let (is_shared, location) = (args.access()?.is_shared, Location::given(given)?);
    // A mount that is running holds the real cache.
    let cache = tempfile::tempdir().context("a temporary directory")?;
    let env = EnvArgs { cache_dir: Some(cache.path().to_owned()), ..args.env.clone() };
    let doctor = Doctor {
        env: env.env(&location)?,
        location: args.names_a_location(given).then_some(location),
        args: &args,
    };

    let mut report = Report::default();
    let mounted = fuse::try_mounting(is_shared).map(|()| "a trial mount worked".to_owned());
    report.add(
        "FUSE",
        Finding::of(mounted, "Only `mount` needs FUSE; the other commands work without it"),
    )?;
    let remedy =
        "Choose others with --cache-dir and --state-dir, or give this user the right to write";
    report.add("directories", Finding::of(doctor.directories(), remedy))?;
    let listed = doctor.location.as_ref().map(|location| doctor.list(location));
    let (credentials, (store, skew_ms)) = if doctor.depends_on_vending(listed.as_ref()) {
        let reason = "your own credentials do not reach the store, so the catalog must vend some";
        (doctor.credentials(None), (Finding::Skipped(reason), None))
    } else {
        (doctor.credentials(listed.as_ref()), doctor.store(listed))
    };
    report.add("credentials", credentials)?;
    report.add("store", store)?;
    report.add("catalog", doctor.catalog(given))?;
    if let Some(uri) = &args.hive_sync {
        let databases = MetastoreClient::new(uri).and_then(|client| client.databases());
        let found = databases.map(|all| format!("the metastore lists {} database(s)", all.len()));
        report.add("hive-sync", Finding::of(found, METASTORE_REMEDY))?;
    }
    if !args.table_access.is_empty() {
        let remedy = "Mend the section, or make the warehouse private with `chmod 700`";
        report.add("access", Finding::of(doctor.access(given), remedy))?;
    }
    report.add("clock", clock(skew_ms, &report.faults))?;
    match report.faults.len() {
        0 => Ok(()),
        failed => bail!(Invalid, "{failed} of the checks failed"),
    }
}

const METASTORE_REMEDY: &str =
    "Check the address, and that HIVE_CONF_DIR holds the cluster's hive-site.xml";

struct Doctor<'a> {
    args: &'a MountArgs,
    env: Arc<Env>,
    /// `None` where the warehouse is only a name that a catalog knows.
    location: Option<Location>,
}

impl Doctor<'_> {
    fn directories(&self) -> Result<String> {
        let (cache, state) = (self.args.env.cache_root(), self.args.state_dir()?);
        if let Some(path) = &self.args.mountpoint {
            let warehouse = self.location.as_ref().and_then(Location::local);
            check_apart(self.args, &mountpoint::resolve(path)?, warehouse, &state)?;
        }
        let audit_directory = self.args.audit_log.as_ref().and_then(|file| file.parent());
        if let Some(missing) =
            audit_directory.filter(|it| !it.as_os_str().is_empty() && !it.is_dir())
        {
            bail!(NotFound, "the audit log's directory, {}, does not exist", missing.display());
        }
        for directory in [&cache, &state] {
            check_writable(&mountpoint::resolve(directory)?).context(directory.display())?;
        }
        Ok(format!("{} and {} can be written", cache.display(), state.display()))
    }

    fn access(&self, given: &str) -> Result<String> {
        let location = Location::given(given)?;
        let warehouse = self.args.open(self.env.clone(), &location, given, None)?;
        warehouse.check_sections(&self.args.access()?.rules)?;
        let is_open =
            |level: &Path| level.metadata().is_ok_and(|it| it.permissions().mode() & 0o001 != 0);
        if let Some(directory) =
            location.local().filter(|it| self.args.allow_other && it.ancestors().all(is_open))
        {
            bail!(
                Denied,
                "every user may enter {}, and so read its tables with no mount",
                directory.display()
            );
        }
        Ok(format!("{} section(s) restrict tables", self.args.table_access.len()))
    }

    /// How many directories the warehouse has.
    fn list(&self, location: &Location) -> Result<usize> {
        if self.args.catalog.is_none() && location.local().is_some_and(|path| !path.is_dir()) {
            bail!(NotFound, "the warehouse {location} is not a directory");
        }
        let listing = self.env.store.list(location).map_err(|error| {
            // An object store's client tells a refusal from a failure only when asked for one file.
            let is_refused = || self.env.store.exists(&self.probe(location)).is_err_and(is_denied);
            if !location.is_on_hdfs() && is_refused() {
                error.with_kind(ErrorKind::Denied)
            } else {
                error
            }
        });
        Ok(listing?.directories.len())
    }

    fn is_in_object_store(&self) -> bool {
        self.location.as_ref().is_some_and(|location| !location.has_directories())
    }

    /// A REST catalog may hand out the only credentials that reach its tables.
    fn depends_on_vending(&self, listed: Option<&Result<usize>>) -> bool {
        let is_rest = self.args.catalog.as_ref().is_some_and(|uri| uri.starts_with("http"));
        is_rest && self.is_in_object_store() && listed.is_some_and(Result::is_err)
    }

    fn credentials(&self, listed: Option<&Result<usize>>) -> Finding {
        let is_on_hdfs = self.location.as_ref().is_some_and(Location::is_on_hdfs);
        let has_metastore =
            self.args.catalog.iter().chain(&self.args.hive_sync).any(|uri| is_metastore(uri));
        // The store's and the catalog's lines report a configuration that cannot be read.
        let hdfs_asks = || HadoopConfig::for_hdfs().and_then(|config| config.uses_kerberos());
        let needs_kerberos = (is_on_hdfs && hdfs_asks().unwrap_or(false))
            || (has_metastore && metastore::uses_kerberos().unwrap_or(false));
        let mut found = Vec::new();
        if needs_kerberos {
            let remedy = "Run kinit, or pass --keytab and --principal; `klist` shows what you have";
            match Identity::current().log_in() {
                Ok(ticket) => found.push(format!(
                    "the Kerberos ticket of {} has {} left",
                    ticket.principal,
                    format_duration(ticket.time_left)
                )),
                Err(error) => return Finding::Fault(error, remedy),
            }
        } else if self.args.env.keytab.is_some() && (is_on_hdfs || has_metastore) {
            let remedy = "Point HADOOP_CONF_DIR and HIVE_CONF_DIR at the cluster's files";
            return Finding::Fault(
                err!(Invalid, "a keytab is given, but no configuration asks for Kerberos"),
                remedy,
            );
        } else if is_on_hdfs || has_metastore {
            found.push(format!(
                "Hadoop's services are called as {}, without Kerberos",
                hadoop_user()
            ));
        }
        match listed.filter(|_| self.is_in_object_store()) {
            Some(Ok(_)) => found.push("the store accepts those that it was sent".to_owned()),
            Some(Err(error)) if error.kind() == ErrorKind::Denied => {
                let remedy = "Set the store's AWS_*, AZURE_* or GOOGLE_* variables to keys that may list the warehouse";
                return Finding::Fault(
                    err!(Denied, "the store refuses them, or none were found"),
                    remedy,
                );
            }
            Some(Err(_)) if found.is_empty() => {
                return Finding::Skipped("the store could not be listed");
            }
            _ => {}
        }
        if found.is_empty() {
            Finding::Skipped("there are none to check")
        } else {
            Finding::Fine(found.join("; "))
        }
    }

    /// Also gives how far this machine's clock is ahead of the store's, if a file could be written.
    fn store(&self, listed: Option<Result<usize>>) -> (Finding, Option<i64>) {
        let Some((location, listed)) = self.location.as_ref().zip(listed) else {
            return (
                Finding::Skipped("the warehouse is a name, which only the catalog can place"),
                None,
            );
        };
        let remedy = match location.local() {
            Some(_) => "Make the directory, and let this user read it",
            None if location.is_on_hdfs() => {
                "Check the URL, and that `hadoop fs -ls` works with this HADOOP_CONF_DIR"
            }
            None => "Check the bucket's name, and the store's endpoint, region and keys",
        };
        let found = match listed {
            Ok(count) => format!("{location} lists {count} directories"),
            Err(error) => return (Finding::Fault(error, remedy), None),
        };
        if self.args.read_only {
            return (Finding::Fine(found), None);
        }
        let skew_ms = match self.write_probe(location) {
            Ok(skew_ms) => skew_ms,
            Err(error) => {
                let remedy =
                    "Let this user create and delete files there, or mount with --read-only";
                return (Finding::Fault(error, remedy), None);
            }
        };
        // A catalog decides which of two commits wins, where otherwise the store must.
        let can_commit = match self.args.catalog {
            Some(_) => Ok(()),
            None => ConditionalWrites::default().require(&self.env, location),
        };
        let found = can_commit.map(|()| format!("{found}, and takes writes"));
        (Finding::of(found, "Use --catalog, or mount with --read-only"), Some(skew_ms))
    }

    /// Writes a file and deletes it. Gives how far from the time of writing the store dated it.
    fn write_probe(&self, location: &Location) -> Result<i64> {
        let (Env { store, clock, .. }, probe) = (&*self.env, self.probe(location));
        let before_ms = clock.now_ms();
        store.put(&probe, Bytes::from_static(b"tarnfs doctor"))?;
        let (written, after_ms) = (store.head(&probe), clock.now_ms());
        store.delete(&probe)?;
        let dated_ms = written?.modified_ms;
        Ok(dated_ms.max(before_ms).min(after_ms).saturating_sub(dated_ms))
    }

    fn probe(&self, location: &Location) -> Location {
        location.join(&format!(".doctor-{}.tmp", self.env.clock.uuid()))
    }

    fn catalog(&self, given: &str) -> Finding {
        let Some(uri) = &self.args.catalog else {
            return Finding::Skipped("none is given, so tables are found by path");
        };
        let local = self.location.as_ref().filter(|location| location.local().is_some());
        let warehouse = local.map_or(given, Location::as_str);
        let catalog = tarnfs_catalog::connect(self.env.clone(), uri, Some(warehouse));
        let found = catalog.and_then(|catalog| catalog.list(&[]));
        let found = found.map(|all| format!("it lists {} namespace(s)", all.len()));
        if !is_metastore(uri) {
            return Finding::of(
                found,
                "Check the address, the warehouse's name and the catalog's credentials",
            );
        }
        if found.is_ok()
            && !self.args.read_only
            && let Err(error) = MetastoreClient::new(uri).and_then(|client| client.check_locks())
        {
            let remedy =
                "Iceberg's commits need the metastore's lock tables, which `schematool` creates";
            return Finding::Fault(error, remedy);
        }
        Finding::of(found, METASTORE_REMEDY)
    }
}

fn clock(skew_ms: Option<i64>, faults: &[Error]) -> Finding {
    let remedy =
        "Set the clock that is wrong, and keep it set with NTP: `timedatectl set-ntp true`";
    let is_about_time =
        |fault: &Error| SKEW_REFUSALS.iter().any(|words| fault.to_string().contains(words));
    if faults.iter().any(is_about_time) {
        return Finding::Fault(err!(Denied, "a server refused a request for its time"), remedy);
    }
    let Some(skew_ms) = skew_ms else {
        return Finding::Skipped("it is compared with a new file's time, and none was written");
    };
    let skew = Duration::from_secs(skew_ms.unsigned_abs() / 1000);
    let (shown, side) = (format_duration(skew), if skew_ms < 0 { "behind" } else { "ahead of" });
    match skew {
        Duration::ZERO => Finding::Fine("it agrees with the store's".to_owned()),
        _ if skew <= MAX_SKEW => Finding::Fine(format!("it is {shown} {side} the store's")),
        _ => Finding::Fault(err!(Invalid, "it is {shown} {side} the store's"), remedy),
    }
}

/// Whether a directory can be written, or made.
fn check_writable(directory: &Path) -> Result<()> {
    let nearest = directory.ancestors().find(|level| level.exists()).unwrap_or(directory);
    if !nearest.is_dir() {
        bail!(Invalid, "{} is not a directory", nearest.display());
    }
    Ok(access(nearest, AccessFlags::W_OK | AccessFlags::X_OK).map_err(std::io::Error::from)?)
}

fn is_metastore(uri: &str) -> bool {
    uri.starts_with("thrift://")
}

fn is_denied(error: Error) -> bool {
    error.kind() == ErrorKind::Denied
}
