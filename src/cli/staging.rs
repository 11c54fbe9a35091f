//! `--stage-in`, `--stage-out` and `fetch`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::Place;
use super::error::{Done, Failure};
use super::output::{plural, say};
use crate::model::ids::Digest;
use crate::model::spec::{JobSpec, Sink};
use crate::model::staging::{StagedIn, beneath};
use crate::model::sweep::placeholders;
use crate::model::target::Target;
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

#[derive(Args)]
pub struct Fetch {
    /// Jobs or tasks
    #[arg(value_name = "JOB[.TASK]", required = true)]
    targets: Vec<Target>,
    /// The folder to put the results in [default: the present one]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

impl Fetch {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        self.to.as_deref().map(enter).transpose()?;
        match client.fetch(self.targets).await? {
            0 => say!("nothing to do: the server has no results of these tasks that it has not delivered"),
            count => say!("fetched the results of {}", plural(count, "task")),
        }
        Ok(())
    }
}

pub fn enter(folder: &Path) -> Done {
    let entering = std::fs::create_dir_all(folder).and_then(|()| std::env::set_current_dir(folder));
    entering.map_err(|error| Failure::Refused(format!("cannot enter {}: {error}", folder.display())))
}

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
    Ok(StagedIn { source: source.into(), name: name.into(), in_place, digest: Digest::default() })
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

pub fn mention_shared_results(spec: &JobSpec) {
    if let Some(shared) = spec.stage_out.iter().find(|pattern| spec.shares_result(pattern)) {
        say!(
            "note: tasks would overwrite each other's {shared}, so each comes back in a folder JOB.TASK; {{task}} in the path avoids that"
        );
    }
}
