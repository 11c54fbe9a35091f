//! The configuration file.

use std::time::Duration;

use dunlin::daemon::config::Config;

use crate::common::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/dunlin.toml");

#[test]
fn the_example_loads_however_it_was_saved() {
    let example = Config::load(EXAMPLE.as_ref()).unwrap();
    assert_eq!((example.server.lease, example.agent.mem), (Some(Duration::from_secs(60)), Some(240 << 30)));
    let cluster = Cluster::unstarted();
    cluster.write("saved.toml", format!("\u{feff}{}", std::fs::read_to_string(EXAMPLE).unwrap().replace('\n', "\r\n")));
    assert_eq!(Config::load(&cluster.path("saved.toml")), Ok(example));
}

#[test]
fn flags_win_over_the_file() {
    let cluster = Cluster::unstarted();
    cluster.ok(&["up", "--config", EXAMPLE, "--listen", "127.0.0.1:0", "--cpus", "3"]);
    let node = cluster.json(&["node", "n01"]);
    assert_eq!(json!([node["cpus"], node["labels"]]), json!([3, {"rack": "r1"}]));
    assert!(cluster.ok(&["status"]).contains("negotiator-3"));
}

#[test]
fn a_mistake_names_file_and_line() {
    let cluster = Cluster::unstarted();
    let cases = [
        ("[server]\n\nshard = 2\n", "bad.toml:3", "shard"),
        ("# comment\n[serve]\n", "bad.toml:2", "serve"),
        ("[agent]\nmem = 4\n", "bad.toml:2", "4G"),
        ("[server]\nshards = 0\n", "bad.toml:2", "from 1"),
        ("[log]\nformat = json\n", "bad.toml:2", "quoted"),
    ];
    for (text, place, phrase) in cases {
        cluster.write("bad.toml", text);
        for daemon in ["server", "agent", "up"] {
            cluster.call(&[daemon, "--config", "bad.toml"]).fails(2, &[place, phrase]);
        }
    }
    assert!(!cluster.dir.exists());
}
