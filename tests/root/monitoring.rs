//! The metrics and the API, as outside programs judge them.

use crate::common::*;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config");
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// Off loopback, as far as the server can tell, in a network of its own.
#[test]
#[ignore = "needs root, and curl"]
fn off_loopback_it_is_tls_with_a_certificate_that_lasts() {
    let cluster = Cluster::unstarted();
    let code = "ip link set lo up; ip address add 192.0.2.1/32 dev lo; trap 'dunlin down' EXIT
        dunlin up --no-node --http 192.0.2.1:7412 && cp cluster/http.pem first.pem && dunlin down && dunlin up --no-node
        curl -si --cacert first.pem $(dunlin web) | grep -i '^set-cookie.*Secure' | wc -l
        curl -sf http://192.0.2.1:7412/healthz || echo no plain text";
    let ended = Process::start(cluster.program("unshare").args(["--net", "bash", "-c", code])).finish();
    assert!(ended.stderr.contains("fingerprint"), "{}", ended.stderr);
    assert_eq!(ended.ok(), "1\nno plain text\n");
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_it_and_every_rule_and_panel_has_data() {
    let cluster = Cluster::with_cpus(1);
    let api = cluster.api();
    let series = || api.text("/metrics").lines().count();
    let at_first = series();
    cluster.run(&["--array", "1-20"], "exit $((DUNLIN_TASK_ID % 2))").fails(1, &[]);
    cluster.add_node("n2", &["--cpus", "1"]);
    drop(cluster.take_node("n2"));
    assert_eq!(series(), at_first);
    cluster.write("metrics", api.text("/metrics"));
    cluster.shell("promtool check metrics < metrics").ok();
    cluster.shell(&format!("promtool test rules {FIXTURES}/alerts-test.yml")).ok();

    cluster.shell(&format!("cp {CONFIG}/alerts.yml . && dunlin token monitor > dunlin.token")).ok();
    let example = std::fs::read_to_string(format!("{CONFIG}/prometheus.yml")).unwrap();
    cluster.write(
        "prometheus.yml",
        example.replace("127.0.0.1:7412", api.url.trim_start_matches("http://")).replace("15s", "1s"),
    );
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _server = Process::start(
        cluster
            .program("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}")),
    );
    let answers = |query: &str| {
        let answer = api.agent.post(format!("http://{address}/api/v1/query")).send_form([("query", query)]).ok();
        let answer: Option<Value> =
            answer.and_then(|mut answer| serde_json::from_reader(answer.body_mut().as_reader()).ok());
        answer.is_some_and(|answer| answer["data"]["result"][0].is_object())
    };
    let dashboard: Value =
        serde_json::from_str(&std::fs::read_to_string(format!("{CONFIG}/grafana.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut queries: Vec<String> = panels
        .map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m").replace("$instance", ".*"))
        .collect();
    let rules = cluster.read("alerts.yml");
    queries.extend(
        rules
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("dunlin_"))
            .map(Into::into),
    );
    queries
        .extend(["dunlin_attempts_total{result='exit'} == 10", "ALERTS{alertname='DunlinNodesLost'}"].map(Into::into));
    queries.iter().for_each(|query| until(query, || answers(query)));
}

/// As an admin who is not the server's own user, and on simulated nodes, so nothing that it makes up is run.
#[test]
#[ignore = "needs root, and schemathesis"]
fn the_api_is_as_its_document_says() {
    let cluster = Cluster::configured("[server]\nadmins = ['nobody']\nallow_simulated = true\nhttp = 0");
    cluster.adopt_node("sim", &mut cluster.agent_command("n", &["--simulate", "2", "--cpus", "4"]));
    cluster.await_nodes_up(2);
    let api = Api::new(&cluster.ok(&["web"]), &cluster.ok(&["token", "user", "nobody"]));
    api.post("jobs", json!({"command": ["true"], "array": "1-3", "cwd": "/"}));
    api.post("jobs", json!({"command": ["sleep", "1000"], "array": "1-30", "cwd": "/"}));
    let mut fuzzer = cluster.program("schemathesis");
    fuzzer.env("PATH", std::env::var_os("PATH").unwrap()).args([
        "--config-file",
        &format!("{FIXTURES}/schemathesis.toml"),
        "run",
    ]);
    fuzzer.args([&api.address("openapi.json"), "--header", &format!("Authorization: Bearer {}", api.credential)]);
    let ended = fuzzer.output().unwrap();
    assert!(
        ended.status.success(),
        "{}{}",
        String::from_utf8_lossy(&ended.stdout),
        String::from_utf8_lossy(&ended.stderr)
    );
}
