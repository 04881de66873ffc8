//! Which format a file has, among those that are read and those that users often have instead.

use std::io;
use std::path::Path;

use super::invalid;

/// The formats of tensors that are read and written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    /// The format that the file's extension asks for.
    pub fn of(path: &Path) -> Format {
        match &*extension(path) {
            "npy" => Format::Npy,
            "npz" => Format::Npz,
            _ => Format::Safetensors,
        }
    }

    /// The format to write. A name that promises some other format is refused.
    pub fn to_write(path: &Path) -> io::Result<Format> {
        let Some(Kind { name, .. }) = Kind::by_extension(path) else { return Ok(Format::of(path)) };
        Err(invalid(format!(
            "its extension is that of {name}, but tensors are written as safetensors or in NumPy's formats\n  \
             help: end the name in .safetensors"
        )))
    }

    /// Explains why a file did not parse as this format: by what it is instead, or else by `cause`.
    pub fn explain(self, path: &Path, bytes: &[u8], cause: io::Error) -> io::Error {
        let content = Format::by_content(bytes);
        let by_extension = Kind::by_extension(path).filter(|_| content != Some(Format::Safetensors));
        let expected = self.name();
        match (Kind::by_content(bytes).or(by_extension), content) {
            (Some(Kind { name, help: None, .. }), _) => {
                invalid(format!("it is not {expected}, but {name}\n  help: the graph comes first, and then its data"))
            }
            (Some(Kind { name, help: Some(help), .. }), _) => {
                invalid(format!("it is {name}, which symfuse does not read\n  help: {help}"))
            }
            (None, Some(actual)) if actual != self => invalid(format!("it is not {expected}, but {}", actual.name())),
            _ => cause,
        }
    }

    fn by_content(bytes: &[u8]) -> Option<Format> {
        match bytes {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some(Format::Npy),
            [b'P', b'K', 3, 4, ..] => Some(Format::Npz),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Format::Safetensors),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Format::Npy => "an .npy file",
            Format::Npz => "an .npz file",
            Format::Safetensors => "a safetensors file",
        }
    }
}

/// What a file that was given as a graph is instead, if that can be told.
pub(super) fn other_than_graph(path: &Path, bytes: &[u8]) -> Option<&'static str> {
    let kind = Kind::by_content(bytes).or(Kind::by_extension(path)).filter(|kind| kind.help.is_some());
    kind.map(|kind| kind.name).or(Format::by_content(bytes).map(Format::name))
}

/// A kind of file that holds no tensors that can be read.
struct Kind {
    name: &'static str,
    extensions: &'static [&'static str],
    /// What such a file starts with.
    signatures: &'static [&'static [u8]],
    /// How to convert it. A graph has none.
    help: Option<&'static str>,
}

const PYTORCH: Kind = Kind {
    name: "a PyTorch file",
    extensions: &["pt", "pth"],
    // The pickled magic number of the format from before PyTorch 1.6.
    signatures: &[b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"],
    help: Some("convert it in Python: safetensors.torch.save_file(torch.load(FILE), \"NAME.safetensors\")"),
};

const KINDS: &[Kind] = &[
    PYTORCH,
    Kind {
        name: "a Python pickle",
        extensions: &["pkl", "pickle", "joblib"],
        signatures: &[b"\x80\x04\x95", b"\x80\x05\x95"],
        help: Some("convert it in Python: load it, and pass its arrays to numpy.savez"),
    },
    Kind {
        name: "a CSV file",
        extensions: &["csv"],
        signatures: &[],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", numpy.loadtxt(FILE, delimiter=\",\"))"),
    },
    Kind {
        name: "a text file",
        extensions: &["tsv", "txt"],
        signatures: &[],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", numpy.loadtxt(FILE))"),
    },
    Kind {
        name: "a JSON file",
        extensions: &["json", "jsonl"],
        signatures: &[],
        help: Some("convert it in Python: load it, and pass its lists of numbers to numpy.savez"),
    },
    Kind {
        name: "an HDF5 file",
        extensions: &["h5", "hdf5", "hdf"],
        signatures: &[b"\x89HDF\r\n\x1a\n"],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", h5py.File(FILE)[\"NAME\"][()])"),
    },
    Kind {
        name: "a Keras model",
        extensions: &["keras"],
        signatures: &[],
        help: Some("convert it in Python: pass keras.saving.load_model(FILE).get_weights() to numpy.savez, by name"),
    },
    Kind {
        name: "a MATLAB file",
        extensions: &["mat"],
        signatures: &[b"MATLAB "],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", scipy.io.loadmat(FILE)[\"NAME\"])"),
    },
    Kind {
        name: "a Parquet file",
        extensions: &["parquet"],
        signatures: &[b"PAR1"],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", pandas.read_parquet(FILE).to_numpy())"),
    },
    Kind {
        name: "an Arrow file",
        extensions: &["arrow", "feather"],
        signatures: &[b"ARROW1"],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", pandas.read_feather(FILE).to_numpy())"),
    },
    Kind {
        name: "an Excel workbook",
        extensions: &["xlsx", "xls"],
        signatures: &[],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", pandas.read_excel(FILE).to_numpy())"),
    },
    Kind {
        name: "a GGUF file",
        extensions: &["gguf"],
        signatures: &[b"GGUF"],
        help: Some("use the model's safetensors file, or convert the tensors of Python's gguf.GGUFReader(FILE)"),
    },
    Kind {
        name: "an image",
        extensions: &["png", "jpg", "jpeg", "bmp", "tif", "tiff"],
        signatures: &[b"\x89PNG", b"\xff\xd8\xff"],
        help: Some("convert it in Python: numpy.save(\"NAME.npy\", numpy.asarray(PIL.Image.open(FILE)))"),
    },
    Kind {
        name: "a compressed archive",
        extensions: &["gz", "tgz", "bz2", "xz", "zst", "zip"],
        signatures: &[b"\x1f\x8b\x08"],
        help: Some("unpack it"),
    },
    Kind { name: "an ONNX model", extensions: &["onnx"], signatures: &[], help: None },
    Kind { name: "a RON graph", extensions: &["ron"], signatures: &[], help: None },
];

impl Kind {
    fn by_extension(path: &Path) -> Option<&'static Kind> {
        let extension = extension(path);
        KINDS.iter().find(|kind| kind.extensions.contains(&&*extension))
    }

    fn by_content(bytes: &[u8]) -> Option<&'static Kind> {
        match Format::by_content(bytes) {
            // Whatever it is called, such as `.bin` or `.ckpt`, it is a zip archive whose first member is `*/data.pkl`.
            Some(Format::Npz) => bytes.windows(9).take(300).any(|name| name == b"/data.pkl").then_some(&PYTORCH),
            Some(_) => None,
            None => KINDS.iter().find(|kind| kind.signatures.iter().any(|start| bytes.starts_with(start))),
        }
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
