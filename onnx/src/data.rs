//! The dtypes and the stored tensors of an ONNX file.

use bytes::Bytes;
use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::scalar::Scalar;

use crate::sub_byte::SubByte;
use crate::{External, proto};

/// The dtype that has the number `code`.
pub fn dtype(code: i64) -> Result<DType> {
    let missing = match code {
        1 => return Ok(F32),
        2 => return Ok(U8),
        3 => return Ok(I8),
        4 => return Ok(U16),
        5 => return Ok(I16),
        6 => return Ok(I32),
        7 => return Ok(I64),
        9 => return Ok(Bool),
        10 => return Ok(F16),
        11 => return Ok(F64),
        12 => return Ok(U32),
        13 => return Ok(U64),
        16 => return Ok(BF16),
        17 => return Ok(F8E4M3),
        19 => return Ok(F8E5M2),
        8 => "strings",
        14 | 15 => "complex numbers",
        18 | 20 | 24 => "8-bit floats other than E4M3FN and E5M2",
        _ if SubByte::of(code).is_some() => {
            "elements of 2 or 4 bits, other than as initialisers and from QuantizeLinear,"
        }
        27 | 28 => "6-bit floats",
        _ => "elements of no type",
    };
    Err(Error::new(format!("{missing} (ONNX's data type {code}) are not supported")))
}

/// The elements of `tensor`, which share the file's bytes if they are aligned there.
pub fn array(tensor: &proto::Tensor, external: External<'_>) -> Result<Array> {
    let array = dtype(tensor.data_type.into()).and_then(|dtype| read(tensor, dtype, shape(tensor)?, external));
    array.map_err(|error| about("tensor", &tensor.name, error))
}

/// The shape of `tensor`, whose elements are `narrow`, and its bytes. These keep its axes if its rows are whole bytes.
pub fn packed(tensor: &proto::Tensor, narrow: SubByte, external: External<'_>) -> Result<(Vec<usize>, Array)> {
    let both = shape(tensor).and_then(|shape| {
        let per_byte = 8 / narrow.bits();
        let stored = match shape.split_last() {
            Some((row, outer)) if row % per_byte == 0 => [outer, &[row / per_byte]].concat(),
            _ => vec![U8.tensor_bytes(&shape).unwrap_or(usize::MAX).div_ceil(per_byte)],
        };
        Ok((shape, read(tensor, U8, stored, external)?))
    });
    both.map_err(|error| about("tensor", &tensor.name, error))
}

/// `error`, said of the `kind` of thing called `name`.
pub fn about(kind: &str, name: &str, mut error: Error) -> Error {
    error.message = format!("the {kind} {name:?}: {}", error.message);
    error
}

fn shape(tensor: &proto::Tensor) -> Result<Vec<usize>> {
    let shape = tensor.dims.iter().map(|&extent| usize::try_from(extent)).collect::<Result<Vec<_>, _>>();
    shape.map_err(|_| Error::new(format!("the shape {:?} has a negative size", tensor.dims)))
}

fn read(tensor: &proto::Tensor, dtype: DType, shape: Vec<usize>, external: External<'_>) -> Result<Array> {
    let from_bits = |bits| Scalar::from_bits(dtype, bits);
    match dtype {
        _ if tensor.is_external => {
            let length = dtype.tensor_bytes(&shape).unwrap_or(usize::MAX);
            Array::from_bytes(dtype, shape, external_range(tensor, length, external)?)
        }
        _ if !tensor.raw_data.is_empty() => Array::from_bytes(dtype, shape, tensor.raw_data.clone()),
        F32 => Array::new(shape, &tensor.float_data[..]),
        F64 => Array::new(shape, &tensor.double_data[..]),
        I64 => Array::new(shape, &tensor.int64_data[..]),
        U32 | U64 => Array::from_scalars(dtype, shape, tensor.uint64_data.iter().copied().map(from_bits)),
        _ => Array::from_scalars(dtype, shape, tensor.int32_data.iter().map(|&bits| from_bits(bits as u64))),
    }
}

/// The part of another file that holds `tensor`, which needs `length` bytes.
fn external_range(tensor: &proto::Tensor, length: usize, external: External<'_>) -> Result<Bytes> {
    let entry = |key| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key, default| match entry(key) {
        Some(text) => text.parse().map_err(|_| Error::new(format!("its {key} is {text:?}, which is not a number"))),
        None => Ok(default),
    };
    let name = entry("location").ok_or_else(|| Error::new("it is in another file, but does not say which"))?;
    let (offset, length): (usize, usize) = (number("offset", 0)?, number("length", length)?);
    let file = external(name)?;
    match offset.checked_add(length) {
        Some(end) if end <= file.len() => Ok(file.slice(offset..end)),
        _ => Err(Error::new(format!("{name:?} is cut short: its {} bytes lack {length} from {offset}", file.len()))
            .help("download or export it again")),
    }
}
