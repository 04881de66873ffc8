//! Fourier transforms of every kind of length.

use symfuse::prelude::*;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    s.case("known_values", |t| {
        let spectrum = t.list(F32, [1, 2, 3, 4]).fft(0);
        t.equals(spectrum.real(), [10, -2, -2, -2]);
        t.equals(spectrum.imag() + 0.0, [0, 2, 0, -2]);
    });
    // The first frequency and the Nyquist frequency are their own conjugates, so NumPy ignores their imaginary parts.
    s.trap("irfft_ignores_what_no_real_signal_has", |t| {
        for ignored in [f64::NAN, f64::INFINITY, 1e30] {
            let spectrum = t.complex(t.list(F32, [10, -2, -2]), t.list(F32, [ignored, 2.0, ignored]));
            t.equals(spectrum.irfft(0), [1, 2, 3, 4]);
            for length in [7, 16, 97] {
                let constant = t.complex(t.list(F32, [length, 0]), t.list(F32, [ignored, 0.0]));
                t.equals((constant.irfft_with(0, length) - 1.0).abs().lt(1e-5).all(..), [true]);
            }
        }
    });
    // Powers of two, mixed radices and primes, with a batch that does not fill its last block.
    for length in [1, 2, 12, 64, 97, 210] {
        s.case(format!("of_length_{length}"), move |t| {
            t.is_right(t.random(C64, [3, length]).fft(1));
            t.is_right(t.random(F64, [length, 5]).rfft(0));
            t.options(|options| options.libraries = false);
        });
    }
    s.case("of_a_named_length", |t| {
        let x = t.random(F32, (t.size("rows"), t.size("n")));
        t.is_right(x.rfft(1));
        t.equals((x.rfft([0, 1]).irfft_with([0, 1], x.dim(1)) - x).abs().lt(1e-4).all(..), [true]);
        [(2, 16), (3, 31), (1, 1), (5, 100)].into_iter().for_each(|(rows, n)| t.at([("rows", rows), ("n", n)]));
    });
    s.case("of_no_rows", |t| t.is_right(t.random(C64, [0, 8]).fft(1)));
    s.case("convolve_and_have_gradients", |t| {
        let [signal, kernel] = [(); 2].map(|()| t.random(F32, [2, 48]));
        let smoothed = (signal.rfft(1) * kernel.rfft(1)).irfft(1);
        t.is_right(smoothed);
        t.is_right(smoothed.tanh().sum(..).grad(kernel));
    });
    for libraries in [true, false] {
        for length in [1000, 1024, 4099, 1 << 14, 100_003, 3 << 17] {
            s.case(format!("of_length_{length}_{}_libraries", if libraries { "with" } else { "without" }), move |t| {
                t.is_right(t.random(C64, [3, length]).fft(1));
                t.is_right(t.random(C128, [length, 2]).ifft(0));
                t.is_right(t.random(F32, [2, length]).rfft(1).irfft_with(1, length));
                t.options(|options| options.libraries = libraries);
            })
            .too_large_for(if length == 100_003 && !libraries { &["cpu", "emulated"] } else { &["cpu", "emulated", "assemble"] });
        }
    }
    s.case("longer_than_a_block_holds", |t| {
        t.is_right(t.random(C64, [1 << 14]).fft(0));
        t.is_right(t.random(F32, [8209]).rfft(0));
        t.options(|options| options.libraries = false);
    });
}
