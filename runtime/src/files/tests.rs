//! `samples/` was written by NumPy: `arange(24).reshape(2, 3, 4)` in each layout by `savez_compressed`, and a `complex64`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;
use crate::{DType, Graph};

fn sample(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/files/samples").join(name)
}

fn counting(dtype: DType) -> Array {
    Array::new([2, 3, 4], Vec::from_iter(0..24)).unwrap().cast(dtype).unwrap()
}

#[test]
fn every_dtype_survives_every_format() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["x.safetensors", "x.npy", "x.npz"] {
        let path = folder.path().join(name);
        let odd = [Array::from(1.5f64), Array::new::<f32>([0, 3], []).unwrap()];
        for array in DType::ALL.iter().map(|&dtype| counting(dtype)).chain(odd) {
            write(&path, [("x", &array)]).unwrap();
            let widened =
                matches!(array.dtype(), DType::BF16 | DType::F8E4M3 | DType::F8E5M2) && name != "x.safetensors";
            assert_eq!(
                read(&path).unwrap()["x"],
                if widened { array.cast(DType::F32).unwrap() } else { array },
                "{name}"
            );
        }
    }
}

#[test]
fn numpy_layouts_read_alike() {
    let tensors = read(sample("awkward.npz")).unwrap();
    assert_eq!(Vec::from_iter(tensors.keys()), ["big_endian", "both", "fortran", "half", "plain"]);
    tensors.values().for_each(|array| assert_eq!(*array, counting(array.dtype())));
    assert_eq!(read_array(sample("complex.npy")).unwrap().dtype(), DType::C64);
}

#[test]
fn an_npy_header_is_read_however_it_is_spelled_and_is_never_trusted() {
    let read = |header: &str| {
        let length = (header.len() as u32).to_le_bytes();
        numpy::read_npy(&[b"\x93NUMPY\x02\x00", &length[..], header.as_bytes(), &[7, 0]].concat().into())
    };
    assert_eq!(read(r#"{"shape":(1L,),"descr":"=i2","fortran_order":True}"#).unwrap(), vec![7i16].into());
    for (descr, shape, cause) in [
        ("'<i2'", "(4294967296, 4294967296, 2)", "does not fit"),
        ("'<i2'", "(0xffffffffff, 0xffffffffff)", "header is damaged"),
        ("'<i2'", &format!("{}1{}", "(".repeat(60), ")".repeat(60)), "header is damaged"),
        ("'<i2'", "(-1,)", "header is damaged"),
        ("'<i2'", &"(".repeat(100_000), "header is damaged"),
        ("'<i2'", &format!("({})", "1,".repeat(33)), "too many axes"),
        ("'|O'", "(1,)", "not supported"),
        ("[('a', '<i2')]", "(1,)", "records"),
    ] {
        let error = read(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn writing_keeps_a_link_and_the_files_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let [real, link] = ["real.npy", "link.npy"].map(|name| folder.path().join(name));
    fs::write(&real, "old").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("real.npy", &link).unwrap();
    write(&link, [("x", &counting(DType::U8))]).unwrap();
    assert!(link.is_symlink() && read_array(&real).unwrap() == counting(DType::U8));
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_truncated_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["x.safetensors", "x.npy", "x.npz"] {
        let path = folder.path().join(name);
        write(&path, [("x", &counting(DType::I16))]).unwrap();
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert!(read(&path).unwrap_err().to_string().contains(name));
        }
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let x = counting(DType::F32);
    write(&path, [("x", &x)]).unwrap();
    assert!(write(&path, [("a", &x), ("b", &x)]).is_err());
    assert_eq!(read_array(&path).unwrap(), x);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_graph_keeps_its_weights_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.ron");
    let g = Graph::new();
    g.output("y", g.weight("w", DType::F32, [2, 3, 4]).exp());
    let weights = Tensors::from([("w".into(), counting(DType::F32))]);
    save_graph(&path, &g, &weights).unwrap();
    assert_eq!(load_graph(&path).unwrap().1, weights);

    g.set_weights_file("../model.safetensors");
    save_graph(&path, &g, &Tensors::new()).unwrap();
    assert!(load_graph(&path).unwrap_err().to_string().contains("beneath its folder"));
}

/// A safetensors file with the `u8` tensor "good" and the tensor "odd" of `dtype`.
fn with_odd_dtype(dtype: &str) -> Vec<u8> {
    let entry =
        |dtype: &str, at: usize| serde_json::json!({"dtype": dtype, "shape": [1], "data_offsets": [at, at + 1]});
    let header = serde_json::json!({"__metadata__": {"format": "pt"}, "good": entry("U8", 0), "odd": entry(dtype, 1)});
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[7, 9]].concat()
}

#[test]
fn an_entry_that_cannot_be_read_is_refused_only_where_it_is_needed() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("fp8.safetensors"), with_odd_dtype("F8_E8M0")).unwrap();
    fs::write(path("newer.safetensors"), with_odd_dtype("F8_FROM_THE_FUTURE")).unwrap();
    let mut archive = zip::ZipWriter::new(File::create(path("mixed.npz")).unwrap());
    archive.start_file("odd.npy", zip::write::SimpleFileOptions::default()).unwrap();
    let mut strings = fs::read(sample("complex.npy")).unwrap();
    let dtype = strings.windows(3).position(|it| it == b"<c8").unwrap();
    strings[dtype..dtype + 3].copy_from_slice(b"<U2");
    archive.write_all(&strings).unwrap();
    archive.start_file("good.npy", zip::write::SimpleFileOptions::default()).unwrap();
    numpy::write_npy(&mut archive, &vec![7u8].into()).unwrap();
    archive.finish().unwrap();

    for name in ["fp8.safetensors", "newer.safetensors", "mixed.npz"] {
        assert_eq!(read(path(name)).unwrap(), [("good".into(), vec![7u8].into())].into());
        for (declared, loads) in [("good", true), ("odd", false)] {
            let g = Graph::new();
            g.output("y", g.weight(declared, DType::U8, [1]).default(0));
            g.set_weights_file(name);
            save_graph(path("g.ron"), &g, &Tensors::new()).unwrap();
            match load_graph(path("g.ron")) {
                Ok(_) => assert!(loads),
                Err(error) => assert!(!loads && error.to_string().contains("\"odd\": the dtype"), "{error}"),
            }
        }
    }
}

#[test]
fn a_checkpoint_writes_back_what_it_cannot_read_or_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c");
    fs::write(&path, with_odd_dtype("F8_E4M3")).unwrap();
    let checkpoint = Checkpoint::read(&path).unwrap();
    checkpoint.write(&path).unwrap();
    let written = fs::read(&path).unwrap();
    let odd = ::safetensors::SafeTensors::deserialize(&written).unwrap().tensor("odd").unwrap().data().to_vec();
    assert!(odd == [9] && Checkpoint::read(&path).unwrap() == checkpoint);
    assert!(String::from_utf8_lossy(&written).contains(r#""format":"pt""#));

    fs::write(&path, with_odd_dtype("NEW")).unwrap();
    assert!(Checkpoint::read(&path).unwrap().write(&path).unwrap_err().to_string().contains("would be lost"));
}

#[test]
fn other_formats_are_named_and_never_written() {
    let folder = tempfile::tempdir().unwrap();
    let torch = [b"PK\x03\x04", &[0; 26][..], b"archive/data.pkl"].concat();
    for (name, bytes, said) in [
        ("m.pt", &torch[..], "torch.load"),
        ("pytorch_model.bin", &torch, "a PyTorch file"),
        ("m.safetensors", &torch, "a PyTorch file"),
        ("d.CSV", b"1,2\n3,4\n", "numpy.loadtxt"),
        ("d.dat", b"\x89HDF\r\n\x1a\n", "h5py"),
        ("d.h5", b"", "an HDF5 file"),
        ("d.npy", b"PK\x03\x04", "not an .npy file, but an .npz file"),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
        let error = read(folder.path().join(name)).unwrap_err().to_string();
        assert!(error.contains(said) && !error.contains("damaged"), "{error}");
    }
    assert!(load_graph(folder.path().join("m.pt")).unwrap_err().to_string().contains("a PyTorch file, not a graph"));

    // Safetensors under such a name still open.
    let (x, [plain, misnamed]) = (counting(DType::U8), ["x", "x.pt"].map(|name| folder.path().join(name)));
    assert!(write(&misnamed, [("x", &x)]).is_err() && !misnamed.exists());
    write(&plain, [("x", &x)]).unwrap();
    fs::rename(plain, &misnamed).unwrap();
    assert_eq!(read_array(misnamed).unwrap(), x);
}

#[test]
fn a_private_file_is_private_from_its_first_byte() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let staged = Staged::new(&path, |file| {
        assert_eq!(file.as_file().metadata()?.permissions().mode() & 0o077, 0);
        Ok(())
    });
    staged.unwrap().commit().unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_write_clears_what_killed_writers_left_and_spares_living_ones() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    let living = stage_text(&path, "living").unwrap();
    for writer in [1, 5] {
        fs::write(folder.path().join(format!(".m.symfuse-{writer}.tmp")), "abandoned").unwrap();
    }
    write_text(&path, "next").unwrap();
    living.commit().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "living");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn saving_a_graph_replaces_only_weights_that_were_saved_with_one() {
    let folder = tempfile::tempdir().unwrap();
    let [path, beside] = ["m.ron", "m.safetensors"].map(|name| folder.path().join(name));
    let g = Graph::new();
    g.output("y", g.weight("w", DType::U8, [1]));
    let weights = |value: u8| Tensors::from([("w".into(), vec![value].into())]);
    let is_refused = || {
        let before = fs::read(&beside).unwrap();
        save_graph(&path, &g, &weights(1)).is_err() && fs::read(&beside).unwrap() == before
    };
    fs::write(&beside, "unrelated").unwrap();
    assert!(is_refused() && !path.exists());
    write(&beside, &weights(2)).unwrap();
    assert!(is_refused());
    save_graph(&path, &g, &weights(2)).unwrap();

    fs::remove_file(&beside).unwrap();
    for value in [3, 4] {
        save_graph(&path, &g, &weights(value)).unwrap();
        assert_eq!(load_graph(&path).unwrap().1, weights(value));
    }
    // Another tool changes a value and keeps the metadata.
    let mut edited = fs::read(&beside).unwrap();
    *edited.last_mut().unwrap() = 5;
    fs::write(&beside, edited).unwrap();
    assert!(is_refused());
}
