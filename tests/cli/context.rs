//! A task runs in its submitter's context, as far as that makes sense on another host.

use crate::common::*;

#[test]
fn a_task_has_its_submitters_soft_limits() {
    let cluster = Cluster::with_cpus(1);
    let show = "bash -c 'ulimit -Ss; ulimit -Sn; ulimit -Sf; ulimit -St'";
    for launcher in ["", "dunlin exec"] {
        let code = format!("ulimit -Ss 4096 -Sn 300 -Sf 100000 -St 500; dunlin run -- {launcher} {show}");
        assert_eq!(cluster.shell(&code).ok(), "4096\n300\n100000\n500\n", "{launcher}");
    }
}

#[test]
fn a_task_has_a_usable_and_short_tmpdir() {
    let cluster = Cluster::with_cpus(1);
    let code = "sh -c 'rm $(mktemp) && echo $TMPDIR ${XDG_RUNTIME_DIR-unset}'";
    let run =
        |variables: &str, options: &str| cluster.shell(&format!("{variables} dunlin run {options} -- {code}")).ok();
    assert_eq!(run("TMPDIR=/lacking XDG_RUNTIME_DIR=/lacking", ""), "/tmp unset\n");
    assert_eq!(run("TMPDIR=$PWD", ""), format!("{} unset\n", cluster.root.path().display()));
    // A socket's path has 108 bytes, and libraries put theirs some folders deep.
    let own = run("", "--scratch").replace(" unset\n", "");
    assert!(own.len() <= 40 && own != "/tmp", "{own}");
    until("it goes with the task", || std::fs::symlink_metadata(&own).is_err());
}

#[test]
fn no_variable_describes_the_submitters_host_or_folder() {
    let cluster = Cluster::with_cpus(1);
    let code =
        "HOSTNAME=login SSH_TTY=/dev/pts/9 OLDPWD=/old dunlin run --cwd /usr/ -- printenv PWD HOSTNAME SSH_TTY OLDPWD";
    let expected = format!("/usr\n{}", cluster.shell("uname -n").ok());
    assert_eq!(cluster.shell(code).stdout, expected.as_bytes());
}

#[test]
fn libraries_are_told_how_many_cpus_a_task_has_unless_the_user_has_said() {
    let cluster = Cluster::configured("[agent]\ncgroups = false");
    cluster.add_node("n1", &["--cpus", "200"]);
    let show = "printenv OMP_NUM_THREADS PYTHON_CPU_COUNT";
    assert_eq!(cluster.run(&[], &format!("{show}; nproc")).ok(), "1\n1\n1\n");
    assert_eq!(cluster.run(&["--cpus", "3", "--env", "OMP_NUM_THREADS=7"], show).ok(), "7\n3\n");
    assert_eq!(cluster.run(&[], &format!("dunlin run --cpus 4 -- {show}")).ok(), "4\n4\n");
}

#[test]
fn a_job_that_a_staged_task_submits_starts_after_that_task_has_gone() {
    let cluster = Cluster::with_cpus(1);
    cluster.write("input", "");
    cluster.run(&["--stage-in", "input"], "dunlin submit -- sh -c 'rm $(mktemp) && pwd'").ok();
    assert_eq!(cluster.ok(&["logs", "-f", "2"]), format!("{}\n", cluster.root.path().display()));
}

#[test]
fn a_job_gets_neither_the_variables_nor_the_scratch_folder_of_the_task_that_submits_it() {
    let cluster = Cluster::with_cpus(3).speaking("slurm");
    cluster
        .shell("sbatch --wait -c 2 -o nested --wrap 'dunlin run -- printenv SLURM_CPUS_PER_TASK SLURM_JOB_ID; echo $?'")
        .ok();
    assert_eq!(cluster.read("nested"), "1\n");
    cluster
        .run(&["--scratch"], "cd $TMPDIR; echo fresh > file; dunlin run -- cat file && sbatch -H -o folder --wrap pwd")
        .ok();
    cluster.shell("dunlin release last && dunlin wait last").ok();
    assert_eq!(cluster.read("folder"), format!("{}\n", cluster.root.path().display()));
}
