//! Recognises a sum over windows that no matmul suits: a depthwise convolution, or one with a few channels to a group.
//!
//! Its terms are `windows * filters`, with the axes `[batch.., positions.., groups, outputs, taps.., inputs]`. There are one
//! or two positions, and a depthwise one has neither outputs nor inputs. The channels come last in the result.
//!
//! The windows are a view in which position `p` and tap `t` occur only as `p * stride + t * dilation`. So an element of the
//! padded image is an element of that view, with one of the two standing for the sum and the other held still.

use super::GuardedProduct;
use crate::dtype::DType;
use crate::ir::{Casts, Core, Kind, NodeId, Users, View};
use crate::scalar::Reducer;
use crate::size::{Size, Var};

const MAX_STRIDE: i64 = 4;
const MAX_DILATION: i64 = 16;
/// With fewer channels than this, a vector is better laid along the positions.
const MIN_CHANNELS: u32 = 8;
/// The most elements of the image, and of the filters, that the smallest tile may need in shared memory.
const MAX_TILE_ELEMENTS: i64 = 4096;
const MAX_FILTER_ELEMENTS: i64 = 8192;
/// The fewest windows that a thread has along a row.
pub const MIN_STRIP: u32 = 4;
/// With a few large windows, the channels that a thread has, and the most pixels that a row of windows may start in.
pub const FEW_WINDOWS_VECTOR: u32 = 4;
const MAX_FEW_WINDOWS: i64 = 13;

/// A convolution that is computed tap by tap.
#[derive(Debug, PartialEq)]
pub struct DirectConvolution {
    /// The sum.
    pub node: NodeId,
    /// The factors of its terms.
    pub windows: NodeId,
    /// The other one.
    pub filters: NodeId,
    /// Which of the two is a cotangent whose zeros [guard](GuardedProduct) their terms, if either is.
    pub guard: Option<NodeId>,
    /// The product, and the casts and views between it and the two tensors. None of them is ever stored.
    pub interior: Vec<NodeId>,
    /// The axes of the terms that count the images.
    pub batch_axes: Vec<usize>,
    /// Down the image, and along its rows.
    pub slides: [Slide; 2],
    /// The groups. In a depthwise convolution each channel is one.
    pub groups: Channels,
    /// The channels that a group writes.
    pub outputs: Channels,
    /// The channels that it reads.
    pub inputs: Channels,
    /// Whether the images have filters of their own.
    has_own_filters: bool,
}

/// An axis of the terms that counts channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Channels {
    /// There is none if the count is always 1.
    pub axis: Option<usize>,
    /// Its extent.
    pub count: u32,
}

/// How the windows move along one axis of the image.
#[derive(Clone, Debug, PartialEq)]
pub struct Slide {
    /// The axes of the terms for the position and the tap. A convolution along rows alone has none down the image.
    axes: Option<[usize; 2]>,
    /// The number of windows.
    pub windows: Size,
    /// The taps of each.
    pub taps: u32,
    /// The distance between windows.
    pub stride: u32,
    /// The distance between taps.
    pub dilation: u32,
    /// Whether the taps run backwards, as they do in a gradient.
    is_flipped: bool,
}

impl DirectConvolution {
    /// The convolution that `id` is the sum of, if it is one.
    pub fn of(core: &Core, users: &Users, id: NodeId) -> Option<DirectConvolution> {
        let (Kind::Reduce(Reducer::Sum, reduced), &[terms]) = (&core[id].kind, &core[id].args[..]) else { return None };
        let product = &GuardedProduct::of(core, terms)?;
        let [first, second] = product.factors;
        (core[id].ty.dtype == DType::F32 && users.only(terms).is_some()).then_some(())?;
        let mut readings = [[first, second], [second, first]].into_iter().flat_map(|factors| {
            [false, true].into_iter().map(move |is_grouped| Reading { core, id, reduced, product, factors, is_grouped })
        });
        let found = readings.find_map(|reading| reading.convolution())?;
        ((found.has_few_windows() || found.fits_a_tile()) && !found.interior.iter().any(|&node| users.is_result(node)))
            .then_some(found)
    }

    /// Whether a group has channels of its own to sum over.
    pub fn is_grouped(&self) -> bool {
        self.inputs.axis.is_some()
    }

    /// The channels of the result.
    pub fn channels(&self) -> u32 {
        self.groups.count * self.outputs.count
    }

    /// The terms of each sum.
    pub fn terms(&self) -> u32 {
        self.slides[0].taps * self.slides[1].taps * self.inputs.count
    }

    /// Whether a thread can keep a whole row of windows, as in the gradient of a filter.
    pub fn has_few_windows(&self) -> bool {
        let is_few = |slide: &Slide| {
            let starts = slide.windows.as_constant().map(|windows| (windows - 1) * i64::from(slide.stride));
            starts.is_some_and(|starts| (0..MAX_FEW_WINDOWS).contains(&starts)) && !slide.is_flipped
        };
        self.has_own_filters
            && self.slides.iter().all(is_few)
            && self.inputs.count == 1
            && self.channels().is_multiple_of(FEW_WINDOWS_VECTOR)
    }

    fn fits_a_tile(&self) -> bool {
        let [down, along] = &self.slides;
        let area = i64::from(down.span(1)) * i64::from(along.span(MIN_STRIP));
        let per_group = |channels: Channels| i64::from(if self.is_grouped() { channels.count } else { MIN_CHANNELS });
        self.channels() >= MIN_CHANNELS
            && down.taps * along.taps > 1
            && area * per_group(self.inputs) <= MAX_TILE_ELEMENTS
            && i64::from(self.terms()) * (per_group(self.outputs) + 4) <= MAX_FILTER_ELEMENTS
    }
}

impl Slide {
    const NONE: Slide = Slide { axes: None, windows: Size::ONE, taps: 1, stride: 1, dilation: 1, is_flipped: false };

    /// How `view` moves with the axes `position` and `tap`, if it slides.
    fn of(view: &View, position: usize, tap: usize) -> Option<Slide> {
        let taps = view.shape[tap].as_constant().filter(|taps| (1..=MAX_TILE_ELEMENTS).contains(taps))? as u32;
        let slide = Slide { axes: Some([position, tap]), windows: view.shape[position].clone(), taps, ..Slide::NONE };
        let steps = |size: &Size| {
            let step = |axis: usize| Some(size.split_off(Var::new(axis))?.1).filter(|step| step.vars().is_empty());
            step(position).zip(step(tap))
        };
        let steps: Vec<_> = view.index.iter().chain(&view.mask).map(steps).collect::<Option<_>>()?;
        if taps == 1 || slide.windows == 1 {
            return Some(slide);
        }
        steps.iter().any(|(by_position, _)| *by_position != 0).then_some(())?;
        let dilations = (1..=MAX_DILATION).flat_map(|dilation| [(1, dilation), (1, -dilation)]);
        let (stride, dilation) =
            dilations.chain((2..=MAX_STRIDE).map(|stride| (stride, 1))).find(|&(stride, dilation)| {
                steps.iter().all(|(by_position, by_tap)| by_position * dilation == by_tap * stride)
            })?;
        Some(Slide {
            stride: stride as u32,
            dilation: dilation.unsigned_abs() as u32,
            is_flipped: dilation < 0,
            ..slide
        })
    }

    /// The pixels that so many adjacent `windows` cover.
    pub fn span(&self, windows: u32) -> u32 {
        (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The pixels that all the windows cover, padding included.
    pub fn reach(&self) -> Size {
        (&self.windows - 1) * self.stride + self.span(1)
    }

    /// Sets the two axes of `index`, into the terms, so that the windows give `pixel` of the padded image.
    pub fn seek_pixel(&self, index: &mut [Size], pixel: Size) {
        let Some([position, tap]) = self.axes else { return };
        if self.stride > 1 || self.windows == 1 {
            index[tap] = pixel;
        } else {
            index[position] = pixel;
            self.seek_tap(index, Size::ZERO);
        }
    }

    /// Sets the tap of `index` to the one that is `nth` in the image's order.
    pub fn seek_tap(&self, index: &mut [Size], nth: Size) {
        if let Some([_, tap]) = self.axes {
            index[tap] = if self.is_flipped { -nth + (self.taps - 1) } else { nth };
        }
    }
}

/// One guess at which factor holds the windows, and at what the axes are.
struct Reading<'a> {
    core: &'a Core,
    id: NodeId,
    reduced: &'a [usize],
    product: &'a GuardedProduct,
    /// The windows and the filters.
    factors: [NodeId; 2],
    is_grouped: bool,
}

impl Reading<'_> {
    fn convolution(&self) -> Option<DirectConvolution> {
        let core = self.core;
        let terms = core[self.id].args[0];
        let shape = &core[terms].ty.shape;
        let mut interior = self.product.nodes.clone();
        let [windows, filters] = self.factors.map(|mut factor| {
            while let Kind::Map(_) = core[factor].kind {
                interior.push(factor);
                factor = core.beneath(factor, Casts::Widening)?;
            }
            interior.push(factor);
            if let Kind::View(view) = &core[factor].kind { Some(view) } else { None }
        });
        let (windows, filters) = windows.zip(filters)?;

        let mut kept: Vec<_> = (0..shape.len()).filter(|axis| !self.reduced.contains(axis)).collect();
        let mut taps = self.reduced.to_vec();
        let channels = |axis: Option<usize>| {
            let count = axis.map_or(Some(1), |axis| shape[axis].as_constant());
            count.filter(|count| (1..1 << 15).contains(count)).map(|count| Channels { axis, count: count as u32 })
        };
        let outputs = channels(kept.pop_if(|_| self.is_grouped))?;
        let inputs = channels(taps.pop_if(|_| self.is_grouped))?;
        let groups = channels(Some(kept.pop()?))?;
        let positions = kept.split_off(kept.len().checked_sub(taps.len())?);
        let slides = match (&positions[..], &taps[..]) {
            (&[along], &[tap]) => [Slide::NONE, Slide::of(windows, along, tap)?],
            (&[down, along], &[first, second]) => {
                [Slide::of(windows, down, first)?, Slide::of(windows, along, second)?]
            }
            _ => return None,
        };

        let varies = |view: &View, axis: usize| view.index.iter().chain(&view.mask).any(|at| at.uses(Var::new(axis)));
        let is_legal = positions.iter().any(|&axis| varies(windows, axis))
            && !positions.iter().any(|&axis| varies(filters, axis))
            && (!self.is_grouped || (outputs.count % 4 == 0 && !varies(windows, outputs.axis?)));
        let has_own_filters = kept.iter().any(|&axis| varies(filters, axis));
        let [windows, filters] = self.factors;
        is_legal.then_some(DirectConvolution {
            node: self.id,
            windows,
            filters,
            guard: self.product.guard.map(|at| self.product.factors[at]),
            interior,
            batch_axes: kept,
            slides,
            groups,
            outputs,
            inputs,
            has_own_filters,
        })
    }
}
