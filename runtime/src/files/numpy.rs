//! NumPy's formats: `.npy`, and `.npz`, which is a zip archive of those.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Write};

use bytes::Bytes;
use serde::Deserialize;
use symfuse_compiler::ir::{Kind, View};
use symfuse_compiler::limits;
use symfuse_compiler::reference::evaluate_node;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Tensors, invalid};
use crate::{Array, DType, Sizes, host};

const MAGIC: &[u8] = b"\x93NUMPY";

/// The replacements, in order, that make JSON of a header without spaces. Python 2 ended some integers with `L`.
const AS_JSON: [(&str, &str); 8] =
    [("'", "\""), ("L", ""), ("(", "["), (")", "]"), (",]", "]"), (",}", "}"), ("True", "true"), ("False", "false")];

/// NumPy's name for `dtype`, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

/// What an `.npy` file says of its elements, as a dictionary in Python's syntax.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// The header at the start of `bytes`, and what follows it.
    fn read(bytes: &[u8]) -> io::Result<(Header, &[u8])> {
        let (length, rest) = match bytes.strip_prefix(MAGIC) {
            Some(&[1, _, a, b, ref rest @ ..]) => (u32::from_le_bytes([a, b, 0, 0]), rest),
            Some(&[2 | 3, _, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]), rest),
            _ => return Err(invalid("it is damaged, or is not an .npy file of version 1 to 3")),
        };
        let (text, rest) = rest.split_at_checked(length as usize).ok_or_else(|| invalid("its header is cut short"))?;
        let mut json: String = String::from_utf8_lossy(text).split_whitespace().collect();
        if json.contains("'descr':[") {
            return Err(invalid("it holds records, which are not supported: save each field by itself"));
        }
        AS_JSON.iter().for_each(|(python, same)| json = json.replace(python, same));
        let damaged = |cause| invalid(format!("its header is damaged ({cause})"));
        Ok((serde_json::from_str(&json).map_err(damaged)?, rest))
    }
}

pub(super) fn read_npy(bytes: Bytes) -> io::Result<Array> {
    let (Header { descr, fortran_order, shape }, rest) = Header::read(&bytes)?;
    limits::AXES.check(shape.len()).map_err(invalid)?;
    let unsupported = || invalid(format!("the dtype {descr:?} is not supported: save numbers or bools"));
    let named = Some(descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(&descr));
    let dtype = *DType::ALL.iter().find(|&&dtype| code(dtype).as_deref() == named).ok_or_else(unsupported)?;

    let mut data = bytes.slice_ref(rest);
    if descr.starts_with('>') {
        data = data.chunks(dtype.bytes()).flat_map(|element| element.iter().rev().copied()).collect();
    }
    let array = Array::from_bytes(dtype, shape, data)
        .map_err(|cause| invalid(format!("it is cut short or damaged: {}", cause.message)))?;
    if !fortran_order {
        return Ok(array);
    }
    // Fortran order is the transpose in row-major order.
    let axes: Vec<_> = (0..array.shape().len()).rev().collect();
    let stored = array.reshape(axes.iter().map(|&axis| array.shape()[axis]).collect::<Vec<_>>()).map_err(invalid)?;
    let transpose = View::permute(&stored.shape().iter().copied().collect(), &axes);
    evaluate_node(&Kind::View(transpose), &[&stored], &Sizes::new()).map_err(|cause| invalid(format!("{cause:?}")))
}

pub(super) fn write_npy(mut out: impl Write, array: &Array) -> io::Result<()> {
    let Some(code) = code(array.dtype()) else { return write_npy(out, &array.cast(DType::F32).map_err(invalid)?) };
    limits::AXES.check(array.shape().len()).map_err(invalid)?;
    let shape: String = array.shape().iter().map(|extent| format!("{extent}, ")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
    // Spaces and a newline bring the elements to a multiple of 64 bytes.
    let start = MAGIC.len() + 4;
    let length = (start + header.len() + 1).next_multiple_of(64) - start;
    let header = format!("{header:width$}\n", width = length - 1);
    out.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    out.write_all(array.as_bytes())
}

pub(super) fn read_npz(bytes: &[u8]) -> io::Result<Tensors> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))
        .map_err(|cause| invalid(format!("it is damaged, or is not an .npz file ({cause})")))?;
    let count = archive.len();
    let sizes = (0..count).map(|index| Ok(archive.by_index_raw(index)?.size())).collect::<io::Result<Vec<_>>>()?;
    host::require_room("unpacking it", sizes.iter().copied().fold(0, u64::saturating_add)).map_err(invalid)?;
    let member = |index| {
        let member = archive.by_index(index)?;
        let name = member.name().strip_suffix(".npy").unwrap_or(member.name()).to_owned();
        let mut bytes = Vec::new();
        let array =
            member.take(sizes[index].saturating_add(1)).read_to_end(&mut bytes).and_then(|_| read_npy(bytes.into()));
        let array = array.map_err(|cause| invalid(format!("{name:?}: {cause}")))?;
        Ok((name, array))
    };
    (0..count).map(member).collect()
}

pub(super) fn write_npz(file: &File, tensors: &[(String, Array)]) -> io::Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    let mut archive = ZipWriter::new(BufWriter::new(file));
    for (name, array) in tensors {
        archive.start_file(format!("{name}.npy"), options)?;
        write_npy(&mut archive, array)?;
    }
    archive.finish()?.flush()
}
