//! `qsub`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

use super::{dialect, id_of, parse_id, read_options, resources};
use crate::cli::error::{Done, Failure};
use crate::cli::job_args::context;
use crate::cli::output::print_line;
use crate::cli::{Place, run};
use crate::client::Client;
use crate::client::options::spec::Work;
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::text::{parse_digits_of_time, split_quoted};
use crate::compat::waiting::Waiting;
use crate::compat::{partition_info, quiet_client, rows, submit};
use crate::messages::wire::client::Submission;
use crate::messages::wire::compat_listing::{CompatListingQuery, PartitionInfo};
use crate::model::dependency::After;
use crate::model::spec::{JobSpec, Sink};
use crate::model::target::Target;
use crate::model::time::Timestamp;

pub const GRAMMAR: Grammar = Grammar::of(
    "a=       a  yes
     A=       A  yes
     C=       C  yes
     d=       d  yes   t
     e=       e  yes
     F=       F  yes   t
     h        h  yes
     help     -  yes
     I        I  yes
     j=       j  yes
     J=       J  yes
     l=       l  yes
     n        n  yes   t
     N=       N  yes
     o=       o  yes
     p=       p  yes
     P=       P  yes
     q=       q  yes
     r=       r  yes
     S=       S  yes
     t=       t  J
     v=       v  yes
     V        V  yes
     version  -  yes
     w=       w  d     t
     W=       W  yes
     x        x  yes   t
     z        z  yes
     b=       b  idle  t
     f        f  idle
     k=       k  idle
     m=       m  idle
     M=       M  idle
     c=       c  no
     D=       D  no
     L=       L  no
     R=       R  no
     T=       T  no
     u=       u  no
     X        X  no",
);
const DEPENDENCIES: [(&str, After); 3] =
    [("afterok", After::Success), ("afterany", After::End), ("afternotok", After::Failure)];

pub async fn main(system: System, place: Place, mut words: Vec<OsString>) -> Done {
    let command = words.iter().position(|word| word == "--").map(|at| words.split_off(at).split_off(1));
    let (given, mut operands) = read_options(GRAMMAR, system, words)?;
    if operands.len() > 1 && !given.has("x") {
        return Err(Failure::Usage("name one script; its arguments go in -F, or in variables with -v".into()));
    }
    let shell = || {
        Work::command([given.text("S").unwrap_or_else(submit::login_shell), "-l".into()])
            .map(|work| (work, Some("STDIN".into())))
    };
    let (mut work, name) = match command {
        Some(command) => (Work::command(command)?, Some("STDIN".into())),
        None if given.has("x") => {
            (Work::command([submit::login_shell().into(), "-c".into(), operands.join(" ".as_ref())])?, None)
        }
        None if given.has("I") && operands.is_empty() => shell()?,
        None => {
            operands.retain(|word| word != "-");
            submit::script(operands).map_err(|cause| Failure::Refused(cause.0))?
        }
    };
    let prefix = given.raw("C").map(Into::into).or(std::env::var_os("PBS_DPREFIX")).unwrap_or("#PBS".into());
    let lines = submit::lines_with(&work, &prefix.to_string_lossy());
    let options = submit::directives(dialect(GRAMMAR, system), &work.path, lines.iter())?.under(given.clone());
    // Of an interactive job's script, only the directives count.
    if options.has("I") && work.script.is_some() {
        work = shell()?.0;
    }
    submit::choose_shell(
        &mut work,
        options.text("S").map(|list| list.split([',', '@']).next().unwrap_or_default().into()),
    );
    let mut client = quiet_client(&place)?;
    let (mut submission, blocks) =
        submission(&options, submit::job(system, work, options.text("N").or(name)), &mut client).await?;
    if options.has("I") && options.has("J") {
        return Err(Failure::Usage("an interactive job cannot be an array".into()));
    } else if options.has("I") {
        (submission.spec.rerun, submission.stays, submission.cancel_on_disconnect) = (false, true, true);
        let first_input = run::choose_input(&mut submission, std::io::stdin().is_terminal())?;
        let host = Waiting { command: "qsub", endpoint: client.endpoint().clone(), is_quiet: false, patience: None };
        return run::run_on(client, submission, first_input, host).await;
    }
    take_files(system, &options, &mut submission.spec)?;
    let subscript = submission.spec.is_array().then_some("");
    let job = submit::send(&mut client, submission).await?;
    (!options.has("z")).then(|| print_line(id_of(job, subscript))).transpose()?;
    if blocks && !submit::succeeds(&mut client, job).await? {
        let ended = rows::all(
            &mut client,
            CompatListingQuery {
                targets: vec![job.into()],
                ended_since: Some(Timestamp(0)),
                ..CompatListingQuery::default()
            },
        )
        .await?;
        return Err(Failure::Exit(
            ended.iter().find_map(|row| row.task()?.exit_code.filter(|code| *code != 0)).unwrap_or(3) as u8,
        ));
    }
    Ok(())
}

/// `NAME=VALUE,...`, of every time that it was given. An item without a name goes on with the one before.
fn pairs(options: &Options, letter: &str) -> Vec<(String, String)> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for list in options.all(letter) {
        for (at, item) in list.split(',').map(str::trim).filter(|item| !item.is_empty()).enumerate() {
            match (item.split_once('='), pairs.last_mut().filter(|_| at > 0 && letter == "W")) {
                (None, Some((_, value))) => *value += &format!(",{item}"),
                (pair, _) => {
                    pairs.push(pair.map_or((item.into(), String::new()), |(name, value)| {
                        (name.trim().into(), value.trim().into())
                    }))
                }
            }
        }
    }
    pairs
}

/// Also says whether to wait for its end.
async fn submission(options: &Options, mut spec: JobSpec, client: &mut Client) -> Result<(Submission, bool), Failure> {
    let (mut compat, resources) = (spec.compat.take().unwrap_or_default(), resources::gather(pairs(options, "l")));
    options.check_each("l", |one| {
        let (none, resources) = (PartitionInfo::default(), resources::gather(pairs(one, "l")));
        resources::apply(&resources, &none, &none.whole, &mut JobSpec::command(""), &mut Default::default())
    })?;
    spec.scratch = true;
    spec.cwd = match options.raw("d") {
        Some(folder) => context().folder(Some(Path::new(folder)))?,
        None => std::env::home_dir().ok_or(Failure::Refused("you have no home to start the job in".into()))?.into(),
    };
    spec.args.extend(
        options
            .text("F")
            .map(|words| submit::split(words.as_bytes()))
            .transpose()?
            .into_iter()
            .flatten()
            .map(Into::into),
    );
    spec.partition =
        options.text("q").and_then(|queue| queue.split('@').next().filter(|name| !name.is_empty()).map(Into::into));
    (spec.account, spec.exclusive) = (options.text("A").or(options.text("P")), options.has("n"));
    spec.priority = options.read("p", |text| text.parse().ok())?.unwrap_or(0);
    (spec.begin, spec.rerun) = (options.read("a", parse_digits_of_time)?, options.flag("r")?.unwrap_or(true));
    let array = |text: &str| {
        let (indices, most) = text.split_once('%').unwrap_or((text, "0"));
        Some((indices.parse().ok()?, most.parse::<u32>().ok()?))
    };
    if let Some((array, most)) = options.read("J", array)? {
        (spec.array, spec.max_running, compat.is_array) = (array, Some(most).filter(|most| *most > 0), true);
    }
    let names_hosts = resources.iter().any(|(name, value)| {
        name == "host"
            || value.contains("host=")
            || value.contains("vnode=")
            || name == "nodes" && value.split('+').any(|part| !part.starts_with(char::is_numeric))
    });
    let partition_info = if options.last_of(&["l", "q", "A", "P"]).is_some() {
        partition_info(client, names_hosts).await?
    } else {
        PartitionInfo::default()
    };
    let largest = submit::settle_queue(&partition_info, &mut spec, &mut compat)?;
    resources::apply(&resources, &partition_info, largest, &mut spec, &mut compat)?;
    compat.notes.extend(resources.into_iter().map(|(name, value)| (format!("Resource_List.{name}"), value)));
    let (mut after, mut blocks) = (Vec::new(), false);
    for (name, value) in pairs(options, "W") {
        let illegal = || Failure::Usage(format!("illegal -W value: {name}={value}"));
        match name.as_str() {
            "depend" => {
                after.extend(dependencies(&value)?);
                compat.notes.entry(name).and_modify(|all| *all += &format!(",{value}")).or_insert(value);
            }
            "block" => blocks = value.eq_ignore_ascii_case("true"),
            "umask" => spec.umask = u32::from_str_radix(&value, 8).map_err(|_| illegal())? & 0o777,
            "max_run_subjobs" => {
                spec.max_running = Some(value.parse().ok().filter(|most| *most > 0).ok_or_else(illegal)?)
            }
            _ => return Err(Failure::Usage(format!("-W {name} is not supported by dunlin"))),
        }
    }
    let named = Vec::from_iter(options.all("v"));
    let mut variables =
        submit::variables(options.has("V"), named.iter().flat_map(|list| split_quoted(list.as_bytes())));
    variables
        .retain(|(name, _)| !name.to_str().is_some_and(|name| name.starts_with("PBS_O_") || name == "PBS_WALLTIME"));
    variables.extend(submit::origin_variables("PBS_O_", &compat));
    let environment = submit::environment(variables);
    spec.compat = Some(compat);
    Ok((Submission { environment, after, hold: options.has("h"), ..spec.into() }, blocks))
}

fn dependencies(list: &str) -> Result<Vec<(After, Target)>, Failure> {
    let mut all = Vec::new();
    for (kind, ids) in list.split(',').map(|item| item.split_once(':').unwrap_or((item, ""))) {
        let known = DEPENDENCIES.iter().find(|(name, _)| *name == kind.trim_end_matches("array"));
        let &(_, kind) = known.ok_or_else(|| Failure::Usage(format!("-W depend={kind} is not supported by dunlin")))?;
        for id in ids.split(':') {
            let whole = parse_id(id).filter(|target| target.tasks.is_none());
            all.push((
                kind,
                whole.ok_or_else(|| Failure::Usage(format!("-W depend takes the ids of whole jobs, not {id:?}")))?,
            ));
        }
    }
    Ok(all)
}

/// They start at the folder that the job was submitted from.
fn take_files(system: System, options: &Options, spec: &mut JobSpec) -> Done {
    let (base, is_array, is_pro) = (context().default_folder()?, spec.is_array(), system == System::PbsPro);
    let id = format!("%A{}.{CLUSTER_NAME}", if is_array { "[%a]" } else { "" });
    let names = [
        ("$PBS_JOBID", &*id),
        ("$PBS_JOBNAME", "%x"),
        ("^array_index^", "%a"),
        ("$PBS_ARRAYID", "%a"),
        ("$PBS_ARRAY_INDEX", "%a"),
    ];
    let file = |letter: &str| {
        let usual = format!(
            "{}.{letter}%A{}",
            submit::literal(&spec.name.replace('/', "_")),
            if is_array && is_pro { ".%a" } else { "" }
        );
        let given = options.text(letter).unwrap_or_default();
        match submit::output_file(&given, Path::new(base.as_os_str()), &names, &usual) {
            Sink::File(path) if is_array && !is_pro => Sink::File(format!("{path}-%a").into()),
            sink => sink,
        }
    };
    let joined = |text: &str| {
        [("oe", ["o", "o"]), ("eo", ["e", "e"]), ("n", ["o", "e"])].into_iter().find(|(own, _)| *own == text)
    };
    [spec.stdout, spec.stderr] = options.read("j", joined)?.map_or(["o", "e"], |(_, letters)| letters).map(file);
    Ok(())
}
