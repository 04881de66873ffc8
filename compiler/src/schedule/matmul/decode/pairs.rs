//! Turns the arithmetic of two adjacent elements into that of one word, with as few instructions as their formula allows.
//!
//! A code in the last bits of the half 128 *is* 128 plus the code. So one mask turns a pair of codes into halves, and one
//! multiply-add of pairs takes the 128 and any small zero point away again. Every step is rounded as the graph has it.

use std::collections::HashMap;

use crate::dtype::DType;
use crate::scalar::{Body, Expr, Func, Number, Packed, Scalar, ValueId};

/// The same bits in both halves of a word.
const BOTH: u64 = 0x1_0001;
/// Every integer up to this is a half.
const EXACT: f64 = 256.0;
/// The bits of an `F32` after its point.
const F32_FRACTION: u32 = 23;

/// Bits of a `U32`, as `word >> shift & mask`.
#[derive(Clone, Copy)]
struct Field {
    word: ValueId,
    shift: i64,
    mask: u64,
}

/// A pair of halves that are whole numbers, and `bias` more than is wanted.
struct Biased {
    pair: ValueId,
    bias: f64,
}

pub struct Pairer<'a> {
    body: &'a mut Body,
    half: DType,
    scalars: HashMap<ValueId, ValueId>,
}

impl<'a> Pairer<'a> {
    pub fn new(body: &'a mut Body, half: DType) -> Pairer<'a> {
        Pairer { body, half, scalars: HashMap::new() }
    }

    /// The word that holds both `values` as halves.
    pub fn pair(&mut self, values: [ValueId; 2]) -> ValueId {
        self.arithmetic(values).unwrap_or_else(|| {
            let scalars = values.map(|value| self.scalar(self.body.before_rounding(value)));
            self.packed(Packed::Pack(self.half), &scalars)
        })
    }

    fn arithmetic(&mut self, values: [ValueId; 2]) -> Option<ValueId> {
        (values[0] != values[1] && self.body[values[0]].dtype == self.half).then_some(())?;
        if let Some(Biased { pair, bias }) = self.whole_numbers(values) {
            let terms = [pair, self.constant(1.0), self.constant(-bias)];
            return Some(self.packed(Packed::Fma(self.half), &terms));
        }
        if let [Expr::Fma(first), Expr::Fma(second)] = values.map(|value| self.body[value].expr.clone()) {
            let terms = [0, 1, 2].map(|at| self.pair([first[at], second[at]]));
            return Some(self.packed(Packed::Fma(self.half), &terms));
        }
        let (func, args) = self.same_function(values)?;
        let terms = match (func, &args[..]) {
            (Func::Cast(_), &[bytes]) if matches!(self.body[bytes[0]].dtype, DType::I8 | DType::U8) => {
                self.bytes(bytes)
            }
            (Func::Cast(_), &[inner]) => return self.arithmetic(inner),
            (Func::Add, &[a, b]) => [self.pair(a), self.constant(1.0), self.pair(b)],
            (Func::Sub, &[codes, zeros]) if let Some(terms) = self.less_zero_point(codes, zeros) => terms,
            (Func::Sub, &[a, b]) => [self.pair(b), self.constant(-1.0), self.pair(a)],
            (Func::Mul, &[a, b]) => [self.pair(a), self.pair(b), self.constant(-0.0)],
            _ => return None,
        };
        Some(self.packed(Packed::Fma(self.half), &terms))
    }

    /// The terms of a multiply-add that gives `codes` less a zero point that they share, if that plus their bias is still exact.
    fn less_zero_point(&mut self, codes: [ValueId; 2], zeros: [ValueId; 2]) -> Option<[ValueId; 3]> {
        (zeros[0] == zeros[1] && self.greatest(zeros[0])? as f64 <= self.unit_bias()).then_some(())?;
        let Biased { pair, bias } = self.whole_numbers(codes).filter(|it| it.bias == self.unit_bias())?;
        let terms = [self.pair(zeros), self.constant(1.0), self.constant(bias)];
        Some([self.packed(Packed::Fma(self.half), &terms), self.constant(-1.0), pair])
    }

    /// The most that `value` can be, if it is a whole number that is never negative.
    fn greatest(&self, value: ValueId) -> Option<u64> {
        let of_dtype = (self.body[value].dtype == DType::U8).then_some(u8::MAX.into());
        let of_formula = match &self.body[value].expr {
            Expr::Apply(Func::Cast(to), args) if to.bytes() > 1 => self.greatest(args[0]),
            Expr::Apply(Func::And, args) => match self.number(args[1]) {
                Some(Number::Int(mask @ 0..256)) => Some(mask as u64),
                _ => None,
            },
            _ => None,
        };
        of_formula.or(of_dtype)
    }

    /// The terms of a multiply-add that gives the integers `values` as halves. Their last seven bits go into one pair, and the
    /// eighth into another, which it raises by 128.
    fn bytes(&mut self, values: [ValueId; 2]) -> [ValueId; 3] {
        let (spread, bias) = (self.packed(Packed::Spread, &values), self.unit_bias());
        let [low, high] = [0x7f, 0x80].map(|mask| {
            let parts = [spread, self.word(mask * BOTH), self.constant(bias)];
            self.packed(Packed::Insert, &parts)
        });
        if self.body[values[0]].dtype == DType::I8 {
            return [high, self.constant(-1.0), low];
        }
        let terms = [high, self.constant(1.0), self.constant(-2.0 * bias)];
        [low, self.constant(1.0), self.packed(Packed::Fma(self.half), &terms)]
    }

    /// The halves `values`, if they are codes that lie 16 bits apart, plus whole constants.
    fn whole_numbers(&mut self, values: [ValueId; 2]) -> Option<Biased> {
        let (func, args) = self.same_function(values)?;
        match (func, &args[..]) {
            (Func::Cast(_), &[inner]) if self.body[inner[0]].dtype == self.half => self.whole_numbers(inner),
            (Func::Cast(_), &[codes]) => {
                let [low, high] = [self.fields(codes[0])?, self.fields(codes[1])?];
                let is_pair = |(low, high): (&Field, &Field)| {
                    low.word == high.word && low.shift + 16 == high.shift && low.mask == high.mask
                };
                (low.len() == high.len() && low.iter().zip(&high).all(is_pair)).then_some(())?;
                let bias = self.unit_bias();
                let mut pair = self.constant(bias);
                for field in low {
                    let parts = [self.shifted(field.word, field.shift), self.word(field.mask * BOTH), pair];
                    pair = self.packed(Packed::Insert, &parts);
                }
                Some(Biased { pair, bias })
            }
            (Func::Add | Func::Sub, &[inner, [number, same]]) if number == same => {
                let number = self.number(number)?.to_f64();
                let Biased { pair, bias } = self.whole_numbers(inner)?;
                let bias = if func == Func::Add { bias - number } else { bias + number };
                let is_exact = bias.fract() == 0.0 && (bias - self.unit_bias()).abs() <= EXACT / 2.0;
                is_exact.then_some(Biased { pair, bias })
            }
            _ => None,
        }
    }

    /// The half whose last bit counts in ones.
    fn unit_bias(&self) -> f64 {
        if self.half == DType::F16 { 1024.0 } else { 128.0 }
    }

    /// The fields that make up `code`, if it has at most 7 bits.
    fn fields(&self, code: ValueId) -> Option<Vec<Field>> {
        let Expr::Apply(func, args) = &self.body[code].expr else { return None };
        let count = |value: ValueId| {
            if let Number::Int(count @ 0..128) = self.number(value)? { Some(count as i64) } else { None }
        };
        let fields = match (*func, &args[..]) {
            (Func::Cast(to), &[inner]) if to.is_integer() => self.fields(inner)?,
            (Func::Or, &[first, second]) => [self.fields(first)?, self.fields(second)?].concat(),
            (Func::Shl, &[inner, by]) => {
                let by = count(by).filter(|&by| by < 7)?;
                let raised = |field: Field| Field { shift: field.shift - by, mask: field.mask << by, ..field };
                self.fields(inner)?.into_iter().map(raised).collect()
            }
            (Func::And, &[shifted, mask]) if self.body[code].dtype == DType::U32 => {
                let (word, shift) = match &self.body[shifted].expr {
                    Expr::Apply(Func::Shr, args) => (args[0], count(args[1]).filter(|&shift| shift < 32)?),
                    _ => (shifted, 0),
                };
                vec![Field { word, shift, mask: count(mask)? as u64 }]
            }
            _ => return None,
        };
        fields.iter().all(|field| field.mask < 128).then_some(fields)
    }

    /// `value`, in which each cast of a field to a float is a mask and a subtraction.
    fn scalar(&mut self, value: ValueId) -> ValueId {
        if let Some(&known) = self.scalars.get(&value) {
            return known;
        }
        let dtype = self.body[value].dtype;
        let quicker = match self.body[value].expr.clone() {
            _ if dtype.computed_as() != DType::F32 => value,
            Expr::Apply(Func::Cast(_), args)
                if let Some(&[field @ Field { shift: 0.., .. }]) = self.fields(args[0]).as_deref() =>
            {
                // The field stays where it is in its half of the word, under an exponent at which it counts in ones.
                let place = field.shift % 16;
                let bias = Scalar::new(DType::F32, f64::from(1 << (F32_FRACTION - place as u32)));
                let parts = [
                    self.shifted(field.word, field.shift - place),
                    self.word(field.mask << place),
                    self.word(bias.bits()),
                ];
                let bits = self.packed(Packed::Insert, &parts);
                let biased = self.body.add(Expr::Apply(Func::Bitcast(DType::F32), vec![bits]), DType::F32);
                let bias = self.body.add(Expr::Const(bias), DType::F32);
                self.body.add(Expr::Apply(Func::Sub, vec![biased, bias]), DType::F32)
            }
            Expr::Apply(func, args) => {
                let args = args.into_iter().map(|arg| self.scalar(arg)).collect();
                self.body.add(Expr::Apply(func, args), dtype)
            }
            Expr::Fma(args) => {
                let args = args.map(|arg| self.scalar(arg));
                self.body.add(Expr::Fma(args), dtype)
            }
            _ => value,
        };
        self.scalars.insert(value, quicker);
        quicker
    }

    /// The function that both `values` are, and the pairs of their operands.
    fn same_function(&self, values: [ValueId; 2]) -> Option<(Func, Vec<[ValueId; 2]>)> {
        match values.map(|value| &self.body[value].expr) {
            [Expr::Apply(func, firsts), Expr::Apply(same, seconds)] if func == same => {
                Some((*func, firsts.iter().zip(seconds).map(|(&first, &second)| [first, second]).collect()))
            }
            _ => None,
        }
    }

    fn number(&self, value: ValueId) -> Option<Number> {
        self.folded(value).map(Scalar::number)
    }

    fn folded(&self, value: ValueId) -> Option<Scalar> {
        match &self.body[value].expr {
            Expr::Const(constant) => Some(*constant),
            Expr::Index(size) => Some(Scalar::new(DType::I64, size.as_constant()?)),
            Expr::Apply(func, args) if self.body[value].dtype.is_integer() => {
                let operands = args.iter().map(|&arg| self.folded(arg)).collect::<Option<Vec<_>>>()?;
                func.result(&Vec::from_iter(operands.iter().map(|it| it.dtype()))).map(|_| func.apply(&operands))
            }
            _ => None,
        }
    }

    fn shifted(&mut self, word: ValueId, right: i64) -> ValueId {
        let count = self.word(right.unsigned_abs());
        self.body.add(Expr::Apply(if right < 0 { Func::Shl } else { Func::Shr }, vec![word, count]), DType::U32)
    }

    fn word(&mut self, bits: u64) -> ValueId {
        self.body.add(Expr::Const(Scalar::from_bits(DType::U32, bits)), DType::U32)
    }

    fn constant(&mut self, both: f64) -> ValueId {
        self.word(Scalar::new(self.half, both).bits() * BOTH)
    }

    fn packed(&mut self, operation: Packed, args: &[ValueId]) -> ValueId {
        self.body.add(Expr::Packed(operation, args.to_vec()), DType::U32)
    }
}
