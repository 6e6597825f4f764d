//! The few GSSAPI calls (RFC 2744) that a Kerberos client needs. MIT's library is loaded at first
//! use, so tarnfs starts where it is not installed.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::time::Duration;

use libloading::Library;

use crate::error::{Error, Result, bail, err};

const LIBRARY: &str = "libgssapi_krb5.so.2";

// Object identifiers from RFC 1964, encoded.
const KERBEROS: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
const PRINCIPAL_NAME: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02\x01";
const SERVICE_AT_HOST: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x01\x04";

const CONTINUE_NEEDED: u32 = 1;
const ERROR_BITS: u32 = 0xFFFF_0000;
const INITIATE: c_int = 1;
const MAJOR_STATUS: c_int = 1;
const MINOR_STATUS: c_int = 2;
/// Mutual authentication, detection of replays and of reordering, privacy and integrity. Our
/// ticket is never delegated to the server.
const CONTEXT_FLAGS: u32 = 2 | 4 | 8 | 16 | 32;

/// A name, a credential or a context, which only the library looks into.
type Handle = *mut c_void;
type Release = unsafe extern "C" fn(*mut u32, *mut Handle) -> u32;

#[repr(C)]
struct Buffer {
    length: usize,
    bytes: *const u8,
}

#[repr(C)]
struct Oid {
    length: u32,
    bytes: *const u8,
}

#[repr(C)]
struct OidSet {
    count: usize,
    oids: *const Oid,
}

/// Pairs of a key and a value, which say where credentials are.
#[repr(C)]
struct CredentialStore {
    count: u32,
    pairs: *const [*const c_char; 2],
}

/// Declares the library's functions. Each also takes a place for its minor status, first, and
/// returns its major status.
macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn(*mut u32, $($argument),*) -> u32,)+
            _library: Library,
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: loading this library has no preconditions, the types are those of its
            // headers, and it stays loaded for as long as the pointers to its functions are kept.
            unsafe {
                let library = Library::new(LIBRARY)?;
                Ok(Functions { $($name: *library.get(stringify!($name))?,)+ _library: library })
            }
        }
    };
}

functions! {
    gss_import_name(*const Buffer, *const Oid, *mut Handle);
    gss_display_name(Handle, *mut Buffer, *mut *const Oid);
    gss_acquire_cred_from(
        Handle, u32, *const OidSet, c_int, *const CredentialStore, *mut Handle, *mut *mut OidSet,
        *mut u32
    );
    gss_inquire_cred(Handle, *mut Handle, *mut u32, *mut c_int, *mut *mut OidSet);
    gss_init_sec_context(
        Handle, *mut Handle, Handle, *const Oid, u32, u32, Handle, *const Buffer, *mut *const Oid,
        *mut Buffer, *mut u32, *mut u32
    );
    gss_wrap(Handle, c_int, u32, *const Buffer, *mut c_int, *mut Buffer);
    gss_unwrap(Handle, *const Buffer, *mut Buffer, *mut c_int, *mut u32);
    gss_display_status(u32, c_int, *const Oid, *mut u32, *mut Buffer);
    gss_release_buffer(*mut Buffer);
    gss_release_name(*mut Handle);
    gss_release_cred(*mut Handle);
    gss_delete_sec_context(*mut Handle, *mut Buffer);
}

fn functions() -> Result<&'static Functions> {
    static LOADED: LazyLock<Option<Functions>> = LazyLock::new(|| load().ok());
    LOADED.as_ref().ok_or_else(|| {
        err!(
            Unsupported,
            "Kerberos needs {LIBRARY}, which cannot be loaded; install the package libgssapi-krb5-2 or krb5-libs"
        )
    })
}

/// Calls a function of the library. Gives its major status, or its words for the failure.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let (gss, mut minor) = (functions()?, 0);
        // SAFETY: each pointer is to a value that outlives the call, or is null where RFC 2744
        // allows that, and each handle is owned by a value that has not been dropped.
        let major = unsafe { (gss.$function)(&mut minor, $($argument),*) };
        if major & ERROR_BITS == 0 { Ok(major) } else { Err(gss.failure(major, minor)) }
    }};
}

impl Functions {
    fn failure(&self, major: u32, minor: u32) -> Error {
        // The minor status is Kerberos's own, and says more.
        let (status, kind) = if minor == 0 { (major, MAJOR_STATUS) } else { (minor, MINOR_STATUS) };
        let mut text = Buffer::empty();
        // SAFETY: the pointers are to values that outlive the call.
        unsafe { (self.gss_display_status)(&mut 0, status, kind, null(), &mut 0, &mut text) };
        err!(Denied, "{}", String::from_utf8_lossy(&text.take()))
    }
}

impl Buffer {
    fn empty() -> Self {
        Self { length: 0, bytes: null() }
    }

    fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len(), bytes: bytes.as_ptr() }
    }

    /// Copies and frees what the library put in an empty buffer.
    fn take(mut self) -> Vec<u8> {
        let Some(gss) = functions().ok().filter(|_| !self.bytes.is_null()) else { return vec![] };
        // SAFETY: the library allocated this many bytes there, and nothing else refers to them.
        unsafe {
            let bytes = std::slice::from_raw_parts(self.bytes, self.length).to_vec();
            (gss.gss_release_buffer)(&mut 0, &mut self);
            bytes
        }
    }
}

impl Oid {
    fn of(bytes: &'static [u8]) -> Self {
        Self { length: bytes.len() as u32, bytes: bytes.as_ptr() }
    }
}

/// A name or a credential, released when dropped. It is null until a call has filled it.
struct Owned(Handle, Release);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the function is the one for this kind of handle, and it accepts a null one.
        unsafe { (self.1)(&mut 0, &mut self.0) };
    }
}

pub struct Name(Owned);

impl Name {
    /// Takes `name/instance@REALM`.
    pub fn principal(text: &str) -> Result<Self> {
        Self::import(text, PRINCIPAL_NAME)
    }

    /// A service on a host, whose full name and realm are found as `krb5.conf` says.
    pub fn service(service: &str, host: &str) -> Result<Self> {
        Self::import(&format!("{service}@{host}"), SERVICE_AT_HOST)
    }

    fn none() -> Result<Self> {
        Ok(Self(Owned(null_mut(), functions()?.gss_release_name)))
    }

    fn import(text: &str, kind: &'static [u8]) -> Result<Self> {
        let mut name = Self::none()?;
        call!(gss_import_name(&Buffer::of(text.as_bytes()), &Oid::of(kind), &mut name.0.0))?;
        Ok(name)
    }
}

pub struct Credential(Owned);

impl Credential {
    /// `store` may name a `ccache` and a `client_keytab`. From a keytab, the library gets a ticket
    /// whenever the one in the cache is half spent.
    pub fn acquire(principal: Option<&str>, store: &[(&CStr, &str)]) -> Result<Self> {
        let name = principal.map_or_else(Name::none, Name::principal)?;
        let values: Result<Vec<_>, _> = store.iter().map(|pair| CString::new(pair.1)).collect();
        let Ok(values) = values else { bail!(Invalid, "a keytab's name must not hold a NUL") };
        let pairs =
            store.iter().zip(&values).map(|((key, _), value)| [key.as_ptr(), value.as_ptr()]);
        let pairs: Vec<_> = pairs.collect();
        let store = CredentialStore { count: pairs.len() as u32, pairs: pairs.as_ptr() };
        let store = if pairs.is_empty() { null() } else { &raw const store };
        let kerberos = Oid::of(KERBEROS);
        let mut credential = Owned(null_mut(), functions()?.gss_release_cred);
        call!(gss_acquire_cred_from(
            name.0.0,
            u32::MAX,
            &OidSet { count: 1, oids: &kerberos },
            INITIATE,
            store,
            &mut credential.0,
            null_mut(),
            null_mut(),
        ))?;
        Ok(Self(credential))
    }

    /// The principal, and how long its ticket has left.
    pub fn inquire(&self) -> Result<(String, Duration)> {
        let (mut name, mut seconds, mut text) = (Name::none()?, 0, Buffer::empty());
        call!(gss_inquire_cred(self.0.0, &mut name.0.0, &mut seconds, null_mut(), null_mut()))?;
        call!(gss_display_name(name.0.0, &mut text, null_mut()))?;
        let principal = String::from_utf8_lossy(&text.take()).into_owned();
        Ok((principal, Duration::from_secs(seconds.into())))
    }
}

/// Our side of one connection: first the handshake, then the keys that protect its messages.
pub struct SecurityContext {
    context: Handle,
    credential: Credential,
    server: Name,
}

// SAFETY: the library ties no handle to a thread, and `&mut self` keeps calls apart.
unsafe impl Send for SecurityContext {}

impl SecurityContext {
    pub fn new(credential: Credential, server: Name) -> Self {
        Self { context: null_mut(), credential, server }
    }

    /// Takes the server's token, which is empty at first. Gives ours, and whether the server has
    /// now proved who it is.
    pub fn step(&mut self, token: &[u8]) -> Result<(Vec<u8>, bool)> {
        let mut reply = Buffer::empty();
        let status = call!(gss_init_sec_context(
            self.credential.0.0,
            &mut self.context,
            self.server.0.0,
            &Oid::of(KERBEROS),
            CONTEXT_FLAGS,
            0,
            null_mut(),
            &Buffer::of(token),
            null_mut(),
            &mut reply,
            null_mut(),
            null_mut(),
        ));
        let reply = reply.take();
        Ok((reply, status? & CONTINUE_NEEDED == 0))
    }

    /// Signs a message, and encrypts it too if it `is_private`.
    pub fn wrap(&mut self, message: &[u8], is_private: bool) -> Result<Vec<u8>> {
        let (message, mut wrapped) = (Buffer::of(message), Buffer::empty());
        call!(gss_wrap(self.context, is_private.into(), 0, &message, null_mut(), &mut wrapped))?;
        Ok(wrapped.take())
    }

    /// Checks that a message is the server's next, and was encrypted if it `is_private`.
    pub fn unwrap(&mut self, wrapped: &[u8], is_private: bool) -> Result<Vec<u8>> {
        let (wrapped, mut message, mut was_encrypted) = (Buffer::of(wrapped), Buffer::empty(), 0);
        let status =
            call!(gss_unwrap(self.context, &wrapped, &mut message, &mut was_encrypted, null_mut()));
        let message = message.take();
        if status? != 0 || (is_private && was_encrypted == 0) {
            bail!(Denied, "a message came out of order, or was not encrypted");
        }
        Ok(message)
    }
}

impl Drop for SecurityContext {
    fn drop(&mut self) {
        if let Some(gss) = functions().ok().filter(|_| !self.context.is_null()) {
            // SAFETY: the context is ours, and is not used again.
            unsafe { (gss.gss_delete_sec_context)(&mut 0, &mut self.context, null_mut()) };
        }
    }
}
