//! What one task of a submit file runs, and with which files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::macros::Macros;
use super::words;
use crate::compat::job::classad::Expr;
use crate::compat::job::task_override::{JOB_MARK, RETRY_MARK, TaskOverride};
use crate::model::staging::{StageOutMode, beneath};
use crate::model::{Invalid, invalid};

const INPUTS: &str = "transfer_input_files transfer_input";
const OUTPUTS: &str = "transfer_output_files";
const REMAPS: &str = "transfer_output_remaps";
const STREAMS: [(&str, &str); 3] =
    [("input stdin", "_condor_stdin"), ("output stdout", "_condor_stdout"), ("error stderr", "_condor_stderr")];

fn within(folder: &str, path: &str) -> String {
    PathBuf::from_iter(Path::new(folder).join(path).components()).display().to_string()
}

fn list(text: Option<String>) -> Vec<String> {
    let items = text.iter().flat_map(|text| text.trim_matches('"').split([',', '\n']));
    items.map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
}

fn file_name(path: &str) -> String {
    Path::new(path).file_name().unwrap_or_default().to_string_lossy().into()
}

/// An expression of the user's, with the ids that are not known yet as zeros.
pub fn expression(text: &str) -> Result<Expr, Invalid> {
    text.replace(JOB_MARK, "0").replace(RETRY_MARK, "0").parse()
}

/// Whether it runs in a scratch folder. Where that is left open, it does if it names files to transfer.
pub fn transfers(macros: &Macros) -> Result<bool, Invalid> {
    let names_files = [INPUTS, OUTPUTS, REMAPS].map(|names| macros.get(names)).into_iter().any(|text| text != Ok(None));
    let choice = |text: &str| match &*text.to_ascii_uppercase() {
        "YES" | "TRUE" => Ok(true),
        "IF_NEEDED" => Ok(names_files),
        "NO" | "FALSE" if names_files => invalid!("files to transfer are named, but it is NO"),
        "NO" | "FALSE" => Ok(false),
        _ => invalid!("write YES, NO or IF_NEEDED"),
    };
    Ok(macros.read("should_transfer_files", choice)?.unwrap_or(names_files))
}

/// `here` is the folder that it is submitted from.
pub fn task_override(macros: &Macros, here: &str, transfers: bool) -> Result<TaskOverride, Invalid> {
    let code = macros.get("shell")?;
    let Some(program) = code.as_ref().map(|_| "/bin/sh".into()).or(macros.get("executable")?) else {
        invalid!("there is no executable")
    };
    let folder = within(here, &macros.get("initial_dir iwd")?.unwrap_or_default());
    let (path, mut task_override) =
        (|names| Ok::<_, Invalid>(macros.get(names)?.map(|path| within(&folder, &path))), TaskOverride::default());
    for (stream, (names, _)) in task_override.streams.iter_mut().zip(STREAMS) {
        *stream = path(names)?.filter(|path| path != "/dev/null").unwrap_or_default();
    }
    task_override.logs =
        [path("log user_log")?, path("dagman_log")?].into_iter().flatten().filter(|path| path != "/dev/null").collect();
    task_override.logs.dedup();
    task_override.args = macros.read("arguments args", words::arguments)?.unwrap_or_default();
    code.iter().for_each(|code| task_override.args = vec!["-c".into(), code.clone()]);
    task_override.only_on_success =
        macros.get("when_to_transfer_output")?.is_some_and(|when| when.eq_ignore_ascii_case("on_success"));
    task_override.env = macros.read("environment env", words::environment)?.unwrap_or_default();
    for (key, written) in macros.names_from("my.") {
        let name = written.strip_prefix('+').unwrap_or_else(|| &written["my.".len()..]);
        task_override.attributes.extend(macros.read(key, |text| expression(text).map(|_| (name.into(), text.into())))?);
    }
    (task_override.program, task_override.folder) = (within(here, &program), folder.clone());
    let brings_program = macros.flag("transfer_executable")?.unwrap_or(true) && code.is_none();
    if transfers {
        add_inputs(macros, &mut task_override, brings_program)?;
        add_outputs(macros, &mut task_override)?;
    }
    Ok(task_override)
}

fn add_inputs(macros: &Macros, task_override: &mut TaskOverride, brings_program: bool) -> Result<(), Invalid> {
    let keeps_paths = macros.flag("preserve_relative_paths")?.unwrap_or(false);
    for item in list(macros.get(INPUTS)?) {
        if item.contains("://") {
            return Err(macros.blame(INPUTS, "a URL is not supported by dunlin"));
        }
        let kept = beneath(item.as_ref()).filter(|_| keeps_paths).map(|path| path.display().to_string());
        // With a slash at its end, a folder's contents come.
        let name = kept.unwrap_or_else(|| if item.ends_with('/') { String::new() } else { file_name(&item) });
        task_override.inputs.push((within(&task_override.folder, &item), name));
    }
    task_override
        .inputs
        .extend(brings_program.then(|| (task_override.program.clone(), file_name(&task_override.program))));
    let stdin = Some(&task_override.streams[0])
        .filter(|path| !path.is_empty() && task_override.inputs.iter().all(|(source, _)| source != *path));
    task_override.inputs.extend(
        stdin.filter(|_| macros.flag("transfer_in") != Ok(Some(false))).map(|path| (path.clone(), STREAMS[0].1.into())),
    );
    let (mut seen, mut names) = (HashSet::new(), HashSet::new());
    task_override.inputs.retain(|input| seen.insert(input.clone()));
    match task_override.inputs.iter().find(|(_, name)| !name.is_empty() && !names.insert(name)) {
        Some((_, name)) => Err(macros.blame(INPUTS, format!("two files would both be {name}"))),
        None => Ok(()),
    }
}

fn add_outputs(macros: &Macros, task_override: &mut TaskOverride) -> Result<(), Invalid> {
    let remap = |item: &str| match item.split_once('=') {
        Some((_, target)) if target.contains("://") => invalid!("a URL is not supported by dunlin"),
        Some((name, folder)) if folder.trim().ends_with('/') => {
            Ok((name.trim().to_owned(), within(&within(&task_override.folder, folder.trim()), &file_name(name.trim()))))
        }
        Some((name, target)) => Ok((name.trim().to_owned(), within(&task_override.folder, target.trim()))),
        None => invalid!("write \"name = path; name = path\""),
    };
    let remaps = |text: &str| {
        text.trim_matches('"')
            .split(';')
            .filter(|item| !item.trim().is_empty())
            .map(remap)
            .collect::<Result<Vec<_>, _>>()
    };
    let (remaps, named) = (macros.read(REMAPS, remaps)?.unwrap_or_default(), macros.get(OUTPUTS)?);
    let keeps_paths = macros.flag("preserve_relative_paths")?.unwrap_or(false);
    if named.is_none() {
        task_override.outputs.push((String::new(), task_override.folder.clone(), StageOutMode::LooseFiles));
    }
    for item in list(named) {
        let own = if keeps_paths {
            item.clone()
        } else if item.ends_with('/') {
            String::new()
        } else {
            file_name(&item)
        };
        let target = remaps
            .iter()
            .find(|(name, _)| *name == own || *name == item)
            .map_or_else(|| within(&task_override.folder, &own), |(_, target)| target.clone());
        task_override.outputs.push((item, target, StageOutMode::Required));
    }
    let others = Vec::from_iter(
        remaps.into_iter().filter(|(_, target)| task_override.outputs.iter().all(|(_, own, _)| own != target)),
    );
    task_override.outputs.extend(others.into_iter().map(|(name, target)| (name, target, StageOutMode::IfThere)));
    if let Some((name, ..)) = task_override.outputs.iter().find(|(name, ..)| beneath(name.as_ref()).is_none()) {
        return Err(macros.blame(OUTPUTS, format!("{name} is outside the scratch folder")));
    }
    for (at, switch) in [(1, "transfer_out"), (2, "transfer_err")] {
        let path = &task_override.streams[at];
        if !path.is_empty()
            && macros.flag(switch)? != Some(false)
            && task_override.outputs.iter().all(|(_, target, _)| target != path)
        {
            // First, so that they arrive even if another does not.
            task_override.outputs.insert(0, (STREAMS[at].1.into(), path.clone(), StageOutMode::IfThere));
        }
    }
    // Results are delivered to plain paths.
    for (_, target, _) in &mut task_override.outputs {
        let plain = without_parents(target);
        task_override
            .streams
            .iter_mut()
            .filter(|stream| *stream == target)
            .for_each(|stream| stream.clone_from(&plain));
        *target = plain;
    }
    Ok(())
}

/// `a/link/..` is where the link's target lies.
fn without_parents(path: &str) -> String {
    let mut plain = PathBuf::new();
    for part in Path::new(path).components() {
        if part == std::path::Component::ParentDir {
            plain = plain.canonicalize().unwrap_or(plain);
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    plain.display().to_string()
}
