//! Calls to a Hive Metastore, in Thrift's binary protocol.

use std::io::{BufReader, Read};

use parking_lot::Mutex;
use thrift::protocol::{
    TBinaryInputProtocol, TBinaryOutputProtocol, TInputProtocol, TMessageIdentifier, TMessageType,
    TOutputProtocol,
};
use thrift::{ApplicationErrorKind, TransportErrorKind};
use url::Url;

use tarnfs_base::error::{Error, ErrorKind, Result, bail, err};
use tarnfs_base::hadoop_config::hadoop_user;
use tarnfs_base::kerberos::Identity;
use tarnfs_base::memory::waiting_on_store;

use super::transport::{Stream, Transport, misunderstood};
use super::value::ThriftStruct;

const DEFAULT_PORT: u16 = 9083;
/// Room for the names of a million partitions.
const MAX_REPLY_BYTES: u64 = 128 << 20;
/// Each open connection holds one of the metastore's threads.
const MAX_IDLE: usize = 4;

/// The field of a reply that holds a method's result. Its exceptions follow.
pub const RESULT: i16 = 0;

/// What a method's declared exceptions mean to us, by their ids in its reply.
pub type Exceptions<'a> = &'a [(i16, ErrorKind)];

pub struct Connections {
    /// The host and port of each instance of one metastore, in the order to try them.
    addresses: Vec<(String, u16)>,
    transport: &'static Transport,
    pub user: String,
    idle: Mutex<Vec<Box<dyn Stream>>>,
}

impl Connections {
    /// Takes `thrift://host:port`, or several with commas between, as `hive.metastore.uris` does.
    /// `thrift://` alone stands for that setting.
    pub fn new(uris: &str) -> Result<Self> {
        let transport = Transport::configured()?;
        let uris = transport.uris.as_deref().filter(|_| uris == "thrift://").unwrap_or(uris);
        let address = |uri: &str| {
            let url = Url::parse(uri).ok().filter(|url| url.scheme() == "thrift")?;
            let host = url.host_str()?.trim_matches(['[', ']']);
            Some((host.to_owned(), url.port().unwrap_or(DEFAULT_PORT)))
        };
        let Some(addresses) = uris.split(',').map(address).collect() else {
            bail!(
                Invalid,
                "a Hive Metastore's address looks like thrift://host:{DEFAULT_PORT}, or is thrift:// where hive-site.xml sets hive.metastore.uris"
            );
        };
        let user = if transport.uses_kerberos() {
            Identity::current().log_in()?.user().to_owned()
        } else {
            hadoop_user()
        };
        Ok(Self { addresses, transport, user, idle: Mutex::default() })
    }

    /// Calls a method that is safe to call twice, as it is when an idle connection has died.
    /// `Unsupported` means that this metastore has no such method.
    pub fn ask(
        &self,
        method: &str,
        arguments: &ThriftStruct,
        exceptions: Exceptions,
    ) -> Result<ThriftStruct> {
        let idle = self.idle.lock().pop();
        let reply = match idle.and_then(|stream| self.exchange(stream, method, arguments).ok()) {
            Some(reply) => reply,
            None => self.exchange(self.connect()?, method, arguments)?,
        };
        raise(method, reply, exceptions, ErrorKind::Io)
    }

    /// Calls a method at most once. Once it is sent, any failure but those listed leaves the
    /// outcome unknown.
    pub fn change(
        &self,
        method: &str,
        arguments: &ThriftStruct,
        exceptions: Exceptions,
    ) -> Result<ThriftStruct> {
        let reply = self.exchange(self.connect()?, method, arguments);
        let reply = reply.map_err(|error| error.with_kind(ErrorKind::OutcomeUnknown))?;
        raise(method, reply, exceptions, ErrorKind::OutcomeUnknown)
    }

    fn connect(&self) -> Result<Box<dyn Stream>> {
        let (mut failures, mut kind) = (Vec::new(), ErrorKind::Io);
        for (host, port) in &self.addresses {
            match waiting_on_store(|| self.connect_to(host, *port)) {
                Ok(stream) => return Ok(stream),
                Err(error) => {
                    kind = if error.kind() == ErrorKind::Denied { error.kind() } else { kind };
                    failures.push(format!("{host}:{port}: {error}"));
                }
            }
        }
        let failures = failures.join("; ");
        Err(Error::new(kind, format_args!("cannot reach the Hive Metastore at {failures}")))
    }

    fn connect_to(&self, host: &str, port: u16) -> Result<Box<dyn Stream>> {
        let mut stream = self.transport.open(host, port)?;
        if !self.transport.uses_kerberos() {
            // The metastore then makes directories, and checks rights, as our user and not its own.
            let no_groups: &[String] = &[];
            let user = ThriftStruct::new().with(1, self.user.as_str()).with(2, no_groups);
            call(&mut stream, "set_ugi", &user)
                .map_err(|cause| misunderstood("a first call", describe(&cause)))?;
        }
        Ok(stream)
    }

    /// Makes one call, and keeps the connection if it is still in step.
    fn exchange(
        &self,
        mut stream: Box<dyn Stream>,
        method: &str,
        arguments: &ThriftStruct,
    ) -> Result<ThriftStruct> {
        let reply = waiting_on_store(|| call(&mut stream, method, arguments)).map_err(|cause| {
            let error = err!(Io, "the Hive Metastore failed {method}: {}", describe(&cause));
            if is_unknown_method(&cause) { error.with_kind(ErrorKind::Unsupported) } else { error }
        })?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE {
            idle.push(stream);
        }
        Ok(reply)
    }
}

fn call(
    stream: &mut dyn Stream,
    method: &str,
    arguments: &ThriftStruct,
) -> thrift::Result<ThriftStruct> {
    let mut request = Vec::new();
    let mut output = TBinaryOutputProtocol::new(&mut request, true);
    output.write_message_begin(&TMessageIdentifier::new(method, TMessageType::Call, 0))?;
    arguments.write(&mut output)?;
    stream.write_all(&request)?;
    stream.flush()?;

    let mut input = TBinaryInputProtocol::new(BufReader::new(stream.take(MAX_REPLY_BYTES)), true);
    if input.read_message_begin()?.message_type == TMessageType::Exception {
        return Err(thrift::Error::read_application_error_from_in_protocol(&mut input)?.into());
    }
    ThriftStruct::read(&mut input, 0)
}

/// Turns the exception in a reply, if it holds one, into an error.
fn raise(
    method: &str,
    reply: ThriftStruct,
    known: Exceptions,
    otherwise: ErrorKind,
) -> Result<ThriftStruct> {
    let Some(id) = reply.ids().find(|id| *id != RESULT) else { return Ok(reply) };
    let kind = known.iter().find(|(known, _)| *known == id).map_or(otherwise, |(_, kind)| *kind);
    let message = reply.child(id).and_then(|exception| exception.text(1)).unwrap_or_default();
    let reason = message.lines().next().unwrap_or("no reason given");
    Err(Error::new(kind, format_args!("the Hive Metastore refused {method}: {reason}")))
}

fn is_unknown_method(error: &thrift::Error) -> bool {
    matches!(error, thrift::Error::Application(it) if it.kind == ApplicationErrorKind::UnknownMethod)
}

/// The library's own `Display` gives the kind of error and leaves out its message.
fn describe(error: &thrift::Error) -> String {
    match error {
        thrift::Error::Transport(error) if error.kind == TransportErrorKind::EndOfFile => {
            "it closed the connection".to_owned()
        }
        thrift::Error::Transport(error) => error.message.clone(),
        thrift::Error::Protocol(error) => {
            format!("its reply is not plain Thrift: {}", error.message)
        }
        thrift::Error::Application(error) => error.message.clone(),
        thrift::Error::User(error) => error.to_string(),
    }
}
