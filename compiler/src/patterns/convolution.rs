//! Recognises the left operand of a matmul as the windows of an image, which makes the matmul a convolution.
//!
//! The core graph has no convolution: it is an implicit GEMM, whose left operand is a view. To hand one to cuDNN, its
//! geometry has to be read back from that view's index. With 3 taps, 8 channels and a stride of 2, row `r` and term `t`
//! read position `2 * r + t / 8` and channel `t % 8`.
//!
//! The divisors in the index suggest how the rows and the terms split into *digits*, here `[r]` and `[t / 8, t % 8]`. The
//! rest is proof: in those digits, the offset and every condition on it must be linear, and those of a convolution.

use super::digits_of;
use crate::cost::Costs;
use crate::ir::{Core, Kind, NodeId};
use crate::size::{Shape, Size, Var};

/// The most spatial axes that cuDNN takes.
const MAX_AXES: usize = 3;

/// Matrices, one for each group, whose rows are `[batch, windows..]` and whose terms are `[taps.., channels]`.
#[derive(Debug, PartialEq)]
pub struct Convolution {
    /// The node whose elements they hold.
    pub image: NodeId,
    /// The offset in it of the first tap of the first window, which may be padding.
    start: Size,
    pub groups: Digit,
    pub batch: Digit,
    /// Those of one group.
    pub channels: Digit,
    pub axes: Vec<SpatialAxis>,
}

/// One way to move through the image.
#[derive(Clone, Debug, PartialEq)]
pub struct Digit {
    pub extent: Size,
    step: Size,
}

/// Tap `k` of window `i` is at position `i * stride + k * dilation`, counted from the start of the padding.
#[derive(Debug, PartialEq)]
pub struct SpatialAxis {
    pub windows: Size,
    pub taps: Size,
    pub stride: i64,
    pub dilation: i64,
    /// The first position that is not padding.
    first: Size,
    /// The last, if the windows may go beyond it.
    last: Option<Size>,
    /// The distance in the image from one position to the next.
    step: Size,
}

/// A spatial axis of an image in memory.
pub struct ImageAxis {
    pub length: Size,
    /// The zeros that are imagined at each end.
    pub padding: Size,
}

/// Where an element of the padded image is.
pub struct ImageElement {
    pub offset: Size,
    /// What must be at least 0 for it not to be padding.
    pub conditions: Vec<Size>,
}

/// A linear function of the digits.
struct Linear {
    constant: Size,
    coefficients: Vec<Size>,
}

impl Linear {
    fn of(size: &Size, digits: usize) -> Option<Linear> {
        size.as_strided(digits).map(|(constant, coefficients)| Linear { constant, coefficients })
    }

    /// The coefficients of a window's digit and of a tap's. An extent of 1 has no digit.
    fn along(&self, digits: [Option<usize>; 2]) -> [Size; 2] {
        digits.map(|digit| digit.map_or(Size::ZERO, |digit| self.coefficients[digit].clone()))
    }

    fn uses_exactly(&self, digits: [Option<usize>; 2]) -> bool {
        let mut coefficients = self.coefficients.iter().enumerate();
        coefficients.all(|(digit, coefficient)| (*coefficient != 0) == digits.contains(&Some(digit)))
    }
}

/// The operand in terms of digits: the group, then those of the row, then those of the term.
struct Digits {
    image: NodeId,
    extents: Shape,
    row_digits: usize,
    offset: Linear,
    /// They are all at least 0 except in the padding.
    conditions: Vec<Linear>,
}

impl Convolution {
    /// The convolution whose windows `operand` holds, if they have several taps and overlap. Any others are no larger than
    /// their image, so a copy makes a plain matmul of them. The image is the first node that is no inlined view.
    pub fn of(
        core: &Core,
        operand: NodeId,
        is_inlined: impl Fn(NodeId) -> bool,
        costs: Costs<'_>,
    ) -> Option<Convolution> {
        Convolution::of_lines(core, operand, false, is_inlined, costs)
    }

    /// The same for an operand that has a window in each row or, if it `is_transposed`, in each column.
    pub fn of_lines(
        core: &Core,
        operand: NodeId,
        is_transposed: bool,
        is_inlined: impl Fn(NodeId) -> bool,
        costs: Costs<'_>,
    ) -> Option<Convolution> {
        let digits = Digits::of(core, operand, is_transposed, is_inlined)?;
        let term_digits = digits.extents.len() - 1 - digits.row_digits;

        // An extent of 1 leaves no digit, so there may be several readings. All are right, but a poor one repeats elements.
        let mut readings = Vec::new();
        for axes in 1..=MAX_AXES {
            for row in placements(1, digits.row_digits, axes + 1) {
                let terms = placements(1 + digits.row_digits, term_digits, axes + 1);
                readings.extend(terms.filter_map(|term| digits.read(&row, &term)));
            }
        }
        let stored = core[digits.image].ty.shape.elements();
        let best = readings.into_iter().min_by_key(|reading| {
            let is_packed = [true, false].iter().any(|&channels_last| reading.packed(&stored, channels_last).is_some());
            (costs.count(&reading.spanned()) as u64, !is_packed)
        })?;
        let spanned = costs.count(&best.spanned());
        let overlaps = spanned <= costs.count(&stored) && spanned < costs.count(&core[operand].ty.shape.elements());
        (overlaps && best.axes.iter().any(|axis| axis.taps != 1)).then_some(best)
    }

    /// How many elements the windows span, without the padding.
    fn spanned(&self) -> Size {
        let lengths = self.axes.iter().map(|axis| match &axis.last {
            Some(last) => axis.reach().minimum(&(last + 1)) - &axis.first,
            None => axis.reach() - &axis.first,
        });
        lengths.product::<Size>() * &self.batch.extent * &self.channels.extent * &self.groups.extent
    }

    /// The axes of a copy of the image that holds its own padding.
    pub fn padded(&self) -> Vec<ImageAxis> {
        self.axes.iter().map(|axis| ImageAxis { length: axis.reach(), padding: Size::ZERO }).collect()
    }

    /// The axes of the image as it lies, if it is all of its node's `elements` in that order, and evenly padded.
    pub fn packed(&self, elements: &Size, channels_last: bool) -> Option<Vec<ImageAxis>> {
        let mut steps = vec![&self.groups.step, &self.batch.step, &self.channels.step];
        steps.extend(self.axes.iter().map(|axis| &axis.step).chain([elements]));
        let image_axis = |axis: &SpatialAxis| {
            let bounded = axis.last.iter().map(|last| last + 1 - &axis.first);
            let mut lengths = bounded.chain(steps.iter().filter_map(|outer| outer.exact_div(&axis.step)));
            Some(ImageAxis { length: lengths.find(|length| axis.fits(length))?, padding: axis.first.clone() })
        };
        let axes: Vec<_> = self.axes.iter().map(image_axis).collect::<Option<_>>()?;

        let outer = [&self.batch.extent, &self.groups.extent, &self.channels.extent];
        let shape: Shape = outer.into_iter().chain(axes.iter().map(|axis| &axis.length)).collect();
        let index = shape.indices();
        let positions: Vec<_> = index[3..].iter().zip(&axes).map(|(at, axis)| at + &axis.padding).collect();
        let order: Vec<_> = match channels_last {
            true => [0].into_iter().chain(3..shape.len()).chain([1, 2]).collect(),
            false => (0..shape.len()).collect(),
        };
        let in_order = shape.select(&order).flatten(&Vec::from_iter(order.iter().map(|&axis| index[axis].clone())));
        let element = self.element(&index[0], &index[1], &index[2], &positions);
        (element.offset == in_order && shape.elements() == *elements).then_some(axes)
    }

    /// The element of the padded image at `positions`.
    pub fn element(&self, sample: &Size, group: &Size, channel: &Size, positions: &[Size]) -> ImageElement {
        let mut offset = &self.start + sample * &self.batch.step + group * &self.groups.step;
        let mut conditions = Vec::new();
        for (axis, at) in self.axes.iter().zip(positions) {
            offset = offset + at * &axis.step;
            conditions.extend(axis.last.iter().map(|last| last - at).chain([at - &axis.first]));
        }
        conditions.retain(|condition| !condition.is_nonnegative());
        ImageElement { offset: (offset + channel * &self.channels.step).recombined(), conditions }
    }
}

impl SpatialAxis {
    /// The positions from a window's first tap to its last.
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
}

impl Digits {
    fn of(core: &Core, operand: NodeId, is_transposed: bool, is_inlined: impl Fn(NodeId) -> bool) -> Option<Digits> {
        let turned = |mut sizes: Vec<Size>| {
            let matrix = sizes.len() - 2;
            sizes[matrix..].rotate_left(is_transposed.into());
            sizes
        };
        let shape = Shape::from_iter(turned(core[operand].ty.shape.to_vec()));
        let (groups, [rows, terms]) = shape.split_last_chunk().filter(|(groups, _)| groups.len() <= 1)?;
        let mut image = operand;
        let mut index = turned(shape.indices());
        let mut mask = Vec::new();
        let mut seen = Vec::new();
        while let Kind::View(view) = &core[image].kind
            && is_inlined(image)
        {
            mask.extend(view.mask.iter().map(|condition| condition.at(&index)));
            index = view.index.iter().map(|at| at.at(&index)).collect();
            seen.extend_from_slice(&index);
            image = core[image].args[0];
        }
        // In an image that lies as a matrix of pixels, only the padding shows where its rows end.
        seen.extend_from_slice(&mask);
        let rows = digits_of(rows, Var::new(groups.len()), &seen)?;
        let terms = digits_of(terms, Var::new(groups.len() + 1), &seen)?;
        if rows.len() + terms.len() <= 2 && seen.iter().all(|at| at.vars().len() <= 1) {
            return None;
        }

        let extents: Shape = [&groups.iter().product()].into_iter().chain(rows.iter()).chain(terms.iter()).collect();
        let digits = extents.indices();
        let (row, term) = digits[1..].split_at(rows.len());
        let point = [&digits[..groups.len()], &[rows.flatten(row), terms.flatten(term)]].concat();
        let index: Vec<_> = index.iter().map(|at| at.at(&point)).collect();
        let conditions = mask.iter().map(|condition| condition.at(&point)).filter(|it| !it.is_nonnegative());
        Some(Digits {
            image,
            row_digits: rows.len(),
            offset: Linear::of(&core[image].ty.shape.flatten(&index), digits.len())?,
            conditions: conditions.map(|condition| Linear::of(&condition, digits.len())).collect::<Option<_>>()?,
            extents,
        })
    }

    fn digit(&self, position: Option<usize>) -> Digit {
        match position {
            Some(at) => Digit { extent: self.extents[at].clone(), step: self.offset.coefficients[at].clone() },
            None => Digit { extent: Size::ONE, step: Size::ZERO },
        }
    }

    /// The convolution, if the digits of a `row` are `[batch, windows..]` and those of a `term` are `[taps.., channels]`.
    fn read(&self, row: &[Option<usize>], term: &[Option<usize>]) -> Option<Convolution> {
        let mut axes = Vec::new();
        let mut explained = 0;
        for (&window, &tap) in row[1..].iter().zip(term) {
            let bounds = Vec::from_iter(self.conditions.iter().filter(|bound| bound.uses_exactly([window, tap])));
            axes.push(self.spatial_axis([window, tap], &bounds)?);
            explained += bounds.len();
        }
        (explained == self.conditions.len()).then_some(Convolution {
            image: self.image,
            start: self.offset.constant.clone(),
            groups: self.digit(Some(0)),
            batch: self.digit(row[0]),
            channels: self.digit(*term.last()?),
            axes,
        })
    }

    /// The axis whose window and tap are `digits`, and whose padding `bounds` describe.
    fn spatial_axis(&self, digits: [Option<usize>; 2], bounds: &[&Linear]) -> Option<SpatialAxis> {
        let steps = self.offset.along(digits);
        let [stride, dilation] = match bounds.first().map(|bound| bound.along(digits)) {
            Some([stride, dilation]) => [stride.as_constant()?.abs(), dilation.as_constant()?.abs()],
            None => ratio(&steps)?,
        };
        let step = steps[0].exact_div(&stride.into()).or_else(|| steps[1].exact_div(&dilation.into()))?;
        let is_forward = digits.iter().zip([stride, dilation]).all(|(digit, by)| digit.is_some() == (by > 0));
        if !is_forward || stride.max(dilation) > i32::MAX.into() || steps != [&step * stride, &step * dilation] {
            return None;
        }

        let mut first = Size::ZERO;
        let mut last = None::<Size>;
        for bound in bounds {
            match bound.along(digits) {
                [a, b] if a == stride && b == dilation => first = first.maximum(&-bound.constant.clone()),
                [a, b] if a == -stride && b == -dilation => {
                    last = Some(last.map_or(bound.constant.clone(), |last| last.minimum(&bound.constant)));
                }
                _ => return None,
            }
        }
        Some(SpatialAxis {
            windows: self.digit(digits[0]).extent,
            taps: self.digit(digits[1]).extent,
            stride: stride.max(1),
            dilation: dilation.max(1),
            first,
            last,
            step,
        })
    }
}

/// The least whole numbers that `steps` may be in the ratio of, going by their leading coefficients.
fn ratio(steps: &[Size; 2]) -> Option<[i64; 2]> {
    let leading = steps.each_ref().map(|step| step.terms().last().map_or(step.constant_term(), |it| it.coefficient));
    let [mut divisor, mut rest] = leading;
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (divisor != 0).then(|| leading.map(|coefficient| (coefficient / divisor).abs()))
}

/// The ways to put `count` digits, numbered from `first`, into `slots` in their order.
fn placements(first: usize, count: usize, slots: usize) -> impl Iterator<Item = Vec<Option<usize>>> {
    (0u32..1 << slots).rev().filter(move |taken| taken.count_ones() as usize == count).map(move |taken| {
        let mut digits = first..;
        (0..slots).map(|slot| if taken >> slot & 1 == 1 { digits.next() } else { None }).collect()
    })
}
