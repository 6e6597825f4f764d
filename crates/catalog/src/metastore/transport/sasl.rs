//! Kerberos on a Thrift connection: SASL's GSSAPI mechanism (RFC 4752), in Thrift's SASL transport.
//!
//! Each step of the handshake is a status byte and a frame, which is a length and that many bytes.
//! After it, each call and each reply is one frame, signed or encrypted as the two sides agreed.

use std::io::{self, Cursor, Read, Write};

use tarnfs_base::error::{Result, bail, err};
use tarnfs_base::kerberos::{Identity, Name, SecurityContext, explain_handshake};

use super::{Stream, misunderstood};

/// The metastore takes its protection from this setting of Hadoop's.
pub const PROTECTION: &str = "hadoop.rpc.protection";
const PRINCIPAL: &str = "hive.metastore.kerberos.principal";

// The statuses of a step.
const START: u8 = 1;
const OK: u8 = 2;
const BAD: u8 = 3;
const ERROR: u8 = 4;
const COMPLETE: u8 = 5;

const MAX_STEP_BYTES: u32 = 1 << 20;
/// A little over the limit on a reply, which is checked as that is read.
const MAX_FRAME_BYTES: u32 = 129 << 20;

/// From the weakest. Each number is the level's bit in the server's offer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Protection {
    Authentication = 1,
    Integrity = 2,
    Privacy = 4,
}

pub struct Sasl {
    /// The server's, in which the instance `_HOST` stands for its host.
    principal: String,
    least_protection: Protection,
}

impl Sasl {
    /// `protections` is a list of levels, with commas between.
    pub fn new(principal: Option<String>, protections: Option<String>) -> Result<Self> {
        let Some(principal) = principal else {
            bail!(Invalid, "hive.metastore.sasl.enabled is true, but {PRINCIPAL} is not set");
        };
        let level = |name: &str| match name.trim().to_lowercase().as_str() {
            "authentication" => Ok(Protection::Authentication),
            "integrity" => Ok(Protection::Integrity),
            "privacy" => Ok(Protection::Privacy),
            other => bail!(
                Invalid,
                "{PROTECTION}: {other:?} is not authentication, integrity or privacy"
            ),
        };
        let listed = protections.iter().flat_map(|list| list.split(',')).map(level);
        let least = listed.collect::<Result<Vec<_>>>()?.into_iter().min();
        Ok(Self { principal, least_protection: least.unwrap_or(Protection::Authentication) })
    }

    pub fn authenticate(&self, mut stream: Box<dyn Stream>, host: &str) -> Result<Box<dyn Stream>> {
        let mut parts = self.principal.split(['/', '@']);
        let server = match (parts.next(), parts.next()) {
            (Some(service), Some("_HOST")) => Name::service(service, host)?,
            _ => Name::principal(&self.principal)?,
        };
        let mut context = Identity::current().greet(server)?;
        let mut step = |token: &[u8]| {
            context.step(token).map_err(|error| explain_handshake(&error.to_string(), PRINCIPAL))
        };
        let (mut token, mut is_established) = step(&[])?;
        send(&mut stream, &[START], b"GSSAPI")?;
        let mut answer = exchange(&mut stream, OK, &token)?;
        while !is_established {
            (token, is_established) = step(&answer)?;
            answer = exchange(&mut stream, OK, &token)?;
        }

        let offer = context.unwrap(&answer, false)?.first().copied().unwrap_or_default();
        let protection = [Protection::Privacy, Protection::Integrity, Protection::Authentication]
            .into_iter()
            .find(|level| offer & *level as u8 != 0 && *level >= self.least_protection)
            .ok_or_else(|| err!(Denied, "it offers less protection than {PROTECTION} asks for"))?;
        // The three bytes after the level are the longest frame that we take.
        let longest = if protection == Protection::Authentication { 0 } else { u8::MAX };
        let choice = context.wrap(&[protection as u8, longest, longest, longest], false)?;
        exchange(&mut stream, COMPLETE, &choice)?;
        Ok(Box::new(SaslStream { stream, context, protection, received: Cursor::default() }))
    }
}

/// Sends a step of the handshake, and gives the server's.
fn exchange(stream: &mut dyn Stream, status: u8, token: &[u8]) -> Result<Vec<u8>> {
    let mut answer = || -> io::Result<_> {
        send(stream, &[status], token)?;
        let mut status = [0];
        stream.read_exact(&mut status)?;
        Ok((status[0], receive(stream, MAX_STEP_BYTES)?))
    };
    match answer().map_err(|cause| misunderstood("SASL", cause))? {
        (OK | COMPLETE, token) => Ok(token),
        (BAD | ERROR, words) => Err(explain_handshake(&String::from_utf8_lossy(&words), PRINCIPAL)),
        (other, _) => Err(misunderstood("SASL", format_args!("its status was {other}"))),
    }
}

fn send(stream: &mut dyn Stream, prefix: &[u8], frame: &[u8]) -> io::Result<()> {
    let length = u32::try_from(frame.len()).map_err(io::Error::other)?;
    stream.write_all(&[prefix, &length.to_be_bytes(), frame].concat())?;
    stream.flush()
}

/// The frame grows as its bytes arrive, so a false length allocates nothing.
fn receive(stream: &mut dyn Stream, limit: u32) -> io::Result<Vec<u8>> {
    let (mut length, mut frame) = ([0; 4], Vec::new());
    stream.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    if length > limit {
        return Err(io::Error::other(format!("a frame of {length} bytes is over the limit")));
    }
    if stream.take(length.into()).read_to_end(&mut frame)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(frame)
}

struct SaslStream {
    stream: Box<dyn Stream>,
    context: SecurityContext,
    protection: Protection,
    /// What is left of the last frame.
    received: Cursor<Vec<u8>>,
}

impl Read for SaslStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.received.position() >= self.received.get_ref().len() as u64 {
            let frame = receive(&mut self.stream, MAX_FRAME_BYTES)?;
            self.received = Cursor::new(match self.protection {
                Protection::Authentication => frame,
                level => self.context.unwrap(&frame, level == Protection::Privacy)?,
            });
        }
        self.received.read(buffer)
    }
}

impl Write for SaslStream {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let frame = match self.protection {
            Protection::Authentication => message,
            level => &self.context.wrap(message, level == Protection::Privacy)?,
        };
        send(&mut self.stream, &[], frame).map(|()| message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
