//! `--stage-in` and `--stage-out`.

use std::path::Path;
use std::time::UNIX_EPOCH;

use super::SubmitContext;
use crate::model::ids::Digest;
use crate::model::spec::{JobSpec, Sink};
use crate::model::staging::{StagedIn, beneath};
use crate::model::sweep::placeholders;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

/// A relative path is the same in the scratch folder, so that the command needs no change. Of any other only the name stays.
pub fn staged_in(path: &Path, cwd: &OsText) -> Result<StagedIn, Invalid> {
    let source = match path.canonicalize() {
        Ok(source) => source,
        Err(_) if !placeholders(path.as_os_str().as_encoded_bytes()).is_empty() => {
            invalid!("--stage-in {}: all tasks get the same files; stage the folder that they are in", path.display())
        }
        Err(error) => invalid!("--stage-in {}: {error}", path.display()),
    };
    let name = beneath(path).or_else(|| path.file_name().or(source.file_name()).map(Into::into)).unwrap_or_default();
    let in_place = Path::new(cwd.as_os_str()).join(&name).canonicalize().is_ok_and(|back| back == source);
    let modified = source.metadata().ok().filter(|found| found.is_file()).and_then(|found| found.modified().ok());
    let modified = modified.map(|time| time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64));
    Ok(StagedIn { source: source.into(), name: name.into(), in_place, digest: Digest::default(), modified })
}

/// An output file in the scratch folder would go with it, so it is a result too.
pub fn keep_output_files(spec: &mut JobSpec) {
    let files =
        [&spec.stdout, &spec.stderr].into_iter().filter_map(Sink::path).filter(|path| !path.0.starts_with(b"/"));
    for file in files.filter(|_| spec.is_staged()).cloned().collect::<Vec<OsText>>() {
        if !spec.stage_out.contains(&file) {
            spec.stage_out.push(file);
        }
    }
}

pub fn mention_shared_results(spec: &JobSpec, context: &SubmitContext) {
    if let Some(shared) = spec.stage_out.iter().find(|pattern| spec.shares_result(pattern)) {
        context.note(format!(
            "note: tasks would overwrite each other's {shared}, so each comes back in a folder JOB.TASK; {{task}} in the path avoids that"
        ));
    }
}
