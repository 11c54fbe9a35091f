//! Handing out CPUs so that a task stays within one NUMA node where it fits.

use std::collections::{BTreeMap, VecDeque};

#[derive(Debug, Default)]
pub struct CpuPool {
    /// The free CPUs of each NUMA node.
    free: BTreeMap<usize, VecDeque<usize>>,
    homes: BTreeMap<usize, usize>,
}

/// The NUMA node of a CPU. sysfs has a link named after that node in the CPU's folder, unless the kernel knows no NUMA.
fn numa_node_of(cpu: usize) -> usize {
    let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()).next().unwrap_or(0)
}

impl CpuPool {
    /// The pool is empty if the node offers more CPUs than the host has. Nodes that share a host begin at random CPUs,
    /// so that they collide less.
    pub fn of_host(offered: u64) -> Self {
        let mut cpus: Vec<usize> = super::hardware::allowed_cpus().collect();
        if offered > cpus.len() as u64 || cpus.is_empty() {
            return Self::default();
        }
        let first = rand::random_range(0..cpus.len());
        cpus.rotate_left(first);
        Self::new(cpus.into_iter().map(|cpu| (cpu, numa_node_of(cpu))))
    }

    fn new(cpus: impl Iterator<Item = (usize, usize)>) -> Self {
        let mut pool = Self::default();
        for (cpu, home) in cpus {
            pool.free.entry(home).or_default().push_back(cpu);
            pool.homes.insert(cpu, home);
        }
        pool
    }

    pub fn numa_nodes(&self) -> usize {
        self.free.len()
    }

    /// Takes CPUs from the fullest NUMA node that has enough, which keeps the others whole, or else from as few as
    /// possible. It gives none if too few are free, which happens only for a moment, while a task is being killed.
    pub fn take(&mut self, count: usize) -> Vec<usize> {
        let mut taken = Vec::new();
        if self.free.values().map(VecDeque::len).sum::<usize>() < count {
            return taken;
        }
        while let missing @ 1.. = count - taken.len() {
            let best = self.free.values_mut().min_by_key(|free| (missing.saturating_sub(free.len()), free.len()));
            let Some(free) = best else { break };
            taken.extend(free.drain(..missing.min(free.len())));
        }
        taken
    }

    /// Puts CPUs back at the front, so that the same runner's next task gets the same ones.
    pub fn give_back(&mut self, cpus: Vec<usize>) {
        cpus.into_iter().rev().for_each(|cpu| self.free.entry(self.homes[&cpu]).or_default().push_front(cpu));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_spans_numa_nodes_only_when_none_has_room() {
        // Even CPUs are on one node and odd ones on the other, as on many two-socket machines.
        let mut pool = CpuPool::new((0..8).map(|cpu| (cpu, cpu % 2)));
        let [one, two] = [1, 2].map(|count| pool.take(count));
        assert_eq!((&one[..], &two[..], &pool.take(4)[..]), (&[0][..], &[2, 4][..], &[1, 3, 5, 7][..]));
        assert!(pool.take(2).is_empty());
        pool.give_back(two);
        pool.give_back(vec![1, 3]);
        assert_eq!(pool.take(4), [2, 4, 6, 1]);
    }
}
