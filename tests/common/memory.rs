//! What must hold on a node named n1 with 400M, however its memory is enforced.

use super::{Cluster, UNTIL_GO, json, own_name, until};

/// Shell code that takes this many MiB, and keeps them until the file `go` exists.
pub fn hog(mib: u32) -> String {
    format!("{{ head -c {mib}M /dev/zero; touch full-$DUNLIN_JOB_ID; {UNTIL_GO}; }} | tail -n 1 > /dev/null")
}

fn await_full(cluster: &Cluster, job: &str) {
    until("it has its memory", || cluster.path(format!("full-{job}")).exists());
}

fn await_taken(cluster: &Cluster, mib: u64) {
    until("the server knows", || cluster.json(&["node", "n1"])["mem_used"].as_u64() >= Some(mib << 20));
}

pub fn assert_memory_is_enforced(cluster: &Cluster) {
    // The command itself never notices, and would exit 0.
    let over = cluster.submit(&["--mem", "30M"], &format!("({}) & sleep 1000", hog(100)));
    cluster.call(&["wait", &over]).fails(1, &["out of memory on n1", "--mem"]);
    cluster.assert_task(&over, json!({"state": "failed", "reason": "out-of-memory"}));
    let greedy = cluster.submit(&[], &hog(600));
    cluster.call(&["wait", &greedy]).fails(1, &["out of memory"]);
}

pub fn assert_used_memory_counts(cluster: &Cluster) {
    let borrower = cluster.submit(&[], &hog(250));
    await_taken(cluster, 240);
    let owner = cluster.submit(&["--mem", "350M"], &hog(280));
    assert_eq!(cluster.reason(&owner), "resources");
    cluster.write("go", "");
    cluster.ok(&["wait", &borrower, &owner]);
    cluster.assert_task(&borrower, json!({"attempts": 1}));
}

pub fn assert_eviction_is_free(cluster: &Cluster) {
    let owner = cluster.submit(&["--mem", "300M"], &format!("until [ -e grow ]; do sleep 0.02; done; {}", hog(250)));
    cluster.await_count(&owner, "running", 1);
    let victim = cluster.submit(&[], &hog(200));
    await_full(cluster, &victim);
    cluster.write("grow", "");
    await_full(cluster, &owner);
    cluster.await_count(&victim, "waiting", 1);
    cluster.write("go", "");
    cluster.call(&["wait", &owner, &victim]).fails(0, &["was evicted", "costs no retry"]);
    cluster.assert_task(&owner, json!({"attempts": 1}));
    cluster.assert_task(&victim, json!({"state": "succeeded", "attempts": 2}));
}

pub fn assert_files_in_memory_count(cluster: &Cluster) {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let path = file.path().display().to_string();
    cluster.run(&["--mem", "100M"], &format!("head -c 40M /dev/zero > {path}")).ok();
    await_taken(cluster, 39);
    let next = cluster.submit(&["--mem", "380M"], "true");
    cluster.assert_finding("files-in-memory", &[&format!("{path} of {} takes 40M", own_name())]);
    assert_eq!(cluster.count(&next, "waiting"), 1);
    drop(file);
    cluster.ok(&["wait", &next]);
}
