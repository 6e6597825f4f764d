//! Parts a copied table from its original.
//!
//! Hudi finds data files beneath wherever the table is, so a copy needs little. Two things name
//! whole paths: the setting for a lock file, and other engines' plans that have yet to be run.

use tarnfs_base::error::{Result, bail};
use tarnfs_table::{Relocation, retry_lost_races};

use crate::HudiTable;
use crate::write::HudiHead;
use crate::write::locks::{PREFIX, SharedLock};

pub fn relocate(head: &HudiHead, dry_run: bool) -> Result<Relocation> {
    let table = head.refresh()?;
    table.check_plans()?;
    let (mut relocation, directory) = (Relocation::default(), table.root().join(".hoodie"));
    let lifetime = match table.writer().map(|writer| &writer.lock) {
        Ok(SharedLock::File(file, _)) if file.relative_to(table.root()).is_some() => {
            return Ok(relocation);
        }
        Ok(SharedLock::File(file, lifetime)) if file.as_str().contains("/.hoodie/") => *lifetime,
        Ok(SharedLock::None | SharedLock::Storage(_)) | Err(_) => return Ok(relocation),
        Ok(_) => {
            relocation.notes.push(format!(
                "it takes the same lock as the table that it was copied from, if it was; \
                 `tarnfs adopt --set {PREFIX}KEY=VALUE` gives it another"
            ));
            return Ok(relocation);
        }
    };
    let setting = format!("{PREFIX}filesystem.path");
    relocation.changed = true;
    relocation.notes.push(format!(
        "its lock file was in the original; other writers need {setting}={directory}"
    ));
    if !dry_run {
        retry_lost_races(head, || {
            let mut turn = head.turn_under(&SharedLock::File(directory.join("lock"), lifetime))?;
            let mut decision = turn.base.decision()?;
            decision.state.properties.insert(setting.clone(), directory.to_string());
            turn.decide(decision)
        })?;
    }
    Ok(relocation)
}

impl HudiTable {
    /// Hudi's next job would run such a plan on the original's files. tarnfs never runs one.
    fn check_plans(&self) -> Result<()> {
        let own = format!("/{}/", self.root().split().1);
        let deleting = self
            .timeline
            .pending
            .iter()
            .filter(|(_, it)| ["clean", "rollback"].contains(&&*it.action));
        for (instant, pending) in deleting {
            let Some(request) = &pending.requested else { continue };
            let plan =
                String::from_utf8_lossy(&self.env.store.get(&request.location)?).into_owned();
            if plan.contains(":/") && !plan.contains(&own) {
                bail!(
                    Unsupported,
                    "the copy was made during another engine's {} {instant}, whose plan would have \
                     Hudi delete the original's files; delete the files whose names begin {instant} \
                     in {}, and run this again",
                    pending.action,
                    request.location.parent()
                );
            }
        }
        Ok(())
    }
}
