//! Commits, against a simple model.
