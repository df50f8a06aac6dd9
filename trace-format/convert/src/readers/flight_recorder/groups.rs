//! What a dump says of its process: its groups, how far it had come in each, and its rank.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Group;

use super::entries::Entry;
use crate::readers::plain_data::Value;
use crate::stage::Capture;

const DEFAULT_GROUP: &str = "default_pg";

pub(super) fn describe(dump: Value, entries: &[Entry], file_name: &str, capture: &mut Capture) {
    let mut groups = BTreeMap::new();
    for (name, config) in dump.get("pg_config").members() {
        let description = config.get("desc").text().map(str::to_owned);
        let group = Group { ranks: ranks(config.get("ranks")).into(), backend: None, description };
        groups.extend(name.name().filter(|name| !name.is_empty()).map(|name| (name.into_owned(), group)));
    }
    let names = names_by_id(dump, entries, &groups);
    for entry in entries {
        let group = groups.entry(entry.group.to_string()).or_default();
        if group.backend.is_none() {
            group.backend = Some(entry.backend.to_owned()).filter(|backend| !backend.is_empty());
            let described = || entry.raw.get("process_group").items().nth(1)?.text().map(str::to_owned);
            group.description = group.description.take().or_else(described);
        }
    }
    capture.rank = rank(entries, &groups, file_name);

    let process = &mut capture.process;
    for (id, counts) in dump.get("pg_status").members() {
        let launched = counts.get("last_enqueued_collective").integer().filter(|&count| count >= 0);
        process.last_sequences.extend(id.integer().and_then(|id| names.get(&id).cloned()).zip(launched));
    }
    let world = groups.values().find(|group| group.description.as_deref() == Some(DEFAULT_GROUP));
    process.world_size = world.and_then(|group| group.ranks.len().try_into().ok()).filter(|&size| size > 0);
    process.groups = groups;
    let library = dump.get("nccl_version").text().or(dump.get("comm_lib_version").text());
    for (component, version) in [("flight_recorder", dump.get("version").text()), ("nccl", library)] {
        process.versions.extend(version.filter(|it| !it.is_empty()).map(|it| (component.to_owned(), it.to_owned())));
    }
}

/// A list, or the text of one. Empty if any of it is no rank.
fn ranks(listed: Value) -> Vec<i32> {
    let ranks: Option<Vec<i32>> = match listed.text() {
        Some(text) => text.trim_matches(['[', ']']).split(',').map(|rank| rank.trim().parse().ok()).collect(),
        None => listed.items().map(|rank| rank.integer()?.try_into().ok()).collect(),
    };
    ranks.filter(|ranks| ranks.iter().all(|&rank| rank >= 0)).unwrap_or_default()
}

/// Entries give both. For the other groups it follows from the order, since ids and names both count up as groups are
/// made: either each group listed has a status, or each group made is listed.
fn names_by_id(dump: Value, entries: &[Entry], groups: &BTreeMap<String, Group>) -> BTreeMap<i64, String> {
    let known: BTreeMap<_, _> = entries.iter().filter_map(|it| Some((it.group_id?, it.group.to_string()))).collect();
    let ids: BTreeSet<_> = dump.get("pg_status").members().filter_map(|(id, _)| id.integer()).collect();
    let in_order: Option<BTreeMap<u64, _>> =
        groups.keys().map(|name| Some((name.parse().ok()?, name.clone()))).collect();
    let in_order = in_order.unwrap_or_default().into_values();
    let inferred: BTreeMap<_, _> = match ids.len() == in_order.len() {
        true => ids.iter().copied().zip(in_order).collect(),
        false => (0..).zip(in_order).collect(),
    };
    let fits =
        ids.iter().all(|id| inferred.contains_key(id)) && known.iter().all(|(id, it)| inferred.get(id) == Some(it));
    if fits { inferred } else { known }
}

/// A dump does not give it. But its rank is in all its groups, names itself in messages, and ends its file's name.
fn rank(entries: &[Entry], groups: &BTreeMap<String, Group>, file_name: &str) -> Option<i32> {
    let members = groups.values().map(|group| group.ranks.iter().copied().collect::<BTreeSet<_>>());
    let sender = entries.iter().find_map(|entry| groups.get(&*entry.group)?.ranks.get(entry.places.0?).copied());
    let possible = members.filter(|ranks| !ranks.is_empty()).chain(sender.map(|rank| [rank].into()));
    let possible = possible.reduce(|a, b| &a & &b).unwrap_or_default();
    if possible.len() == 1 {
        return possible.first().copied();
    }
    let name = file_name.to_ascii_lowercase();
    let numbers = |text: &str| -> Vec<Option<i32>> {
        let runs = text.split(|letter: char| !letter.is_ascii_digit()).filter(|run| !run.is_empty());
        runs.map(|run| run.parse().ok().filter(|_| run.len() <= 6)).collect()
    };
    let labelled = name.rsplit_once("rank").and_then(|(_, rest)| numbers(rest).first().copied());
    labelled.or(numbers(&name).pop())?.filter(|rank| possible.is_empty() || possible.contains(rank))
}
