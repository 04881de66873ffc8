//! Sums that a matmul makes on its way: the statistics of a batch norm, and the gradient of a bias.

use symfuse::prelude::*;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    for (dtype, outputs) in [(BF16, 72), (F16, 64), (BF16, 20)] {
        s.twins(format!("statistics_of_{outputs}_channels_of_{dtype}"), move |t| {
            let x = t.random(dtype, (t.size("batch").hint(5), 12, 12, 16)).permute([0, 3, 1, 2]);
            let y = x.conv(t.random(dtype, [outputs, 16, 3, 3]), t.random(dtype, [outputs]), Conv::new().padding(1));
            let [mean, variance] = [0.0, 1.0].map(|value| t.full(F32, [outputs], value));
            y.batch_norm_training(mean, variance, None, None, 0.1, 1e-5).into_iter().for_each(|y| t.is_right(y));
            [5, 1].into_iter().for_each(|batch| t.at([("batch", batch)]));
        });
    }
    for (dtype, [rows, inputs, outputs]) in [(BF16, [4100, 72, 520]), (F16, [10_050, 264, 200])] {
        s.large_twins(format!("the_gradient_of_a_bias_of_{outputs}"), move |t| {
            let (x, [dy, other]) = (t.random(dtype, [rows, inputs]), [(); 2].map(|()| t.random(dtype, [rows, outputs])));
            let on_the_left = [dy.t().cast(F32).matmul(x.cast(F32)), dy.cast(F32).sum(0)];
            on_the_left.into_iter().chain([x.t().matmul(other), other.sum(0)]).for_each(|y| t.is_right(y));
        });
    }
    s.large_twins("two_sums_of_one_operand", |t| {
        let (x, dy) = (t.random(BF16, [4100, 72]), t.random(BF16, [4100, 520]));
        [x.t().matmul(dy), dy.sum(0), dy.cast(F32).t().sum(1)].into_iter().for_each(|y| t.is_right(y));
    });
    for dtype in [BF16, F16] {
        s.case(format!("a_variance_of_{dtype}_does_not_cancel"), move |t| {
            // The columns are 100 and its neighbour in turn, and 100 throughout.
            let x = t.data(dtype, &[1024, 2], (0..2048).map(|at| if at % 4 == 0 { 100.5 } else { 100.0 }));
            t.equals(x.cast(F32).var(0), [0.0625, 0.0]);
        });
    }
}
