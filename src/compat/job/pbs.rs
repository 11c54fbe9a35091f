//! What TORQUE and PBS Pro tell a job.

use super::{AttemptContext, CLUSTER_NAME, System, Variables};
use crate::model::spec::Input;

impl AttemptContext<'_> {
    pub(super) fn pbs_variables(&self) -> Variables {
        let (spec, is_pro) = (self.spec, self.spec.system() == Some(System::PbsPro));
        let subscript = if spec.is_array() { format!("[{}]", self.index) } else { String::new() };
        let suffix = if spec.is_array() && !is_pro { format!("-{}", self.index) } else { String::new() };
        let (slots, cpus): (Vec<u64>, _) =
            (self.slots().map(|(_, slots)| slots).collect(), self.shares[0].resources.cpus);
        let mut all = vec![
            ("PBS_JOBID", format!("{}{subscript}.{CLUSTER_NAME}", self.job)),
            ("PBS_JOBNAME", format!("{}{suffix}", spec.name)),
            ("PBS_QUEUE", self.queue().into()),
            ("PBS_O_QUEUE", self.queue().into()),
            ("PBS_SERVER", CLUSTER_NAME.into()),
            ("PBS_ENVIRONMENT", if spec.input == Input::Nothing { "PBS_BATCH" } else { "PBS_INTERACTIVE" }.into()),
            ("PBS_NODENUM", "0".into()),
            ("PBS_TASKNUM", "1".into()),
        ];
        if is_pro {
            let threads = spec.note("ompthreads").map_or((cpus / slots[0].max(1)).max(1).to_string(), Into::into);
            all.extend([
                ("NCPUS", threads.clone()),
                ("OMP_NUM_THREADS", threads),
                ("PBS_JOBDIR", spec.cwd.to_string()),
            ]);
        } else {
            all.extend([
                ("PBS_VNODENUM", "0".into()),
                ("PBS_NUM_NODES", slots.len().to_string()),
                ("PBS_NUM_PPN", slots[0].to_string()),
                ("PBS_NP", slots.iter().sum::<u64>().to_string()),
            ]);
            all.extend(spec.time_limit().map(|limit| ("PBS_WALLTIME", limit.as_secs().to_string())));
        }
        if spec.is_array() {
            all.extend(["PBS_ARRAYID", "PBS_ARRAY_INDEX"].map(|name| (name, self.index.to_string())));
            all.push(("PBS_ARRAY_ID", format!("{}[].{CLUSTER_NAME}", self.job)));
        }
        all
    }
}
