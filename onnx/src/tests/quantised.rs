//! The operators and types of quantised language models. `tests/conformance/language_operators.py` has many more.

use super::*;

#[test]
fn four_bit_weights_stay_packed() {
    let stored = [("w", Array::from(vec![0x7fu8; 2048])), ("s", Array::from(0.5f32))];
    let mut model = model(&[("x", DType::F32, "1 2048")], &stored, nodes("d = DequantizeLinear w s; y = MatMul x d"));
    let packed = &mut model.graph.as_mut().unwrap().initializers[0];
    (packed.data_type, packed.dims) = (22, vec![2048, 2]);
    let imported = import(&model, &[]).unwrap();
    assert_eq!(imported.weights["w"].as_bytes().len(), 2048);
    assert_eq!(run(&imported, &[("x", floats(&[1, 2048], &[1.0; 2048]))]), Ok(floats(&[1, 2], &[-1024.0, 7168.0])));

    model.graph.as_mut().unwrap().nodes = nodes("y = Neg w");
    refusal(import(&model, &[]), &["elements of 2 or 4 bits can only be"]);
}

#[test]
fn a_matrix_of_n_bits_has_a_scale_for_each_block_and_its_zero_in_the_middle() {
    let stored = [("w", Array::new([1, 2, 8], vec![0x9au8; 16]).unwrap()), ("s", floats(&[2], &[1.0, 10.0]))];
    let product = node("y = com.microsoft.MatMulNBits x w s", [int("K", 32), int("N", 1), int("block_size", 16)]);
    let imported = import(&model(&[("x", DType::F32, "1 32")], &stored, vec![product]), &[]).unwrap();
    let expected = (0..32).map(|at| (at * (2 - at % 2) * if at < 16 { 1 } else { 10 }) as f32).sum();
    assert_eq!(run(&imported, &[("x", counting(&[1, 32]))]), Ok(floats(&[1, 1], &[expected])));
}

#[test]
fn each_sequence_attends_to_its_own_part_of_the_cache() {
    let inputs = [("q", DType::F32, "2 1 1"), ("past", DType::F32, "2 1 cached 1"), ("lengths", DType::I32, "2")];
    let heads = [int("num_heads", 1), int("kv_num_heads", 1)];
    let attention = node("y = com.microsoft.GroupQueryAttention q q q past past lengths total", heads);
    let imported = import(&model(&inputs, &[("total", Array::from(4i32))], vec![attention]), &[]).unwrap();
    let past = floats(&[2, 1, 3, 1], &[1.0, 2.0, 5.0, 6.0, 100.0, 100.0]);
    let given = [("q", floats(&[2, 1, 1], &[0.0; 2])), ("past", past), ("lengths", Array::from([3i32, 1]))];
    assert_eq!(run(&imported, &given), Ok(floats(&[2, 1, 1], &[2.0, 3.0])));
}

#[test]
fn codes_that_straddle_bytes_are_packed_from_the_low_end() {
    let codes = Array::from([0u8, 1, 2, 3, 4, 5, 6, 7]);
    let through = |nodes| {
        let imported = import(&model(&[("x", DType::U8, "8")], &[("count", Array::from(8i64))], nodes), &[]);
        run(&imported.unwrap(), &[("x", codes.clone())])
    };
    assert_eq!(through(vec![node("y = Pack x", [int("bits", 3)])]), Ok(Array::from([136u8, 198, 250])));
    let both = vec![node("p = Pack x", [int("bits", 3)]), node("y = Unpack p count", [int("bits", 3)])];
    assert_eq!(through(both), Ok(codes.clone()));
}
