//! Who gets in, and what a misbehaving peer can do.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use dunlin::messages::wire::client::{Reply, Request};
use dunlin::messages::wire::codec;
use dunlin::messages::wire::hello::{Hello, Role, Secret};
use dunlin::messages::wire::version::Conversation;
use dunlin::net::connection::{Connection, Stream};
use dunlin::net::identity::secure;
use dunlin::net::token::Token;

use crate::common::*;

fn with_token(cluster: &Cluster, token: &str, arguments: &[&str]) -> Ended {
    Process::start(cluster.command(arguments).env("DUNLIN_DIR", cluster.path("away")).env("DUNLIN_TOKEN", token))
        .finish()
}

#[test]
fn a_token_is_good_for_its_own_purpose_and_cluster_only() {
    let cluster = Cluster::with_cpus(1);
    let client = cluster.ok(&["token", "client"]);
    assert_eq!(with_token(&cluster, &client, &["run", "--", "echo", "in"]).ok(), "in\n");
    let node = cluster.ok(&["token", "node"]);
    with_token(&cluster, &node, &["jobs"]).fails(1, &["only lets a node join"]);
    with_token(&cluster, &node.replace(".node.", ".client."), &["jobs"]).fails(1, &["only lets a node join"]);
    with_token(&cluster, &node[..node.len() - 9], &["agent"]).fails(2, &["not a whole dunlin token"]);

    let real: Token = client.parse().unwrap();
    let guessed = Token { secret: Secret::generate(), ..real.clone() }.to_string();
    with_token(&cluster, &guessed, &["submit", "--", "true"]).fails(1, &["does not know this token"]);
    with_token(&cluster, &guessed, &["agent", "--name", "x"]).fails(1, &["does not know this token"]);
    let other: Token = Cluster::without_nodes(&[]).ok(&["token", "node"]).parse().unwrap();
    let misdirected = Token { addresses: real.addresses, ..other }.to_string();
    with_token(&cluster, &misdirected, &["agent", "--name", "x"]).fails(1, &["certificate"]);
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.json(&["nodes"]).as_array().unwrap().len(), 1);
}

#[test]
fn a_token_file_may_have_been_through_an_editor() {
    let cluster = Cluster::without_nodes(&[]);
    let token = cluster.ok(&["token", "node"]);
    cluster.write("token", format!("\u{feff}{}\r\n{}\r\n", &token[..72], &token[72..]));
    cluster.adopt_node(
        "n1",
        cluster.command(&["agent", "--name", "n1", "--token-file", "token"]).env("DUNLIN_DIR", "away"),
    );
    cluster.await_node("n1", "up");
}

#[tokio::test]
async fn a_tls_peer_without_a_token_is_refused() {
    let cluster = Cluster::without_nodes(&[]);
    let token: Token = cluster.ok(&["token", "node"]).parse().unwrap();
    let relay = Role::Relay { node: "n1".into(), key: Secret::generate(), user: "root".into() };
    for role in [Role::Client, relay] {
        let socket = tokio::net::TcpStream::connect(&token.addresses[0]).await.unwrap();
        let mut connection =
            Connection::new(Stream::Tls(Box::new(secure(socket, &token.authority, false).await.unwrap())));
        connection.queue(&Hello { secret: None, role }).unwrap();
        connection.send(&Request::Status).await.unwrap();
        assert!(matches!(connection.receive().await, Ok(Some(Reply::Refused(..)))));
        assert!(!matches!(connection.receive::<Reply>().await, Ok(Some(_))));
    }
}

#[test]
fn garbage_closes_that_connection_only() {
    let cluster = Cluster::with_cpus(1);
    let client = cluster.spawn(&["run", "--", "sh", "-c", UNTIL_GO]);
    let mut preamble = Vec::new();
    codec::put_preamble(&mut preamble, Some(Conversation::Client));
    let mut hello = preamble.clone();
    codec::put_frame(&mut hello, &Hello { secret: None, role: Role::Client }).unwrap();
    let (preamble, hello) = (&preamble[..], &hello[..]);
    let garbage = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        b"DUNLIN\0\x63".to_vec(),
        [preamble, b"\0\x10\0\0"].concat(),
        [preamble, b"\0\0\0\x02\xff\xff"].concat(),
        [hello, b"\xff\xff\xff\xff"].concat(),
        [hello, b"\0\0\0\x03\xfa\xfa\xfa"].concat(),
    ];
    fn is_closed_after(mut socket: impl Read + Write, bytes: &[u8]) -> bool {
        socket.write_all(bytes).unwrap();
        socket
            .read_to_end(&mut Vec::new())
            .map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |_| true)
    }
    let address = cluster.json(&["status"])["listen"].as_str().unwrap().to_owned();
    for bytes in &garbage {
        assert!(is_closed_after(TcpStream::connect(&address).unwrap(), bytes));
        for socket in ["cluster/socket", "hosts/nodes/n1/socket"] {
            let socket = UnixStream::connect(cluster.path(socket)).unwrap();
            socket.set_read_timeout(Some(std::time::Duration::from_secs(8))).unwrap();
            assert!(is_closed_after(socket, bytes));
        }
    }
    cluster.write("go", "");
    client.finish().ok();
}

#[test]
fn nothing_in_the_folder_is_open_to_others() {
    let cluster = Cluster::unstarted();
    cluster.write("job.sh", "head -c 100000 /dev/zero");
    cluster.shell("umask 0; dunlin up && dunlin run job.sh").ok();
    // Root's cluster is for all: they can pass through its folders, to its sockets.
    let open =
        if is_root() { "-type f -perm /077 -o -name output -perm /077 -o -type d -perm /022" } else { "-perm /077" };
    assert_eq!(cluster.shell(&format!("find cluster {open}")).ok(), "");
    assert!(cluster.path("cluster/store.db").metadata().unwrap().size() > 0);
    cluster.shell("mkdir -m 777 open && dunlin up --dir open").fails(1, &["anyone can write"]);
}

#[test]
fn a_revoked_token_loses_its_connections_too() {
    let cluster = Cluster::with_cpus(1);
    let client = cluster.ok(&["token", "client"]);
    let mut follow = cluster.command(&["run", "--", "sh", "-c", &format!("echo begun; {UNTIL_GO}")]);
    let following = Process::start(follow.env("DUNLIN_DIR", "away").env("DUNLIN_TOKEN", &client));
    until("it follows", || following.stdout() == "begun\n");
    let tokens = cluster.json(&["token", "list"]);
    assert_eq!((&tokens[0]["nodes"], &tokens[1]["user"]), (&json!(1), &json!(own_name())));
    cluster.call(&["token", "revoke", client.trim()]).fails(2, &["by its id"]);
    cluster.call(&["token", "revoke", tokens[1]["id"].as_str().unwrap(), "nonsense"]).fails(1, &["no token nonsense"]);
    with_token(&cluster, &client, &["jobs"]).ok();

    cluster.ok(&["token", "revoke", tokens[1]["id"].as_str().unwrap()]);
    following.finish().fails(1, &["revoked"]);
    cluster.ok(&["token", "revoke", tokens[0]["id"].as_str().unwrap()]);
    cluster.take_node("n1").finish().fails(1, &["revoked"]);
    assert_eq!(cluster.json(&["token", "list"]), json!([]));
}
