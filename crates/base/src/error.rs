//! The one error type: a kind that callers act on, a message that users read, and its cause.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use crate::avro::DecodeError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The user's file or argument is wrong, and will be wrong again.
    Invalid,
    /// A stated limit was passed.
    Limit,
    /// A disk or a quota is full.
    NoSpace,
    /// The table cannot be written.
    ReadOnly,
    NotFound,
    AlreadyExists,
    Denied,
    /// Another writer committed first: plan again.
    Conflict,
    /// A commit may or may not have landed.
    OutcomeUnknown,
    /// The table uses a feature that tarnfs cannot merge correctly.
    Unsupported,
    /// A stored file breaks its format's rules.
    Corrupt,
    /// The store or the disk failed; the same call may work later.
    Io,
    /// The work was asked to stop.
    Cancelled,
    /// A bug in tarnfs. The table and the user's file are not at fault.
    Internal,
}

/// Cloneable, so that every waiter on one shared fetch or commit gets its failure.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// The library's or the system's error that this one was made from.
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), source: None }
    }

    /// Keeps the error that led to this one.
    pub fn caused_by(self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(cause)), ..self }
    }

    /// The messages of the errors beneath this one, outermost first. They may hold credentials.
    pub fn causes(&self) -> String {
        let first = std::error::Error::source(self);
        let causes = std::iter::successors(first, |cause| cause.source());
        causes.map(ToString::to_string).collect::<Vec<_>>().join("; ")
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same work may succeed later, with no change to what was asked.
    pub fn may_pass(&self) -> bool {
        use ErrorKind::{Cancelled, Conflict, Denied, Io, NoSpace, OutcomeUnknown};
        matches!(self.kind, Io | NoSpace | Denied | Conflict | OutcomeUnknown | Cancelled)
    }

    /// The same message under another kind: a damaged drop is `Invalid`, not `Corrupt`.
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Puts what was being worked on in front of the message.
    pub fn context(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Converts a library's error, keeping the kind of ours or of an I/O error that it wraps.
    fn wrapping(
        error: impl std::error::Error + Send + Sync + 'static,
        mut kind: ErrorKind,
    ) -> Self {
        let first: &(dyn std::error::Error + 'static) = &error;
        for cause in std::iter::successors(Some(first), |cause| cause.source()) {
            if let Some(ours) = cause.downcast_ref::<Self>() {
                return ours.clone();
            }
            if let Some(io) = cause.downcast_ref::<io::Error>() {
                if let Some(ours) = io.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
                    return ours.clone();
                }
                if io.raw_os_error().is_some() {
                    kind = kind_of(io);
                    break;
                }
            }
        }
        Self::new(kind, &error).caused_by(error)
    }
}

/// Builds an [`Error`]: `err!(Invalid, "line {line} is too long")`.
#[macro_export]
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] built as [`err!`] builds it.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::err!($($error)+))
    };
}

pub use {bail, err};

pub trait Context<T> {
    /// Puts what was being worked on in front of a failure's message.
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|error| error.into().context(subject))
    }
}

/// Gives `None` for a failure that only says that something is not there.
pub fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Runs library code on bytes we did not write. A panic in it fails that one job, as `Corrupt`.
pub fn contain_panic<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(job).unwrap_or_else(|text| Err(err!(Corrupt, "could not be decoded: {text}")))
}

/// Runs our own code. A panic in it fails that one job, as `Internal`.
pub fn contain_bug<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(job).unwrap_or_else(|text| Err(err!(Internal, "a bug in tarnfs: {text}")))
}

fn catch_panic<T>(job: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no reason given").to_owned()
    })
}

fn kind_of(error: &io::Error) -> ErrorKind {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => ErrorKind::NotFound,
        io::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
        io::ErrorKind::PermissionDenied => ErrorKind::Denied,
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
        io::ErrorKind::FileTooLarge => ErrorKind::Limit,
        io::ErrorKind::ReadOnlyFilesystem => ErrorKind::ReadOnly,
        _ => ErrorKind::Io,
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = kind_of(&error);
        Self::wrapping(error, kind)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl From<Error> for parquet::errors::ParquetError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Malformed(cause) => err!(Corrupt, "cannot be decoded: {cause}"),
            DecodeError::Unsupported(what) => err!(Unsupported, "{what} is not supported"),
        }
    }
}

macro_rules! decoding_errors {
    ($($library:ty),+) => {$(
        impl From<$library> for Error {
            fn from(error: $library) -> Self {
                Self::wrapping(error, ErrorKind::Corrupt)
            }
        }
    )+};
}

decoding_errors!(
    apache_avro::Error,
    arrow::error::ArrowError,
    iceberg::Error,
    parquet::errors::ParquetError,
    serde_json::Error
);

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn the_cause_survives_context_and_a_change_of_kind() {
        let error = Error::from(io::Error::from_raw_os_error(libc::ENOSPC));
        let error = error.context("a file").with_kind(ErrorKind::Io).clone();
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        assert_eq!(cause.and_then(io::Error::raw_os_error), Some(libc::ENOSPC));
    }

    #[test]
    fn a_panic_of_ours_is_not_taken_for_damage() {
        let ours = contain_bug::<()>(|| panic!("ours")).unwrap_err();
        let theirs = contain_bug::<()>(|| contain_panic(|| panic!("theirs"))).unwrap_err();
        assert_eq!([ours.kind(), theirs.kind()], [ErrorKind::Internal, ErrorKind::Corrupt]);
    }
}
