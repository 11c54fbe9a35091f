//! The dashboard, in a real browser and by keyboard alone.

use std::io::{Read, Write};

use crate::browser::Browser;
use crate::common::*;

const MARKUP: &str = "<img src=x onerror=\"document.title='owned'\">";

#[test]
#[ignore = "needs Chromium"]
fn a_job_is_found_read_cancelled_and_retried() {
    let cluster = Cluster::without_nodes(&[]);
    let browser = Browser::start(&cluster);
    browser.open(&cluster.ok(&["web"]));
    browser.expect("main", "No nodes yet");
    assert_eq!(browser.evaluate("location.href.includes('code')"), false);

    cluster.add_node("n1", &["--cpus", "1"]);
    cluster.run(&["--name", "quick", "--array", "1-20"], "true").ok();
    cluster.submit(
        &["--name", MARKUP, "--array", "1-2", "--env", &format!("M={MARKUP}")],
        &format!("echo $M; {UNTIL_GO}; echo later; sleep 1000"),
    );
    browser.expect(".tile", "1 of 1 CPU");
    browser.expect(".figure", "20 succeeded");
    browser.press("2");
    browser.expect("tbody", "quick");
    browser.press("/onerror");
    until("the search leaves one", || browser.evaluate("document.querySelectorAll('tbody tr').length") == 1);
    browser.press("\n\n");
    browser.expect("h1", MARKUP);
    browser.expect(".why", "waits for room");
    browser.expect(".timeline path.running", "");
    browser.expect(".output pre", MARKUP);
    cluster.write("go", "");
    browser.expect(".output pre", "later");
    assert_eq!(
        browser.evaluate("[document.title, document.querySelectorAll('main img').length]"),
        json!(["Job 2 · dunlin", 0])
    );

    browser.press("c\t\n");
    cluster.await_count("2", "cancelled", 2);
    browser.expect(".title", "cancelled");
    browser.expect(".histogram path.cancelled", "");
    browser.press("r\t\n");
    cluster.await_count("2", "running", 1);

    browser.press("3");
    browser.expect("tbody", "n1");
    browser.press("j\n");
    browser.expect("tbody", MARKUP);
    cluster.submit(&["--cpus", "64"], "true");
    browser.press("4");
    browser.expect(".finding", "Jobs that can never run: 1");
    browser.expect("tbody", "negotiator-1");
    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let before = background();
    browser.press("t");
    assert_ne!(background(), before);
    assert_eq!(
        browser
            .evaluate("performance.getEntriesByType('resource').filter(one => !one.name.startsWith(location.origin))"),
        json!([])
    );
    assert_eq!(browser.complaints(), json!([]));
    cluster.ok(&["web", "--logout"]);
    browser.expect("main", "You are not logged in");
}

#[test]
#[ignore = "needs Chromium"]
fn a_page_on_another_port_of_the_host_can_do_nothing() {
    let cluster = Cluster::without_nodes(&[]);
    cluster.submit(&[], "true");
    let (browser, api) = (Browser::start(&cluster), cluster.api());
    browser.open(&cluster.ok(&["web"]));
    browser.expect("tbody", "waiting");
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/", other.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut peer in other.incoming().flatten() {
            let _ = peer
                .read(&mut [0; 4096])
                .and_then(|_| peer.write_all(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\nother"));
        }
    });
    browser.open(&address);
    let cancel = format!(
        "fetch({:?}, {{method: 'POST', mode: 'no-cors', credentials: 'include'}}).catch(() => {{}})",
        api.address("jobs/1/cancel")
    );
    let read =
        format!("fetch({:?}, {{credentials: 'include'}}).then(() => 'read', () => 'refused')", api.address("jobs"));
    assert_eq!(
        browser
            .evaluate(&format!("{cancel}.then(() => {read}).then(one => [one, document.cookie, localStorage.length])")),
        json!(["refused", "", 0])
    );
    assert_eq!(cluster.count("1", "waiting"), 1);
}
