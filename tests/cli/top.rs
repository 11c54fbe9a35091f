//! `top`, on a terminal of 80 by 24.

use crate::common::*;
use crate::terminal::Terminal;

fn start(cluster: &Cluster) -> Terminal {
    let mut terminal = Terminal::start(cluster.command(&["top"]));
    terminal.resize(24, 80);
    terminal.expect_screen(&["tasks/s", "start latency", "q quit"]);
    terminal
}

#[test]
fn a_job_is_opened_read_and_cancelled() {
    let cluster = Cluster::with_cpus(1);
    cluster.submit(&["--hold", "--name", "first"], "true");
    let code = "printf 'one\\033]0;owned\\007\\n10%%\\r20%%\\n'; echo trouble >&2; sleep 1000";
    cluster.submit(&["--array", "1-4", "--name", "red\x1b[31m"], code);
    let mut terminal = start(&cluster);
    terminal.expect_screen(&["1 up", "first", "red\\u{1b}[31m", "0/4"]);
    terminal.press("j\r");
    terminal.expect_screen(&["job 2, all tasks", "the rest of it waits", "2.4"]);
    terminal.press("\r");
    terminal.expect_screen(&["stdout of 2.1", "one\\u{1b}]0;owned\\u{7}\n20%"]);
    terminal.press("a");
    terminal.expect_screen(&["stderr of 2.1", "trouble"]);
    terminal.press("cnc");
    terminal.expect_screen(&["cancel all of job 2? y/n"]);
    assert_eq!(cluster.count("2", "cancelled"), 0);
    terminal.press("y");
    cluster.await_count("2", "cancelled", 4);
    terminal.press("3");
    terminal.expect_screen(&["negotiator-1", "sessions"]);
    cluster.kill_server();
    terminal.expect_screen(&["the cluster in"]);
    cluster.start_server();
    terminal.press("1a/fir\r");
    terminal.expect_screen(&["with \"fir\"", "first", "q quit"]);
    terminal.press("q");
    assert_eq!(terminal.finish(), Some(0));
}

#[test]
fn many_nodes_are_paged_and_a_signal_restores_the_terminal() {
    let cluster = Cluster::simulating(300, 1, &[]);
    cluster.ok(&["drain", "sim-77"]);
    let mut terminal = start(&cluster);
    terminal.press("2");
    terminal.expect_screen(&["299 up", "page 1", "sim-0"]);
    terminal.press("\x1b[Fj");
    terminal.expect_screen(&["page 2", "sim-279"]);
    terminal.press("a");
    terminal.expect_screen(&["not up", "sim-77 drained"]);
    signal(terminal.pid(), Signal::TERM);
    assert_eq!(terminal.finish(), Some(143));
    cluster.call(&["top"]).fails(2, &["needs a terminal"]);
}
