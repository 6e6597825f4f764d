//! Deals a change stream of many tables into a file for each table that it feeds.
//!
//! Those files hold events as the producers' modules reduced them, with no schema, so the passes
//! that check and commit them read a small part of the stream's bytes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use tarnfs_base::env::Env;
use tarnfs_base::error::{Context, Result, bail, contain_panic, err};
use tarnfs_base::pipeline::{self, ResultStream};

use super::debezium::SeenSchemas;
use super::origin::{Connector, Producer};
use super::{
    ChangeEvent, EventOrigin, EventReader, Origins, RecordKind, RowOperation, SourceTable,
    StreamReach,
};
use crate::source::json::{self, JsonRecord};
use crate::source::text::TextChunk;
use crate::{Input, refusal};

#[derive(Serialize, Deserialize)]
pub struct RoutedEvent<'a> {
    /// In the file that was dropped.
    pub line: u64,
    pub origin: u128,
    #[serde(borrow)]
    pub event: ChangeEvent<'a>,
}

pub struct SplitStream<T> {
    pub parts: BTreeMap<T, Input>,
    /// The parts whose events say where they are in their source's log.
    pub with_positions: BTreeSet<T>,
    pub reach: StreamReach,
}

/// The events of one stretch of a file.
#[derive(Default)]
struct ReducedEvents {
    text: Vec<u8>,
    /// Each event's origin and line, and where it ends in `text`.
    events: Vec<(Arc<EventOrigin>, u64, usize)>,
    /// The origins whose events have positions.
    with_positions: HashSet<u128>,
    reach: StreamReach,
}

/// `route` gives the destination of a source table's events, or none to skip them.
pub fn split<T: Ord + Clone>(
    env: &Env,
    input: &Input,
    route: &dyn Fn(&SourceTable) -> Result<Option<T>>,
) -> Result<SplitStream<T>> {
    contain_panic(|| deal(env, input, route)).map_err(|error| refusal(error, &input.name))
}

fn deal<T: Ord + Clone>(
    env: &Env,
    input: &Input,
    route: &dyn Fn(&SourceTable) -> Result<Option<T>>,
) -> Result<SplitStream<T>> {
    let origins = Origins::default();
    let work = json::stretches(crate::source::open_json(input)?).map(move |stretch| {
        let ((text, records), origins) = (stretch?, origins.clone());
        Ok(Box::new(std::iter::once_with(move || reduce(text, &records, &origins)))
            as ResultStream<_>)
    });
    let mut stream = SplitStream {
        parts: BTreeMap::new(),
        with_positions: BTreeSet::new(),
        reach: StreamReach::default(),
    };
    let mut destinations = HashMap::new();
    for reduced in pipeline::flatten(Box::new(work), env.threads)? {
        let (reduced, mut start): (ReducedEvents, _) = (reduced?, 0);
        let mut texts: BTreeMap<T, Vec<u8>> = BTreeMap::new();
        for (origin, line, end) in reduced.events {
            let destination = match destinations.entry(origin.id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let destination = stream.admit(env, input, &origin, line, route);
                    new.insert(destination.context(format_args!("line {line}"))?)
                }
            };
            if let Some(destination) = destination {
                texts.entry(destination.clone()).or_default().extend(&reduced.text[start..end]);
            }
            start = end;
        }
        // No file stays open, since a stream may feed thousands of tables.
        for (part, text) in
            texts.iter().filter_map(|(to, text)| Some((stream.parts.get(to)?, text)))
        {
            File::options()
                .append(true)
                .open(&part.path)?
                .write_all(text)
                .context("the cache directory")?;
        }
        stream
            .with_positions
            .extend(reduced.with_positions.iter().filter_map(|id| destinations.get(id)?.clone()));
        stream.reach = stream.reach.then(reduced.reach);
    }
    Ok(stream)
}

impl<T: Ord + Clone> SplitStream<T> {
    /// Finds where an origin's events go, and begins that part if it is the first to go there.
    fn admit(
        &mut self,
        env: &Env,
        input: &Input,
        origin: &Arc<EventOrigin>,
        line: u64,
        route: &dyn Fn(&SourceTable) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let table = origin
            .table
            .as_ref()
            .ok_or_else(|| err!(Invalid, "the event does not name its table"))?;
        let Some(destination) = route(table)? else { return Ok(None) };
        if !self.parts.contains_key(&destination) {
            let file = Arc::new(NamedTempFile::new_in(env.cache.scratch_dir())?.into_temp_path());
            let part = Input::new(file.to_path_buf(), input.name.clone());
            self.parts.insert(
                destination.clone(),
                Input { is_routed: true, temporary: Some(file), ..part },
            );
        }
        self.parts.get(&destination).inspect(|part| part.origins.add(line, origin));
        Ok(Some(destination))
    }
}

fn reduce(text: TextChunk, records: &[JsonRecord], origins: &Origins) -> Result<ReducedEvents> {
    let (text, mut reduced) = (text.into_text()?, ReducedEvents::default());
    let mut schemas = SeenSchemas::default();
    for record in records {
        let (json, line) = (record.within(&text)?, record.line);
        let object = match schemas.recognize(json) {
            Some(object) => object,
            None => record.parse(&text).inspect(|object| schemas.add(json, object))?,
        };
        let reader = EventReader { origins, table: None, line };
        let kind = reader.read(&object, &mut |origin, event| {
            // The events that follow a snapshot have positions, though its own may have none.
            let is_read = event.operation == RowOperation::Read;
            if event.position.is_some()
                || is_read && origin.producer == Producer::Debezium(Connector::Postgresql)
                || is_read && object.get("position").is_some()
            {
                reduced.with_positions.insert(origin.id);
            }
            reduced.reach.highest = reduced.reach.highest.max(event.position);
            serde_json::to_writer(
                &mut reduced.text,
                &RoutedEvent { line, origin: origin.id, event },
            )?;
            reduced.text.push(b'\n');
            reduced.events.push((origin.clone(), line, reduced.text.len()));
            Ok(())
        });
        match kind.context(format_args!("line {line}"))? {
            RecordKind::Row => bail!(
                Invalid,
                "line {line}: this is not an event of Debezium, wal2json, Canal or Maxwell; plain rows go in their own table's inbox"
            ),
            RecordKind::Events => {}
            kind => {
                reduced.reach = reduced.reach.then(StreamReach {
                    is_in_transaction: Some(kind == RecordKind::InTransaction),
                    highest: super::wal2json::position(&object),
                });
            }
        }
    }
    Ok(reduced)
}
