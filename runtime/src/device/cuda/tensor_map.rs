//! The descriptions of tensors that the Tensor Memory Accelerator (TMA) reads.

use std::ptr;

use cudarc::driver::sys::{self, CUtensorMapDataType::*};
use symfuse_compiler::plan::TensorMap;

use super::calls::call;
use crate::Result;
use crate::device::driver::Address;

/// The bytes of `map` over the tensor at `address`. The context must be current.
pub(super) fn encode(address: Address, map: &TensorMap<u64>) -> Result<[u8; 128]> {
    #[repr(align(128))]
    struct Encoded([u8; 128]);
    let dtype = match map.element_bytes {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    // No box is ever copied from an empty tensor, but the driver refuses to describe one.
    let extents: Vec<u64> = map.axes.iter().map(|axis| axis.extent.max(1)).collect();
    let strides: Vec<u64> =
        map.axes[1..].iter().map(|axis| (axis.stride * u64::from(map.element_bytes)).max(16)).collect();
    let (sides, steps): (Vec<u32>, Vec<u32>) = map.axes.iter().map(|axis| (axis.box_extent, 1)).unzip();
    let mut encoded = Encoded([0; 128]);
    // SAFETY: each array has an entry for every axis that the driver expects, and it does not follow the address.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            encoded.0.as_mut_ptr().cast(),
            dtype,
            extents.len() as u32,
            ptr::without_provenance_mut(address as usize),
            extents.as_ptr(),
            strides.as_ptr(),
            sides.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
        ))?;
    }
    Ok(encoded.0)
}
