//! A shared library of kernels that the emulator has loaded.

use std::collections::HashMap;
use std::env;
use std::ffi::CStr;
use std::io::Write;
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use libc::{Elf64_Ehdr, Elf64_Shdr, Elf64_Sym};

use super::{Entry, MOST_THREADS};
use crate::device::ErrorKind;
use crate::device::driver::{Address, Limits, Module, RawKernel};
use crate::sync::lock;
use crate::toolchain::entry;
use crate::toolchain::library::describe;
use crate::{Error, Result};

/// A variable of the shim's that the loader can find, and all the others by.
const ORIGIN: &str = "emulator_origin";

/// The variable of the shim's that it finds those in shared memory by.
const CURRENT: &str = "emulator_current";

/// The kinds of symbol for an ordinary variable, and for one that each thread has: a `__shared__` one is such.
const OBJECT: u8 = 1;
const THREAD_LOCAL: u8 = 6;

/// The offset and size of each variable of a kind that may be written.
type Variables = HashMap<String, (u64, usize)>;

/// What a [`RawKernel`] of the emulator points to.
pub(super) struct Kernel {
    pub entry: Entry,
    /// Whether it is the user's, whose threads run in order, so that what it prints and where it stops make sense.
    pub is_users: bool,
    /// The distance from [`CURRENT`] and the size of each of its `__shared__` variables, as the shim's `Variable`.
    pub shared: Vec<[i64; 2]>,
}

pub(super) struct Library {
    library: libloading::Library,
    variables: Variables,
    shared: Variables,
    kernels: Mutex<Vec<Arc<Kernel>>>,
    shared_bytes: usize,
}

impl Library {
    /// # Safety
    /// The image must be one that the host's compiler built.
    pub unsafe fn load(image: &[u8], shared_bytes: usize) -> Result<Library> {
        let mut file = tempfile::Builder::new().rand_bytes(16).tempfile().map_err(Error::io(env::temp_dir()))?;
        file.write_all(image).map_err(Error::io(file.path()))?;
        // SAFETY: the caller vouches for the image, and the file is private and is not written again.
        let library = unsafe { libloading::Library::new(file.path()) };
        let library = library.map_err(|error| ErrorKind::Other(describe(&error)).of("dlopen"))?;
        let [variables, shared] = [OBJECT, THREAD_LOCAL].map(|kind| variables(image, kind).unwrap_or_default());
        Ok(Library { library, variables, shared, kernels: Mutex::default(), shared_bytes })
    }
}

/// Reads the variables from the symbol table, since the loader knows neither their sizes nor those that are hidden.
fn variables(image: &[u8], kind: u8) -> Option<Variables> {
    const SYMBOL_TABLE: u32 = 2;
    const WRITABLE: u64 = 1;
    fn read<T: Pod>(image: &[u8], at: usize) -> Option<T> {
        image.get(at..at + size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
    macro_rules! field {
        ($start:expr, $record:ident.$field:ident: $type:ty) => {
            read::<$type>(image, $start + offset_of!($record, $field))
        };
    }
    let first = field!(0, Elf64_Ehdr.e_shoff: usize)?;
    let sections: Vec<_> =
        (first..).step_by(size_of::<Elf64_Shdr>()).take(field!(0, Elf64_Ehdr.e_shnum: u16)?.into()).collect();
    let table = *sections.iter().find(|&&at| field!(at, Elf64_Shdr.sh_type: u32) == Some(SYMBOL_TABLE))?;
    let names = field!(sections.get(field!(table, Elf64_Shdr.sh_link: u32)? as usize)?, Elf64_Shdr.sh_offset: usize)?;
    let variable = |at: usize| {
        let section = sections.get(usize::from(field!(at, Elf64_Sym.st_shndx: u16)?))?;
        let writable = field!(section, Elf64_Shdr.sh_flags: u64)? & WRITABLE != 0;
        let name = CStr::from_bytes_until_nul(image.get(names + field!(at, Elf64_Sym.st_name: u32)? as usize..)?);
        let place = (field!(at, Elf64_Sym.st_value: u64)?, field!(at, Elf64_Sym.st_size: usize)?);
        let name = name.ok()?.to_str().ok()?;
        (writable && field!(at, Elf64_Sym.st_info: u8)? & 0xf == kind).then(|| (name.to_owned(), place))
    };
    let start = field!(table, Elf64_Shdr.sh_offset: usize)?;
    let symbols = (start..start + field!(table, Elf64_Shdr.sh_size: usize)?).step_by(size_of::<Elf64_Sym>());
    Some(symbols.filter_map(variable).collect())
}

impl Module for Library {
    fn kernel(&self, name: &str) -> Result<RawKernel> {
        // SAFETY: the shim gives every entry this type.
        let entry = unsafe { self.library.get::<Entry>(entry(name)) };
        let entry = *entry.map_err(|_| ErrorKind::NotFound.of("dlsym"))?;
        // C++ spells a function's own variables after it. The user's may be other things than shared memory.
        let is_users = self.variables.contains_key(ORIGIN);
        let prefix = format!("_ZZ{}{name}E", name.len());
        let own = self.shared.iter().filter(|(variable, _)| !is_users && variable.starts_with(&prefix));
        let place = |(_, &(offset, bytes)): (_, &(u64, usize))| {
            Some([offset.cast_signed() - self.shared.get(CURRENT)?.0.cast_signed(), bytes as i64])
        };
        let kernel = Arc::new(Kernel { entry, is_users, shared: own.filter_map(place).collect() });
        lock(&self.kernels).push(kernel.clone());
        Ok(RawKernel(ptr::from_ref::<Kernel>(&kernel).expose_provenance()))
    }

    fn symbol(&self, name: &str) -> Result<(Address, usize)> {
        // SAFETY: only the address is taken.
        let origin = unsafe { self.library.get::<*mut u8>(ORIGIN) };
        match (origin, self.variables.get(ORIGIN), self.variables.get(name)) {
            (Ok(origin), Some((known, _)), Some(&(offset, bytes))) => {
                Ok((origin.expose_provenance() as Address - known + offset, bytes))
            }
            _ => Err(ErrorKind::NotFound.of("dlsym")),
        }
    }

    unsafe fn limits(&self, _: RawKernel) -> Result<Limits> {
        Ok(Limits { threads: MOST_THREADS, shared_bytes: self.shared_bytes })
    }

    unsafe fn fullest_block(&self, _: RawKernel, _: usize) -> Result<usize> {
        Ok(256)
    }
}
