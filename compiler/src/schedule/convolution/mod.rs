//! Schedules depthwise convolutions, and those with a few channels to a group, which would leave a matmul's tile empty.
//!
//! A block stages a tile of the image and its filters in shared memory. A thread then computes a strip of adjacent pixels,
//! whose windows overlap: for 7 taps and a strip of 8, it reads 14 pixels of a row where separate windows would read 56.

mod few_windows;
mod tile;

use tile::{ConvolutionTile, Tiled};

use super::{Builder, COLUMN, INNER, Instance, Job, PART, ROW, Slot, Task, Template, parameters, vector_element};
use crate::dtype::DType;
use crate::patterns::{Channels, DirectConvolution, Slide};
use crate::scalar::Variable;
use crate::size::{Shape, Size};

parameters! {
    struct Direct for Template::new("convolution/direct") => {
        /// Down the image, and along its rows.
        down: TiledAxis,
        along: TiledAxis,
        strip: u32,
        /// The channels of the result and of a block's tile, and the adjacent ones that a thread has.
        channels: u32,
        tile_channels: u32,
        vector_width: u32,
        /// Those that a group reads and writes. In a depthwise convolution there is none of either.
        group: Option<Group>,
        input_width: u32,
        image: StagedImage,
        filters: StagedFilters,
        guard: Option<Variable>,
        /// Does the rest of the fusion with `results`, for vector `inner` of the pixel at `row` and `column`.
        epilogue: Slot,
    }

    struct TiledAxis => {
        windows: Size,
        /// The length of the padded image.
        reach: Size,
        taps: u32,
        stride: u32,
        dilation: u32,
        /// The windows of a tile, and the pixels that they cover.
        tile: u32,
        halo: u32,
    }

    struct Group => {
        inputs: u32,
        outputs: u32,
    }

    struct StagedImage => {
        dtype: DType,
        /// Those of the whole image, and those that are staged.
        channels: u32,
        tile_channels: u32,
        vector_width: u32,
        pitch: u32,
        /// Sets `elements` to vector `inner` of the pixel at `row` and `column`.
        work: Slot,
    }

    struct StagedFilters => {
        offset: u32,
        terms: u32,
        pitch: u32,
        /// Sets `elements` to term `row` of the filters of vector `inner`.
        work: Slot,
    }
}

impl TiledAxis {
    fn new(slide: &Slide, tile: u32) -> TiledAxis {
        let Slide { taps, stride, dilation, .. } = *slide;
        TiledAxis {
            windows: slide.windows.clone(),
            reach: slide.reach(),
            taps,
            stride,
            dilation,
            tile,
            halo: slide.span(tile),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvolutionStrategy {
    Tiled(ConvolutionTile),
    FewWindows,
}

pub fn candidates(job: Job<'_>, convolution: &DirectConvolution) -> Vec<ConvolutionStrategy> {
    if convolution.has_few_windows() {
        return vec![ConvolutionStrategy::FewWindows];
    }
    tile::candidates(job, convolution).into_iter().map(ConvolutionStrategy::Tiled).collect()
}

/// The number of images, and an index into the terms for the start of image `PART`.
fn of_image(builder: &Builder<'_>, convolution: &DirectConvolution) -> (Size, Vec<Size>) {
    let terms = &builder.core()[convolution.windows].ty.shape;
    let images = terms.select(&convolution.batch_axes);
    let mut origin = vec![Size::ZERO; terms.len()];
    let own = images.unflatten(&Size::index(PART, &images.elements()));
    convolution.batch_axes.iter().zip(own).for_each(|(&axis, at)| origin[axis] = at);
    (images.elements(), origin)
}

/// The template's name for the factor whose zeros guard their terms, if either does.
fn guard(convolution: &DirectConvolution) -> Option<Variable> {
    convolution.guard.map(|factor| Variable::new(if factor == convolution.windows { "pixel" } else { "weight" }))
}

/// The rest of the fusion, for `results`. Also returns their number in all the `images`.
fn epilogue(
    builder: &mut Builder<'_>,
    convolution: &DirectConvolution,
    images: &Size,
    vector_width: u32,
) -> (Slot, Size) {
    let [down, along] = &convolution.slides;
    let channels = convolution.channels();
    let result = Shape::from([images.clone(), down.windows.clone(), along.windows.clone(), channels.into()]);
    let pixel = [Size::index(PART, images), Size::index(ROW, &down.windows), Size::index(COLUMN, &along.windows)];
    let position = result.flatten(&[&pixel[..], &[channel(channels, vector_width)]].concat());
    builder.accumulators = vec![builder.variable(element_of("results", vector_width), DType::F32)];
    // The sum counts as one operation for each result already.
    builder.flops = result.elements() * (2 * convolution.terms() - 1);
    (Slot::new(vector_width).store(builder.stores_at(&position)), result.elements())
}

pub fn build(mut builder: Builder<'_>, convolution: &DirectConvolution, strategy: ConvolutionStrategy) -> Vec<Task> {
    let ConvolutionStrategy::Tiled(tile) = strategy else { return few_windows::build(builder, convolution) };
    let tiled = Tiled::new(builder.job, convolution, tile);
    let [down, along] = &convolution.slides;
    let (images, origin) = of_image(&builder, convolution);
    let image_parameters = stage_image(&mut builder, &tiled, origin.clone());
    let filters = stage_filters(&mut builder, &tiled, origin);
    builder.share_reads();

    let (vector_width, channels) = (tiled.vector_width(), convolution.channels());
    let (epilogue, results) = epilogue(&mut builder, convolution, &images, vector_width);
    let group = Group { inputs: convolution.inputs.count, outputs: convolution.outputs.count };
    let parameters = Direct {
        down: TiledAxis::new(down, tile.rows),
        along: TiledAxis::new(along, tiled.columns()),
        strip: tile.strip,
        channels,
        tile_channels: tile.channels,
        vector_width,
        group: convolution.is_grouped().then_some(group),
        input_width: tiled.input_width(),
        image: image_parameters,
        filters,
        guard: guard(convolution),
        epilogue,
    };
    let instance = Instance { shared_bytes: tiled.shared_bytes(), pointwise: true, ..Instance::of(parameters) };
    vec![builder.finish(instance, images * tiled.blocks(), tiled.threads(), &results)]
}

fn stage_image(builder: &mut Builder<'_>, tiled: &Tiled<'_>, mut index: Vec<Size>) -> StagedImage {
    let convolution = tiled.convolution;
    let vector_width = tiled.load_width();
    for (slide, var) in convolution.slides.iter().zip([ROW, COLUMN]) {
        slide.seek_pixel(&mut index, Size::index(var, &slide.reach()));
    }
    seek_channel(&mut index, [convolution.groups, convolution.inputs], &channel(tiled.image_channels(), vector_width));
    let value = builder.lowering.read(convolution.windows, &index);
    StagedImage {
        dtype: tiled.dtype,
        channels: tiled.image_channels(),
        tile_channels: tiled.staged_channels(),
        vector_width,
        pitch: tiled.pitch(),
        work: Slot::new(vector_width).assign(element_of("elements", vector_width), value),
    }
}

/// The terms go by `[inputs, taps..]`, as filters usually lie in memory.
fn stage_filters(builder: &mut Builder<'_>, tiled: &Tiled<'_>, mut index: Vec<Size>) -> StagedFilters {
    let convolution = tiled.convolution;
    let vector_width = tiled.vector_width();
    let [down, along] = &convolution.slides;
    let terms: Shape = [convolution.inputs.count, down.taps, along.taps].map(Size::from).into();
    let term = terms.unflatten(&Size::index(ROW, &terms.elements()));
    convolution.inputs.axis.into_iter().for_each(|axis| index[axis] = term[0].clone());
    down.seek_tap(&mut index, term[1].clone());
    along.seek_tap(&mut index, term[2].clone());
    seek_channel(&mut index, [convolution.groups, convolution.outputs], &channel(convolution.channels(), vector_width));
    let value = builder.lowering.read(convolution.filters, &index);
    StagedFilters {
        offset: tiled.filter_offset(),
        terms: convolution.terms(),
        pitch: tiled.filter_pitch(),
        work: Slot::new(vector_width).assign(element_of("elements", vector_width), value),
    }
}

/// An arbitrary element of vector `INNER` of so many `channels`.
fn channel(channels: u32, vector_width: u32) -> Size {
    vector_element(INNER, &(channels / vector_width).into(), vector_width)
}

/// Sets the group of `index`, and the channel within it, from a `channel` of all the groups.
fn seek_channel(index: &mut [Size], [groups, within]: [Channels; 2], channel: &Size) {
    let (group, rest) = channel.div_mod(&within.count.into());
    groups.axis.into_iter().for_each(|axis| index[axis] = group.clone());
    within.axis.into_iter().for_each(|axis| index[axis] = rest.clone());
}

/// The current element of the template's `array`. A slot of single elements has no loop over them.
fn element_of(array: &'static str, vector_width: u32) -> Variable {
    if vector_width > 1 { Variable::new(array).at_element() } else { Variable::new(array).index(0) }
}
