//! Imports point one way, as the table in docs/architecture.md says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A row of the table.
struct Layer {
    modules: Vec<&'static str>,
    /// The rows that it may import, itself included.
    allowed: Vec<usize>,
}

fn layers() -> Vec<Layer> {
    let table = include_str!("../docs/architecture.md").split("## Layers").nth(1).unwrap();
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let mut layers = Vec::new();
    for row in table.lines().filter(|line| line.starts_with("| `")) {
        let cells = Vec::from_iter(row.split('|'));
        let above = |name| layers.iter().position(|layer: &Layer| layer.modules.contains(&name));
        let named = quoted(cells[3]).map(|name| above(name).unwrap_or_else(|| panic!("{name} is not above {row}")));
        let common = ["model", "messages"].into_iter().filter_map(above);
        let allowed = named.chain(common).chain([layers.len()]).collect();
        layers.push(Layer { modules: quoted(cells[1]).collect(), allowed });
    }
    layers
}

fn row_of(layers: &[Layer], module: &str) -> usize {
    let all = layers.iter().enumerate().flat_map(|(row, layer)| layer.modules.iter().map(move |name| (*name, row)));
    let longest = all.filter(|(name, _)| Path::new(module).starts_with(name)).max_by_key(|(name, _)| name.len());
    longest.unwrap_or_else(|| panic!("{module} is not in the table")).1
}

/// Each file of the library, as its path within `src/` and its text.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut found) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
        if path.is_dir() && name != "bin" {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.is_file() && name != "lib.rs" {
            found.push((name.to_owned(), std::fs::read_to_string(&path).unwrap()));
        }
    }
    found
}

/// The paths from the crate's root that a file names, with slashes. A top-level `use super::` counts too.
fn imports(module: &str, text: &str) -> Vec<String> {
    let path_at = |rest: &str| {
        rest.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':').next().unwrap().replace("::", "/")
    };
    let parent = module.rsplit_once('/').map_or(String::new(), |(parent, _)| format!("{parent}/"));
    let siblings = text.split("\nuse super::").skip(1).map(|rest| format!("{parent}{}", path_at(rest)));
    text.split("crate::").skip(1).map(path_at).chain(siblings).collect()
}

#[test]
fn each_layer_uses_only_those_above_it_in_the_table() {
    let layers = layers();
    for (file, text) in sources() {
        let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
        let allowed = &layers[row_of(&layers, module)].allowed;
        for used in imports(module, &text) {
            assert!(allowed.contains(&row_of(&layers, &used)), "{file} uses {used}");
        }
    }
}

#[test]
fn the_folder_of_actors_holds_only_actors() {
    let plumbing = ["mod.rs", "mailbox.rs", "meter.rs", "queue/requests.rs"];
    for (file, text) in sources() {
        if file.strip_prefix("actors/").is_some_and(|name| !plumbing.contains(&name)) {
            assert!(text.contains(" Behaviour for "), "{file} defines no actor");
        } else if file != "actors/mailbox.rs" {
            assert!(!text.contains(" Behaviour for "), "{file} defines an actor");
        }
    }
}

#[test]
fn the_core_names_no_other_scheduler() {
    let is_core = |file: &str| ["sched/", "exec/", "store/"].iter().any(|folder| file.starts_with(folder));
    for (file, text) in sources().into_iter().filter(|(file, _)| is_core(file)) {
        let text = text.to_lowercase();
        for name in ["slurm", "pbs", "torque", "grid engine", "gridengine", "sge_", "condor"] {
            assert!(!text.contains(name), "{file} names {name}");
        }
    }
}

/// A folder counts as one service.
#[test]
fn the_servers_services_do_not_import_each_other_in_a_circle() {
    let service = |module: &str| {
        let depth = if module.starts_with("compat/") { 3 } else { 2 };
        Vec::from_iter(module.split('/').take(depth)).join("/")
    };
    let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (file, text) in sources() {
        if ["server/", "compat/server/", "messages/supervisor"].iter().any(|start| file.starts_with(start)) {
            let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
            let others = imports(module, &text).into_iter().map(|used| service(&used));
            uses.entry(service(module)).or_default().extend(others.filter(|used| *used != service(module)));
        }
    }
    assert_no_circle(uses);
}

fn assert_no_circle(mut uses: BTreeMap<String, BTreeSet<String>>) {
    while let Some(leaf) = uses.keys().find(|name| uses[*name].iter().all(|used| !uses.contains_key(used))).cloned() {
        uses.remove(&leaf);
    }
    assert!(uses.is_empty(), "these are in a circle, or import one: {:?}", uses.keys());
}

/// The Queue's parts use each other's types, but none knows the Queue, and none imports one that imports it.
#[test]
fn the_queues_parts_do_not_import_each_other_in_a_circle() {
    const PARTS: &str = "sched/queue/parts/";
    let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (file, text) in sources().into_iter().filter(|(file, _)| file.starts_with(PARTS)) {
        assert!(!text.contains("super::super") && !text.contains("crate::sched"), "{file} reaches out of the parts");
        let module = file.trim_end_matches(".rs");
        let parts = imports(module, &text).into_iter().filter(|used| used.starts_with(PARTS));
        uses.insert(module.into(), parts.map(|used| Vec::from_iter(used.split('/').take(4)).join("/")).collect());
    }
    assert!(uses["sched/queue/parts/job_table"].contains("sched/queue/parts/job"), "the imports were not found");
    assert_no_circle(uses);
}

#[test]
fn one_function_of_the_queue_writes_the_state_of_tasks() {
    let queue = sources().into_iter().filter(|(file, _)| file.starts_with("sched/queue/"));
    let writers = queue.flat_map(|(file, text)| vec![file; text.matches("tasks.set(").count()]);
    assert_eq!(Vec::from_iter(writers), ["sched/queue/parts/job_table.rs"]);
}
