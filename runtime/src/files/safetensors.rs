//! The safetensors format.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use bytes::Bytes;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Tensors, invalid, mapping};
use crate::{Array, DType, Result};

const DTYPES: [(DType, Dtype); 16] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::C64, Dtype::C64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
];

const METADATA: &str = "__metadata__";
/// The format has no `C128`, so such a tensor is stored as pairs of `F64`. The metadata has its name after this.
const COMPLEX: &str = "symfuse.complex.";

/// What a file holds besides arrays.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Extras {
    pub metadata: BTreeMap<String, String>,
    /// The tensors of dtypes that symfuse does not have.
    opaque: BTreeMap<String, Opaque>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Opaque {
    dtype: String,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Extras {
    pub fn with_metadata(key: &str, value: String) -> Extras {
        Extras { metadata: [(key.into(), value)].into(), opaque: BTreeMap::new() }
    }

    /// The name of each tensor that cannot be read, and why.
    pub fn unreadable(&self) -> BTreeMap<String, String> {
        let cause = |tensor: &Opaque| format!("the dtype {:?} is not supported", tensor.dtype);
        self.opaque.iter().map(|(name, tensor)| (name.clone(), cause(tensor))).collect()
    }

    /// Copies what lies in a mapped file.
    pub fn detach(&mut self) -> Result<()> {
        self.opaque
            .values_mut()
            .try_for_each(|tensor| mapping::detached_bytes(&tensor.bytes).map(|it| tensor.bytes = it))
    }
}

pub(super) fn read(bytes: &Bytes) -> io::Result<(Tensors, Extras)> {
    let damaged =
        |cause: &dyn ToString| invalid(format!("it is damaged, or is not a safetensors file ({})", cause.to_string()));
    let (length, rest) = bytes.split_first_chunk().ok_or_else(|| damaged(&"it has no header"))?;
    let parts = rest.split_at_checked(u64::from_le_bytes(*length) as usize);
    let (header, data) = parts.ok_or_else(|| damaged(&"its header is cut short"))?;
    let mut header: Map<String, Value> = serde_json::from_slice(header).map_err(|cause| damaged(&cause))?;
    let unknown = disguise_unknown_dtypes(&mut header);
    let header = Metadata::deserialize(Value::Object(header)).map_err(|cause| damaged(&cause))?;
    if header.data_len() != data.len() {
        return Err(damaged(&format!("its tensors take {} bytes, and it has {}", header.data_len(), data.len())));
    }

    let mut tensors = Tensors::new();
    let mut extras = Extras::default();
    extras.metadata.extend(header.metadata().clone().unwrap_or_default());
    for (name, info) in header.tensors() {
        let bytes = bytes.slice_ref(&data[info.data_offsets.0..info.data_offsets.1]);
        let shape = info.shape.clone();
        match (unknown.get(&name), DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype)) {
            (None, Some(&(dtype, _))) => {
                let array = Array::from_bytes(dtype, shape, bytes).map_err(invalid)?;
                let is_complex = extras.metadata.remove(&format!("{COMPLEX}{name}")).is_some();
                tensors.insert(name, if is_complex { array.to_complex().map_err(invalid)? } else { array });
            }
            (dtype, _) => {
                let dtype = dtype.cloned().unwrap_or_else(|| info.dtype.to_string());
                extras.opaque.insert(name, Opaque { dtype, shape, bytes });
            }
        }
    }
    Ok((tensors, extras))
}

/// The `safetensors` crate refuses a whole header for one dtype that is newer than it is, so such tensors are shown to
/// it as bytes. Returns their real dtypes by name.
fn disguise_unknown_dtypes(header: &mut Map<String, Value>) -> BTreeMap<String, String> {
    let disguise = |(name, entry): (&String, &mut Value)| {
        let dtype = entry["dtype"].as_str().filter(|_| Dtype::deserialize(&entry["dtype"]).is_err())?.to_owned();
        let [start, end] = <[u64; 2]>::deserialize(&entry["data_offsets"]).ok()?;
        *entry = json!({"dtype": "U8", "shape": [end.checked_sub(start)?], "data_offsets": [start, end]});
        Some((name.clone(), dtype))
    };
    header.iter_mut().filter_map(disguise).collect()
}

pub(super) fn write(path: &Path, tensors: &[(String, Array)], extras: &Extras) -> io::Result<()> {
    let mut views = BTreeMap::new();
    for (name, Opaque { dtype, shape, bytes }) in &extras.opaque {
        let unknown = |_| invalid(format!("{name:?} would be lost, since the dtype {dtype:?} cannot be written"));
        let dtype = Dtype::deserialize(json!(dtype)).map_err(unknown)?;
        views.insert(name, TensorView::new(dtype, shape.clone(), bytes).map_err(invalid)?);
    }
    let mut metadata = extras.metadata.clone();
    for (name, array) in tensors {
        let mut stored = array.clone();
        if array.dtype() == DType::C128 {
            metadata.insert(format!("{COMPLEX}{name}"), array.dtype().to_string());
            stored = array.to_pairs();
        }
        let found = DTYPES.iter().find(|(ours, _)| *ours == stored.dtype()).filter(|_| name != METADATA);
        let (_, dtype) = found.ok_or_else(|| invalid(format!("safetensors cannot hold {name:?}")))?;
        views.insert(name, TensorView::new(*dtype, stored.shape().to_vec(), array.as_bytes()).map_err(invalid)?);
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.into_iter().collect());
    safetensors::serialize_to_file(views, metadata, path).map_err(io::Error::other)?;
    extras.opaque.values().try_for_each(|tensor| mapping::check_unchanged(&tensor.bytes)).map_err(io::Error::other)
}
