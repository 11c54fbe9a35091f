//! What a task is given, and what is left of it afterwards.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

#[test]
fn arguments_variables_and_paths_arrive_byte_for_byte_even_after_a_restart() {
    let cluster = Cluster::with_cpus(1);
    let odd = OsStr::from_bytes;
    let folder = cluster.path(odd(b"fol der\n\xff"));
    std::fs::create_dir(&folder).unwrap();
    let mut submit = cluster.command(&["submit", "--hold", "--env"]);
    submit.arg(odd(b"GIVEN=a=b \xfe")).arg("--stderr").arg(odd(b"new \xfd/err"));
    submit.args([
        "--",
        "sh",
        "-c",
        r#"printf '[%s]' "$@" "$KEPT" "$GIVEN" "${EMPTY-unset}" "${PWD##*/}"; echo e >&2"#,
        "sh",
    ]);
    submit.args([&b""[..], b"a 'b\" c", b"x\ny", b"\xff\x80", b"--", b"$HOME *"].map(odd));
    Process::start(submit.env("KEPT", odd(b"1\n\xfc")).env("EMPTY", "").current_dir(&folder)).finish().ok();
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["release", "1"]);
    cluster.ok(&["wait", "1"]);
    let expected = b"[][a 'b\" c][x\ny][\xff\x80][--][$HOME *][1\n\xfc][a=b \xfe][][fol der\n\xff]";
    assert_eq!(cluster.call(&["logs", "1"]).stdout, expected);
    assert_eq!(std::fs::read(folder.join(odd(b"new \xfd/err"))).unwrap(), b"e\n");
}

#[test]
fn a_task_sees_only_the_documented_variables() {
    let cluster = Cluster::with_cpus(2);
    let mut run = cluster.command(&["run", "--array", "7", "--cpus", "2", "--env", "HOME=/else", "--", "env"]);
    run.env("DUNLIN_ATTEMPT", "9").env("CUDA_VISIBLE_DEVICES", "3").env("SLURM_ARRAY_TASK_ID", "4");
    let output = Process::start(&mut run).finish().ok();
    // These differ with the host, and the thread counts with how its CPUs are confined.
    let varying = ["PATH=", "DUNLIN_SUBMIT_", "DUNLIN_THREAD_DEFAULTS="];
    let is_fixed = |line: &&str| {
        !varying.iter().any(|start| line.starts_with(start)) && (line.starts_with("DUNLIN_") || !line.ends_with("=2"))
    };
    let mut lines: Vec<&str> = output.lines().filter(is_fixed).collect();
    lines.sort();
    let socket = lines
        .iter()
        .find(|line| line.starts_with(&format!("DUNLIN_SOCKET={}", cluster.root.path().display())))
        .unwrap();
    let own = [
        "CUDA_VISIBLE_DEVICES=",
        "DUNLIN_ATTEMPT=1",
        "DUNLIN_CPUS=2",
        "DUNLIN_JOB_ID=1",
        "DUNLIN_NODE=n1",
        socket,
        "DUNLIN_TASK_ID=7",
    ];
    assert_eq!(lines, [&own[..], &["HOME=/else", &format!("PWD={}", cluster.root.path().display())]].concat());
}

#[test]
fn a_task_inherits_nothing_odd_from_its_agent() {
    let cluster = Cluster::without_nodes(&[]);
    let agent = "trap '' HUP USR1 PIPE; exec 7</dev/zero; exec dunlin agent --name n1";
    cluster.adopt_node("n1", cluster.program("sh").args(["-c", agent]));
    cluster.await_node("n1", "up");
    let signals = cluster.ok(&["run", "--", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    assert_eq!(signals, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    assert_eq!(cluster.run(&[], "ls /proc/$$/fd; readlink /proc/$$/fd/0").ok(), "0\n1\n2\n/dev/null\n");
    assert_eq!(cluster.shell("umask 027; dunlin run -- sh -c umask").ok(), "0027\n");
}

#[test]
fn nothing_outlives_its_task() {
    let cluster = Cluster::with_cpus(1);
    let daemons = "setsid sh -c '(trap \"\" TERM; exec sleep 1000) & echo $! >> pids'; sleep 1000 & echo $! >> pids";
    cluster.run(&[], daemons).ok();
    assert_eq!(cluster.pids("pids", 2).into_iter().map(process_state).collect::<Vec<_>>(), [None, None]);
}

#[test]
fn a_task_that_cannot_start_names_the_path_and_the_error() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("plain", "echo no");
    cluster.call(&["run", "--", "no-such-program"]).fails(1, &["no-such-program", "No such file or directory"]);
    cluster.assert_task(
        "last",
        json!({"state": "failed", "reason": "launch", "started_at": null, "attempts": 1, "node": "n1"}),
    );
    cluster.call(&["run", "--", "./plain"]).fails(1, &["./plain", "Permission denied"]);
    let touch = format!("touch {}", cluster.path("ran").display());
    cluster.run(&["--cwd", "/no/such/folder"], &touch).fails(1, &["/no/such/folder", "No such file", "--cwd"]);
    cluster.run(&["--stdout", "plain/out"], &touch).fails(1, &["plain/out", "Not a directory"]);
    assert!(!cluster.path("ran").exists());
}

#[test]
fn programs_are_found_as_a_shell_finds_them() {
    let cluster = Cluster::with_cpus(1);
    std::fs::create_dir(cluster.path("bin")).unwrap();
    cluster.write("bin/tool", "echo no shebang: $1");
    cluster.write("bin/windows", "#!/bin/sh\r\necho\r\n");
    for name in ["bin/tool", "bin/windows"] {
        std::fs::set_permissions(cluster.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    // A copy, since a descriptor that another test's child inherited could make the original busy.
    cluster.shell("cp -r bin found").ok();
    assert_eq!(cluster.ok(&["run", "--env", "PATH=/nowhere:found", "--", "tool", "x"]), "no shebang: x\n");
    cluster.call(&["run", "--", "found/windows"]).fails(1, &["CRLF"]);
}

#[test]
fn a_time_limit_overrides_the_exit_code() {
    let cluster = Cluster::with_cpus(1);
    cluster.run(&["--time", "1s"], "trap 'exit 0' TERM; sleep 1000 & wait").fails(1, &["time limit"]);
    cluster.assert_task("1", json!({"state": "failed", "reason": "time-limit", "exit_code": 0}));
}

#[test]
fn a_task_can_call_dunlin() {
    let cluster = Cluster::with_cpus(2);
    assert_eq!(cluster.run(&[], "dunlin run -- sh -c 'echo inner $DUNLIN_JOB_ID'").ok(), "inner 2\n");
    cluster.run(&[], "dunlin token client").fails(1, &["not handled through a node"]);
}

#[test]
fn a_start_that_hangs_can_be_cancelled() {
    let cluster = Cluster::with_cpus(2);
    cluster.shell("mkfifo unread").ok();
    let hung = cluster.submit(&["--stdout", "unread"], "true");
    assert_eq!(cluster.run(&[], "echo others go on").ok(), "others go on\n");
    cluster.ok(&["cancel", &hung]);
    cluster.await_count(&hung, "cancelled", 1);
}

#[test]
fn a_start_that_hangs_is_bound_by_the_time_limit() {
    let cluster = Cluster::with_cpus(1);
    cluster.shell("mkfifo unread").ok();
    cluster.run(&["--stdout", "unread", "--time", "100ms"], "true").fails(137, &["time limit"]);
}
