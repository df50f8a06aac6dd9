//! What the arguments of an event say of a communication.

use marey_format::internal::{Group, NameId, Process, words};

use super::event::Event;
use crate::json::decimal::integer;
use crate::json::scan::unquoted;
use crate::json::text::{compact, decode};
use crate::readers::communication::{element_type, operation};
use crate::stage::{Call, Texts, has_too_many_members};

const LARGEST_GROUP: i64 = 1 << 20;

/// Of the dispatcher's operator, whose scalar arguments are there if shapes were recorded.
pub(super) fn dispatched(op: NameId, event: &Event, elements: Option<i64>) -> Call {
    let scalars = strings(event, "Concrete Inputs");
    let scalar = |place: usize| scalars.get(place)?.parse::<i32>().ok();
    let (peer_in_group, tag) = match op {
        words::SEND | words::RECV if scalars.len() == 4 => (scalar(2), scalar(3)),
        words::BROADCAST => (scalar(2), None),
        words::REDUCE | words::GATHER | words::SCATTER => (scalar(3), None),
        _ => (None, None),
    };
    let mut call = Call { peer_in_group, elements, ..Call::new(op) };
    call.row.tag = tag.map(i64::from);
    call
}

/// Of a backend's own annotation, whose inputs are the tensors that it sends.
pub(super) fn annotated(op: NameId, event: &Event, elements: Option<i64>, texts: &mut Texts) -> Call {
    let mut call = Call { elements, ..Call::new(op) };
    let element = strings(event, "Input type").first().and_then(|name| element_type(name));
    set_size(&mut call, elements, element, texts);
    call
}

/// Of `record_param_comms`, or of a kernel that has been given its arguments. It also learns the group's members.
pub(super) fn described(op: NameId, event: &Event, process: &mut Process, texts: &mut Texts) -> Call {
    let text = |key| event.arg(key).filter(|value| *value != b"null").map(|value| decode(unquoted(value)).text);
    let number = |key| event.arg(key).and_then(integer).filter(|&number| number >= 0);
    let named = text("Collective name");
    let mut call = Call::new(named.as_deref().map_or(op, operation));
    let op = call.row.op;
    let elements = number(if op == words::RECV { "Out msg nelems" } else { "In msg nelems" });
    set_size(&mut call, elements, text("dtype").and_then(|name| element_type(&name)), texts);
    let rank = |key| number(key).and_then(|rank| i32::try_from(rank).ok());
    call.row.peer = rank("Dst Rank").or(rank("Src Rank"));
    // For messages PyTorch counts over all peers, so the two sides do not agree.
    call.row.sequence = number("Seq").filter(|_| !matches!(op, words::SEND | words::RECV | words::UNKNOWN));

    if let Some(name) = text("Process Group Name").filter(|name| !name.is_empty()) {
        call.row.group_name = Some(texts.intern(&name));
        if !process.groups.contains_key(&name) && has_too_many_members(process) {
            return call;
        }
        process.groups.entry(name).or_insert_with(|| {
            let size = number("Group size");
            let spaced = || evenly_spaced(number("Global rank start")?, number("Global rank stride")?, size?);
            let ranks = text("Process Group Ranks").and_then(|list| listed(&list, size)).or_else(spaced);
            Group {
                ranks: ranks.unwrap_or_default().into(),
                backend: None,
                description: text("Process Group Description"),
            }
        });
    } else {
        note_unnamed_group(&mut call, event, texts);
    }
    call
}

/// Before PyTorch named groups, the inputs of `record_param_comms` were the data, if there is any, and then a sequence
/// number, this process's handle of the group, and its place in the group. A wait has no handle, and belongs to no
/// call.
fn note_unnamed_group(call: &mut Call, event: &Event, texts: &mut Texts) {
    let values = strings(event, "Concrete Inputs");
    let mut numbers = values.iter().skip_while(|value| value.is_empty()).map(|value| value.parse::<i64>().ok());
    let [Some(sequence), Some(handle), Some(place)] = [(); 3].map(|()| numbers.next().flatten()) else { return };
    if handle != 0 {
        call.row.communicator = Some(texts.intern(&format!("{handle:x}")));
        call.row.group_rank = place.try_into().ok();
        call.row.sequence = Some(sequence);
    }
}

fn set_size(call: &mut Call, elements: Option<i64>, element: Option<(&str, i64)>, texts: &mut Texts) {
    if let Some((name, bytes)) = element.filter(|_| call.row.op != words::UNKNOWN) {
        call.row.dtype = Some(texts.intern(name));
        call.row.bytes = elements.and_then(|elements| elements.checked_mul(bytes));
    }
}

/// A long list has an ellipsis before its last rank, and can be restored only if its ranks are evenly spaced.
fn listed(list: &str, size: Option<i64>) -> Option<Vec<i32>> {
    let shown: Vec<i32> = list.split(['[', ']', ',']).filter_map(|rank| rank.trim().parse().ok()).collect();
    if !list.contains("...") {
        return Some(shown).filter(|ranks| !ranks.is_empty());
    }
    let (&last, first @ &[a, b, ..]) = shown.split_last()? else { return None };
    let (start, stride) = (i64::from(a), i64::from(b) - i64::from(a));
    let ranks = evenly_spaced(start, stride, size.or((i64::from(last) - start).checked_div(stride).map(|n| n + 1))?)?;
    (ranks.starts_with(first) && ranks.last() == Some(&last)).then_some(ranks)
}

pub(super) fn evenly_spaced(start: i64, stride: i64, count: i64) -> Option<Vec<i32>> {
    let rank = |place: i64| i32::try_from(start.checked_add(place.checked_mul(stride)?)?).ok();
    (count <= LARGEST_GROUP && (stride > 0 || count == 1)).then(|| (0..count).map(rank).collect())?
}

fn strings(event: &Event, key: &str) -> Vec<String> {
    event.arg(key).and_then(|list| serde_json::from_str(&compact(list).text).ok()).unwrap_or_default()
}
