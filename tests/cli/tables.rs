//! Tables and lists as people save them, and placeholders and values with which a task would run wrongly.

use std::io::Write;

use crate::common::*;

const CLEAN: &str = "fit liver 5\nfit heart 3\n";

fn dry_run(cluster: &Cluster, table: impl AsRef<[u8]>, command: &str) -> Ended {
    cluster.write("t.csv", table);
    cluster.shell(&format!("dunlin submit --dry-run --each-row t.csv {command}"))
}

/// Each sheet is its rows, in XML. Style 1 is the number format `000`, and style 2 a date.
fn workbook(sheets: &[&str]) -> Vec<u8> {
    let relation = |id: &str, kind: &str, target: &str| {
        let kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
        format!(r#"<Relationship Id="{id}" Type="{kinds}/{kind}" Target="{target}"/>"#)
    };
    let (mut names, mut relations, mut files) = (String::new(), relation("s", "styles", "styles.xml"), Vec::new());
    for (rows, number) in sheets.iter().zip(1..) {
        names += &format!(r#"<sheet name="S{number}" sheetId="{number}" r:id="r{number}"/>"#);
        relations += &relation(&format!("r{number}"), "worksheet", &format!("worksheets/{number}.xml"));
        files.push((
            format!("xl/worksheets/{number}.xml"),
            format!("<worksheet><sheetData>{rows}</sheetData></worksheet>"),
        ));
    }
    let styles = r#"<styleSheet><numFmts><numFmt numFmtId="164" formatCode="000"/></numFmts>
        <cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="14"/></cellXfs></styleSheet>"#;
    files.extend([
        (
            "_rels/.rels".into(),
            format!("<Relationships>{}</Relationships>", relation("w", "officeDocument", "xl/workbook.xml")),
        ),
        ("xl/workbook.xml".into(), format!("<workbook><sheets>{names}</sheets></workbook>")),
        ("xl/_rels/workbook.xml.rels".into(), format!("<Relationships>{relations}</Relationships>")),
        ("xl/styles.xml".into(), styles.into()),
    ]);
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, text) in files {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// A cell that begins with a space is the XML after its address, and any other is text.
fn row(number: u32, cells: &[&str]) -> String {
    let cell = |(value, column): (&&str, char)| match value.starts_with(' ') {
        true => format!(r#"<c r="{column}{number}"{value}</c>"#),
        false => format!(r#"<c r="{column}{number}" t="inlineStr"><is><t>{value}</t></is></c>"#),
    };
    format!(r#"<row r="{number}">{}</row>"#, cells.iter().zip('A'..).map(cell).collect::<String>())
}

#[test]
fn comments_marks_and_utf_16_give_the_same_tasks_as_a_clean_table() {
    let cluster = Cluster::unstarted();
    for table in [
        "sample,dose\nliver,5\n# lung,10\nheart,3\n",
        "# made by hand, on Monday\nsample,dose\n## none\nliver,5\nheart,3\n#\n",
        "sample\tdose\n#q2:types\tnumeric\nliver\t5\nheart\t3\n",
        "sample\u{200b},\u{a0}dose\n\u{feff}liver\u{200e},5\nheart,3\u{a0}\n\u{1a}",
        "#,sample,dose\n1,liver,5\n2,heart,3\n",
        "sample,dose,note\nliver,5,a\u{200b}b\nheart,3,#N/A\n",
    ] {
        assert_eq!(dry_run(&cluster, table, "-- fit {sample} {dose}").ok(), CLEAN, "{table:?}");
    }
    let units = || "\u{feff}sample\tdose\r\nliver\t5\r\nheart\t3\r\n".encode_utf16();
    for bytes in [Vec::from_iter(units().flat_map(u16::to_le_bytes)), units().flat_map(u16::to_be_bytes).collect()] {
        assert_eq!(dry_run(&cluster, bytes, "-- fit {sample} {dose}").ok(), CLEAN);
    }
    cluster.write("list", "# samples\nliver\u{200b}\n\u{feff}heart\nreal\u{202f}name\n");
    cluster.write("real\u{202f}name", "");
    let list = cluster.shell("dunlin submit --dry-run --each-line list -- fit {}").fails(0, &["line 1 is a comment"]);
    assert_eq!(list.ok().replace('\'', ""), "fit liver\nfit heart\nfit real\u{202f}name\n");
}

#[test]
fn a_row_that_may_be_no_task_is_refused_with_its_line() {
    let cluster = Cluster::unstarted();
    for (table, phrase) in [
        ("sample,dose\nliver,5\n#lung,10\nheart,3\n", "line 3: it begins with #"),
        ("sample,dose\nliver,5\nheart,3\n,8\n", "line 4: it looks like a total"),
        ("sample;dose\nliver;5,5\nheart;3\nMean;4,25\n", "line 4: it looks like a total"),
        ("sample,dose\na,5\nb,3\nGroup total,8\nc,1\n", "line 4: it looks like a total"),
        (",sample,dose\n0,a,5\n1,b,3\nTotal:,,8\n", "line 4: it looks like a total"),
        ("\u{feff}sample,dose\r\nliver,5\r\n\u{feff}sample,dose\r\nheart,3\r\n", "line 3: it repeats the header"),
        ("sample,dose\nliver,5\nDose,Sample\n3,heart\n", "line 3: it repeats the header"),
        ("sample,dose\nliver,5\nSample,dose (mg)\nheart,3\n", "line 3: it repeats the header"),
        ("sample,dose\n\nli\u{200b}ver,5\n", "line 3 (row 1): \"li\\u{200b}ver\" has the invisible character U+200B"),
        ("sample,dose\nliver,#DIV/0!\n", "line 2 (row 1): a cell has the spreadsheet's error"),
        ("sample,dose\na,1 000\nb,2 000\nSum,3 000\n", "line 4: it looks like a total"),
        ("id,sample,dose\n1,a,5\n2,b,3\n3,Total,8\n", "line 4: it looks like a total"),
        ("sample,dose\na,5\nTotals (n=1),\n", "line 3: it looks like a total"),
        ("sample,dose\n-----,----\na,5\n", "line 2: it looks like a rule"),
        ("sample,dose\na,5\n,\nPrepared on Monday,\n", "line 4: it looks like a rule, a comment or a footnote"),
        ("sample,dose\nli\u{200b}\u{200b}ver,5\n", "U+200B"),
        ("sample|dose\nliver|5\n", "line 1 is one cell"),
        ("sample dose\nliver 5\n", "line 1 is one cell"),
    ] {
        dry_run(&cluster, table, "-- fit {sample} {dose}").fails(2, &["t.csv", phrase]);
    }
    cluster.shell("printf 'a\\n#b\\n' | dunlin submit --dry-run --each-line - -- fit {}").fails(2, &["line 2", "#"]);
    for table in [
        "sample,dose\nmax,1\nmin,5\nmean,2\n",
        "sample,dose\na,1\nb,2\nc,3\n",
        "sample,dose\nmnist,1\ncifar,1\nall,1\n",
        "#sample,dose\na,1\nb,1\nc,1\n",
        "sample,dose\na,5\nb,1\n,3\n",
    ] {
        assert_eq!(dry_run(&cluster, table, "-- fit {sample} {dose}").ok().lines().count(), 3, "{table:?}");
    }
}

#[test]
fn a_workbook_gives_the_values_that_it_shows() {
    let cluster = Cluster::unstarted();
    let header = row(1, &["Trial 7"]) + &row(3, &["sample", "dose", "day"]);
    let rows = row(4, &["M\u{fc}ller, \"A\"", " ><v>0.30000000000000004</v>", " s=\"2\"><v>46391</v>"])
        + &row(6, &[" s=\"1\"><v>7</v>", " ><f>2+3</f><v>5</v>"]);
    let (table, notes) = (header.clone() + &rows, row(1, &["read me"]) + &row(2, &["first"]));
    let run = |sheets: &[&str]| dry_run(&cluster, workbook(sheets), "-- fit {sample} {dose} {day}");
    assert_eq!(run(&[&notes, &table]).ok(), "fit 'M\u{fc}ller, \"A\"' 0.3 2027-01-04\nfit 007 5 ''\n");
    run(&[&table, &table]).fails(2, &["\"S1\" and \"S2\""]);
    run(&[&(table.clone() + &row(9, &["Total", " ><v>5.3</v>"]))]).fails(2, &["line 9: it looks like a total"]);
    run(&[&(header + &row(4, &["a", " ><f>2+3</f>"]))]).fails(2, &["line 4: a formula has no value"]);
    run(&[&(row(1, &["sample"]) + &row(2, &[" ><f>A9</f><v>0</v>"]))]).fails(2, &["line 2: a formula has no value"]);
    run(&[&(table + &row(7, &["Both", " ><f>SUM(B4:B6)</f><v>5.3</v>"]))]).fails(2, &["line 7: it looks like a total"]);
    cluster.shell("dunlin submit --dry-run --each-line t.csv -- fit {}").fails(2, &["workbook", "--each-row"]);
    dry_run(&cluster, b"PK\x03\x04 cut off", "-- fit {sample}").fails(2, &["cannot be read as .xlsx"]);
}

#[test]
fn a_placeholder_that_names_nothing_is_refused_and_other_programs_braces_pass() {
    let (cluster, table) = (Cluster::unstarted(), "sample,dose\nliver,5\nheart,3\n");
    cluster.write("job.sh", "fit {sample}");
    for (command, phrase) in [
        ("-- fit {smaple}", "{smaple} names nothing: the columns are sample, dose"),
        ("-- fit {sample} {tissue}.fq", "{tissue} names nothing"),
        ("-- fit '{ sample }'", "names nothing"),
        ("-- fit {dose:03d}", "names nothing"),
        ("-- fit {sample} {seed:03d}", "names nothing"),
        ("-- python3 find_peaks.py --parallel 4 {}", "{} names nothing"),
        ("-- sh -c 'python3 x.py $DUNLIN_COL_sample {input}'", "{input} names nothing"),
        ("job.sh", "{sample} is not filled in within a script"),
        ("-- fit {}", "{} names nothing"),
        ("-- fit {sample} {1}", "{1} names nothing"),
        ("-- fit '${sample}'", "no shell reads"),
        ("-- sh -c 'fit {tissue}'", "{tissue} names nothing"),
        ("-- python3 -c 'fit(\"{smaple}\")'", "{smaple} names nothing"),
        ("--env A={tissue} -- fit {sample}", "{tissue} names nothing"),
        ("--stdout {tissue}.out -- fit {sample}", "in {tissue}.out"),
        ("--cwd {tissue} -- fit {sample}", "in {tissue}"),
        ("-- sh -c 'fit $DUNLIN_COL_tissue'", "$DUNLIN_COL_tissue will not be set"),
        ("-- sh -c 'fit \"$DUNLIN_ITEM\"'", "$DUNLIN_ITEM will not be set"),
    ] {
        dry_run(&cluster, table, command).fails(2, &[phrase]);
    }
    for command in [
        "-- awk '{print}' {sample}",
        "-- awk '{ print x } {n++} END {print $1}' {sample}",
        "-- grep -E '[ACGT]{3}\\p{L}' {sample}",
        "-- curl -w '%{http_code}' -d '{\"a\": {}}' {sample}",
        "-- jq '{name}' {sample}",
        "-- find {sample} -exec ls {} +",
        "-- python3 -c 'print(f\"{total}\")' {sample}",
        "-- sh -c 'cp a.{x,y} ${HOME} \"$1\" ${DUNLIN_COL_extra:-}' sh {sample}",
        "--keep-braces -- train 'model-{epoch}.pt' {sample}",
    ] {
        assert_eq!(dry_run(&cluster, table, command).ok().lines().count(), 2, "{command}");
    }
    let other = |options: &str| cluster.shell(&format!("echo a.fq | dunlin submit --dry-run {options}"));
    other("--each-line - -- echo {sample}").fails(2, &["a list has only {}"]);
    other("--each-line - -- echo {} {.}.bam").fails(2, &["{.} names nothing"]);
    other("--array 1-2 -- echo {task}").fails(2, &["$DUNLIN_TASK_ID"]);
    other("--array 1-2 --stdout {id}.out -- true").fails(2, &["{id} names nothing"]);
}

#[test]
fn an_empty_cell_never_makes_another_path_and_an_optional_one_passes() {
    let (cluster, table) = (Cluster::without_nodes(&[]), "sample,dir\nliver,a\nlung,\n");
    cluster.write("job.sh", "rm -rf \"work/${DUNLIN_COL_dir}\"\n");
    for command in [
        "-- rm -rf work/{dir}",
        "-- fit --out={dir}/{sample}",
        "-- fit {dir}_R1.fq",
        "--cwd {dir} -- true",
        "--stdout logs/{dir}.out -- true",
        "--env OUT=work/{dir} -- true",
        "job.sh",
        "-- sh -c 'd=$DUNLIN_COL_dir; rm -r work/${d%.fq}'",
        "-- sh -c 'rm -r \"work/$1\"' sh {dir}",
    ] {
        dry_run(&cluster, table, command).fails(2, &["t.csv: line 3 (row 2): an empty cell", "{dir}"]);
    }
    for command in [
        "-- fit out/{sample} {dir} --tag={dir}",
        "-- fit out/{sample}{dir}.bam out/run_{dir}.pt",
        "-- sed s/DIR/{dir}/ {sample}",
        "-- sh -c 'if [ $DUNLIN_COL_sample = liver ]; then ls work/$DUNLIN_COL_dir; fi'",
        "--array 1 -- rm -rf work/{dir}",
        "-- sh -c 'if [ -n \"$DUNLIN_COL_dir\" ]; then ls work/$DUNLIN_COL_dir; fi'",
    ] {
        dry_run(&cluster, table, command).ok();
    }
    cluster.shell("head -n 2 t.csv | dunlin submit --open --each-row - -- ls work/{dir}").ok();
    cluster.call(&["add", "1", "--each-row", "t.csv"]).fails(2, &["line 3", "an empty cell"]);
    cluster.shell("dunlin submit --each-row t.csv -- fit {sample} && dunlin cancel 2").ok();
    cluster.shell("dunlin retry 2 -- rm -rf work/{dir}").fails(2, &["row 2: an empty cell"]);
    cluster.shell("dunlin retry 2 -- fit {smaple}").fails(2, &["{smaple} names nothing"]);
    cluster.shell("dunlin retry 2.1 -- ls work/{dir}").ok();
}

#[test]
fn after_each_never_pairs_two_different_samples() {
    let cluster = Cluster::without_nodes(&[]);
    let pair = |first: &str, second: &str| {
        let submit = |rows: &str| {
            let (option, rows) = rows.strip_prefix('=').map_or(("--each-line", rows), |rows| ("--each-row", rows));
            format!("printf '{}\\n' | dunlin submit {option} -", rows.replace(' ', "\\n"))
        };
        cluster.shell(&format!("{} -- true && {} --after-each last -- true", submit(first), submit(second)))
    };
    for (first, second) in [
        ("=sample A B", "=sample B A"),
        ("=sample A B C", "=sample A C"),
        ("=id,sample 1,A 2,B", "=id,sample 1,C 2,D"),
        ("=lane,sample L1,A L2,B", "=lane,sample L1,B L2,A"),
        ("=seed,rate 1,5 1,6", "=seed,rate 1,6 1,7"),
        ("=sample A B", "=name B A"),
        ("=sample A B", "B.bam A.bam"),
        ("raw/S1.fq raw/S2.fq", "out/S2.bam out/S1.bam"),
        ("A B", "A C"),
        ("=sample,ref A,hg38.fa B,hg38.fa", "=bam,ref out/B.bam,hg38.fa out/A.bam,hg38.fa"),
        ("=sample,genome A,hg38 B,hg38", "=bam,ref X.bam,hg38 Y.bam,hg38"),
        ("=n,sample 1,A 2,B", "=n,name 1,B 2,A"),
        ("=well,sample A1,A A2,B", "=well,sample A1,X A2,Y"),
        ("raw/A.fq", "raw/B.fq"),
        ("raw/mouse_1.fq raw/mouse_2.fq", "raw/rat_1.fq raw/rat_2.fq"),
        ("A/reads.fq B/reads.fq", "B/reads.bam A/reads.bam"),
    ] {
        pair(first, second).fails(1, &["--after-each pairs tasks by row, but row"]);
    }
    for (first, second) in [
        ("=sample,reads A,1 B,2", "=threads,Sample 4,A 8,B"),
        ("=sample,mem A,1G B,2G", "=sample,mem A,8G B,8G"),
        ("=sample A B C", "=sample A B"),
        ("=dose,sample 5,A 3,B", "A B"),
        ("raw/S1_R1.fq raw/S2_R1.fq", "out/S1.bam out/S2.bam"),
        ("a.fq", "a.bam"),
        ("raw/A/reads.fq raw/B/reads.fq", "out/A/reads.bam out/B/reads.bam"),
        ("run1/A/A_S1_L001_R1.fq run2/B_S2_L001_R1.fastq.gz", "out/A.bam out/B.bam"),
        ("=sample,gb A,4 B,8", "=sample,gb A,8 B,4"),
        ("=sample,lane,gb 1,1,4 1,2,4", "=sample,lane,gb 1,1,8 1,2,9"),
    ] {
        pair(first, second).ok();
    }
    cluster.shell("printf 'x\\ny\\n' | dunlin submit --each-line - --after-each last --pair-by-index -- true").ok();
}

#[test]
fn home_and_variables_expand_in_option_lines_and_flows() {
    let cluster = Cluster::with_cpus(1);
    let lines = "#DUNLIN --stdout ~/logs/a.out --stderr=$HOME/logs/${WHO}.err --cwd \"$HOME/logs\"\n\
        #DUNLIN --env A=~/x:~/y --env 'B=$HOME' --env C=\\$HOME:$WHO --on-end \"echo $DUNLIN_JOB_ID\"";
    cluster.write("job.sh", format!("{lines}\necho $A $B $C $PWD; echo oops >&2"));
    cluster.shell("mkdir logs; WHO=ada dunlin run job.sh").ok();
    let home = cluster.root.path().display();
    assert_eq!(cluster.read("logs/a.out"), format!("{home}/x:{home}/y $HOME $HOME:ada {home}/logs\n"));
    assert_eq!(cluster.read("logs/ada.err"), "oops\n");
    cluster.call(&["run", "job.sh"]).fails(2, &["job.sh:1", "$WHO has no value"]);

    let steps = "[steps.a]\ncommand = ['echo', '~/x', '$PATH']\nstdout = '~/logs/b.out'\n\
        [steps.b]\nscript = '$HOME/env.sh'\nstdout = '$HOME/logs/c.out'\nenv = { A = '~/a=$$b' }";
    cluster.write("f.toml", steps);
    cluster.write("env.sh", "echo $A");
    cluster.shell("dunlin flow f.toml && dunlin wait f && dunlin run --stdout=~/logs/d.out -- echo d").ok();
    let written = ["b", "c", "d"].map(|name| cluster.read(&format!("logs/{name}.out")));
    assert_eq!(written, [format!("{home}/x $PATH\n"), format!("{home}/a=$b\n"), "d\n".into()]);
}

#[test]
fn a_zone_that_is_not_understood_is_never_taken_for_utc() {
    let cluster = Cluster::without_nodes(&[]).speaking("slurm");
    let submit = |zone: &str, time: &str| cluster.shell(&format!("TZ={zone} dunlin submit --begin {time} -- true"));
    submit("CET-1CEST,M3.5.0,M10.5.0/3", "2099-07-01T08:00").ok();
    assert_eq!(cluster.json(&["job", "1"])["begin"], "2099-07-01T06:00:00.000000Z");
    for zone in ["CET-1CEST", "Europe/Berlinn"] {
        submit(zone, "2099-07-01T08:00").fails(2, &["TZ is not understood"]);
        submit(zone, "08:00").fails(2, &["TZ is not understood"]);
        submit(zone, "2099-07-01T08:00+02:00").ok();
        cluster.shell(&format!("TZ={zone} sbatch --begin 2099-07-01T08:00 --wrap true")).fails(255, &["TZ="]);
        cluster.shell(&format!("TZ={zone} dunlin job 1")).fails(0, &["shown in UTC"]);
    }
}
