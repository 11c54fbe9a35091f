//! Imports point one way, as docs/architecture.md draws them.

use std::path::Path;

const LAYERS: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("messages", &["model"]),
    ("sched", &["model", "messages"]),
    ("store", &["model", "messages"]),
    ("exec", &["model", "messages"]),
    ("net", &["model", "messages"]),
    ("actors", &["model", "messages", "sched", "store", "exec", "net"]),
    ("daemon", &["model", "messages", "sched", "store", "exec", "net", "actors", "web"]),
    ("client", &["model", "messages", "net"]),
    ("web", &["model", "messages", "net", "client", "actors"]),
    ("errand", &["model", "messages", "exec", "net", "client"]),
    ("cli", &["model", "messages", "exec", "net", "client", "daemon"]),
];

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
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for entry in source.read_dir().unwrap().map(|entry| entry.unwrap().file_name()) {
        assert!(
            entry == "bin" || entry == "lib.rs" || LAYERS.iter().any(|(layer, _)| entry == *layer),
            "{entry:?} is in no layer"
        );
    }
    LAYERS.iter().for_each(|(layer, allowed)| check(&source.join(layer), layer, allowed));
}
