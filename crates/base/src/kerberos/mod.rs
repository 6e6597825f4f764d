//! The one Kerberos identity of a process, which HDFS and the Hive Metastore both know it by.
//!
//! With a keytab, tickets are kept in this process's memory, and the Kerberos library gets new ones
//! as connections need them. Otherwise they are in the user's ticket cache, which is read again for
//! each connection, and which a thread renews with `kinit -R`, as Hadoop's own client does.

mod gssapi;

use std::fs::File;
use std::process::{Command, Stdio};
use std::sync::{Once, OnceLock};
use std::time::Duration;

pub use self::gssapi::{Name, SecurityContext};

use self::gssapi::Credential;
use crate::error::{Context, Error, ErrorKind, Result, bail, err};

/// The ticket cache that goes with a keytab.
pub const PRIVATE_CACHE: &str = "MEMORY:tarnfs";
const SHORTEST_RENEWAL: Duration = Duration::from_secs(5);
const LONGEST_RENEWAL: Duration = Duration::from_hours(1);

static IDENTITY: OnceLock<Identity> = OnceLock::new();

/// What the user chose. With neither, it is whoever has the default ticket cache.
#[derive(Default)]
pub struct Identity {
    pub keytab: Option<String>,
    pub principal: Option<String>,
}

pub struct Ticket {
    pub principal: String,
    pub time_left: Duration,
}

impl Identity {
    /// Makes this the process's identity, unless it already has one.
    pub fn assume(self) {
        IDENTITY.get_or_init(|| self);
    }

    pub fn current() -> &'static Self {
        IDENTITY.get_or_init(Self::default)
    }

    /// Makes sure of a ticket, now and from now on.
    pub fn log_in(&'static self) -> Result<Ticket> {
        static RENEWAL: Once = Once::new();
        let (_, ticket) = self.credential()?;
        if self.keytab.is_none() {
            let thread = std::thread::Builder::new().name("kerberos".into());
            let mut started = Ok(());
            RENEWAL.call_once(|| started = thread.spawn(|| self.keep_renewing()).map(drop));
            started?;
        }
        Ok(ticket)
    }

    /// Begins a handshake with a server.
    pub fn greet(&self, server: Name) -> Result<SecurityContext> {
        Ok(SecurityContext::new(self.credential()?.0, server))
    }

    fn credential(&self) -> Result<(Credential, Ticket)> {
        let mut store = Vec::new();
        if let Some(keytab) = &self.keytab {
            // The library would only say that it has no credentials.
            File::open(keytab.strip_prefix("FILE:").unwrap_or(keytab))
                .context(format_args!("the Kerberos keytab {keytab}"))
                .map_err(|error| error.with_kind(ErrorKind::Denied))?;
            store = vec![(c"client_keytab", keytab.as_str()), (c"ccache", PRIVATE_CACHE)];
        }
        let acquire = || {
            let credential = Credential::acquire(self.principal.as_deref(), &store)?;
            let (principal, time_left) = credential.inquire()?;
            if time_left.is_zero() {
                bail!(Denied, "Ticket expired");
            }
            Ok((credential, Ticket { principal, time_left }))
        };
        acquire().map_err(|error| match error.kind() {
            ErrorKind::Denied => self.explain_login(&error.to_string()),
            _ => error,
        })
    }

    fn explain_login(&self, words: &str) -> Error {
        let who = self.principal.as_deref().unwrap_or("any principal");
        known_failure(words).unwrap_or_else(|| match &self.keytab {
            Some(keytab) => err!(
                Denied,
                "the keytab {keytab} has no Kerberos key that works for {who} ({words}); `klist -k` lists its principals, and --principal chooses one"
            ),
            None => err!(
                Denied,
                "there is no Kerberos ticket for {who} ({words}); run kinit, or pass --keytab"
            ),
        })
    }

    /// Renews the ticket when it is half spent. One that has gone may come back, by `kinit`.
    fn keep_renewing(&self) {
        loop {
            let ticket = self.credential().ok().map(|(_, ticket)| ticket);
            let half = ticket.as_ref().map_or(Duration::ZERO, |ticket| ticket.time_left / 2);
            std::thread::sleep(half.clamp(SHORTEST_RENEWAL, LONGEST_RENEWAL));
            if let Some(Err(error)) = ticket.map(|ticket| renew(&ticket.principal)) {
                tracing::warn!(
                    "the Kerberos ticket was not renewed ({error}); run kinit before it expires, or pass --keytab"
                );
            }
        }
    }
}

impl Ticket {
    /// The principal's first part, which Hadoop's default rule makes its user name.
    pub fn user(&self) -> &str {
        self.principal.split(['/', '@']).next().unwrap_or_default()
    }
}

fn renew(principal: &str) -> Result<()> {
    let mut kinit = Command::new("kinit");
    let done =
        kinit.args(["-R", "--", principal]).stdin(Stdio::null()).output().context("kinit")?;
    if !done.status.success() {
        bail!(Denied, "{}", String::from_utf8_lossy(&done.stderr).trim());
    }
    Ok(())
}

/// Explains a handshake that failed, given the library's or the server's words. `setting` is the
/// one that names the server's principal.
pub fn explain_handshake(words: &str, setting: &str) -> Error {
    if let Some(known) = known_failure(words) {
        known
    } else if words.contains("not found in Kerberos database") {
        err!(Denied, "the server's Kerberos principal is wrong ({words}); correct {setting}")
    } else if words.contains("GSS initiate failed") {
        // A Java server logs the reason, and tells its client no more than this.
        err!(
            Denied,
            "the server refused the Kerberos ticket ({words}), and its log says why: either {setting} names the wrong principal, or there is clock skew between the server and this machine"
        )
    } else {
        err!(Denied, "Kerberos authentication failed ({words})")
    }
}

/// The failures that logging in and a handshake have in common.
fn known_failure(words: &str) -> Option<Error> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    Some(if says(&["Clock skew", "not yet valid"]) {
        err!(
            Denied,
            "Kerberos found clock skew between this machine and the KDC ({words}); set the clock, as with NTP"
        )
    } else if says(&["Ticket expired", "credential has expired"]) {
        err!(
            Denied,
            "the Kerberos ticket has expired; run kinit, or pass --keytab. If it is new, check for clock skew between this machine and the KDC"
        )
    } else if says(&["any KDC", "find KDC", "default realm"]) {
        err!(Io, "Kerberos cannot reach a KDC ({words}); check /etc/krb5.conf, or KRB5_CONFIG")
    } else {
        return None;
    })
}
