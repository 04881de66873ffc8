//! Depthwise convolutions and those with narrow groups, and the layers around them that keep their channels last.

use symfuse::prelude::*;

use super::{INF, NAN};
use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

/// Images whose channels are last in memory.
fn images<'g>(t: &Case<'g>, dtype: DType, [batch, channels, height, width]: [usize; 4]) -> Tensor<'g> {
    t.random(dtype, [batch, height, width, channels]).permute([0, 3, 1, 2])
}

fn channels_last(x: Tensor<'_>) -> Tensor<'_> {
    x.permute([0, 2, 3, 1])
}

pub fn cases(s: &mut Suite) {
    let few_outputs = |t: &Case<'_>, images: usize| {
        let x = t.random(F16, [images, 30, 31, 64]).permute([0, 3, 1, 2]);
        t.is_right(x.conv(t.random(F16, [3, 64, 3, 3]), t.random(F16, [3]), Conv::new().padding(1)).tanh());
        let planar = t.random(BF16, [images, 48, 30, 31]);
        t.is_right(planar.conv(t.random(BF16, [1, 48, 3, 5]), None, Conv::new().padding([2, 0]).dilation([2, 1])));
    };
    s.twins("few_outputs", move |t| few_outputs(t, 1));
    s.large_twins("few_outputs_of_many_images", move |t| few_outputs(t, 40));
    s.case("windows_of_an_enlarged_image", |t| {
        let x = t.random(F16, [2, 8, 9, 11]);
        let enlarged = [2, 3].into_iter().fold(x, |x, axis| x.take(t.arange(x.dim(axis) * 2).floor_div(2), axis));
        t.is_right(enlarged.conv(t.random(F16, [8, 1, 3, 3]), None, Conv::new().padding(1).groups(8)));
        t.launches(1);
    });
    s.case("depthwise_is_one_launch_with_its_epilogue", |t| {
        let y = images(t, F16, [2, 40, 15, 17]).conv(t.random(F16, [40, 1, 7, 7]), t.random(F16, [40]), Conv::new().groups(40).padding(3));
        t.is_right(channels_last(y.silu()));
        t.launches(1);
    });
    for dtype in [F32, BF16] {
        s.case(format!("depthwise_spacings_in_{dtype}"), move |t| {
            let depthwise = |channels: usize, multiplier: usize, taps: [usize; 2], options: Conv| {
                let weight = t.random(dtype, [channels * multiplier, 1, taps[0], taps[1]]);
                t.is_right(channels_last(images(t, dtype, [2, channels, 13, 19]).conv(weight, None, options.groups(channels))));
            };
            depthwise(72, 1, [3, 3], Conv::new().stride(2).padding(1));
            depthwise(9, 1, [5, 2], Conv::new().dilation([2, 3]).padding([4, 0]).padding_after([1, 2]));
            depthwise(10, 2, [1, 5], Conv::new().stride([3, 1]));
            depthwise(16, 1, [13, 3], Conv::new().stride([1, 4]));
        });
    }
    s.case("depthwise_along_one_axis_at_named_sizes", |t| {
        let x = t.random(F16, (t.size("batch"), t.size("length").hint(100), 24)).t();
        t.is_right(x.conv(t.random(F16, [24, 1, 15]), None, Conv::new().groups(24).padding(7)).t());
        t.at([("batch", 2), ("length", 67)]);
        t.at([("batch", 1), ("length", 1)]);
        t.at([("batch", 0), ("length", 5)]);
    });
    s.case("narrow_groups", |t| {
        for (groups, inputs, outputs, stride) in [(8, 4, 4, 1), (5, 16, 8, 2), (4, 3, 12, 1)] {
            let x = images(t, F16, [2, groups * inputs, 11, 9]);
            let options = Conv::new().groups(groups).stride(stride).padding(1);
            let y = x.conv(t.random(F16, [groups * outputs, inputs, 3, 3]), t.random(F16, [groups * outputs]), options);
            t.is_right(channels_last(y.relu()));
        }
        t.launches(3);
    });
    s.case("a_nan_stays_in_its_group_and_its_windows", |t| {
        let x = t.data(F16, &[1, 6, 6, 16], (0..576).map(|at| if at == 229 { NAN } else if at == 15 { INF } else { 1.0 }));
        for inputs in [1, 4] {
            let options = Conv::new().groups(16 / inputs).padding(1);
            t.as_on_cpu(channels_last(x.permute([0, 3, 1, 2]).conv(t.filled(F16, &[16, inputs, 3, 3], 1), None, options)), Exact);
        }
    });
    s.case("gradients", |t| {
        for inputs in [1, 4] {
            let (x, w) = (t.random(F32, [2, 9, 10, 16]), t.random(F32, [16, inputs, 3, 3]));
            let y = x.permute([0, 3, 1, 2]).conv(w, None, Conv::new().groups(16 / inputs).padding(1));
            y.sin().sum(..).grads(vec![x, w]).into_iter().for_each(|gradient| t.is_right(gradient));
        }
    });
    s.case("gradients_of_filters_are_direct_convolutions_of_bands", |t| {
        let spacings = [(1, [7, 7], 1, 1), (1, [3, 5], 2, 1), (1, [3, 3], 1, 2), (4, [3, 3], 1, 1), (8, [3, 3], 2, 1)];
        for (inputs, [down, along], stride, dilation) in spacings {
            let x = t.random(BF16, (t.size("batch").hint(64), 12, 19, 32));
            let w = t.random(BF16, [32, inputs, down, along]);
            let options = Conv::new().groups(32 / inputs).stride(stride).dilation(dilation).padding(2);
            let y = channels_last(x.permute([0, 3, 1, 2]).conv(w, None, options));
            y.vjp(vec![x, w], t.random(BF16, y.shape())).into_iter().for_each(|gradient| t.is_right(gradient));
        }
        t.at([("batch", 2)]);
        t.at([("batch", 0)]);
    });
    s.case("the_gradient_of_a_filter_cuts_long_rows_into_bands", |t| {
        for (inputs, stride) in [(1, 1), (1, 2), (4, 1)] {
            let w = t.random(F16, [16, inputs, 3, 5]);
            let options = Conv::new().groups(16 / inputs).stride(stride).padding(2);
            let y = channels_last(images(t, F16, [1, 16, 4, 192]).conv(w, None, options));
            t.is_right(y.vjp([w], t.random(F16, y.shape()))[0]);
        }
    });
    s.case("gradients_skip_what_is_not_used", |t| {
        // The first row of the image and the filter of the last channel reach only results that are cut off.
        let x = t.data(F32, &[2, 9, 10, 16], (0..2880).map(|at| if at < 160 { NAN } else { f64::from(at % 7) }));
        let w = t.data(F32, &[16, 1, 3, 3], (0..144).map(|at| if at == 140 { INF } else { f64::from(at % 5) }));
        let y = channels_last(x.permute([0, 3, 1, 2]).conv(w, None, Conv::new().groups(16).padding(1)));
        for gradient in y.slice(1, 2..).slice(3, ..15).sum(..).grads(vec![x, w]) {
            t.as_on_cpu(gradient, Exact);
            t.equals(gradient.isnan().cast(F32).sum(..), [0.0]);
        }
    });
    s.case("narrow_groups_next_to_other_convolutions", |t| {
        let x = images(t, F16, [2, 32, 7, 9]);
        let y = [32, 4, 4, 1, 8].into_iter().fold(x, |x, inputs| {
            x.conv(t.random(F16, [32, inputs, 3, 3]), None, Conv::new().groups(32 / inputs).padding(1))
        });
        t.is_right(channels_last(y));
    });
    s.case("gradients_of_pools_and_gathers_after_a_convolution", |t| {
        let (x, w) = (t.random(F32, [2, 5, 6, 8]), t.random(F32, [8, 8, 4, 4]));
        let y = x.permute([0, 3, 1, 2]).conv_transpose(w, None, Conv::new().stride(2).padding(1));
        let picked = y.avg_pool(Pool::new(5).stride(1).padding(2)).take(t.constant(vec![3i64, 9, 3, -1]), 2);
        picked.sin().sum(..).grads(vec![x, w]).into_iter().for_each(|gradient| t.is_right(gradient));
    });
    s.case("norms_and_resizes_after_a_convolution", |t| {
        let x = t.random(F16, (t.size("batch").hint(2), 8, 12, 10)).conv(t.random(F16, [32, 8, 3, 3]), None, Conv::new().padding(1));
        let normalised = x.group_norm(8, t.random(F16, [32]), None, 1e-5).silu();
        let doubled = normalised.take(t.arange(24).floor_div(2), 2).instance_norm(None, None, 1e-5);
        t.is_right(doubled.conv(t.random(F16, [8, 32, 1, 1]), None, Conv::new()));
    });
}
