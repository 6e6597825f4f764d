//! Who makes a call on an inbox.

use std::any::Any;
use std::sync::Arc;

use crate::warehouse::User;

/// A user, and which of that user's programs or connections is calling, if the front end knows.
#[derive(Clone)]
pub struct Sender {
    pub uid: u32,
    pub token: Option<Arc<dyn WriterToken>>,
}

/// A front end's own way of identifying a writer.
pub trait WriterToken: Any + Send + Sync {
    fn relation_to(&self, earlier: &dyn WriterToken) -> WriterRelation;
    fn user(&self) -> User;
}

/// What one writer is to an earlier one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriterRelation {
    Same,
    /// Another run of the same program, which has a drop of its own to make.
    SecondRun,
    /// Any other program, such as the `chmod` that a script runs after `cp`.
    Other,
}

impl Sender {
    pub fn anonymous(uid: u32) -> Self {
        Self { uid, token: None }
    }

    pub fn user(&self) -> User {
        self.token.as_ref().map_or(User { uid: self.uid, ..User::default() }, |token| token.user())
    }

    pub(super) fn relation_to(&self, earlier: &Self) -> WriterRelation {
        match (&self.token, &earlier.token) {
            (Some(token), Some(earlier)) => token.relation_to(&**earlier),
            (None, None) => WriterRelation::Same,
            _ => WriterRelation::Other,
        }
    }
}
