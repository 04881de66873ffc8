//! The container: a header of metadata and of the tensors' places, and then their bytes.

use std::fs;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

/// Arrays within arrays go no deeper than this.
const MAX_DEPTH: u32 = 4;

pub struct File {
    reader: BufReader<fs::File>,
    pub metadata: Value,
    pub entries: Vec<Entry>,
    /// Where the tensors' bytes start.
    data: u64,
}

/// A tensor.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    /// From the outermost axis, which the file lists last.
    pub shape: Vec<usize>,
    /// GGML's number for its type.
    pub kind: u32,
    offset: u64,
}

impl File {
    pub fn open(path: &Path) -> Result<File> {
        let mut file =
            File { reader: BufReader::new(fs::File::open(path)?), metadata: Value::Null, entries: Vec::new(), data: 0 };
        ensure!(file.array().is_ok_and(|magic| &magic == b"GGUF"), "it is not a GGUF file");
        let version = file.u32()?;
        ensure!(
            matches!(version, 2 | 3),
            "its version is {version}, and only 2 and 3, in little-endian order, are supported"
        );
        let [tensors, fields] = [file.u64()?, file.u64()?];

        let mut metadata = Map::new();
        for _ in 0..fields {
            let (key, kind) = (file.string()?, file.u32()?);
            let value = file.value(kind, MAX_DEPTH).with_context(|| format!("{key:?}"))?;
            metadata.insert(key, value);
        }
        file.metadata = metadata.into();
        for _ in 0..tensors {
            let name = file.string()?;
            let mut shape = (0..file.u32()?).map(|_| Ok(file.u64()?.try_into()?)).collect::<Result<Vec<usize>>>()?;
            shape.reverse();
            let entry = Entry { name, shape, kind: file.u32()?, offset: file.u64()? };
            file.entries.push(entry);
        }
        let alignment = file.metadata["general.alignment"].as_u64().unwrap_or(32);
        file.data = file.reader.stream_position()?.checked_next_multiple_of(alignment).context("its alignment is 0")?;
        Ok(file)
    }

    /// The first `length` bytes of `entry`.
    pub fn read(&mut self, entry: &Entry, length: usize) -> Result<Vec<u8>> {
        self.reader.seek(SeekFrom::Start(self.data.saturating_add(entry.offset)))?;
        self.bytes(length as u64)
    }

    /// A length comes from the file, so no more is allocated than has been found there.
    fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader.by_ref().take(length).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == length, "it is cut short");
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).context("it is cut short")?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        Ok(String::from_utf8(self.bytes(length)?)?)
    }

    fn value(&mut self, kind: u32, depth: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth > 0 => {
                let (kind, length) = (self.u32()?, self.u64()?);
                (0..length).map(|_| self.value(kind, depth - 1)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => bail!("it has a value of the unknown type {kind}"),
        })
    }
}
