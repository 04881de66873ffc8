//! Schedules a direct convolution with a few large windows, as the gradient of a filter is. Nothing is staged: a thread streams
//! along the rows of its taps, and keeps the sums of a whole row of windows.

use super::{TiledAxis, channel, element_of, epilogue, guard, of_image, seek_channel};
use crate::patterns::{DirectConvolution, FEW_WINDOWS_VECTOR};
use crate::scalar::Variable;
use crate::schedule::{Builder, COLUMN, Instance, ROW, Slot, Task, Template, parameters};
use crate::size::Size;

const THREADS: u32 = 128;
/// The most pixels that a thread holds at once.
const MAX_SPAN: u32 = 14;

parameters! {
    struct FewWindows for Template::new("convolution/few_windows") => {
        down: TiledAxis,
        along: TiledAxis,
        parts: Size,
        /// The adjacent parts that have the same filters.
        sharing: Size,
        vectors: u32,
        vector_width: u32,
        /// The taps of a row that a thread takes at once, and the pixels that those reach.
        strip: u32,
        span: u32,
        /// The channels of the image that a thread reads.
        input_width: u32,
        /// Each sets `elements`, for the pixel or the tap at `row` and `column`.
        image: Slot,
        filters: Slot,
        guard: Option<Variable>,
        /// Does the rest of the fusion with `results`, for vector `inner` of the window at `row` and `column`.
        epilogue: Slot,
    }
}

pub fn build(mut builder: Builder<'_>, convolution: &DirectConvolution) -> Vec<Task> {
    let core = builder.core();
    let [down, along] = &convolution.slides;
    let (parts, origin) = of_image(&builder, convolution);
    let windows = along.windows.as_constant().unwrap_or(1) as u32;
    let span = |strip: u32| (windows - 1) * along.stride + (strip - 1) * along.dilation + 1;
    let strips = (1..=8).rev().filter(|&strip| strip == 1 || span(strip) <= MAX_SPAN);
    let strip = strips.min_by_key(|&strip| along.taps.div_ceil(strip) * (span(strip) + strip * windows)).unwrap_or(1);

    let own = channel(convolution.channels(), FEW_WINDOWS_VECTOR);
    let [mut pixel, mut tap] = [origin.clone(), origin];
    for (slide, var) in convolution.slides.iter().zip([ROW, COLUMN]) {
        slide.seek_pixel(&mut pixel, Size::index(var, &slide.reach()));
        slide.seek_tap(&mut tap, Size::index(var, &slide.taps.into()));
    }
    let input_width = if convolution.is_grouped() { 1 } else { FEW_WINDOWS_VECTOR };
    let mut read = |node, mut index: Vec<Size>, width| {
        seek_channel(&mut index, [convolution.groups, convolution.outputs], &own);
        Slot::new(width).assign(element_of("elements", width), builder.lowering.read(node, &index))
    };
    let (image, filters) =
        (read(convolution.windows, pixel, input_width), read(convolution.filters, tap, FEW_WINDOWS_VECTOR));
    builder.share_reads();
    let (epilogue, results) = epilogue(&mut builder, convolution, &parts, FEW_WINDOWS_VECTOR);

    let shared = convolution.batch_axes.last().filter(|&&axis| !core.varies(&core.element(convolution.filters), axis));
    let vectors = convolution.channels() / FEW_WINDOWS_VECTOR;
    let blocks = (&parts * &down.windows * vectors).ceil_div(&THREADS.into());
    let parameters = FewWindows {
        down: TiledAxis::new(down, 1),
        along: TiledAxis::new(along, windows),
        parts,
        sharing: shared.map_or(Size::ONE, |&axis| core[convolution.windows].ty.shape[axis].clone()),
        vectors,
        vector_width: FEW_WINDOWS_VECTOR,
        strip,
        span: span(strip),
        input_width,
        image,
        filters,
        guard: guard(convolution),
        epilogue,
    };
    vec![builder.finish(Instance { pointwise: true, ..Instance::of(parameters) }, blocks, THREADS, &results)]
}
