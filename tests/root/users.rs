//! A shared cluster, with accounts that are made for each test and removed after it.

use std::process::Command;

use crate::common::*;
use crate::open_cluster;

/// Each is also in a group of its own name with `-lab` after it.
struct Account(String);

impl Account {
    fn new(role: &str) -> Self {
        let account = Self(format!("dunlin-{role}-{:06x}", rand::random::<u32>() >> 8));
        account.administer("groupadd $0-lab && useradd --no-create-home --no-log-init --groups $0-lab $0");
        account
    }

    /// One at a time, since these programs give up on each other's locks.
    fn administer(&self, code: &str) {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        Process::start(Command::new("sh").args(["-c", code, &self.0]).env("PATH", "/usr/sbin:/usr/bin:/bin"))
            .finish()
            .ok();
    }

    /// With no set-up but the folder of the host's sockets.
    fn command(&self, cluster: &Cluster, code: &str) -> Command {
        let mut command = cluster.program("setpriv");
        command
            .args(["--reuid", &self.0, "--regid", &self.0, "--init-groups", "bash", "-c", code])
            .env_remove("DUNLIN_DIR");
        command
    }

    #[track_caller]
    fn shell(&self, cluster: &Cluster, code: &str) -> Ended {
        Process::start(&mut self.command(cluster, code)).finish()
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.administer("userdel --force $0; groupdel $0-lab");
    }
}

/// The daemons' folders are out of the users' reach, as in root's home.
fn shared(configuration: &str, cpus: u32) -> Cluster {
    let mut cluster = open_cluster();
    cluster.shell("mkdir -m 700 private; mkdir -m 1777 work").ok();
    cluster.dir = cluster.path("private/cluster");
    cluster.configure(configuration);
    cluster.adopt_node(
        "n1",
        cluster.agent_command("n1", &["--cpus", &cpus.to_string()]).env("DUNLIN_DIR", "private/host"),
    );
    cluster.await_node("n1", "up");
    cluster
}

#[test]
#[ignore = "needs root"]
fn a_task_has_its_owners_privileges_and_no_others() {
    let (alice, cluster) = (Account::new("alice"), shared("", 2));
    let name = &alice.0;
    let identity = "id; grep -E '^(Uid|Gid|Cap(Prm|Eff|Amb))' /proc/self/status";
    cluster.write(
        "job.sh",
        format!("#!/bin/sh\n{identity} > /dev/stdout; chmod u+w $0 2>/dev/null || echo lent; dunlin jobs --json | grep -c {name}"),
    );
    let expected = format!("{}lent\n1\n", alice.shell(&cluster, identity).ok());
    assert!(expected.contains(&format!("{name}-lab")));
    assert_eq!(alice.shell(&cluster, "dunlin run job.sh").ok(), expected);

    cluster
        .shell(&format!("echo kept > secret; mkdir -m 770 lab; chgrp {name}-lab lab; ln -s ../secret work/link"))
        .ok();
    for options in
        ["--stdout secret", "--stderr work/link", "--stdout new/file", "--cwd private", "--stdout /proc/self/mem"]
    {
        alice.shell(&cluster, &format!("dunlin run {options} -- true")).fails(1, &["Permission denied"]);
    }
    assert_eq!(cluster.read("secret"), "kept\n");
    alice.shell(&cluster, "dunlin run --stdout lab/new/out -- true").ok();
    assert_eq!(cluster.shell("stat -c %U lab/new lab/new/out").ok(), format!("{name}\n{name}\n"));
}

#[test]
#[ignore = "needs root"]
fn users_see_the_queue_and_read_and_change_only_their_own() {
    let (alice, bob, cluster) = (Account::new("alice"), Account::new("bob"), shared("", 2));
    alice.shell(&cluster, "dunlin run --key k -- /hush/nothing").fails(1, &[]);
    cluster.write("job.sh", format!("echo $0 > work/script; echo hush; {UNTIL_GO}"));
    alice.shell(&cluster, "WORD=hush dunlin submit --array 1-3 --max-running 1 job.sh hush").ok();
    until("it runs", || cluster.read("work/script").ends_with('\n'));

    let others = [
        "job 2",
        "tasks 2",
        "logs 2",
        "logs -f 2.1",
        "why 2",
        "wait 2",
        "cancel 2",
        "hold 2",
        "release 2",
        "retry 1",
        "prune 1",
        "edit 2 --priority 1",
    ];
    for command in others {
        assert_eq!(
            bob.shell(&cluster, &format!("dunlin {command}")).fails(1, &["belongs to"]).stdout,
            b"",
            "{command}"
        );
    }
    bob.shell(&cluster, "dunlin cancel 1-9").fails(1, &["no job of yours"]);
    bob.shell(&cluster, "dunlin logs last").fails(1, &["not submitted any"]);
    let admin = [
        "drain n1",
        "resume n1",
        "reserve n1 --user x",
        "reload",
        "limit x --cpus 1",
        "token node",
        "token user x",
        "cancel --user root",
    ];
    for command in admin {
        bob.shell(&cluster, &format!("dunlin {command}")).fails(1, &["only an admin"]);
    }
    bob.shell(&cluster, "dunlin backup work/copy").fails(1, &["only root"]);
    bob.shell(&cluster, "cat $(cat work/script)").fails(1, &["Permission denied"]);
    let all = "dunlin cancel --all; dunlin prune --older-than 0s; dunlin jobs --all --json; dunlin node n1 --json; dunlin status
        for view in jobs tasks attempts; do dunlin sql --json \"SELECT * FROM $view\"; done";
    let seen = bob.shell(&cluster, all).ok();
    assert!(
        seen.contains(&alice.0) && !seen.contains("hush") && !seen.contains("nothing") && seen.ends_with("[]\n[]\n"),
        "{seen}"
    );
    assert_eq!(bob.shell(&cluster, "dunlin submit --key k -- true").ok(), "3\n");
    assert_eq!(
        alice.shell(&cluster, "dunlin sql --csv 'SELECT count(*) AS n FROM attempts'; dunlin logs last").ok(),
        "n\n2\nhush\n"
    );
    assert_eq!(cluster.ok(&["logs", "2"]), "hush\n");
}

#[test]
#[ignore = "needs root"]
fn admins_are_named_in_the_configuration_and_can_stop_a_flood() {
    let (admin, flooder) = (Account::new("admin"), Account::new("flood"));
    let cluster = shared("[partitions.all]\ndefault = true\nmax_time = '1h'\n[partitions.closed]\nusers = 'root'", 1);
    let user = &flooder.0;
    flooder.shell(&cluster, "dunlin submit --partition closed -- true").fails(1, &["not open to"]);
    flooder.shell(&cluster, "dunlin submit --time 2h -- true").fails(1, &["1h at most"]);
    flooder.shell(&cluster, "dunlin submit --array 1-1000000 -- sleep 0.01").ok();
    admin.shell(&cluster, &format!("dunlin hold --user {user}")).fails(1, &["only an admin"]);
    cluster.write("dunlin.toml", format!("[server]\nadmins = ['@{}-lab']\n{}", admin.0, cluster.read("dunlin.toml")));
    cluster.ok(&["reload"]);
    admin.shell(&cluster, &format!("dunlin hold --user {user}")).ok();
    admin.shell(&cluster, "dunlin token user root").fails(1, &["only root"]);
    cluster.await_count("1", "running", 0);
    cluster.kill_server();
    cluster.start_server();
    assert_eq!(cluster.reason("1"), "admin-hold");
    flooder.shell(&cluster, "dunlin edit 1 --time 2h").fails(1, &["1h at most"]);
    for command in ["release 1", "release --all", "cancel 1.999999; dunlin retry 1"] {
        flooder.shell(&cluster, &format!("dunlin {command}")).fails(1, &["only an admin can release"]);
    }
    admin.shell(&cluster, &format!("dunlin release --user {user}")).ok();
    flooder.shell(&cluster, "dunlin hold 1; dunlin release 1").ok();
    admin
        .shell(&cluster, &format!("dunlin hold 1; dunlin cancel --user {user}; dunlin wait 1"))
        .fails(1, &["cancelled"]);
    flooder.shell(&cluster, "dunlin retry 1").fails(1, &["only an admin can release"]);
    cluster.ok(&["release", "1"]);
    flooder.shell(&cluster, "dunlin retry 1.999999").ok();
}

#[test]
#[ignore = "needs root"]
fn a_newcomer_goes_first_whatever_priority_others_give_themselves() {
    let (flooder, newcomer, cluster) = (Account::new("flood"), Account::new("new"), shared("", 1));
    let code = format!("[ $DUNLIN_TASK_ID != 50 ] || {UNTIL_GO}; echo $DUNLIN_TASK_ID >> work/order");
    cluster.shell("install -m 666 /dev/null work/order").ok();
    flooder.shell(&cluster, &format!("dunlin submit --priority 1000 --array 1-1000000 -- sh -c '{code}'")).ok();
    cluster.await_count("1", "succeeded", 49);
    flooder.shell(&cluster, "dunlin submit -- sh -c 'echo lifted >> work/order'").ok();
    newcomer.shell(&cluster, "dunlin submit -- sh -c 'echo new >> work/order'").ok();
    assert!(flooder.shell(&cluster, "dunlin why 1").ok().contains("has used less of their share"));
    cluster.ok(&["edit", "2", "--priority", "1"]);
    until("the node has given its prefetched tasks up", || {
        cluster.stored("SELECT total(count) = 1 FROM task_runs WHERE node NOT NULL") == 1
    });
    cluster.write("go", "");
    cluster.ok(&["wait", "1.51"]);
    assert!(cluster.read("work/order").contains("\n50\nlifted\nnew\n51\n"));
}

#[test]
#[ignore = "needs root"]
fn a_login_host_serves_its_users_but_never_as_root_or_as_admins() {
    let alice = Account::new("alice");
    let cluster = shared(&format!("[server]\nadmins = ['{}']", alice.0), 1);
    let host = |name: &str, token: &[&str]| {
        let mut agent = cluster.agent_command(name, &["--cpus", "0"]);
        agent.env("DUNLIN_RUN_DIR", cluster.path(name)).env("DUNLIN_TOKEN", cluster.ok(token).trim());
        cluster.adopt_node(name, &mut agent);
        cluster.await_node(name, "up");
        format!("export DUNLIN_RUN_DIR={}; unset DUNLIN_DIR", cluster.path(name).display())
    };
    let (login, strict) = (host("login", &["token", "node"]), host("strict", &["token", "node", "--tasks-only"]));
    assert_eq!(alice.shell(&cluster, &format!("{login}; dunlin run -- id -un")).ok().trim(), alice.0);
    alice.shell(&cluster, &format!("{login}; dunlin drain n1")).fails(1, &["on the server's host"]);
    alice.shell(&cluster, &format!("{strict}; dunlin nodes && dunlin logs 1")).fails(1, &["may not speak for"]);
    for command in ["submit -- true", "logs 1", "sql 'SELECT 1'", "token client"] {
        cluster.shell(&format!("{login}; dunlin {command}")).fails(1, &["may not speak for root"]);
    }

    drop(cluster.take_node("login"));
    let mut impostor = cluster.agent_command("login", &[]);
    Process::start(impostor.env("DUNLIN_DIR", "elsewhere")).finish().fails(1, &["another node's name"]);
    alice
        .shell(&cluster, "DUNLIN_TOKEN=$(dunlin token client) dunlin agent --dir work/own")
        .fails(1, &["needs a node's token"]);
}

#[test]
#[ignore = "needs root"]
fn a_token_serves_another_host_and_a_user_unknown_on_a_node_fails_there() {
    let (alice, cluster) = (Account::new("alice"), shared("", 1));
    let run =
        |token: String| cluster.shell(&format!("DUNLIN_DIR=away DUNLIN_TOKEN={} dunlin run -- id -un", token.trim()));
    assert_eq!(run(cluster.ok(&["token", "user", &alice.0])).ok().trim(), alice.0);
    run(cluster.call(&["token", "user", "no-such-user"]).fails(0, &["knows no user"]).ok())
        .fails(1, &["no-such-user is unknown on n1"]);
    assert_eq!(alice.shell(&cluster, "dunlin token list | wc -l").ok(), "2\n");
}

#[test]
#[ignore = "needs root"]
fn an_agent_that_is_not_root_gets_only_its_owners_tasks() {
    let (alice, cluster) = (Account::new("alice"), shared("", 0));
    let mut agent = alice.command(&cluster, "exec dunlin agent --name own --dir work/own");
    cluster.adopt_node("own", agent.env("DUNLIN_TOKEN", cluster.ok(&["token", "node"]).trim()));
    cluster.await_node("own", "up");
    cluster.call(&["submit", "--", "true"]).fails(0, &["reserved for another user"]);
    assert_eq!(alice.shell(&cluster, "dunlin run -- printenv DUNLIN_NODE").ok(), "own\n");
    assert_eq!(cluster.count("1", "waiting"), 1);
}

#[test]
#[ignore = "needs root"]
fn an_owner_cannot_stretch_what_was_once_allowed() {
    let alice = Account::new("alice");
    let cluster = shared("[partitions.open]", 0);
    alice.shell(&cluster, "for job in 1 2 3; do dunlin submit --partition open -- true; done").ok();
    cluster.ok(&["edit", "1-3", "--priority", "5"]);
    alice
        .shell(&cluster, "dunlin edit 1 --time 9d && dunlin cancel 2 && dunlin retry 2 && dunlin edit 3 --priority 9")
        .ok();
    assert_eq!(["1", "2", "3"].map(|job| cluster.json(&["job", job])["lifted"].clone()), [false, false, true]);
    cluster.write("dunlin.toml", "[partitions.open]\nusers = 'root'");
    cluster.ok(&["reload"]);
    alice.shell(&cluster, "dunlin cancel 1; dunlin retry 1").fails(1, &["not open to"]);
}

#[test]
#[ignore = "needs root"]
fn files_are_staged_and_notices_run_as_the_user_from_a_login_node_too() {
    let (alice, bob, cluster) = (Account::new("alice"), Account::new("bob"), shared("", 2));
    let name = &alice.0;
    cluster.shell("echo kept > secret; chmod 600 secret; mkdir closed").ok();
    alice.shell(&cluster, "dunlin run --stage-in secret -- true").fails(1, &["Permission denied"]);
    let steal = format!("cd work; dunlin run --stage-out x -- ln -s {} x", cluster.path("secret").display());
    alice.shell(&cluster, &steal).fails(1, &["Permission denied"]);
    alice
        .shell(&cluster, "cd closed; dunlin submit --stage-out x -- touch x; dunlin wait last")
        .fails(1, &["Permission denied"]);
    bob.shell(&cluster, "dunlin fetch 2").fails(1, &["belongs to"]);

    cluster.adopt_node("login", cluster.agent_command("login", &["--cpus", "0"]).env("DUNLIN_DIR", "login"));
    cluster.await_node("login", "up");
    for (folder, route) in
        [("local", String::new()), ("far", format!("export DUNLIN_DIR={};", cluster.path("login").display()))]
    {
        let submit =
            "dunlin submit --stage-in in --stage-out out --on-end 'id -Gn > told' -- sh -c 'stat -c %U in . > out'";
        alice
            .shell(
                &cluster,
                &format!("{route} mkdir work/{folder}; cd work/{folder}; touch in; {submit}; dunlin wait last"),
            )
            .ok();
        until("the notice has run", || cluster.read(&format!("work/{folder}/told")) == format!("{name} {name}-lab\n"));
        let owners = cluster.shell(&format!("cd work/{folder}; cat out; stat -c %U out told")).ok();
        assert_eq!(owners, format!("{name}\n").repeat(4));
    }
    let token = cluster.ok(&["token", "user", name]);
    alice
        .shell(&cluster, &format!("DUNLIN_TOKEN={} dunlin submit --on-end id -- true", token.trim()))
        .fails(1, &["login node"]);
}

#[test]
#[ignore = "needs root"]
fn only_its_owner_can_run_a_command_in_a_job() {
    let (alice, admin) = (Account::new("alice"), Account::new("admin"));
    let cluster = shared(&format!("[server]\nadmins = ['{}']", admin.0), 2);
    cluster.adopt_node("n2", cluster.agent_command("n2", &["--cpus", "2"]).env("DUNLIN_DIR", "private/other"));
    cluster.await_node("n2", "up");
    let expected = format!("{}\n", alice.0);
    assert_eq!(alice.shell(&cluster, "dunlin run --nodes 2 -- dunlin exec id -un").ok(), expected.repeat(2));
    assert_eq!(
        alice.shell(&cluster, "dunlin run --pty -- sh -c 'stat -c %U $(tty)'").ok(),
        expected.replace('\n', "\r\n")
    );
    alice.shell(&cluster, "dunlin run -- false; dunlin submit --open -- sleep 1000").ok();
    cluster.await_count("4", "running", 1);
    assert_eq!(alice.shell(&cluster, "dunlin attach 4 id -un").ok(), expected);
    for command in ["attach 4 id", "add 4", "retry 3 -- id", "retry 3 --env LD_PRELOAD=/x"] {
        admin.shell(&cluster, &format!("dunlin {command}")).fails(1, &["only they can"]);
    }
    admin.shell(&cluster, "dunlin signal 4 TERM && dunlin close 4 && dunlin retry 3 --mem 1G").ok();
}

#[test]
#[ignore = "needs root"]
fn over_http_users_have_the_rights_that_they_have_on_the_command_line() {
    let (alice, bob, cluster) = (Account::new("alice"), Account::new("bob"), shared("", 2));
    alice.shell(&cluster, "dunlin web").fails(1, &["HTTP is off"]);
    let root = cluster.api();
    let (own, _) = Api::log_in(&alice.shell(&cluster, "dunlin web").ok());
    let other = Api::new(&root.url, &cluster.ok(&["token", "user", &bob.0]));
    own.post("jobs", json!({"command": "id -un; false", "cwd": "/"}));
    assert_eq!(own.text("jobs/1/logs?follow=true").trim(), alice.0);
    own.post("jobs", json!({"command": "true", "hold": true}));
    for path in ["jobs/1", "jobs/1/logs", "jobs/1/tasks", "jobs/1/why", "jobs/1/timeline", "jobs/1/wait", "doctor"] {
        other.refuses(403, path, Value::Null, "only");
    }
    for path in ["jobs/2/cancel", "jobs/2/release", "jobs/1/retry", "jobs/2/close", "nodes/n1/drain"] {
        other.refuses(403, path, json!({}), "only");
    }
    other.refuses(400, "jobs", json!({"command": "true", "on_end": "id"}), "--on-end");
    root.refuses(403, "jobs/1/retry", json!({"command": "id"}), "only they");
    assert_eq!(column(&other.get("jobs?all=true"), "id"), json!([2]));
    assert_eq!(column(&other.get("events?after=0"), "kind"), json!(["node-up"]));
    assert_eq!(column(&own.get("events?after=0"), "job"), column(&root.get("events?after=0"), "job"));
    other.post("logout", json!({}));
    assert_eq!(own.get("me")["admin"], false);
}

#[test]
#[ignore = "needs root"]
fn a_task_has_the_group_that_its_submitter_had_chosen() {
    let (alice, cluster) = (Account::new("alice"), shared("", 1));
    let lab = format!("{}-lab", alice.0);
    assert_eq!(alice.shell(&cluster, &format!("sg {lab} -c 'dunlin run -- id -gn'")).ok(), format!("{lab}\n"));
}

#[test]
#[ignore = "needs root"]
fn while_a_shared_cluster_is_down_its_users_are_told_and_nothing_runs_on_the_login_host() {
    let (alice, cluster) = (Account::new("alice"), shared("", 1));
    drop(cluster.take_node("n1"));
    cluster.kill_server();
    alice.shell(&cluster, "dunlin run -- touch work/ran").fails(3, &["is down"]);
    cluster.start_server();
    alice.shell(&cluster, "DUNLIN_DIR=work/mistyped dunlin run -- touch work/ran").fails(3, &["shared one", "--local"]);
    drop(cluster.take_server());
    alice.shell(&cluster, "dunlin run -- touch work/ran").fails(3, &["is down"]);
    assert!(!cluster.path("work/ran").exists());
    cluster.shell("rm -r private").ok();
    alice.shell(&cluster, "dunlin run -- true").fails(0, &["embedded"]);
}

#[test]
#[ignore = "needs root"]
fn one_users_queries_keep_neither_another_user_nor_an_admin_waiting() {
    let (alice, bob, cluster) = (Account::new("alice"), Account::new("bob"), shared("", 1));
    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n";
    let code = format!("exec dunlin sql --timeout 5m '{endless}'");
    let _queries = Vec::from_iter((0..10).map(|_| Process::start(&mut alice.command(&cluster, &code))));
    let threads = format!("cat /proc/{}/task/*/comm | grep -c '^sql'", cluster.server_pid());
    until("they run", || cluster.shell(&threads).stdout == b"8\n");
    alice.shell(&cluster, "dunlin sql --timeout 100ms 'SELECT 1'").fails(1, &["8 queries at once"]);
    bob.shell(&cluster, "dunlin sql --timeout 50s 'SELECT 1'").ok();
    cluster.ok(&["sql", "--timeout", "50s", "SELECT 1"]);
}

#[test]
#[ignore = "needs root"]
fn one_users_failing_jobs_alone_do_not_bench_a_node() {
    let (alice, bob, cluster) = (Account::new("alice"), Account::new("bob"), shared("", 3));
    cluster.add_node("bad", &["--cpus", "2"]);
    let fail = "dunlin run --array 1-150 -- sh -c '[ $DUNLIN_NODE = n1 ] && sleep 0.01'";
    (0..4).for_each(|_| drop(alice.shell(&cluster, fail).fails(1, &[])));
    assert_eq!(cluster.json(&["node", "bad"])["state"], "up");
    bob.shell(&cluster, fail).fails(1, &[]);
    assert_eq!(cluster.json(&["node", "bad"])["state"], "benched");
}
