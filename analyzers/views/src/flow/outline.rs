//! Where in the program each operation is: the annotations around it, its pass, and its module.

use std::collections::BTreeMap;

use marey_graph::{BarKind, Scope};

use crate::step::items::Item;

const DEEPEST: usize = 12;

/// Two calls of one annotation differ in the number.
pub(super) type Place<'a> = (&'a str, usize);

/// The items must be in the order in which the host asked for them.
pub(super) fn places<'a>(items: &[Item<'a>], scopes: &[Scope<'a>]) -> Vec<Vec<Place<'a>>> {
    let has_modules = items.iter().any(|item| item.module.is_some());
    let mut paths = around(items, scopes, has_modules);

    let mut known = BTreeMap::new();
    let mut split = |module: &'a str| known.entry(module).or_insert_with(|| segments(module)).clone();
    let own: Vec<_> = items.iter().map(|item| item.module.map(&mut split)).collect();
    let with_module: Vec<_> = (0..items.len()).filter(|&at| own[at].is_some()).collect();
    let module_of = |at: usize| {
        let next = with_module.partition_point(|&other| other < at);
        let beside = |place: usize| with_module.get(place).filter(|&&other| paths[other] == paths[at]);
        let neighbours = next.checked_sub(1).and_then(beside).zip(beside(next));
        let neighbours = neighbours.and_then(|(&before, &after)| own[before].as_ref().zip(own[after].as_ref()));
        match (&own[at], neighbours) {
            (Some(own), _) => own.clone(),
            // Gradients are accumulated outside any module, just after the one that they belong to.
            (None, Some((before, _))) if items[at].key.kind == BarKind::Compute => {
                if paths[at].iter().any(|place| place.0 == Scope::BACKWARD) { before.clone() } else { Vec::new() }
            }
            (None, Some((before, after))) => {
                before.iter().zip(after).take_while(|(a, b)| a == b).map(|(&shared, _)| shared).collect()
            }
            (None, None) => Vec::new(),
        }
    };
    let modules: Vec<_> = (0..items.len()).map(module_of).collect();
    paths.iter_mut().zip(modules).for_each(|(path, module)| path.extend(module.into_iter().map(|name| (name, 0))));
    paths
}

/// With modules, an annotation inside the model would cut them apart, so only those around it count.
fn around<'a>(items: &[Item<'a>], scopes: &[Scope<'a>], has_modules: bool) -> Vec<Vec<Place<'a>>> {
    let backward: Vec<_> = scopes.iter().filter(|scope| scope.is_backward()).collect();
    let next_backward = |time| backward.partition_point(|pass| pass.time.end <= time);
    let is_in_backward = |time| backward.get(next_backward(time)).is_some_and(|pass| pass.time.start <= time);
    let counts = |scope: &Scope| {
        scope.is_backward() || !(has_modules && (scope.is_in_module || is_in_backward(scope.time.start)))
    };
    let (mut ahead, mut open) = (scopes.iter().zip(1..).filter(|(scope, _)| counts(scope)).peekable(), Vec::new());
    let mut paths = Vec::<Vec<Place>>::new();
    for item in items {
        open.extend(std::iter::from_fn(|| ahead.next_if(|(scope, _)| scope.time.start <= item.asked_at)));
        open.retain(|(scope, _): &(&Scope, usize)| item.asked_at < scope.time.end);
        let mut path: Vec<_> = open.iter().take(DEEPEST).map(|&(scope, number)| (scope.name, number)).collect();
        // `backward()` on one thread and the nodes on another say the same.
        path.dedup_by(|inner, outer| inner.0 == Scope::BACKWARD && outer.0.to_lowercase().contains(Scope::BACKWARD));
        let pass = next_backward(item.asked_at);
        let is_model = matches!(item.key.kind, BarKind::Compute | BarKind::Memory);
        let continues = paths.last().is_some_and(|last| last.first() == Some(&("forward", pass)));
        let is_forward = match path.first() {
            Some(outermost) => outermost.0.ends_with(".forward"),
            None => (is_model || continues) && item.key.kind != BarKind::DataLoading,
        };
        if is_forward && pass < backward.len() {
            path.insert(0, ("forward", pass));
        }
        paths.push(path);
    }
    paths
}

/// An index stays with its list, as in `layers.0`.
fn segments(module: &str) -> Vec<&str> {
    let is_index = |rest: &str| rest.split('.').next().is_some_and(|next| next.parse::<u32>().is_ok());
    let cuts = module.match_indices('.').map(|(at, _)| at).filter(|&at| !is_index(&module[at + 1..]));
    let mut start = 0;
    let segment = |end: usize| &module[std::mem::replace(&mut start, end + 1)..end];
    cuts.take(DEEPEST).chain([module.len()]).map(segment).collect()
}
