//! Terminals, stdin, `attach` and `signal`.

use std::io::Write;
use std::process::Stdio;

use crate::common::*;
use crate::terminal::Terminal;

const SHELL: &[&str] = &["run", "--pty", "--env", "PS1=ready>", "--", "bash", "--norc"];

fn shell(cluster: &Cluster) -> Terminal {
    let mut terminal = Terminal::start(cluster.command(SHELL));
    terminal.expect("ready>");
    assert!(!terminal.is_as_it_was());
    terminal
}

#[test]
fn a_shell_has_its_window_its_keys_and_its_exit_code() {
    let cluster = Cluster::with_cpus(3);
    // A backlog for which the one free CPU would be kept.
    cluster.submit(&["--cpus", "2"], UNTIL_GO);
    cluster.submit(&["--array", "1-100000", "--cpus", "3"], UNTIL_GO);
    let mut terminal = shell(&cluster);
    terminal.press("echo $TERM on $DUNLIN_NODE $(stty size)\r");
    terminal.expect("vt100 on n1 30 100");
    terminal.resize(41, 133);
    terminal.press("until [ \"$(stty size)\" = '41 133' ]; do sleep 0.01; done; echo re''sized\r");
    terminal.expect("resized");
    terminal.press("sh -c 'echo $$ > pid; exec sleep 1000'\r");
    let pid = cluster.pids("pid", 1)[0];
    terminal.press("\x1a");
    terminal.expect("Stopped");
    assert_eq!(process_state(pid), Some('T'));
    terminal.press("fg; echo after $?\r");
    until("it goes on", || process_state(pid) == Some('S'));
    terminal.press("\x03");
    until("it is interrupted", || process_state(pid).is_none());
    terminal.press("exit 7\r");
    assert_eq!(terminal.finish(), Some(7));
    cluster.assert_task("3", json!({"state": "failed", "exit_code": 7}));
    assert_eq!(cluster.call(&["logs", "3"]).stdout, b"");
    cluster.call(&["retry", "3"]).fails(1, &["run it anew"]);
}

#[test]
fn the_terminal_is_restored_on_every_way_out() {
    let cluster = Cluster::with_cpus(1);
    for to_send in [Signal::TERM, Signal::HUP, Signal::INT, Signal::QUIT] {
        let mut terminal = shell(&cluster);
        signal(terminal.pid(), to_send);
        assert!(terminal.finish() > Some(128));
        cluster.call(&["wait", "last"]).fails(1, &[]);
    }
    let mut terminal = shell(&cluster);
    signal(terminal.pid(), Signal::TSTP);
    until("it has stopped", || process_state(terminal.pid()) == Some('T') && terminal.is_as_it_was());
    signal(terminal.pid(), Signal::CONT);
    until("it has the terminal again", || !terminal.is_as_it_was());
    terminal.press("\r~.");
    assert_eq!(terminal.finish(), Some(129));
    let mut terminal = Terminal::start(cluster.command(&["run", "--pty", "--hold", "--", "sh"]));
    terminal.expect("has yet to start");
    terminal.press("\x1c");
    assert_eq!((terminal.finish(), cluster.count("last", "cancelled")), (Some(131), 1));
    assert_eq!(cluster.shell("printf 'aé\\177b' | dunlin run --pty -- tee typed > /dev/null; cat typed").ok(), "ab");
    let mut terminal = shell(&cluster);
    cluster.ok(&["cancel", "last"]);
    assert_eq!(terminal.finish(), Some(129));
    let mut terminal = shell(&cluster);
    terminal.press("kill -SEGV $$\r");
    assert_eq!(terminal.finish(), Some(139));
    let mut terminal = Terminal::start(cluster.command(&["run", "--pty", "--", "no-such-shell"]));
    terminal.expect("cannot run no-such-shell");
    assert_eq!(terminal.finish(), Some(127));
    let mut terminal = shell(&cluster);
    cluster.take_node("n1").signal(Signal::KILL);
    cluster.add_node("n1", &["--cpus", "1"]);
    assert_eq!(terminal.finish(), Some(1));
    cluster.assert_task("last", json!({"state": "failed", "reason": "node-lost", "attempts": 1}));
}

#[test]
fn a_shell_outlasts_the_server_and_loses_nothing() {
    let cluster = Cluster::with_cpus(1);
    let mut terminal = shell(&cluster);
    cluster.kill_server();
    terminal.press("echo $((6 * 7)) >> typed; seq 30000 | tail -n 1; exit\r");
    cluster.start_server();
    terminal.expect("30000\r\nexit");
    assert_eq!((terminal.finish(), cluster.read("typed").as_str()), (Some(0), "42\n"));
}

#[test]
fn a_client_that_vanishes_takes_a_lone_task_with_it_but_no_array() {
    let cluster = Cluster::with_cpus(4);
    let array = cluster.spawn(&["run", "--array", "1", "--cpus", "2", "--", "sh", "-c", UNTIL_GO]);
    until("the array runs", || cluster.call(&["tasks", "1", "--state=running", "--ids"]).stdout == b"1\n");
    array.signal(Signal::KILL);
    let terminal = shell(&cluster);
    terminal.press("nohup sleep 1000 & echo $! > pids; echo $$ >> pids\r");
    let lone = cluster.spawn(&["run", "--", "sh", "-c", "echo $$ >> lone; exec sleep 1000"]);
    let pids = [cluster.pids("pids", 2), cluster.pids("lone", 1)].concat();
    let waiting = cluster.spawn(&["run", "--pty", "--cpus", "4", "--", "sh"]);
    until("it is submitted", || cluster.call(&["job", "4"]).code == 0);
    [terminal.pid(), lone.pid(), waiting.pid()].into_iter().for_each(|pid| signal(pid, Signal::KILL));
    cluster.call(&["wait", "2", "3", "4"]).fails(1, &["job 3 was cancelled", "job 4 was cancelled"]);
    assert!(pids.into_iter().all(|pid| process_state(pid).is_none()));
    cluster.write("go", "");
    cluster.ok(&["wait", "1"]);
}

#[test]
fn run_works_in_a_pipe() {
    let cluster = Cluster::with_cpus(2);
    assert_eq!(cluster.shell("printf 'b\\na\\0' | dunlin run -- sort | dunlin run -- cat /dev/stdin").ok(), "a\0\nb\n");
    let sums = cluster.shell("head -c 20M /dev/urandom > big; dunlin run -- cksum < big; cksum < big").ok();
    assert_eq!(sums[..sums.len() / 2], sums[sums.len() / 2..]);
    assert_eq!(cluster.shell("yes | dunlin run -- head -n 1").ok(), "y\n");
    assert_eq!(cluster.shell("dunlin run -- cat <&-; echo x | { dunlin run --array 1-2 -- cat; cat; }").ok(), "x\n");
    let ended = cluster.shell("echo x | dunlin run --retries 2 -- sh -c 'cat; exit 3'").fails(3, &["only once"]);
    assert_eq!(ended.stdout, b"x\n");
    cluster.call(&["retry", "last"]).fails(1, &["cannot be sent again"]);

    // Nothing has been typed, so a retry needs nothing.
    let mut idle = Terminal::start(cluster.command(&["run", "--", "sh", "-c", "[ -e go ] && cat"]));
    assert_eq!(idle.finish(), Some(1));
    cluster.write("go", "");
    cluster.shell("dunlin retry last && dunlin wait last").ok();
    let mut typed = Terminal::start(cluster.command(&["run", "--", "tr", "a-z", "A-Z"]));
    typed.press("hello\r\x04");
    typed.expect("HELLO");
    assert_eq!(typed.finish(), Some(0));
}

#[test]
fn input_that_is_cut_off_never_looks_whole() {
    let cluster = Cluster::with_cpus(1);
    let mut command = cluster.command(&["run", "--", "sh", "-c", "trap '' TERM; tee seen; touch whole"]);
    // Over the network, where the job is not cancelled at once.
    command.env_remove("DUNLIN_DIR").env("DUNLIN_TOKEN", cluster.ok(&["token", "client"]).trim());
    let (source, mut sink) = std::io::pipe().unwrap();
    let client = Process::start(command.stdin(Stdio::from(source)));
    for (line, seen) in [("one\n", "one\n"), ("two\n", "one\ntwo\n")] {
        sink.write_all(line.as_bytes()).unwrap();
        until("the task has the line", || cluster.read("seen") == seen);
        cluster.kill_server();
        cluster.start_server();
    }
    sink.write_all(b"three\n").unwrap();
    until("the task has all lines", || cluster.read("seen") == "one\ntwo\nthree\n");
    client.signal(Signal::KILL);
    cluster.call(&["wait", "1"]).fails(1, &[]);
    assert!(!cluster.path("whole").exists());
}

#[test]
fn attach_runs_inside_the_task_and_ends_with_it() {
    let cluster = Cluster::with_cpus(2);
    cluster.shell("mkdir there").ok();
    let code = format!("cat /proc/self/cgroup > ../cgroup-$DUNLIN_TASK_ID; cd ..; {UNTIL_GO}");
    cluster.submit(&["--array", "1-3", "--cwd", "there", "--mem", "60M", "--env", "WORD=own"], &code);
    cluster.await_count("1", "running", 2);
    cluster.call(&["attach", "1"]).fails(1, &["name one task", "1.1"]);
    cluster.call(&["attach", "1.3"]).fails(1, &["not running"]);
    let said = cluster.shell("echo 'echo $DUNLIN_TASK_ID $WORD ${PWD##*/}; exit 4' | dunlin attach 1.2").fails(4, &[]);
    assert_eq!(said.stdout, b"2 own there\n");
    until("it has noted its cgroup", || cluster.read("cgroup-2").ends_with('\n'));
    assert_eq!(cluster.ok(&["attach", "1.2", "--", "cat", "/proc/self/cgroup"]), cluster.read("cgroup-2"));
    cluster.call(&["attach", "1.2", "nothing"]).fails(127, &["cannot run nothing"]);

    let mut terminal = Terminal::start(cluster.command(&["attach", "1.2"]));
    terminal.press("echo $$ > ../pid; echo $((6 * 7)) $(tty)\r");
    terminal.expect("42 /dev/pts/");
    cluster.call(&["attach", "1.1", "sh", "-c", &hog(200)]);
    cluster.call(&["wait", "1.1"]).fails(1, &["out of memory"]);
    cluster.write("go", "");
    assert_ne!(terminal.finish(), Some(0));
    cluster.ok(&["wait", "1.2"]);
    assert_eq!(process_state(cluster.pids("pid", 1)[0]), None);
}

#[test]
fn a_signal_reaches_the_tasks_named() {
    let cluster = Cluster::with_cpus(2);
    let code = "trap 'echo $DUNLIN_TASK_ID >> caught' USR1; sleep 1000 & echo $! >> pids; wait; wait; exec sleep 1000";
    cluster.submit(&["--array", "1-3"], code);
    let children = cluster.pids("pids", 2);
    cluster.ok(&["signal", "--to=command", "usr1", "1.2"]);
    until("it is caught", || cluster.read("caught") == "2\n");
    assert!(children.iter().all(|pid| process_state(*pid).is_some()));
    cluster.call(&["signal", "1.3", "TERM"]).fails(1, &["running"]);
    cluster.call(&["signal", "1", "NOTHING"]).fails(2, &["USR1"]);
    assert!(cluster.call(&["signal", "1", "15"]).stderr.contains("2 tasks"));
    cluster.call(&["wait", "1.1-2"]).fails(1, &["signal 15"]);
}
