//! The parsers, on what is made up at random. `FUZZ_ROUNDS` makes that go on for longer.

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::description::{Lines, Reader};
use super::items::Queue;
use super::macros::Macros;
use super::{dag, files, request, words};
use crate::compat::job::classad::{Ad, Expr};
use crate::model::Invalid;

const PIECES: &str = "a|b|x1|é|𝄞| | |\t|\n|\n|\n|=| = |(|)|[|]|{|}|,|:|;|\"|'|\\|#|$|$(|$$(|$(a)|$(b:|$INT(|$Fnx(|$CHOICE(|$SUBSTR(|$REAL(|%|%03d|@=|@|+|-|*|/|.|?|!|<|>|&&|==|=?=|\
    0|1|7|1e9|9223372036854775807|queue|in|matching |if|else|endif|defined |my.|true|undefined|substr(|strcat(|quantize(|pow(|regexp(|\
    executable = |arguments = |environment = |request_memory = |requirements = |periodic_remove = |transfer_output_remaps = |\
    JOB |VARS |PARENT | CHILD |RETRY |SCRIPT PRE ";

fn for_each_round(seed: u64, mut check: impl FnMut(&mut ChaCha8Rng)) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    (0..std::env::var("FUZZ_ROUNDS").map_or(5000, |rounds| rounds.parse().unwrap())).for_each(|_| check(&mut rng));
}

fn made_of(rng: &mut ChaCha8Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.random_range(0..=most)).map(|_| *pieces.choose(rng).unwrap()).collect()
}

/// What the first task of each `queue` comes to.
fn tasks(text: &str) -> Result<Vec<String>, Invalid> {
    let mut tasks = Vec::new();
    let mut on_queue = |macros: &mut Macros, queue: Queue| {
        let task_override = files::task_override(macros, "/", files::transfers(macros)?)?;
        let (ad, mut spec) = (request::own_ad(macros, &task_override)?, crate::model::spec::JobSpec::command(""));
        request::cover(macros, &ad, &mut spec).and(request::apply_common(
            macros,
            &ad,
            &mut spec,
            &mut Default::default(),
        ))?;
        tasks.push(format!(
            "{task_override:?} {spec:?} {:?}",
            Vec::from_iter(queue.items.iter().map(|(_, item)| queue.values(item)))
        ));
        Ok(())
    };
    Reader { macros: Macros::new(), appended: Vec::new(), on_queue: &mut on_queue, includes: 0 }
        .read(Lines::of(text.as_bytes(), "f")?, 0)?;
    Ok(tasks)
}

#[test]
fn any_file_is_read_or_refused_with_its_line() {
    let (pieces, mut read) = (Vec::from_iter(PIECES.split('|')), 0);
    for_each_round(1, |rng| {
        let text = format!(
            "executable = x\n{} = {}\n{}\nqueue",
            ["arguments", "+a", "a", "requirements", "request_cpus"].choose(rng).unwrap(),
            made_of(rng, &pieces, 6),
            made_of(rng, &pieces, 5)
        );
        for result in [
            tasks(&text).map(drop),
            Lines::of(made_of(rng, &pieces, 12).as_bytes(), "f").and_then(|lines| dag::read(lines, "f")).map(drop),
        ] {
            read += usize::from(result.is_ok());
            assert!(result.as_ref().err().is_none_or(|cause| cause.0.starts_with('f')), "{text:?}: {result:?}");
        }
    });
    assert!(read > 100);
}

#[test]
fn an_expression_reads_back_as_it_is_shown() {
    let pieces = Vec::from_iter(
        "a|my.b|1|0|2.5|\"x\\\"\"|(|)|(|)|{|}|,|[|]|+|-|*|/|%|!|<|<<|==|=?=| is |&&|?|:|undefined|max(|substr("
            .split('|')
            .chain(["||"]),
    );
    let mut read = 0;
    for_each_round(2, |rng| {
        let Ok(expression) = made_of(rng, &pieces, 7).parse::<Expr>() else { return };
        let again = expression.to_string().parse::<Expr>().unwrap();
        assert_eq!((Ad::default().evaluate(&again), again), (Ad::default().evaluate(&expression), expression));
        read += 1;
    });
    assert!(read > 100);
}

#[test]
fn arguments_read_back_as_they_are_joined() {
    for_each_round(3, |rng| {
        let given = Vec::from_iter(
            (0..rng.random_range(0..4)).map(|_| made_of(rng, &["a", " ", "\t", "'", "\"", "\\", "é"], 4)),
        );
        assert_eq!(words::arguments(&format!("\"{}\"", words::joined(&given).replace('"', "\"\""))), Ok(given));
    });
}

#[test]
fn what_has_no_end_is_refused_at_once() {
    let doubling = |line: fn(usize) -> String| String::from_iter((1..60).map(line));
    let cases = [
        ("a = $(b)\nb = $(a)\narguments = $(a)".into(), "without end"),
        (format!("a0 = x\n{}arguments = $(a30)", doubling(|n| format!("a{n} = $(a{0})$(a{0})\n", n - 1))), "MiB"),
        (format!("a = x\n{}", doubling(|_| "a = $(a)$(a)\n".into())), "MiB"),
        (format!("arguments = {}", "$(".repeat(100_000) + &")".repeat(100_000)), "MiB"),
        (format!("requirements = {}", "(".repeat(1_000_000)), "nested"),
        (format!("requirements = {}1", "!-".repeat(1_000_000)), "nested"),
        (format!("+a0 = 1\n{}request_cpus = a59", doubling(|n| format!("+a{n} = a{0} + a{0}\n", n - 1))), "no amount"),
        ("+a = b\n+b = a\nrequirements = a".into(), "1024 bytes"),
    ];
    for (text, phrase) in cases {
        let cause = tasks(&format!("executable = x\n{text}\nqueue")).unwrap_err().0;
        assert!(cause.starts_with("f:") && cause.contains(phrase), "{cause:.200}");
    }
}

#[test]
fn the_manual_lists_every_command_that_has_no_effect() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/condor.md")).unwrap();
    assert_eq!(request::IDLE.split_ascii_whitespace().find(|name| !manual.contains(&format!("`{name}`"))), None);
}
