//! `.tarnfs/`. Where tables have groups of their own, its files are made for each user who asks.

use std::sync::Arc;

use super::file::StaticText;
use super::node::{Body, Node};
use super::{CONTROL, NodeList, STARTED_MS};
use crate::warehouse::{Audience, User, Warehouse};

/// Looking this name up has the mount survey its tables, for `status --check`. It never exists.
pub const SURVEY: &str = "survey";
const FILES: [&str; 3] = ["errors.log", "metrics", "status.json"];

pub fn directory() -> Node {
    Node::new(None, CONTROL, Body::Control)
}

pub fn list(warehouse: &Arc<Warehouse>, user: &User) -> NodeList {
    let entry = |name: &&str| Some(((*name).to_owned(), file(warehouse, name, user)?));
    FILES.iter().filter_map(entry).collect()
}

pub fn lookup(warehouse: &Arc<Warehouse>, name: &str, user: &User) -> Option<Node> {
    match name {
        SURVEY if is_informed(warehouse, user) => warehouse.survey_now(),
        "metrics" if is_informed(warehouse, user) => warehouse.survey_if_due(),
        _ => {}
    }
    file(warehouse, name, user)
}

/// Unless tables have groups of their own, the kernel has checked this already.
fn is_informed(warehouse: &Warehouse, user: &User) -> bool {
    !warehouse.access().has_groups() || warehouse.access().knows(user)
}

fn file(warehouse: &Warehouse, name: &str, user: &User) -> Option<Node> {
    let text = match name {
        _ if !is_informed(warehouse, user) => return None,
        "errors.log" => warehouse.error_log(user),
        "metrics" => warehouse.metrics(user),
        "status.json" => format!("{:#}\n", warehouse.status(user)),
        _ => return None,
    };
    let owner = warehouse.access().has_groups().then_some(user.uid);
    let text = StaticText { bytes: text.into(), modified_ms: *STARTED_MS };
    let node = Node::new(None, (owner, text.bytes.clone()), Body::File(Arc::new(text)));
    Some(node.only_for(owner.map_or(Audience::Readers, Audience::User)).passing())
}
