//! `qstat -j`.

use std::io::Write;

use super::{jobs_named, slots};
use crate::cli::error::Done;
use crate::cli::output::{printable, stdout};
use crate::client::{Client, pick};
use crate::compat::bare_error;
use crate::compat::getopt::Options;
use crate::compat::rows::Row;
use crate::compat::text::{CALENDAR, element, local};
use crate::messages::wire::client::Request;

/// Each with its label, and its name in XML if it has one.
fn fields(row: &Row, in_xml: bool) -> Vec<(&'static str, &'static str, String)> {
    let (job, spec, [uid, gid, group]) = (row.job(), row.spec(), row.owner());
    let note = |name| spec.note(name).filter(|text| !text.is_empty()).map(String::from);
    let submitted =
        if in_xml { job.submitted_at.to_jiff().as_second().to_string() } else { local(job.submitted_at, CALENDAR) };
    let parents = Vec::from_iter(spec.after.iter().map(|parent| parent.job.to_string())).join(",");
    let range = format!("{}-{}:{}", spec.array.index_at(0), spec.array.last(), spec.array.step());
    let all = [
        ("job_number:", "JB_job_number", Some(job.id.to_string())),
        ("submission_time:", "JB_submission_time", Some(submitted)),
        ("owner:", "JB_owner", Some(job.user.clone())),
        ("uid:", "JB_uid", Some(uid)),
        ("group:", "JB_group", Some(group)),
        ("gid:", "JB_gid", Some(gid)),
        ("sge_o_workdir:", "", note("submit-dir")),
        ("sge_o_host:", "", note("submit-host")),
        ("account:", "JB_account", note("A").or(Some("sge".into()))),
        ("cwd:", "JB_cwd", Some(spec.cwd.to_string())),
        ("hard resource_list:", "", note("l")),
        ("notify:", "", Some(spec.note("notify").is_some().to_string().to_uppercase())),
        ("job_name:", "JB_job_name", Some(job.name.clone())),
        ("stdout_path_list:", "", Some(row.file(&spec.stdout)).filter(|_| !spec.is_array())),
        ("priority:", "JB_priority", (spec.priority != 0).then(|| spec.priority.to_string())),
        ("hard_queue_list:", "", spec.partition.clone()),
        ("script_file:", "JB_script_file", row.command()),
        ("parallel environment:", "", note("pe").map(|name| format!("{name} range: {}", slots(row)))),
        ("jid_predecessor_list:", "", Some(parents)),
        ("project:", "JB_project", row.account().map(Into::into)),
        ("job-array tasks:", "", spec.is_array().then_some(range)),
        ("maximum concurrency:", "JB_ja_task_concurrency", spec.max_running.map(|most| most.to_string())),
    ];
    all.into_iter().filter_map(|(label, tag, text)| Some((label, tag, text.filter(|text| !text.is_empty())?))).collect()
}

pub async fn show(client: &mut Client, options: &Options) -> Done {
    let words = Some(options.list("j")).filter(|words| !words.is_empty()).unwrap_or(vec!["*".into()]);
    let (rows, mut out) = (jobs_named(client, &words, Vec::new()).await?.concat(), stdout());
    match (options.has("xml"), rows.is_empty()) {
        (false, true) => return Err(bare_error(1, &format!("Following jobs do not exist: \n{}", words.join(", ")))),
        (true, true) => {
            let names = words.iter().map(|word| format!("    {}\n", element("ST_name", word)));
            writeln!(out, "<?xml version='1.0'?>\n<unknown_jobs >\n{}</unknown_jobs>", String::from_iter(names))?;
        }
        (true, false) => {
            writeln!(out, "<?xml version='1.0'?>\n<detailed_job_info>\n  <djob_info>")?;
            for row in &rows {
                let named = fields(row, true).into_iter().filter(|(_, tag, _)| !tag.is_empty());
                writeln!(
                    out,
                    "    <element>\n{}    </element>",
                    String::from_iter(named.map(|(_, tag, text)| format!("      {}\n", element(tag, &text))))
                )?;
            }
            writeln!(out, "  </djob_info>\n</detailed_job_info>")?;
        }
        (false, false) => {
            for row in &rows {
                let why = if row.job().reason.is_some() {
                    client.ask(&Request::Why(row.job().id.into()), pick!(Why)).await.ok()
                } else {
                    None
                };
                let info = why.and_then(|why| why.waiting).map(|waiting| ("scheduling info:", "", waiting.summary));
                writeln!(out, "{}", "=".repeat(62))?;
                for (label, _, text) in fields(row, false).into_iter().chain(info) {
                    writeln!(
                        out,
                        "{label:0$}{1}",
                        if label.starts_with("parallel") { 23 } else { 28 },
                        printable(&text)
                    )?;
                }
            }
        }
    }
    Ok(out.flush()?)
}
