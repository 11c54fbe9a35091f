//! What Grid Engine tells a job.

use std::path::Path;

use super::{AttemptContext, Variables};
use crate::model::spec::Sink;

impl AttemptContext<'_> {
    pub(super) fn gridengine_variables(&self) -> Variables {
        let (spec, array) = (self.spec, &self.spec.array);
        let of_array = |number: u32| if spec.is_array() { number.to_string() } else { "undefined".into() };
        let path = |sink: &Sink| {
            let file = sink.path().map_or("/dev/null".into(), |pattern| self.path(&pattern.0, None).0);
            Path::new(spec.cwd.as_os_str()).join(file.as_os_str()).display().to_string()
        };
        let mut all = vec![
            ("JOB_ID", self.job.to_string()),
            ("JOB_NAME", spec.name.clone()),
            ("REQNAME", spec.name.clone()),
            ("REQUEST", spec.name.clone()),
            ("HOSTNAME", self.shares[0].node.clone()),
            ("NHOSTS", self.shares.len().to_string()),
            ("NQUEUES", self.shares.len().to_string()),
            ("NSLOTS", self.slots().map(|(_, slots)| slots).sum::<u64>().to_string()),
            ("QUEUE", self.queue().into()),
            ("RESTARTED", u8::from(self.attempt > 1).to_string()),
            ("SGE_ACCOUNT", spec.note("A").unwrap_or("sge").into()),
            ("SGE_CELL", "default".into()),
            ("SGE_CWD_PATH", spec.cwd.to_string()),
            ("SGE_STDOUT_PATH", path(&spec.stdout)),
            ("SGE_STDERR_PATH", path(&spec.stderr)),
            ("SGE_TASK_ID", of_array(self.index)),
            ("SGE_TASK_FIRST", of_array(array.index_at(0))),
            ("SGE_TASK_LAST", of_array(array.last())),
            ("SGE_TASK_STEPSIZE", of_array(spec.note("step").and_then(|step| step.parse().ok()).unwrap_or(1))),
        ];
        all.extend(spec.note("pe").map(|name| ("PE", name.into())));
        all
    }

    pub(super) fn pe_hosts(&self) -> String {
        self.slots().map(|(node, slots)| format!("{node} {slots} {}@{node} UNDEFINED\n", self.queue())).collect()
    }
}
