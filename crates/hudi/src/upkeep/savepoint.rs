//! Tags. Each is a property, and a savepoint so that Hudi's own cleaner keeps its files too.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use tarnfs_base::error::Result;
use tarnfs_table::tags;

use crate::decisions::{Decision, Step};
use crate::read::groups::TimelinePoint;
use crate::timeline::{ActionState, InstantName};
use crate::write::instants::Action;
use crate::{HudiTable, actions};

const AUTHOR: &str = "tarnfs";

impl HudiTable {
    /// The decision that makes a tag name a snapshot, or that deletes it.
    pub(super) fn tagging(&self, name: &str, id: Option<&str>) -> Result<Decision> {
        let mut decision = self.decision()?;
        let former = decision.state.properties.remove(&tags::property(name));
        if let Some(id) = id {
            decision.state.properties.insert(tags::property(name), id.to_owned());
            if !self.timeline.savepoints.contains(id) {
                decision.latest = self.next_time("");
                decision.steps.extend(self.savepoint(id, name, &decision.latest)?);
            }
        }
        if let Some(former) = former
            .filter(|former| tags::of(&decision.state.properties).all(|(_, id)| id != *former))
        {
            decision.steps.extend(self.release(&former)?);
            decision.state.has_lost_tag = true;
        }
        Ok(decision)
    }

    fn savepoint(&self, instant: &str, name: &str, completed: &str) -> Result<[Step; 2]> {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for group in self.groups_at(&TimelinePoint::at(self.rank_of(instant)?), &|_| true)?.groups {
            let base =
                group.base.as_ref().map(|base| tarnfs_table::TableFile::location(&**base).name());
            files
                .entry(group.id.partition.clone())
                .or_default()
                .extend(base.into_iter().chain(group.log_names()).map(str::to_owned));
        }
        let partitions = files.iter().map(|(path, files)| {
            (&**path, json!({"partitionPath": path, "savepointDataFile": files}))
        });
        let metadata = json!({"savepointedBy": AUTHOR, "savepointedAt": self.env.clock.now_ms(), "comments": name, "partitionMetadata": partitions.collect::<Value>()});
        let action = self.action(Action::Savepoint, instant);
        Ok([
            Step::put(self.root(), &action.inflight(), &[]),
            action.complete(self.root(), completed, metadata)?,
        ])
    }

    /// The steps that delete a write's savepoint, unless another engine made it.
    pub(super) fn release(&self, instant: &str) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for file in self.timeline.files.iter().map(|file| &file.location) {
            let name = InstantName::parse(file.name());
            if name.is_some_and(|it| {
                (it.instant, it.action, it.state) == (instant, "savepoint", ActionState::Completed)
            }) && actions::parse::<Value>(&self.env.store.get(file)?, &["savepointedBy"])?["savepointedBy"]
                == AUTHOR
            {
                steps.extend(
                    [file, &self.action(Action::Savepoint, instant).inflight()]
                        .map(|file| Step::delete(self.root(), file)),
                );
            }
        }
        Ok(steps)
    }
}
