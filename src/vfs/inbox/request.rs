//! What a complete drop asks of its table, under the settings of its entrance.

use tarnfs_base::error::{Result, bail, err};
use tarnfs_input::{CommitOn, DropMode, InboxSettings, Input};
use tarnfs_table::{Description, DropSource};
use tarnfs_write::DropRequest;

use super::commit::{CompleteDrop, Completion};
use super::item::Item;
use super::{Inbox, Recipient, names};

impl Inbox {
    /// A request with no inputs has nothing to commit.
    pub(super) fn request(&self, drop: &CompleteDrop) -> Result<DropRequest> {
        let called = |rest: &[String], file| [rest, &drop.beneath(file)].concat();
        for file in &drop.files {
            if let Some(flaw) = file.flaw() {
                let rest = self.route(&drop.path).map_or(&[][..], |route| route.rest);
                return Err(flaw.cause.context(called(rest, file).join("/")));
            }
        }
        let version = match self.recipient() {
            Recipient::Table(table) if drop.needs_the_table() => {
                Some(table.any_head()?.last_seen())
            }
            recipient => recipient.known_version(),
        };
        self.follow_settings();
        let route = self.route(&drop.path).ok_or_else(|| err!(Invalid, "not in the inbox"))?;
        let properties =
            version.as_ref().map(|it| it.description().properties.clone()).unwrap_or_default();
        let settings = InboxSettings::read(&properties, route.inbox)?;
        let directory = match (route.inbox, route.rest) {
            (None, [name, _, ..]) => Some(name.as_str()),
            (Some(names::UPDATE | names::DELETE) | None, _) => None,
            (Some(name), _) if version.is_some() => {
                Some(name).filter(|it| !InboxSettings::names(&properties).contains(*it))
            }
            (Some(_), _) => None,
        };
        if let Some(name) = directory
            && self.was_named(name)
        {
            bail!(
                Invalid,
                "the inbox {name} has lost its settings, which said how to read this; set them again, or move the file to another directory"
            );
        }
        let mut request = DropRequest::new(route.mode(&settings), Vec::new(), Vec::new());
        if let Some(version) = &version {
            self.check_keeps_hidden_values(request.mode, version.description())?;
        }
        match (&drop.completed_by, &drop.files[..]) {
            (Completion::Markers(markers), [file]) => {
                request.stated_rows = self.verify_markers(file, markers)?
            }
            (Completion::Upload, _) if settings.commit_on == CommitOn::Marker => {
                bail!(Invalid, "the inbox came to need a marker while this file was being sent")
            }
            _ => {}
        }
        for file in &drop.files {
            let (called, on_disk) = (called(route.rest, file), file.on_disk.lock().clone());
            let (name, path, levels) =
                (called.join("/"), self.disk_path(file), names::levels(&called));
            let (id, sha256) = (on_disk.name.id, file.sha256(&path)?);
            request.retry |= on_disk.was_tried;
            request.sources.push(DropSource::new(id, name.clone(), sha256, drop.sender.uid));
            if request.mode == DropMode::Replace && matches!(drop.item, Item::File(_)) {
                if called.len() > 1 {
                    bail!(
                        Invalid,
                        "{name}: one file of a directory would replace the whole table; send the files as a .zip, or rename their directory into place"
                    );
                }
                if file.size() == 0 {
                    bail!(Invalid, "{name}: a file with no bytes is not the whole table");
                }
            }
            // A file with no bytes has no trailer, and none of the rows that a marker counts.
            if file.size() == 0
                && settings.dialect.trailer.is_none()
                && request.stated_rows.unwrap_or(0) == 0
            {
                continue;
            }
            names::check_directories(request.mode, &called)?;
            let input =
                Input { levels, inbox: route.inbox.map(str::to_owned), ..Input::new(path, name) };
            request.inputs.extend(tarnfs_input::unpacked(
                &self.shared.env,
                input,
                self.shared.state.limits.file,
            )?);
        }
        Ok(request)
    }

    /// Some modes take nothing from the stored rows, and a sender cannot know of a hidden column.
    fn check_keeps_hidden_values(&self, mode: DropMode, table: &Description) -> Result<()> {
        let starts_afresh =
            mode == DropMode::Overwrite || mode.removes_others() && table.key.is_empty();
        let (hidden, mut columns) =
            (self.recipient().hidden(), table.schema.as_struct().fields().iter());
        if starts_afresh && columns.any(|field| hidden.includes(&field.name, field.id)) {
            bail!(
                Invalid,
                "this inbox's mode would erase the columns that the mount hides; use `tarnfs put`, \
                 or another mount"
            );
        }
        Ok(())
    }
}
