//! How an operand gets into shared memory.

use crate::scalar::ValueId;
use crate::schedule::matmul::dots::{Dots, Operand};
use crate::schedule::matmul::tiles::{CHUNK, Stack, plain_load, vector_width};
use crate::schedule::{Arguments, Builder, COLUMN, ELEMENT, Slot, TensorMap, fills};
use crate::size::Size;

/// The ways, from the quickest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// The copy engine fetches whole boxes.
    Copied,
    /// Threads start a copy for each vector, wherever it is. A convolution's patches come this way.
    Gathered,
    /// Threads compute each element.
    Computed,
}

pub struct Feed {
    operand: Operand,
    pub way: Way,
    /// Whether its lines run across the inner axis.
    pub turned: bool,
}

impl Feed {
    /// The quickest ways to fetch the left operand and the right ones, which must all be turned alike. The tensor cores
    /// can only turn halves.
    pub fn all(builder: &Builder<'_>, dots: &Dots) -> Vec<Feed> {
        let operands = dots.operands(builder);
        let (left, rights) = operands.split_at(1);
        let best = |operands: &[Operand]| {
            let feeds = |turned| operands.iter().map(|&operand| Feed::new(builder, dots, operand, turned)).collect();
            let ways = [false, true].into_iter().filter(|&turned| !turned || dots.dtype.is_half()).map(feeds);
            ways.min_by_key(|feeds: &Vec<Feed>| feeds.iter().map(|feed| feed.way).max()).unwrap_or_default()
        };
        best(left).into_iter().chain(best(rights)).collect()
    }

    fn new(builder: &Builder<'_>, dots: &Dots, operand: Operand, turned: bool) -> Feed {
        let feed = |way| Feed { operand, way, turned };
        match feed(Way::Gathered) {
            _ if builder.job.costs.target.instruction_family(dots.dtype)
                == Some(crate::target::InstructionFamily::Wgmma)
                && dots.stack(builder, operand, turned).is_some() =>
            {
                feed(Way::Copied)
            }
            gathered if gathered.vector(&mut builder.restarted(), dots).is_some() => gathered,
            _ => feed(Way::Computed),
        }
    }

    /// The element at `ELEMENT` of vector `COLUMN` of a line. Past the end, it is the last.
    fn index(&self, builder: &Builder<'_>, dots: &Dots) -> Vec<Size> {
        let ([.., length], vector_width) =
            (dots.lines(self.operand, self.turned), Size::from(vector_width(dots.dtype)));
        let along =
            Size::index(COLUMN, &length.ceil_div(&vector_width)) * &vector_width + Size::index(ELEMENT, &vector_width);
        let along = if length.exact_div(&vector_width).is_some() { along } else { along.minimum(&(length - 1)) };
        dots.index(builder, self.operand, self.turned, along)
    }

    /// The tensor that a whole aligned vector is in, and the statements that say where and whether.
    fn vector(&self, builder: &mut Builder<'_>, dots: &Dots) -> Option<(crate::schedule::Tensor, Slot)> {
        // What lies past the end of a turned line reaches only results that are never stored.
        let is_ragged = dots.lines(self.operand, self.turned)[2].exact_div(&vector_width(dots.dtype).into()).is_none();
        if self.turned && is_ragged {
            let (tensor, start) = dots.stack(builder, self.operand, true)?.vector(builder)?;
            return Some((tensor, Slot::new(1).locate("offset", start)));
        }
        let value = builder.lowering.read(self.operand.node, &self.index(builder, dots));
        let load = plain_load(&builder.lowering, value, dots.dtype)?;
        let by_lane = builder.lowering.body.fold(|value, operands| {
            operands.fold(value.expr.sizes().iter().any(|size| size.uses(ELEMENT)), |any, next| any || next)
        });
        let (start, step) = load.offset.split_off(ELEMENT)?;
        let is_uniform = load.guard.is_none_or(|it| !by_lane[it.index()]);
        let has_data = start.vars().into_iter().filter_map(ValueId::from_var).any(|it| by_lane[it.index()]);
        start.exact_div(&vector_width(dots.dtype).into()).filter(|_| step == 1 && is_uniform && !has_data)?;
        let hole = Slot::new(1).locate("offset", start);
        Some((
            crate::schedule::Tensor::Read(load.slot),
            load.guard.into_iter().fold(hole, |hole, guard| hole.assign("inside", guard)),
        ))
    }

    /// What the template needs to fetch `side` rows or columns, of which each block of a cluster copies a `share`.
    pub fn fills(
        &self,
        builder: &mut Builder<'_>,
        dots: &Dots,
        (side, share): (u32, u32),
        maps: &mut Vec<TensorMap<Size>>,
    ) -> Arguments {
        let (lines, chunks) = if self.turned { (CHUNK, side / CHUNK) } else { (side, 1) };
        let stack: Option<Stack> = dots.stack(builder, self.operand, self.turned).filter(|_| self.way == Way::Copied);
        let source = match stack {
            Some(stack) => stack.source(builder, lines / share, Some(maps)),
            None => {
                let [_, height, width] = dots.lines(self.operand, self.turned);
                let vector = (self.way == Way::Gathered).then(|| self.vector(builder, dots)).flatten();
                let (tensor, work) = vector.map(|(tensor, work)| (Some(tensor), work)).unwrap_or_else(|| {
                    let value = builder.lowering.read(self.operand.node, &self.index(builder, dots));
                    (None, Slot::new(vector_width(dots.dtype)).assign("elements[element]", value))
                });
                fills! { map: "", tensor, work, height, width }
            }
        };
        [source, fills! { lines, chunks, share, turned: self.turned, corner: if self.operand.is_right { "left" } else { "top" } }].concat()
    }
}
