//! Several servers on one host.

use crate::common::*;

const FOLDERS: [&str; 3] = ["cluster", "second", "third"];

struct Trio {
    servers: [Option<Process>; 3],
    cluster: Cluster,
}

impl Trio {
    fn grow(cluster: Cluster) -> Self {
        cluster.write("server.token", cluster.ok(&["token", "server"]));
        let mut trio = Self { servers: [Some(cluster.take_server()), None, None], cluster };
        (1..3).for_each(|at| trio.start(at));
        trio.await_followers(0, 2);
        trio
    }

    fn start(&mut self, at: usize) {
        self.servers[at] = Some(self.cluster.spawn(&["server", "--dir", FOLDERS[at], "--join", "server.token"]));
    }

    fn kill(&mut self, at: usize) {
        self.servers[at].take().unwrap().signal(Signal::KILL);
    }

    /// Through this server's own socket.
    fn shell(&self, at: usize, code: &str) -> Ended {
        self.cluster.shell(&format!("export DUNLIN_DIR=$PWD/{}; {code}", FOLDERS[at]))
    }

    fn list(&self, through: usize) -> Vec<Value> {
        serde_json::from_slice(&self.shell(through, "dunlin servers --json").stdout).unwrap_or_default()
    }

    fn await_followers(&self, through: usize, count: usize) {
        let follows = |server: &&Value| server["role"] == "follower" && server["up"] == true && server["behind"] == 0;
        until("the followers have caught up", || self.list(through).iter().filter(follows).count() == count);
    }

    fn address(&self, at: usize) -> String {
        dunlin::net::token::Token::read(&self.cluster.path(FOLDERS[at]).join("owner.token"))
            .unwrap()
            .addresses
            .remove(0)
    }

    fn leader(&self, through: usize) -> usize {
        let address = eventually("there is a leader", || Some(self.list(through).first()?["address"].clone()));
        (0..3).find(|at| address == self.address(*at)).unwrap()
    }
}

#[test]
fn a_server_grows_into_three_and_any_of_them_can_go() {
    let cluster = Cluster::with_cpus(2);
    let numbers = cluster.shell("seq 200000 | tee input").ok();
    let early = cluster.submit(&[], "seq 200000");
    cluster.ok(&["wait", &early]);
    let long = cluster.submit(&[], &format!("echo began >> long; {UNTIL_GO}; echo ended"));
    let staged_early = cluster.submit(&["--hold", "--stage-in", "input"], "cat input");
    cluster.await_count(&long, "running", 1);
    let mut trio = Trio::grow(cluster);
    trio.shell(1, "dunlin doctor").ok();
    let late = trio.shell(1, "dunlin submit -- seq 200000 && dunlin wait last > /dev/null").ok();
    let staged_late = trio
        .shell(
            2,
            "seq 600000 > more; dunlin submit --hold --stage-in more --stage-out count -- sh -c 'wc -l < more > count'",
        )
        .ok();
    trio.shell(2, "dunlin pool add commands --time 1h --max 1 --cpus 1 --start 'exit 1' --stop true && dunlin token client > client.token").ok();

    let first = trio.leader(0);
    trio.kill(first);
    let other = (first + 1) % 3;
    let by_token = |code: &str| {
        trio.cluster.shell(&format!("export DUNLIN_DIR=nowhere DUNLIN_TOKEN=$(cat client.token); {code}")).ok()
    };
    assert_eq!(by_token("dunlin run -- echo back"), "back\n");
    for job in [&early, &late] {
        assert!(by_token(&format!("dunlin logs {job}")) == numbers);
    }
    by_token(&format!("dunlin release {staged_early} && dunlin wait {staged_early}"));
    assert!(by_token(&format!("dunlin logs {staged_early}")) == numbers);
    by_token(&format!("job={staged_late}\ndunlin release $job && dunlin wait $job; dunlin fetch $job"));
    assert_eq!(trio.cluster.read("count"), "600000\n");
    assert!(by_token("dunlin pool list").contains("commands"));
    let report = String::from_utf8(trio.shell(other, "dunlin doctor").stdout).unwrap();
    assert!(report.contains(&format!("{} does not answer", trio.address(first))), "{report}");
    trio.cluster.write("go", "");
    assert_eq!(trio.shell(other, &format!("dunlin wait {long} > /dev/null; dunlin logs {long}")).ok(), "ended\n");
    assert_eq!(trio.cluster.read("long"), "began\n");

    // The one that was lost catches up, and removes what the others have removed.
    trio.shell(other, &format!("dunlin prune {early} {late}")).ok();
    let misplaced = ["server", "--dir", FOLDERS[first], "--listen", "127.0.0.2:0"];
    trio.cluster.call(&misplaced).fails(1, &[&trio.address(first), "--listen"]);
    trio.start(first);
    trio.await_followers(other, 2);
    let has_files = |folder: &&str| trio.cluster.path(folder).join("output").join(&early).exists();
    until("the pruned output has gone everywhere", || !FOLDERS.iter().any(has_files));
}

#[test]
fn a_node_remembers_the_servers_that_its_token_lacks() {
    let cluster = Cluster::without_nodes(&[]);
    let mut agent = cluster.agent_command("n1", &["--cpus", "1"]);
    let node = Process::start(&mut agent);
    let mut trio = Trio::grow(cluster);
    until("it has been told", || {
        (0..3).all(|at| trio.cluster.read("hosts/nodes/n1/servers.json").contains(&trio.address(at)))
    });
    drop(node);
    trio.kill(0);
    let _node = Process::start(&mut agent);
    assert_eq!(trio.shell(1, "dunlin run -- echo found").ok(), "found\n");
}

#[test]
fn without_a_majority_submits_are_refused_with_that_cause() {
    let mut trio = Trio::grow(Cluster::with_cpus(1));
    let leader = trio.leader(0);
    let others = [1, 2].map(|step| (leader + step) % 3);
    others.iter().for_each(|at| trio.kill(*at));
    until("it gives up leading", || trio.shell(leader, "dunlin status").stderr.contains("majority"));
    let refusal = trio.shell(leader, "dunlin submit -- true").fails(3, &["majority"]);
    assert!(!refusal.stderr.contains("may or may not"), "{}", refusal.stderr);
    trio.start(others[0]);
    trio.await_followers(leader, 1);
    assert_eq!(trio.shell(leader, "dunlin submit -- true").ok(), "1\n");
    let stays = trio.address(others[0]);
    trio.shell(leader, &format!("dunlin servers --remove {stays}")).fails(1, &["majority"]);
}

#[test]
fn servers_are_removed_down_to_the_last_and_a_backup_starts_alone() {
    let mut trio = Trio::grow(Cluster::with_cpus(2));
    let job = trio.shell(0, &format!("dunlin submit -- sh -c 'echo began >> long; {UNTIL_GO}'")).ok();
    let leader = trio.leader(0);
    let [second, last] = [1, 2].map(|step| (leader + step) % 3);
    trio.shell(last, &format!("dunlin servers --remove {}", trio.address(leader))).ok();
    assert!(trio.servers[leader].take().unwrap().finish().stderr.contains("has been removed"));
    trio.await_followers(last, 1);
    trio.shell(last, &format!("dunlin servers --remove {}", trio.address(second))).ok();
    trio.servers[second] = None;
    until("one is left", || trio.list(last).len() == 1);
    trio.shell(last, &format!("dunlin servers --remove {}", trio.address(last))).fails(1, &["majority"]);
    trio.shell(last, "dunlin servers --remove nowhere:1").fails(1, &["no server at nowhere:1"]);
    trio.cluster.write("go", "");
    trio.shell(last, &format!("dunlin wait {} && dunlin backup copy", job.trim())).ok();
    assert_eq!(trio.cluster.read("long"), "began\n");

    trio.servers[last] = None;
    let _restored = trio.cluster.spawn(&["server", "--dir", "copy"]);
    until("the copy serves", || trio.cluster.call(&["wait", "--dir", "copy", job.trim()]).code == 0);
}

#[test]
fn only_a_servers_token_lets_a_server_join_and_it_does_nothing_else() {
    let (cluster, other) = (Cluster::without_nodes(&[]), Cluster::without_nodes(&[]));
    for kind in ["node", "client", "monitor"] {
        cluster.write("token", cluster.ok(&["token", kind]));
        cluster.call(&["server", "--dir", "new", "--join", "token"]).fails(1, &["dunlin token server"]);
        assert!(!cluster.path("new/keys.json").exists() && !cluster.path("cluster/raft.db").exists());
    }
    let token = cluster.ok(&["token", "server"]);
    cluster
        .shell(&format!("DUNLIN_DIR=nowhere DUNLIN_TOKEN={} dunlin jobs", token.trim()))
        .fails(1, &["only lets a server join"]);
    drop(other.take_server());
    other.write("token", token);
    other.call(&["server", "--join", "token"]).fails(1, &["a cluster of its own"]);
    cluster.call(&["servers", "--remove", "x"]).fails(1, &["only one server"]);
}

#[test]
fn a_pool_from_before_the_cluster_grew_gives_its_nodes_every_server() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.shell("dunlin pool add commands --time 1h --max 1 --start 'echo $DUNLIN_TOKEN > given' --stop true").ok();
    let trio = Trio::grow(cluster);
    trio.shell(1, "dunlin submit -- true").ok();
    let token: dunlin::net::token::Token =
        eventually("a node is asked for", || trio.cluster.read("given").parse().ok());
    assert!((0..3).all(|at| token.addresses.contains(&trio.address(at))), "{:?}", token.addresses);
}

#[test]
fn the_log_shrinks_again_once_the_cluster_is_quiet() {
    let trio = Trio::grow(Cluster::with_cpus(1));
    trio.shell(0, "dunlin submit -- head -c 60M /dev/zero && dunlin wait 1 && dunlin prune 1").ok();
    for folder in FOLDERS {
        until("the log is small", || dunlin::store::replica::Log::bytes(&trio.cluster.path(folder)) < 16 << 20);
    }
    trio.shell(1, "dunlin run -- true").ok();
}
