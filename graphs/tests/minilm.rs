//! MiniLM, with its real weights, gives the answers of another implementation. The first run downloads it twice,
//! as a checkpoint and as an ONNX file, 91 MB each.

use std::sync::LazyLock;

use serde::Deserialize;
use symfuse::files::{self, Tensors};
use symfuse::prelude::*;
use symfuse::{Target, onnx};
use symfuse_models::{checkpoint, hub, sentences};

#[derive(Deserialize)]
struct Known {
    model: String,
    input_ids: Vec<Vec<i64>>,
    attention_mask: Vec<Vec<i64>>,
    embedding_first8: Vec<Vec<f32>>,
    cosine: Vec<Vec<f32>>,
}

static KNOWN: LazyLock<Known> = LazyLock::new(|| serde_json::from_str(include_str!("minilm.json")).unwrap());

fn minilm(device: Device) -> (Graph, Program) {
    let model = sentences::Model::read(&KNOWN.model).unwrap();
    assert_eq!(model.max_length, 256);
    let (graph, weights) = (model.graph(F32), hub::file(&KNOWN.model, "model.safetensors").unwrap());
    let mut program = device.compile(&graph).unwrap();
    checkpoint::load(&mut program, &graph, &files::read(weights).unwrap(), "bert.").unwrap();
    (graph, program)
}

/// Checks the embeddings of the first `batch` sentences, cut to `length` tokens, which must remove only padding.
fn check(program: &Program, batch: usize, length: usize) {
    let [ids, mask] = [&KNOWN.input_ids, &KNOWN.attention_mask].map(|rows| {
        Array::new([batch, length], rows[..batch].iter().flat_map(|row| row[..length].to_vec()).collect::<Vec<_>>())
            .unwrap()
    });
    let outputs = program.run([("input_ids", &ids), ("attention_mask", &mask)]).unwrap();
    for (name, width, known) in [("embeddings", 384, &KNOWN.embedding_first8), ("cosine", batch, &KNOWN.cosine)] {
        assert_eq!(outputs[name].shape(), [batch, width]);
        for (row, known) in outputs[name].as_slice::<f32>().unwrap().chunks(width).zip(known) {
            assert!(row.iter().zip(known).all(|(a, b)| (a - b).abs() < 1e-4), "{name}: {row:?} is not {known:?}");
        }
    }
}

#[test]
fn on_cpu() {
    let (_, program) = minilm(Device::cpu());
    check(&program, 3, 15);
    check(&program, 1, 10);
}

#[test]
fn on_emulated() {
    check(&minilm(Device::emulated().unwrap()).1, 3, 15);
}

#[test]
fn through_ron() {
    let (graph, program) = minilm(Device::cpu());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("minilm.ron");
    files::save_graph(&path, &graph, &checkpoint::weights(&program).unwrap()).unwrap();

    let (graph, weights) = files::load_graph(&path).unwrap();
    let mut program = Device::cpu().compile(&graph).unwrap();
    weights.iter().for_each(|(name, array)| program.set(name, array).unwrap());
    check(&program, 3, 15);
}

/// The exported encoder, with the same inputs and pooling as the model that is built in the DSL.
fn exported() -> (Graph, Tensors) {
    let model = onnx::load(hub::file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").unwrap()).unwrap();
    let g = Graph::new();
    let shape = [g.size("batch"), g.size("length")];
    let [ids, mask] = ["input_ids", "attention_mask"].map(|name| g.input(name, I64, shape));
    let inputs = [("input_ids", ids), ("attention_mask", mask), ("token_type_ids", g.zeros(I64, shape))];
    let tokens = g.call(&model.graph, inputs).output("last_hidden_state");
    let pooled = mask.cast(Bool).unsqueeze(-1).select(tokens, 0).sum(1);
    let embeddings = pooled / pooled.norm_keepdims(-1);
    g.output("embeddings", embeddings);
    g.output("cosine", embeddings.matmul(embeddings.t()));
    (g, model.weights)
}

#[test]
fn from_onnx() {
    let (graph, weights) = exported();
    let mut program = Device::cpu().compile(&graph).unwrap();
    weights.iter().for_each(|(name, array)| program.set(name, array).unwrap());
    check(&program, 3, 15);
    check(&program, 1, 10);

    let sizes = Sizes::from([("batch".into(), 8), ("length".into(), 128)]);
    let plan = |graph| symfuse::explain(graph, &Options::default(), &Target::typical(90).unwrap(), &sizes).unwrap();
    let written = minilm(Device::cpu()).0;
    let (imported, written) = (plan(&graph), plan(&written));
    assert!(imported.launches * 10 <= written.launches * 11, "from ONNX, {imported}\nfrom the DSL, {written}");
}
