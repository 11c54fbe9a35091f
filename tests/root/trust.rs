//! Other users.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::*;
use crate::open_cluster;

const NOBODY: u32 = 65_534;

#[test]
#[ignore = "needs root"]
fn another_user_can_read_nothing_and_run_nothing() {
    let cluster = open_cluster();
    cluster.ok(&["up"]);
    let socket = cluster.run(&[], "printf %s $DUNLIN_SOCKET").ok();
    let as_nobody = |command: &mut Command| Process::start(command.uid(NOBODY).gid(NOBODY)).finish();
    let attempts: [&[&str]; 4] = [&["jobs", "--all"], &["logs", "1"], &["run", "--", "true"], &["token", "node"]];
    for arguments in attempts {
        assert_eq!(as_nobody(&mut cluster.command(arguments)).fails(3, &["Permission denied"]).stdout, b"");
    }
    // Even with the folder thrown open, the kernel's word on who is calling decides.
    cluster.shell("find cluster -type d -exec chmod 755 {} + && find cluster -type s -exec chmod 777 {} +").ok();
    for arguments in attempts {
        assert_eq!(as_nobody(&mut cluster.command(arguments)).fails(1, &["only the user who started it"]).stdout, b"");
        let through_node = as_nobody(cluster.command(arguments).env_remove("DUNLIN_DIR").env("DUNLIN_SOCKET", &socket));
        assert_eq!(through_node.fails(3, &[]).stdout, b"");
    }
    assert_eq!(as_nobody(cluster.program("find").args(["cluster", "-type", "f", "-readable"])).ok(), "");
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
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
