//! What one task of a submit file runs, and with which files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::macros::Macros;
use super::words;
use crate::model::classad::Expr;
use crate::model::staging::{Haul, beneath};
use crate::model::variant::{JOB_MARK, RETRY_MARK, Variant};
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
pub fn variant(macros: &Macros, here: &str, transfers: bool) -> Result<Variant, Invalid> {
    let code = macros.get("shell")?;
    let Some(program) = code.as_ref().map(|_| "/bin/sh".into()).or(macros.get("executable")?) else {
        invalid!("there is no executable")
    };
    let folder = within(here, &macros.get("initial_dir iwd")?.unwrap_or_default());
    let (path, mut variant) =
        (|names| Ok::<_, Invalid>(macros.get(names)?.map(|path| within(&folder, &path))), Variant::default());
    for (stream, (names, _)) in variant.streams.iter_mut().zip(STREAMS) {
        *stream = path(names)?.filter(|path| path != "/dev/null").unwrap_or_default();
    }
    variant.logs =
        [path("log user_log")?, path("dagman_log")?].into_iter().flatten().filter(|path| path != "/dev/null").collect();
    variant.logs.dedup();
    variant.args = macros.read("arguments args", words::arguments)?.unwrap_or_default();
    code.iter().for_each(|code| variant.args = vec!["-c".into(), code.clone()]);
    variant.only_on_success =
        macros.get("when_to_transfer_output")?.is_some_and(|when| when.eq_ignore_ascii_case("on_success"));
    variant.env = macros.read("environment env", words::environment)?.unwrap_or_default();
    for (key, written) in macros.names_from("my.") {
        let name = written.strip_prefix('+').unwrap_or_else(|| &written["my.".len()..]);
        variant.attributes.extend(macros.read(key, |text| expression(text).map(|_| (name.into(), text.into())))?);
    }
    (variant.program, variant.folder) = (within(here, &program), folder.clone());
    let brings_program = macros.flag("transfer_executable")?.unwrap_or(true) && code.is_none();
    if transfers {
        add_inputs(macros, &mut variant, brings_program)?;
        add_outputs(macros, &mut variant)?;
    }
    Ok(variant)
}

fn add_inputs(macros: &Macros, variant: &mut Variant, brings_program: bool) -> Result<(), Invalid> {
    let keeps_paths = macros.flag("preserve_relative_paths")?.unwrap_or(false);
    for item in list(macros.get(INPUTS)?) {
        if item.contains("://") {
            return Err(macros.blame(INPUTS, "a URL is not supported by dunlin"));
        }
        let kept = beneath(item.as_ref()).filter(|_| keeps_paths).map(|path| path.display().to_string());
        // With a slash at its end, a folder's contents come.
        let name = kept.unwrap_or_else(|| if item.ends_with('/') { String::new() } else { file_name(&item) });
        variant.inputs.push((within(&variant.folder, &item), name));
    }
    variant.inputs.extend(brings_program.then(|| (variant.program.clone(), file_name(&variant.program))));
    let stdin = Some(&variant.streams[0])
        .filter(|path| !path.is_empty() && variant.inputs.iter().all(|(source, _)| source != *path));
    variant.inputs.extend(
        stdin.filter(|_| macros.flag("transfer_in") != Ok(Some(false))).map(|path| (path.clone(), STREAMS[0].1.into())),
    );
    let (mut seen, mut names) = (HashSet::new(), HashSet::new());
    variant.inputs.retain(|input| seen.insert(input.clone()));
    match variant.inputs.iter().find(|(_, name)| !name.is_empty() && !names.insert(name)) {
        Some((_, name)) => Err(macros.blame(INPUTS, format!("two files would both be {name}"))),
        None => Ok(()),
    }
}

fn add_outputs(macros: &Macros, variant: &mut Variant) -> Result<(), Invalid> {
    let remap = |item: &str| match item.split_once('=') {
        Some((_, target)) if target.contains("://") => invalid!("a URL is not supported by dunlin"),
        Some((name, folder)) if folder.trim().ends_with('/') => {
            Ok((name.trim().to_owned(), within(&within(&variant.folder, folder.trim()), &file_name(name.trim()))))
        }
        Some((name, target)) => Ok((name.trim().to_owned(), within(&variant.folder, target.trim()))),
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
        variant.outputs.push((String::new(), variant.folder.clone(), Haul::LooseFiles));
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
            .map_or_else(|| within(&variant.folder, &own), |(_, target)| target.clone());
        variant.outputs.push((item, target, Haul::Required));
    }
    let others = Vec::from_iter(
        remaps.into_iter().filter(|(_, target)| variant.outputs.iter().all(|(_, own, _)| own != target)),
    );
    variant.outputs.extend(others.into_iter().map(|(name, target)| (name, target, Haul::IfThere)));
    if let Some((name, ..)) = variant.outputs.iter().find(|(name, ..)| beneath(name.as_ref()).is_none()) {
        return Err(macros.blame(OUTPUTS, format!("{name} is outside the scratch folder")));
    }
    for (at, switch) in [(1, "transfer_out"), (2, "transfer_err")] {
        let path = &variant.streams[at];
        if !path.is_empty()
            && macros.flag(switch)? != Some(false)
            && variant.outputs.iter().all(|(_, target, _)| target != path)
        {
            // First, so that they arrive even if another does not.
            variant.outputs.insert(0, (STREAMS[at].1.into(), path.clone(), Haul::IfThere));
        }
    }
    // Results are delivered to plain paths.
    for (_, target, _) in &mut variant.outputs {
        let plain = without_parents(target);
        variant.streams.iter_mut().filter(|stream| *stream == target).for_each(|stream| stream.clone_from(&plain));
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
