//! Files in, rows or refusals out.
