//! Opening a connection to a metastore as `hive-site.xml` says: a socket, then TLS and SASL over it
//! if those are on.

mod sasl;
mod tls;

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls::ClientConfig;

use tarnfs_base::error::{Error, Result, bail, err};
use tarnfs_base::hadoop_config::HadoopConfig;

use self::sasl::Sasl;

/// For the socket, and for each step of a handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// The settings, without their prefix, and the values that ask for a transport which tarnfs lacks.
const REFUSED: [(&str, &str); 4] = [
    ("client.auth.mode", "plain"),
    ("client.transport.mode", "http"),
    ("thrift.compact.protocol.enabled", "true"),
    ("thrift.framed.transport.enabled", "true"),
];

pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub struct Transport {
    /// The addresses that `hive-site.xml` gives.
    pub uris: Option<String>,
    tls: Option<Arc<ClientConfig>>,
    sasl: Option<Sasl>,
}

impl Transport {
    /// Hive's configuration is read once in a process.
    pub fn configured() -> Result<&'static Self> {
        static TRANSPORT: LazyLock<Result<Transport>> = LazyLock::new(Transport::read);
        TRANSPORT.as_ref().map_err(Clone::clone)
    }

    fn read() -> Result<Self> {
        let config = HadoopConfig::for_metastore()?;
        // Hive 3 gave each setting a second name, without `hive.`, which it prefers.
        let setting = |name: &str| -> Result<Option<String>> {
            let name = format!("metastore.{name}");
            config
                .get(&name)?
                .map_or_else(|| config.get(&format!("hive.{name}")), |it| Ok(Some(it)))
        };
        let is = |name, value| {
            Ok::<_, Error>(setting(name)?.is_some_and(|it| it.eq_ignore_ascii_case(value)))
        };
        for (name, value) in REFUSED {
            if is(name, value)? {
                bail!(
                    Unsupported,
                    "hive.metastore.{name} is {value}, which tarnfs does not support"
                );
            }
        }
        let tls = || tls::client_config(setting("truststore.path")?);
        let sasl = || Sasl::new(setting("kerberos.principal")?, config.get(sasl::PROTECTION)?);
        Ok(Self {
            uris: setting("thrift.uris")?.or(setting("uris")?),
            tls: is("use.SSL", "true")?.then(tls).transpose()?,
            sasl: is("sasl.enabled", "true")?.then(sasl).transpose()?,
        })
    }

    pub fn uses_kerberos(&self) -> bool {
        self.sasl.is_some()
    }

    pub fn open(&self, host: &str, port: u16) -> Result<Box<dyn Stream>> {
        let socket = dial(host, port).map_err(|cause| err!(Io, "{cause}"))?;
        let mut stream: Box<dyn Stream> = Box::new(socket.try_clone()?);
        if let Some(config) = &self.tls {
            stream = tls::secure(stream, config.clone(), host)?;
        }
        if let Some(sasl) = &self.sasl {
            stream = sasl.authenticate(stream, host)?;
        }
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(stream)
    }
}

fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut socket = Err(io::Error::other("the name has no address"));
    for address in (host, port).to_socket_addrs()? {
        socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let socket = socket?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    socket.set_write_timeout(Some(REPLY_TIMEOUT))?;
    Ok(socket)
}

/// For a first exchange that failed. A metastore that expects another transport says nothing that
/// can be read: it hangs up, or waits for more.
pub fn misunderstood(what: &str, cause: impl std::fmt::Display) -> Error {
    err!(
        Io,
        "it did not answer {what} ({cause}); hive.metastore.sasl.enabled and hive.metastore.use.SSL must match the server's, in the hive-site.xml of HIVE_CONF_DIR"
    )
}
