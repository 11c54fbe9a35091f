//! This host's NVIDIA GPUs, as NVML gives them or as they are declared.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::messages::wire::runner::{Gpu, NodeGpus};

/// NVML and `nvidia-smi` number devices in this order. By default CUDA has another.
const PCI_ORDER: &str = "PCI_BUS_ID";

#[derive(Default)]
pub struct Found {
    pub gpus: NodeGpus,
    pub model: String,
    /// The bytes of memory of the smallest GPU.
    pub mem: u64,
    /// It is None unless NVML has found GPUs.
    pub watch: Option<GpuWatch>,
}

/// Tells which of the offered GPUs have fallen off the bus since the agent started.
pub struct GpuWatch {
    nvml: Nvml,
    /// NVML's index of each offered GPU, unless it is a MIG instance.
    indices: Vec<Option<u32>>,
}

#[derive(Clone)]
struct Device {
    nvml_index: u32,
    /// The device's index as CUDA counts, in PCI order.
    index: usize,
    uuid: String,
    minor: u32,
    model: String,
    mem: u64,
}

fn describe(nvml: &Nvml, nvml_index: u32, index: usize) -> Result<Device, NvmlError> {
    let device = nvml.device_by_index(nvml_index)?;
    let mem = match device.memory_info() {
        Err(NvmlError::GpuLost) => return Err(NvmlError::GpuLost),
        info => info.map_or(0, |memory| memory.total),
    };
    let minor = device.minor_number().unwrap_or(nvml_index);
    Ok(Device { nvml_index, index, uuid: device.uuid()?, minor, model: device.name()?, mem })
}

/// Lists the GPUs in PCI order. One that does not work is None, so that the others keep their indices.
fn devices(nvml: &Nvml) -> Result<Vec<Option<Device>>, NvmlError> {
    let mut devices = Vec::new();
    for nvml_index in 0..nvml.device_count()? {
        match describe(nvml, nvml_index, devices.len()) {
            Ok(device) => devices.push(Some(device)),
            // CUDA does not count a device that it may not open.
            Err(NvmlError::NoPermission) => {}
            Err(error) => {
                tracing::warn!(%error, index = nvml_index, "a GPU is left out");
                devices.push(None);
            }
        }
    }
    Ok(devices)
}

/// The agent's own `CUDA_VISIBLE_DEVICES`, if it is set. As for CUDA, the list ends at an entry that is not valid, such as -1.
fn visible() -> Option<Vec<String>> {
    let is_valid = |name: &&str| name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-");
    let list = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
    let mut names: Vec<String> = Vec::new();
    for name in list.split(',').map(str::trim).take_while(is_valid) {
        if !names.iter().any(|known| known == name) {
            names.push(name.into());
        }
    }
    Some(names)
}

/// The minor numbers of `/dev/nvidia0` and on.
fn device_files() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse().ok())
}

/// Finds the working GPUs within the agent's own `CUDA_VISIBLE_DEVICES`. A `declared` count takes only the first so
/// many.
pub fn find(declared: Option<u32>) -> Found {
    let detected = Nvml::init().and_then(|nvml| Ok((devices(&nvml)?, nvml)));
    if let Err(error) = &detected
        && !matches!(error, NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded)
    {
        tracing::warn!(%error, "cannot detect GPUs; declare them with --gpus");
    }
    let mut found = match detected {
        Ok((devices, nvml)) if !devices.is_empty() => choose(devices, nvml, declared),
        _ => undetected(declared.unwrap_or(0)),
    };
    let NodeGpus { offered, others, .. } = &mut found.gpus;
    if let Some(declared) = declared.filter(|declared| *declared as usize > offered.len()) {
        let usable = offered.len();
        tracing::warn!(declared, usable, "fewer GPUs than declared work and are in the agent's CUDA_VISIBLE_DEVICES");
    }
    others.extend(device_files());
    others.sort_unstable();
    others.dedup();
    others.retain(|minor| offered.iter().all(|gpu| gpu.minor != Some(*minor)));
    found
}

fn choose(devices: Vec<Option<Device>>, nvml: Nvml, declared: Option<u32>) -> Found {
    let working = || devices.iter().flatten();
    let names = visible().unwrap_or_else(|| working().map(|device| device.index.to_string()).collect());
    let resolve = |name: String| {
        if name.starts_with("MIG-") {
            return Some((Gpu { name, minor: None }, None));
        }
        let is_named = |device: &&Device| name == device.index.to_string() || device.uuid.starts_with(&name);
        let device = working().find(is_named)?;
        Some((Gpu { name: device.index.to_string(), minor: Some(device.minor) }, Some(device)))
    };
    let mut chosen: Vec<(Gpu, Option<&Device>)> = names.into_iter().filter_map(resolve).collect();
    // A confined task sees its GPUs in PCI order, and so must any other.
    chosen.sort_by_key(|(_, device)| device.map(|device| device.index));
    chosen.dedup_by(|a, b| a.0 == b.0);
    chosen.truncate(declared.map_or(usize::MAX, |count| count as usize));
    let whole = || chosen.iter().filter_map(|(_, device)| *device);
    // The minor number of one that has fallen off the bus is not known, but it is below their count.
    let others = working().map(|device| device.minor).chain(0..devices.len() as u32).collect();
    Found {
        model: whole()
            .chain(working())
            .next()
            .filter(|_| !chosen.is_empty())
            .map(|device| device.model.clone())
            .unwrap_or_default(),
        mem: whole().map(|device| device.mem).min().unwrap_or(0),
        watch: Some(GpuWatch {
            nvml,
            indices: chosen.iter().map(|(_, device)| Some(device.as_ref()?.nvml_index)).collect(),
        }),
        gpus: NodeGpus { offered: chosen.into_iter().map(|(gpu, _)| gpu).collect(), others, order: PCI_ORDER.into() },
    }
}

/// Describes GPUs that were declared but not detected. Without NVML, nothing says which device file belongs to which.
fn undetected(count: u32) -> Found {
    let offered = match visible() {
        Some(names) => names.into_iter().take(count as usize).map(|name| Gpu { name, minor: None }).collect(),
        None => (0..count).map(|index| Gpu { name: index.to_string(), minor: Some(index) }).collect(),
    };
    let order = std::env::var("CUDA_DEVICE_ORDER").unwrap_or(PCI_ORDER.into());
    Found { gpus: NodeGpus { offered, others: Vec::new(), order }, ..Found::default() }
}

impl NodeGpus {
    /// Whether there are GPUs to keep tasks from, and each offered one has a device file of its own.
    pub fn can_be_confined(&self) -> bool {
        self.offered.len() + self.others.len() > 0 && self.offered.iter().all(|gpu| gpu.minor.is_some())
    }
}

impl GpuWatch {
    /// The GPUs that have fallen off the bus, by their places among the offered ones. The driver may block.
    pub fn lost(&self) -> Vec<u32> {
        let is_lost = |index: u32| matches!(describe(&self.nvml, index, 0), Err(NvmlError::GpuLost));
        (0..).zip(&self.indices).filter(|(_, index)| index.is_some_and(is_lost)).map(|(place, _)| place).collect()
    }
}
