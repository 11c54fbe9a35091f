//! This host's NVIDIA GPUs, as NVML gives them or as they are declared.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::messages::runner::{Gpu, NodeGpus};

#[derive(Debug, Default)]
pub struct Found {
    pub gpus: NodeGpus,
    pub model: String,
    /// Of the smallest.
    pub mem: u64,
}

struct Device {
    gpu: Gpu,
    model: String,
    mem: u64,
}

fn devices() -> Result<Vec<Device>, NvmlError> {
    let nvml = Nvml::init()?;
    let describe = |index| {
        let device = nvml.device_by_index(index)?;
        // By UUID, because CUDA numbers devices in an order of its own, and counts only those that it may open.
        let gpu = Gpu { name: device.uuid()?, minor: device.minor_number().unwrap_or(index) };
        Ok(Device { gpu, model: device.name()?, mem: device.memory_info().map_or(0, |memory| memory.total) })
    };
    let usable =
        |found: Result<Device, NvmlError>| found.inspect_err(|error| tracing::warn!(%error, "a GPU is left out")).ok();
    Ok((0..nvml.device_count()?).map(describe).filter_map(usable).collect())
}

/// Those in the Agent's own `CUDA_VISIBLE_DEVICES`, if that is set. A `declared` count takes the first of them; if there
/// are too few, the devices are simply numbered.
pub fn find(declared: Option<u32>) -> Found {
    let mut devices = devices().unwrap_or_else(|error| {
        if !matches!(error, NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded) {
            tracing::warn!(%error, "cannot detect GPUs; declare them with --gpus");
        }
        Vec::new()
    });
    let mut others: Vec<u32> = devices.iter().map(|device| device.gpu.minor).collect();
    if let Ok(visible) = std::env::var("CUDA_VISIBLE_DEVICES") {
        let names = |index: usize, device: &Device| {
            let is_named = |name: &str| {
                name == index.to_string() || (name.starts_with("GPU-") && device.gpu.name.starts_with(name))
            };
            visible.split(',').map(str::trim).any(is_named)
        };
        devices = devices
            .into_iter()
            .enumerate()
            .filter(|(index, device)| names(*index, device))
            .map(|(_, device)| device)
            .collect();
    }
    let count = declared.unwrap_or(devices.len() as u32);
    devices.truncate(count as usize);
    let (model, mem) =
        (devices.first().map(|device| device.model.clone()), devices.iter().map(|device| device.mem).min());
    let offered: Vec<Gpu> = match devices.len() == count as usize {
        true => devices.into_iter().map(|device| device.gpu).collect(),
        false => (0..count).map(|minor| Gpu { name: minor.to_string(), minor }).collect(),
    };
    others.retain(|minor| offered.iter().all(|gpu| gpu.minor != *minor));
    Found { gpus: NodeGpus { offered, others }, model: model.unwrap_or_default(), mem: mem.unwrap_or(0) }
}
