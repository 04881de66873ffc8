//! Compound operations of halves, whose intermediates would overflow or round where their results do not.

use symfuse::prelude::*;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    // Each sum of products is 80,000.
    s.case("a_bias_joins_the_accumulator", |t| {
        let (x, bias) = (|| t.filled(F16, &[2, 128, 3], 25), t.filled(F16, &[8], -60000));
        t.equals(x().t().linear(t.filled(F16, &[8, 128], 25), bias), [20000; 48]);
        t.equals(x().conv(t.filled(F16, &[8, 64, 1], 50), bias, Conv::new().groups(2)), [20000; 48]);
        let spread = x().conv_transpose(t.filled(F16, &[128, 8, 1], 25), bias, Conv::new());
        t.equals(spread, [20000; 48]);
    });
    s.trap("a_quotient_is_truncated_before_it_is_rounded", |t| {
        t.equals(t.list(F16, [2048]).trunc_div(t.list(F16, [1.000_976_562_5])), [2046]);
        t.equals(t.list(BF16, [251]).trunc_div(t.list(BF16, [1.5])), [167]);
        t.equals(t.list(F16, [2042]).trunc_div(t.list(F16, [1.5])), [1361]);
        t.equals(t.list(F16, [2041]).trunc_div(t.list(F16, [1.5])), [1360]);
    });
    s.trap("a_slope_is_not_rounded", |t| t.equals(t.list(F16, [-32768]).leaky_relu(0.5f64.powi(30)), [-0.5f64.powi(15)]));
}
