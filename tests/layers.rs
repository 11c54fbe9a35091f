//! Imports point one way, as the table in docs/architecture.md says.

use std::collections::BTreeMap;
use std::path::Path;

/// Each with those that it may use, which come earlier in the table.
fn layers() -> BTreeMap<&'static str, Vec<&'static str>> {
    let table = include_str!("../docs/architecture.md").split("## Layers").nth(1).unwrap();
    let mut layers = BTreeMap::new();
    for row in table.lines().filter(|line| line.starts_with("| `")) {
        let cells = Vec::from_iter(row.split('|'));
        let named = Vec::from_iter(cells[3].split('`').skip(1).step_by(2));
        assert!(named.iter().all(|name| layers.contains_key(name)), "{row}");
        let common = ["model", "messages"].into_iter().filter(|name| layers.contains_key(name));
        let allowed = common.chain(named).collect();
        layers.insert(cells[1].trim().trim_matches('`'), allowed);
    }
    layers
}

fn check(path: &Path, layer: &str, allowed: &[&str]) {
    if path.is_dir() {
        return path.read_dir().unwrap().for_each(|entry| check(&entry.unwrap().path(), layer, allowed));
    }
    for rest in std::fs::read_to_string(path).unwrap().split("crate::").skip(1) {
        let used = rest.split(|c: char| !c.is_alphanumeric()).next().unwrap();
        assert!(used == layer || allowed.contains(&used), "{} uses {used}", path.display());
    }
}

#[test]
fn each_layer_uses_only_those_beneath_it() {
    let (source, layers) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), layers());
    for folder in source.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()) {
        let layer = folder.file_name().unwrap().to_str().unwrap();
        if layer != "bin" {
            check(&folder, layer, layers.get(layer).unwrap_or_else(|| panic!("{layer} is not in the table")));
        }
    }
}
