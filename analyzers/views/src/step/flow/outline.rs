//! Where in the program each operation is: the annotations around it, its pass, and its module.

use std::collections::BTreeMap;

use marey_graph::{JobTime, Scope, TimeKind};

use crate::step::items::Item;

const DEEPEST: usize = 12;
const FORWARD: &str = "forward";

/// One level of an operation's path.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place<'a> {
    pub name: &'a str,
    /// Two calls of one annotation differ in this.
    call: usize,
}

/// The path of each item. The items must be in the order in which the host asked for them.
pub(super) fn places<'a>(items: &[Item<'a>], scopes: &[Scope<'a>]) -> Vec<Vec<Place<'a>>> {
    let mut paths = scopes_around(items, scopes);
    let modules = module_paths(items, &paths);
    for (path, module) in paths.iter_mut().zip(modules) {
        path.extend(module.into_iter().map(|name| Place { name, call: 0 }));
    }
    paths
}

/// The backward passes of a step, in order.
struct Passes<'s, 'a>(Vec<&'s Scope<'a>>);

impl Passes<'_, '_> {
    /// The position of the first pass that has not ended by this moment.
    fn next_after(&self, moment: JobTime) -> usize {
        self.0.partition_point(|pass| pass.time.end <= moment)
    }

    fn contain(&self, moment: JobTime) -> bool {
        self.0.get(self.next_after(moment)).is_some_and(|pass| pass.time.start <= moment)
    }
}

/// For each item, the annotations and the pass around it, outermost first.
fn scopes_around<'a>(items: &[Item<'a>], scopes: &[Scope<'a>]) -> Vec<Vec<Place<'a>>> {
    let passes = Passes(scopes.iter().filter(|scope| scope.is_backward).collect());
    // An annotation inside the model would cut its modules apart, so with modules only those around it count.
    let has_modules = items.iter().any(|item| item.module.is_some());
    let is_in_model = |scope: &Scope| !scope.is_backward && (scope.is_in_module || passes.contain(scope.time.start));
    let mut unopened = scopes.iter().zip(1..).filter(|(scope, _)| !(has_modules && is_in_model(scope))).peekable();

    let mut open = Vec::<(&Scope, usize)>::new();
    let mut paths = Vec::<Vec<Place>>::new();
    for item in items {
        while let Some(opened) = unopened.next_if(|(scope, _)| scope.time.start <= item.asked_at) {
            open.push(opened);
        }
        open.retain(|(scope, _)| item.asked_at < scope.time.end);
        let mut path: Vec<_> =
            open.iter().take(DEEPEST).map(|&(scope, call)| Place { name: scope.name, call }).collect();
        // `backward()` on one thread and the nodes on another say the same.
        path.dedup_by(|inner, outer| {
            inner.name == Scope::BACKWARD && outer.name.to_lowercase().contains(Scope::BACKWARD)
        });

        // What leads up to a backward pass is its forward pass.
        let forward = Place { name: FORWARD, call: passes.next_after(item.asked_at) };
        let follows_forward = paths.last().is_some_and(|previous| previous.first() == Some(&forward));
        let is_forward = match (path.first(), item.key.kind) {
            (Some(outermost), _) => outermost.name.ends_with(".forward"),
            (None, TimeKind::Compute | TimeKind::Memory) => true,
            (None, TimeKind::DataLoading) => false,
            (None, _) => follows_forward,
        };
        if is_forward && forward.call < passes.0.len() {
            path.insert(0, forward);
        }
        paths.push(path);
    }
    paths
}

/// The segments of each item's module. An item in no module goes by its neighbours in the same scopes.
fn module_paths<'a>(items: &[Item<'a>], scopes: &[Vec<Place>]) -> Vec<Vec<&'a str>> {
    let mut segments_by_module = BTreeMap::new();
    let mut in_modules = Vec::new();
    for (position, item) in items.iter().enumerate() {
        if let Some(module) = item.module {
            segments_by_module.entry(module).or_insert_with(|| segments(module));
            in_modules.push((position, module));
        }
    }
    let module_path = |position: usize| -> Option<Vec<&'a str>> {
        if let Some(module) = items[position].module {
            return Some(segments_by_module[module].clone());
        }
        let in_same_scopes =
            |&(other, module): &(usize, &str)| (scopes[other] == scopes[position]).then(|| &segments_by_module[module]);
        let (earlier, later) = in_modules.split_at(in_modules.partition_point(|&(other, _)| other < position));
        let before = in_same_scopes(earlier.last()?)?;
        let after = in_same_scopes(later.first()?)?;
        if items[position].key.kind == TimeKind::Compute {
            // Gradients are accumulated outside any module, just after the one that they belong to.
            let is_in_backward = scopes[position].iter().any(|place| place.name == Scope::BACKWARD);
            return is_in_backward.then(|| before.clone());
        }
        Some(before.iter().zip(after).take_while(|(a, b)| a == b).map(|(&shared, _)| shared).collect())
    };
    (0..items.len()).map(|position| module_path(position).unwrap_or_default()).collect()
}

/// Splits a module's path at its dots. An index stays with its list, as in `layers.0`.
fn segments(module: &str) -> Vec<&str> {
    let starts_with_index = |rest: &str| rest.split('.').next().is_some_and(|next| next.parse::<u32>().is_ok());
    let dots = module.match_indices('.').map(|(dot, _)| dot);
    let mut segments = Vec::new();
    let mut start = 0;
    for dot in dots.filter(|&dot| !starts_with_index(&module[dot + 1..])).take(DEEPEST) {
        segments.push(&module[start..dot]);
        start = dot + 1;
    }
    segments.push(&module[start..]);
    segments
}
