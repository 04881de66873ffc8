//! The choice of a device for a program that names none.

use std::sync::OnceLock;

use super::{Device, Error, ErrorKind, cuda};
use crate::Result;
use crate::error::located;
use crate::warning::warn_once;

impl Device {
    /// The first GPU on which programs can run, or else `cpu`. It is the same for the life of the process.
    ///
    /// If there are GPUs but none can be used, as with an old card or driver or without NVRTC, one warning on standard
    /// error says why. [`Device::cuda`] gives the error instead. The only error here is [`ErrorKind::Forked`].
    #[track_caller]
    pub fn best() -> Result<Device> {
        static BEST: OnceLock<Device> = OnceLock::new();
        located(|| {
            let best = match BEST.get() {
                Some(best) => best,
                None => first_usable().map(|chosen| BEST.get_or_init(|| chosen))?,
            };
            best.context().map_or(Ok(()), |context| context.driver.check_process())?;
            Ok(best.clone())
        })
    }
}

fn first_usable() -> Result<Device> {
    let mut reasons = Vec::new();
    let mut count = 0;
    match cuda::count() {
        Ok(found) => count = found,
        Err(crate::Error::Device(Error { kind: ErrorKind::NoDevice, .. })) => return Ok(Device::cpu()),
        Err(error @ crate::Error::Device(Error { kind: ErrorKind::Forked, .. })) => return Err(error),
        Err(error) => reasons.push(error.to_string()),
    }
    for ordinal in 0..count {
        // The check comes first because opening a GPU takes memory on it for good.
        match cuda::check_usable(ordinal).and_then(|()| Device::cuda(ordinal)) {
            Ok(gpu) => return Ok(gpu),
            Err(crate::Error::Device(error)) => {
                reasons.push(format!("cuda:{ordinal}: {}", Error { location: None, ..error }));
            }
            Err(error) => reasons.push(format!("cuda:{ordinal}: {error}")),
        }
    }
    warn_once(format!("symfuse cannot use a GPU, and falls back to the CPU: {}", reasons.join("\n")));
    Ok(Device::cpu())
}
