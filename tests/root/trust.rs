//! A cluster that an ordinary user has started is that user's alone.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use dunlin::messages::wire::codec;
use dunlin::messages::wire::hello::{Hello, Role};
use dunlin::messages::wire::version::Conversation;

use crate::common::*;
use crate::open_cluster;

const NOBODY: u32 = 65_534;

#[test]
#[ignore = "needs root"]
fn another_user_can_read_nothing_and_run_nothing() {
    const OWNER: u32 = 1;
    let cluster = open_cluster();
    cluster.shell(&format!("mkdir cluster && chown {OWNER} cluster && chmod 700 cluster")).ok();
    let as_user = |uid, command: &mut Command| Process::start(command.uid(uid).gid(uid)).finish();
    let as_nobody = |command: &mut Command| as_user(NOBODY, command);
    as_user(OWNER, &mut cluster.command(&["up"])).ok();
    let socket = as_user(OWNER, &mut cluster.command(&["run", "--", "printenv", "DUNLIN_SOCKET"])).ok();
    let attempts: [&[&str]; 4] = [&["jobs", "--all"], &["logs", "1"], &["run", "--", "true"], &["token", "node"]];
    for arguments in attempts {
        assert_eq!(as_nobody(&mut cluster.command(arguments)).fails(3, &["Permission denied"]).stdout, b"");
    }
    // Even with the folder thrown open, and a client that does not mind whose socket it is, the kernel's word decides.
    cluster.shell("find cluster -type d -exec chmod 755 {} + && find cluster -type s -exec chmod 777 {} +").ok();
    let answer = |socket: &str| {
        let mut socket = std::os::unix::net::UnixStream::connect(cluster.path(socket)).unwrap();
        let mut hello = Vec::new();
        codec::put_preamble(&mut hello, Some(Conversation::Client));
        codec::put_frame(&mut hello, &Hello { secret: None, role: Role::Client }).unwrap();
        let (mut answer, _) = (Vec::new(), socket.write_all(&hello));
        let _ = socket.read_to_end(&mut answer);
        String::from_utf8_lossy(&answer).into_owned()
    };
    assert!(answer("cluster/socket").contains("only the user who started it"));
    assert_eq!(answer(socket.trim()), "");
    assert_eq!(as_nobody(cluster.program("find").args(["cluster", "-type", "f", "-readable"])).ok(), "");

    // A node of root's runs that user's tasks, but lets no other user of its host in.
    let token = as_user(OWNER, &mut cluster.command(&["token", "node"])).ok();
    cluster.adopt_node("n1", cluster.command(&["agent", "--name", "n1", "--dir", "host"]).env("DUNLIN_TOKEN", token));
    let through_node = || as_nobody(cluster.command(&["jobs", "--all"]).env_remove("DUNLIN_DIR"));
    until("it refuses", || through_node().stderr.contains("only the user who started it"));
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_needs_no_privilege() {
    let cluster = open_cluster();
    cluster.shell(&format!("mkdir home && chown {NOBODY} home")).ok();
    let code = "cd home; export HOME=$PWD; unset DUNLIN_DIR; dunlin up; dunlin run -- id -u; dunlin run --stdout /denied -- true;
                dunlin down; ls -d .local/state/dunlin";
    let ended = Process::start(cluster.program("sh").args(["-c", code]).uid(NOBODY).gid(NOBODY)).finish();
    assert_eq!(ended.fails(0, &["/denied", "Permission denied"]).ok(), format!("{NOBODY}\n.local/state/dunlin\n"));
}
