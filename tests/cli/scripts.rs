//! Scripts and their option lines.

use crate::common::*;

const SCRIPT: &str = "#!/bin/sh -e\n\n#DUNLIN --name 'two words' --array 1-2 # a comment\n#DUNLIN --cpus=2 --env A=script\n\
                      cat <<END\n$DUNLIN_TASK_ID $DUNLIN_CPUS $A $* $-\nEND\n";

#[test]
fn a_script_runs_alike_however_it_was_saved() {
    let cluster = Cluster::with_cpus(2);
    let crlf = SCRIPT.replace('\n', "\r\n");
    let variants = [
        SCRIPT.into(),
        format!("\u{feff}{SCRIPT}"),
        format!("\u{feff}{crlf}"),
        crlf.replacen("\r\n", "\n", 2),
        SCRIPT.replace('\n', "\r"),
        SCRIPT.replace("#DUNLIN", "  #dunlin\t"),
        SCRIPT.trim_end().into(),
        crlf,
    ];
    for text in variants {
        cluster.write("job.sh", &text);
        assert_eq!(
            cluster.ok(&["run", "job.sh", "--flag", "--", "x"]),
            "1 2 script --flag -- x e\n2 2 script --flag -- x e\n",
            "{text:?}"
        );
        assert_eq!(cluster.json(&["job", "last"])["name"], "two words");
    }
}

#[test]
fn the_command_line_wins_and_the_script_is_copied_at_submit() {
    let cluster = Cluster::with_cpus(2);
    cluster.write("job.sh", SCRIPT);
    cluster.ok(&["submit", "--hold", "--cpus", "1", "--array", "9", "--env", "A=flag", "job.sh"]);
    std::fs::remove_file(cluster.path("job.sh")).unwrap();
    cluster.ok(&["release", "1"]);
    cluster.ok(&["wait", "1"]);
    assert_eq!(cluster.ok(&["logs", "1"]), "9 1 flag  e\n");
}

#[test]
fn no_option_line_is_silently_ignored() {
    let cluster = Cluster::with_cpus(1);
    let submit = |text: &str, options: &[&str]| {
        cluster.write("job.sh", text);
        cluster.call(&[&["submit"], options, &["job.sh"]].concat())
    };
    submit("#!/bin/sh\n#DUNLIN --cpus 1\n#DUNLIN --mem 4\n", &[]).fails(2, &["job.sh:3", "--mem", "4G"]);
    submit("#DUNLIN --memory 4G\n", &[]).fails(2, &["job.sh:1", "--memory"]);
    submit("#DUNLIN --name 'open\n", &[]).fails(2, &["job.sh:1", "quote"]);
    submit("#DUNLIN \u{2013}cpus 2\n", &[]).fails(2, &["job.sh:1"]);
    for (line, scheduler) in [("#SBATCH -c 4", "Slurm"), ("#PBS -l nodes=1", "PBS"), ("#$ -cwd", "Grid Engine")] {
        submit(&format!("#!/bin/sh\n{line}\ntrue\n"), &[]).fails(2, &["job.sh:2", scheduler, "--ignore-directives"]);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    submit("true\n#DUNLIN --cpus 4\n", &[]).fails(0, &["warning", "job.sh:2"]);
    submit("# DUNLIN --cpus 4\ntrue\n", &[]).fails(0, &["warning", "job.sh:1"]);
    assert_eq!(submit("#SBATCH -c 4\n##DUNLIN --cpus 4\n", &["--ignore-directives"]).stderr, "");
}

#[test]
fn what_is_no_script_is_refused_with_the_cause() {
    let cluster = Cluster::with_cpus(1);
    cluster.call(&["submit", "missing.sh"]).fails(2, &["missing.sh", "No such file", "put -- before"]);
    cluster.call(&["submit", "/bin/true"]).fails(2, &["not a text file", "put -- before"]);
    cluster.call(&["submit", "/dev/zero"]).fails(2, &["not a text file"]);
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    cluster.write("wide.sh", Vec::from_iter("\u{feff}echo wide\r\n".encode_utf16().flat_map(u16::to_le_bytes)));
    assert_eq!(cluster.ok(&["run", "wide.sh"]), "wide\n");
    cluster.write("job.sh", "#!/no/such/python\n");
    cluster.call(&["run", "job.sh"]).fails(1, &["/no/such/python", "No such file"]);
}

#[test]
fn a_long_script_is_stored_once_and_for_as_long_as_a_job_has_it() {
    let cluster = Cluster::with_cpus(1);
    let write = |code: &str| cluster.write("long.sh", format!("#!/bin/sh\n{}\n{code}\n", "#".repeat(5000)));
    let scripts = || cluster.stored("SELECT count(*) FROM scripts");
    write("echo first; false");
    for key in ["a", "b", "a"] {
        cluster.ok(&["submit", "--hold", "--key", key, "long.sh"]);
    }
    assert_eq!((scripts(), cluster.stored("SELECT count(*) FROM specs")), (1, 2));
    cluster.kill_server();
    cluster.start_server();
    cluster.ok(&["release", "1-2"]);
    cluster.call(&["wait", "1-2"]).fails(1, &[]);
    for code in ["false", "echo third"] {
        write(code);
        cluster.ok(&["retry", "1", "--script", "long.sh"]);
        cluster.call(&["wait", "1"]);
    }
    assert_eq!((cluster.ok(&["logs", "1"]), scripts()), ("third\n".into(), 2));
    cluster.ok(&["prune", "1"]);
    until("its own script has gone", || scripts() == 1);
    cluster.ok(&["retry", "2"]);
    cluster.call(&["wait", "2"]).fails(1, &["exit code 1"]);
    assert_eq!(cluster.call(&["logs", "2"]).ok(), "first\n");
}
