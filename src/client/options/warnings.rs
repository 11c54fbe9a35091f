//! What is allowed, but seldom meant.

use super::SubmitContext;
use crate::model::spec::{JobSpec, Program, Sink};
use crate::model::sweep::placeholders;
use crate::model::text::OsText;

/// Those that a script is unlikely to have too.
const OWN_OPTIONS: [&str; 10] = [
    "--mem",
    "--cpus",
    "--gpus",
    "--time",
    "--array",
    "--each-line",
    "--each-row",
    "--after",
    "--partition",
    "--max-running",
];

pub fn mention(spec: &JobSpec, context: &SubmitContext) {
    let mut words = spec.args.iter().map(ToString::to_string);
    if let Program::Script { file_name, .. } = &spec.program
        && let Some(option) = words.find(|word| OWN_OPTIONS.contains(&word.split('=').next().unwrap_or_default()))
    {
        context.note(format!("warning: {option} goes to {file_name}; dunlin's own options come before the script"));
    }
    let is_python = |word: &OsText| ["f\"", "f'"].iter().any(|start| word.to_string().contains(start));
    let has_task = |word: &OsText| placeholders(&word.0).contains(&"task".into()) && !is_python(word);
    // With several tasks it is refused.
    if spec.is_lone_task() && spec.sweep.is_none() && spec.command_line().any(has_task) {
        context.note(
            "warning: {task} expands only in paths; a command has $DUNLIN_TASK_ID, as in sh -c './sim $DUNLIN_TASK_ID'"
                .into(),
        );
    }
    let paths = [&spec.stdout, &spec.stderr].into_iter().filter_map(Sink::path).map(ToString::to_string);
    if let Some(path) = paths.into_iter().find(|path| ["%j", "%a", "%A"].iter().any(|pattern| path.contains(pattern))) {
        context.note(format!("warning: the % in {path} stays as it is; write {{job}} and {{task}}"));
    }
}
