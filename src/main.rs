//! tarnfs mounts lakehouse tables as ordinary files.
//!
//! `cli` has a file for each command. `mount` opens a `warehouse`, which holds the tables of every
//! format that are in use. `vfs` shows those tables as a filesystem, and `fuse` serves that to the
//! kernel. The work itself is done by the libraries in `crates/`, and
//! `docs/internals/architecture.md` is the map of them.

mod cli;
mod define;
mod fuse;
mod hive;
mod mirror;
mod outbox;
#[cfg(test)]
mod simulation;
mod verify;
mod vfs;
mod warehouse;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // The allocator asks for huge pages, and buffers here are short-lived: zeroing 2 MiB for
    // each costs a quarter of a scan's CPU time. Where this is refused, only speed is lost.
    let _ = nix::sys::prctl::set_thp_disable(true);
    cli::main()
}
