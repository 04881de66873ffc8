//! Recognises the left operand of a product as the windows of an image, which makes the product a convolution.
//!
//! The divisors in the operand's index suggest how its rows and its terms split into digits. The rest is proof: in those
//! digits, the position that is read and every condition on it must be linear, and those of a convolution.

use std::collections::BTreeSet;

use crate::cost::Costs;
use crate::fuse::{FusedGraph, Fusion};
use crate::ir::{Kind, NodeId};
use crate::lower::Inputs;
use crate::schedule::Axis;
use crate::size::{Atom, Shape, Size, Var};

/// The most spatial axes that the library takes.
const MAX_AXES: usize = 3;

/// Matrices, one for each fusion, whose rows are `[batch, windows..]` and whose terms are `[taps.., channels]`.
#[derive(Debug)]
pub struct Windows {
    /// The node whose elements they hold.
    pub image: NodeId,
    /// The position in it of the first tap of the first window, which may be padding.
    start: Size,
    pub groups: Digit,
    pub batch: Digit,
    /// Those of one fusion.
    pub channels: Digit,
    pub slides: Vec<Slide>,
}

/// One way to move through the image.
#[derive(Clone, Debug)]
pub struct Digit {
    pub extent: Size,
    step: Size,
}

/// One spatial axis. Tap `k` of window `i` is at `i * stride + k * dilation`, counted from the start of the padding.
#[derive(Debug)]
pub struct Slide {
    pub windows: Size,
    pub taps: Size,
    stride: i64,
    dilation: i64,
    /// The first position that is not padding.
    first: Size,
    /// The last, if the windows may go beyond it.
    last: Option<Size>,
    /// The distance in the image from one position to the next.
    step: Size,
}

/// A constant, and a coefficient for each digit.
type Linear = (Size, Vec<Size>);

/// The operand in terms of digits: the fusion, then those of the row, then those of the term.
struct Digits {
    extents: Vec<Size>,
    offset: Linear,
    /// They are all at least 0 except in the padding.
    conditions: Vec<Linear>,
}

impl Windows {
    /// The windows that the one product of `fusion` multiplies, if they have several taps and overlap. Any others are
    /// no larger than their image, so a copy makes a plain product of them.
    pub fn of(fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Option<Windows> {
        let core = &fused.core;
        let dots = fusion.members.iter().map(|member| &core[member.node]).filter(|node| node.kind == Kind::Matmul);
        let [dot] = dots.collect::<Vec<_>>()[..] else { return None };
        // The sums of a prologue are computed by no kernel but its own.
        (!fused.prologues.contains_key(&dot.args[0])).then_some(())?;
        let (mut image, shape) = (dot.args[0], &core[dot.args[0]].ty.shape);
        let (batch, [rows, terms]) = shape.split_last_chunk().filter(|(batch, _)| batch.len() <= 1)?;
        let (mut index, mut mask, mut seen) = (shape.indices(), Vec::new(), Vec::new());
        while let Kind::View(view) = &core[image].kind
            && !fusion.has_input(image)
        {
            mask.extend(view.mask.iter().map(|condition| condition.at(&index)));
            index = view.index.iter().map(|at| at.at(&index)).collect();
            seen.extend_from_slice(&index);
            image = core[image].args[0];
        }
        let rows = split(rows, Var::new(batch.len()), &seen)?;
        let terms = split(terms, Var::new(batch.len() + 1), &seen)?;
        if rows.len() + terms.len() <= 2 && seen.iter().all(|at| at.vars().len() <= 1) {
            return None;
        }

        let all: Shape = [&batch.iter().product()].into_iter().chain(rows.iter()).chain(terms.iter()).collect();
        let digits = all.indices();
        let (row, term) = digits[1..].split_at(rows.len());
        let point = [&digits[..batch.len()], &[rows.flatten(row), terms.flatten(term)]].concat();
        let index: Vec<_> = index.iter().map(|at| at.at(&point)).collect();
        let conditions = mask.iter().map(|condition| condition.at(&point)).filter(|it| !it.is_nonnegative());
        let digits = Digits {
            extents: all.to_vec(),
            offset: core[image].ty.shape.flatten(&index).as_strided(all.len())?,
            conditions: conditions.map(|condition| condition.as_strided(all.len())).collect::<Option<_>>()?,
        };

        // An extent of 1 leaves no digit, so there may be several readings. All are right, but a poor one repeats elements.
        let mut readings = Vec::new();
        for axes in 1..=MAX_AXES {
            for row in placements(1, rows.len(), axes + 1) {
                let terms = placements(1 + rows.len(), terms.len(), axes + 1);
                readings.extend(terms.filter_map(|term| digits.read(image, &row, &term)));
            }
        }
        let elements = core[image].ty.shape.elements();
        let is_packed = |it: &Windows| [true, false].iter().any(|&last| it.packed(&elements, last).is_some());
        let best = readings.into_iter().min_by_key(|it| (costs.count(&it.elements()) as u64, !is_packed(it)))?;
        let has_taps = best.slides.iter().any(|slide| slide.taps != 1);
        let [spanned, stored, read] = [best.elements(), elements, shape.elements()].map(|size| costs.count(&size));
        (has_taps && spanned <= stored && spanned < read).then_some(best)
    }

    /// How many elements the windows span, without the padding.
    fn elements(&self) -> Size {
        let lengths = self.slides.iter().map(|slide| match &slide.last {
            Some(last) => slide.reach().minimum(&(last + 1)) - &slide.first,
            None => slide.reach() - &slide.first,
        });
        lengths.product::<Size>() * &self.batch.extent * &self.channels.extent * &self.groups.extent
    }

    /// The axes of an image that holds its own padding.
    pub fn padded(&self) -> Vec<Axis<Size>> {
        self.slides.iter().map(|slide| slide.axis(slide.reach(), Size::ZERO)).collect()
    }

    /// The axes of the image as it lies, if it is all of its node's `elements` in that order, and evenly padded.
    pub fn packed(&self, elements: &Size, channels_last: bool) -> Option<Vec<Axis<Size>>> {
        let digits = [&self.groups, &self.batch, &self.channels].map(|digit| &digit.step);
        let outer = || digits.into_iter().chain(self.slides.iter().map(|slide| &slide.step)).chain([elements]);
        let axis = |slide: &Slide| {
            let lengths = slide.last.iter().map(|last| last + 1 - &slide.first);
            let mut lengths = lengths.chain(outer().filter_map(|outer| outer.exact_div(&slide.step)));
            Some(slide.axis(lengths.find(|length| slide.fits(length))?, slide.first.clone()))
        };
        let axes: Vec<_> = self.slides.iter().map(axis).collect::<Option<_>>()?;
        let [groups, batch, channels] = [&self.groups, &self.batch, &self.channels].map(|digit| &digit.extent);
        let shape: Shape = [batch, groups, channels].into_iter().chain(axes.iter().map(|it| &it.length)).collect();
        let index = shape.indices();
        let positions: Vec<_> = index[3..].iter().zip(&axes).map(|(at, axis)| at + &axis.padding).collect();
        let order: Vec<_> = match channels_last {
            true => [0].into_iter().chain(3..shape.len()).chain([1, 2]).collect(),
            false => (0..shape.len()).collect(),
        };
        let in_order = shape.select(&order).flatten(&Vec::from_iter(order.iter().map(|&axis| index[axis].clone())));
        let (offset, _) = self.element([&index[0], &index[1], &index[2]], &positions);
        (offset == in_order && shape.elements() == *elements).then_some(axes)
    }

    /// Where in the image's node an element is, and what must be at least 0 for it not to be padding.
    pub fn element(&self, [image, fusion, channel]: [&Size; 3], positions: &[Size]) -> (Size, Vec<Size>) {
        let mut offset = &self.start + image * &self.batch.step + fusion * &self.groups.step;
        let mut conditions = Vec::new();
        for (slide, at) in self.slides.iter().zip(positions) {
            offset = offset + at * &slide.step;
            conditions.extend(slide.last.iter().map(|last| last - at).chain([at - &slide.first]));
        }
        conditions.retain(|condition| !condition.is_nonnegative());
        ((offset + channel * &self.channels.step).recombined(), conditions)
    }
}

impl Slide {
    fn span(&self) -> Size {
        (&self.taps - 1) * self.dilation + 1
    }

    /// One more than the position of the last tap of the last window.
    fn reach(&self) -> Size {
        (&self.windows - 1) * self.stride + self.span()
    }

    /// Whether an axis of `length`, with as much padding after it as before, has just these windows.
    fn fits(&self, length: &Size) -> bool {
        let end = length + &self.first;
        let ends_alike = self.last.as_ref().map_or_else(|| self.reach().at_most(&end), |last| last + 1 == end);
        ends_alike && (end + &self.first - self.span()).floor_div(&self.stride.into()) + 1 == self.windows
    }

    fn axis(&self, length: Size, padding: Size) -> Axis<Size> {
        let (windows, taps) = (self.windows.clone(), self.taps.clone());
        Axis { length, padding, windows, taps, stride: self.stride as u64, dilation: self.dilation as u64 }
    }
}

impl Digits {
    /// The windows, if the digits of a `row` are `[batch, windows..]` and those of a `term` are `[taps.., channels]`.
    fn read(&self, image: NodeId, row: &[Option<usize>], term: &[Option<usize>]) -> Option<Windows> {
        let digit = |at: Option<usize>| match at {
            Some(at) => Digit { extent: self.extents[at].clone(), step: self.offset.1[at].clone() },
            None => Digit { extent: Size::ONE, step: Size::ZERO },
        };
        let (mut slides, mut explained) = (Vec::new(), 0);
        for (&window, &tap) in row[1..].iter().zip(term) {
            let along = |(_, all): &Linear| [window, tap].map(|at| at.map_or(Size::ZERO, |at| all[at].clone()));
            let is_own = |at: usize| [window, tap].contains(&Some(at));
            let is_bound = |(_, all): &&Linear| all.iter().enumerate().all(|(at, it)| (*it != 0) == is_own(at));
            let (bounds, steps) = (Vec::from_iter(self.conditions.iter().filter(is_bound)), along(&self.offset));
            let [stride, dilation] = match bounds.first().map(|bound| along(bound)) {
                Some([stride, dilation]) => [stride.as_constant()?.abs(), dilation.as_constant()?.abs()],
                None => ratio(&steps)?,
            };
            let step = steps[0].exact_div(&stride.into()).or_else(|| steps[1].exact_div(&dilation.into()))?;
            let is_forward = [(window, stride), (tap, dilation)].iter().all(|(at, by)| at.is_some() == (*by > 0));
            let is_narrow = stride.max(dilation) <= i32::MAX.into();
            (is_forward && is_narrow && steps == [&step * stride, &step * dilation]).then_some(())?;

            let (mut first, mut last) = (Size::ZERO, None::<Size>);
            for bound @ (constant, _) in &bounds {
                match along(bound) {
                    [a, b] if a == stride && b == dilation => first = first.maximum(&-constant.clone()),
                    [a, b] if a == -stride && b == -dilation => {
                        last = Some(last.map_or(constant.clone(), |last| last.minimum(constant)));
                    }
                    _ => return None,
                }
            }
            explained += bounds.len();
            let (windows, taps) = (digit(window).extent, digit(tap).extent);
            slides.push(Slide { windows, taps, stride: stride.max(1), dilation: dilation.max(1), first, last, step });
        }
        let [groups, batch, channels] = [Some(0), row[0], *term.last()?].map(digit);
        let windows = Windows { image, start: self.offset.0.clone(), groups, batch, channels, slides };
        (explained == self.conditions.len()).then_some(windows)
    }
}

/// The least whole numbers that `steps` may be in the ratio of, going by their leading coefficients.
fn ratio(steps: &[Size; 2]) -> Option<[i64; 2]> {
    let leading = steps.each_ref().map(|it| it.terms().last().map_or(it.constant_term(), |term| term.coefficient));
    let [mut a, mut b] = leading;
    while b != 0 {
        (a, b) = (b, a % b);
    }
    (a != 0).then(|| leading.map(|coefficient| (coefficient / a).abs()))
}

/// The extents of the digits that `index` takes `var` apart into, which runs over `extent`.
fn split(extent: &Size, var: Var, index: &[Size]) -> Option<Shape> {
    let is_var = |size: &Size| matches!(size.as_atom(), Some(Atom::Index(it, _)) if *it == var);
    let (mut units, mut pending) = (BTreeSet::from([Size::ONE, extent.clone()]), Vec::from_iter(index));
    while let Some(size) = pending.pop() {
        for atom in size.terms().iter().flat_map(|term| &term.factors) {
            let (Atom::Div(whole, divisor) | Atom::Mod(whole, divisor)) = atom else { continue };
            match whole.as_atom() {
                Some(Atom::Div(inner, unit)) if is_var(inner) => units.extend([unit.clone(), unit * divisor]),
                _ if is_var(whole) => units.extend([divisor.clone()]),
                _ => pending.push(whole),
            }
        }
    }
    let mut sorted = Vec::from_iter(&units);
    sorted.sort_by_cached_key(|unit| units.iter().filter(|other| other.exact_div(unit).is_some()).count());
    sorted.windows(2).map(|pair| pair[0].exact_div(pair[1])).collect()
}

/// The ways to put `count` digits, numbered from `first`, into `slots` in their order.
fn placements(first: usize, count: usize, slots: usize) -> impl Iterator<Item = Vec<Option<usize>>> {
    (0u32..1 << slots).rev().filter(move |taken| taken.count_ones() as usize == count).map(move |taken| {
        let mut digits = first..;
        (0..slots).map(|slot| if taken >> slot & 1 == 1 { digits.next() } else { None }).collect()
    })
}
