//! All that a task needs of its node, and the arithmetic of what a node has left.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::resources::Resources;
use super::{Invalid, invalid, limits, whole_number};

/// One GPU, in the thousandths that GPUs are counted in.
pub const WHOLE_GPU: u32 = 1000;

/// Thousandths: whole GPUs, or a part of one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpus(pub u32);

impl Gpus {
    /// How many devices, and how much of each.
    pub fn split(self) -> (u32, u32) {
        (self.0.div_ceil(WHOLE_GPU), self.0.min(WHOLE_GPU))
    }

    /// What a task holds that has asked for this much and got this many devices. An exclusive one gets further ones, whole.
    pub fn on_devices(self, devices: usize) -> Self {
        match devices as u32 {
            devices @ 1.. if (1..WHOLE_GPU).contains(&self.0) => Self(self.0 + (devices - 1) * WHOLE_GPU),
            devices => Self(devices * WHOLE_GPU),
        }
    }

    pub fn count(self) -> f64 {
        f64::from(self.0) / f64::from(WHOLE_GPU)
    }

    pub fn validate(self) -> Result<Self, Invalid> {
        if self.0 > limits::GPUS_PER_NODE * WHOLE_GPU {
            invalid!("a task may have {} GPUs at most", limits::GPUS_PER_NODE);
        }
        if self.0 > WHOLE_GPU && !self.0.is_multiple_of(WHOLE_GPU) {
            invalid!("ask for whole GPUs, or for a part of one, such as 0.5");
        }
        Ok(self)
    }
}

impl FromStr for Gpus {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (whole, part) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
        let thousandths = whole_number::<u64>(&format!("{whole}{part:0<3}"));
        match thousandths.filter(|_| part.len() <= 3 && whole.len() + part.len() > 0) {
            Some(thousandths) => Self(thousandths.try_into().unwrap_or(u32::MAX)).validate(),
            None => invalid!("write a number of GPUs such as 2 or 0.5, with three decimals at most"),
        }
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GPU{}", self.count(), if self.0 == WHOLE_GPU { "" } else { "s" })
    }
}

/// Counted resources, by name.
pub type Counted = BTreeMap<String, u64>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Need {
    pub resources: Resources,
    pub gpus: Gpus,
    pub counted: Counted,
    pub exclusive: bool,
}

impl Need {
    /// The CPUs and memory that one task takes of this node.
    pub fn on(&self, capacity: &Amount) -> Resources {
        if self.exclusive { capacity.resources } else { self.resources }
    }

    /// What these tasks take, other than their GPUs.
    pub fn times(&self, each: Resources, count: u32) -> Amount {
        let counted = self.counted.iter().map(|(name, each)| (name.clone(), each.saturating_mul(count.into())));
        Amount { resources: each.times(count), gpus: Vec::new(), counted: counted.collect() }
    }

    /// What one task takes of these devices. An exclusive one has more than it has asked for, and takes those whole.
    pub fn of_devices(&self, devices: &[u32]) -> Amount {
        let (count, each) = self.gpus.split();
        let (asked_for, others) = devices.split_at(devices.len().min(count as usize));
        Amount::of_devices(asked_for, each).plus(&Amount::of_devices(others, WHOLE_GPU))
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.resources)?;
        if self.gpus.0 > 0 {
            write!(f, ", {}", self.gpus)?;
        }
        self.counted.iter().try_for_each(|(name, count)| write!(f, ", {count} of {name}"))?;
        f.write_str(if self.exclusive { ", on a node of its own" } else { "" })
    }
}

/// What a node has, or what is taken of it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub resources: Resources,
    /// Thousandths, of each device.
    pub gpus: Vec<u32>,
    pub counted: Counted,
}

impl Amount {
    pub fn of_devices(devices: &[u32], each: u32) -> Self {
        let count = devices.iter().max().map_or(0, |last| last.saturating_add(1).min(limits::GPUS_PER_NODE));
        let gpus = (0..count).map(|device| if devices.contains(&device) { each } else { 0 }).collect();
        Self { gpus, ..Self::default() }
    }

    pub fn devices(&self) -> Vec<u32> {
        (0..).zip(&self.gpus).filter(|(_, part)| **part > 0).map(|(device, _)| device).collect()
    }

    pub fn gpu_total(&self) -> Gpus {
        Gpus(self.gpus.iter().sum())
    }

    pub fn count(&self, name: &str) -> u64 {
        self.counted.get(name).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        self.resources = self.resources.plus(other.resources);
        self.gpus.resize(self.gpus.len().max(other.gpus.len()), 0);
        self.gpus.iter_mut().zip(&other.gpus).for_each(|(own, other)| *own = own.saturating_add(*other));
        for (name, count) in other.counted.iter().filter(|(_, count)| **count > 0) {
            self.counted.insert(name.clone(), self.count(name).saturating_add(*count));
        }
    }

    pub fn remove(&mut self, other: &Self) {
        self.resources = self.resources.minus(other.resources);
        self.gpus.iter_mut().zip(&other.gpus).for_each(|(own, other)| *own = own.saturating_sub(*other));
        while self.gpus.pop_if(|last| *last == 0).is_some() {}
        self.counted.retain(|name, count| {
            *count = count.saturating_sub(other.count(name));
            *count > 0
        });
    }

    pub fn times(&self, count: u32) -> Self {
        let gpus = self.gpus.iter().map(|part| part.saturating_mul(count));
        let counted = self.counted.iter().map(|(name, each)| (name.clone(), each.saturating_mul(count.into())));
        Self { resources: self.resources.times(count), gpus: gpus.collect(), counted: counted.collect() }
    }

    pub fn plus(mut self, other: &Self) -> Self {
        self.add(other);
        self
    }

    pub fn minus(mut self, other: &Self) -> Self {
        self.remove(other);
        self
    }

    /// Whether this capacity holds all that is `used`.
    pub fn covers(&self, used: &Self) -> bool {
        self.resources.covers(used.resources)
            && used.gpus.len() <= self.gpus.len()
            && used.gpus.iter().all(|part| *part <= WHOLE_GPU)
            && used.counted.iter().all(|(name, count)| *count <= self.count(name))
    }

    /// How many more tasks fit into this capacity.
    pub fn room_for(&self, need: &Need, used: &Self) -> u32 {
        let mut room = self.resources.minus(used.resources).count_of(need.resources);
        if need.exclusive {
            room = room.min((used.resources.cpus == 0).into());
        }
        if room > 0 && need.gpus.0 > 0 {
            let (devices, each) = need.gpus.split();
            room = room.min(self.free_gpus(used).map(|free| free / each).sum::<u32>() / devices);
        }
        need.counted.iter().fold(room, |room, (name, each)| {
            (self.count(name).saturating_sub(used.count(name)) / each.max(&1)).min(room.into()) as u32
        })
    }

    pub fn could_fit(&self, need: &Need) -> bool {
        self.room_for(need, &Self::default()) > 0
    }

    /// What these tasks would take. A task with GPUs comes alone, and gets the fullest devices that fit, which keeps the
    /// others whole.
    pub fn claim(&self, need: &Need, used: &Self, tasks: u32) -> Self {
        let (count, each) = need.gpus.split();
        let claim = need.times(need.on(self), tasks);
        if count == 0 {
            return claim;
        }
        let mut fitting: Vec<(u32, u32)> = self.free_gpus(used).zip(0..).filter(|(free, _)| *free >= each).collect();
        fitting.sort_unstable();
        let devices: Vec<u32> = fitting.into_iter().take(count as usize).map(|(_, device)| device).collect();
        claim.plus(&need.of_devices(&devices))
    }

    fn free_gpus(&self, used: &Self) -> impl Iterator<Item = u32> {
        let used = used.gpus.iter().chain(std::iter::repeat(&0));
        self.gpus.iter().zip(used).map(|(all, used)| all.saturating_sub(*used))
    }
}

impl From<Resources> for Amount {
    fn from(resources: Resources) -> Self {
        Self { resources, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_whole_or_a_part_of_one() {
        for (text, thousandths) in [("0", 0), ("2", 2000), ("0.5", 500), (".125", 125), ("1.0", 1000)] {
            assert_eq!(text.parse(), Ok(Gpus(thousandths)));
        }
        for text in ["", ".", "1.5", "0.0001", "-1", "0,5", "1e3", "99999999999", "a100:1"] {
            assert!(text.parse::<Gpus>().is_err(), "{text}");
        }
    }

    #[test]
    fn parts_of_two_devices_do_not_make_a_whole_one() {
        let node = Amount { gpus: vec![WHOLE_GPU; 2], ..Resources { cpus: 8, mem: 0 }.into() };
        let need = |gpus| Need { resources: Resources { cpus: 1, mem: 0 }, gpus: Gpus(gpus), ..Need::default() };
        let mut used = node.claim(&need(600), &Amount::default(), 1);
        assert_eq!(node.claim(&need(400), &used, 1).devices(), [0]);
        used.add(&node.claim(&need(500), &used, 1));
        assert_eq!([1000, 600, 500, 400].map(|gpus| node.room_for(&need(gpus), &used)), [0, 0, 1, 2]);
    }
}
