//! Layers, shared weights, accumulation, schedules, loss scaling, evaluation and base checkpoints.

use symfuse::Result;
use symfuse::prelude::*;

fn names(tensors: Vec<Tensor<'_>>) -> Vec<String> {
    tensors.into_iter().filter_map(Tensor::name).collect()
}

/// The value of a weight that starts at 0, after each run in which its gradient is the next of `gradients`.
fn descent(optimizer: fn(&Graph) -> Optimizer<'_>, dtype: DType, gradients: &[f32]) -> Result<Vec<f32>> {
    let g = Graph::new();
    let w = g.variable("w", F32, ()).init(Init::Zeros);
    optimizer(&g).minimize((w.cast(dtype) * g.input("slope", F32, ()).cast(dtype)).cast(F32));
    g.output("w", w);
    let program = Device::cpu().compile(&g)?;
    let step =
        |&slope: &f32| program.run([("slope", &Array::from(slope))]).and_then(|_| Ok(program.get("w")?.item()?));
    gradients.iter().map(step).collect()
}

#[test]
fn accumulation_steps_by_the_mean_and_the_schedule_counts_steps() -> Result<()> {
    assert_eq!(
        descent(
            |_| Optimizer::sgd(1.0).accumulate(2).schedule(Schedule::stepwise(1, 0.5)),
            F32,
            &[1.0, 3.0, 4.0, 12.0]
        )?,
        [0.0, -2.0, -2.0, -6.0]
    );
    assert_eq!(
        descent(|_| Optimizer::sgd(1.0).schedule(Schedule::linear(4).warmup(2).floor(0.5)), F32, &[1.0; 6])?,
        [0.0, -0.5, -1.5, -2.25, -2.75, -3.25]
    );
    Ok(())
}

#[test]
fn a_scaled_loss_skips_a_step_that_overflows_and_then_goes_on() -> Result<()> {
    assert_eq!(descent(|_| Optimizer::sgd(1.0).loss_scale(32768.0), F16, &[1.0, 2.0, 2.0])?, [-1.0, -1.0, -3.0]);
    Ok(())
}

#[test]
fn evaluation_shares_the_variables_and_changes_none() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [4, 2]);
    let y = nn::linear("head", 1).apply(nn::batch_norm("norm").apply(x).dropout(0.5));
    let y = y.attention_with(y, y, Attention::new().factors(g.attention_dropout(F32, [4, 4], 0.5, None)));
    assert_eq!(names(g.variables_under("head.")), ["head.weight", "head.bias"]);
    Optimizer::sgd(g.input("rate", F32, ())).minimize(y.square().mean(..));
    g.output("y", y);

    let (training, mut evaluation) = (Device::cpu().compile(&g)?, Device::cpu().compile(&g.for_evaluation()?)?);
    evaluation.share(&training)?;
    let batch = Array::new([4, 2], vec![1f32, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0, 34.0])?;
    let evaluate = || evaluation.run([("x", &batch)]).map(|outputs| outputs["y"].clone());
    let before = evaluate()?;
    assert_eq!(evaluate()?, before);
    training.run([("x", &batch), ("rate", &Array::from(0.1f32))])?;
    assert_ne!(evaluate()?, before);
    Ok(())
}

#[test]
fn a_base_checkpoint_loads_in_another_dtype_under_new_adapters() -> Result<()> {
    let g = Graph::new();
    let parts = [g.weight("base", BF16, [2]).cast(F32), g.variable("adapter", F32, [2]).init(Init::Ones)];
    g.output("y", parts.into_iter().sum::<Tensor<'_>>() / parts[0].dim(0));
    let mut program = Device::cpu().compile(&g)?;
    let wrong = program.load_base(&[("base".into(), Array::from([1f32; 3]))].into()).unwrap_err().to_string();
    assert!(wrong.contains("\"base\"") && wrong.len() < 400, "{wrong}");
    assert_eq!(program.load_base(&[("base".into(), Array::from([1f32, 3.0]))].into())?, ["adapter"]);
    assert_eq!(program.run(NO_INPUTS)?["y"], Array::from([1f32, 2.0]));
    Ok(())
}
