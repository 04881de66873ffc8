//! NumPy's formats: `.npy`, and `.npz`, which is a zip archive of those.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Write};

use bytes::Bytes;
use npyz::{Endianness, NpyHeader, Order};
use symfuse_compiler::ir::{Kind, View};
use symfuse_compiler::limits;
use symfuse_compiler::reference::evaluate_node;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Entries, invalid};
use crate::{Array, DType, Sizes, host};

const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for `dtype`, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => return None,
        DType::Bool => 'b',
        _ if dtype.is_complex() => 'c',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

fn dtype_of(name: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| code(dtype).as_deref() == Some(name))
}

/// The header at the start of `bytes`, and what follows it.
fn header(bytes: &[u8]) -> io::Result<(NpyHeader, &[u8])> {
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ref rest @ ..]) => (u32::from_le_bytes([a, b, 0, 0]), rest),
        Some(&[2 | 3, _, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return Err(invalid("it is damaged, or is not an .npy file of version 1 to 3")),
    };
    let (text, rest) = rest.split_at_checked(length as usize).ok_or_else(|| invalid("its header is cut short"))?;
    let text = screened(&String::from_utf8_lossy(text))?;
    let header = [MAGIC, &[3, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    Ok((NpyHeader::from_reader(&header[..]).map_err(|_| damaged_header())?, rest))
}

/// A header's text as `npyz` can be trusted with it.
///
/// Its parser takes exponential time in nested brackets, and it multiplies the extents unchecked. It also refuses two
/// things that NumPy reads: Python 2's `3L`, and a dtype in the native byte order, as `=f4` or `f4` is.
fn screened(text: &str) -> io::Result<String> {
    let text: String = text.split_whitespace().collect::<String>().replace('"', "'").replace('L', "");
    if text.contains("'descr':[") {
        return Err(invalid("it holds records, which are not supported: save each field by itself"));
    }
    if text.matches(['(', '[', '{']).count() > 3 || text.contains(['+', '-']) {
        return Err(damaged_header());
    }
    let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let mut elements = 1u64;
    for number in words.filter(|word| word.starts_with(|letter: char| letter.is_ascii_digit())) {
        let extent: u64 = number.parse().map_err(|_| damaged_header())?;
        elements = elements.checked_mul(extent.max(1)).ok_or_else(|| invalid("its shape does not fit in 64 bits"))?;
    }
    let ordered = text.split('\'').map(|piece| match piece.trim_start_matches(['=', '|']) {
        name if dtype_of(name).is_some() => format!("<{name}"),
        _ => piece.to_owned(),
    });
    Ok(ordered.collect::<Vec<_>>().join("'"))
}

fn damaged_header() -> io::Error {
    invalid("its header is damaged")
}

pub(super) fn read_npy(bytes: &Bytes) -> io::Result<Array> {
    let (header, rest) = header(bytes)?;
    limits::AXES.check(header.shape().len()).map_err(invalid)?;
    let npyz::DType::Plain(stored) = header.dtype() else { return Err(damaged_header()) };
    let descr = stored.to_string();
    let unsupported = || invalid(format!("the dtype {descr:?} is not supported: save numbers or bools"));
    let dtype = dtype_of(&descr[1..]).ok_or_else(unsupported)?;

    // The elements stay where they are, which `npyz`'s own readers would copy one by one.
    let mut data = bytes.slice_ref(rest);
    if stored.endianness() == Endianness::Big {
        data = data.chunks(dtype.real().bytes()).flat_map(|element| element.iter().rev().copied()).collect();
    }
    let shape: Vec<_> = header.shape().iter().map(|&extent| extent as usize).collect();
    let array = Array::from_bytes(dtype, shape, data)
        .map_err(|cause| invalid(format!("it is cut short or damaged: {}", cause.message)))?;
    if header.order() == Order::C {
        return Ok(array);
    }
    // Fortran order is the transpose in row-major order.
    let axes: Vec<_> = (0..array.shape().len()).rev().collect();
    let stored = array.reshape(axes.iter().map(|&axis| array.shape()[axis]).collect::<Vec<_>>()).map_err(invalid)?;
    let stored = stored.to_pairs();
    let axes = Vec::from_iter(axes.into_iter().chain(array.shape().len()..stored.shape().len()));
    let transpose = Kind::View(View::permute(&stored.shape().iter().copied().collect(), &axes));
    let ordered =
        evaluate_node(&transpose, &[&stored], &Sizes::new()).map_err(|cause| invalid(format!("{cause:?}")))?;
    if dtype.is_complex() { ordered.to_complex().map_err(invalid) } else { Ok(ordered) }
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

pub(super) fn read_npz(bytes: &[u8]) -> io::Result<Entries> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))
        .map_err(|cause| invalid(format!("it is damaged, or is not an .npz file ({cause})")))?;
    let count = archive.len();
    let sizes = (0..count).map(|index| Ok(archive.by_index_raw(index)?.size())).collect::<io::Result<Vec<_>>>()?;
    host::require_memory("unpacking it", sizes.iter().copied().fold(0, u64::saturating_add)).map_err(invalid)?;
    let mut entries = Entries::default();
    for (index, size) in sizes.into_iter().enumerate() {
        let name = archive.name_for_index(index).unwrap_or_default();
        let name = name.strip_suffix(".npy").unwrap_or(name).to_owned();
        let mut read = || {
            let mut bytes = Vec::new();
            archive.by_index(index)?.take(size.saturating_add(1)).read_to_end(&mut bytes)?;
            read_npy(&bytes.into())
        };
        match read() {
            Ok(array) => _ = entries.tensors.insert(name, array),
            Err(cause) => _ = entries.unreadable.insert(name, cause.to_string()),
        }
    }
    // PyTorch's files are zip archives too.
    if entries.unreadable.keys().any(|name| name.ends_with("/data.pkl")) {
        return Err(invalid("it is not an .npz file"));
    }
    Ok(entries)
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
