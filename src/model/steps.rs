//! Where a step's ranks go within a task's allocation.

use serde::{Deserialize, Serialize};

use super::resources::Share;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StepNeed {
    pub ranks: u32,
    /// Each of them gets a rank.
    pub nodes: u32,
    pub most_per_node: Option<u32>,
    /// With none, any number of ranks fit.
    pub cpus_per_rank: u32,
    pub gpus_per_rank: u32,
    /// Without this or the last, it sees all of the task's GPUs and keeps none from other steps.
    pub gpus_per_node: u32,
    /// By their places in the allocation, like the next.
    pub required: Vec<usize>,
    pub excluded: Vec<usize>,
    /// It neither waits for other steps nor makes them wait.
    pub overlaps: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepPart {
    /// Of its node, in the allocation.
    pub place: usize,
    pub ranks: u32,
    pub cpus: u64,
    /// By their places among the task's.
    pub gpus: Vec<u32>,
}

/// What no step holds of one node.
#[derive(Debug, Clone)]
pub struct Room {
    pub cpus: u64,
    pub gpus: Vec<u32>,
}

impl From<&Share> for Room {
    fn from(share: &Share) -> Self {
        Self { cpus: share.resources.cpus, gpus: (0..share.gpus.len() as u32).collect() }
    }
}

impl StepNeed {
    fn most_ranks(&self, room: &Room) -> u64 {
        let gpus = room.gpus.len() as u64;
        let bounds = [
            room.cpus.checked_div(self.cpus_per_rank.into()),
            gpus.checked_div(self.gpus_per_rank.into()),
            (gpus < self.gpus_per_node.into()).then_some(0),
            self.most_per_node.map(u64::from),
        ];
        bounds.into_iter().flatten().fold(self.ranks.into(), u64::min)
    }

    /// As evenly as the nodes allow. None if it does not fit.
    pub fn place(&self, rooms: &[Room]) -> Option<Vec<StepPart>> {
        let (mut is_required, mut most) =
            (vec![false; rooms.len()], Vec::from_iter(rooms.iter().map(|room| self.most_ranks(room))));
        for place in &self.required {
            *is_required.get_mut(*place)? = true;
        }
        for place in &self.excluded {
            *most.get_mut(*place)? = 0;
        }
        let mut places: Vec<usize> = (0..rooms.len()).collect();
        places.sort_by_key(|place| (!is_required[*place], std::cmp::Reverse(most[*place])));
        let places =
            places.get_mut(..self.nodes as usize).filter(|places| places.iter().all(|place| most[*place] > 0))?;
        // The tightest first, so that what it cannot take falls to the others.
        places.sort_by_key(|place| (most[*place], std::cmp::Reverse(*place)));
        let (mut left, mut parts) = (u64::from(self.ranks), Vec::new());
        for (place, nodes_left) in places.iter().copied().zip((1..=u64::from(self.nodes)).rev()) {
            let ranks = most[place].min(left / nodes_left);
            let gpus = (ranks * u64::from(self.gpus_per_rank)).max(self.gpus_per_node.into());
            let (cpus, gpus) = (ranks * u64::from(self.cpus_per_rank), rooms[place].gpus[..gpus as usize].to_vec());
            parts.push(StepPart { place, ranks: ranks as u32, cpus, gpus });
            left -= ranks;
        }
        parts.sort_by_key(|part| part.place);
        (left == 0 && !parts.is_empty() && parts.iter().all(|part| part.ranks > 0)).then_some(parts)
    }
}
