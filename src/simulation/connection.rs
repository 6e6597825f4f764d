//! One process's connection to the disk. Every call passes a gate, which may run other
//! processes first, and which decides how the call goes wrong.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use tarnfs_base::error::{Result, bail};
use tarnfs_base::store::{Backend, DirectoryListing, Location, ObjectInfo, Put, ReadRange, Sink};

use super::disk::{Defect, Disk};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Read,
    List,
    Write,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    None,
    /// The call fails and does nothing.
    Error,
    /// The same, as a full disk. Only writes meet it.
    Full,
    /// The call is applied, and then fails.
    LostReply,
    /// The call is applied; its reply is lost; the client sends it again.
    Repeated,
    /// A write fails now and is applied some time later.
    Late,
    /// The call is applied, and the process dies before it hears so.
    Kill,
    /// The call is applied, and every process dies, with whatever was not synced.
    PowerLoss,
}

pub type Gate = Arc<dyn Fn(Op, &Location) -> StoreFault + Send + Sync>;

#[derive(Clone)]
pub struct StoreConnection {
    disk: Arc<Mutex<Disk>>,
    gate: Gate,
    boot: u64,
    killed: Arc<AtomicBool>,
}

impl StoreConnection {
    pub fn new(disk: Arc<Mutex<Disk>>, gate: Gate) -> Self {
        let boot = disk.lock().boot;
        Self { disk, gate, boot, killed: Arc::default() }
    }

    /// A dead process's code runs on to its end, but none of its calls has any effect.
    pub fn is_dead(&self) -> bool {
        self.killed.load(Ordering::Relaxed) || self.disk.lock().boot != self.boot
    }

    fn call<T>(
        &self,
        op: Op,
        location: &Location,
        apply: impl Fn(&mut Disk) -> Result<T>,
    ) -> Result<T> {
        self.apply(self.pass(op, location), op, apply)
    }

    fn pass(&self, op: Op, location: &Location) -> StoreFault {
        let fault = if self.is_dead() { StoreFault::Error } else { (self.gate)(op, location) };
        if self.is_dead() { StoreFault::Error } else { fault }
    }

    fn apply<T>(
        &self,
        fault: StoreFault,
        op: Op,
        apply: impl Fn(&mut Disk) -> Result<T>,
    ) -> Result<T> {
        let mut disk = self.disk.lock();
        match fault {
            StoreFault::Full if op == Op::Write => bail!(NoSpace, "No space left on device"),
            StoreFault::None | StoreFault::Full => return apply(&mut disk),
            StoreFault::Error | StoreFault::Late => bail!(Io, "the store did not answer"),
            _ => drop(apply(&mut disk)),
        }
        match fault {
            StoreFault::Repeated => return apply(&mut disk),
            StoreFault::Kill => self.killed.store(true, Ordering::Relaxed),
            StoreFault::PowerLoss => disk.lose_power(),
            _ => {}
        }
        bail!(Io, "the reply was lost")
    }
}

impl Backend for StoreConnection {
    fn get(&self, location: &Location, span: ReadRange) -> Result<(Bytes, ObjectInfo)> {
        let (bytes, object) = self.call(Op::Read, location, |disk| disk.get(location))?;
        let range = match span {
            ReadRange::All => 0..object.size,
            ReadRange::Tail(len) => object.size.saturating_sub(len)..object.size,
            ReadRange::Range(range) if range.end <= object.size => range,
            ReadRange::Range(_) => bail!(Corrupt, "is shorter than expected"),
        };
        Ok((bytes.slice(range.start as usize..range.end as usize), object))
    }

    fn head(&self, location: &Location) -> Result<ObjectInfo> {
        Ok(self.get(location, ReadRange::All)?.1)
    }

    fn list(&self, directory: &Location) -> Result<DirectoryListing> {
        self.call(Op::List, directory, |disk| Ok(disk.list(directory)))
    }

    fn walk(&self, directory: &Location) -> Result<Vec<ObjectInfo>> {
        self.call(Op::List, directory, |disk| Ok(disk.walk(directory)))
    }

    fn put(&self, location: &Location, bytes: Bytes, how: Put) -> Result<()> {
        let fault = self.pass(Op::Write, location);
        if fault == StoreFault::Late {
            self.disk.lock().in_flight.push((location.clone(), bytes.clone(), how));
        }
        self.apply(fault, Op::Write, |disk| disk.put(location, bytes.clone(), how))
    }

    fn create(&self, location: &Location) -> Result<Box<dyn Sink>> {
        Ok(Box::new(SimulatedUpload {
            connection: self.clone(),
            location: location.clone(),
            bytes: Vec::new(),
        }))
    }

    fn sync(&self, directory: &Location) -> Result<()> {
        if self.is_dead() {
            bail!(Io, "the store did not answer");
        }
        self.disk.lock().sync(directory);
        Ok(())
    }

    fn delete(&self, location: &Location) -> Result<()> {
        self.call(Op::Delete, location, |disk| {
            disk.delete(location);
            Ok(())
        })
    }
}

struct SimulatedUpload {
    connection: StoreConnection,
    location: Location,
    bytes: Vec<u8>,
}

impl Write for SimulatedUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink for SimulatedUpload {
    fn finish(self: Box<Self>) -> Result<()> {
        let synced = self.connection.disk.lock().defect != Some(Defect::DataNotSynced);
        self.connection.put(
            &self.location,
            self.bytes.into(),
            if synced { Put::Replace } else { Put::Hint },
        )
    }
}
