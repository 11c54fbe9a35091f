//! The commands of TORQUE and PBS Pro.

use crate::common::*;

fn two_nodes(system: &str) -> Cluster {
    let cluster = Cluster::with_cpus(2).speaking(system);
    cluster.add_node("n2", &["--cpus", "2", "--mem", "8G", "--label", "fast=yes"]);
    cluster
}

/// The id and the state of each row, as clients read them.
fn states(cluster: &Cluster, options: &str) -> String {
    cluster.shell(&format!("qstat {options} | awk 'NR > 2 {{print $1, $5}}' | xargs")).ok().trim().into()
}

#[test]
fn a_job_has_its_nodes_files_and_variables() {
    let cluster = two_nodes("torque");
    let script = "#!/bin/sh\n#PBS -N wide -l nodes=2:ppn=2,walltime=1:30\n#PBS -l pmem=1gb -j oe\necho $PBS_JOBID $PBS_NP ${PBS_O_WORKDIR##*/} $A $B >&2\n\
        [ $PWD = $HOME ] && sort $PBS_NODEFILE | xargs\npbsdsh printenv PBS_VNODENUM | sort | xargs\npbsdsh -u printenv DUNLIN_NODE | sort | xargs\n";
    for (text, job) in [(script.to_owned(), 1), (format!("\u{feff}{}", script.replace('\n', " \r\n")), 2)] {
        cluster.write("job.sh", text);
        assert_eq!(
            cluster.shell("mkdir -p sub; cd sub; B=2 qsub -v \"A='x,y',B\" ../job.sh; dunlin wait last").ok(),
            format!("{job}.dunlin\n")
        );
        assert_eq!(
            cluster.read(&format!("sub/wide.o{job}")),
            format!("{job}.dunlin 4 sub x,y 2\nn1 n1 n2 n2\n0 1 2 3\nn1 n2\n")
        );
    }
    let job = cluster.json(&["job", "1"]);
    assert_eq!(
        json!([job["nodes"], job["cpus"], job["mem"], job["time_limit_seconds"]]),
        json!([2, 2, 2u64 << 30, 90.0])
    );
    assert_eq!(
        cluster.shell("echo 'echo $DUNLIN_NODE; exit 4' | qsub -I -l nodes=1:fast").fails(4, &[]).stdout,
        b"n2\n"
    );
}

#[test]
fn torque_lists_holds_and_deletes_jobs_and_arrays() {
    let cluster = Cluster::with_cpus(1).speaking("torque");
    cluster.write("job.sh", format!("echo $PBS_ARRAYID; {UNTIL_GO}"));
    let submits = "qsub -t 1-3%1 job.sh; qsub -h -N 'two words' job.sh; qsub -W depend=afterokarray:1[].dunlin job.sh; qsub -a 209901010000 job.sh";
    assert_eq!(cluster.shell(submits).ok(), "1[].dunlin\n2.dunlin\n3.dunlin\n4.dunlin\n");
    until("all are listed", || states(&cluster, "") == "1[].dunlin R 2.dunlin H 3.dunlin H 4.dunlin W");
    cluster.shell("qdel '1[3].dunlin' 4; qhold 1[]; qrls 2").ok();
    assert_eq!(states(&cluster, "-t 1[] 2 4"), "1[1].dunlin R 1[2].dunlin H 1[3].dunlin C 2.dunlin Q 4.dunlin C");
    assert!(
        String::from_utf8_lossy(&cluster.shell("qstat 99 2").fails(153, &["Unknown Job Id 99"]).stdout)
            .contains("2.dunlin")
    );
    assert!(cluster.shell("qstat -f -1 batch").ok().contains("Job Id: 2.dunlin\n    Job_Name = two words\n"));
    assert!(cluster.shell("qstat -x 1[1]").ok().contains("<exec_host>n1/0</exec_host>"));
    assert!(cluster.shell("qstat -a -n").ok().contains("two_words"));
    assert_eq!(
        cluster.shell("qstat -Q | tail -1 | xargs; qstat -B | tail -1 | xargs").ok(),
        "batch 0 3 yes yes 1 1 1 0 0 0 Exec\ndunlin 0 3 1 1 1 0 0 0 Active\n"
    );
    assert!(
        cluster.shell("pbsnodes -a").ok().starts_with(
            "n1\n     state = job-exclusive\n     np = 1\n     ntype = cluster\n     jobs = 0/1[1].dunlin\n"
        )
    );
    assert_eq!(
        cluster.shell("pbsnodes -o -N disk n1; pbsnodes -ln | xargs; pbsnodes -c n1; pbsnodes -l").ok(),
        "n1 offline disk\n"
    );
    until("it has written", || cluster.read("job.sh.o1-1") == "1\n");
    cluster.shell("qdel all").ok();
    until("nothing is left", || states(&cluster, "-c").is_empty());
}

#[test]
fn pbs_pro_packs_chunks_and_keeps_finished_jobs_apart() {
    let cluster = two_nodes("pbspro");
    let chunks = [
        ("2:ncpus=1:mem=1gb", "1 2"),
        ("2:ncpus=1 -l place=scatter", "2 1"),
        ("4:ncpus=1", "2 2"),
        ("1:ncpus=2:mpiprocs=2:host=n2", "1 2"),
    ];
    for (select, expected) in chunks {
        cluster.shell(&format!("qsub -W block=true -l select={select} -- /bin/true")).ok();
        let job = cluster.json(&["job", "last"]);
        assert_eq!(format!("{} {}", job["nodes"], job["cpus"]), expected, "{select}");
    }
    cluster
        .shell("echo 'echo $PBS_ARRAY_INDEX; exit 3' | qsub -J 0-4:2 -o out.^array_index^ -W block=true")
        .fails(3, &[]);
    assert_eq!(
        [cluster.read("out.4"), states(&cluster, ""), states(&cluster, "-x 1 5[]")],
        ["4\n", "", "1.dunlin F 5[].dunlin F"]
    );
    cluster.shell("qstat 1").fails(35, &["has finished"]);
    let listing: Value = serde_json::from_str(&cluster.shell("qstat -fx -F json 4 '5[2]'").ok()).unwrap();
    let jobs = &listing["Jobs"];
    assert_eq!(
        json!([
            jobs["4.dunlin"]["exec_host"],
            jobs["4.dunlin"]["Resource_List"]["ncpus"],
            jobs["5[2].dunlin"]["Exit_status"]
        ]),
        json!(["n2/0*2", 2, 3])
    );
    let nodes: Value = serde_json::from_str(&cluster.shell("pbsnodes -a -F json").ok()).unwrap();
    assert_eq!(nodes["nodes"]["n2"]["resources_available"]["fast"], "yes");
    let nextflow = "qsub -hz -- true; qstat -f $(qstat -B | grep -Ev '(^Server|^---)' | awk '{print \"@\"$1}') | grep -E '(Job Id:|job_state =)'";
    assert_eq!(cluster.shell(nextflow).ok(), "Job Id: 6.dunlin\n    job_state = H\n");
}

#[test]
fn a_mistake_is_named_and_submits_nothing() {
    let cluster = two_nodes("torque");
    let cases = [
        ("-X", 2, "job.sh:2: -X is not supported"),
        ("-l cput=5", 1, "-l cput"),
        ("-l nodes=1:ppn=1+1:ppn=2", 1, "differ"),
        ("-l nodes=n7", 1, "n7"),
        ("-l walltime=soon", 1, "job.sh:2: Illegal"),
        ("-t 1-x", 2, "job.sh:2: Invalid"),
        ("-W stagein=x", 2, "-W stagein"),
        ("-q long", 1, "long"),
    ];
    for (options, code, phrase) in cases {
        cluster.write("job.sh", format!("#!/bin/sh\n#PBS {options}\ntrue"));
        cluster.shell("qsub job.sh").fails(code, &[phrase]);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    cluster.shell("dunlin shims gridengine shims").fails(1, &["qsub is there already"]);
    assert_eq!(cluster.shell("mkdir bin; ln -s ../shims/qsub bin; bin/qsub --version").ok(), "Version: 6.1.3\n");
}

#[test]
fn a_job_has_a_folder_of_its_own_and_a_slip_deletes_no_array() {
    let cluster = two_nodes("torque");
    cluster.write("job.sh", "#PBS -l Select=1:ncpus=1 -v COLOUR=#ff0,B=2 -o ${PBS_O_WORKDIR}/out\ntest -d \"$TMPDIR\" && echo $COLOUR $B $1 $DUNLIN_CPUS");
    cluster.shell("qsub -l nodes=1:ppn=2,ncpus=1 -F a#b -W block=true job.sh; qsub -h -t 1-4 job.sh").ok();
    assert_eq!(cluster.read("out"), "#ff0 2 a#b 2\n");
    cluster.shell("qdel 2.3 || qdel 2.elsewhere || qdel -t '' 2[]").fails(2, &["illegally formed", "Invalid -t"]);
    assert_eq!(cluster.count("2", "held"), 4);
}
