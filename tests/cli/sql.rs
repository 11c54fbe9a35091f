//! `sql`.

use crate::common::*;

/// One failed, one retried and one plain task; then a huge array, cancelled in part.
fn with_history() -> Cluster {
    let cluster = Cluster::with_cpus(2);
    cluster.run(
        &["--array", "1-3", "--retries", "1", "--cpus", "2", "--mem", "1G"],
        "[ $DUNLIN_ATTEMPT -ge $DUNLIN_TASK_ID ] || exit 5",
    );
    cluster.submit(&["--hold", "--array", "0-299999999:3"], "true");
    cluster.ok(&["cancel", "2.30-59"]);
    cluster
}

#[test]
fn the_views_agree_with_the_listings() {
    let cluster = with_history();
    let fields =
        "job_id AS job, task_index AS \"index\", state, node, attempts, exit_code, signal, reason, error, started_at,
                  finished_at, cpu_seconds, peak_mem, NULL AS item, NULL AS \"row\"";
    let listed = |target| {
        let mut tasks = cluster.json(&["tasks", target]);
        tasks.as_array_mut().unwrap().iter_mut().for_each(|task| drop(task.as_object_mut().unwrap().remove("nodes")));
        tasks
    };
    assert_eq!(cluster.sql(&format!("SELECT {fields} FROM tasks WHERE job_id = 1")), listed("1"));
    assert_eq!(
        cluster.sql(&format!("SELECT {fields} FROM tasks WHERE job_id = 2 AND task_index < 99")),
        listed("2.0-98")
    );
    let job = cluster.json(&["job", "1"]);
    let expected = json!([{"name": "sh", "user": job["user"], "state": "failed", "submitted_at": job["submitted_at"], "tasks": 3}]);
    assert_eq!(cluster.sql("SELECT name, user, state, submitted_at, tasks FROM jobs WHERE id = 1"), expected);
    assert_eq!(
        cluster.ok(&[
            "sql",
            "--csv",
            "SELECT task_index, attempt, state, exit_code, node, cpus, mem >> 30 AS g FROM attempts WHERE peak_mem > 0"
        ]),
        "task_index,attempt,state,exit_code,node,cpus,g\n1,1,succeeded,0,n1,2,1\n2,1,failed,5,n1,2,1\n2,2,succeeded,0,n1,2,1\n\
         3,1,failed,5,n1,2,1\n3,2,failed,5,n1,2,1\n"
    );
    assert_eq!(cluster.ok(&["sql", "SELECT name, state, cpus FROM nodes"]), "name  state  cpus\nn1    up     2\n");
}

#[test]
fn tasks_without_a_record_appear_and_are_found_without_a_scan() {
    let cluster = with_history();
    // A scan of the 100,000,000 would pass the time limit.
    let indices = |condition: &str| {
        cluster.ok(&["sql", "--csv", "--timeout=3s", &format!("SELECT task_index AS i FROM tasks WHERE {condition}")])
    };
    assert_eq!(indices("job_id = 2 AND state = 'cancelled' AND task_index > 50"), "i\n51\n54\n57\n");
    assert_eq!(indices("task_index = 299999997"), "i\n299999997\n");
    assert_eq!(indices("task_index IN (2, 6, 7) AND state != 'succeeded'"), "i\n6\n");
    assert_eq!(indices("task_index < -1"), "i\n");
    assert_eq!(indices("job_id = 1 AND task_index > 1.5"), "i\n2\n3\n");
    assert_eq!(indices("job_id = 1 AND (task_index = 1 OR task_index > 2)"), "i\n1\n3\n");
    assert_eq!(indices("(job_id = 1 AND task_index = 1) OR (job_id = 2 AND task_index = 6)"), "i\n1\n6\n");
    assert_eq!(indices("task_index > 299999996.5 AND task_index < '299999998'"), "i\n299999997\n");
    cluster.ok(&["cancel", "2"]);
    assert_eq!(indices("state = 'held'"), "i\n");
}

#[test]
fn nothing_can_be_changed_or_read_beyond_the_views() {
    let cluster = with_history();
    let forbidden = [
        "DELETE FROM job_records",
        "UPDATE job_records SET name = 'x' RETURNING id",
        "CREATE TEMP TABLE t(a)",
        "DROP VIEW jobs",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA journal_mode = DELETE",
        "SELECT * FROM pragma_database_list",
        "BEGIN",
        "SELECT * FROM Environments",
        "WITH jobs AS (SELECT spec FROM specs) SELECT * FROM jobs",
        "SELECT key_digest FROM node_records",
        "WITH attempts AS (SELECT error FROM steps) SELECT * FROM attempts",
        "SELECT 1 FROM (SELECT 1 AS job) JOIN main.output USING (job)",
        "SELECT count(*) FROM credentials",
        "SELECT * FROM array_indices(1, 0, 9)",
    ];
    for sql in forbidden {
        assert_eq!(cluster.call(&["sql", sql]).fails(1, &["only a SELECT"]).stdout, b"", "{sql}");
    }
    cluster.call(&["sql", "DELETE FROM jobs"]).fails(1, &[]);
    cluster.call(&["sql", "SELECT 1; DELETE FROM job_records"]).fails(1, &[]);
    cluster.call(&["sql", "SELECT load_extension('x')"]).fails(1, &[]);
    cluster.call(&["sql", "SELECT nothing FROM jobs"]).fails(1, &["nothing"]);
    cluster.call(&["sql", "SELECT zeroblob(1e9)"]).fails(1, &["limit of 1 MiB"]);
    assert!(!cluster.path("other.db").exists() && !cluster.path("copy.db").exists());
    assert_eq!(cluster.sql("SELECT count(*) AS n FROM jobs WHERE name = 'sh';"), json!([{"n": 2}]));
}

#[test]
fn a_runaway_query_is_stopped_and_holds_nobody_up() {
    let cluster = Cluster::with_cpus(1);
    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
    cluster.call(&["sql", "--timeout", "200ms", endless]).fails(1, &["stopped", "200ms", "--timeout"]);
    let threads = format!("cat /proc/{}/task/*/comm | grep -c '^sql'", cluster.server_pid());
    let runaway = cluster.spawn(&["sql", "--timeout", "1h", endless]);
    until("it runs", || cluster.shell(&threads).stdout == b"1\n");
    cluster.run(&[], "true").ok();
    assert_eq!(cluster.sql("SELECT state FROM jobs"), json!([{"state": "succeeded"}]));
    drop(runaway);
    until("it ends with its client", || cluster.shell(&threads).stdout == b"0\n");
}

#[test]
fn text_stays_text() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&["--name", "=cmd(),\"x\"\x1b"], "true");
    assert_eq!(
        cluster.ok(&["sql", "--csv", "SELECT name, -1 AS n, NULL AS z FROM jobs"]),
        "name,n,z\n\"'=cmd(),\"\"x\"\"\\u{1b}\",-1,\n"
    );
    assert_eq!(cluster.sql("SELECT 1 AS a, x'00ff' AS a"), json!([{"a": 1, "a_2": "00ff"}]));
    assert_eq!(
        cluster.shell("printf '\\357\\273\\277-- saved on Windows\\r\\nSELECT 7 AS n;\\r\\n' | dunlin sql -").ok(),
        "n\n7\n"
    );
}

#[test]
fn the_documented_queries_and_columns_exist() {
    let cluster = with_history();
    cluster.ok(&["cancel", "2"]);
    cluster.ok(&["prune", "2"]);
    let (manual, help) = (include_str!("../../docs/sql.md"), cluster.ok(&["sql", "--help"]));
    let examples: Vec<&str> = manual.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() >= 3);
    examples.iter().for_each(|sql| assert_ne!(cluster.sql(sql), json!([]), "{sql}"));
    for view in ["jobs", "tasks", "attempts", "nodes"] {
        let row = manual.lines().find(|line| line.starts_with(&format!("| `{view}` |"))).unwrap();
        cluster
            .sql(&format!("SELECT {} FROM {view}", row.split('`').skip(3).step_by(2).collect::<Vec<_>>().join(", ")));
        for column in cluster.sql(&format!("SELECT * FROM {view} LIMIT 1"))[0].as_object().unwrap().keys() {
            assert!(manual.contains(&format!("`{column}`")) && help.contains(column), "{view}.{column}");
        }
    }
}
